"""The order of the images, the masks and the streams of random numbers."""

import numpy as np
import pytest
import torch
from helpers import tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.config.schema import Ibot
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.loading.sampler import Purpose, Sampler, random_stream
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.transforms.patch_masks import draw_masks


def contents_of(batch):
    """Return a micro-batch's crops and masks as one vector."""
    return torch.cat([tensor.flatten() for tensor in [*batch.crops, torch.from_numpy(batch.patch_masks)]])


@given(seed=st.integers(0, 99), rows=st.integers(1, 12), grid=st.integers(1, 16), probability=st.floats(0, 1))
def test_masks_never_overshoot(seed, rows, grid, probability):
    masks = draw_masks(np.random.default_rng(seed), rows, grid, Ibot(mask_sample_probability=probability))

    masked_rows = int(rows * probability)
    max_ratios = np.linspace(0.1, 0.5, masked_rows + 1)[1:]
    limits = [0] * (rows - masked_rows) + list(max_ratios * grid**2)
    assert (np.sort(masks.sum(axis=1)) <= limits).all()


def test_masks_come_near_their_targets():
    masks = draw_masks(np.random.default_rng(0), rows=256, grid=16, settings=Ibot())
    # Half of the crops are masked, and on average 30% of such a crop.
    assert masks.mean() == pytest.approx(0.5 * 0.3, abs=0.005)


@given(size=st.integers(1, 50), epoch=st.integers(0, 5))
def test_each_epoch_sees_every_image_once(size, epoch):
    indices = Sampler(size, seed=1).take(start=epoch * size, count=size)
    assert sorted(indices) == list(range(size))


def test_a_named_stream_repeats_and_is_unlike_any_other():
    purposes = [*Purpose, "rotation", "noise"]
    first_draws = {random_stream(0, purpose).random() for purpose in purposes}
    assert len(first_draws) == len(purposes)
    assert random_stream(0, "rotation").random() in first_draws


@pytest.mark.windows
def test_a_micro_batch_depends_on_its_position_alone(photos):
    config = tiny_config("train.global_batch_size=8")
    dataset = open_dataset(str(photos))

    def load(workers, steps, micro_batch_ids):
        with Loader(dataset, config, torch.device("cpu"), torch.float32, workers, ahead=3) as loader:
            next(loader.stream(range(50), micro_batch_ids))  # An abandoned stream must leave nothing behind.
            return torch.stack([contents_of(batch) for batch in loader.stream(steps, micro_batch_ids)])

    everything = load(workers=0, steps=range(10), micro_batch_ids=range(2))
    second_halves = load(workers=2, steps=range(1, 10), micro_batch_ids=range(1, 2))

    assert torch.equal(second_halves, everything[3::2])
    assert not torch.equal(everything[0], everything[1])
