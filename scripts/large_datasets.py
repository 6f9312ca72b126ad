"""Measure the time and the memory to a first batch, for long tables, large folders, many tiles and a huge scene.

Each case is opened in a fresh process, with an empty cache. Exits with 1 if ten times the data takes over ten times the
time or the memory, or if the scene takes a worker over 1 GiB. It needs about 1 GB in the temporary folder.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import torch

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.data.loading.loader import Loader
from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos
from dinov2_win.system.hardware import GIB, peak_memory
from dinov2_win.training.start import run_data
from dinov2_win.training.start.run_data import RunData

_TIFF_TILE = 512
_FILES_PER_FOLDER = 1000


class Cost(NamedTuple):
    images: int
    seconds: float
    gib: float


def write_many_files(scratch: Path, count: int) -> Path:
    """Return a new dataset of `count` files that are named like ImageNet's. They are hard links, to save space."""
    [photo] = write_photos(scratch / "photo", IMAGENET_SIZE, count=1).iterdir()
    root = scratch / str(count)
    for number in range(count // _FILES_PER_FOLDER):
        folder = root / f"n{number:08d}"
        folder.mkdir(parents=True)
        first = shutil.copy(photo, folder / f"{folder.name}_0.JPEG")  # NTFS allows only 1,023 links to one file
        for index in range(1, _FILES_PER_FOLDER):
            os.link(first, folder / f"{folder.name}_{index}.JPEG")
    return root


def write_table(scratch: Path, rows: int) -> Path:
    """Return a table of this many files, without their extensions."""
    root = write_many_files(scratch, rows)
    lines = (
        f"{folder.name}/{Path(name).stem},{folder.name}\n" for folder in root.glob("*/") for name in os.listdir(folder)
    )
    (root / "labels.csv").write_text("file,label\n" + "".join(lines))
    return root / "labels.csv"


def write_scene(scratch: Path, side: int) -> Path:
    """Return a tiled RGB TIFF. Its tiles are all alike and compress well, which is quick to write."""
    pattern = np.tile(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8), (_TIFF_TILE // 16,) * 2 + (1,))
    encoded = zlib.compress(pattern.tobytes())
    tiles = (encoded for _ in range((-side // _TIFF_TILE) ** 2))
    path = scratch / f"{side}.tif"
    tifffile.imwrite(path, tiles, shape=(side, side, 3), dtype="u1", tile=pattern.shape[:2], compression="zlib")
    return path


def first_batches(data: Path, tile_size: int, batches: int) -> Cost:
    """Open `data` as a run does, and load in this process what a worker would."""
    start = time.perf_counter()
    settings = parse_overrides([f"train.dataset_path={data}", f"data.tile_size={tile_size}"])
    config = resolve(build_config(read_settings(find_config("finetune")), settings))
    images = RunData.open(config)
    images.account(channels=3)
    assert images.train.fingerprint, "A run takes it before its first step."
    with tempfile.TemporaryDirectory() as folder:
        run_data.write_memory(Path(folder), "run", images, np.zeros(0, np.uint64))
        run_data.write_manifest(Path(folder), images)
    with Loader(images.train, config, torch.device("cpu"), torch.float32, workers=0) as loader:
        stream = loader.stream(range(batches), range(1))
        next(stream)
        seconds = time.perf_counter() - start
        for _ in stream:
            pass
    return Cost(len(images.train), seconds, peak_memory(torch.device("cpu")) / GIB)


def measure(name: str, data: Path, tile_size: int = 0, batches: int = 1) -> Cost:
    """Run `first_batches` in a fresh process, and print the result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost = pool.submit(first_batches, data, tile_size, batches).result()
    print(f"{name:<8}{cost.images:>12,} images{cost.seconds:>8.1f} s{cost.gib:>8.2f} GiB", flush=True)
    return cost


def main() -> int:
    """Measure all cases, and return the exit code."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        scratch = Path(folder)
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        scene = measure("Scene", write_scene(scratch, 40_000), tile_size=256, batches=10)
        tiles = [measure("Tiles", write_scene(scratch, side), tile_size=32) for side in (10_112, 32_000)]
        paths = [write_table(scratch / str(rows), rows) for rows in (100_000, 1_000_000)]
        tables = [measure("Table", path) for path in paths]
        for path in paths:
            path.unlink()
        folders = [measure("Folder", path.parent) for path in paths]
    grows_in_step = all(
        large.seconds <= 10 * small.seconds and large.gib <= 10 * small.gib for small, large in (tiles, tables, folders)
    )
    return 0 if grows_in_step and scene.gib < 1 else 1


if __name__ == "__main__":
    sys.exit(main())
