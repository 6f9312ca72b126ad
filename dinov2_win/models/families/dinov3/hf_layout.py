"""Converting to and from the layout of `DINOv3ViTModel` in Hugging Face transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.families.base import Converted, WeightsFile
from dinov2_win.models.families.conversions import (
    CONFIG_FILE,
    PROCESSOR_FILE,
    export_processor,
    fuse_layers,
    import_processor,
    rename,
    split_layers,
    without_unknown,
)
from dinov2_win.models.families.dinov3 import NORM_EPS

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors

# Pairs of our name and theirs.
_NAMES = [
    ("cls_token", "embeddings.cls_token"),
    ("mask_token", "embeddings.mask_token"),
    ("register_tokens", "embeddings.register_tokens"),
    ("patch_embed.proj", "embeddings.patch_embeddings"),
    ("blocks", "layer"),
    ("attn.proj", "attention.o_proj"),
    ("ls1.gamma", "layer_scale1.lambda1"),
    ("ls2.gamma", "layer_scale2.lambda1"),
]
_MLP_NAMES = [("mlp.fc1", "mlp.up_proj"), ("mlp.fc2", "mlp.down_proj")]
_SWIGLU_NAMES = [("mlp.w3", "mlp.down_proj")]
_QKV_PARTS = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
_SWIGLU_PARTS = ("mlp.gate_proj", "mlp.up_proj")


def matches(file: WeightsFile) -> bool:
    """Return whether a file is in this layout."""
    return "embeddings.patch_embeddings.weight" in file.tensors


def import_file(file: WeightsFile) -> Converted:
    """Convert a file, with what the two JSON files beside it say."""
    is_gated = any(".gate_proj." in name for name in file.tensors)
    to_our_names = [(theirs, ours) for ours, theirs in _NAMES + (_SWIGLU_NAMES if is_gated else _MLP_NAMES)]
    # A live `state_dict()` has its blocks one level deeper than a saved file.
    tensors = {rename(name.removeprefix("model."), to_our_names): own for name, own in file.tensors.items()}
    has_key_bias = any(name.endswith("k_proj.bias") for name in tensors)
    _add_missing_biases(tensors)
    fuse_layers(tensors, _QKV_PARTS, into="attn.qkv")
    fuse_layers(tensors, _SWIGLU_PARTS, into="mlp.w12")
    if "mask_token" in tensors:
        tensors["mask_token"] = tensors["mask_token"].reshape(1, -1)
    if "register_tokens" in tensors and not tensors["register_tokens"].numel():
        del tensors["register_tokens"]

    config, processor = map(file.json_beside, (CONFIG_FILE, PROCESSOR_FILE))
    activation = "silu" if is_gated else "gelu"
    if config and config.get("hidden_act", "gelu") != activation:
        raise UserError(f"{CONFIG_FILE} gives these feed-forward layers another activation than {activation}.")
    settings = {
        "num_heads": config.get("num_attention_heads"),
        "depth": config.get("num_hidden_layers"),
        "norm_eps": config.get("layer_norm_eps"),
        "rope_base": config.get("rope_theta"),
        "key_bias": has_key_bias,
    } | {key: value for key, value in import_processor(processor).items() if key in ("mean", "std", "value_range")}
    notices = [] if processor else [f"It has no {PROCESSOR_FILE}, so the normalization of web images is assumed."]
    notices += [] if config else [f"It has no {CONFIG_FILE}, so its heads and its norms are taken to be as released."]
    return Converted(tensors, without_unknown(settings), {"norm_eps": NORM_EPS}, notices)


def export(backbone: BackboneWeights) -> Converted:
    """Return the tensors, and the content of their JSON files."""
    arch = backbone.arch
    tensors = backbone.tensors | {"mask_token": backbone.tensors["mask_token"][None]}
    tensors.setdefault("register_tokens", torch.zeros(1, 0, arch.embed_dim))
    split_layers(tensors, "attn.qkv", into=_QKV_PARTS)
    split_layers(tensors, "mlp.w12", into=_SWIGLU_PARTS)
    kept = {name: own for name, own in tensors.items() if arch.key_bias or not name.endswith("k_proj.bias")}
    settings = {CONFIG_FILE: _model_config(arch), PROCESSOR_FILE: export_processor(backbone, "DINOv3ViTImageProcessor")}
    settings[PROCESSOR_FILE]["do_center_crop"] = True
    return Converted({rename(name, _NAMES + _MLP_NAMES + _SWIGLU_NAMES): own for name, own in kept.items()}, settings)


def _add_missing_biases(tensors: Tensors) -> None:
    """Ours is one vector for queries, keys and values."""
    for name in [name for name in tensors if name.endswith("_proj.bias")]:
        for present in (part for part in _QKV_PARTS if part in name):
            for part in _QKV_PARTS:
                tensors.setdefault(name.replace(present, part), torch.zeros_like(tensors[name]))


def _model_config(arch: Architecture) -> dict[str, Any]:
    is_gated = arch.ffn_layer == "swiglu"
    return {
        "architectures": ["DINOv3ViTModel"],
        "model_type": "dinov3_vit",
        "hidden_size": arch.embed_dim,
        "num_hidden_layers": arch.depth,
        "num_attention_heads": arch.num_heads,
        "intermediate_size": arch.hidden_dim,
        "use_gated_mlp": is_gated,
        "hidden_act": "silu" if is_gated else "gelu",  # With the wrong one it would load, and be wrong.
        "num_register_tokens": arch.num_register_tokens,
        "key_bias": arch.key_bias,
        "layer_norm_eps": arch.norm_eps,
        "rope_theta": arch.rope_base,
        "patch_size": arch.patch_size,
        "image_size": arch.image_size,
        "num_channels": arch.in_chans,
    }
