"""The backbone that a command works on, with the user's settings applied."""

import dataclasses
from typing import Any

import torch

from dinov2_win.config import Config
from dinov2_win.config.validation import check_value_range
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import Resources
from dinov2_win.system import hardware
from dinov2_win.weights.backbone import BackboneWeights
from dinov2_win.weights.reading import read_weights


def load_for_eval(weights: str, config: Config, arch_overrides: dict[str, Any]) -> BackboneWeights:
    backbone = read_weights(weights, arch_overrides).with_eval_size(
        config.evaluation.image_size, config.evaluation.crop_fraction
    )
    channels = backbone.arch.in_chans
    check_value_range("data.value_range", config.data.value_range, channels)
    given = {key: value for key in ("mean", "std", "value_range") if (value := getattr(config.data, key))}
    if any(len(given[key]) != channels for key in given.keys() & {"mean", "std"}):
        raise UserError(f"data.mean and data.std need one value for each of the model's {channels} channels.")
    return dataclasses.replace(backbone, preprocessing=dataclasses.replace(backbone.preprocessing, **given))


def resources_for(dist_ctx: DistContext, config: Config, batch_size: int | None) -> Resources:
    dtype = inference_dtype(dist_ctx, config.train.precision)
    return Resources(dtype, batch_size or Resources.batch_size, dist_ctx.workers(config.train.num_workers))


def inference_dtype(dist_ctx: DistContext, wanted: str) -> torch.dtype:
    """For `auto` this prefers fp16 to bf16, whose features are ten times as far from those of fp32."""
    precision = dist_ctx.precision(wanted)
    return torch.float16 if (wanted, precision) == ("auto", "bf16") else hardware.DTYPES[precision]
