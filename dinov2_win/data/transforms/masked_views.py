"""A worker's job for segmentation: one square view of each image, with the same view of its labels."""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass

import numpy as np
from PIL import Image

from dinov2_win.config.schema import Data
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.images.label_masks import EMPTY, IGNORED, Legend, read_mask
from dinov2_win.data.images.pixel_cache import cached_pixels, pixel_cache
from dinov2_win.data.loading.corrupt_images import Skipped
from dinov2_win.data.transforms.boxes import Box
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.data.transforms.resizing import Resolution, reduce, resize

MAX_ASPECT = 16  # A longer image is squeezed to this for inference.

_SCALES = (0.5, 2.0)  # of the short side, in views
_CROP_ATTEMPTS = 11
_MOST_OF_ONE_CLASS = 0.75
_ASPECT_TOLERANCE = 0.05


@dataclass
class MaskedViewJob:
    """All that a worker needs to prepare one batch."""

    images: list[ImageRef]
    masks: list[ImageRef]
    legend: Legend
    preprocessing: Preprocessing
    settings: Data
    seeds: list[int] | None  # With a seed for each image, a random crop and flip replace the whole, squeezed image.

    def arrays(self, buffer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the parts of a flat buffer that hold the pixels [B, S, S, C] and the labels [B, S, S]."""
        side = self.preprocessing.image_size
        both = buffer.reshape(-1, side, side, len(self.preprocessing.mean) + 1)[: len(self.images)]
        return both[..., :-1], both[..., -1]


def make_masked_views(job: MaskedViewJob, buffer: np.ndarray) -> tuple[list[tuple[int, int]], Skipped]:
    """Fill `buffer`. Return the height and width that each view covers, and the images that could not be read."""
    side = job.preprocessing.image_size
    all_pixels, all_labels = job.arrays(buffer)
    all_pixels[:] = 0
    all_labels[:] = IGNORED
    extents = [(0, 0)] * len(job.images)
    skipped = {}
    for row, (image, mask) in enumerate(zip(job.images, job.masks, strict=True)):
        try:
            both = _read_with_labels(job, image, mask)
        except UnreadableImage as error:
            skipped[image.name] = str(error)
            continue
        pixels, labels = both[..., :-1], both[..., -1]
        if job.seeds is not None:
            pixels, labels = _random_view(pixels, labels, side, np.random.default_rng(job.seeds[row]))
        height, width = extents[row] = labels.shape
        all_pixels[row, :height, :width] = pixels
        all_labels[row, :height, :width] = labels
    return extents, skipped


def read_labels(mask: ImageRef, legend: Legend, image_shape: tuple[int, ...], max_pixels: int) -> np.ndarray:
    """Return the class numbers [H, W] of an image's mask, at the image's size. The mask may have another resolution."""
    if mask.name == EMPTY.name:
        return np.zeros(image_shape, np.uint8)
    try:
        labels = legend.labels_of(read_mask(mask, max_pixels).codes)
    except UnreadableImage as error:
        raise UnreadableImage(f"its mask {mask.name} cannot be read: {error}") from error
    height, width = image_shape
    if labels.shape == image_shape:
        return labels
    if mask.window or abs(np.log(labels.shape[0] * width / (labels.shape[1] * height))) > _ASPECT_TOLERANCE:
        raise UnreadableImage(f"it has {width} x {height} pixels, and its mask {labels.shape[1]} x {labels.shape[0]}")
    return resize_labels(labels, (width, height))


def reduced_with_labels(
    image: ImageRef, mask: ImageRef, legend: Legend, decoding: Decoding, needed: Resolution, settings: Data
) -> np.ndarray:
    """Return [H, W, C + 1], with the labels last. A large image comes at the `needed` resolution, if that is not 0."""

    def shrink(pixels: np.ndarray) -> np.ndarray:
        return reduce(pixels, needed, full_pixels=pixels[..., 0].size) if needed.short_side else pixels

    return _cached_with_labels(image, mask, legend, decoding, settings, shrink, recipe=needed)


def _read_with_labels(job: MaskedViewJob, image: ImageRef, mask: ImageRef) -> np.ndarray:
    """Return the same squeezed into the job's view, or as large as its random views can use."""
    side = job.preprocessing.image_size
    decoding = job.preprocessing.decoding(job.settings.max_pixels)
    if job.seeds is None:
        squeeze = functools.partial(resize, size=(side, side))
        return _cached_with_labels(image, mask, job.legend, decoding, job.settings, squeeze, recipe=side)
    needed = Resolution(area=0, short_side=job.settings.reduce_to * side * _SCALES[1])
    return reduced_with_labels(image, mask, job.legend, decoding, needed, job.settings)


def _cached_with_labels(
    image: ImageRef,
    mask: ImageRef,
    legend: Legend,
    decoding: Decoding,
    settings: Data,
    shrink: Callable[[np.ndarray], np.ndarray],
    recipe: object,
) -> np.ndarray:
    def make() -> np.ndarray:
        whole = decode(image, decoding)
        labels = read_labels(mask, legend, whole.shape[:2], decoding.max_pixels)
        pixels = shrink(whole)
        return np.dstack([pixels, resize_labels(labels, (pixels.shape[1], pixels.shape[0]))])

    return cached_pixels(pixel_cache(settings), [image, mask], (decoding, astuple(legend), recipe), make)


def _random_view(
    pixels: np.ndarray, labels: np.ndarray, side: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rescale at random, and crop where no one class fills the view. A small image gives less than `side`."""
    height, width = labels.shape
    scale = side * rng.uniform(*_SCALES) / min(height, width)
    size = (min(max(round(width * scale), 1), side), min(max(round(height * scale), 1), side))
    box_width, box_height = min(size[0] / scale, width), min(size[1] / scale, height)
    for _ in range(_CROP_ATTEMPTS):
        left, top = rng.uniform(0, width - box_width), rng.uniform(0, height - box_height)
        box = Box(left, top, min(left + box_width, width), min(top + box_height, height))
        cropped = resize_labels(labels, size, box)
        counts = np.bincount(cropped.flatten(), minlength=IGNORED + 1)[:IGNORED]
        if counts.max() < _MOST_OF_ONE_CLASS * counts.sum():
            break
    columns = slice(None, None, -1 if rng.random() < 0.5 else 1)
    return resize(pixels, size, box)[:, columns], cropped[:, columns]


def resize_labels(labels: np.ndarray, size: tuple[int, int], box: Box | None = None) -> np.ndarray:
    """Resize class numbers [H, W], or their part inside `box`, to `size` (width, height)."""
    return np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST, box))
