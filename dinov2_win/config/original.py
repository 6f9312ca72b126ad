"""Keys of the original's YAML files that have another name here, or no use."""

import re
from typing import Any

# These never changed a result: the original ignores or overwrites them, or they only renamed tensors.
_UNUSED = {"train.saveckp_freq", "train.cache_dataset", "optim.lr", "student.block_chunks"}
_PRECISION_KEY = re.compile(
    r"compute_precision\.(grad_scaler|(teacher|student)\.(backbone|dino_head|ibot_head)\."
    r"(sharding_strategy|mixed_precision\.(param|reduce|buffer)_dtype))"
)
_STRATEGIES = {"NO_SHARD": "ddp", "SHARD_GRAD_OP": "fsdp", "FULL_SHARD": "fsdp_full"}


def translate(key: str, value: Any) -> tuple[str, Any] | None:
    """Our key and value for one of the original's, or None where it has no effect."""
    if key == "MODEL.WEIGHTS":
        return ("student.pretrained_weights", value) if value else None
    if key == "compute_precision.student.backbone.sharding_strategy":
        return "parallel.strategy", _STRATEGIES.get(str(value), value)
    if key == "compute_precision.student.backbone.mixed_precision.param_dtype":
        # fp16 is the original's default, not a choice: leave it to `auto`, which knows the card.
        return None if value == "fp16" else ("train.precision", value)
    if key == "train.output_dir" and value == ".":
        return None
    return None if key in _UNUSED or _PRECISION_KEY.fullmatch(key) else (key, value)
