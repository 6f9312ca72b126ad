"""DINOv2's backbones, in the layouts of the original, of timm and of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.families.base import Converted, Family, WeightsFile

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights


class DINOv2Family(Family):
    """Our tensors have the original's names, so this family takes any file that no other recognizes."""

    released: ClassVar[Mapping[str, str]] = {
        "dinov2_vits14": "facebook/dinov2-small",
        "dinov2_vits14_reg": "facebook/dinov2-with-registers-small",
        "dinov2_vitb14": "facebook/dinov2-base",
        "dinov2_vitb14_reg": "facebook/dinov2-with-registers-base",
        "dinov2_vitl14": "facebook/dinov2-large",
        "dinov2_vitl14_reg": "facebook/dinov2-with-registers-large",
        "dinov2_vitg14": "facebook/dinov2-giant",
        "dinov2_vitg14_reg": "facebook/dinov2-with-registers-giant",
    }

    def import_file(self, file: WeightsFile) -> Converted:
        from dinov2_win.models.families.conversions import CONFIG_FILE, PROCESSOR_FILE
        from dinov2_win.models.families.dinov2 import hf_layout, timm_layout

        if hf_layout.matches(file.tensors):
            config, processor = map(file.json_beside, (CONFIG_FILE, PROCESSOR_FILE))
            return Converted(hf_layout.import_tensors(file.tensors), hf_layout.import_settings(config, processor))
        if file.is_bare and timm_layout.matches(file.tensors):
            config = file.json_beside(CONFIG_FILE)
            return Converted(timm_layout.import_tensors(file.tensors), timm_layout.import_settings(config))
        return Converted(file.tensors, {})

    def export(self, backbone: BackboneWeights, layout: str) -> Converted:
        from dinov2_win.models.families.dinov2 import hf_layout, timm_layout

        _check_is_usual(backbone.arch)
        converter = {"timm": timm_layout, "hf": hf_layout}[layout]
        return Converted(converter.export_tensors(backbone), converter.export_settings(backbone))

    def hub_instructions(self, arch: Architecture, file: str, block_chunks: int) -> list[str]:
        """Its named models expect positions for 518 pixels, so these lines build the model from its class."""
        _check_is_usual(arch)
        shared = ("patch_size", "in_chans", "embed_dim", "depth", "num_heads", "qkv_bias", "proj_bias", "ffn_bias")
        names = (*shared, "num_register_tokens", "interpolate_offset", "interpolate_antialias")
        arguments = {"img_size": arch.image_size} | {name: getattr(arch, name) for name in names}
        arguments |= {"ffn_layer": arch.ffn_layer.replace("swiglu", "swiglufused"), "init_values": arch.layerscale}
        listing = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return [
            "from dinov2.models.vision_transformer import DinoVisionTransformer",
            f"model = DinoVisionTransformer({listing}, block_chunks={block_chunks})",
            f'model.load_state_dict(torch.load("{file}"))',
        ]


def _check_is_usual(arch: Architecture) -> None:
    if (arch.rope_base, arch.ffn_width, arch.norm_eps) != (None, None, Architecture.norm_eps):
        raise UserError("Other libraries' DINOv2 has no such positions, widths or norms. Use --format onnx.")
