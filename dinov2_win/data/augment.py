"""Flips, colour jitter, blur and solarisation, batched on the training device with parameters for each crop.

Parameters are drawn on the host, so choosing the crops that an operation touches never waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.system.transfer import upload

_BLUR_RADIUS = 4


@dataclass
class AugmentParams:
    """One entry for each crop."""

    flip: np.ndarray
    jitter: np.ndarray
    order: np.ndarray  # [crops, 4]: the sequence of the four jitters
    amounts: np.ndarray  # [crops, 4]: three factors and a hue shift
    grayscale: np.ndarray
    blur: np.ndarray
    sigma: np.ndarray
    solarize: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, blur: np.ndarray, solarize: np.ndarray) -> "AugmentParams":
        """`blur` and `solarize` hold each crop's probability."""
        count = len(blur)
        return cls(
            flip=rng.random(count) < 0.5,
            jitter=rng.random(count) < 0.8,
            order=rng.random((count, 4)).argsort(1),
            amounts=rng.uniform([0.6, 0.6, 0.8, -0.1], [1.4, 1.4, 1.2, 0.1], (count, 4)),
            grayscale=rng.random(count) < 0.2,
            blur=rng.random(count) < blur,
            sigma=rng.uniform(0.1, 2.0, count),
            solarize=rng.random(count) < solarize,
        )


def augment(crops: Tensor, chosen: AugmentParams) -> Tensor:
    """uint8 [crops, H, W, C] to float [crops, C, H, W] from 0 to 1.

    Saturation, hue and greyscale need RGB. Solarisation is kept from multi-band images, whose spectra it would garble.
    """
    x = crops.permute(0, 3, 1, 2).contiguous().float().div_(255)
    channels = x.shape[1]

    def apply(operation: Callable[..., Tensor], where: np.ndarray, *parameters: np.ndarray) -> None:
        if where.any():
            rows = upload(np.flatnonzero(where), x.device)
            values = [upload(p[where].astype(np.float32), x.device).view(-1, 1, 1, 1) for p in parameters]
            x.index_copy_(0, rows, operation(x.index_select(0, rows), *values))

    apply(lambda part: part.flip(3), chosen.flip)
    jitters = (_brightness, _contrast, _saturation, _hue)[: 4 if channels == 3 else 2]
    for turn in chosen.order.T:
        for kind, operation in enumerate(jitters):
            apply(operation, chosen.jitter & (turn == kind), chosen.amounts[:, kind])
    if channels == 3:
        apply(lambda part: _luma(part).expand_as(part), chosen.grayscale)
    apply(_blur, chosen.blur, chosen.sigma)
    if channels in (1, 3):
        apply(lambda part: torch.minimum(part, 1 - part), chosen.solarize)
    return x


def normalize(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """[B, C, H, W] from 0 to 1, in place."""
    statistics = upload(np.array([mean, std], np.float32), x.device)[..., None, None]
    return x.sub_(statistics[0]).div_(statistics[1])


def _luma(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    return (0.299 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _brightness(x: Tensor, factor: Tensor) -> Tensor:
    return x.mul_(factor).clamp_(0, 1)


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x).mean((2, 3), keepdim=True), x, factor).clamp_(0, 1)


def _saturation(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x), x, factor).clamp_(0, 1)


def _hue(x: Tensor, shift: Tensor) -> Tensor:
    """A turn of the hue keeps each pixel's largest and smallest channel, so full HSV is not needed."""
    red, green, blue = x.split(1, dim=1)
    top = x.amax(1, keepdim=True)
    chroma = top - x.amin(1, keepdim=True)
    sixths = torch.where(
        top == red, green - blue, torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    ) / chroma.clamp(min=1e-12)
    phase = (sixths + 6 * shift + torch.arange(5, 0, -2, device=x.device).view(1, 3, 1, 1)).remainder_(6)
    return top - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)


def _blur(x: Tensor, sigma: Tensor) -> Tensor:
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    taps = (-0.5 * (offsets / sigma) ** 2).softmax(-1).expand(-1, x.shape[1], 1, -1).flatten(0, 1)[:, None]
    mode = "reflect" if min(x.shape[2:]) > _BLUR_RADIUS else "replicate"
    planes = F.pad(x, [_BLUR_RADIUS] * 4, mode).flatten(0, 1)[None]  # one group for each crop and channel
    for kernel in (taps, taps.transpose(2, 3)):
        planes = F.conv2d(planes, kernel, groups=len(taps))
    return planes.view_as(x)
