"""Choosing the optional speed-ups. Each is used only after a real call has shown that it works on this machine."""

import importlib.util
import logging
import sys

import torch

from dinov2_win.config import Config, ResolvedConfig
from dinov2_win.data.transforms.views import BatchSpec
from dinov2_win.kernels.attention import KERNELS, AttentionKernel, why_unusable
from dinov2_win.kernels.packing import packed_layout
from dinov2_win.system import card_speed, triton_windows
from dinov2_win.system.compilation import describe_failure, fusible

log = logging.getLogger(__name__)

_STEPS_WORTH_COMPILING = 1000
_KERNEL_NAMES = {"packed": "packed attention", "xformers": "xFormers"}
_CLEARLY_FASTER = 0.9
_TIMED_IMAGES = 16  # enough to fill a card, and little for its memory
_TIMINGS = 7


def choose_attention(config: Config, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the attention kernel to use."""
    wanted = config.train.attention
    if wanted == "sdpa" or (wanted == "auto" and device.type == "cpu"):
        return "sdpa"
    arch = config.architecture
    usable = []
    for name in ("packed", "xformers") if wanted == "auto" else (wanted,):
        obstacle = why_unusable(KERNELS[name], device, dtype, head_dim=arch.embed_dim // arch.num_heads)
        if obstacle:
            _report_going_without(_KERNEL_NAMES[name], obstacle, was_asked_for=wanted != "auto")
        else:
            usable.append(name)
    if wanted != "auto":
        return wanted if usable else "sdpa"

    # Without flash attention, as on Windows, `sdpa` runs the same kernel as `packed`, and only adds copies.
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    if "packed" not in usable:
        usable.insert(0, "sdpa")
    elif has_flash:
        usable.insert(1, "sdpa")
    if len(usable) == 1:
        return usable[0]
    return clearly_fastest({name: _attention_seconds(KERNELS[name], config, device, dtype) for name in usable})


def clearly_fastest(seconds: dict[str, float]) -> str:
    """Return the first name, unless a later one is faster by more than noise."""
    chosen, *others = seconds
    for name in others:
        if seconds[name] < _CLEARLY_FASTER * seconds[chosen]:
            chosen = name
    return chosen


def choose_compile(config: ResolvedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether to compile."""
    wanted = config.train.compile
    if wanted is None:
        wanted = device.type == "cuda" and config.total_steps >= _STEPS_WORTH_COMPILING
    if not wanted:
        return False
    obstacle = why_no_compile(device, dtype)
    if obstacle:
        _report_going_without("torch.compile", obstacle, was_asked_for=bool(config.train.compile))
    return obstacle is None


def why_no_compile(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compile a small function, check its values and gradients, and return what went wrong, if anything."""
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        advice = triton_windows.advice() if sys.platform == "win32" else "Run: pip install triton"
        return f"Triton is not installed. {advice}"
    try:
        fusible(_normalized_sine).try_out([torch.randn(8, 64, device=device, dtype=dtype, requires_grad=True)])
    except Exception as error:  # compilers fail in many ways
        return describe_failure(error)
    return None


def choose_fp16_accumulation(config: Config, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the blocks' products keep their sums in fp16."""
    is_possible = device.type == "cuda" and dtype == torch.float16
    if config.train.fp16_accumulation and not is_possible:
        _report_going_without("train.fp16_accumulation", "it needs a card that computes in fp16", was_asked_for=True)
    return config.train.fp16_accumulation and is_possible


def _normalized_sine(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[1:]).sin()


def _attention_seconds(kernel: AttentionKernel, config: Config, device: torch.device, dtype: torch.dtype) -> float:
    """Return the shortest time of a forward and a backward call, on crops like the run's."""
    arch = config.architecture
    shapes = tuple(
        (_TIMED_IMAGES * len(views), arch.sequence_length(views[0].size)) for views in BatchSpec.of_dinov2(config).views
    )
    layout = packed_layout(shapes, device)
    tokens = sum(count * length for count, length in shapes)
    head_dim = arch.embed_dim // arch.num_heads
    qkv = torch.randn(tokens, 3, arch.num_heads, head_dim, device=device, dtype=dtype, requires_grad=True)

    def attend() -> None:
        mixed = kernel(qkv, layout)
        torch.autograd.grad(mixed, qkv, grad_outputs=mixed)

    return min(card_speed.seconds_of(attend, device) for _ in range(_TIMINGS))


def _report_going_without(name: str, reason: str, was_asked_for: bool) -> None:
    log.log(logging.WARNING if was_asked_for else logging.INFO, "Going without %s: %s.", name, reason.rstrip("."))
