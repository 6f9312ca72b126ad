"""Joining micro-batches into one pass, or splitting one into several, changes a step only by rounding."""

import pytest
import torch
from helpers import tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.data.loading.batches import even_slices
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.training import train_state
from dinov2_win.training.train_step import TrainStep

SIZES = ("train.batch_size_per_gpu=5", "train.global_batch_size=15")
METHODS = {
    "centering, with stochastic depth": ("train.centering=centering", "student.drop_path_rate=0.6"),
    "Sinkhorn-Knopp": ("train.centering=sinkhorn_knopp", "ibot.separate_head=true", "student.drop_path_uniform=false"),
    "without iBOT or local crops": ("ibot.loss_weight=0", "crops.local_crops_number=0"),
    "without masks or KoLeo": ("ibot.mask_sample_probability=0", "dino.koleo_loss_weight=0"),
}


def one_step(config, photos, images_per_forward):
    """Return the sizes of a step's passes, its gradients, the centers after it, and what it logs."""
    dist_ctx = DistContext()
    train_step = TrainStep(dist_ctx, config, Plan(images_per_forward=images_per_forward))
    train_state.initialize(train_step)
    with Loader(open_dataset(str(photos)), config, dist_ctx.device, torch.float32, workers=0) as loader:
        batches = train_step.regroup(list(loader.stream([0], range(config.micro_batches))))

    step_losses = train_step.forward_backward(batches)
    gradients = {name: weight.grad.clone() for name, weight in train_step.method.student.tensors.items()}
    logged = train_step.update(step_losses)
    centers = train_step.method.balancer.centers
    return [len(batch) for batch in batches], (gradients, centers, logged)


@pytest.mark.parametrize("method", METHODS)
def test_the_size_of_a_pass_does_not_change_the_step(method, photos):
    config = tiny_config(*SIZES, "student.layerscale=1", "student.depth=4", *METHODS[method])
    _, expected = one_step(config, photos, images_per_forward=None)

    for images_per_forward, passes in {15: [15], 12: [10, 5], 2: [2, 2, 1] * 3, 1: [1] * 15}.items():
        sizes, actual = one_step(config, photos, images_per_forward)
        assert sizes == passes == Workload(config, ranks=1).passes(images_per_forward)
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@given(st.integers(1, 200), st.integers(1, 200))
def test_even_slices_are_few_and_cover_everything(length, longest):
    parts = [range(length)[part] for part in even_slices(length, longest)]
    sizes = [len(part) for part in parts]
    assert [index for part in parts for index in part] == list(range(length))
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] <= min(longest, sizes[-1] + 1)
    assert (len(parts) - 1) * longest < length
