"""The augmentation recipe of the released models, as the loader really applies it."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import tiny_config

from dinov2_win.data import loader
from dinov2_win.data.specs import open_dataset

IMAGES = 4000
VIEWS = {"first global": (0, 0.0, 0.0), "second global": (1, 0.9, 0.2), "local": (2, 0.5, 0.0)}  # row, blur, solarize


@pytest.fixture(scope="module")
def drawn():
    """Each parameter that the loader applied in one large micro-batch, as [views, images, ...]."""
    calls, augment = [], loader.augment

    def recording(crops, parameters):
        calls.append(dataclasses.asdict(parameters))
        return augment(crops, parameters)

    config = tiny_config(f"train.batch_size_per_gpu={IMAGES}", "crops.local_crops_number=1")
    dataset = open_dataset("FashionMNIST:split=TRAIN")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "augment", recording)
        with loader.Loader(dataset, config, torch.device("cpu"), torch.float32, workers=0) as batches:
            next(batches.stream([0], range(1)))
    return {name: np.stack(np.split(np.concatenate([call[name] for call in calls]), 3)) for name in calls[0]}


@pytest.mark.parametrize("view", VIEWS)
def test_each_operation_has_its_probability(view, drawn):
    row, blur, solarize = VIEWS[view]
    expected = {"flip": 0.5, "jitter": 0.8, "grey": 0.2, "blur": blur, "solarise": solarize}
    for name, probability in expected.items():
        four_sigma = 4 * (probability * (1 - probability) / IMAGES) ** 0.5
        assert drawn[name][row].mean() == pytest.approx(probability, abs=four_sigma), name


def test_each_strength_fills_its_range(drawn):
    amounts = drawn["amounts"].reshape(-1, 4)  # brightness, contrast, saturation and hue
    np.testing.assert_allclose(amounts.min(0), [0.6, 0.6, 0.8, -0.1], atol=1e-3)
    np.testing.assert_allclose(amounts.max(0), [1.4, 1.4, 1.2, 0.1], atol=1e-3)
    np.testing.assert_allclose([drawn["sigma"].min(), drawn["sigma"].max()], [0.1, 2.0], atol=2e-3)


def test_the_jitters_come_in_every_order(drawn):
    assert len(np.unique(drawn["order"].reshape(-1, 4), axis=0)) == 24
