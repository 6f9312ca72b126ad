"""Exporting a whole model, with its head and the names of its outputs, for onnxruntime."""

import importlib.resources
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dinov2_win.data.manifest.targets import ANOMALY, CLASSIFY, MULTILABEL, REGRESS, SEGMENT
from dinov2_win.errors import UserError
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.segmentation.segmenters import KnnSegmenter
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.storage.exports import writing

_MEANINGS = {
    CLASSIFY: "[batch, classes]: the probability of each class",
    MULTILABEL: "[batch, classes]: the probability of each tag, which an image has above 0.5",
    REGRESS: "[batch, 1]: the number",
    ANOMALY: "[batch, 1]: the anomaly score, which raises the alarm above the threshold",
    SEGMENT: "[batch, classes, height, width]: the score of each class, of which the highest wins",
}


class _WholeModel(nn.Module):
    def __init__(self, vit: VisionTransformer, head: Any, is_segmenter: bool) -> None:
        super().__init__()
        self.vit = vit
        self._head = head
        self._is_segmenter = is_segmenter
        self.decoder = getattr(head, "decoder", None)  # so that the exporter finds its weights

    def forward(self, images: Tensor) -> tuple[Tensor]:
        if self._is_segmenter:
            return (self._head.logits(FeatureKind.TOKENS.of(self.vit, images)[:, 1:], images),)
        kind = self._head.kind
        return (self._head.outputs(self.vit(images) if kind is FeatureKind.CLASS_TOKEN else kind.of(self.vit, images)),)


def export_model(model: StoredModel, folder: Path, overwrite: bool) -> None:
    """Write the model for images of the size that it was fitted at, with a program that uses it without torch."""
    if not hasattr(model.head, "logits" if model.legend else "outputs"):
        raise UserError(f"A head of the kind {model.head.name} cannot be exported. For its backbone, use --weights.")
    backbone = model.backbone.resized(model.backbone.preprocessing.image_size)
    description: dict[str, Any] = {
        "task": model.task,
        "classes": model.classes,
        "outputs": _MEANINGS[model.task],
        "tile_size": model.settings.get("data.tile_size", 0),
    }
    if model.task == ANOMALY:
        description["threshold"] = vars(model.head)["threshold"]
    if model.legend:
        description["takes_windows"] = not isinstance(model.head, KnnSegmenter)
        description["mask_values"] = model.legend.stored_values()
        description["mask_colors"] = model.legend.colors().tolist() if model.legend.has_colors else None
    example = importlib.resources.files(__package__).joinpath("onnx_example.py").read_text("utf-8")
    module = _WholeModel(backbone.build(), model.head, is_segmenter=bool(model.legend))
    writing.export_onnx(backbone, folder, overwrite, writing.OnnxContent(module, ["outputs"], example, description))
