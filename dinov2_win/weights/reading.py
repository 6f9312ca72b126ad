"""One strict reader for every layout of DINOv2 weights."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from dinov2_win.config import build_config, read_settings
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.errors import UserError, check_format_version
from dinov2_win.model.architecture import Architecture
from dinov2_win.system import files
from dinov2_win.weights import checkpoints, hf_layout, integrity, timm_layout
from dinov2_win.weights.backbone import METADATA_KEY, METADATA_VERSION, BackboneWeights, Tensors, build_on_meta
from dinov2_win.weights.checkpoints import Checkpoint
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS, TEACHER_FILE, locate_weights, weights_files

log = logging.getLogger(__name__)

_WRAPPERS = ("teacher", "model", "state_dict")
_TRAINING_ONLY = ("dino_head.", "ibot_head.", "dino_loss.", "ibot_patch_loss.")


class DamagedWeights(UserError):
    """A file is not what was saved, or never held weights."""


def read_weights(name: str, arch_overrides: Mapping[str, Any] | None = None) -> BackboneWeights:
    """Read a weights file, a checkpoint, a released model, or the one model that a folder holds."""
    path, folder = locate_weights(name), files.full_path(name)
    if path.parent != folder or path.is_dir():
        return _read(path, arch_overrides)
    if path.name == TEACHER_FILE and checkpoints.saved_folders(folder / "checkpoints"):
        return _read_run(folder, arch_overrides)
    backbone = _read(path, arch_overrides)
    for other in weights_files(folder)[1:]:
        if not backbone.is_same_model(_read(other, arch_overrides)):
            raise UserError(f"{folder} holds two different models, {path.name} and {other.name}. Give one file.")
    return backbone


def _read_run(folder: Path, arch_overrides: Mapping[str, Any] | None) -> BackboneWeights:
    """A run stands for its latest teacher, of which its checkpoint has a second copy."""
    try:
        return _read(folder / TEACHER_FILE, arch_overrides)
    except DamagedWeights as error:
        path = locate_weights(str(folder / "checkpoints"))
        log.warning("%s Using the teacher in %s.", error, path)
        return _read(path, arch_overrides)


def _read(path: Path, arch_overrides: Mapping[str, Any] | None) -> BackboneWeights:
    stored, metadata = _load(path)
    tensors, bare = _backbone_tensors(stored)
    arch_fields = dict(arch_overrides or {})
    if hf_layout.matches(tensors):
        tensors = hf_layout.read_tensors(tensors)
        arch_fields |= hf_layout.read_config(_json(path, "config.json"), _json(path, "preprocessor_config.json"))
    elif bare and timm_layout.matches(tensors):
        tensors = timm_layout.read_tensors(tensors)
        arch_fields |= timm_layout.read_config(_json(path, "config.json"))
    elif metadata is None:
        arch_fields = _original_run_settings(path) | arch_fields
    arch, preprocessing = _described(path, metadata) if metadata else _inferred(path, tensors, arch_fields)
    _check_complete(path, tensors, arch)
    return BackboneWeights(arch, preprocessing, tensors, (metadata or {}).get("notes", {}))


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    if path.is_dir():
        checkpoint = Checkpoint.open(path)
        return dict(checkpoint.tensors("teacher")), checkpoint.state["backbone"]
    try:
        with path.open("rb") as file:  # torch's own opening of non-ASCII paths is unreliable on Windows
            if file.read(9)[8:] == b"{":
                return _load_safetensors(path)
            integrity.check_archive(file)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises nearly anything
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} contains {found[1]}, and loading that would run code from the file. Give a file of plain "
                "tensors, such as a teacher_checkpoint.pth."
            ) from error
        raise DamagedWeights(f"{path} is damaged, or not a weights file ({type(error).__name__}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights.")
    content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    return content, getattr(content, "_metadata", {}).get(METADATA_KEY)


def _load_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    integrity.check_tensors(tensors, header)
    return tensors, json.loads(header.get(METADATA_KEY, "null"))


def _backbone_tensors(stored: dict[str, Any]) -> tuple[Tensors, bool]:
    """The backbone's tensors without prefixes and chunks, and whether they never had any."""
    named = {str(name).removeprefix("module."): t for name, t in stored.items() if isinstance(t, torch.Tensor)}
    if any(name.startswith("teacher.") for name in named):
        named = {name: tensor for name, tensor in named.items() if not name.startswith("student.")}
    tensors = {}
    for name, tensor in named.items():
        name = re.sub(r"^(teacher\.|student\.)?(backbone\.)?", "", name)
        if not name.startswith(_TRAINING_ONLY):
            tensors[re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", name)] = tensor.detach().float()
    return tensors, tensors.keys() == named.keys()


def _described(path: Path, metadata: dict[str, Any]) -> tuple[Architecture, Preprocessing]:
    check_format_version(path, metadata["version"], METADATA_VERSION)
    return Architecture(**metadata["architecture"]), Preprocessing(**metadata["preprocessing"])


def _inferred(path: Path, tensors: Tensors, arch_fields: dict[str, Any]) -> tuple[Architecture, Preprocessing]:
    """What the tensors show, then `arch_fields`, and for the rest the settings of the released models."""
    filters, table = tensors.get("patch_embed.proj.weight"), tensors.get("pos_embed")
    if filters is None or table is None or (filters.dim(), table.dim()) != (4, 3):
        raise UserError(
            f"{path} is no DINOv2 backbone: it lacks patch_embed.proj.weight or pos_embed. It has: {_some(tensors)}."
        )

    def has(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in tensors)

    width, channels, patch, _ = filters.shape
    if width % 64 and "num_heads" not in arch_fields:
        raise UserError(f"{path} does not say how many attention heads it has. Add student.num_heads=N.")
    registers = tensors["register_tokens"].numel() // width if "register_tokens" in tensors else 0
    arch = Architecture(
        embed_dim=width,
        depth=len({match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)\.", name))}) or 1,
        num_heads=width // 64,
        patch_size=patch,
        image_size=math.isqrt(table.shape[1] - 1) * patch,
        in_chans=channels,
        ffn_layer="swiglu" if has(r"\.mlp\.w\d") else "mlp" if has(r"\.mlp\.") else "identity",
        layerscale=1.0 if has(r"\.ls\d\.") else None,
        qkv_bias=has(r"\.qkv\.bias"),
        proj_bias=has(r"\.attn\.proj\.bias"),
        ffn_bias=has(r"\.mlp\..*bias"),
        num_register_tokens=registers,
        interpolate_offset=0.0 if registers else 0.1,
        interpolate_antialias=bool(registers),
    )
    statistics = {key: arch_fields.pop(key) for key in ("mean", "std") if key in arch_fields}
    arch = dataclasses.replace(arch, **arch_fields)
    if width % arch.num_heads:
        raise UserError(f"{path} is {width} wide, which {arch.num_heads} attention heads do not divide.")
    usual = Preprocessing.usual(arch.image_size, patch, channels)
    return arch, dataclasses.replace(usual, **{k: v for k, v in statistics.items() if len(v) == channels})


def _check_complete(path: Path, tensors: Tensors, arch: Architecture) -> None:
    expected = build_on_meta(arch).state_dict()
    shared = expected.keys() & tensors.keys()
    problems = {
        "Missing": expected.keys() - shared,
        "Unused": tensors.keys() - shared,
        "Of the wrong shape": {name for name in shared if tensors[name].shape != expected[name].shape},
    }
    if listing := "".join(f"\n  {kind}: {_some(names)}" for kind, names in problems.items() if names):
        raise UserError(f"{path} does not fill a DINOv2 backbone exactly.{listing}")


def _original_run_settings(path: Path) -> dict[str, Any]:
    """The original keeps RUN/eval/training_N/teacher_checkpoint.pth, and its settings in RUN/config.yaml."""
    settings = path.parent.parent.parent / "config.yaml"
    if path.parent.parent.name != "eval" or not settings.is_file():
        return {}
    arch = Architecture.from_config(build_config(read_settings(settings)))
    return {key: getattr(arch, key) for key in ARCH_OVERRIDE_KEYS}


def _json(beside: Path, name: str) -> dict[str, Any]:
    path = beside.with_name(name)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:12]) + (f" and {len(ordered) - 12} more" if len(ordered) > 12 else "")
