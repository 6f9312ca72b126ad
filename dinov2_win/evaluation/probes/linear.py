"""The paper's linear probe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.config.flags import Form, above_zero, flag, whole_number
from dinov2_win.evaluation.probes.base import Fitted, Probe, choose_on_val_flag, quick_flag

if TYPE_CHECKING:
    from dinov2_win.evaluation.features import FeatureExtractor
    from dinov2_win.evaluation.tasks import ClassificationTask


@dataclass(frozen=True, kw_only=True)
class LinearProbe(Probe):
    """A grid of linear layers is trained by SGD, and the best is kept."""

    name = "linear"
    title = "The linear probe"

    quick: bool = quick_flag()
    epochs: int = flag(10, "the length of training; each epoch is saved", parse=whole_number(), metavar="N")
    epoch_length: int | None = flag(
        None,
        "the steps in an epoch (default: 1250, or with --quick, ten passes over the images)",
        parse=whole_number(),
        metavar="STEPS",
    )
    learning_rates: Sequence[float] = flag(
        (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1),
        "the rates to try side by side",
        form=Form.LIST,
        parse=above_zero,
        metavar="RATE",
    )
    eval_period: int = flag(
        1250,
        "print the score so far this often, or never if 0",
        "--eval-period-iterations",
        parse=whole_number(0),
        metavar="STEPS",
    )
    no_resume: bool = flag(False, "start again, even if --output-dir has saved progress")
    initial_classifiers: str | None = flag(
        None, "start from the classifiers saved in this file", "--classifier-fpath", metavar="FILE"
    )
    select_on_val: bool = choose_on_val_flag()
    save_checkpoint_frequency: str | None = flag(None, "")  # The original's flag has no effect.
    batch_size: int | None = None  # over all ranks, as `evaluate` has it

    def fit(self, task: ClassificationTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        from dinov2_win.evaluation.classification import linear

        return linear.fit(task, extractor, self, folder)
