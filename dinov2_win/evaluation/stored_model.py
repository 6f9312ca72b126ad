"""A model of `evaluate` or `fit` in one safetensors file: the backbone, its head, and the names of the classes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from dinov2_win.data.images.label_masks import Legend
from dinov2_win.errors import UserError
from dinov2_win.evaluation.classification.predictors import KnnPredictor, LinearPredictor, Predictor
from dinov2_win.evaluation.fitting.anomalies import AnomalyDetector
from dinov2_win.evaluation.fitting.objectives import NumberPredictor, TagPredictor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.probes import PROBES
from dinov2_win.evaluation.segmentation.segmenters import FineSegmenter, KnnSegmenter, LinearSegmenter, Segmenter
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.migrations import MODEL_VERSION, upgrade_model
from dinov2_win.storage.reading import from_metadata
from dinov2_win.storage.tensor_files import read_safetensors, write_safetensors

SETTINGS_TO_REPEAT = ("data.tile_size", "data.min_tile_contrast", "data.stack_slices", "train.precision")
_IMAGE_HEADS = (KnnPredictor, LinearPredictor, TagPredictor, NumberPredictor, AnomalyDetector)
_USUAL_HEADS = (*_IMAGE_HEADS, KnnSegmenter, LinearSegmenter, FineSegmenter)
_STATE = "state"  # the field of a head that holds a module's tensors

Head = Predictor | TagPredictor | NumberPredictor | AnomalyDetector | Segmenter


@dataclass(frozen=True)
class StoredModel:
    """All that `predict` needs."""

    backbone: BackboneWeights
    head: Head
    classes: list[str]
    settings: dict[str, Any]  # the evaluation's values of `SETTINGS_TO_REPEAT`
    task: str
    legend: Legend | None = None  # for segmentation

    def save(self, path: Path) -> None:
        """Write the file."""
        fields = {own.name: getattr(self.head, own.name) for own in dataclasses.fields(self.head) if own.init}
        fields |= {f"{_STATE}.{name}": tensor for name, tensor in fields.pop(_STATE, {}).items()}
        tensors = {f"backbone.{name}": tensor for name, tensor in self.backbone.tensors.items()}
        tensors |= {
            f"head.{name}": value.clone(memory_format=torch.contiguous_format)
            for name, value in fields.items()
            if isinstance(value, Tensor)
        }
        metadata = {
            "version": MODEL_VERSION,
            "backbone": self.backbone.metadata(),
            "head": self.head.name,
            "head_settings": {name: value for name, value in fields.items() if not isinstance(value, Tensor)},
            "classes": self.classes,
            "legend": self.legend
            and {name: getattr(self.legend, name) for name in ("codes", "palette_indices", "titles")},
            "task": self.task,
            "settings": self.settings,
        }
        write_safetensors(path, tensors, metadata)

    @classmethod
    def load(cls, path: Path) -> "StoredModel":
        """Read the file, and check it for damage."""
        try:
            tensors, metadata = read_safetensors(path)
        except (OSError, SafetensorError, ValueError) as error:
            raise UserError(f"{path} is damaged, or not an evaluation's model ({error}).") from error
        if not metadata or "head_settings" not in metadata:
            raise UserError(f"{path} is not an evaluation's model. Give the --output-dir of `fit` or of `evaluate`.")
        metadata = upgrade_model(path, metadata)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        settings = metadata["head_settings"]
        if "kind" in settings:
            settings["kind"] = FeatureKind(settings["kind"])
        fields: dict[str, Any] = {_STATE: state} if (state := part(f"head.{_STATE}.")) else part("head.")
        return cls(
            backbone=from_metadata(path, part("backbone."), metadata["backbone"]),
            head=_head_class(metadata["head"])(**fields, **settings),
            classes=metadata["classes"],
            legend=metadata["legend"] and Legend(**metadata["legend"]),
            settings=metadata["settings"],
            task=metadata["task"],
        )


def _head_class(name: str) -> type:
    heads: list[Any] = [*_USUAL_HEADS, *(head for probe in PROBES for head in probe.own_heads())]
    for head in heads:
        if head.name == name:
            return head
    raise UserError(f"This model has a head of the kind {name}, which this release lacks. Upgrade dinov2_win.")
