"""Image operations on a whole batch, with a strength for each crop. They agree with torchvision's, which take one.

Crops are float [crops, C, H, W] with values from 0 to 1, and strengths are [crops, 1 or C, 1, 1]. An operation may
overwrite its input. views.py says which operations run, how often and how strongly.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dinov2_win.system.compilation import fusible_in_place
from dinov2_win.system.transfer import upload, upload_beside_kernels, upload_together

_BLUR_RADIUS = 4  # The kernel is 9 x 9.
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)  # The jitters, as their order and their strengths list them.

# How much red, green and blue light hematoxylin, eosin and DAB absorb (Ruifrok and Johnston, 2001).
_STAIN_COLORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
_DARKEST = 1e-6  # The light that is left at an optical density of 1.


class Step(NamedTuple):
    """Replaces the `selected` crops by `operation(those crops, *their strengths)`. Arrays have a row for each crop."""

    selected: np.ndarray
    operation: Callable[..., Tensor]
    strengths: Sequence[np.ndarray] = ()


def apply_steps(x: Tensor, steps: Sequence[Step]) -> None:
    """Apply `steps` to the crops `x`, in order and in place."""
    steps = [step for step in steps if step.selected.any()]
    on_host: list[np.ndarray] = []
    for selected, _, strengths in steps:
        chosen = np.flatnonzero(selected)
        on_host.append(chosen)
        on_host += [values[chosen].astype(np.float32).reshape(len(chosen), -1, 1, 1) for values in strengths]

    uploaded = iter(upload_together(on_host, x.device))
    for step in steps:
        rows = next(uploaded)
        arguments = [next(uploaded) for _ in step.strengths]
        is_matrix_product = step.operation in (stain_jitter, gaussian_blur)  # which leaves a compiler little to fuse
        replace = _replace_rows.eager if is_matrix_product else _replace_rows
        replace(x, rows, x.index_select(0, rows), step.operation, *arguments)


@fusible_in_place
def _replace_rows(x: Tensor, rows: Tensor, crops: Tensor, operation: Callable[..., Tensor], *strengths: Tensor) -> None:
    x.index_copy_(0, rows, operation(crops, *strengths))


def color_jitter_steps(selected: np.ndarray, order: np.ndarray, strengths: np.ndarray, is_rgb: bool) -> list[Step]:
    """Return steps that adjust brightness, contrast, saturation and hue, for each crop in its own `order`.

    `order` and `strengths` are [crops, 4]. Saturation and hue apply only to RGB. The first three are all a `blend`, so
    one step serves crops that are at different ones of them. Each crop waits for the others before its hue is turned.
    """
    blends = order[order != _HUE].reshape(-1, 3)  # in each crop's order
    blends_before_hue = (order == _HUE).argmax(1)
    before_hue = []
    after_hue = []
    for position, kind in enumerate(blends.T):
        applies = selected & (is_rgb | (kind != _SATURATION))
        factor = strengths[np.arange(len(kind)), kind]
        blend_strengths = [factor, kind == _CONTRAST, kind == _SATURATION]
        before_hue.append(Step(applies & (position < blends_before_hue), blend, blend_strengths))
        after_hue.append(Step(applies & (position >= blends_before_hue), blend, blend_strengths))
    return [*before_hue, Step(selected & is_rgb, adjust_hue, [strengths[:, _HUE]]), *after_hue]


def to_floats(pixels: Tensor) -> Tensor:
    """Turn uint8 pixels [crops, H, W, C] into crops."""
    planes = pixels.permute(0, 3, 1, 2)
    return torch.div(planes, 255, out=planes.new_empty(planes.shape, dtype=torch.float32))


def normalize(x: Tensor, mean: ArrayLike, std: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
    """Subtract each channel's mean and divide by its standard deviation, in one pass that may also cast."""
    coefficients = np.array([np.divide(1, std), -np.divide(mean, std)], np.float32)
    scale, offset = upload_beside_kernels(coefficients, x.device)[..., None, None]  # each [C, 1, 1]
    return torch.addcmul(offset, x, scale, out=torch.empty_like(x, dtype=dtype))


def horizontal_flip(x: Tensor) -> Tensor:
    """Mirror left and right."""
    return x.flip(3)


def vertical_flip(x: Tensor) -> Tensor:
    """Mirror top and bottom."""
    return x.flip(2)


def quarter_turn(x: Tensor) -> Tensor:
    """Turn square crops counterclockwise by 90 degrees."""
    return x.rot90(1, (2, 3))


def half_turn(x: Tensor) -> Tensor:
    """Turn by 180 degrees."""
    return x.flip(2, 3)


def stain_jitter(x: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
    """Separate RGB crops into three stains, scale and shift the amount of each, and mix them again."""
    to_stains, to_density = upload(np.stack([np.linalg.inv(_STAIN_COLORS), _STAIN_COLORS]), x.device)
    density = x.clamp_(min=_DARKEST).log_().div_(math.log(_DARKEST))
    stains = torch.einsum("bchw,cs->bshw", density, to_stains)
    density = torch.einsum("bshw,sc->bchw", torch.addcmul(shifts, stains, scales), to_density)
    return torch.pow(_DARKEST, density).clamp_(max=1)


def grayscale(x: Tensor) -> Tensor:
    """Give every channel the pixel's luma."""
    return _luma(x).expand_as(x)


def solarize(x: Tensor) -> Tensor:
    """Invert the values above one half."""
    return torch.minimum(x, 1 - x)


def blend(x: Tensor, factor: Tensor, is_contrast: Tensor, is_saturation: Tensor) -> Tensor:
    """Scale each pixel's distance from a gray by `factor`.

    For contrast, that is the crop's mean gray. For saturation, it is the pixel's own. For brightness, it is black.
    """
    luma = _luma(x)
    gray = torch.addcmul(is_contrast * luma.mean((2, 3), keepdim=True), is_saturation, luma)
    return torch.lerp(gray, x, factor).clamp_(0, 1)


def adjust_hue(x: Tensor, shift: Tensor) -> Tensor:
    """Turn the color wheel by `shift` full turns.

    That keeps each pixel's largest and smallest channel, so only the hue of HSV needs computing.
    """
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)

    # The hue is in sixths of a turn: 0 is red, 2 is green and 4 is blue. The largest channel says which is nearest.
    hue = torch.where(value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4))
    hue = torch.where(value == red, green - blue, hue)
    hue = torch.addcdiv(6 * shift, hue, chroma.clamp(min=1e-12))

    # Back to RGB: channel = value - chroma * clamp(min(k, 4 - k), 0, 1), with k = (hue + offset) mod 6.
    offsets = torch.arange(5, 0, -2, device=x.device).view(1, 3, 1, 1)  # 5, 3 and 1 for red, green and blue
    k = (hue + offsets).remainder_(6)
    return torch.addcmul(value, chroma, torch.minimum(k, 4 - k).clamp_(0, 1), value=-1)


def gaussian_blur(x: Tensor, sigma: Tensor) -> Tensor:
    """Blur along the rows and then along the columns, by a banded matrix for each crop. Crops are square."""
    crops, _, side, _ = x.shape
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    gaussians = (-0.5 * (offsets / sigma.view(crops, 1)) ** 2).softmax(1)  # [crops, 9]
    blur = (gaussians @ _shift_matrices(side, x.device).flatten(1)).view(crops, side, side)
    along_rows = (x.flatten(1, 2) @ blur.mT).view_as(x)
    return blur[:, None] @ along_rows


@functools.cache
def _shift_matrices(side: int, device: torch.device) -> Tensor:
    """Return [9, side, side]: for each tap, the matrix that shifts a line of pixels, mirrored at its ends."""
    can_reflect = side > _BLUR_RADIUS
    padded = np.pad(np.eye(side, dtype=np.float32), [(_BLUR_RADIUS,) * 2, (0, 0)], "reflect" if can_reflect else "edge")
    return upload(np.stack([padded[tap : tap + side] for tap in range(2 * _BLUR_RADIUS + 1)]), device)


def _luma(x: Tensor) -> Tensor:
    """Return each pixel's brightness [crops, 1, H, W]: by ITU-R BT.601 for RGB, and otherwise the channels' mean."""
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    red, green, blue = x.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
