"""The model that distillation learns from, as the ranks know it before they have its weights."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.augment import normalize
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.method.base import Network, Role
from dinov2_win.method.network import BackboneWithHeads, Encoder
from dinov2_win.model.architecture import Architecture, HeadShape


@dataclass(frozen=True)
class FrozenTeacher:
    """A model's shape, and the normalization of its images. Checkpoints store these fields, under these names."""

    arch: Architecture
    heads: dict[str, HeadShape]  # none if its features are distilled
    mean: list[float] | None  # None stands for the student's
    std: list[float] | None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "FrozenTeacher":
        """Undo `dataclasses.asdict`."""
        heads = {section: HeadShape(**shape) for section, shape in record["heads"].items()}
        return cls(Architecture(**record["arch"]), heads, record["mean"], record["std"])

    def build(self) -> Network:
        """Return the network, on the meta device."""
        with torch.device("meta"):
            module = BackboneWithHeads(self.arch, self.heads) if self.heads else Encoder(self.arch)
        return Network(module, Role.FROZEN)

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
            crops = normalize(crops.clone(), mean.tolist(), std.tolist())
        side = self.side_for(crops.shape[-1], config)
        if side == crops.shape[-1]:
            return crops
        return F.interpolate(crops.float(), (side, side), mode="bicubic", antialias=True).to(crops.dtype)
