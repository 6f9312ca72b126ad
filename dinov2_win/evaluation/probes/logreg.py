"""Logistic regression."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.config.flags import flag, whole_number
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.evaluation.probes.base import Fitted, Probe, choose_on_val_flag

if TYPE_CHECKING:
    from dinov2_win.evaluation.features import FeatureExtractor
    from dinov2_win.evaluation.tasks import ClassificationTask


@dataclass(frozen=True, kw_only=True)
class LogRegProbe(Probe):
    """A linear layer is fitted by L-BFGS, at the best of many strengths of regularization."""

    name = "logreg"
    title = "Logistic regression"
    other_names = ("log_regression",)
    sees_whole_images = True  # as in the original

    selection_data: str | None = flag(
        None,
        "the images on which to choose the regularisation, C (default: a tenth of the training images)",
        "--finetune-dataset-str",
        metavar="DIR|SPEC",
    )
    select_on_val: bool = choose_on_val_flag()
    solver_device: str = flag("cpu", "where to fit the regression", "--train-features-device", choices=("cpu", "cuda"))
    dtype: str = flag("float64", "the precision of the fit", "--train-dtype", choices=("float32", "float64"))
    max_iterations: int = flag(
        1000, "the solver's most iterations for each C", "--max-train-iters", parse=whole_number(), metavar="N"
    )

    def data_request(self, request: DataRequest) -> DataRequest:
        if not self.selection_data or is_same_dataset(self.selection_data, request.val_data or request.data):
            return request
        return dataclasses.replace(request, selection_data=self.selection_data)

    def fit(self, task: ClassificationTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        from dinov2_win.evaluation.classification import logreg

        return logreg.fit(task, extractor, self)
