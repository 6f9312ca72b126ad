"""DINOv3's ViTs (Siméoni et al., 2025), in the layouts of Meta, of timm and of transformers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.families.base import Converted, Family, License, WeightsFile

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors

ROPE_BASE = 100.0
NORM_EPS = 1e-5
WIDTH_OF_7B = 4096  # It alone has no bias in attention, and heads that are wider than 64.

_MODELS = ("vits16", "vits16plus", "vitb16", "vitl16", "vith16plus", "vit7b16")
_SATELLITE_MODELS = ("vitl16", "vit7b16")
# Each source prepares images in its own way. With our usual way all give one result, which compares with DINOv2's.
_USUAL_SETTINGS = {"image_size": 224, "rope_base": ROPE_BASE}
_NO_CONVNEXT = "DINOv3's ConvNeXt models cannot be used here. Take one of its ViTs, such as dinov3_vits16."


class DINOv3Family(Family):
    """Its models have rotary positions, and some of their activations are beyond fp16."""

    released: ClassVar[Mapping[str, str]] = {
        **{f"dinov3_{name}": f"facebook/dinov3-{name}-pretrain-lvd1689m" for name in _MODELS},
        **{f"dinov3_{name}_sat493m": f"facebook/dinov3-{name}-pretrain-sat493m" for name in _SATELLITE_MODELS},
    }
    fits_fp16 = False
    rope_base = ROPE_BASE
    license = License(
        "DINOv3 License",
        "https://ai.meta.com/resources/models-and-libraries/dinov3-license",
        "Whoever passes them on must do so under that license, and with a copy of it. Published research must "
        "acknowledge their use, and some uses, such as military ones, are barred. It is not settled whether this holds "
        "for a model that was only distilled from them. A file of DINOv3's architecture from another maker may have "
        "other terms. This notice is not the license, nor legal advice.",
    )

    def claims(self, name: str) -> bool:
        if re.search(r"(?i)dinov3.convnext|convnext.*dinov3", name):
            raise UserError(_NO_CONVNEXT)
        return "dinov3" in name.lower()

    def import_file(self, file: WeightsFile) -> Converted | None:
        from dinov2_win.models.families.dinov3 import hf_layout, meta_layout, timm_layout

        if any(re.match(r"(model\.)?stages\.0\.", name) for name in file.tensors):
            raise UserError(f"{file.name} holds a convolutional network. {_NO_CONVNEXT}")
        for layout in (meta_layout, hf_layout, timm_layout):
            if layout.matches(file):
                converted = layout.import_file(file)
                settings = _USUAL_SETTINGS | _widths(converted.tensors) | converted.settings
                return converted._replace(settings=settings, assumed={**_heads(converted.tensors), **converted.assumed})
        return None

    def export(self, backbone: BackboneWeights, layout: str) -> Converted:
        from dinov2_win.models.families.dinov3 import hf_layout, timm_layout

        return {"timm": timm_layout, "hf": hf_layout}[layout].export(backbone)

    def hub_tensors(self, backbone: BackboneWeights) -> Tensors:
        from dinov2_win.models.families.dinov3 import meta_layout

        return meta_layout.export_tensors(backbone)

    def hub_instructions(self, arch: Architecture, file: str, block_chunks: int) -> list[str]:
        """Meta's loader goes by a file's name, so it is left out."""
        if block_chunks:
            raise UserError("DINOv3's code has no chunks. Leave out --block-chunks.")
        return [
            "# Build the model of this size without pretrained weights, and then:",
            f'model.load_state_dict(torch.load("{file}"))',
        ]


def _heads(tensors: Tensors) -> dict[str, Any]:
    return {"num_heads": 32} if len(tensors.get("norm.weight", ())) == WIDTH_OF_7B else {}


def _widths(tensors: Tensors) -> dict[str, Any]:
    """The feed-forward layers' width follows no one rule."""
    last = tensors.get("blocks.0.mlp.w3.weight", tensors.get("blocks.0.mlp.fc2.weight"))
    return {} if last is None else {"ffn_width": last.shape[-1]}
