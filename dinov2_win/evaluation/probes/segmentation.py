"""A class for each pixel."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.config.flags import dataset_flag, flag, whole_number
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.evaluation.probes.base import Fitted, Probe, quick_flag

if TYPE_CHECKING:
    from dinov2_win.evaluation.features import FeatureExtractor
    from dinov2_win.evaluation.tasks import SegmentationTask


@dataclass(frozen=True, kw_only=True)
class SegmentationProbe(Probe):
    """A linear layer on the patches, or patch k-NN. Masks that are not named are looked for near their images."""

    name = "segmentation"
    title = "Segmentation"
    sees_whole_images = True

    masks: str | None = dataset_flag(None, "the masks of --data")
    train_masks: str | None = dataset_flag(None, "the masks of --train-data")
    val_masks: str | None = dataset_flag(None, "the masks of --val-data")
    quick: bool = quick_flag()
    steps: int | None = flag(
        None,
        "the probe's length (default: 100 passes, within 500 to 40,000)",
        parse=whole_number(1, 10**7),
        metavar="N",
    )
    fresh_crops: bool = flag(False, "compute new crops for every step, as the paper does, even of few images")
    batch_size: int | None = None  # over all ranks, as `evaluate` has it

    def data_request(self, request: DataRequest) -> DataRequest:
        masks = self.masks or self.train_masks or ""
        return dataclasses.replace(request, by_masks=True, masks=masks, val_masks=self.val_masks or "")

    def fit(self, task: SegmentationTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        from dinov2_win.evaluation.segmentation import linear, patch_knn

        if self.quick:
            return Fitted(patch_knn.fit(extractor, task.train, task.legend), {"method": "patch k-NN"})
        settings = linear.ProbeSettings.of(self, len(task.train.images), extractor)
        head = linear.fit(extractor, task.train, task.legend, settings)
        return Fitted(head, {"method": "linear probe", **dataclasses.asdict(settings)})
