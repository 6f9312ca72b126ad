"""Checks on a merged config, so that a mistake fails at once and by name."""

import math
from collections.abc import Callable
from typing import Any

from dinov2_win.config.schema import ARCHITECTURES, CONFIG_VERSION, Config
from dinov2_win.errors import UserError, check_format_version

_CHOICES = {
    "student.arch": tuple(ARCHITECTURES),
    "student.ffn_layer": ("mlp", "swiglu", "swiglufused", "identity"),
    "optim.scaling_rule": ("sqrt_wrt_1024",),
    "train.centering": ("centering", "sinkhorn_knopp"),
    "train.precision": ("auto", "bf16", "fp16", "fp32"),
    "train.attention": ("auto", "sdpa", "xformers"),
    "parallel.strategy": ("auto", "ddp", "fsdp", "fsdp_full"),
    "parallel.backend": ("auto", "nccl", "shm", "gloo"),
}

# By the key's last part. Any other number must be zero or more.
_LIMITS: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "above 0",
        lambda x: x > 0,
        "embed_dim depth num_heads patch_size in_chans head_n_prototypes head_bottleneck_dim head_nlayers "
        "head_hidden_dim warmup_teacher_temp teacher_temp epochs global_crops_size local_crops_size std max_pixels "
        "batch_size_per_gpu global_batch_size OFFICIAL_EPOCH_LENGTH steps passes steps_min_max log_every "
        "max_images image_size timeout",
    ),
    (
        "between 0 and 1",
        lambda x: 0 <= x <= 1,
        "mask_sample_probability mask_ratio_min_max momentum_teacher final_momentum_teacher blur_probabilities "
        "max_damaged_fraction",
    ),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "global_crops_scale local_crops_scale crop_fraction"),
    ("at least 0 and below 1", lambda x: 0 <= x < 1, "drop_path_rate adamw_beta1 adamw_beta2"),
    ("at least 2, so that a damaged checkpoint has a fallback", lambda x: x >= 2, "keep_checkpoints"),
    ("a finite number", lambda x: True, "mean value_range"),
]
_RANGES = ("ibot.mask_ratio_min_max", "crops.global_crops_scale", "crops.local_crops_scale", "train.steps_min_max")


def validate(values: dict[str, Any], config: Config) -> None:
    check_format_version("This config", config.version, CONFIG_VERSION)
    for key, value in values.items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key} cannot be {value!r}. Choose from {', '.join(_CHOICES[key])}.")
        if key in _RANGES and (len(value) != 2 or value[0] > value[1]):
            raise UserError(f"{key} must be [smallest, largest], not {value}.")
        _check_numbers(key, value)
    if len(config.crops.blur_probabilities) != 3:
        raise UserError("crops.blur_probabilities takes three values: first global, second global and local crops.")
    width, _, heads = config.student.sizes()
    if width % heads:
        raise UserError(f"student.num_heads ({heads}) must divide student.embed_dim ({width}).")
    if config.global_batch % config.train.batch_size_per_gpu:
        raise UserError(
            f"train.global_batch_size ({config.global_batch}) must be a multiple of "
            f"train.batch_size_per_gpu ({config.train.batch_size_per_gpu})."
        )


def check_image_settings(config: Config) -> None:
    """The checks that must wait until initial weights have had their say on patch size and channels."""
    patch, channels = config.student.patch_size, config.student.in_chans
    check_patch_multiple("crops.global_crops_size", config.crops.global_crops_size, patch)
    if config.crops.local_crops_number:
        check_patch_multiple("crops.local_crops_size", config.crops.local_crops_size, patch)
    if config.evaluation.image_size:
        check_patch_multiple("evaluation.image_size", config.evaluation.image_size, patch)
    for key, values in (("data.mean", config.data.mean), ("data.std", config.data.std)):
        if values is not None and len(values) != channels:
            raise UserError(f"{key} needs one value for each of the {channels} channels, not {values}.")
    check_value_range("data.value_range", config.data.value_range, channels)


def check_patch_multiple(name: str, size: int, patch: int) -> None:
    if size % patch:
        below = size // patch * patch
        neighbors = " or ".join(str(n) for n in (below, below + patch) if n > 0)
        raise UserError(f"{name} ({size}) must be a multiple of the patch size ({patch}). Use {neighbors}.")


def check_value_range(name: str, values: list[float] | None, channels: int) -> None:
    if values is None:
        return
    if len(values) not in (2, 2 * channels) or any(low >= high for low, high in zip(values[::2], values[1::2])):
        raise UserError(f"{name} takes a low and a higher value, once or for each of the {channels} channels.")


def _check_numbers(key: str, value: Any) -> None:
    name = key.rpartition(".")[2]
    rules = ((wording, holds) for wording, holds, names in _LIMITS if name in names.split())
    wording, holds = next(rules, ("0 or more", lambda x: x >= 0))
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, int | float) and not (math.isfinite(number) and holds(number)):
            raise UserError(f"{key} must be {wording}, not {value}.")
