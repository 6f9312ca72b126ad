"""An evaluation's model in one safetensors file: the backbone, what was fitted on it, and the names of the classes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from dinov2_win.data.images.label_masks import Legend
from dinov2_win.errors import UserError, check_format_version
from dinov2_win.evaluation.classification.predictors import KnnPredictor, LinearPredictor, Predictor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.probes import PROBES
from dinov2_win.evaluation.segmentation.segmenters import KnnSegmenter, LinearSegmenter, Segmenter
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.reading import from_metadata
from dinov2_win.storage.tensor_files import read_safetensors, write_safetensors

VERSION = 1
SETTINGS_TO_REPEAT = ("data.tile_size", "data.min_tile_contrast", "data.stack_slices", "train.precision")
_USUAL_HEADS = (KnnPredictor, LinearPredictor, KnnSegmenter, LinearSegmenter)

Head = Predictor | Segmenter


@dataclass(frozen=True)
class StoredModel:
    """All that `predict` needs."""

    backbone: BackboneWeights
    head: Head
    classes: list[str]
    settings: dict[str, Any]  # the evaluation's values of `SETTINGS_TO_REPEAT`
    legend: Legend | None = None  # for segmentation

    def save(self, path: Path) -> None:
        """Write the file."""
        fields = vars(self.head)
        tensors = {f"backbone.{name}": tensor for name, tensor in self.backbone.tensors.items()}
        tensors |= {f"head.{name}": value.clone() for name, value in fields.items() if isinstance(value, Tensor)}
        metadata = {
            "version": VERSION,
            "backbone": self.backbone.metadata(),
            "head": self.head.name,
            "head_settings": {name: value for name, value in fields.items() if not isinstance(value, Tensor)},
            "classes": self.classes,
            "legend": self.legend and {"codes": self.legend.codes, "palette_indices": self.legend.palette_indices},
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
            raise UserError(f"{path} is not an evaluation's model. Give the --output-dir of `evaluate`.")
        check_format_version(path, metadata["version"], VERSION)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        settings = metadata["head_settings"]
        if "kind" in settings:
            settings["kind"] = FeatureKind(settings["kind"])
        return cls(
            backbone=from_metadata(path, part("backbone."), metadata["backbone"]),
            head=_head_class(metadata["head"])(**part("head."), **settings),
            classes=metadata["classes"],
            legend=metadata["legend"] and Legend(**metadata["legend"]),
            settings=metadata["settings"],
        )


def _head_class(name: str) -> type:
    heads: list[Any] = [*_USUAL_HEADS, *(head for probe in PROBES for head in probe.own_heads())]
    for head in heads:
        if head.name == name:
            return head
    raise UserError(f"This model has a head of the kind {name}, which this release lacks. Upgrade dinov2_win.")
