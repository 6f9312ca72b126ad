"""A model that a method learns from and never changes. It may be of another family than the student."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.transforms.augment import normalize
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.data.transforms.views import NUM_GLOBAL_VIEWS
from dinov2_win.methods.base import Reference
from dinov2_win.methods.costs import Pass
from dinov2_win.methods.encoders import BackboneWithHeads, Encoder
from dinov2_win.methods.network import Network
from dinov2_win.models.architecture import Architecture, HeadShape
from dinov2_win.storage.backbone import BackboneWeights, Tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrozenTeacher:
    """A model's shape, and the normalization of its images. Checkpoints store these fields, under these names."""

    arch: Architecture
    heads: dict[str, HeadShape]  # none if its features are distilled
    mean: list[float] | None  # None stands for the student's
    std: list[float] | None

    @classmethod
    def of(cls, weights: BackboneWeights, source: str, channels: int) -> tuple["FrozenTeacher", Tensors]:
        """Return the backbone that was read from `source`, for images with so many `channels`, and its tensors."""
        mean, std = list(weights.preprocessing.mean), list(weights.preprocessing.std)
        teacher = cls(weights.arch, {}, mean, std)
        if channels != weights.arch.in_chans:
            log.warning(
                "%s takes %d channels, so its first layer is converted to the student's %d.",
                source,
                weights.arch.in_chans,
                channels,
            )
            weights = weights.with_channels(channels)
            teacher = cls(weights.arch, {}, None, None)  # Its statistics no longer apply.
        return teacher, {f"backbone.{name}": tensor for name, tensor in weights.tensors.items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "FrozenTeacher":
        """Undo `dataclasses.asdict`."""
        heads = {section: HeadShape(**shape) for section, shape in record["heads"].items()}
        return cls(Architecture(**record["arch"]), heads, record["mean"], record["std"])

    def build(self) -> Network:
        """Return the network."""
        return Network(BackboneWithHeads(self.arch, self.heads) if self.heads else Encoder(self.arch))

    def pass_of(self, network: Network, config: Config) -> Pass:
        """Return what that `network` computes for an image."""
        return Pass(network, [(NUM_GLOBAL_VIEWS, self.side_for(config.crops.global_crops_size, config))])

    def reference(self, network: Network, config: Config) -> Reference:
        """Return it as a model to be scored beside the student."""
        return Reference("frozen teacher", "teacher_knn_top1", network, self.preprocessing(config))

    def side_for(self, student_side: int, config: Config) -> int:
        """Return the side at which this model cuts an image into the same patches as the student."""
        return student_side // config.student.patch_size * self.arch.patch_size

    def preprocessing(self, config: Config) -> Preprocessing:
        """Return how this model sees the images that the student is scored on."""
        students = Preprocessing.from_config(config)
        side = self.side_for(students.image_size, config)
        return dataclasses.replace(
            students, image_size=side, mean=self.mean or students.mean, std=self.std or students.std
        )

    def own_view(self, crops: Tensor, config: Config) -> Tensor:
        """Return the student's `crops` [B, C, S, S] with this model's normalization and size."""
        students = Preprocessing.from_config(config)
        own = self.preprocessing(config)
        if not np.array_equal([students.mean, students.std], [own.mean, own.std]):
            # These are this model's statistics, in the units of the student's normalized pixels.
            mean = np.subtract(own.mean, students.mean) / students.std
            std = np.divide(own.std, students.std)
            crops = normalize(crops, mean.tolist(), std.tolist())
        side = self.side_for(crops.shape[-1], config)
        if side == crops.shape[-1]:
            return crops
        return F.interpolate(crops.float(), (side, side), mode="bicubic", antialias=True).to(crops.dtype)
