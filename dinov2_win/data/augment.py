"""Image operations on a whole batch, with a strength for each crop. They agree with torchvision's, which take one.

Crops are float [crops, C, H, W] with values from 0 to 1, and strengths are [crops, 1, 1, 1]. An operation may overwrite
its input. views.py says which operations run, how often and how strongly.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.system.transfer import upload

_BLUR_RADIUS = 4  # The kernel is 9 x 9.


def apply_where(selected: np.ndarray, operation: Callable[..., Tensor], x: Tensor, *strengths: np.ndarray) -> None:
    """Replace the `selected` crops of `x` by `operation(those crops, *their strengths)`."""
    if not selected.any():
        return
    rows = upload(np.flatnonzero(selected), x.device)
    arguments = [upload(values[selected].astype(np.float32), x.device).view(-1, 1, 1, 1) for values in strengths]
    x.index_copy_(0, rows, operation(x.index_select(0, rows), *arguments))


def color_jitter_where(selected: np.ndarray, x: Tensor, order: np.ndarray, strengths: np.ndarray) -> None:
    """Adjust the brightness, contrast, saturation and hue of the `selected` crops, each crop in its own order.

    `order` and `strengths` are [crops, 4]. Saturation and hue apply only to RGB.
    """
    operations: list[Callable[..., Tensor]] = [adjust_brightness, adjust_contrast]
    if x.shape[1] == 3:
        operations += [adjust_saturation, adjust_hue]
    for next_operation in order.T:
        for index, operation in enumerate(operations):
            apply_where(selected & (next_operation == index), operation, x, strengths[:, index])


def normalize(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Subtract each channel's mean and divide by its standard deviation, in place."""
    statistics = upload(np.array([mean, std], np.float32), x.device)[..., None, None]  # [2, C, 1, 1]
    return x.sub_(statistics[0]).div_(statistics[1])


def horizontal_flip(x: Tensor) -> Tensor:
    """Mirror left and right."""
    return x.flip(3)


def grayscale(x: Tensor) -> Tensor:
    """Give every channel the pixel's luma."""
    return _luma(x).expand_as(x)


def solarize(x: Tensor) -> Tensor:
    """Invert the values above one half."""
    return torch.minimum(x, 1 - x)


def adjust_brightness(x: Tensor, factor: Tensor) -> Tensor:
    """Scale the distance from black."""
    return x.mul_(factor).clamp_(0, 1)


def adjust_contrast(x: Tensor, factor: Tensor) -> Tensor:
    """Scale the distance from the crop's mean gray."""
    mean_gray = _luma(x).mean((2, 3), keepdim=True)
    return torch.lerp(mean_gray, x, factor).clamp_(0, 1)


def adjust_saturation(x: Tensor, factor: Tensor) -> Tensor:
    """Scale the distance from each pixel's own gray."""
    return torch.lerp(_luma(x), x, factor).clamp_(0, 1)


def adjust_hue(x: Tensor, shift: Tensor) -> Tensor:
    """Turn the color wheel by `shift` full turns.

    That keeps each pixel's largest and smallest channel, so only the hue of HSV needs computing.
    """
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)

    # The hue is in sixths of a turn: 0 is red, 2 is green and 4 is blue. The largest channel says which is nearest.
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue)
    hue = hue / chroma.clamp(min=1e-12) + 6 * shift

    # Back to RGB: channel = value - chroma * clamp(min(k, 4 - k), 0, 1), with k = (hue + offset) mod 6.
    offsets = torch.arange(5, 0, -2, device=x.device).view(1, 3, 1, 1)  # 5, 3 and 1 for red, green and blue
    k = (hue + offsets).remainder_(6)
    return value - chroma * torch.minimum(k, 4 - k).clamp_(0, 1)


def gaussian_blur(x: Tensor, sigma: Tensor) -> Tensor:
    """Blur along the rows and then along the columns. A grouped convolution gives each crop its own kernel."""
    crops, channels, height, width = x.shape
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    gaussians = (-0.5 * (offsets / sigma) ** 2).softmax(-1)  # [crops, 1, 1, 9]
    kernels = gaussians.expand(-1, channels, 1, -1).flatten(0, 1).unsqueeze(1)  # [crops * C, 1, 1, 9]

    can_reflect = min(height, width) > _BLUR_RADIUS
    padded = F.pad(x, [_BLUR_RADIUS] * 4, mode="reflect" if can_reflect else "replicate")
    planes = padded.flatten(0, 1).unsqueeze(0)  # [1, crops * C, H + 8, W + 8]
    planes = F.conv2d(planes, kernels, groups=crops * channels)
    planes = F.conv2d(planes, kernels.transpose(2, 3), groups=crops * channels)
    return planes.view_as(x)


def _luma(x: Tensor) -> Tensor:
    """Return each pixel's brightness [crops, 1, H, W]: by ITU-R BT.601 for RGB, and otherwise the channels' mean."""
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    red, green, blue = x.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
