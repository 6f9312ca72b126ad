"""DINOv2's backbones, in the layouts of the original, of timm and of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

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
        from dinov2_win.models.families.dinov2 import hf_layout, timm_layout

        if hf_layout.matches(file.tensors):
            config, processor = map(file.json_beside, (hf_layout.CONFIG_FILE, hf_layout.PROCESSOR_FILE))
            return Converted(hf_layout.import_tensors(file.tensors), hf_layout.import_settings(config, processor))
        if file.is_bare and timm_layout.matches(file.tensors):
            config = file.json_beside(timm_layout.CONFIG_FILE)
            return Converted(timm_layout.import_tensors(file.tensors), timm_layout.import_settings(config))
        return Converted(file.tensors, {})

    def export(self, backbone: BackboneWeights, layout: str) -> Converted:
        from dinov2_win.models.families.dinov2 import hf_layout, timm_layout

        converter = {"timm": timm_layout, "hf": hf_layout}[layout]
        return Converted(converter.export_tensors(backbone), converter.export_settings(backbone))
