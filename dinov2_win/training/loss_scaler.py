"""What to do about a step whose loss or gradient is not finite."""

import logging
import math
from dataclasses import dataclass

from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

PATIENCE = 10  # skipped steps in a row
_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000


@dataclass
class LossScaler:
    """Also fp16's dynamic loss scale. Its inputs are sums over all ranks, so all decide alike."""

    scale: float = _FIRST_SCALE
    clean_steps: int = 0
    failures: int = 0
    culprits: str = ""

    def should_step(self, step: int, losses: dict[str, float], norms: dict[str, float], scaling: bool) -> bool:
        bad_losses = [name for name, value in losses.items() if name.endswith("loss") and not math.isfinite(value)]
        bad_norms = [f"the gradient of {name}" for name, value in norms.items() if not math.isfinite(value)]
        if not bad_losses and not bad_norms:
            self.failures, self.clean_steps = 0, self.clean_steps + 1
            if scaling and self.clean_steps % _GROWTH_INTERVAL == 0:
                self.scale *= 2
            return True
        if scaling and not bad_losses and self.scale > 1:  # routine: the scale is always tried a little higher
            self.scale, self.clean_steps = self.scale / 2, 0
            return False
        self.failures += 1
        self.culprits = ", ".join(bad_losses[:-1] or bad_losses or bad_norms)  # total_loss comes last
        log.warning("Skipping step %d. Not finite: %s.", step + 1, self.culprits)
        return False

    def check(self, patience: int = PATIENCE) -> None:
        if self.failures >= patience:
            raise UserError(
                f"Stopping after {self.failures} skipped steps in a row. Not finite: {self.culprits}. The last good "
                "checkpoint is kept. Resume with train.precision=fp32, or start again with a lower optim.base_lr."
            )
