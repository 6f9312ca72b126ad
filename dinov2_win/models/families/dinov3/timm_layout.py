"""Converting to and from the layout of timm's DINOv3 models, which have neither a mask token nor a key bias."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from dinov2_win.errors import UserError
from dinov2_win.models.families.base import Converted, WeightsFile
from dinov2_win.models.families.conversions import (
    CONFIG_FILE,
    export_timm_config,
    flat_timm_config,
    fuse_layers,
    rename,
    split_layers,
    without_unknown,
)
from dinov2_win.models.families.dinov3 import NORM_EPS, WIDTH_OF_7B

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights

# Pairs of our name and theirs.
_NAMES = [("register_tokens", "reg_token"), ("ls1.gamma", "gamma_1"), ("ls2.gamma", "gamma_2")]
_SWIGLU_NAMES = [("mlp.w3", "mlp.fc2")]
_SWIGLU_PARTS = ("mlp.fc1_g", "mlp.fc1_x")


def matches(file: WeightsFile) -> bool:
    """Return whether a file is in this layout. Other models of timm have the same tensors, and other positions."""
    if "blocks.0.gamma_1" not in file.tensors or "pos_embed" in file.tensors:
        return False
    model_name = file.json_beside(CONFIG_FILE).get("architecture")
    return "dinov3" in str(model_name) if model_name else "reg_token" in file.tensors


def import_file(file: WeightsFile) -> Converted:
    """Convert a file, with what the JSON file beside it says."""
    is_gated = any(".fc1_g." in name for name in file.tensors)
    to_our_names = [(theirs, ours) for ours, theirs in _NAMES + (_SWIGLU_NAMES if is_gated else [])]
    tensors = {rename(name, to_our_names): own for name, own in file.tensors.items()}
    fuse_layers(tensors, _SWIGLU_PARTS, into="mlp.w12")
    for block in [name.removesuffix("q_bias") for name in tensors if name.endswith(".q_bias")]:
        if f"{block}v_bias" in tensors:
            queries, values = tensors.pop(f"{block}q_bias"), tensors.pop(f"{block}v_bias")
            tensors[f"{block}qkv.bias"] = torch.cat([queries, torch.zeros_like(queries), values])
    width = len(tensors["blocks.0.ls1.gamma"])
    tensors["mask_token"] = torch.zeros(1, width)
    if width != WIDTH_OF_7B:  # timm's usual files leave out the biases, which are 0 in the releases.
        for name in [name for name in tensors if name.endswith(".qkv.weight")]:
            tensors.setdefault(name.replace(".weight", ".bias"), torch.zeros(3 * width))

    config = flat_timm_config(file.json_beside(CONFIG_FILE))
    if unknown := [key for key in config if key.startswith("rope_") and key != "rope_temperature"]:
        raise UserError(f"{CONFIG_FILE} sets {unknown[0]}, and only the rotary positions of the releases can be read.")
    settings = {key: config.get(key) for key in ("num_heads", "depth", "mean", "std", "value_range")}
    settings |= {"rope_base": config.get("rope_temperature"), "key_bias": False}
    notices = [] if config else [f"It has no {CONFIG_FILE}, so it is taken for a DINOv3 of web images."]
    return Converted(tensors, without_unknown(settings), {"norm_eps": NORM_EPS}, notices)


def export(backbone: BackboneWeights) -> Converted:
    """Return the tensors, and the content of their JSON file."""
    arch = backbone.arch
    if arch.key_bias or arch.norm_eps != NORM_EPS:
        raise UserError(f"timm's DINOv3 has no key bias, and norms with an epsilon of {NORM_EPS:g}. Use --format hf.")
    tensors = {rename(name, _NAMES + _SWIGLU_NAMES): own for name, own in backbone.tensors.items()}
    del tensors["mask_token"]
    split_layers(tensors, "mlp.w12", into=_SWIGLU_PARTS)
    for block in (f"blocks.{index}.attn." for index in range(arch.depth)):
        queries, _, values = tensors.pop(f"{block}qkv.bias").chunk(3)
        tensors |= {f"{block}q_bias": queries.clone(), f"{block}v_bias": values.clone()}

    is_gated = arch.ffn_layer == "swiglu"
    arguments = {
        "num_reg_tokens": arch.num_register_tokens,
        "mlp_ratio": (arch.hidden_dim + 0.5) / arch.embed_dim,  # timm rounds width * ratio down, hence the 0.5.
        "rope_temperature": arch.rope_base,
        "global_pool": "token",  # Anywhere else it is ignored, and the model returns the mean patch.
    } | ({"swiglu_align_to": 1} if is_gated else {})
    model_name = f"vit_small{'_plus' if is_gated else ''}_patch16_dinov3_qkvb"
    return Converted(tensors, {CONFIG_FILE: export_timm_config(backbone, model_name, arguments)})
