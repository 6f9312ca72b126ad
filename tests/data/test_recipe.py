"""The augmentation recipe of the released models, as the loader really applies it."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import tiny_config

from dinov2_win.data.loading import loader
from dinov2_win.data.manifest.reading import open_dataset

IMAGES = 4000


@pytest.fixture(scope="module")
def drawn():
    """Return each parameter that the loader applied in one large micro-batch, as [views, images, ...]."""
    config = tiny_config(f"train.batch_size_per_gpu={IMAGES}", "crops.local_crops_number=1")
    dataset = open_dataset("FashionMNIST:split=TRAIN")
    with (
        mock.patch.object(loader, "augment", wraps=loader.augment) as augment,
        loader.Loader(dataset, config, torch.device("cpu"), torch.float32, workers=0) as batches,
    ):
        next(batches.stream([0], range(1)))

    of_global, of_local = (dataclasses.asdict(call.args[1]) for call in augment.call_args_list)
    by_view = {}
    for name in of_global:
        first, second = np.split(of_global[name], 2)
        by_view[name] = np.stack([first, second, of_local[name]])
    return by_view


@pytest.mark.parametrize(
    ("view", "p_blur", "p_solarize"),
    [
        pytest.param(0, 0.0, 0.0, id="first global"),
        pytest.param(1, 0.9, 0.2, id="second global"),
        pytest.param(2, 0.5, 0.0, id="local"),
    ],
)
def test_each_augmentation_has_its_probability(view, p_blur, p_solarize, drawn):
    expected = {"horizontal_flip": 0.5, "jitter": 0.8, "grayscale": 0.2, "blur": p_blur, "solarize": p_solarize}
    for name, probability in expected.items():
        standard_error = math.sqrt(probability * (1 - probability) / IMAGES)
        assert drawn[name][view].mean() == pytest.approx(probability, abs=4 * standard_error), name


def test_each_strength_fills_its_range(drawn):
    strengths = drawn["jitter_strengths"].reshape(-1, 4)  # Brightness, contrast, saturation and hue.
    np.testing.assert_allclose(strengths.min(axis=0), [0.6, 0.6, 0.8, -0.1], atol=1e-3)
    np.testing.assert_allclose(strengths.max(axis=0), [1.4, 1.4, 1.2, 0.1], atol=1e-3)

    assert drawn["blur_sigma"].min() == pytest.approx(0.1, abs=2e-3)
    assert drawn["blur_sigma"].max() == pytest.approx(2.0, abs=2e-3)


def test_the_jitters_come_in_every_order(drawn):
    orders = np.unique(drawn["jitter_order"].reshape(-1, 4), axis=0)
    assert len(orders) == math.factorial(4)
