"""How a trained model expects its images, and the worker's job that prepares one view of each for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dinov2_win.config import Config
from dinov2_win.data.boxes import Box, random_box
from dinov2_win.data.decoding import Decoding, Source, UnreadableImage, decode

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Stored with the weights."""

    image_size: int = 224
    crop_fraction: float = 0.875
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    value_range: Sequence[float] | None = None

    @classmethod
    def usual(cls, trained_size: int, patch: int, channels: int) -> "Preprocessing":
        """224 pixels out of 256, but a model trained on less sees whole images at its own size."""
        size, fraction = (trained_size, 1.0) if trained_size < 224 else (224 // patch * patch, 0.875)
        if channels == 3:
            return cls(size, fraction)
        return cls(size, fraction, (0.449,) * channels, (0.226,) * channels)  # ImageNet's, over all colours

    @classmethod
    def from_config(cls, config: Config) -> "Preprocessing":
        usual = cls.usual(config.crops.global_crops_size, config.student.patch_size, config.student.in_chans)
        return cls(
            config.evaluation.image_size or usual.image_size,
            config.evaluation.crop_fraction or usual.crop_fraction,
            config.data.mean or usual.mean,
            config.data.std or usual.std,
            config.data.value_range,
        )

    @property
    def resized_size(self) -> int:
        """The short side before the central crop."""
        return round(self.image_size / self.crop_fraction)

    def decoding(self, max_pixels: int = Decoding.max_pixels) -> Decoding:
        return Decoding(len(self.mean), self.value_range, max_pixels)


@dataclass
class ViewJob:
    sources: list[Source]
    preprocessing: Preprocessing
    max_pixels: int
    seeds: list[int] | None = None  # with these, random crops and flips instead of the central view

    def array(self, buffer: np.ndarray) -> np.ndarray:
        side, channels = self.preprocessing.image_size, len(self.preprocessing.mean)
        return buffer.reshape(-1, side, side, channels)[: len(self.sources)]


def make_views(job: ViewJob, buffer: np.ndarray) -> dict[int, str]:
    """Fill `buffer` with [images, side, side, C]. Return why any position stayed black."""
    failures = {}
    for position, (source, out) in enumerate(zip(job.sources, job.array(buffer))):
        rng = np.random.default_rng(job.seeds[position]) if job.seeds else None
        try:
            out[:] = _view(source, job.preprocessing, job.max_pixels, rng)
        except UnreadableImage as error:
            out[:], failures[position] = 0, str(error)
    return failures


def resize(pixels: np.ndarray, size: tuple[int, int], box: Box | None = None) -> np.ndarray:
    """Pillow's bicubic, for any number of bands. `size` is (width, height)."""
    planes = [pixels] if pixels.shape[2] == 3 else list(np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(Image.fromarray(p).resize(size, Image.Resampling.BICUBIC, box)) for p in planes])


def _view(source: Source, wanted: Preprocessing, max_pixels: int, rng: np.random.Generator | None) -> np.ndarray:
    side, short = wanted.image_size, wanted.resized_size
    # Decoding at four times the final resolution leaves the result as good as unchanged.
    pixels = decode(source, wanted.decoding(max_pixels), lambda *size: 4 * short / min(size))
    height, width = pixels.shape[:2]
    if rng is not None:
        view = resize(pixels, (side, side), random_box(rng, width, height, (0.08, 1.0)))
        return view[:, ::-1] if rng.random() < 0.5 else view
    # Resize, then crop, in one step: a very thin image would otherwise become a huge one first.
    w, h = (int(short * length / min(width, height)) for length in (width, height))
    left, top = round((w - side) / 2), round((h - side) / 2)
    box = Box(left * width / w, top * height / h, (left + side) * width / w, (top + side) * height / h)
    return resize(pixels, (side, side), box)
