"""Optional speed-ups, each used only after a real call has shown that it works here."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from dinov2_win.config import Config
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.attention import KERNELS, why_unusable
from dinov2_win.model.layers import Block
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.runtime.torch_private import compile_without_splitting

log = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING = 1000


def accelerate(backbone: VisionTransformer, attention: str, recompute: bool, compiled: bool) -> None:
    for block in cast(Sequence[Block], backbone.blocks):
        block.attn.kernel, block.recompute = KERNELS[attention], recompute
        if compiled:  # inside the module's hooks, which FSDP needs to run eagerly
            block.forward = compile_without_splitting(block.forward)  # type: ignore[method-assign]


def choose_attention(config: Config, device: torch.device, dtype: torch.dtype) -> str:
    wanted = config.train.attention
    if wanted == "sdpa" or (wanted == "auto" and device.type == "cpu"):
        return "sdpa"
    width, _, heads = config.student.sizes()
    reason = why_unusable(KERNELS["xformers"], device, dtype, width // heads)
    return "xformers" if _usable("xFormers", reason, asked=wanted != "auto") else "sdpa"


def choose_compile(config: Config, device: torch.device, dtype: torch.dtype) -> bool:
    wanted, student = config.train.compile, config.student
    one_shape = student.drop_path_uniform or not student.drop_path_rate  # each drop rate would be compiled anew
    pays = device.type == "cuda" and config.total_steps >= _STEPS_WORTH_COMPILING and one_shape
    return (pays if wanted is None else wanted) and _usable(
        "torch.compile", why_no_compile(device, dtype), bool(wanted)
    )


def why_no_compile(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed (on Windows: pip install triton-windows)"
    model = VisionTransformer(Architecture(64, depth=1, num_heads=1, patch_size=4, image_size=8)).to(device)
    images = torch.randn(4, 3, 8, 8, device=device, dtype=dtype)
    try:
        accelerate(model, "sdpa", recompute=False, compiled=True)
        model.encode([images], drop_rates=[0.5], rng=np.random.default_rng(0))[0].sum().backward()
    except Exception as error:  # compilers fail in many ways
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def _usable(name: str, reason: str | None, asked: bool) -> bool:
    if reason:
        log.log(logging.WARNING if asked else logging.INFO, "Going without %s: %s.", name, reason.rstrip("."))
    return reason is None
