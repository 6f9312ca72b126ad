"""A training worker's job: decode one micro-batch's images, and cut their crops and masks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dinov2_win.config import Config
from dinov2_win.data.boxes import Box, random_box
from dinov2_win.data.corrupt_images import Skipped, too_many
from dinov2_win.data.decoding import Decoding, Source, UnreadableImage, decode
from dinov2_win.data.masks import draw_masks
from dinov2_win.data.sampler import Purpose, random_stream


@dataclass
class CropJob:
    config: Config
    step: int
    micro_batch: int
    sources: list[Source]  # the batch, then spares to stand in for damaged images

    def stream(self, purpose: Purpose) -> np.random.Generator:
        return random_stream(self.config.train.seed, purpose, self.step, self.micro_batch)


def crop_shapes(config: Config) -> list[tuple[int, ...]]:
    """[crops, B, side, side, channels] for the global crops, and for the local ones."""
    crops, batch, channels = config.crops, config.train.batch_size_per_gpu, config.student.in_chans
    kinds = [(2, crops.global_crops_size), (crops.local_crops_number, crops.local_crops_size)]
    return [(count, batch, side, side, channels) for count, side in kinds]


def buffer_bytes(config: Config) -> int:
    return sum(map(math.prod, crop_shapes(config)))


def crop_arrays(config: Config, buffer: np.ndarray) -> list[np.ndarray]:
    shapes = crop_shapes(config)
    return [part.reshape(shape) for part, shape in zip(np.split(buffer, [math.prod(shapes[0])]), shapes)]


def make_micro_batch(job: CropJob, buffer: np.ndarray) -> tuple[np.ndarray, Skipped]:
    """Fill `buffer` with the crops. Return the masks [2B, N] and the images passed over."""
    config, rng = job.config, job.stream(Purpose.CROPS)
    batch = config.train.batch_size_per_gpu
    global_crops, local_crops = crop_arrays(config, buffer)
    skipped: Skipped = {}
    queue, filled = list(job.sources), 0
    for source in queue:
        try:
            _make_crops(source, config, rng, [*global_crops[:, filled], *local_crops[:, filled]])
        except UnreadableImage as error:
            skipped[source.name] = str(error)
            continue
        filled += 1
        if filled == batch:
            grid = config.crops.global_crops_size // config.student.patch_size
            return draw_masks(job.stream(Purpose.MASKS), 2 * batch, grid, config.ibot), skipped
        queue.append(source)  # should the spares run out, good images serve twice
    raise too_many(skipped)


def resize_crop(pixels: np.ndarray, box: Box, out: np.ndarray) -> None:
    """Antialiased bicubic, as in Pillow. Torch's uint8 kernel is about three times as fast."""
    left, top = min(round(box.left), pixels.shape[1] - 1), min(round(box.top), pixels.shape[0] - 1)
    region = np.array(pixels[top : max(round(box.bottom), top + 1), left : max(round(box.right), left + 1)], order="C")
    image = torch.from_numpy(region)[None].permute(0, 3, 1, 2)  # channels last, which that kernel needs
    out[:] = F.interpolate(image, out.shape[:2], mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def _make_crops(source: Source, config: Config, rng: np.random.Generator, outputs: list[np.ndarray]) -> None:
    scales = [config.crops.global_crops_scale] * 2 + [config.crops.local_crops_scale] * (len(outputs) - 2)
    boxes: list[Box] = []  # as fractions of the image, since it may be decoded smaller

    def choose_boxes(width: int, height: int) -> float:
        chosen = [random_box(rng, width, height, scale) for scale in scales]
        boxes.extend(box.scaled(1 / width, 1 / height) for box in chosen)
        return max(len(out) / box.short_side for out, box in zip(outputs, chosen))

    decoding = Decoding(config.student.in_chans, config.data.value_range, config.data.max_pixels)
    pixels = decode(source, decoding, choose_boxes)
    for box, out in zip(boxes, outputs, strict=True):
        resize_crop(pixels, box.scaled(pixels.shape[1], pixels.shape[0]), out)
