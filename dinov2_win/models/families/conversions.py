"""What the families' converters share: renaming and regrouping tensors, and the JSON files of transformers and timm."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from dinov2_win.storage.backbone import BackboneWeights, Tensors

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"


def rename(name: str, replacements: Iterable[tuple[str, str]]) -> str:
    """Replace whole components of a dotted name, so that a rule for "norm" leaves "norm1" alone."""
    for old, new in replacements:
        name = re.sub(rf"(?<![^.]){re.escape(old)}(?![^.])", new, name)
    return name


def fuse_layers(tensors: Tensors, layers: Sequence[str], into: str) -> None:
    """Concatenate each block's separate linear `layers`, in place. An incomplete set stays, and is reported later."""
    first_layer = layers[0]
    for name in [name for name in tensors if f".{first_layer}." in name]:
        sibling_names = [name.replace(first_layer, layer) for layer in layers]
        shape = tensors[name].shape
        if all(sibling in tensors and tensors[sibling].shape == shape for sibling in sibling_names):
            siblings = [tensors.pop(sibling) for sibling in sibling_names]
            tensors[name.replace(first_layer, into)] = torch.cat(siblings)


def split_layers(tensors: Tensors, layer: str, into: Sequence[str]) -> None:
    """Undo `fuse_layers`."""
    for name in [name for name in tensors if f".{layer}." in name]:
        for part, chunk in zip(into, tensors.pop(name).chunk(len(into)), strict=True):
            tensors[name.replace(layer, part)] = chunk.clone()  # safetensors refuses tensors that share memory.


def without_unknown(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a file has not said."""
    return {key: value for key, value in settings.items() if value is not None}


def import_processor(processor: dict[str, Any]) -> dict[str, Any]:
    """Return what the image processor of transformers says, under our names."""
    short_side = _side(processor.get("size"))
    settings = {
        "mean": processor.get("image_mean"),
        "std": processor.get("image_std"),
        "value_range": processor.get("value_range"),
        "short_side": short_side,
        "crop_size": (processor.get("do_center_crop", True) and _side(processor.get("crop_size"))) or short_side,
    }
    return without_unknown(settings)


def export_processor(backbone: BackboneWeights, class_name: str) -> dict[str, Any]:
    """Return the settings of such a processor."""
    preprocessing = backbone.preprocessing
    square = {"height": preprocessing.image_size, "width": preprocessing.image_size}
    return {
        "image_processor_type": class_name,
        "size": square if preprocessing.squeezes else {"shortest_edge": preprocessing.resized_size},
        "crop_size": square,
        "resample": 3,  # Pillow's number for bicubic
        "do_convert_rgb": backbone.arch.in_chans == 3,
        "image_mean": list(preprocessing.mean),
        "image_std": list(preprocessing.std),
    } | ({"value_range": list(preprocessing.value_range)} if preprocessing.value_range else {})


def flat_timm_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of all sections of timm's config."""
    return config | config.get("model_args", {}) | config.get("pretrained_cfg", {})


def export_timm_config(backbone: BackboneWeights, model_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return such a config. The model's name chooses only the kind of layers, since every size is overridden."""
    arch = backbone.arch
    preprocessing = backbone.preprocessing
    sizes = {name: getattr(arch, name) for name in ("patch_size", "in_chans", "embed_dim", "depth", "num_heads")}
    config: dict[str, Any] = {
        "architecture": model_name,
        "num_classes": 0,
        "model_args": {"img_size": arch.image_size} | sizes | arguments,
        "pretrained_cfg": {
            "input_size": [arch.in_chans, arch.image_size, arch.image_size],
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": 1.0 if preprocessing.squeezes else preprocessing.crop_fraction,
            "crop_mode": "squash" if preprocessing.squeezes else "center",
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": 0,
            # With these, timm can give the model a classifier, or other channels.
            "classifier": "head",
            "first_conv": "patch_embed.proj",
        },
    }
    if preprocessing.value_range:  # It stands apart, since timm refuses keys in `pretrained_cfg` that it does not know.
        config["value_range"] = list(preprocessing.value_range)
    return config


def _side(size: Any) -> Any:
    """Their sizes are a number, or a dictionary of sides."""
    return size.get("shortest_edge", size.get("height")) if isinstance(size, dict) else size
