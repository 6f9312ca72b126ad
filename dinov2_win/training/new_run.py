"""Resolving a new run's settings: from its initial weights, its images and its number of ranks."""

import dataclasses
import logging
from typing import Any

from dinov2_win.config import Config, OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.config.schema import ARCHITECTURES
from dinov2_win.config.validation import check_image_settings
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.training.request import TrainRequest
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS
from dinov2_win.weights.reading import read_weights

log = logging.getLogger(__name__)


def resolve_new_run(dist_ctx: DistContext, request: TrainRequest, dataset: Dataset) -> tuple[ResolvedConfig, Tensors]:
    """Return the config with nothing left open that shapes the result, and on the main rank any pretrained weights."""
    main_values = None
    pretrained: Tensors = {}
    if dist_ctx.is_main:
        config, pretrained = _load_pretrained(request)
        data_settings = measure_channel_statistics(dataset, config.student.in_chans, config.data)
        config = dataclasses.replace(config, data=data_settings)
        main_values = flatten(resolve(config, ranks=dist_ctx.size, dataset_size=len(dataset)))

    # The main rank decides for all, except for the settings that belong to each machine.
    main_values = dist_ctx.broadcast_object(main_values)
    local_keys = keys_with(OnResume.LOCAL)
    shared = {key: value for key, value in main_values.items() if key not in local_keys}
    return resolve(with_values(request.config, shared)), pretrained


def _load_pretrained(request: TrainRequest) -> tuple[Config, Tensors]:
    """Return the config as the initial weights amend it, and those weights as the student's backbone needs them."""
    config = request.config
    if not config.student.pretrained_weights:
        check_image_settings(config)
        return config, {}

    given_keys = [key for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in request.cli_keys]
    arch_overrides = {key: getattr(config.student, key) for key in given_keys}
    backbone = read_weights(config.student.pretrained_weights, arch_overrides)
    config = with_values(config, _architecture_changes(config, request.cli_keys, backbone))
    if config.student.in_chans == backbone.arch.in_chans:
        config = with_values(config, _normalization_changes(config, backbone))
    check_image_settings(config)

    backbone = backbone.with_channels(config.student.in_chans).resized(config.crops.global_crops_size)
    return config, {f"backbone.{name}": tensor for name, tensor in backbone.tensors.items()}


def _architecture_changes(config: Config, cli_keys: frozenset[str], backbone: BackboneWeights) -> dict[str, Any]:
    """The file's architecture wins over a preset's. Contradicting it on the command line is an error."""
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
    source = config.student.pretrained_weights
    conflicts = {key: value for key, value in changes.items() if key in cli_keys}
    if conflicts:
        raise UserError(f"{source} has {_as_settings(conflicts)}, which the command line contradicts. Leave that out.")
    if changes:
        log.info("Following %s: %s.", source, _as_settings(changes))

    sizes = (backbone.arch.embed_dim, backbone.arch.depth, backbone.arch.num_heads)
    for name, named_sizes in ARCHITECTURES.items():
        if named_sizes == sizes:
            changes["student.arch"] = name
    return changes


def _normalization_changes(config: Config, backbone: BackboneWeights) -> dict[str, Any]:
    """Weights keep the normalization that they were trained with, unless the user gave another."""
    changes = {}
    for key in ("mean", "std", "value_range"):
        stored = getattr(backbone.preprocessing, key)
        if stored and getattr(config.data, key) is None:
            changes[f"data.{key}"] = list(stored)
    return changes


def _as_settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
