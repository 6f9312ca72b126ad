"""Resolving a resumed run's settings: those that shape the result stay as they were, and the rest may change.

A checkpoint's record has the config twice, flattened: `asked` as the first command gave it, and `settled` as it was
resolved. Either is accepted, so both the original command and the run's own config.yaml resume it.
"""

import logging
from collections.abc import Mapping
from typing import Any

from dinov2_win.config import Config, OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.config.schema import WEIGHTS_KEYS
from dinov2_win.config.validation import check_image_settings
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.system import card_speed
from dinov2_win.training.start.run_data import RunRequest, validates_on_its_data

log = logging.getLogger(__name__)

Values = dict[str, Any]  # by dotted key

# Entries of a run's record.
HOLDS_OUT = "holds_out"
INHERITED_FILTERS = "inherited_filters"
METHOD = "method"
AVOIDS_FP16 = "avoids_fp16"  # because it has overflowed, or its family would
DEVICE_TYPE = "device_type"  # on which the precision was resolved, or None if it holds for any

PRECISION = "train.precision"
_MICRO_BATCH = "train.batch_size_per_gpu"
_GLOBAL_BATCH = "train.global_batch_size"
_MAY_BE_LEFT_OUT = (*WEIGHTS_KEYS, _GLOBAL_BATCH)


class CompleteOnOtherData(Exception):
    """Changed data was accepted for a run that has no step left to take on it. The message says what to do instead."""


def record_of_first_start(request: RunRequest) -> dict[str, Any]:
    """Return what was asked, as all of the run's checkpoints will keep it."""
    return {
        "asked": flatten(request.config),
        "preset": request.preset,
        "typed": sorted(request.cli_keys),
        HOLDS_OUT: validates_on_its_data(request.config),
    }


def with_fixed_settings(config: Config, record: dict[str, Any]) -> Config:
    """Return `config` with the run's own values of all that a resume cannot change."""
    return with_values(config, {key: record["settled"][key] for key in keys_with(OnResume.FIXED)})


def resolve_resumed_run(
    request: RunRequest, record: dict[str, Any], steps_done: int, data_changes: list[str]
) -> ResolvedConfig:
    """Return the saved run's config, with this start's choices of speed and reporting. Refuse any other change."""
    asked = record["asked"]
    settled = record["settled"]
    now = flatten(request.config)

    # A new release may have changed the preset. That is not the user's doing, so the run keeps what it began with.
    preset_keys = _keys_left_to_the_preset(request, record, asked)
    from_old_preset = {key: asked[key] for key in sorted(preset_keys) if now[key] != asked[key]}
    now |= from_old_preset

    is_complete = steps_done >= resolve(with_fixed_settings(request.config, record)).total_steps
    setting_changes = _forbidden_changes(now, asked, settled)
    if setting_changes or (data_changes and not request.accept_changed_data):
        raise _refusal(request, setting_changes, data_changes, is_complete)
    if data_changes and is_complete and not request.eval_only:
        folder = request.config.train.output_dir
        raise CompleteOnOtherData(
            f"The run is complete, so it is left as it is, although the data has changed: {'; '.join(data_changes)}. "
            f'To train its weights further on the images as they are now, use --extend "{folder}".'
        )
    if from_old_preset:
        kept = ", ".join(f"{key}={value}" for key, value in from_old_preset.items())
        log.info("The preset %s has changed since this run began. The run keeps its own %s.", request.preset, kept)
    if data_changes:
        log.warning("Going on with the changed data: %s.", "; ".join(data_changes))
    if now[_MICRO_BATCH] != settled[_MICRO_BATCH]:
        log.warning(
            "Micro-batches were %d images and are now %d. The global batch, the rates and the order of the images "
            "stay. KoLeo compares within a micro-batch, and crops and masks are drawn anew, so the result differs a "
            "little from the original run's.",
            settled[_MICRO_BATCH],
            now[_MICRO_BATCH],
        )

    config = with_fixed_settings(with_values(request.config, from_old_preset), record)
    config = with_values(config, {_MICRO_BATCH: now[_MICRO_BATCH]})
    check_image_settings(config)
    return resolve(config)


def _keys_left_to_the_preset(request: RunRequest, record: dict[str, Any], asked: Values) -> set[str]:
    """Return the keys that both the run's first command and this one take from the same shipped preset."""
    if not request.preset or record["preset"] != request.preset:
        return set()
    return asked.keys() - record["typed"] - request.cli_keys - keys_with(OnResume.LOCAL)


def _forbidden_changes(now: Values, asked: Values, settled: Values) -> list[str]:
    changed = {key for key in keys_with(OnResume.FIXED) if now[key] not in (asked[key], settled[key])}
    changed -= {key for key in _MAY_BE_LEFT_OUT if not now[key]}
    # The micro-batch may shrink, so that a run which ran out of memory can go on.
    micro_batch = now[_MICRO_BATCH]
    if micro_batch <= asked[_MICRO_BATCH] and settled[_GLOBAL_BATCH] % micro_batch == 0:
        changed.discard(_MICRO_BATCH)
    return [f"{key}: was {asked[key]!r}, now {now[key]!r}" for key in sorted(changed)]


def _refusal(request: RunRequest, setting_changes: list[str], data_changes: list[str], is_complete: bool) -> UserError:
    differences = [*setting_changes, *(f"the data: {change}" for change in data_changes)]
    listing = "".join(f"\n  {difference}" for difference in differences)
    if request.open_data:  # The run is a part of another command, which has fewer options.
        return UserError(
            f"{request.config.train.output_dir} holds a run that began from other labels or settings:{listing}\nTo "
            "start afresh, choose another --output-dir or pass --no-resume."
        )
    has_work_left = request.eval_only or not is_complete
    advice = "Restore these to resume it." if has_work_left else "That run is complete."
    if data_changes and has_work_left:
        advice += " To go on with the images as they are now, pass --accept-changed-data."
    return UserError(
        f"{request.config.train.output_dir} holds a run that differs from this one:{listing}\n{advice} For a new run, "
        "choose another --output-dir or pass --no-resume. To train this one's weights further, use --extend."
    )


def resolve_precision(dist_ctx: DistContext, wanted: str, record: Mapping[str, Any]) -> str:
    """Return the precision for this start of the run that `record` describes. All ranks take part."""
    best = dist_ctx.precision("auto")
    has_bf16 = all(dist_ctx.all_gather_object(card_speed.has_bf16(dist_ctx.device)))
    precision = wanted
    if wanted == "auto":
        precision = precision_to_keep(record, dist_ctx.device.type, best, has_bf16) or best
    if precision == "fp16" and record.get(AVOIDS_FP16):
        precision = "bf16" if has_bf16 else "fp32"

    stored = record.get("settled", {}).get(PRECISION, precision)
    if stored != precision and record[DEVICE_TYPE] in (None, dist_ctx.device.type):
        log.info("The run was in %s, and goes on in %s.", stored, precision)
    return precision


def precision_to_keep(record: Mapping[str, Any], device_type: str, best: str, has_bf16: bool) -> str | None:
    """Return the precision that a run has had, unless it is new or these devices are unfit for that one."""
    if "settled" not in record:
        return None
    stored = record["settled"][PRECISION]
    if record[DEVICE_TYPE] not in (None, device_type):
        return None
    if stored == "bf16":
        return stored if has_bf16 else None
    is_slow = stored == "fp16" and best == "fp32" and device_type == "cuda"
    return None if is_slow else stored
