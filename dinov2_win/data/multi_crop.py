"""A training worker's job: decode one micro-batch's images, cut their crops, and draw their masks."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dinov2_win.config import Config
from dinov2_win.data.boxes import Box, random_box
from dinov2_win.data.corrupt_images import Skipped, too_many
from dinov2_win.data.decoding import Decoding, decode
from dinov2_win.data.masks import draw_masks
from dinov2_win.data.sampler import Purpose, random_stream
from dinov2_win.data.source import Source, UnreadableImage
from dinov2_win.data.views import NUM_GLOBAL_VIEWS, View, dinov2_views, group_views


@dataclass
class CropJob:
    """All that a worker needs to make one micro-batch."""

    config: Config
    step: int
    micro_batch: int
    sources: list[Source]  # The micro-batch's images, and then spares that stand in for corrupt ones.

    def stream(self, purpose: Purpose | str) -> np.random.Generator:
        """Return this micro-batch's random numbers for one purpose, from their start."""
        return random_stream(self.config.train.seed, purpose, self.step, self.micro_batch)


def crop_shapes(config: Config) -> list[tuple[int, ...]]:
    """Return the shape [views, B, size, size, C] of the global crops, and that of any local ones."""
    batch_size = config.train.batch_size_per_gpu
    groups = group_views(dinov2_views(config))
    return [(len(views), batch_size, views[0].size, views[0].size, config.student.in_chans) for views in groups]


def buffer_bytes(config: Config) -> int:
    """Return the size of a buffer that holds one micro-batch's uint8 crops."""
    return sum(math.prod(shape) for shape in crop_shapes(config))


def crop_arrays(config: Config, buffer: np.ndarray) -> list[np.ndarray]:
    """Return the parts of a flat buffer as arrays of the `crop_shapes`, without copying."""
    arrays = []
    start = 0
    for shape in crop_shapes(config):
        end = start + math.prod(shape)
        arrays.append(buffer[start:end].reshape(shape))
        start = end
    return arrays


def make_micro_batch(job: CropJob, buffer: np.ndarray) -> tuple[np.ndarray, Skipped]:
    """Fill `buffer` with the crops. Return the global crops' masks [2B, patches], and the images that were corrupt."""
    config = job.config
    corrupt_images = _fill_crops(job, buffer)
    rows = NUM_GLOBAL_VIEWS * config.train.batch_size_per_gpu
    grid = config.crops.global_crops_size // config.student.patch_size
    return draw_masks(job.stream(Purpose.MASKS), rows, grid, config.ibot), corrupt_images


def resize_crop(pixels: np.ndarray, box: Box, out: np.ndarray) -> None:
    """Resize the part of `pixels` [H, W, C] inside `box` into `out`, with antialiased bicubic interpolation.

    The result is Pillow's, but torch's uint8 kernel is about three times as fast.
    """
    height, width = pixels.shape[:2]
    # Rounding must leave at least one pixel.
    left = min(round(box.left), width - 1)
    top = min(round(box.top), height - 1)
    right = max(round(box.right), left + 1)
    bottom = max(round(box.bottom), top + 1)

    region = np.array(pixels[top:bottom, left:right], order="C")
    image = torch.from_numpy(region).unsqueeze(0).permute(0, 3, 1, 2)  # The fast kernel needs channels-last memory.
    resized = F.interpolate(image, out.shape[:2], mode="bicubic", antialias=True)
    out[:] = resized[0].permute(1, 2, 0).numpy()


def _fill_crops(job: CropJob, buffer: np.ndarray) -> Skipped:
    """Crop the job's images into `buffer` until the micro-batch is full, and return the corrupt ones among them."""
    config = job.config
    views = dinov2_views(config)
    decoding = Decoding(config.student.in_chans, config.data.value_range, config.data.max_pixels)
    crops_of_view = [crops for group in crop_arrays(config, buffer) for crops in group]  # each [B, size, size, C]
    rng = job.stream(Purpose.CROPS)

    corrupt_images: Skipped = {}
    queue = deque(job.sources)
    filled = 0
    while filled < config.train.batch_size_per_gpu:
        if not queue:
            raise too_many(corrupt_images)
        source = queue.popleft()
        try:
            _crop_image(source, decoding, views, rng, outputs=[crops[filled] for crops in crops_of_view])
        except UnreadableImage as error:
            corrupt_images[source.name] = str(error)
        else:
            filled += 1
            queue.append(source)  # If the spares run out, good images serve twice.
    return corrupt_images


def _crop_image(
    source: Source, decoding: Decoding, views: list[View], rng: np.random.Generator, outputs: list[np.ndarray]
) -> None:
    """Write one random resized crop of an image for each view.

    The boxes are drawn as soon as the image's size is known, so that a large JPEG is decoded no finer than they need.
    """
    relative_boxes: list[Box] = []  # In fractions of the image, since it may be decoded smaller.

    def draw_boxes(width: int, height: int) -> float:
        boxes = [random_box(rng, width, height, view.scale) for view in views]
        relative_boxes.extend(box.scaled(1 / width, 1 / height) for box in boxes)
        return max(view.size / box.short_side for view, box in zip(views, boxes))

    pixels = decode(source, decoding, detail=draw_boxes)
    height, width = pixels.shape[:2]
    for box, out in zip(relative_boxes, outputs, strict=True):
        resize_crop(pixels, box.scaled(width, height), out)
