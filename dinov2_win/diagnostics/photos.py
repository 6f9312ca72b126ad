"""Stand-ins for photographs. Does not import torch."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image


def write_photos(folder: Path, size: tuple[int, int], count: int) -> Path:
    """JPEGs with detail at every scale, since smooth ones would decode faster than a camera's."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        rng, pixels = np.random.default_rng(index), np.full((size[1], size[0], 3), 128, np.float32)
        for cell, strength in ((128, 90), (32, 40), (8, 25), (2, 12)):
            noise = rng.integers(0, 256, (size[1] // cell + 2, size[0] // cell + 2, 3), np.uint8)
            layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC), np.float32)
            pixels += (layer - 128) * (strength / 128)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=90)
    return folder


def many_files(scratch: Path, count: int) -> Path:
    """Hard links in folders of 1,000, named like ImageNet's."""
    photo, root = next(write_photos(scratch / "photo", (500, 375), 1).iterdir()), scratch / str(count)
    for number in range(count // 1000):
        (folder := root / f"n{number:08d}").mkdir(parents=True)
        first = shutil.copy(photo, folder / f"{folder.name}_0.JPEG")
        for index in range(1, 1000):
            os.link(first, folder / f"{folder.name}_{index}.JPEG")
    return root
