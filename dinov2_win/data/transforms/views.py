"""The multi-crop recipe: which views of an image training sees, and how each is augmented (Caron et al., 2021).

A worker cuts each view out of the image (multi_crop.py). The augmentations then run on the training device, on many
crops at once. Their parameters are drawn on the host, so choosing which crops to change never waits for the device.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.loading.sampler import Purpose
from dinov2_win.data.transforms import augment as ops
from dinov2_win.data.transforms.augment import Step
from dinov2_win.data.transforms.boxes import Box, random_box

NUM_GLOBAL_VIEWS = 2

Interval = tuple[float, float]


class Frame(enum.Enum):
    """What a crop's share of the area, and its shape, are measured against."""

    IMAGE = enum.auto()
    SQUEEZED = enum.auto()  # the image, as if it were a square
    SHORT_SIDE = enum.auto()  # a square as large as its short side, anywhere in it


@dataclass(frozen=True)
class View:
    """One crop of an image. Each `p_` is an augmentation's probability, and strengths are uniform in their interval."""

    size: int  # The side, in pixels, that the crop is resized to.
    scale: Sequence[float]  # The smallest and the largest share of the image's area that it covers.
    p_horizontal_flip: float
    p_vertical_flip: float
    p_turn: float
    p_stain: float
    stain_scale: Interval
    stain_shift: Interval
    p_jitter: float
    brightness: Interval
    contrast: Interval
    saturation: Interval
    hue: Interval  # In full turns of the color wheel.
    p_grayscale: float
    p_blur: float
    blur_sigma: Interval = (0.1, 2.0)  # In pixels.
    p_solarize: float = 0.0
    frame: Frame = Frame.IMAGE

    def random_box(self, rng: np.random.Generator, width: int, height: int) -> Box:
        """Draw where the crop falls in an image."""
        if self.frame is Frame.IMAGE:
            return random_box(rng, width, height, self.scale)
        side = min(width, height)
        box = random_box(rng, side, side, self.scale)
        if self.frame is Frame.SQUEEZED:
            return box.scaled(width / side, height / side)
        left, top = rng.integers([width - side + 1, height - side + 1]).tolist()
        return Box(box.left + left, box.top + top, box.right + left, box.bottom + top)


def dinov2_views(config: Config) -> list[View]:
    """Return DINOv2's views of one image: the two global ones, and then the local ones."""
    strength = config.augment.strengths()

    def around(center: float, name: str) -> Interval:
        return center - strength[name], center + strength[name]

    view = partial(
        View,
        p_horizontal_flip=strength["horizontal_flip"],
        p_vertical_flip=strength["vertical_flip"],
        p_turn=strength["quarter_turns"],
        p_stain=strength["stain_jitter"],
        stain_scale=around(1, "stain_scale"),
        stain_shift=around(0, "stain_shift"),
        p_jitter=strength["color_jitter"],
        brightness=around(1, "brightness"),
        contrast=around(1, "contrast"),
        saturation=around(1, "saturation"),
        hue=around(0, "hue"),
        p_grayscale=strength["grayscale"],
    )
    crops = config.crops
    blur_first, blur_second, blur_local = (strength["blur"] * p for p in crops.blur_probabilities)
    global_view = partial(view, size=crops.global_crops_size, scale=crops.global_crops_scale)
    local_view = view(size=crops.local_crops_size, scale=crops.local_crops_scale, p_blur=blur_local)
    global_views = [
        global_view(p_blur=blur_first),
        global_view(p_blur=blur_second, p_solarize=strength["solarize"]),
    ]
    return global_views + [local_view] * crops.local_crops_number


class BatchSpec(NamedTuple):
    """What a method needs of each image."""

    views: list[list[View]]  # in groups of one size, each of which makes a tensor of crops
    masks_patches: bool = False  # of the first group, as the `ibot` settings say
    has_labels: bool = False
    has_masks: bool = False  # for a single view, whose `labels` are then the classes of its pixels

    @classmethod
    def of_dinov2(cls, config: Config) -> "BatchSpec":
        """Return the global views, any local ones, and patch masks."""
        views = dinov2_views(config)
        groups = [views[:NUM_GLOBAL_VIEWS], views[NUM_GLOBAL_VIEWS:]]
        return cls([group for group in groups if group], masks_patches=True)


@dataclass
class AugmentParams:
    """What was drawn for a group of crops. Each array has one row for each crop."""

    horizontal_flip: np.ndarray
    jitter: np.ndarray
    jitter_order: np.ndarray  # [crops, 4]: a permutation of brightness, contrast, saturation and hue
    jitter_strengths: np.ndarray  # [crops, 4]
    grayscale: np.ndarray
    blur: np.ndarray
    blur_sigma: np.ndarray
    solarize: np.ndarray
    vertical_flip: np.ndarray
    quarter_turns: np.ndarray  # from 0 to 3
    stain: np.ndarray
    stain_scales: np.ndarray  # [crops, 3]
    stain_shifts: np.ndarray  # [crops, 3]


def draw_params(
    views: Sequence[View], batch_size: int, stream: Callable[[Purpose | str], np.random.Generator]
) -> AugmentParams:
    """Draw the augmentations of `batch_size` crops for each of `views`. Row v * batch_size + b is view v of image b.

    Stored runs repeat only while the draws from `Purpose.COLOR` keep their number and order. A further augmentation
    therefore takes a stream of its own, as the stains do.
    """

    def chance(rng: np.random.Generator, probabilities: list[float]) -> np.ndarray:
        of_crop = np.repeat(probabilities, batch_size)
        return rng.random(len(of_crop)) < of_crop

    def uniform(rng: np.random.Generator, intervals: list[Interval] | list[list[Interval]]) -> np.ndarray:
        of_crop = np.repeat(intervals, batch_size, axis=0)
        return rng.uniform(low=of_crop[..., 0], high=of_crop[..., 1])

    count = len(views) * batch_size
    rng = stream(Purpose.COLOR)
    orientation = stream("orientation")
    stains = stream("stains")
    return AugmentParams(
        horizontal_flip=chance(rng, [view.p_horizontal_flip for view in views]),
        jitter=chance(rng, [view.p_jitter for view in views]),
        jitter_order=rng.random((count, 4)).argsort(axis=1),
        jitter_strengths=uniform(rng, [[view.brightness, view.contrast, view.saturation, view.hue] for view in views]),
        grayscale=chance(rng, [view.p_grayscale for view in views]),
        blur=chance(rng, [view.p_blur for view in views]),
        blur_sigma=uniform(rng, [view.blur_sigma for view in views]),
        solarize=chance(rng, [view.p_solarize for view in views]),
        vertical_flip=chance(orientation, [view.p_vertical_flip for view in views]),
        quarter_turns=chance(orientation, [view.p_turn for view in views]) * orientation.integers(1, 4, count),
        stain=chance(stains, [view.p_stain for view in views]),
        stain_scales=uniform(stains, [[view.stain_scale] * 3 for view in views]),
        stain_shifts=uniform(stains, [[view.stain_shift] * 3 for view in views]),
    )


def augment(crops: Tensor, params: AugmentParams) -> Tensor:
    """Turn uint8 crops [crops, H, W, C] into augmented float crops [crops, C, H, W], with values from 0 to 1."""
    x = ops.to_floats(crops)
    is_rgb = x.shape[1] == 3
    is_gray = x.shape[1] == 1
    steps = [
        *_turning_steps(params),
        Step(params.stain & is_rgb, ops.stain_jitter, [params.stain_scales, params.stain_shifts]),
        *ops.color_jitter_steps(params.jitter, params.jitter_order, params.jitter_strengths, is_rgb),
        Step(params.grayscale & is_rgb, ops.grayscale),
        Step(params.blur, ops.gaussian_blur, [params.blur_sigma]),
        Step(params.solarize & (is_rgb or is_gray), ops.solarize),  # It would garble the spectra of multi-band images.
    ]
    ops.apply_steps(x, steps)
    return x


def turn_like_crops(labels: Tensor, params: AugmentParams) -> Tensor:
    """Flip and turn the `labels` [crops, H, W] as `augment` does their crops."""
    planes = labels[:, None].contiguous()
    ops.apply_steps(planes, _turning_steps(params))
    return planes[:, 0]


def _turning_steps(params: AugmentParams) -> list[Step]:
    return [
        Step(params.horizontal_flip, ops.horizontal_flip),
        Step(params.vertical_flip, ops.vertical_flip),
        Step(params.quarter_turns % 2 == 1, ops.quarter_turn),
        Step(params.quarter_turns >= 2, ops.half_turn),
    ]
