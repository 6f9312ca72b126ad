"""The precision of a run: resolved when it begins, kept when it resumes, and widened if fp16 overflows."""

import logging
from collections.abc import Mapping
from typing import Any

from dinov2_win.distributed.context import DistContext
from dinov2_win.system import card_speed

log = logging.getLogger(__name__)

KEY = "train.precision"
# Entries of a run's record.
OVERFLOWED = "overflowed_fp16"
DEVICE_TYPE = "device_type"  # on which the precision was resolved, or None if it holds for any


def resolve_precision(dist_ctx: DistContext, wanted: str, record: Mapping[str, Any]) -> str:
    """Return the precision for this start of the run that `record` describes. All ranks take part."""
    best = dist_ctx.precision("auto")
    has_bf16 = all(dist_ctx.all_gather_object(card_speed.has_bf16(dist_ctx.device)))
    precision = wanted
    if wanted == "auto":
        precision = precision_to_keep(record, dist_ctx.device.type, best, has_bf16) or best
    if precision == "fp16" and record.get(OVERFLOWED):
        precision = "bf16" if has_bf16 else "fp32"

    stored = record.get("settled", {}).get(KEY, precision)
    if stored != precision and record[DEVICE_TYPE] in (None, dist_ctx.device.type):
        log.info("The run was in %s, and goes on in %s.", stored, precision)
    return precision


def precision_to_keep(record: Mapping[str, Any], device_type: str, best: str, has_bf16: bool) -> str | None:
    """Return the precision that a run has had, unless it is new or these devices are unfit for that one."""
    if "settled" not in record:
        return None
    stored = record["settled"][KEY]
    if record[DEVICE_TYPE] not in (None, device_type):
        return None
    if stored == "bf16":
        return stored if has_bf16 else None
    is_slow = stored == "fp16" and best == "fp32" and device_type == "cuda"
    return None if is_slow else stored
