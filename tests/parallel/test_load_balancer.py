"""Faster ranks take more of a step's micro-batches, and accumulating them in any split gives the same result."""

import pytest
from helpers import on_ranks, tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
from dinov2_win.parallel import fsdp
from dinov2_win.parallel.load_balancer import LoadBalancer, best_split
from dinov2_win.parallel.replicas import bucket_sizes_mib

PLAIN = ("train.precision=fp32", "train.num_workers=0", "train.images_per_forward=4", "train.centering=sinkhorn_knopp")


def seconds_by_rank(counts, costs):
    return [count * cost for count, cost in zip(counts, costs)]


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5), st.integers(0, 30))
def test_a_split_is_complete_and_no_slower_than_an_even_one(costs, extra):
    total = len(costs) + extra
    counts = best_split(total, costs)
    even_counts = best_split(total, [1] * len(costs))

    assert sum(counts) == total
    assert min(counts) >= 1
    assert max(seconds_by_rank(counts, costs)) <= max(seconds_by_rank(even_counts, costs))


def test_only_a_clear_difference_in_speed_changes_the_split():
    balancer = LoadBalancer(24, 2, enabled=True)

    def settled_split(costs):
        for _ in range(4):
            balancer.observe(seconds_by_rank(balancer.counts, costs), step_seconds=20)
        return balancer.counts

    assert settled_split(costs=[1, 1.15]) == [12, 12]
    assert settled_split(costs=[1, 2]) == [16, 8]
    assert settled_split(costs=[1, 2.1]) == [16, 8]
    assert settled_split(costs=[1, 1.05]) == [12, 12]


def final_loss(dist_ctx, photos, strategy, splits, *settings):
    """Take a step with each split of four micro-batches, and return the loss of the last one.

    The model is deep enough for FSDP to group blocks, and for all of Sinkhorn-Knopp's exchanges to fall among gathers.
    """
    config = tiny_config(
        *PLAIN, "student.depth=6", "parallel.balance=false", f"parallel.strategy={strategy}", *settings
    )
    train_step = build_train_step(dist_ctx, config, micro_batches=2)
    with build_step_runner(train_step, photos) as runner:
        for split in splits:
            runner.balancer.counts = split
            result = runner.step()
    return result.metrics["total_loss"]


def gradient_addresses(dist_ctx, photos):
    """Return where the student's gradients are after each of the two micro-batches of a first step."""
    train_step = build_train_step(dist_ctx, tiny_config(*PLAIN, "parallel.strategy=ddp"), micro_batches=2)
    student = train_step.method.student
    snapshots = []

    def take_snapshot(*_):
        grads = [weight.grad for weight in student.tensors.values()]
        snapshots.append([None if grad is None else grad.data_ptr() for grad in grads])

    student.module.register_forward_pre_hook(take_snapshot)
    with build_step_runner(train_step, photos) as runner:
        runner.step()
    take_snapshot()
    return snapshots[1:]  # the first was taken before any backward pass


def gradients_are_cast_into_the_buckets(dist_ctx, photos):
    """Return whether a block's gradient arrives where the last step's lay, once DDP has settled its buckets."""
    config = tiny_config(*PLAIN, "train.precision=bf16", "parallel.strategy=ddp")
    train_step = build_train_step(dist_ctx, config)
    weight = train_step.method.student.tensors["backbone.blocks.0.attn.qkv.weight"]
    arrivals = []
    weight.register_hook(lambda grad: arrivals.append(grad.data_ptr()))
    with build_step_runner(train_step, photos) as runner:
        for _ in range(4):
            runner.step()
    return arrivals[-1] == weight.grad.data_ptr()


def run_cases(dist_ctx, photos):
    results = {"gradient addresses": gradient_addresses(dist_ctx, photos)}

    fsdp.ONE_UNIT_LIMIT = 0  # shard block by block, as on a GPU
    results["lent buckets"] = gradients_are_cast_into_the_buckets(dist_ctx, photos)
    results["even"] = final_loss(dist_ctx, photos, "ddp", splits=[[2, 2]] * 3)
    for strategy, images in {"ddp": 8, "fsdp": 3}.items():  # One joins micro-batches, and the other splits them.
        splits = [[3, 1], [1, 3], [2, 2]]
        results[f"changing, {strategy}"] = final_loss(
            dist_ctx, photos, strategy, splits, f"train.images_per_forward={images}"
        )
    return results


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def results(request, photos):
    """Run all cases on one pair of ranks. On cards, each step has been loaded before its split is known."""
    return on_ranks(run_cases, 2, photos, device=request.param)[0]


def test_ddp_accumulates_into_its_buckets_from_the_first_step(results):
    accumulated, synchronized = results["gradient addresses"]
    assert all(accumulated)
    assert accumulated == synchronized


def test_a_single_pass_casts_its_gradients_straight_into_ddps_buckets(results):
    assert results["lent buckets"]


def test_ddps_buckets_shrink_toward_the_end_of_backward():
    assert bucket_sizes_mib([1 << 20] * 500) == [50] * 9 + [25, 12, 6, 4, 4]


@pytest.mark.windows
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_changing_the_split_in_mid_run_changes_no_result(results, strategy):
    assert results[f"changing, {strategy}"] == pytest.approx(results["even"], abs=2e-5)
