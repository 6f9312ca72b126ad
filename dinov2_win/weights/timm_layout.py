"""The layout of timm's DINOv2 models. They have no mask token, and with registers no class position."""

from typing import Any

import torch

from dinov2_win.weights.backbone import BackboneWeights, Tensors


def matches(tensors: Tensors) -> bool:
    """With an MLP and no registers, only the missing mask token tells timm's from the released layout."""
    return not any(name in ("mask_token", "register_tokens") or ".w12." in name for name in tensors)


def read_tensors(theirs: Tensors) -> Tensors:
    tensors = dict(theirs)
    first, second = (tensors.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if first is not None and second is not None and len(first) == 2 * second.shape[-1]:
        tensors = {name.replace(".fc1.", ".w12.").replace(".fc2.", ".w3."): t for name, t in tensors.items()}
    if (table := tensors.get("pos_embed")) is not None:
        tensors["mask_token"] = torch.zeros(1, table.shape[-1])
        if "reg_token" in tensors:
            tensors["register_tokens"] = tensors.pop("reg_token")
            tensors["pos_embed"] = torch.cat([torch.zeros_like(table[:, :1]), table], dim=1)
    return tensors


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("model_args", {}) | config.get("pretrained_cfg", {})
    return {key: stated[key] for key in ("num_heads", "depth", "mean", "std") if key in stated}


def write(backbone: BackboneWeights) -> tuple[Tensors, dict[str, dict[str, Any]]]:
    """Their tensors, and the JSON files by name."""
    arch, preprocessing = backbone.arch, backbone.preprocessing
    tensors = {name.replace(".w12.", ".fc1.").replace(".w3.", ".fc2."): t for name, t in backbone.tensors.items()}
    del tensors["mask_token"]
    if arch.num_register_tokens:
        tensors["reg_token"] = tensors.pop("register_tokens")
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    swiglu, registers = arch.ffn_layer == "swiglu", "_reg4" if arch.num_register_tokens else ""
    config = {
        # The name chooses the kind of layers, and `model_args` every size.
        "architecture": f"vit_{'giant' if swiglu else 'small'}_patch14{registers}_dinov2",
        "num_classes": 0,
        "model_args": {
            "img_size": arch.image_size,
            "patch_size": arch.patch_size,
            "in_chans": arch.in_chans,
            "embed_dim": arch.embed_dim,
            "depth": arch.depth,
            "num_heads": arch.num_heads,
            "reg_tokens": arch.num_register_tokens,
            # timm truncates width x ratio, so aim just above the whole number.
            "mlp_ratio": (2 * arch.hidden_dim + 0.5) / arch.embed_dim if swiglu else 4,
        },
        "pretrained_cfg": {
            "input_size": [arch.in_chans, arch.image_size, arch.image_size],
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": preprocessing.crop_fraction,
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": 0,
        },
    }
    return tensors, {"config.json": config}
