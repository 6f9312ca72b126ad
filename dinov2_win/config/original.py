"""Reading the YAML files of the original DINOv2, some of whose keys have another name here, or no use."""

import re
from typing import Any

# These never change a result: the original ignores or overwrites them.
_UNUSED_KEYS = {"train.saveckp_freq", "train.cache_dataset", "optim.lr", "teacher.in_chans"}
# The original's models for cells, which are not built here.
_ONLY_IF_OFF = {"train.cell_augmentation", "student.channel_adaptive", "teacher.channel_adaptive"}
# The original sets precision and sharding for each network. Here, those of the student's backbone apply to all.
_PER_NETWORK_KEY = re.compile(
    r"compute_precision\.(grad_scaler|(teacher|student)\.(backbone|dino_head|ibot_head)\."
    r"(sharding_strategy|mixed_precision\.(param|reduce|buffer)_dtype))"
)
_STRATEGIES = {"NO_SHARD": "ddp", "SHARD_GRAD_OP": "fsdp", "FULL_SHARD": "fsdp_full"}


def is_known(key: str) -> bool:
    """Return whether the original has `key`, and we have it under no such name."""
    return (
        key in {"MODEL.WEIGHTS", "student.block_chunks", *_UNUSED_KEYS, *_ONLY_IF_OFF}
        or _PER_NETWORK_KEY.fullmatch(key) is not None
    )


def translate(key: str, value: Any) -> tuple[str, Any] | None:
    """Return a key and its value in our terms, or None if they have no effect. Our own keys pass unchanged."""
    if key in _ONLY_IF_OFF:
        if str(value).lower() not in ("false", "no", "off", "0", "none"):
            raise ValueError("It is not supported: for cells, see augment.preset=microscopy and student.in_chans")
        return None
    if key == "MODEL.WEIGHTS":
        return ("student.pretrained_weights", value) if value else None
    if key == "student.block_chunks":
        return "train.teacher_block_chunks", value or 0
    if key == "compute_precision.student.backbone.sharding_strategy":
        return "parallel.strategy", _STRATEGIES.get(str(value), value)
    if key == "compute_precision.student.backbone.mixed_precision.param_dtype":
        # fp16 is the original's default rather than a choice, so it is left to `auto`, which knows the card.
        return None if value == "fp16" else ("train.precision", value)
    if key == "train.output_dir" and value == ".":  # The original's default, likewise.
        return None
    if key in _UNUSED_KEYS or _PER_NETWORK_KEY.fullmatch(key):
        return None
    return key, value
