"""Applying the user's settings to the backbone that a command works on, and to how it is run."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from dinov2_win.config import Config
from dinov2_win.config.inheritance import inheriting
from dinov2_win.config.validation import check_channel_settings, check_normalization_scale
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import RunError
from dinov2_win.evaluation.features import Resources
from dinov2_win.system import explanations, hardware
from dinov2_win.weights.backbone import BackboneWeights
from dinov2_win.weights.lineage import passed_on
from dinov2_win.weights.reading import read_weights


def load_for_eval(weights: str, config: Config, arch_overrides: Mapping[str, Any]) -> BackboneWeights:
    """Read `weights`, `with_image_settings`."""
    return with_image_settings(read_weights(weights, arch_overrides), config)


def with_inherited(
    config: Config, given: Collection[str], weights: str, backbone: BackboneWeights, keys: Collection[str]
) -> Config:
    """Return `config` with those of `keys` that the weights pass on, and that the user has not `given`."""
    stored = {key: value for key, value in passed_on(weights, backbone).items() if key in keys}
    return inheriting(config, stored, given, weights)


def with_image_settings(backbone: BackboneWeights, config: Config) -> BackboneWeights:
    """Where `config` has an image size or a normalization, let that replace the stored one."""
    backbone = backbone.with_eval_size(config.evaluation.image_size, config.evaluation.crop_fraction)

    check_channel_settings(config, backbone.arch.in_chans)
    check_normalization_scale(config)
    return dataclasses.replace(backbone, preprocessing=backbone.preprocessing.with_settings(config.data))


@contextlib.contextmanager
def within_free_memory(dist_ctx: DistContext) -> Iterator[None]:
    """Hold this rank to the video memory that is free, as training does, and explain it if that is too little."""
    budget = hardware.free_memory(dist_ctx.device, dist_ctx.device_ranks, dist_ctx.local_size)
    hardware.cap_allocator(dist_ctx.device, budget)
    try:
        yield
    except (torch.OutOfMemoryError, RunError) as error:  # `failing_together` passes on only an error's text.
        if not explanations.is_out_of_memory(str(error)):
            raise
        raise RunError(
            f"A card ran out of memory, of which {budget / hardware.GIB:.1f} GiB could be used here. Close other "
            "programs that use it, lower --batch-size or the image size, or pass --device cpu."
            f"{hardware.commit_advice(budget)}"
        ) from error


def resources_for(dist_ctx: DistContext, config: Config, batch_size: int | None) -> Resources:
    """Choose the precision, batch size and number of workers for computing features. Every rank must call this."""
    return Resources(
        dtype=hardware.DTYPES[dist_ctx.precision(config.train.precision)],
        batch_size=batch_size or Resources.batch_size,
        workers=dist_ctx.workers(config.train.num_workers),
    )
