"""Crops and augmentations agree with torchvision's."""

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import picture, tiny_config
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from dinov2_win.config import build_config, parse_overrides
from dinov2_win.config.augment_presets import AUGMENT_PRESETS
from dinov2_win.data.loading.sampler import random_stream
from dinov2_win.data.transforms.boxes import Box, random_box
from dinov2_win.data.transforms.multi_crop import resize_crop
from dinov2_win.data.transforms.views import augment, dinov2_views, draw_params

JITTERS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def augment_with_torchvision(image, params, row):
    """Apply one row of `params` to a tensor or to a Pillow image."""
    if params.horizontal_flip[row]:
        image = TF.hflip(image)
    if params.vertical_flip[row]:
        image = TF.vflip(image)
    image = TF.rotate(image, 90 * int(params.quarter_turns[row]))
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


def drawn(count, *settings):
    """Return the augmentations of `count` second global crops."""
    view = dinov2_views(tiny_config(*settings))[1]
    return draw_params([view], count, stream=lambda purpose: random_stream(0, purpose))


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
    params = drawn(len(images), "augment.vertical_flip=0.5", "augment.quarter_turns=0.75", "augment.blur=0.6")

    actual = augment(torch.from_numpy(np.stack(images)).to(device), params).cpu()

    from_tensors = []
    from_pillow = []
    for row, image in enumerate(images):
        from_tensors.append(augment_with_torchvision(TF.to_tensor(image), params, row))
        from_pillow.append(TF.to_tensor(augment_with_torchvision(image, params, row)))
    assert (actual - torch.stack(from_tensors)).abs().max() < 1e-3
    # Pillow rounds down to 8 bits after every operation.
    assert (actual - torch.stack(from_pillow)).abs().mean() < 2 / 255


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_stain_jitter_follows_its_formula(device):
    images = np.stack([tinted_picture(seed) for seed in range(8)])
    images[0, 0, 0] = 0
    only_stains = [f"augment.{name}=0" for name in ("horizontal_flip", "color_jitter", "grayscale", "blur", "solarize")]
    params = drawn(len(images), *only_stains, "augment.stain_jitter=1", "augment.stain_scale=0.2")

    actual = augment(torch.from_numpy(images).to(device), params).cpu().permute(0, 2, 3, 1)

    colors = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    stains = np.log(np.maximum(images / 255, 1e-6)) / np.log(1e-6) @ np.linalg.inv(colors)
    stains = stains * params.stain_scales[:, None, None] + params.stain_shifts[:, None, None]
    np.testing.assert_allclose(actual, np.exp(stains @ colors * np.log(1e-6)).clip(0, 1), atol=1e-3)
    assert np.abs(actual.numpy() - images / 255).mean() > 0.05


def test_overhead_images_take_all_eight_orientations_alike():
    corners = np.arange(4, dtype=np.uint8).reshape(1, 2, 2, 1).repeat(4000, axis=0)
    params = drawn(len(corners), "augment.preset=overhead", "augment.color_jitter=0")
    _, counts = augment(torch.from_numpy(corners), params).flatten(1).unique(dim=0, return_counts=True)
    np.testing.assert_allclose(counts, [500] * 8, rtol=0.15)


def test_further_augmentations_leave_the_papers_draws_alone():
    papers = drawn(32)
    more = drawn(32, "augment.vertical_flip=0.5", "augment.quarter_turns=0.5", "augment.stain_jitter=0.5")
    assert not (papers.vertical_flip | papers.stain).any() and not papers.quarter_turns.any()
    changed = {name for name, draws in vars(papers).items() if not np.array_equal(draws, getattr(more, name))}
    assert changed == {"vertical_flip", "quarter_turns", "stain"}


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("preset", AUGMENT_PRESETS)
def test_every_preset_takes_any_channels(preset, channels):
    crops = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (32, 8, 8, channels), np.uint8))
    augmented = augment(crops, drawn(len(crops), f"augment.preset={preset}"))
    assert augmented.shape == (32, channels, 8, 8)
    assert augmented.min() >= 0 and augmented.max() <= 1 + 1e-6


def test_a_preset_overrules_earlier_layers_but_not_its_own():
    from_file = parse_overrides(["augment.hue=0.3", "augment.brightness=0.9"])
    from_cli = parse_overrides(["augment.brightness=0", "augment.preset=overhead"])
    assert build_config(from_file, from_cli).augment.strengths() == AUGMENT_PRESETS["overhead"] | {"brightness": 0}
    assert build_config(from_cli, from_file).augment.strengths()["hue"] == 0.3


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
