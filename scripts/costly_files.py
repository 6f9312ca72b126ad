"""Time training steps on 5-megapixel PNGs beside steps on small JPEGs, with one worker and an empty cache.

tests/cardsim/cardsim --dry --cards 4090 python scripts/costly_files.py [key=value ...]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
from dinov2_win.distributed.context import DistContext

IMAGES = 48
BATCH_SIZE = 16
LATER_STEPS = 30
CAMERA_SIZE = (2448, 2048)


def write_pngs(photos: Path, folder: Path) -> Path:
    """Enlarge each photo, and add a sensor's noise, which makes a PNG slow to decode."""
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 4, (*CAMERA_SIZE[::-1], 3)).astype(np.float32)
    for path in photos.iterdir():
        pixels = np.asarray(Image.open(path).resize(CAMERA_SIZE)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{path.stem}.png", compress_level=1)
    return folder


def main() -> None:
    overrides = parse_overrides(["train.num_workers=1", f"train.batch_size_per_gpu={BATCH_SIZE}", *sys.argv[1:]])
    config = build_config(read_settings(find_config("finetune")), overrides | parse_overrides(["train.steps=100"]))
    train_step = build_train_step(DistContext(torch.device("cuda", 0)), config)
    assert train_step is not None, "The step does not fit on this card."
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        photos = write_photos(Path(scratch, "jpeg"), IMAGENET_SIZE, IMAGES)
        later = []
        for name, folder in (("JPEG", photos), ("PNG", write_pngs(photos, Path(scratch, "png")))):
            seconds = []
            with build_step_runner(train_step, folder) as runner:
                for _ in range(2 * IMAGES // BATCH_SIZE + LATER_STEPS):
                    started = time.perf_counter()
                    runner.step()
                    seconds.append(time.perf_counter() - started)
            later.append(statistics.fmean(seconds[-LATER_STEPS:]))
            print(f"{name}: {1000 * seconds[1]:.0f} ms in the first pass, and {1000 * later[-1]:.0f} ms later.")
    print(f"After the first pass, PNGs take {later[1] / later[0]:.2f} times as long.")


if __name__ == "__main__":
    main()
