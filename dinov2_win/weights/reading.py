"""One strict reader for every layout of DINOv2 weights: ours, the original's, timm's and that of transformers."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dinov2_win.config import build_config, read_settings
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.migrations import upgrade_weights
from dinov2_win.model.adapters import merge_dense_adapters
from dinov2_win.model.architecture import Architecture
from dinov2_win.system import files
from dinov2_win.weights import checkpoints, hf_layout, timm_layout
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.describing import check_limits, check_tensors_match_architecture, describe
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS, SHARD_INDEX_FILE, TEACHER_FILE, locate_weights, weights_files
from dinov2_win.weights.tensor_files import DamagedWeights, TensorFile, read_tensor_file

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
    if classifier := sorted(name for name in stored if name.startswith(_CLASSIFIER_PREFIXES)):
        log.info("Leaving out the classifier in %s: %s.", path, ", ".join(classifier))
        stored = {name: tensor for name, tensor in stored.items() if name not in classifier}
    tensors, heads = _extract_backbone_and_heads(stored)
    was_bare_backbone = tensors.keys() == stored.keys()

    # Bring the tensors to our names, and gather what the files beside them say about the model.
    stated = dict(arch_overrides)
    if hf_layout.matches(tensors):
        tensors = hf_layout.import_tensors(tensors)
        config = _read_json(path.with_name(hf_layout.CONFIG_FILE))
        processor = _read_json(path.with_name(hf_layout.PROCESSOR_FILE))
        stated |= hf_layout.import_settings(config, processor)
    elif was_bare_backbone and timm_layout.matches(tensors):
        tensors = timm_layout.import_tensors(tensors)
        stated |= timm_layout.import_settings(_read_json(path.with_name(timm_layout.CONFIG_FILE)))
    elif metadata is None:
        stated = _read_original_run_settings(path) | stated

    backbone = from_metadata(path, tensors, metadata) if metadata else describe(path, tensors, stated)
    interpolation = {key: value for key, value in arch_overrides.items() if key.startswith("interpolate_")}
    backbone = dataclasses.replace(backbone, arch=dataclasses.replace(backbone.arch, **interpolation))
    check_tensors_match_architecture(path, backbone)
    return dataclasses.replace(backbone, heads=heads)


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
    tensors = merge_dense_adapters(dict(checkpoint.tensors("teacher")))
    return TensorFile(tensors, metadata=checkpoint.state["backbone"])


def _extract_backbone_and_heads(stored: Tensors) -> tuple[Tensors, Tensors]:
    """Return the tensors of each, in fp32 and without prefixes. Of a teacher and a student, take the teacher."""
    has_teacher = any(name.startswith("teacher.") for name in stored)
    backbone = {}
    heads = {}
    for name, tensor in stored.items():
        if has_teacher and name.startswith("student."):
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
