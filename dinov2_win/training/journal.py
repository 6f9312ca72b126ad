"""A run's numbers, as JSON lines and TensorBoard events."""

import contextlib
import json
import math
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from dinov2_win.runtime import files
from dinov2_win.training.folder import METRICS, TENSORBOARD


class Journal:
    def __init__(self, folder: Path, steps_done: int) -> None:
        """Entries beyond `steps_done` are dropped, as those steps will be taken again."""
        self._path = folder / METRICS
        with files.best_effort(f"tidy {self._path}"):
            kept = "".join(json.dumps(row) + "\n" for row in self.rows() if row["iteration"] < steps_done)
            if not self._path.exists() or self._path.read_bytes() != kept.encode():
                files.write_atomically(self._path, kept)
        self._board = SummaryWriter(str(folder / TENSORBOARD), purge_step=steps_done, flush_secs=30)

    def rows(self) -> list[dict[str, float]]:
        found = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError):  # a line cut short by a crash
                found.append(json.loads(line))
        return found

    def add(self, iteration: int, values: dict[str, float]) -> None:
        row = {"iteration": iteration} | {name: x if math.isfinite(x) else None for name, x in values.items()}
        with files.best_effort(f"add to {self._path}"):
            with files.retry(lambda: self._path.open("ab"), pauses=2) as file:
                file.write(json.dumps(row).encode() + b"\n")
            for name, value in values.items():
                self._board.add_scalar(name, value, iteration)

    def close(self) -> None:
        with files.best_effort("finish the TensorBoard file"):
            self._board.close()
