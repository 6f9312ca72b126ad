"""Crops and augmentations agree with torchvision's."""

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import picture
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from dinov2_win.data.boxes import Box, random_box
from dinov2_win.data.multi_crop import resize_crop
from dinov2_win.data.views import View, augment, draw_params

JITTERS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def augment_with_torchvision(image, params, row):
    """Apply one row of `params` to a tensor or to a Pillow image."""
    if params.flip[row]:
        image = TF.hflip(image)
    if params.jitter[row]:
        for index in params.jitter_order[row]:
            image = JITTERS[index](image, float(params.jitter_strengths[row, index]))
    if params.grayscale[row]:
        image = TF.rgb_to_grayscale(image, 3)
    if params.blur[row]:
        image = TF.gaussian_blur(image, 9, float(params.blur_sigma[row]))
    if params.solarize[row]:
        image = TF.solarize(image, threshold=0.5 if torch.is_tensor(image) else 128)
    return image


def tinted_picture(seed):
    tint = np.random.default_rng(seed).integers(0, 128, 3)
    return picture(seed, (32, 32), tint)


def torchvision_box(width, height, scale):
    image = torch.empty(3, height, width)
    top, left, box_height, box_width = RandomResizedCrop.get_params(image, scale, ratio=(3 / 4, 4 / 3))
    return Box(left, top, left + box_width, top + box_height)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_augmentations_agree_with_torchvision(device):
    images = [tinted_picture(seed) for seed in range(64)]
    view = View(size=32, scale=(1, 1), p_blur=0.5, p_solarize=0.3)
    params = draw_params([view], len(images), stream=lambda purpose: np.random.default_rng(0))

    actual = augment(torch.from_numpy(np.stack(images)).to(device), params).cpu()

    from_tensors = []
    from_pillow = []
    for row, image in enumerate(images):
        from_tensors.append(augment_with_torchvision(TF.to_tensor(image), params, row))
        from_pillow.append(TF.to_tensor(augment_with_torchvision(image, params, row)))
    assert (actual - torch.stack(from_tensors)).abs().max() < 1e-3
    # Pillow rounds down to 8 bits after every operation.
    assert (actual - torch.stack(from_pillow)).abs().mean() < 2 / 255


@pytest.mark.parametrize("size", [16, 224])
def test_crops_agree_with_torchvision(size):
    image = picture(0, (200, 150))
    actual = np.empty((size, size, 3), np.uint8)

    resize_crop(np.asarray(image), Box(left=10, top=20, right=130, bottom=110), actual)

    expected = TF.resized_crop(
        image, top=20, left=10, height=90, width=120, size=[size, size], interpolation=Image.Resampling.BICUBIC
    )
    error = np.abs(actual.astype(int) - np.asarray(expected))
    assert error.max() <= 2  # Each of the two passes rounds to 8 bits.
    assert error.mean() < 0.05


@pytest.mark.parametrize(("width", "height"), [(500, 375), (300, 60)])
def test_boxes_are_distributed_as_torchvisions(width, height):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)

    actual = np.array([random_box(rng, width, height, scale=(0.32, 1)) for _ in range(2000)])
    expected = np.array([torchvision_box(width, height, scale=(0.32, 1)) for _ in range(2000)])

    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), atol=0.015 * width)
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), atol=0.015 * width)
