"""Measure the share of the time in which a simulated card is busy while features are computed, as for `embed`.

    tests/cardsim/cardsim --dry --cards 4090 python scripts/embed_busy.py dinov2_vits14 --workers 8

A machine with few cores cannot decode as fast as a card encodes. `--idle-workers` then stands for having enough: the
workers hand over their buffers as they are, and all else is as in a real run.
"""

import argparse
import importlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from dinov2_win.data.transforms.preprocessing import Made, ViewJob

PHOTOS = 64


def make_nothing(job: ViewJob, _buffer: np.ndarray) -> Made:
    return Made([1] * len(job.refs), {})


def main() -> None:
    # A worker imports this file as it starts, and a real one imports no torch.
    import torch

    from dinov2_win.data.manifest.reading import open_dataset
    from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos
    from dinov2_win.distributed.context import DistContext
    from dinov2_win.evaluation import features
    from dinov2_win.storage.reading import read_weights

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--idle-workers", action="store_true")
    args = parser.parse_args()
    cardsim = importlib.import_module("cardsim")
    if args.idle_workers:
        features.make_views = make_nothing  # type: ignore[assignment]

    resources = features.Resources(torch.float16, workers=args.workers, caches_features=True)
    extractor = features.FeatureExtractor(DistContext(torch.device("cuda", 0)), read_weights(args.weights), resources)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        folder = write_photos(Path(scratch, "photos"), IMAGENET_SIZE, PHOTOS)
        for path in folder.iterdir():
            os.utime(path, (1e9, 1e9))  # A file that has just changed is never cached.
        dataset = open_dataset(str(folder))
        extractor.features(dataset, np.arange(4))  # This brings the weights to the card.
        before, started = cardsim.counters(), time.perf_counter()
        extractor.features(dataset.take(np.arange(args.images) % PHOTOS))
        seconds = time.perf_counter() - started
    busy = (cardsim.counters().busy_seconds - before.busy_seconds) / seconds
    print(f"{args.images / seconds:.0f} images a second, and the card is {busy:.0%} busy.")


if __name__ == "__main__":
    main()
