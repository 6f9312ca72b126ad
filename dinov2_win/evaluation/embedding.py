"""What each rank does for `embed`: compute class tokens, and write them with their file names as .npz or CSV."""

import csv
import io
import logging
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dinov2_win.data.specs import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.options import EmbedOptions
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import files, waiting

log = logging.getLogger(__name__)

VERSION = 1


def write_embeddings(dist_ctx: DistContext, options: EmbedOptions, path: Path) -> None:
    """Compute the features on all ranks, and have the first write them to `path`."""
    dataset = open_dataset(options.data)
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    resources = resources_for(dist_ctx, options.config, options.batch_size)
    extractor = FeatureExtractor(dist_ctx, backbone, resources, options.config.data)
    features = extractor.features(dataset)
    if not dist_ctx.is_main:
        return

    values = features.values.numpy()
    names = [dataset.name(index) for index in features.indices]
    if path.suffix.lower() == ".csv":
        files.write_atomically(path, lambda file: _write_csv(file, names, values))
    else:
        files.write_atomically(path, lambda file: np.savez(file, features=values, files=names, version=VERSION))
    log.info("Wrote %d x %d features to %s.", len(values), values.shape[1], path)


def _write_csv(file: BinaryIO, names: list[str], values: np.ndarray) -> None:
    # The byte order mark of "utf-8-sig" tells Excel that this is UTF-8.
    text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
    writer = csv.writer(text)
    feature_columns = [f"f{number}" for number in range(values.shape[1])]
    writer.writerow(["file", *feature_columns])
    for name, row in zip(names, values):
        waiting.heartbeat()
        writer.writerow([_escape_formula(name), *row.astype(str)])
    text.detach()  # The caller closes the file.


def _escape_formula(name: str) -> str:
    """Turn "=x.jpg", which a spreadsheet would run as a formula, into "./=x.jpg", which is text and the same path."""
    if name[0] in "=+-@" or name[0].isspace():
        return f"./{name}"
    return name
