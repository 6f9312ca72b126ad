"""The multi-crop recipe: which views of an image training sees, and how each is augmented (Caron et al., 2021).

A worker cuts each view out of the image (multi_crop.py). The augmentations then run on the training device, on many
crops at once. Their parameters are drawn on the host, so choosing which crops to change never waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config.schema import Crops
from dinov2_win.data import augment as ops
from dinov2_win.data.augment import Step
from dinov2_win.data.sampler import Purpose

NUM_GLOBAL_VIEWS = 2

Interval = tuple[float, float]


@dataclass(frozen=True)
class View:
    """One crop of an image. Each `p_` is an augmentation's probability, and strengths are uniform in their interval."""

    size: int  # The side, in pixels, that the crop is resized to.
    scale: Sequence[float]  # The smallest and the largest share of the image's area that it covers.
    p_flip: float = 0.5
    p_jitter: float = 0.8
    brightness: Interval = (0.6, 1.4)
    contrast: Interval = (0.6, 1.4)
    saturation: Interval = (0.8, 1.2)
    hue: Interval = (-0.1, 0.1)  # In full turns of the color wheel.
    p_grayscale: float = 0.2
    p_blur: float = 0.0
    blur_sigma: Interval = (0.1, 2.0)  # In pixels.
    p_solarize: float = 0.0


def dinov2_views(crops: Crops) -> list[View]:
    """Return DINOv2's views of one image: the two global ones, and then the local ones."""
    blur_first, blur_second, blur_local = crops.blur_probabilities
    global_view = partial(View, size=crops.global_crops_size, scale=crops.global_crops_scale)
    local_view = View(size=crops.local_crops_size, scale=crops.local_crops_scale, p_blur=blur_local)
    global_views = [
        global_view(p_blur=blur_first),
        global_view(p_blur=blur_second, p_solarize=0.2),
    ]
    return global_views + [local_view] * crops.local_crops_number


def group_views(views: list[View]) -> list[list[View]]:
    """Return the global views, and the local ones if there are any. The crops of a group make one tensor."""
    global_views = views[:NUM_GLOBAL_VIEWS]
    local_views = views[NUM_GLOBAL_VIEWS:]
    return [global_views, local_views] if local_views else [global_views]


@dataclass
class AugmentParams:
    """What was drawn for a group of crops. Each array has one row for each crop."""

    flip: np.ndarray
    jitter: np.ndarray
    jitter_order: np.ndarray  # [crops, 4]: a permutation of brightness, contrast, saturation and hue
    jitter_strengths: np.ndarray  # [crops, 4]
    grayscale: np.ndarray
    blur: np.ndarray
    blur_sigma: np.ndarray
    solarize: np.ndarray


def draw_params(
    views: Sequence[View], batch_size: int, stream: Callable[[Purpose | str], np.random.Generator]
) -> AugmentParams:
    """Draw the augmentations of `batch_size` crops for each of `views`. Row v * batch_size + b is view v of image b.

    Stored runs repeat only while the draws from `Purpose.COLOR` keep their number and order. A further augmentation
    therefore takes a stream of its own, such as `stream("rotation")`.
    """

    def chance(rng: np.random.Generator, probabilities: list[float]) -> np.ndarray:
        of_crop = np.repeat(probabilities, batch_size)
        return rng.random(len(of_crop)) < of_crop

    def uniform(rng: np.random.Generator, intervals: list[Interval] | list[list[Interval]]) -> np.ndarray:
        of_crop = np.repeat(intervals, batch_size, axis=0)
        return rng.uniform(low=of_crop[..., 0], high=of_crop[..., 1])

    rng = stream(Purpose.COLOR)
    return AugmentParams(
        flip=chance(rng, [view.p_flip for view in views]),
        jitter=chance(rng, [view.p_jitter for view in views]),
        jitter_order=rng.random((len(views) * batch_size, 4)).argsort(axis=1),
        jitter_strengths=uniform(rng, [[view.brightness, view.contrast, view.saturation, view.hue] for view in views]),
        grayscale=chance(rng, [view.p_grayscale for view in views]),
        blur=chance(rng, [view.p_blur for view in views]),
        blur_sigma=uniform(rng, [view.blur_sigma for view in views]),
        solarize=chance(rng, [view.p_solarize for view in views]),
    )


def augment(crops: Tensor, params: AugmentParams) -> Tensor:
    """Turn uint8 crops [crops, H, W, C] into augmented float crops [crops, C, H, W], with values from 0 to 1."""
    pixels = crops.permute(0, 3, 1, 2)
    x = torch.div(pixels, 255, out=pixels.new_empty(pixels.shape, dtype=torch.float32))
    is_rgb = x.shape[1] == 3
    is_gray = x.shape[1] == 1
    steps = [
        Step(params.flip, ops.horizontal_flip),
        *ops.color_jitter_steps(params.jitter, params.jitter_order, params.jitter_strengths, is_rgb),
        Step(params.grayscale & is_rgb, ops.grayscale),
        Step(params.blur, ops.gaussian_blur, [params.blur_sigma]),
        Step(params.solarize & (is_rgb or is_gray), ops.solarize),  # It would garble the spectra of multi-band images.
    ]
    ops.apply_steps(x, steps)
    return x
