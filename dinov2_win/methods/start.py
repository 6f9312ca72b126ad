"""What a new run takes from the weights that it starts from."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dinov2_win.config import Config, flatten, with_values
from dinov2_win.config.inheritance import Given
from dinov2_win.config.schema import ARCHITECTURES
from dinov2_win.config.validation import check_image_settings
from dinov2_win.errors import UserError
from dinov2_win.models.architecture import HeadShape
from dinov2_win.models.families import family_named
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.storage.foreign_weights import head_shapes
from dinov2_win.storage.reading import read_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """The config as the weights amend it, and the tensors that are not to be drawn at random."""

    config: Config
    tensors: Tensors = field(default_factory=dict)  # the student's by their names, others' by those in a checkpoint
    models: dict[str, BackboneWeights] = field(default_factory=dict)  # as they were read, by their names
    record: dict[str, Any] = field(default_factory=dict)  # JSON, which the method gets at every start of the run

    @property
    def fits_fp16(self) -> bool:
        """Whether the families of all of the run's networks tolerate that precision."""
        families = {self.config.student.family, *(model.arch.family for model in self.models.values())}
        return all(family_named(name).fits_fp16 for name in families)


def start_from_weights(config: Config, cli_keys: frozenset[str]) -> Start:
    """Read `--init`. What it shows wins over a preset, but not over the command line's `cli_keys`."""
    source = config.student.pretrained_weights
    if "student.patch_size" in cli_keys:
        config = _with_whole_patches(config, cli_keys)
    if not source:
        check_image_settings(config)
        return Start(config)
    backbone = read_weights(source, Given(config, cli_keys).arch_overrides)
    models = {source: backbone}
    asked_patch = config.student.patch_size
    config = _with_architecture_of(backbone, config, cli_keys)
    if config.student.patch_size != asked_patch:
        config = _with_whole_patches(config, cli_keys)

    has_same_channels = config.student.in_chans == backbone.arch.in_chans
    if has_same_channels:
        config = with_normalization_of(backbone, config)
    if not config.adapt.trains_everything:
        config = _with_defaults(
            config,
            {"student.position_size": backbone.arch.image_size, "adapt.train_patch_embedding": not has_same_channels},
        )
    check_image_settings(config)

    backbone = backbone.with_channels(config.student.in_chans).resized(config.architecture.image_size)
    tensors = {f"backbone.{name}": tensor for name, tensor in backbone.tensors.items()}
    if not config.student.keep_heads:
        return Start(config, tensors, models)
    shapes = head_shapes(backbone, source)
    if not shapes:
        log.warning("%s has no heads to keep, so the run starts with fresh ones.", source)
        return Start(config, tensors, models)
    log.info("Keeping the heads of %s.", source)
    return Start(following(source, head_settings(shapes), config, cli_keys), tensors | backbone.heads, models)


def head_settings(shapes: Mapping[str, HeadShape]) -> dict[str, Any]:
    """Return the settings that give heads these shapes."""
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
    config = following(config.student.pretrained_weights, changes, config, cli_keys)

    sizes = (backbone.arch.embed_dim, backbone.arch.depth, backbone.arch.num_heads)
    names = {named_sizes: name for name, named_sizes in ARCHITECTURES.items()}
    return with_values(config, {"student.arch": names.get(sizes, config.student.arch)})


def _with_whole_patches(config: Config, cli_keys: frozenset[str]) -> Config:
    """Round a preset's sizes, which were meant for another patch size."""
    patch = config.student.patch_size
    values = flatten(config)
    keys = ["crops.global_crops_size", *(["crops.local_crops_size"] if config.crops.local_crops_number else [])]
    sizes = {key: values[key] for key in keys if key not in cli_keys and values[key] % patch}
    fitted = {key: max(round(size / patch), 1) * patch for key, size in sizes.items()}
    if fitted:
        log.info("To fit patches of %d pixels: %s.", patch, _as_settings(fitted))
    return with_values(config, fitted)


def with_normalization_of(backbone: BackboneWeights, config: Config) -> Config:
    """Weights keep the normalization that they were trained with, unless the user gave another."""
    keys = ("mean", "std") if config.data.stretch_each_image else ("mean", "std", "value_range")
    stored = {f"data.{key}": getattr(backbone.preprocessing, key) for key in keys}
    return _with_defaults(config, {key: list(values) for key, values in stored.items() if values})


def _with_defaults(config: Config, values: dict[str, Any]) -> Config:
    """Give `values` to those of their settings that are `auto`."""
    current = flatten(config)
    return with_values(config, {key: value for key, value in values.items() if current[key] is None})


def following(source: str, values: dict[str, Any], config: Config, cli_keys: frozenset[str]) -> Config:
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
