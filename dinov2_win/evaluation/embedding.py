"""What each rank does for `embed`: compute class tokens, and write them with their file names as .npz or CSV."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from dinov2_win.data.datasets.opening import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation import image_tables
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.options import EmbedOptions
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import files

log = logging.getLogger(__name__)

VERSION = 1


def write_embeddings(dist_ctx: DistContext, options: EmbedOptions, path: Path) -> None:
    """Compute the features on all ranks, and have the first write them to `path`."""
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    dataset = open_dataset(options.data, options.config.data, backbone.arch.in_chans)
    resources = resources_for(dist_ctx, options.config, options.batch_size)
    extractor = FeatureExtractor(dist_ctx, backbone, resources, options.config.data)
    features = extractor.features(dataset)
    if not dist_ctx.is_main:
        return

    values = features.values.numpy()
    names = [dataset.file_name(index) for index in features.indices]
    positions = image_tables.positions(dataset, features.indices)
    if path.suffix.lower() == ".csv":
        header = [*positions, *(f"f{number}" for number in range(values.shape[1]))]
        image_tables.write_csv(
            path, header, names, lambda row: [*(x[row] for x in positions.values()), *values[row].astype(str)]
        )
    else:
        arrays: dict[str, Any] = {"features": values, "files": names, "version": VERSION, **positions}
        files.write_atomically(path, lambda file: np.savez(file, **arrays))
    log.info("Wrote %d x %d features to %s.", len(values), values.shape[1], path)
