"""A training worker's job: decode one micro-batch's images, cut their crops, and draw their masks."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dinov2_win.config import Config
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.images.label_masks import Legend
from dinov2_win.data.images.pixel_cache import pixel_cache
from dinov2_win.data.loading.corrupt_images import Skipped, too_many
from dinov2_win.data.loading.sampler import Purpose, random_stream
from dinov2_win.data.transforms.boxes import Box
from dinov2_win.data.transforms.masked_views import reduced_with_labels, resize_labels
from dinov2_win.data.transforms.patch_masks import draw_masks
from dinov2_win.data.transforms.resizing import Resolution, cached_reduction
from dinov2_win.data.transforms.views import BatchSpec, View


@dataclass
class CropJob:
    """All that a worker needs to make one micro-batch."""

    config: Config
    spec: BatchSpec
    step: int
    micro_batch: int
    refs: list[ImageRef]  # The micro-batch's images, and then spares that stand in for corrupt ones.
    masks: Sequence[ImageRef] = ()  # of each, if the spec has masks
    legend: Legend | None = None

    def stream(self, purpose: Purpose | str) -> np.random.Generator:
        """Return this micro-batch's random numbers for one purpose, from their start."""
        return random_stream(self.config.train.seed, purpose, self.step, self.micro_batch)


class Cropped(NamedTuple):
    """What a worker reports of a micro-batch, besides the crops in its buffer."""

    patch_masks: np.ndarray  # [views * B, patches], for the first group of views
    taken: list[int]  # each image's position among the job's
    corrupt_images: Skipped


def crop_shapes(config: Config, spec: BatchSpec) -> list[tuple[int, ...]]:
    """Return the shape [views, B, size, size, C] of each group of crops. Any mask is a further channel."""
    batch_size = config.train.batch_size_per_gpu
    channels = config.student.in_chans + spec.has_masks
    return [(len(views), batch_size, views[0].size, views[0].size, channels) for views in spec.views]


def buffer_bytes(config: Config, spec: BatchSpec) -> int:
    """Return the size of a buffer that holds one micro-batch's uint8 crops."""
    return sum(math.prod(shape) for shape in crop_shapes(config, spec))


def crop_arrays(job: CropJob, buffer: np.ndarray) -> list[np.ndarray]:
    """Return the parts of a flat buffer as arrays of the `crop_shapes`, without copying."""
    shapes = crop_shapes(job.config, job.spec)
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(buffer, ends), shapes)]


def make_micro_batch(job: CropJob, buffer: np.ndarray) -> Cropped:
    """Fill `buffer` with the crops, and draw their masks."""
    config = job.config
    taken, corrupt_images = _fill_crops(job, buffer)
    first_views = job.spec.views[0]
    rows = len(first_views) * config.train.batch_size_per_gpu
    grid = first_views[0].size // config.student.patch_size
    if not job.spec.masks_patches:
        return Cropped(np.zeros((rows, grid**2), bool), taken, corrupt_images)
    return Cropped(draw_masks(job.stream(Purpose.MASKS), rows, grid, config.ibot), taken, corrupt_images)


def resize_crop(pixels: np.ndarray, box: Box, out: np.ndarray) -> None:
    """Resize the part of `pixels` [H, W, C] inside `box` into `out`, with antialiased bicubic interpolation.

    The result is Pillow's, but torch's uint8 kernel is about three times as fast.
    """
    region = _region(pixels, box)
    image = torch.from_numpy(region).unsqueeze(0).permute(0, 3, 1, 2)  # The fast kernel needs channels-last memory.
    resized = F.interpolate(image, out.shape[:2], mode="bicubic", antialias=True)
    out[:] = resized[0].permute(1, 2, 0).numpy()


def _region(pixels: np.ndarray, box: Box) -> np.ndarray:
    height, width = pixels.shape[:2]
    # Rounding must leave at least one pixel.
    left = min(round(box.left), width - 1)
    top = min(round(box.top), height - 1)
    right = max(round(box.right), left + 1)
    bottom = max(round(box.bottom), top + 1)
    return np.array(pixels[top:bottom, left:right], order="C")


def _resize_crop_and_labels(both: np.ndarray, box: Box, out: np.ndarray) -> None:
    resize_crop(both[..., :-1], box, out[..., :-1])
    out[..., -1] = resize_labels(_region(both[..., -1], box), (out.shape[1], out.shape[0]))


def _fill_crops(job: CropJob, buffer: np.ndarray) -> tuple[list[int], Skipped]:
    """Crop the job's images into `buffer` until the micro-batch is full. Return which it took, and the corrupt ones."""
    config = job.config
    views = [view for group in job.spec.views for view in group]
    crops_of_view = [crops for group in crop_arrays(job, buffer) for crops in group]  # each [B, size, size, C]
    read = _ImageReader(config, views, job.stream(Purpose.CROPS))

    corrupt_images: Skipped = {}
    queue = deque(enumerate(job.refs))
    taken: list[int] = []
    while len(taken) < config.train.batch_size_per_gpu:
        if not queue:
            raise too_many(corrupt_images)
        position, ref = queue.popleft()
        try:
            pixels, boxes = read.with_labels(ref, job.masks[position], job.legend) if job.legend else read(ref)
        except UnreadableImage as error:
            corrupt_images[ref.name] = str(error)
        else:
            for box, crops in zip(boxes, crops_of_view, strict=True):
                (_resize_crop_and_labels if job.legend else resize_crop)(pixels, box, crops[len(taken)])
            taken.append(position)
            queue.append((position, ref))  # If the spares run out, good images serve twice.
    return taken, corrupt_images


class _ImageReader:
    """Returns an image's pixels, and a random box in them for each view."""

    def __init__(self, config: Config, views: list[View], rng: np.random.Generator) -> None:
        self._views = views
        self._rng = rng
        self._decoding = Decoding(config.student.in_chans, config.data.value_range, config.data.max_pixels)
        self._needed = Resolution.for_crops([(view.size, view.scale[0]) for view in views], config.data.reduce_to)
        self._settings = config.data
        self._cache = pixel_cache(config.data)

    def __call__(self, ref: ImageRef) -> tuple[np.ndarray, list[Box]]:
        if not self._needed.area:
            return self._read_without_reduction(ref)
        pixels = cached_reduction(ref, self._decoding, self._needed, self._cache)
        height, width = pixels.shape[:2]
        return pixels, self._draw_boxes(width, height)

    def with_labels(self, ref: ImageRef, mask: ImageRef, legend: Legend) -> tuple[np.ndarray, list[Box]]:
        """Return the same with the labels as a further channel."""
        both = reduced_with_labels(ref, mask, legend, self._decoding, self._needed, self._settings)
        return both, self._draw_boxes(both.shape[1], both.shape[0])

    def _read_without_reduction(self, ref: ImageRef) -> tuple[np.ndarray, list[Box]]:
        """The boxes are drawn as soon as the size is known, so that a large JPEG is decoded no finer than they need."""
        relative_boxes: list[Box] = []  # In fractions of the image, since it may be decoded smaller.

        def detail(width: int, height: int) -> float:
            boxes = self._draw_boxes(width, height)
            relative_boxes.extend(box.scaled(1 / width, 1 / height) for box in boxes)
            return max(view.size / box.short_side for view, box in zip(self._views, boxes))

        pixels = decode(ref, self._decoding, detail)
        height, width = pixels.shape[:2]
        return pixels, [box.scaled(width, height) for box in relative_boxes]

    def _draw_boxes(self, width: int, height: int) -> list[Box]:
        return [view.random_box(self._rng, width, height) for view in self._views]
