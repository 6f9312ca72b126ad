"""What a new run takes from the weights that it starts from, and from the teacher that it distills."""

import dataclasses
import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from dinov2_win.config import Config, flatten, with_values
from dinov2_win.config.schema import ARCHITECTURES
from dinov2_win.config.validation import check_image_settings
from dinov2_win.errors import UserError
from dinov2_win.method.base import Role
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.model.architecture import HeadShape
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.heads import head_shapes
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS
from dinov2_win.weights.reading import read_weights

log = logging.getLogger(__name__)


class InitialWeights(NamedTuple):
    """The config as the weights amend it, and the tensors that are not to be drawn at random."""

    config: Config
    tensors: Tensors  # the student's by their names, and a frozen teacher's by those in a checkpoint
    frozen_teacher: FrozenTeacher | None = None
    models: Mapping[str, BackboneWeights] = MappingProxyType({})  # as they were read, by their names


def read_initial_weights(config: Config, cli_keys: frozenset[str]) -> InitialWeights:
    """Read `--init` and `--teacher`. What they show wins over a preset, but not over the command line's `cli_keys`."""
    teacher = read_weights(config.distill.teacher) if config.distill.teacher else None
    if teacher:
        config = _with_what_distillation_needs(teacher, config, cli_keys)
    tensors: Tensors = {}
    models = {config.distill.teacher: teacher} if teacher else {}
    if source := config.student.pretrained_weights:
        given_keys = [key for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in cli_keys]
        models[source] = read_weights(source, {key: getattr(config.student, key) for key in given_keys})
        config, tensors = _start_from_weights(models[source], config, cli_keys)
    check_image_settings(config)
    if teacher is None:
        return InitialWeights(config, tensors, models=models)

    has_kept_heads = any(not name.startswith("backbone.") for name in tensors)
    config, frozen_teacher, teacher_tensors = _learn_from(teacher, config, cli_keys, has_kept_heads)
    return InitialWeights(config, tensors | teacher_tensors, frozen_teacher, models)


def _start_from_weights(backbone: BackboneWeights, config: Config, cli_keys: frozenset[str]) -> tuple[Config, Tensors]:
    source = config.student.pretrained_weights
    config = _with_architecture_of(backbone, config, cli_keys)

    has_same_channels = config.student.in_chans == backbone.arch.in_chans
    if has_same_channels:
        config = _with_normalization_of(backbone, config)
    if not config.adapt.trains_everything:
        config = _with_defaults(
            config,
            {"student.position_size": backbone.arch.image_size, "adapt.train_patch_embedding": not has_same_channels},
        )
    check_image_settings(config)

    backbone = backbone.with_channels(config.student.in_chans).resized(config.architecture.image_size)
    tensors = {f"backbone.{name}": tensor for name, tensor in backbone.tensors.items()}
    if not config.student.keep_heads or config.distill.loss == "features":
        return config, tensors
    shapes = head_shapes(backbone, source)
    if not shapes:
        log.warning("%s has no heads to keep, so the run starts with fresh ones.", source)
        return config, tensors
    log.info("Keeping the heads of %s.", source)
    return _following(source, _head_settings(shapes), config, cli_keys), tensors | backbone.heads


def _with_what_distillation_needs(teacher: BackboneWeights, config: Config, cli_keys: frozenset[str]) -> Config:
    """Choose the loss, and unless the user has chosen the student's channels, give it the teacher's."""
    source = config.distill.teacher
    if config.student.in_chans == 3 and "student.in_chans" not in cli_keys:
        config = _following(source, {"student.in_chans": teacher.arch.in_chans}, config, cli_keys)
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
        config = _with_normalization_of(teacher, config)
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
    frozen = {f"{Role.FROZEN.value}.{name}": tensor for name, tensor in tensors.items()}
    return config, FrozenTeacher(teacher.arch, shapes, mean, std), frozen


def _with_prototypes_of(
    shapes: Mapping[str, HeadShape], config: Config, cli_keys: frozenset[str], has_kept_heads: bool
) -> Config:
    """The student's heads are its own, but each must score as many prototypes as the teacher's."""
    source = config.distill.teacher
    needed = {key: value for key, value in _head_settings(shapes).items() if key.endswith(("prototypes", "head"))}
    if not config.ibot.loss_weight:
        needed = {key: value for key, value in needed.items() if key.startswith("dino.")}
    matching = _following(source, needed, config, cli_keys)
    if has_kept_heads and matching.head_shapes != config.head_shapes:
        raise UserError(
            f"The heads of {config.student.pretrained_weights} score other prototypes than those of {source}, so they "
            "cannot be kept. Add student.keep_heads=false, or distill.loss=features."
        )
    return matching


def _head_settings(shapes: Mapping[str, HeadShape]) -> dict[str, Any]:
    settings: dict[str, Any] = {"ibot.separate_head": "ibot" in shapes}
    for section, shape in shapes.items():
        settings |= {f"{section}.head_{name}": value for name, value in dataclasses.asdict(shape).items()}
        if shape.nlayers == 1:  # which has no hidden layer
            del settings[f"{section}.head_hidden_dim"]
    return settings


def _with_architecture_of(backbone: BackboneWeights, config: Config, cli_keys: frozenset[str]) -> Config:
    asked = dataclasses.asdict(config.architecture)
    stored = dataclasses.asdict(backbone.arch)
    del stored["image_size"]  # the position embedding is resized
    if "student.in_chans" in cli_keys or config.student.in_chans != 3:
        del stored["in_chans"]  # the first layer is adapted
    if asked["layerscale"] and stored["layerscale"]:
        del stored["layerscale"]  # only an initial value
    changes = {f"student.{key}": value for key, value in stored.items() if value != asked[key]}

    if "student.arch" in cli_keys:
        cli_keys |= {"student.embed_dim", "student.depth", "student.num_heads"}
    config = _following(config.student.pretrained_weights, changes, config, cli_keys)

    sizes = (backbone.arch.embed_dim, backbone.arch.depth, backbone.arch.num_heads)
    names = {named_sizes: name for name, named_sizes in ARCHITECTURES.items()}
    return with_values(config, {"student.arch": names.get(sizes, config.student.arch)})


def _with_normalization_of(backbone: BackboneWeights, config: Config) -> Config:
    """Weights keep the normalization that they were trained with, unless the user gave another."""
    keys = ("mean", "std") if config.data.stretch_each_image else ("mean", "std", "value_range")
    stored = {f"data.{key}": getattr(backbone.preprocessing, key) for key in keys}
    return _with_defaults(config, {key: list(values) for key, values in stored.items() if values})


def _with_defaults(config: Config, values: dict[str, Any]) -> Config:
    """Give `values` to those of their settings that are `auto`."""
    current = flatten(config)
    return with_values(config, {key: value for key, value in values.items() if current[key] is None})


def _following(source: str, values: dict[str, Any], config: Config, cli_keys: frozenset[str]) -> Config:
    """Take on the `values` that `source` needs. Contradicting them on the command line is an error."""
    current = flatten(config)
    changes = {key: value for key, value in values.items() if value != current[key]}
    conflicts = {key: value for key, value in changes.items() if key in cli_keys}
    if conflicts:
        raise UserError(f"{source} has {_as_settings(conflicts)}, which the command line contradicts. Leave that out.")
    if changes:
        log.info("Following %s: %s.", source, _as_settings(changes))
    return with_values(config, changes)


def _as_settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
