"""Working out what weights do not state: the architecture and preprocessing of another program's, and heads' shapes."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.models.architecture import LIMITS, Architecture, HeadShape
from dinov2_win.models.families import family_named
from dinov2_win.models.head import DINOHead
from dinov2_win.storage.backbone import LICENSES, BackboneWeights, Tensors, build_on_meta

_HEAD_DIM = 64  # of every released model
_STATISTICS = ("mean", "std")
_OF_PREPROCESSING = ("mean", "std", "value_range", "crop_size", "short_side")
_NAMES_IN_A_MESSAGE = 12


def describe(path: Path, tensors: Tensors, stated: Mapping[str, Any]) -> BackboneWeights:
    """Describe the `tensors` that were read from `path`.

    `stated` is what the user or a config file said: fields of `Architecture`, and of the preprocessing. It comes
    first, then what the tensors show, and for the rest the settings of the released models.
    """
    arch_fields = {key: value for key, value in stated.items() if key not in _OF_PREPROCESSING}
    arch = dataclasses.replace(_infer_architecture(path, tensors, stated.get("image_size")), **arch_fields)
    if arch.embed_dim % _HEAD_DIM and "num_heads" not in stated:
        raise UserError(f"{path} does not say how many attention heads it has. Add student.num_heads=N.")
    check_limits(path, arch)
    if arch.embed_dim % arch.num_heads or (arch.rope_base and arch.head_dim % 4):
        raise UserError(f"{path} is {arch.embed_dim} wide, which {arch.num_heads} attention heads do not divide.")

    usual = Preprocessing.usual(arch.image_size, arch.patch_size, arch.in_chans)
    statistics = {key: stated[key] for key in _STATISTICS if key in stated and len(stated[key]) == arch.in_chans}
    preprocessing = dataclasses.replace(usual, **statistics, value_range=stated.get("value_range"))
    if "crop_size" in stated:
        size, short_side = stated["crop_size"], stated.get("short_side", stated["crop_size"])
        check_limits(path, dataclasses.replace(arch, image_size=size))
        check_limits(path, dataclasses.replace(arch, image_size=short_side))
        whole_patches = max(size // arch.patch_size, 1) * arch.patch_size
        preprocessing = dataclasses.replace(
            preprocessing, image_size=whole_patches, crop_fraction=min(size / short_side, 1)
        )
    notes = {LICENSES: [arch.family]} if family_named(arch.family).license else {}
    return BackboneWeights(arch, preprocessing, tensors, notes)


def check_limits(path: Path, arch: Architecture) -> None:
    """Refuse a description that is absurd, before a model is built from it."""
    for name, most in LIMITS.items():
        value = getattr(arch, name)
        least = 0 if name == "num_register_tokens" else 1
        if not isinstance(value, int) or not least <= value <= most:
            raise UserError(f"{path} is described with {name}={value!r}. That must be from {least} to {most:,}.")


def check_tensors_match_architecture(path: Path, backbone: BackboneWeights) -> None:
    """Refuse weights that a strict `load_state_dict` would refuse, and name the tensors at fault."""
    expected = build_on_meta(backbone.arch).state_dict()
    actual = backbone.tensors
    shared = expected.keys() & actual.keys()
    problems = {
        "Missing": expected.keys() - shared,
        "Unused": actual.keys() - shared,
        "Of the wrong shape": {name for name in shared if actual[name].shape != expected[name].shape},
    }
    lines = [f"  {problem}: {_list_names(names)}" for problem, names in problems.items() if names]
    if lines:
        raise UserError(
            f"{path} does not fill a {backbone.arch.family.replace('dino', 'DINO')} backbone exactly.\n"
            + "\n".join(lines)
        )


def _infer_architecture(path: Path, tensors: Tensors, image_size: int | None) -> Architecture:
    """A family without a position embedding gives the `image_size`."""
    filters = tensors.get("patch_embed.proj.weight")  # [D, C, patch, patch]
    pos_embed = tensors.get("pos_embed")  # [1, 1 + grid * grid, D]
    grid = math.isqrt(pos_embed.shape[1] - 1) if pos_embed is not None and pos_embed.dim() == 3 else 0
    if filters is None or filters.dim() != 4 or not (grid or image_size):
        raise UserError(
            f"{path} is no DINOv2 backbone: it lacks patch_embed.proj.weight or pos_embed. "
            f"It has: {_list_names(tensors)}."
        )
    embed_dim, in_chans, patch_size, _ = filters.shape
    block_numbers = {name.split(".")[1] for name in tensors if re.match(r"blocks\.\d+\.", name)}
    registers = tensors["register_tokens"].numel() // embed_dim if "register_tokens" in tensors else 0

    return Architecture(
        embed_dim=embed_dim,
        depth=max(len(block_numbers), 1),
        num_heads=embed_dim // _HEAD_DIM,
        patch_size=patch_size,
        image_size=image_size or grid * patch_size,
        in_chans=in_chans,
        ffn_layer=_infer_ffn_layer(tensors),
        layerscale=1.0 if _has_tensor(tensors, r"\.ls\d\.") else None,
        qkv_bias=_has_tensor(tensors, r"\.qkv\.bias"),
        proj_bias=_has_tensor(tensors, r"\.attn\.proj\.bias"),
        ffn_bias=_has_tensor(tensors, r"\.mlp\..*bias"),
        num_register_tokens=registers,
        # The released models with registers interpolate their positions differently from those without.
        interpolate_offset=0.0 if registers else 0.1,
        interpolate_antialias=registers > 0,
    )


def _infer_ffn_layer(tensors: Tensors) -> str:
    if _has_tensor(tensors, r"\.mlp\.w\d"):
        return "swiglu"
    if _has_tensor(tensors, r"\.mlp\."):
        return "mlp"
    return "identity"


def _has_tensor(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(pattern, name) for name in tensors)


def _list_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    listing = ", ".join(ordered[:_NAMES_IN_A_MESSAGE])
    if len(ordered) > _NAMES_IN_A_MESSAGE:
        listing += f" and {len(ordered) - _NAMES_IN_A_MESSAGE} more"
    return listing


def head_shapes(weights: BackboneWeights, source: str) -> dict[str, HeadShape]:
    """Return the shapes of the heads that were read from `source`, by their sections in the config."""
    shapes = {}
    for section in ("dino", "ibot"):
        prefix = f"{section}_head."
        tensors = {name.removeprefix(prefix): x for name, x in weights.heads.items() if name.startswith(prefix)}
        is_needed = section == "dino" and bool(weights.heads)
        if tensors or is_needed:
            shape = _shape_of(tensors, weights.arch.embed_dim)
            if shape is None:
                raise UserError(f"The tensors {prefix}* in {source} do not make a whole DINOv2 head.")
            shapes[section] = shape
    return shapes


def _shape_of(tensors: Tensors, in_dim: int) -> HeadShape | None:
    prototypes = tensors.get("last_layer.weight_v")
    first_bias = tensors.get("mlp.0.bias", tensors.get("mlp.bias"))  # A single layer has no number.
    if prototypes is None or first_bias is None or prototypes.dim() != 2:
        return None
    n_prototypes, bottleneck_dim = prototypes.shape
    layers = sum(name.endswith(".bias") for name in tensors)
    shape = HeadShape(n_prototypes, bottleneck_dim, nlayers=layers, hidden_dim=first_bias.numel())

    with torch.device("meta"):
        expected = DINOHead(in_dim, shape).state_dict()
    fits = {name: x.shape for name, x in tensors.items()} == {name: x.shape for name, x in expected.items()}
    return shape if fits else None
