"""What each rank does for `embed`: compute features, and write them with their file names as .npz or CSV."""

import contextlib
import logging
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dinov2_win.config.inheritance import TILES, Given
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.setup import load_for_eval, resources_for, with_inherited, within_free_memory
from dinov2_win.inference import image_tables
from dinov2_win.inference.inputs import Inputs, warn_of_stretching
from dinov2_win.inference.output_kinds import FEATURES, LEFT_OUT
from dinov2_win.system import files, outputs, waiting

log = logging.getLogger(__name__)

VERSION = 1


@within_free_memory
def write_embeddings(
    dist_ctx: DistContext, weights: str, data: str, given: Given, batch_size: int | None, with_patches: bool, path: Path
) -> None:
    """Compute the features on all ranks, and have the first write them to `path`."""
    with outputs.claimed(path, FEATURES) if dist_ctx.is_main else contextlib.nullcontext():
        backbone = load_for_eval(weights, given)
        config = with_inherited(given, weights, backbone, TILES)
        inputs = Inputs(data, config.data, backbone.arch.in_chans, output=path)
        warn_of_stretching(backbone, inputs.images, config.data)
        extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, batch_size), config.data)
        write = _write_with_patches if with_patches else _write_class_tokens
        write(extractor, inputs, path)


def _write_class_tokens(extractor: FeatureExtractor, inputs: Inputs, path: Path) -> None:
    dataset = inputs.images
    features = extractor.features(dataset)
    if not extractor.dist_ctx.is_main:
        return
    values = features.values.numpy()
    if path.suffix.lower() == ".csv":
        header = [f"f{number}" for number in range(values.shape[1])]
        image_tables.write_csv(path, dataset, features.indices, header, lambda row: values[row].astype(str))
        _write_left_out(path, dataset, inputs.left_out(features.indices, extractor.skipped(dataset)))
    else:
        files.write_atomically(
            path, lambda file: np.savez(file, **_arrays(extractor, inputs, features.indices, values))
        )
    log.info("Wrote %d x %d features to %s.", len(values), values.shape[1], path)


def _write_left_out(table: Path, dataset: Dataset, left_out: list[tuple[str, str]]) -> None:
    """These get a table of their own, since rows without features would spoil the matrix."""
    path = table.with_suffix(".left_out.csv")
    if outputs.may_replace(path, LEFT_OUT.recognizes):
        path.unlink(missing_ok=True)
        if left_out:
            image_tables.write_csv(path, dataset, np.zeros(0, int), [], lambda _: (), left_out)
            log.info("%d files have no features, and %s says why.", len(left_out), path)


def _write_with_patches(extractor: FeatureExtractor, inputs: Inputs, path: Path) -> None:
    """The patches go to a file of their own as they come. Their array's header must wait for their number."""
    is_main = extractor.dist_ctx.is_main
    dataset = inputs.images
    grid_shape = (extractor.grid, extractor.grid, extractor.backbone.arch.embed_dim)
    class_tokens = np.zeros((len(dataset) if is_main else 0, grid_shape[2]), np.float32)
    indices: list[int] = []
    patches = files.partial_path(path)
    try:
        for chunk in extractor.chunks(dataset, np.arange(len(dataset)), FeatureKind.TOKENS):
            if is_main:
                values = chunk.values[:, 1:].contiguous().numpy()
                offset = len(indices) * values[0].nbytes
                class_tokens[len(indices) : len(indices) + len(chunk.indices)] = chunk.values[:, 0].numpy()
                indices += chunk.indices.tolist()
                try:
                    files.write_at(patches, offset, values.data)
                except OSError as error:
                    raise UserError(f"Cannot write {path}: {files.describe(error)}") from error
        if is_main:
            arrays = _arrays(extractor, inputs, np.array(indices), class_tokens[: len(indices)])
            shape = (len(indices), *grid_shape)
            files.write_atomically(path, lambda file: _save_npz(file, arrays, patches, shape))
            log.info("Wrote %d x %d x %d x %d patch features, and the class tokens, to %s.", *shape, path)
    finally:
        with contextlib.suppress(OSError):
            patches.unlink()


def _arrays(extractor: FeatureExtractor, inputs: Inputs, indices: np.ndarray, features: np.ndarray) -> dict[str, Any]:
    dataset = inputs.images
    return {
        "features": features,
        "files": [dataset.file_name(index) for index in indices],
        "version": VERSION,
        "account": [line for lines in inputs.account.values() for line in lines],
        "left_out": np.array(inputs.left_out(indices, extractor.skipped(dataset)), str).reshape(-1, 2),
        **image_tables.positions(dataset, indices),
    }


def _save_npz(file: BinaryIO, arrays: dict[str, Any], patches: Path, shape: tuple[int, ...]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array))
        with archive.open("patches.npy", "w", force_zip64=True) as member, patches.open("rb") as source:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
            while block := source.read(1 << 20):
                waiting.heartbeat()
                member.write(block)
