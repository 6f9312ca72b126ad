"""Writes the images that the benchmark loads. Importing this does not import torch."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

IMAGENET_SIZE = (500, 375)  # the usual width and height of its photos
CAMERA_SIZE = (4000, 3000)

_NOISE_AMPLITUDES = {128: 90, 32: 40, 8: 25, 2: 12}  # in gray levels, by the size of the noise's cells in pixels
_FILES_PER_FOLDER = 1000


def write_photos(folder: Path, size: tuple[int, int], count: int) -> Path:
    """Write `count` JPEGs of the given width and height into `folder`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        _noise_image(size, seed=index).save(folder / f"{index}.jpg", quality=90)
    return folder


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


def _noise_image(size: tuple[int, int], seed: int) -> Image.Image:
    """Return an image with detail at every scale, since a smooth one would decode faster than a camera's."""
    width, height = size
    rng = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell, amplitude in _NOISE_AMPLITUDES.items():
        noise = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        enlarged = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        pixels += (np.asarray(enlarged, np.float32) - 128) * (amplitude / 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
