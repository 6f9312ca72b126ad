"""Optional speed-ups, each used only after a real call has shown that it works here."""

import importlib.util
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.attention import KERNELS, why_unusable
from dinov2_win.model.layers import Block
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.system.torch_private import compile_block

log = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING = 1000


class BlockCompiler:
    """Compiles the blocks of one backbone. After the first failure, all of them run eagerly.

    A block is compiled at its first call and again for each new shape, so a failure can come at any step.
    """

    def __init__(self) -> None:
        self.failed = False

    def wrap(self, eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
        compiled = _compile_with_backward(eager)

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if self.failed:
                return eager(*args, **kwargs)
            try:
                return compiled(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers fail in many ways
                reason = _describe(error)
            # A block leaves its inputs alone, so it can run again. If it fails again, the compiler was not to blame.
            output = eager(*args, **kwargs)
            self.failed = True
            _usable("torch.compile", reason, asked=True)
            return output

        return forward


def separate_compile_caches(rank: int) -> None:
    """Give this rank its own cache folders: Windows cannot replace a file that another rank has open."""
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(torch.hub.get_dir()).with_name("inductor")
    triton = os.environ.get("TRITON_CACHE_DIR")  # by default it lies inside Inductor's
    for variable, chosen in (("TORCHINDUCTOR_CACHE_DIR", inductor), ("TRITON_CACHE_DIR", triton)):
        if chosen:
            folder = Path(chosen)
            if re.fullmatch(r"rank\d+", folder.name):  # from an earlier call, perhaps in a parent process
                folder = folder.parent
            os.environ[variable] = str(folder / f"rank{rank}")


def _compile_with_backward(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile backward along with forward. Inside autograd, where torch would do it, a failure cannot be undone."""
    separate_compile_caches(dist.get_rank() if dist.is_initialized() else 0)
    import torch._functorch.config

    torch._functorch.config.force_non_lazy_backward_lowering = True
    return compile_block(function)


def accelerate(backbone: VisionTransformer, attention: str, activation_checkpointing: bool, compiled: bool) -> None:
    compiler = BlockCompiler() if compiled else None
    for block in cast(Sequence[Block], backbone.blocks):
        block.attn.kernel, block.activation_checkpointing = KERNELS[attention], activation_checkpointing
        if compiler:  # inside the module's hooks, which FSDP needs to run eagerly
            block.forward = compiler.wrap(block.forward)  # type: ignore[method-assign]


def choose_attention(config: ResolvedConfig, device: torch.device, dtype: torch.dtype) -> str:
    wanted = config.train.attention
    if wanted == "sdpa" or (wanted == "auto" and device.type == "cpu"):
        return "sdpa"
    width, _, heads = config.student.sizes()
    reason = why_unusable(KERNELS["xformers"], device, dtype, width // heads)
    return "xformers" if _usable("xFormers", reason, asked=wanted != "auto") else "sdpa"


def choose_compile(config: ResolvedConfig, device: torch.device, dtype: torch.dtype) -> bool:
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
    block = cast(Block, model.blocks[0])
    try:
        block.forward = _compile_with_backward(block.forward)  # type: ignore[method-assign]
        model.encode([images], drop_rates=[0.5], rng=np.random.default_rng(0))[0].sum().backward()
    except Exception as error:  # compilers fail in many ways
        return _describe(error)
    return None


def _describe(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # torch's wrapper begins by naming only its backend
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def _usable(name: str, reason: str | None, asked: bool) -> bool:
    if reason:
        log.log(logging.WARNING if asked else logging.INFO, "Going without %s: %s.", name, reason.rstrip("."))
    return reason is None
