"""What each rank does for `embed`: class tokens with their file names, as .npz or CSV."""

import csv
import io
import logging
from argparse import Namespace
from typing import Any, BinaryIO

import numpy as np

from dinov2_win.config import Config
from dinov2_win.data.specs import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import files, waiting

log = logging.getLogger(__name__)

VERSION = 1


def embed(dist_ctx: DistContext, args: Namespace, config: Config, arch_overrides: dict[str, Any]) -> None:
    dataset, backbone = open_dataset(args.data), load_for_eval(args.weights, config, arch_overrides)
    found = FeatureExtractor(
        dist_ctx, backbone, resources_for(dist_ctx, config, args.batch_size), config.data
    ).features(dataset)
    if dist_ctx.is_main:
        path, values = files.full_path(args.output), found.values.numpy()
        names = [dataset.name(index) for index in found.indices]
        if path.suffix.lower() == ".csv":
            files.write_atomically(path, lambda file: write_csv(file, names, values))
        else:
            files.write_atomically(path, lambda file: np.savez(file, features=values, files=names, version=VERSION))
        log.info("Wrote %d x %d features to %s.", *values.shape, path)


def write_csv(file: BinaryIO, names: list[str], values: np.ndarray) -> None:
    # The BOM tells Excel that this is UTF-8.
    text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(["file", *(f"f{column}" for column in range(values.shape[1]))])
    for name, row in zip(names, values):
        waiting.heartbeat()
        # A spreadsheet would run "=x.jpg" as a formula. "./=x.jpg" is text, and still the same path.
        writer.writerow([f"./{name}" if name[0] in "=+-@" or name[0].isspace() else name, *row.astype(str)])
    text.detach()
