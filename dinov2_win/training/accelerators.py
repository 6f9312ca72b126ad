"""Choosing the optional speed-ups. Each is used only after a real call has shown that it works on this machine."""

import importlib.util
import logging

import numpy as np
import torch

from dinov2_win.config import Config, ResolvedConfig
from dinov2_win.fast_paths import optimize_for_training
from dinov2_win.fast_paths.attention import KERNELS, why_unusable
from dinov2_win.fast_paths.compilation import compile_with_own_cache, describe_failure
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.vit import VisionTransformer

log = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING = 1000


def choose_attention(config: Config, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the attention kernel to use."""
    wanted = config.train.attention
    if wanted == "sdpa" or (wanted == "auto" and device.type == "cpu"):
        return "sdpa"
    arch = config.architecture
    obstacle = why_unusable(KERNELS["xformers"], device, dtype, head_dim=arch.embed_dim // arch.num_heads)
    if obstacle:
        _report_going_without("xFormers", obstacle, was_asked_for=wanted != "auto")
        return "sdpa"
    return "xformers"


def choose_compile(config: ResolvedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether to compile the blocks."""
    wanted = config.train.compile
    if wanted is None:
        # Each drop rate gives a block other shapes, for which it would be compiled anew.
        blocks_are_alike = config.student.drop_path_uniform or not config.student.drop_path_rate
        wanted = device.type == "cuda" and config.total_steps >= _STEPS_WORTH_COMPILING and blocks_are_alike
    if not wanted:
        return False
    obstacle = why_no_compile(device, dtype)
    if obstacle:
        _report_going_without("torch.compile", obstacle, was_asked_for=bool(config.train.compile))
    return obstacle is None


def why_no_compile(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compile and run one tiny block, and return what went wrong, if anything."""
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed (on Windows: pip install triton-windows)"
    model = VisionTransformer(Architecture(embed_dim=64, depth=1, num_heads=1, patch_size=4, image_size=8)).to(device)
    optimize_for_training(model, device.type)
    images = torch.randn(4, 3, 8, 8, device=device, dtype=dtype)
    block = model.blocks[0]
    try:
        block.forward = compile_with_own_cache(block.forward)
        (tokens,) = model.encode([images], drop_rates=[0.5], rng=np.random.default_rng(0))
        tokens.sum().backward()
    except Exception as error:  # compilers fail in many ways
        return describe_failure(error)
    return None


def _report_going_without(name: str, reason: str, was_asked_for: bool) -> None:
    log.log(logging.WARNING if was_asked_for else logging.INFO, "Going without %s: %s.", name, reason.rstrip("."))
