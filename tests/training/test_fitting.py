"""Fitting the work to the machine: memory, unequal speeds, and naming the bottleneck."""

import pytest
import torch
from helpers import on_ranks, tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
from dinov2_win.errors import UserError
from dinov2_win.measure import dry_run, steps
from dinov2_win.runtime import hardware
from dinov2_win.runtime.world import World
from dinov2_win.training import parallelize, planner
from dinov2_win.training.balance import Balancer, split
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Planner
from dinov2_win.training.timing import Times, bottleneck


def large(*overrides):
    return build_config(read_settings(find_config("vitl14")), parse_overrides(["train.precision=bf16", *overrides]))


class Cards(World):
    """Stands for ranks on cards that this machine lacks."""

    def collect(self, value):
        return [value] * self.size


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(
        planner, "MemoryModel", lambda config, ranks, dtype, _: MemoryModel(config, ranks, dtype, "cuda")
    )

    def plan(gib, ranks, *overrides):
        monkeypatch.setattr(hardware, "free_memory", lambda *_: gib * hardware.GIB)
        found = Planner(Cards(size=ranks), large(f"train.global_batch_size={32 * ranks}", *overrides)).plan()
        return found.strategy, found.recompute

    return plan


def test_the_fastest_layout_that_fits_is_chosen(plan):
    assert plan(79, 2) == ("ddp", False)
    assert plan(23, 1) == ("ddp", True)
    assert plan(11, 2) == ("fsdp", True)
    assert plan(79, 2, "parallel.strategy=fsdp_full", "train.activation_checkpointing=true") == ("fsdp_full", True)


def test_what_does_not_fit_is_refused_with_settings_that_do(plan):
    with pytest.raises(UserError, match="These settings would fit") as refusal:
        plan(
            23, 1, "train.batch_size_per_gpu=256", "train.global_batch_size=256", "train.activation_checkpointing=false"
        )
    assert plan(23, 1, *str(refusal.value).partition("would fit: ")[2].split())
    with pytest.raises(UserError, match=r"needs about .* smaller model"):
        plan(6, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.global_batch_size=32"], "too few for 2 ranks"),
        (["train.global_batch_size=96", "parallel.strategy=fsdp_full"], "equal work"),
    ],
)
def test_impossible_shares_are_refused(plan, settings, message):
    with pytest.raises(UserError, match=message):
        plan(79, 2, *settings)


def test_the_weakest_card_decides_the_precision(monkeypatch):
    def best(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return hardware.best_precision(torch.device("cuda"))

    assert [best((8, 9)), best((7, 5)), best((6, 1))] == ["bf16", "fp16", "fp32"]
    assert hardware.common_precision(["bf16", "fp16", "bf16"]) == "fp16"


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "strategy", "limit"), [(1, "ddp", 14), (2, "fsdp", 10.5)])
def test_vitl14_fits_and_the_estimate_follows_the_memory_tracker(ranks, strategy, limit):
    [(tracked, estimated)] = on_ranks(dry_run.peak_memory, 1, large(), ranks, strategy, True)
    assert tracked < limit
    assert estimated == pytest.approx(tracked, rel=0.12)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5), st.integers(0, 30))
def test_a_split_is_complete_and_no_slower_than_an_even_one(costs, extra):
    total = len(costs) + extra
    counts, even = split(total, costs), split(total, [1] * len(costs))
    assert sum(counts) == total and min(counts) >= 1
    assert max(n * cost for n, cost in zip(counts, costs)) <= max(n * cost for n, cost in zip(even, costs))


def test_only_a_clear_difference_in_speed_changes_the_split():
    balancer = Balancer(24, 2, enabled=True)
    for costs, expected in [((1, 1.15), [12, 12]), ((1, 2), [16, 8]), ((1, 2.1), [16, 8]), ((1, 1.05), [12, 12])]:
        for _ in range(4):
            balancer.observe([n * cost for n, cost in zip(balancer.counts, costs)], step_seconds=20)
        assert balancer.counts == expected


def change_shares(world, photos):
    results, parallelize.ONE_UNIT_LIMIT = [], 0  # block by block, as on a GPU
    for strategy, splits in [("ddp", [[2, 2]] * 4), *[(s, [[2, 2], [3, 1], [1, 3], [2, 2]]) for s in ("ddp", "fsdp")]]:
        trainer = steps.make_trainer(world, tiny_config("parallel.balance=false"), rounds=2, strategy=strategy)
        with steps.from_files(trainer, str(photos)) as stepper:
            for stepper.balancer.counts in splits:
                values = stepper.step().values
        results.append(values["total_loss"])
    return results


def test_changing_the_split_in_mid_run_changes_no_result(photos):
    even, *others = on_ranks(change_shares, 2, photos)[0]
    assert others == pytest.approx([even] * 2, abs=2e-5)


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([(1, 0.5, 0.5, 0), (1, 0, 0.5, 0.5)], "loading images"),
        ([(1, 0, 0.6, 0.4)] * 2, "communication"),
        ([(1, 0, 1, 0), (1, 0, 0.5, 0.5)], "a slower rank"),
        ([(1, 0.02, 0.95, 0.03)] * 2, "computation"),
    ],
)
def test_the_bottleneck_is_named(ranks, verdict):
    assert bottleneck([Times(*times) for times in ranks], torch.device("cuda")).startswith(verdict)
