"""Converting to and from the layout of Meta's releases, and of the teachers that its trainer writes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from dinov2_win.errors import UserError
from dinov2_win.models.families.base import Converted, WeightsFile
from dinov2_win.models.families.conversions import fuse_layers, rename, split_layers
from dinov2_win.models.families.dinov3 import NORM_EPS, ROPE_BASE, WIDTH_OF_7B
from dinov2_win.models.rotary import periods

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors

_PERIODS = "rope_embed.periods"
_SWIGLU_NAMES = ("mlp.w1", "mlp.w2")
_PERIODS_TOLERANCE = 0.01  # The releases hold them rounded to bf16, which is up to 0.2% off.
_WIDTH_OF_L = 1024
_SATELLITE_STATISTICS = {"mean": [0.430, 0.411, 0.296], "std": [0.213, 0.156, 0.143]}
_TRAINERS_EPS = 1e-6  # of its ImageNet configuration, which shows in a key bias that is not masked


def matches(file: WeightsFile) -> bool:
    """Return whether a file is in this layout."""
    return _PERIODS in file.tensors


def import_file(file: WeightsFile) -> Converted:
    """Convert a file. It states neither its normalization nor its norms' epsilon, so both are assumed."""
    if any(name.startswith("cls_norm.") for name in file.tensors):
        raise UserError(f"{file.name} has a norm of its own for the class token (cls_norm), which cannot be used here.")
    unused = [name for name in file.tensors if name.startswith(("local_cls_norm.", "projectors."))]
    names = [("storage_tokens", "register_tokens")]
    tensors = {rename(name, names): tensor for name, tensor in file.tensors.items() if name not in unused}
    fuse_layers(tensors, _SWIGLU_NAMES, into="mlp.w12")
    has_live_key_bias = _apply_bias_masks(tensors)
    head_dim = 4 * _count_periods(tensors.pop(_PERIODS), file.name)
    width = tensors["cls_token"].shape[-1] if "cls_token" in tensors else head_dim

    is_satellite = "sat493m" in file.name or (width == _WIDTH_OF_L and "local_cls_norm.weight" in unused)
    assumed: dict[str, Any] = {"norm_eps": _TRAINERS_EPS if has_live_key_bias else NORM_EPS}
    assumed |= _SATELLITE_STATISTICS if is_satellite else {}
    notices = [
        f"Assuming the normalization of {'satellite' if is_satellite else 'web'} images, and a LayerNorm epsilon of "
        f"{assumed['norm_eps']:g}. Except for a teacher, data.mean, data.std and student.norm_eps overrule that."
    ]
    if unused:
        notices.append(
            f"Leaving out {' and '.join(sorted({name.split('.')[0] for name in unused}))}, used only in training."
        )
    return Converted(tensors, {"num_heads": width // head_dim, "key_bias": has_live_key_bias}, assumed, notices)


def export_tensors(backbone: BackboneWeights) -> Tensors:
    """Convert our tensors to what a strict load expects."""
    arch = backbone.arch
    if arch.rope_base != ROPE_BASE:
        raise UserError(f"Meta's files have rotary positions of the base {ROPE_BASE:g} only. Use --format hf.")
    tensors = {rename(name, [("register_tokens", "storage_tokens")]): own for name, own in backbone.tensors.items()}
    split_layers(tensors, "mlp.w12", into=_SWIGLU_NAMES)
    tensors[_PERIODS] = torch.from_numpy(periods(arch.head_dim, ROPE_BASE)).float()
    if arch.qkv_bias and not arch.key_bias:
        mask = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(arch.embed_dim)
        tensors |= {f"blocks.{index}.attn.qkv.bias_mask": mask.clone() for index in range(arch.depth)}
    if arch.embed_dim == WIDTH_OF_7B:
        tensors |= {f"local_cls_norm.{part}": tensors[f"norm.{part}"].clone() for part in ("weight", "bias")}
    return tensors


def _apply_bias_masks(tensors: Tensors) -> bool:
    """Multiply each bias by its mask, in place of both. Return whether the keys are left with a bias."""
    has_live_key_bias = False
    for name in [name for name in tensors if name.endswith(".qkv.bias")]:
        bias = tensors[name]
        if f"{name}_mask" in tensors and tensors[f"{name}_mask"].shape == bias.shape:
            tensors[name] = bias * tensors.pop(f"{name}_mask")
            has_live_key_bias |= bool(tensors[name][len(bias) // 3 : 2 * len(bias) // 3].any())
        else:
            has_live_key_bias = True
    return has_live_key_bias


def _count_periods(stored: torch.Tensor, file_name: str) -> int:
    """They are computed again, as timm and transformers do, so that all layouts give one result."""
    expected = torch.from_numpy(periods(4 * stored.numel(), ROPE_BASE))
    if not stored.numel() or not torch.allclose(stored.flatten().double(), expected, rtol=_PERIODS_TOLERANCE):
        raise UserError(
            f"{file_name} has other rotary periods than those of the base {ROPE_BASE:g}, which the releases have."
        )
    return stored.numel()
