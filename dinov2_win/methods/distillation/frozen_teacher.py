"""The model that distillation learns from, as the ranks know it, and what a new run takes from it."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.config import Config, with_values
from dinov2_win.data.transforms.augment import normalize
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.data.transforms.views import NUM_GLOBAL_VIEWS
from dinov2_win.errors import UserError
from dinov2_win.methods.base import Reference
from dinov2_win.methods.costs import Pass
from dinov2_win.methods.encoders import BackboneWithHeads, Encoder
from dinov2_win.methods.network import Network
from dinov2_win.methods.start import Start, following, head_settings, start_from_weights, with_normalization_of
from dinov2_win.models.architecture import Architecture, HeadShape
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.storage.foreign_weights import head_shapes
from dinov2_win.storage.reading import read_weights

FROZEN = "frozen"  # its prefix in a checkpoint

log = logging.getLogger(__name__)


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


def start_distilling(config: Config, cli_keys: frozenset[str]) -> Start:
    """Read `--teacher`, and any `--init`."""
    source = config.distill.teacher
    teacher = read_weights(source)
    config = _with_what_distillation_needs(teacher, config, cli_keys)

    wants_heads = config.student.keep_heads
    can_keep_heads = wants_heads and config.distill.loss == "dino"
    start = start_from_weights(with_values(config, {"student.keep_heads": can_keep_heads}), cli_keys)
    config = with_values(start.config, {"student.keep_heads": wants_heads})

    has_kept_heads = any(not name.startswith("backbone.") for name in start.tensors)
    config, frozen_teacher, tensors = _learn_from(teacher, config, cli_keys, has_kept_heads)
    return Start(config, start.tensors | tensors, {source: teacher} | start.models, dataclasses.asdict(frozen_teacher))


def _with_what_distillation_needs(teacher: BackboneWeights, config: Config, cli_keys: frozenset[str]) -> Config:
    """Choose the loss, and unless the user has chosen the student's channels, give it the teacher's."""
    source = config.distill.teacher
    if config.student.in_chans == 3 and "student.in_chans" not in cli_keys:
        config = following(source, {"student.in_chans": teacher.arch.in_chans}, config, cli_keys)
    if config.distill.loss == "dino" and not teacher.heads:
        raise UserError(f"{source} has no heads, which distill.loss=dino needs. Use distill.loss=features.")
    if config.distill.loss == "features" or not teacher.heads:
        log.info("Distilling the features of %s.", source)
        return with_values(config, {"distill.loss": "features", "crops.local_crops_number": 0})
    log.info("Distilling %s through its heads.", source)
    return with_values(config, {"distill.loss": "dino"})


def _learn_from(
    teacher: BackboneWeights, config: Config, cli_keys: frozenset[str], has_kept_heads: bool
) -> tuple[Config, FrozenTeacher, Tensors]:
    source = config.distill.teacher
    channels = config.student.in_chans
    if channels == teacher.arch.in_chans:
        config = with_normalization_of(teacher, config)
    else:
        log.warning(
            "%s takes %d channels, so its first layer is converted to the student's %d.",
            source,
            teacher.arch.in_chans,
            channels,
        )
        teacher = teacher.with_channels(channels)

    tensors = {f"backbone.{name}": tensor for name, tensor in teacher.tensors.items()}
    shapes = {}
    if config.distill.loss == "dino":
        shapes = head_shapes(teacher, source)
        tensors |= teacher.heads
        config = _with_prototypes_of(shapes, config, cli_keys, has_kept_heads)

    # The statistics of a teacher whose channels were adapted no longer apply. It sees the student's pixels as they are.
    own_statistics = len(teacher.preprocessing.mean) == channels
    mean, std = (list(teacher.preprocessing.mean), list(teacher.preprocessing.std)) if own_statistics else (None, None)
    frozen = {f"{FROZEN}.{name}": tensor for name, tensor in tensors.items()}
    return config, FrozenTeacher(teacher.arch, shapes, mean, std), frozen


def _with_prototypes_of(
    shapes: Mapping[str, HeadShape], config: Config, cli_keys: frozenset[str], has_kept_heads: bool
) -> Config:
    """The student's heads are its own, but each must score as many prototypes as the teacher's."""
    source = config.distill.teacher
    needed = {key: value for key, value in head_settings(shapes).items() if key.endswith(("prototypes", "head"))}
    if not config.ibot.loss_weight:
        needed = {key: value for key, value in needed.items() if key.startswith("dino.")}
    matching = following(source, needed, config, cli_keys)
    if has_kept_heads and matching.head_shapes != config.head_shapes:
        raise UserError(
            f"The heads of {config.student.pretrained_weights} score other prototypes than those of {source}, so they "
            "cannot be kept. Add student.keep_heads=false, or distill.loss=features."
        )
    return matching
