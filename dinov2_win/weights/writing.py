"""Backbones as files for the original's code, timm and transformers."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from dinov2_win.runtime.files import write_atomically
from dinov2_win.weights import hf_layout, timm_layout
from dinov2_win.weights.backbone import METADATA_KEY, Backbone, Tensors
from dinov2_win.weights.locate import HUB_FILE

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
    return HUB_FILE if layout == "hub" else "model.safetensors"


def export(backbone: Backbone, layout: str, folder: Path) -> None:
    if layout == "hub":
        described = _described(backbone.tensors, backbone)
        write_atomically(folder / HUB_FILE, lambda file: torch.save(described, file))
        documents = {"backbone.json": backbone.metadata()}
    else:
        backbone = backbone.completed()
        tensors, documents = {"timm": timm_layout.write, "hf": hf_layout.write}[layout](backbone)
        header = {"format": "pt", METADATA_KEY: json.dumps(backbone.metadata())}
        write_atomically(folder / weights_file(layout), save({k: v.contiguous() for k, v in tensors.items()}, header))
    for name, document in documents.items():
        write_atomically(folder / name, json.dumps(document, indent=2) + "\n")
    example = _EXAMPLE.format(arch=backbone.arch, settings=list(documents)[-1], **_EXAMPLE_PARTS[layout])
    write_atomically(folder / "example.py", example)


def write_teacher(path: Path, tensors: Tensors, backbone: Backbone) -> None:
    """The original's teacher export: `tensors` are the backbone's and the heads', with their prefixes."""
    write_atomically(path, lambda file: torch.save({"teacher": _described(tensors, backbone)}, file))


def _described(tensors: Tensors, backbone: Backbone) -> Tensors:
    """Metadata rides where torch keeps its own, since a strict loader would refuse one more key."""
    state: Any = OrderedDict(tensors)
    state._metadata = {METADATA_KEY: backbone.metadata()}
    return state
