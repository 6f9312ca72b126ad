"""When a run saves. `storage/checkpoints.py` has the format."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinov2_win.config import Config
from dinov2_win.distributed.context import DistContext
from dinov2_win.storage import checkpoints
from dinov2_win.training import train_state

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 15 * 60  # the most work that a power cut can cost


class Checkpointer:
    """Saves every `train.checkpoint_every` steps, and by the clock. All ranks must make the same calls."""

    def __init__(self, dist_ctx: DistContext, folder: Path, config: Config, steps_done: int) -> None:
        self.saved_step = steps_done
        self._dist_ctx = dist_ctx
        self._folder = folder
        self._settings = config.train
        self._saved_at_seconds = 0.0

    def is_due(self, step: int, elapsed_seconds: float) -> bool:
        """Return whether it is time to save."""
        period = self._settings.checkpoint_every
        due_by_steps = period > 0 and step % period == 0
        return due_by_steps or elapsed_seconds - self._saved_at_seconds > CHECKPOINT_SECONDS

    def save(self, step: int, state: Mapping[str, Any], elapsed_seconds: float = 0.0) -> None:
        """Write a state dict of tensors and JSON values as the checkpoint of `step`."""
        live_tensors, values = train_state.split_state(state)
        tensors = train_state.gather_tensors(live_tensors)
        if self._dist_ctx.is_main:
            path = checkpoints.write(self._folder, step, values, tensors, keep=self._settings.keep_checkpoints)
            log.info("Saved %s.", path)
        for _ in tensors:  # the other ranks only contribute their shards
            pass
        self.saved_step = step
        self._saved_at_seconds = elapsed_seconds
