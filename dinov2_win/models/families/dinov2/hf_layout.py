"""Converting to and from the layout of `Dinov2Model` and `Dinov2WithRegistersModel` in Hugging Face transformers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture

if TYPE_CHECKING:
    from dinov2_win.data.transforms.preprocessing import Preprocessing
    from dinov2_win.storage.backbone import BackboneWeights, Tensors

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"

# Pairs of our name and theirs, as their files have it.
_NAMES = [
    ("cls_token", "embeddings.cls_token"),
    ("mask_token", "embeddings.mask_token"),
    ("register_tokens", "embeddings.register_tokens"),
    ("pos_embed", "embeddings.position_embeddings"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("norm", "layernorm"),
    ("blocks", "encoder.layer"),
    ("attn.proj", "attention.output.dense"),
    ("ls1.gamma", "layer_scale1.lambda1"),
    ("ls2.gamma", "layer_scale2.lambda1"),
    ("mlp.w12", "mlp.weights_in"),
    ("mlp.w3", "mlp.weights_out"),
]
_QKV_NAMES = ("attention.attention.query", "attention.attention.key", "attention.attention.value")

# The modules of transformers 5 have other names than its files, and those show in a saved `state_dict()`.
_V5_NAMES = [("attn.proj", "attention.o_proj"), ("mlp.w3", "mlp.down_proj")]
_V5_QKV_NAMES = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
_V5_SWIGLU_NAMES = ("mlp.gate_proj", "mlp.up_proj")


def matches(tensors: Tensors) -> bool:
    """Return whether `tensors` are in this layout."""
    return any(name.startswith("encoder.layer.") for name in tensors)


def import_tensors(hf_tensors: Tensors) -> Tensors:
    """Convert their tensors to our layout."""
    to_our_names = [(hf_name, our_name) for our_name, hf_name in _NAMES + _V5_NAMES]
    tensors = {_rename(name, to_our_names): tensor for name, tensor in hf_tensors.items()}
    _fuse_layers(tensors, _QKV_NAMES, into="attn.qkv")
    _fuse_layers(tensors, _V5_QKV_NAMES, into="attn.qkv")
    _fuse_layers(tensors, _V5_SWIGLU_NAMES, into="mlp.w12")
    return tensors


def import_settings(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Return what their two JSON files say about the architecture and the normalization, under our names."""
    if config.get("hidden_act", "gelu") != "gelu" or config.get("layer_norm_eps", 1e-6) != 1e-6:
        raise UserError("config.json describes another activation or LayerNorm than DINOv2's.")
    short_side = _side(processor.get("size"))
    settings = {
        "num_heads": config.get("num_attention_heads"),
        "depth": config.get("num_hidden_layers"),
        "qkv_bias": config.get("qkv_bias"),
        "mean": processor.get("image_mean"),
        "std": processor.get("image_std"),
        "value_range": processor.get("value_range"),
        "short_side": short_side,
        "crop_size": (processor.get("do_center_crop", True) and _side(processor.get("crop_size"))) or short_side,
        # Their model always has these.
        "layerscale": 1.0,
        "proj_bias": True,
        "ffn_bias": True,
    }
    return {key: value for key, value in settings.items() if value is not None}


def export_tensors(backbone: BackboneWeights) -> Tensors:
    """Convert our tensors to their layout, which has separate layers for queries, keys and values."""
    tensors = {}
    for our_name, tensor in backbone.tensors.items():
        name = _rename(our_name, _NAMES)
        if ".attn.qkv." in name:
            for layer, chunk in zip(_QKV_NAMES, tensor.chunk(3)):
                # safetensors refuses tensors that share memory.
                tensors[name.replace("attn.qkv", layer)] = chunk.clone()
        else:
            tensors[name] = tensor
    return tensors


def export_settings(backbone: BackboneWeights) -> dict[str, dict[str, Any]]:
    """Return the content of their JSON files, by file name."""
    return {
        CONFIG_FILE: _model_config(backbone.arch),
        PROCESSOR_FILE: _processor_config(backbone.preprocessing, backbone.arch.in_chans),
    }


def _model_config(arch: Architecture) -> dict[str, Any]:
    config = {
        "architectures": ["Dinov2Model"],
        "model_type": "dinov2",
        "hidden_size": arch.embed_dim,
        "num_hidden_layers": arch.depth,
        "num_attention_heads": arch.num_heads,
        "patch_size": arch.patch_size,
        "image_size": arch.image_size,
        "num_channels": arch.in_chans,
        "use_swiglu_ffn": arch.ffn_layer == "swiglu",
        "mlp_ratio": 4,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "qkv_bias": True,
    }
    if arch.num_register_tokens:
        config |= {
            "architectures": ["Dinov2WithRegistersModel"],
            "model_type": "dinov2_with_registers",
            "num_register_tokens": arch.num_register_tokens,
        }
    return config


def _processor_config(preprocessing: Preprocessing, channels: int) -> dict[str, Any]:
    square = {"height": preprocessing.image_size, "width": preprocessing.image_size}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": square if preprocessing.squeezes else {"shortest_edge": preprocessing.resized_size},
        "crop_size": square,
        "resample": 3,  # Pillow's number for bicubic
        "do_convert_rgb": channels == 3,
        "image_mean": list(preprocessing.mean),
        "image_std": list(preprocessing.std),
    } | ({"value_range": list(preprocessing.value_range)} if preprocessing.value_range else {})


def _side(size: Any) -> Any:
    """Their sizes are a number, or a dictionary of sides."""
    return size.get("shortest_edge", size.get("height")) if isinstance(size, dict) else size


def _rename(name: str, replacements: Iterable[tuple[str, str]]) -> str:
    """Replace whole components of a dotted name, so that a rule for "norm" leaves "norm1" alone."""
    for old, new in replacements:
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![^.])", new, name)
    return name


def _fuse_layers(tensors: Tensors, layers: Sequence[str], into: str) -> None:
    """Concatenate each block's separate linear `layers`, in place. An incomplete set stays, and is reported later."""
    first_layer = layers[0]
    for name in [name for name in tensors if f".{first_layer}." in name]:
        sibling_names = [name.replace(first_layer, layer) for layer in layers]
        shape = tensors[name].shape
        if all(sibling in tensors and tensors[sibling].shape == shape for sibling in sibling_names):
            siblings = [tensors.pop(sibling) for sibling in sibling_names]
            tensors[name.replace(first_layer, into)] = torch.cat(siblings)
