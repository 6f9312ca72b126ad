import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import picture, tiny_config
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from dinov2_win.config.schema import Ibot
from dinov2_win.data.augment import AugmentParams, augment
from dinov2_win.data.boxes import Box, random_box
from dinov2_win.data.loader import Loader
from dinov2_win.data.masks import draw_masks
from dinov2_win.data.multi_crop import resize_crop
from dinov2_win.data.sampler import Sampler
from dinov2_win.data.specs import open_dataset


def with_torchvision(image, chosen, i, threshold):
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    if chosen.flip[i]:
        image = TF.hflip(image)
    for kind in chosen.order[i] if chosen.jitter[i] else ():
        image = jitters[kind](image, float(chosen.amounts[i, kind]))
    if chosen.grayscale[i]:
        image = TF.rgb_to_grayscale(image, 3)
    if chosen.blur[i]:
        image = TF.gaussian_blur(image, 9, float(chosen.sigma[i]))
    return TF.solarize(image, threshold) if chosen.solarize[i] else image


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_distortions_agree_with_torchvision(device):
    images = [picture(seed, (32, 32), np.random.default_rng(seed).integers(0, 128, 3)) for seed in range(64)]
    chosen = AugmentParams.draw(np.random.default_rng(0), np.full(64, 0.5), np.full(64, 0.3))
    ours = augment(torch.from_numpy(np.stack(images)).to(device), chosen).cpu()
    on_tensors = torch.stack([with_torchvision(TF.to_tensor(x), chosen, i, 0.5) for i, x in enumerate(images)])
    on_pillow = torch.stack([TF.to_tensor(with_torchvision(x, chosen, i, 128)) for i, x in enumerate(images)])
    assert (ours - on_tensors).abs().max() < 1e-3
    assert (ours - on_pillow).abs().mean() < 2 / 255  # Pillow rounds down to 8 bits after every operation


@pytest.mark.parametrize("side", [16, 224])
def test_crops_agree_with_torchvision(side):
    image, out = picture(0, (200, 150)), np.empty((side, side, 3), np.uint8)
    resize_crop(np.asarray(image), Box(10, 20, 130, 110), out)
    theirs = TF.resized_crop(image, 20, 10, 90, 120, [side, side], Image.Resampling.BICUBIC)
    error = np.abs(out.astype(int) - np.asarray(theirs))
    assert error.max() <= 2 and error.mean() < 0.05  # each of the two passes rounds to 8 bits


@pytest.mark.parametrize("size", [(500, 375), (300, 60)])
def test_boxes_are_distributed_as_torchvisions(size):
    rng, image = np.random.default_rng(0), torch.empty(3, *size[::-1])
    torch.manual_seed(0)
    ours = np.array([random_box(rng, *size, (0.32, 1)) for _ in range(2000)])
    params = [RandomResizedCrop.get_params(image, (0.32, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    theirs = np.array([(left, top, left + w, top + h) for top, left, h, w in params])
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(ours, 0), statistic(theirs, 0), atol=0.015 * size[0])


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 16), st.floats(0, 1))
def test_masks_never_overshoot(seed, rows, grid, probability):
    counts = np.sort(
        draw_masks(np.random.default_rng(seed), rows, grid, Ibot(mask_sample_probability=probability)).sum(1)
    )
    masked = int(rows * probability)
    limits = [0] * (rows - masked) + list(np.linspace(0.1, 0.5, masked + 1)[1:] * grid**2)
    assert (counts <= limits).all()


def test_masks_come_near_their_targets():
    assert draw_masks(np.random.default_rng(0), 256, 16, Ibot()).mean() == pytest.approx(0.5 * 0.3, abs=0.005)


@given(st.integers(1, 50), st.integers(0, 5))
def test_each_pass_sees_every_image_once(size, number):
    assert sorted(Sampler(size, seed=1).take(number * size, size)) == list(range(size))


@pytest.mark.windows
def test_a_batch_depends_on_its_position_alone(photos):
    def batches(workers, steps, share):
        config = tiny_config("train.global_batch_size=8")
        with Loader(open_dataset(str(photos)), config, torch.device("cpu"), torch.float32, workers, ahead=3) as loader:
            next(loader.stream(range(50), share))  # an abandoned stream leaves nothing behind
            return [torch.cat([x.flatten() for x in (*b.crops, b.masks)]) for b in loader.stream(steps, share)]

    everything = batches(0, range(10), range(2))
    assert torch.equal(torch.stack(batches(2, range(1, 10), range(1, 2))), torch.stack(everything[3::2]))
    assert not torch.equal(everything[0], everything[1])
