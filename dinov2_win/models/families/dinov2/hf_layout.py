"""Converting to and from the layout of `Dinov2Model` and `Dinov2WithRegistersModel` in Hugging Face transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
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

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors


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
    tensors = {rename(name, to_our_names): tensor for name, tensor in hf_tensors.items()}
    fuse_layers(tensors, _QKV_NAMES, into="attn.qkv")
    fuse_layers(tensors, _V5_QKV_NAMES, into="attn.qkv")
    fuse_layers(tensors, _V5_SWIGLU_NAMES, into="mlp.w12")
    return tensors


def import_settings(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Return what their two JSON files say about the architecture and the normalization, under our names."""
    if config.get("hidden_act", "gelu") != "gelu" or config.get("layer_norm_eps", 1e-6) != 1e-6:
        raise UserError("config.json describes another activation or LayerNorm than DINOv2's.")
    settings = {
        "num_heads": config.get("num_attention_heads"),
        "depth": config.get("num_hidden_layers"),
        "qkv_bias": config.get("qkv_bias"),
        # Their model always has these.
        "layerscale": 1.0,
        "proj_bias": True,
        "ffn_bias": True,
    }
    return without_unknown(settings) | import_processor(processor)


def export_tensors(backbone: BackboneWeights) -> Tensors:
    """Convert our tensors to their layout, which has separate layers for queries, keys and values."""
    tensors = {rename(name, _NAMES): tensor for name, tensor in backbone.tensors.items()}
    split_layers(tensors, "attn.qkv", into=_QKV_NAMES)
    return tensors


def export_settings(backbone: BackboneWeights) -> dict[str, dict[str, Any]]:
    """Return the content of their JSON files, by file name."""
    return {
        CONFIG_FILE: _model_config(backbone.arch),
        PROCESSOR_FILE: export_processor(backbone, "BitImageProcessor"),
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
