"""The layout of Hugging Face transformers' `Dinov2Model` and `Dinov2WithRegistersModel`."""

import re
from typing import Any

import torch

from dinov2_win.errors import UserError
from dinov2_win.weights.backbone import BackboneWeights, Tensors

# Ours and theirs, as their files have it.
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
_QKV = tuple(f"attention.attention.{part}" for part in ("query", "key", "value"))
# As the modules of transformers 5 have it, which shows in a saved `state_dict()`.
_NEWER_NAMES = [("attn.proj", "attention.o_proj"), ("mlp.w3", "mlp.down_proj")]
_SPLIT = [
    ("attn.qkv", _QKV),
    ("attn.qkv", ("attention.q_proj", "attention.k_proj", "attention.v_proj")),
    ("mlp.w12", ("mlp.gate_proj", "mlp.up_proj")),
]


def matches(tensors: Tensors) -> bool:
    return any(name.startswith("encoder.layer.") for name in tensors)


def read_tensors(theirs: Tensors) -> Tensors:
    tensors = {_renamed(name, [pair[::-1] for pair in _NAMES + _NEWER_NAMES]): t for name, t in theirs.items()}
    for joined, parts in _SPLIT:
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(part in tensors and tensors[part].shape == tensors[name].shape for part in names):
                tensors[name.replace(parts[0], joined)] = torch.cat([tensors.pop(part) for part in names])
    return tensors


def read_config(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    if config.get("hidden_act", "gelu") != "gelu" or config.get("layer_norm_eps", 1e-6) != 1e-6:
        raise UserError("config.json describes another activation or LayerNorm than DINOv2's.")
    arch_fields = {
        "num_heads": config.get("num_attention_heads"),
        "depth": config.get("num_hidden_layers"),
        "qkv_bias": config.get("qkv_bias"),
        "mean": processor.get("image_mean"),
        "std": processor.get("image_std"),
    }
    return {"layerscale": 1.0, "proj_bias": True, "ffn_bias": True} | {
        k: v for k, v in arch_fields.items() if v is not None
    }


def write(backbone: BackboneWeights) -> tuple[Tensors, dict[str, dict[str, Any]]]:
    """Their tensors, and the JSON files by name."""
    arch, preprocessing = backbone.arch, backbone.preprocessing
    tensors: Tensors = {}
    for name, tensor in backbone.tensors.items():
        name = _renamed(name, _NAMES)
        if ".attn.qkv." in name:
            tensors |= {name.replace("attn.qkv", part): t.clone() for part, t in zip(_QKV, tensor.chunk(3))}
        else:
            tensors[name] = tensor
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
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": preprocessing.resized_size},
        "crop_size": {"height": preprocessing.image_size, "width": preprocessing.image_size},
        "resample": 3,  # bicubic
        "do_convert_rgb": arch.in_chans == 3,
        "image_mean": list(preprocessing.mean),
        "image_std": list(preprocessing.std),
    }
    return tensors, {"config.json": config, "preprocessor_config.json": processor}


def _renamed(name: str, pairs: list[Any]) -> str:
    for old, new in pairs:
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![^.])", new, name)  # whole parts only
    return name
