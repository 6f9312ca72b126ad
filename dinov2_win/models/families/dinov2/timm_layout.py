"""Converting to and from the layout of timm's DINOv2 models.

It differs from ours in three ways. There is no mask token. SwiGLU's layers are named like those of an MLP. A model
with registers has no position embedding for its class token.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from dinov2_win.errors import UserError
from dinov2_win.models.families.conversions import CONFIG_FILE, export_timm_config, flat_timm_config

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors


def matches(tensors: Tensors) -> bool:
    """Return whether `tensors` are in this layout, which shows only in the names that it lacks."""
    if "mask_token" in tensors or "register_tokens" in tensors:
        return False
    return not any(".w12." in name for name in tensors)


def import_tensors(timm_tensors: Tensors) -> Tensors:
    """Convert their tensors to our layout."""
    tensors = dict(timm_tensors)
    if _has_swiglu(tensors):
        tensors = {name.replace(".fc1.", ".w12.").replace(".fc2.", ".w3."): x for name, x in tensors.items()}

    pos_embed = tensors.get("pos_embed")
    if pos_embed is None:  # This is no backbone, which the reader goes on to report.
        return tensors
    tensors["mask_token"] = torch.zeros(1, pos_embed.shape[-1])
    if "reg_token" in tensors:
        tensors["register_tokens"] = tensors.pop("reg_token")
        class_position = torch.zeros_like(pos_embed[:, :1])
        tensors["pos_embed"] = torch.cat([class_position, pos_embed], dim=1)
    return tensors


def import_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return what their JSON file says about the architecture and the normalization."""
    settings = flat_timm_config(config)
    sides = settings.get("img_size") or settings.get("input_size", [])[1:]
    if isinstance(sides, list) and len(set(sides)) > 1:
        raise UserError(
            f"{CONFIG_FILE} describes images of {sides[0]} x {sides[1]}. Only square positions can be read."
        )
    return {key: settings[key] for key in ("num_heads", "depth", "mean", "std", "value_range") if key in settings}


def export_tensors(backbone: BackboneWeights) -> Tensors:
    """Convert our tensors to their layout."""
    tensors = {name.replace(".w12.", ".fc1.").replace(".w3.", ".fc2."): x for name, x in backbone.tensors.items()}
    del tensors["mask_token"]
    if backbone.arch.num_register_tokens:
        tensors["reg_token"] = tensors.pop("register_tokens")
        # The class token's position is a constant, so it can be added to the token in advance.
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    return tensors


def export_settings(backbone: BackboneWeights) -> dict[str, dict[str, Any]]:
    """Return the content of their JSON file, by file name."""
    arch = backbone.arch

    registers = "_reg4" if arch.num_register_tokens else ""
    if arch.ffn_layer == "swiglu":
        model_name = f"vit_giant_patch14{registers}_dinov2"
        mlp_ratio = (2 * arch.hidden_dim + 0.5) / arch.embed_dim  # timm rounds width * ratio down, hence the 0.5.
    else:
        model_name = f"vit_small_patch14{registers}_dinov2"
        mlp_ratio = 4

    arguments = {"reg_tokens": arch.num_register_tokens, "mlp_ratio": mlp_ratio}
    return {CONFIG_FILE: export_timm_config(backbone, model_name, arguments)}


def _has_swiglu(tensors: Tensors) -> bool:
    """Recognize SwiGLU by its first layer, which has twice as many outputs as its second has inputs."""
    fc1 = tensors.get("blocks.0.mlp.fc1.weight")
    fc2 = tensors.get("blocks.0.mlp.fc2.weight")
    return fc1 is not None and fc2 is not None and len(fc1) == 2 * fc2.shape[-1]
