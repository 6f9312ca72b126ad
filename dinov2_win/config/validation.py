"""Checks on a merged config, so that a mistake fails at once and by name."""

import math
from typing import Any

from dinov2_win.config.declaration import Declaration
from dinov2_win.config.schema import CONFIG_VERSION, DECLARATIONS, Config, flatten
from dinov2_win.errors import UserError, check_format_version
from dinov2_win.models.architecture import MAX_PATCHES_ALONG_A_SIDE

_LARGEST_STATISTIC = 2.0


def validate(config: Config) -> None:
    """Check each setting against its declaration, and then the settings that depend on each other."""
    check_format_version("This config", config.version, CONFIG_VERSION)
    for key, value in flatten(config).items():
        _check_setting(key, value, DECLARATIONS[key])

    if len(config.crops.blur_probabilities) != 3:
        raise UserError("crops.blur_probabilities takes three values: first global, second global and local crops.")

    arch = config.architecture
    if arch.embed_dim % arch.num_heads:
        raise UserError(f"student.num_heads ({arch.num_heads}) must divide student.embed_dim ({arch.embed_dim}).")
    if arch.rope_base and arch.head_dim % 4:
        raise UserError(f"Rotary positions need heads whose width is a multiple of 4, and these have {arch.head_dim}.")

    train = config.train
    if train.global_batch_size and train.global_batch_size % train.batch_size_per_gpu:
        raise UserError(
            f"train.global_batch_size ({train.global_batch_size}) must be a multiple of "
            f"train.batch_size_per_gpu ({train.batch_size_per_gpu})."
        )


def check_image_settings(config: Config) -> None:
    """Check what depends on the patch size and the channels. Initial weights may change both, so this comes later."""
    patch_size = config.student.patch_size
    check_patch_multiple("crops.global_crops_size", config.crops.global_crops_size, patch_size)
    if config.crops.local_crops_number:
        check_patch_multiple("crops.local_crops_size", config.crops.local_crops_size, patch_size)
    if config.student.position_size:
        check_patch_multiple("student.position_size", config.student.position_size, patch_size)
    if config.evaluation.image_size:
        check_patch_multiple("evaluation.image_size", config.evaluation.image_size, patch_size)
    check_channel_settings(config, config.student.in_chans)


def check_channel_settings(config: Config, channels: int) -> None:
    """Check that the normalization and the range of values suit a model with this many `channels`."""
    _check_one_per_channel("data.mean", config.data.mean, channels)
    _check_one_per_channel("data.std", config.data.std, channels)
    check_value_range("data.value_range", config.data.value_range, channels)


def check_normalization_scale(config: Config) -> None:
    """Refuse statistics of pixels from 0 to 255. A run that began with them is left to resume."""
    for key, values in {"data.mean": config.data.mean, "data.std": config.data.std}.items():
        if values and max(values) > _LARGEST_STATISTIC:
            rescaled = [round(value / 255, 3) for value in values]
            raise UserError(f"{key} is on a scale from 0 to 1, and {values} looks like 0 to 255. Write {rescaled}.")


def check_method_settings(config: Config, preset: str) -> None:
    """Refuse a new run that is meant to distill, and has no model to learn from, or whose method has no anchor."""
    if (config.gram.loss_weight or config.gram.teacher) and config.method_name != "gram":
        raise UserError("Gram anchoring needs a gram.loss_weight above 0, and goes with neither --teacher nor labels.")
    is_meant_to = preset == "distill" or config.distill.loss != "auto" or config.method_name == "distillation"
    if is_meant_to and not config.distill.teacher:
        raise UserError(
            "Distillation needs a model to learn from. Give --teacher or distill.teacher, such as dinov2_vitb14."
        )


def check_patch_multiple(name: str, size: int, patch: int) -> None:
    """Refuse an image size that is no whole number of patches, and name the nearest sizes that are."""
    if size > MAX_PATCHES_ALONG_A_SIDE * patch:
        raise UserError(f"{name} ({size}) is over {MAX_PATCHES_ALONG_A_SIDE} patches of {patch}, which is the limit.")
    if size % patch:
        below = size // patch * patch
        above = below + patch
        nearest = f"{below} or {above}" if below else str(above)
        raise UserError(f"{name} ({size}) must be a multiple of the patch size ({patch}). Use {nearest}.")


def check_value_range(name: str, values: list[float] | None, channels: int) -> None:
    """Refuse anything but one pair of a low and a higher value, or one such pair for each channel."""
    if values is None:
        return
    lows = values[0::2]
    highs = values[1::2]
    ascending = all(low < high for low, high in zip(lows, highs))
    if len(values) not in (2, 2 * channels) or not ascending:
        raise UserError(f"{name} takes a low and a higher value, once or for each of the {channels} channels.")


def _check_setting(key: str, value: Any, declaration: Declaration) -> None:
    if declaration.choices and isinstance(value, str) and value not in declaration.choices:
        or_number = "" if declaration.annotation is str else ", or a whole number"
        raise UserError(f"{key} cannot be {value!r}. Choose from {', '.join(declaration.choices)}{or_number}.")
    if declaration.min_max and (len(value) != 2 or value[0] > value[1]):
        raise UserError(f"{key} must be [smallest, largest], not {value}.")

    items = value if isinstance(value, list) else [value]
    numbers = [item for item in items if isinstance(item, int | float)]
    for number in numbers:
        if not math.isfinite(number) or not declaration.bounds.contains(number):
            raise UserError(f"{key} must be {declaration.bounds.wording}, not {value}.")


def _check_one_per_channel(name: str, values: list[float] | None, channels: int) -> None:
    if values is not None and len(values) not in (1, channels):
        raise UserError(f"{name} needs one value, or one for each of the {channels} channels, not {values}.")
