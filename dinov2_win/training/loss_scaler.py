"""Dynamic loss scaling for fp16, and what to do in any precision about a step that is not finite."""

import enum
import logging
import math
from collections.abc import Mapping
from typing import Any

from dinov2_win.errors import RunError, UserError

log = logging.getLogger(__name__)

_INITIAL_SCALE = 65536.0
_GROWTH_INTERVAL = 2000  # steps without an overflow, after which the scale doubles
_PATIENCE = 10  # skipped steps in a row, after which a run counts as diverged
_PATIENCE_AT_THE_END = 3  # a run that ends this way must not look successful


class Verdict(enum.Enum):
    """What becomes of a step's gradients."""

    APPLY = enum.auto()
    REPEAT = enum.auto()  # They are dropped, and the same step is computed again.
    SKIP = enum.auto()  # They are dropped, and the step counts as taken.


class Fp16Overflow(RunError):
    """No loss scale can make a step finite. All ranks raise this together, while their state is whole."""


class LossScaler:
    """Decides whether a step is applied. It is given sums over all ranks, so all ranks decide alike.

    Small gradients underflow in fp16, so the loss is multiplied by `scale` before backward. When a gradient overflows,
    the scale halves and the step is repeated. It doubles after a long time without.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.failures = 0  # steps in a row that were skipped
        self.nonfinite = ""  # what was not finite in the latest of them
        self._scale = _INITIAL_SCALE
        self._clean_steps = 0

    @property
    def scale(self) -> float:
        """The factor on the loss."""
        return self._scale if self.enabled else 1.0

    def judge(self, step: int, losses: dict[str, float], grad_norms: dict[str, float]) -> Verdict:
        """Return what to do about a step with these values, and adjust the scale."""
        bad_losses = [name for name, value in losses.items() if name.endswith("loss") and not math.isfinite(value)]
        bad_grads = [f"the gradient of {module}" for module, norm in grad_norms.items() if not math.isfinite(norm)]
        if not bad_losses and not bad_grads:
            self.failures = 0
            self._clean_steps += 1
            if self.enabled and self._clean_steps % _GROWTH_INTERVAL == 0:
                self._scale *= 2
            return Verdict.APPLY

        if self.enabled and not bad_losses and self._scale > 1:  # routine, as the scale is always tried a little higher
            self._scale /= 2
            self._clean_steps = 0
            log.debug("Repeating step %d with a loss scale of %g.", step + 1, self._scale)
            return Verdict.REPEAT

        bad_terms = [name for name in bad_losses if name != "total_loss"]
        nonfinite = ", ".join(bad_terms or bad_losses or bad_grads)
        if self.enabled:
            raise Fp16Overflow(f"Step {step + 1} overflows fp16 in {nonfinite}.")
        self.failures += 1
        self.nonfinite = nonfinite
        log.warning("Skipping step %d. Not finite: %s.", step + 1, nonfinite)
        return Verdict.SKIP

    def raise_if_diverged(self, steps_done: int, total_steps: int) -> None:
        """Stop a run whose steps keep being skipped."""
        patience = min(steps_done, _PATIENCE_AT_THE_END) if steps_done == total_steps else _PATIENCE
        if self.failures >= patience:
            raise UserError(
                f"Stopping after {self.failures} skipped steps in a row. Not finite: {self.nonfinite}. The last good "
                "checkpoint is kept. Resume with train.precision=fp32, or start again with a lower optim.base_lr."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the state, under the names that checkpoints store."""
        return {
            "scale": self._scale,
            "clean_steps": self._clean_steps,
            "failures": self.failures,
            "culprits": self.nonfinite,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        self._scale = state["scale"]
        self._clean_steps = state["clean_steps"]
        self.failures = state["failures"]
        self.nonfinite = state["culprits"]
