"""Writing a backbone for the original's code ("hub"), for timm, for transformers ("hf"), or as ONNX."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dinov2_win.errors import UserError
from dinov2_win.models.families import family_named
from dinov2_win.storage import licenses
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.storage.downloads import SAFETENSORS_FILE
from dinov2_win.storage.exports import overwriting
from dinov2_win.storage.exports.onnx_export import FeaturesAndPatches, write_onnx
from dinov2_win.storage.locate import (
    EXAMPLE_FILE,
    HUB_FILE,
    HUB_SETTINGS_FILE,
    ONNX_FILE,
    ONNX_SETTINGS_FILE,
)
from dinov2_win.storage.tensor_files import write_safetensors, write_torch_file
from dinov2_win.system import drives, files, outputs

_BLOCK_NUMBER = re.compile(r"^((?:backbone\.)?blocks\.)(\d+)")

_EXAMPLE_TEMPLATE = '''"""Loads the backbone in this folder. It takes normalised images: see {settings_file}."""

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
_EXAMPLE_FIELDS = {
    "hub": {
        "settings_file": HUB_SETTINGS_FILE,
        "imports": "\nimport dinov2_win",
        "load": (
            "# A plain state dict with the released models' names: the original's ViT loads it too.\n"
            f'model = dinov2_win.load_backbone(folder / "{HUB_FILE}")'
        ),
        "call": "model(images)",
    },
    "timm": {
        "settings_file": "config.json",
        "imports": "from timm import create_model",
        "load": 'model = create_model(f"local-dir:{folder}", pretrained=True).eval()',
        "call": "model(images)",
    },
    "hf": {
        "settings_file": "preprocessor_config.json",
        "imports": "from transformers import AutoModel",
        "load": "model = AutoModel.from_pretrained(folder).eval()",
        "call": "model(pixel_values=images).pooler_output",
    },
}

_ONNX_EXAMPLE = '''"""Runs the backbone in this folder. It takes normalised images: see {settings_file}."""

from pathlib import Path

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(Path(__file__).resolve().parent / "{model_file}")

images = np.random.randn(1, {arch.in_chans}, {arch.image_size}, {arch.image_size}).astype(np.float32)
features, patches = session.run(["features", "patches"], {{"images": images}})
print(features.shape)
'''


class OnnxContent(NamedTuple):
    """What an ONNX export holds."""

    module: nn.Module  # around the backbone
    output_names: list[str]
    example: str  # the text of a program that uses it
    description: dict[str, Any]  # further entries of its settings


def weights_file(layout: str) -> str:
    """Return the name of the file that holds the tensors of an export in `layout`."""
    return {"hub": HUB_FILE, "onnx": ONNX_FILE}.get(layout, SAFETENSORS_FILE)


def export(
    backbone: BackboneWeights, layout: str, folder: Path, overwrite: bool = False, block_chunks: int = 0
) -> None:
    """Write `backbone` with its settings and an example that loads it."""
    if layout == "onnx":
        example = _ONNX_EXAMPLE.format(arch=backbone.arch, settings_file=ONNX_SETTINGS_FILE, model_file=ONNX_FILE)
        content = OnnxContent(FeaturesAndPatches(backbone.build()), ["features", "patches"], example, {})
        export_onnx(backbone, folder, overwrite, content)
        return
    family = family_named(backbone.arch.family)
    if layout == "hub":
        depth = backbone.arch.depth
        if block_chunks > depth:
            raise UserError(f"--block-chunks ({block_chunks}) is more than the model's {depth} blocks.")
        tensors = in_chunks(family.hub_tensors(backbone), depth, block_chunks)
        settings = {HUB_SETTINGS_FILE: dataclasses.replace(backbone, notes={}).metadata()}
    else:
        backbone = backbone.with_default_params()
        tensors, settings, *_ = family.export(backbone, layout)

    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in settings.items()}
    texts[EXAMPLE_FILE] = _EXAMPLE_TEMPLATE.format(arch=backbone.arch, **_EXAMPLE_FIELDS[layout])
    texts |= licenses.notices(backbone.licenses)

    backbone = dataclasses.replace(backbone, notes=overwriting.export_notes(backbone, texts))
    write_tensors = write_torch_file if layout == "hub" else write_safetensors

    def write_weights(stage: Path) -> None:
        write_tensors(stage / weights_file(layout), tensors, backbone.metadata())

    _publish(backbone, write_weights, texts, folder, overwrite)


def export_onnx(backbone: BackboneWeights, folder: Path, overwrite: bool, content: OnnxContent) -> None:
    """Write the `content`. We cannot read an ONNX file back, so the settings beside it say which model it is."""
    texts = {EXAMPLE_FILE: content.example} | licenses.notices(backbone.licenses)
    notes = overwriting.export_notes(backbone, texts) | {overwriting.MODEL_DIGEST: backbone.model_digest()}
    settings = dataclasses.replace(backbone, notes=notes).metadata() | content.description
    settings |= {"short_side": backbone.preprocessing.resized_size, "interpolation": "bicubic, as Pillow's"}
    texts[ONNX_SETTINGS_FILE] = json.dumps(settings, indent=2) + "\n"
    write = functools.partial(write_onnx, backbone, content.module, content.output_names)
    _publish(backbone, write, texts, folder, overwrite)


def _publish(
    backbone: BackboneWeights,
    write_weights: Callable[[Path], None],
    texts: dict[str, str],
    folder: Path,
    overwrite: bool,
) -> None:
    """Write all files before any is replaced. Of two exports at once, the second finds the first one's files."""
    with outputs.staging(folder, "export") as stage:
        if not overwrite:
            overwriting.check_nothing_is_lost(backbone, folder, texts)
        drives.patiently(stage, lambda: write_weights(stage))
        for name, text in texts.items():
            files.write_atomically(stage / name, text)
        # The weights go last: after a kill in between, a repeat still knows the new texts, as those that it writes.
        staged = drives.reliably(stage, lambda: list(stage.iterdir()))
        outputs.move_into_place(sorted(staged, key=lambda path: path.name not in texts), folder)
    licenses.announce(backbone.licenses, folder)


def in_chunks(tensors: Tensors, depth: int, chunks: int) -> Tensors:
    """Rename "blocks.7." to "blocks.<its chunk>.7.", as the original does for FSDP unless `chunks` is 0."""
    if not chunks:
        return tensors
    size = max(depth // chunks, 1)
    return {
        _BLOCK_NUMBER.sub(lambda match: f"{match[1]}{int(match[2]) // size}.{match[2]}", name): tensor
        for name, tensor in tensors.items()
    }


def write_teacher(path: Path, tensors: Tensors, backbone: BackboneWeights) -> None:
    """Write a teacher as the original does. `tensors` are the backbone's and the heads', with their prefixes."""
    write_torch_file(path, tensors, backbone.metadata(), wrapper_key="teacher")
