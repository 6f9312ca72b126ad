"""Backbones as files for the original's code, timm and transformers."""

import dataclasses
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from dinov2_win.system.files import write_atomically
from dinov2_win.weights import hf_layout, integrity, overwriting, timm_layout
from dinov2_win.weights.backbone import METADATA_KEY, BackboneWeights, Tensors
from dinov2_win.weights.locate import HUB_FILE, SAFETENSORS_FILE

_EXAMPLE = '''"""Loads the backbone in this folder. It takes normalised images: see {settings}."""

from pathlib import Path

import torch
{imports}

folder = Path(__file__).resolve().parent
{load}

images = torch.randn(1, {arch.in_chans}, {arch.image_size}, {arch.image_size})
with torch.no_grad():
    features = {call}
print(features.shape)
'''
_EXAMPLE_PARTS = {
    "hub": {
        "imports": "\nimport dinov2_win",
        "load": f"""# A plain state dict with the released models' names: the original's ViT loads it too.
model = dinov2_win.load_backbone(folder / "{HUB_FILE}")""",
        "call": "model(images)",
    },
    "timm": {
        "imports": "from timm import create_model",
        "load": """model = create_model(f"local-dir:{folder}", pretrained=True).eval()""",
        "call": "model(images)",
    },
    "hf": {
        "imports": "from transformers import AutoModel",
        "load": "model = AutoModel.from_pretrained(folder).eval()",
        "call": "model(pixel_values=images).pooler_output",
    },
}


def weights_file(layout: str) -> str:
    return HUB_FILE if layout == "hub" else SAFETENSORS_FILE


def export(backbone: BackboneWeights, layout: str, folder: Path, source: str = "", overwrite: bool = False) -> None:
    """Write `backbone`, which was read from `source`, with its settings and an example that loads it."""
    if layout == "hub":
        tensors, documents = backbone.tensors, {"backbone.json": dataclasses.replace(backbone, notes={}).metadata()}
    else:
        backbone = backbone.with_default_params()
        tensors, documents = {"timm": timm_layout.write, "hf": hf_layout.write}[layout](backbone)
    texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    texts["example.py"] = _EXAMPLE.format(arch=backbone.arch, settings=list(documents)[-1], **_EXAMPLE_PARTS[layout])

    path = folder / weights_file(layout)
    backbone = dataclasses.replace(backbone, notes=overwriting.export_notes(source, texts))
    if not overwrite:
        overwriting.check_nothing_is_lost(backbone, path, texts)
    if layout == "hub":
        write_atomically(path, lambda file: torch.save(_described(tensors, backbone), file))
    else:
        header = {"format": "pt", METADATA_KEY: json.dumps(backbone.metadata())}
        header[integrity.CHECKSUM_KEY] = integrity.checksum(tensors)
        write_atomically(path, save({name: tensor.contiguous() for name, tensor in tensors.items()}, header))
    for name, text in texts.items():
        write_atomically(folder / name, text)


def write_teacher(path: Path, tensors: Tensors, backbone: BackboneWeights) -> None:
    """The original's teacher export: `tensors` are the backbone's and the heads', with their prefixes."""
    write_atomically(path, lambda file: torch.save({"teacher": _described(tensors, backbone)}, file))


def _described(tensors: Tensors, backbone: BackboneWeights) -> Tensors:
    """Metadata rides where torch keeps its own, since a strict loader would refuse one more key."""
    state: Any = OrderedDict(tensors)
    state._metadata = {METADATA_KEY: backbone.metadata()}
    return state
