"""One strict reader for weights in every layout that a family knows."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dinov2_win.config import build_config, read_settings
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.models.adapters import merge_dense_adapters
from dinov2_win.models.architecture import ARCH_OVERRIDE_KEYS, Architecture
from dinov2_win.models.families import FAMILIES, family_named
from dinov2_win.models.families.base import Converted, WeightsFile
from dinov2_win.storage import checkpoints
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.storage.foreign_weights import check_limits, check_tensors_match_architecture, describe
from dinov2_win.storage.locate import SHARD_INDEX_FILE, TEACHER_FILE, locate_weights, weights_files
from dinov2_win.storage.migrations import upgrade_weights
from dinov2_win.storage.tensor_files import DamagedWeights, TensorFile, read_tensor_file
from dinov2_win.system import files

log = logging.getLogger(__name__)

# What DDP, torch.compile and the classifiers of transformers put around a model.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.|dinov2\.|dinov2_with_registers\.)+|(?<=\.)_orig_mod\.")
_CLASSIFIER_PREFIXES = ("classifier.", "head.", "linear_head.")
_HEAD_PREFIXES = ("dino_head.", "ibot_head.")
_CENTER_PREFIXES = ("dino_loss.", "ibot_patch_loss.")


def read_weights(name: str, arch_overrides: Mapping[str, Any] | None = None) -> BackboneWeights:
    """Read a weights file, a checkpoint, a released model, or the one model that a folder holds.

    `arch_overrides` gives fields of `Architecture` for a file that does not describe itself.
    """
    arch_overrides = arch_overrides or {}
    path = locate_weights(name)
    name_is_folder_of_file = path.is_file() and path.parent == files.full_path(name)
    if not name_is_folder_of_file:
        return _read_path(path, arch_overrides)

    folder = path.parent
    if path.name == TEACHER_FILE and checkpoints.saved_folders(folder / "checkpoints"):
        return _read_run_folder(folder, arch_overrides)

    # A folder may hold several exports, as long as they are of one model.
    backbone = _read_path(path, arch_overrides)
    for other in weights_files(folder)[1:]:
        if not backbone.is_same_model(_read_path(other, arch_overrides)):
            raise UserError(f"{folder} holds two different models, {path.name} and {other.name}. Give one file.")
    return backbone


def _read_run_folder(folder: Path, arch_overrides: Mapping[str, Any]) -> BackboneWeights:
    """Read a run's latest teacher. If its file is damaged, read the copy in the run's checkpoint."""
    try:
        return _read_path(folder / TEACHER_FILE, arch_overrides)
    except DamagedWeights as error:
        checkpoint = locate_weights(str(folder / "checkpoints"))
        log.warning("%s Using the teacher in %s.", error, checkpoint)
        return _read_path(checkpoint, arch_overrides)


def _read_path(path: Path, arch_overrides: Mapping[str, Any]) -> BackboneWeights:
    """Read one weights file, or the teacher in one checkpoint's folder."""
    state_dict, metadata = _read_tensors(path)
    stored = {_WRAPPERS.sub("", str(name)): x for name, x in state_dict.items() if isinstance(x, Tensor)}
    if not metadata and (classifier := sorted(name for name in stored if name.startswith(_CLASSIFIER_PREFIXES))):
        log.info("Leaving out the classifier in %s: %s.", path, ", ".join(classifier))
        stored = {name: tensor for name, tensor in stored.items() if name not in classifier}
    if metadata and "backbone" in metadata:  # It is an evaluation's predictor.
        metadata = metadata["backbone"]
    if metadata and "architecture" not in metadata:
        raise UserError(f"{path} holds no backbone. If it is an evaluation's, give its folder.")
    tensors, heads = _extract_backbone_and_heads(stored, is_ours=metadata is not None)

    # Bring the tensors to our names, and gather what the files beside them say about the model.
    file = WeightsFile(
        tensors, path.name, tensors.keys() == stored.keys(), lambda name: _read_json(path.with_name(name))
    )
    family, converted = _import(file, metadata)
    tensors = converted.tensors
    stated = {"family": family, **converted.assumed, **arch_overrides, **converted.settings}
    if metadata is None and not converted.settings:
        stated = _read_original_run_settings(path) | stated

    if not metadata:
        for notice in converted.notices:
            log.info("%s: %s", path.name, notice)
        heads = _usable_heads(path, heads)

    backbone = from_metadata(path, tensors, metadata) if metadata else describe(path, tensors, stated)
    interpolation = {key: value for key, value in arch_overrides.items() if key.startswith("interpolate_")}
    backbone = dataclasses.replace(backbone, arch=dataclasses.replace(backbone.arch, **interpolation))
    check_tensors_match_architecture(path, backbone)
    return dataclasses.replace(backbone, heads=heads)


def _import(file: WeightsFile, metadata: dict[str, Any] | None) -> tuple[str, Converted]:
    """Return the name of a file's family, and its content in our layout."""
    if metadata:
        name = metadata["architecture"].get("family", Architecture.family)
        return name, family_named(name).import_file(file) or Converted(file.tensors, {})
    return next((name, own) for name, family in reversed(FAMILIES.items()) if (own := family.import_file(file)))


def _usable_heads(path: Path, heads: Tensors) -> Tensors:
    if "dino_head.last_layer.weight" not in heads or "dino_head.last_layer.weight_v" in heads:
        return heads
    log.info("Leaving out the heads in %s, whose last layers have no weight norm.", path)
    return {}


def _read_tensors(path: Path) -> TensorFile:
    if path.is_dir():
        return _read_checkpoint_teacher(path)
    if path.name != SHARD_INDEX_FILE:
        return read_tensor_file(path)
    tensors: dict[str, Any] = {}
    for shard in sorted({Path(str(name)).name for name in dict(_read_json(path).get("weight_map", {})).values()}):
        tensors |= read_tensor_file(path.with_name(shard)).state_dict
    return TensorFile(tensors, metadata=None)


def _read_checkpoint_teacher(folder: Path) -> TensorFile:
    checkpoint = checkpoints.Checkpoint.open(folder)
    tensors = merge_dense_adapters(dict(checkpoint.tensors(checkpoint.state["result"])))
    return TensorFile(tensors, metadata=checkpoint.state["backbone"])


def _extract_backbone_and_heads(stored: Tensors, is_ours: bool) -> tuple[Tensors, Tensors]:
    """Return the tensors of each, in fp32 and without prefixes. Of a teacher and a student, take the teacher."""
    has_teacher = any(name.startswith("teacher.") for name in stored)
    has_other_parts = is_ours and any(name.startswith("backbone.") for name in stored)  # such as a method's own head
    backbone = {}
    heads = {}
    for name, tensor in stored.items():
        if has_teacher and name.startswith("student."):
            continue
        if has_other_parts and not name.startswith(("backbone.", *_HEAD_PREFIXES)):
            continue
        name = re.sub(r"^(teacher\.|student\.)?(backbone\.)?", "", name)
        if name.startswith(_HEAD_PREFIXES):
            heads[name] = tensor.detach().float()
        elif not name.startswith(_CENTER_PREFIXES):
            # The original groups its blocks in chunks for FSDP, as in "blocks.<chunk>.<block>.norm1.weight".
            name = re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", name)
            backbone[name] = tensor.detach().float()
    return backbone, heads


def from_metadata(path: Path, tensors: Tensors, metadata: dict[str, Any]) -> BackboneWeights:
    """Undo `BackboneWeights.metadata`, for a file of ours."""
    metadata = upgrade_weights(path, metadata)
    arch = Architecture(**metadata["architecture"])
    check_limits(path, arch)
    return BackboneWeights(
        arch=arch,
        preprocessing=Preprocessing(**metadata["preprocessing"]),
        tensors=tensors,
        notes=metadata.get("notes", {}),
    )


def _read_original_run_settings(path: Path) -> dict[str, Any]:
    """Read RUN/config.yaml if `path` is RUN/eval/training_N/teacher_checkpoint.pth, as in a run of the original."""
    eval_folder = path.parent.parent
    config_file = eval_folder.parent / "config.yaml"
    if eval_folder.name != "eval" or not config_file.is_file():
        return {}
    settings = read_settings(config_file, skips_unknown=True)  # A fork of the original may have keys of its own.
    needed = {f"student.{key}" for key in ("arch", "embed_dim", *ARCH_OVERRIDE_KEYS)}
    arch = build_config({key: value for key, value in settings.items() if key in needed}).architecture
    return {key: getattr(arch, key) for key in ARCH_OVERRIDE_KEYS}


def _read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file counts as an empty one."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
