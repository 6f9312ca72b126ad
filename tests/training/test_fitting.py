"""Fitting the work to the machine: memory, unequal speeds, and naming the bottleneck."""

from unittest import mock

import pytest
import torch
from helpers import TINY, here, on_ranks, tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.data import loader
from dinov2_win.diagnostics import steps
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.system import gpus, hardware, host_memory
from dinov2_win.training import parallelize, planner, trial
from dinov2_win.training.load_balancer import LoadBalancer, best_split
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Planner
from dinov2_win.training.progress import bottleneck
from dinov2_win.training.timing import StepTimes


def large(*overrides):
    return resolve(
        build_config(read_settings(find_config("vitl14")), parse_overrides(["train.precision=bf16", *overrides]))
    )


class Cards(DistContext):
    """Stands for ranks on cards that this machine lacks."""

    def all_gather_object(self, value):
        return [value] * self.size


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(
        planner, "MemoryModel", lambda config, ranks, dtype, _: MemoryModel(config, ranks, dtype, "cuda")
    )

    def plan(gib, ranks, *overrides):
        monkeypatch.setattr(hardware, "free_memory", lambda *_: gib * hardware.GIB)
        found = Planner(Cards(size=ranks), large(f"train.global_batch_size={32 * ranks}", *overrides)).plan()
        return found.strategy, found.activation_checkpointing

    return plan


def test_the_fastest_layout_that_fits_is_chosen(plan):
    assert plan(79, 2) == ("ddp", False)
    assert plan(23, 1) == ("ddp", True)
    assert plan(11, 2) == ("fsdp", True)
    assert plan(79, 2, "parallel.strategy=fsdp_full", "train.activation_checkpointing=true") == ("fsdp_full", True)


def test_room_is_left_for_fragmentation_under_fsdp(plan):
    """This step peaks at 6.6 GiB, and yet the allocator cannot serve it from 7.5."""
    with pytest.raises(UserError, match=r"would fit: .*batch_size_per_gpu="):
        plan(7.5, 2)


def test_what_does_not_fit_is_refused_with_settings_that_do(plan, printed):
    with pytest.raises(UserError, match="These settings would fit") as refusal:
        plan(23, 1, "train.batch_size_per_gpu=256", "train.global_batch_size=256")
    assert plan(23, 1, *str(refusal.value).partition("would fit: ")[2].split())
    assert "Warning" not in printed()
    with pytest.raises(UserError, match=r"needs about .* smaller model"):
        plan(6, 1)


@pytest.mark.parametrize(
    ("ranks", "setting", "layout"),
    [
        (1, "train.activation_checkpointing=false", ("ddp", False)),
        (2, "train.activation_checkpointing=true", ("fsdp_full", True)),
        (2, "parallel.strategy=ddp", ("ddp", True)),
    ],
)
def test_a_layout_that_the_user_chose_is_tried_with_a_warning(plan, printed, ranks, setting, layout):
    assert plan(6, ranks, setting) == layout
    warning = printed().partition("Warning: ")[2]
    assert "6.0 GiB are free" in warning and "Trying the chosen settings anyway" in warning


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


@pytest.mark.parametrize(("ranks", "strategy", "limit"), [(1, "ddp", 14), (2, "fsdp", 10.5)])
def test_vitl14_with_activation_checkpointing_is_estimated_within_its_goal(ranks, strategy, limit):
    [estimate] = steps.estimated_memory(DistContext(), large(), [(ranks, strategy, True)])
    assert limit / 2 < estimate < limit


@pytest.mark.parametrize(
    ("answer", "free_gib"),
    [
        ("GPU-aa, 1024\nGPU-bb, 5120\n", 4.5),
        ("GPU-bb, 12288\n", 10.5),
        ("GPU-bb, 100\n", 0),
        ("GPU-bb, [N/A]\n", 10.5),
        ("", 10.5),
    ],
)
def test_video_memory_that_other_programs_hold_is_not_free(monkeypatch, answer, free_gib):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (11 * hardware.GIB, 12 * hardware.GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(hardware, "device_identity", lambda _: "bb")
    monkeypatch.setattr(host_memory, "commit_memory", lambda: None)
    monkeypatch.setattr(gpus, "_ask_driver", lambda _: (answer, ""))
    assert hardware.free_memory(torch.device("cuda"), 1, 1) == free_gib * hardware.GIB


def test_workers_beyond_the_commit_memory_get_a_warning(monkeypatch, printed):
    monkeypatch.setattr(
        host_memory, "commit_memory", lambda: host_memory.Commit(limit=16 * hardware.GIB, free=3 * hardware.GIB)
    )
    dist_ctx = DistContext(size=2, local_size=2)
    assert dist_ctx.workers(0) == dist_ctx.workers(None) == 0
    assert "Warning" not in printed()
    assert dist_ctx.workers(10) == 10
    warning = printed().partition("Warning: ")[2]
    assert "20 loader workers" in warning and "train.num_workers" in warning


def test_a_trial_prints_the_number_of_workers_that_it_starts(monkeypatch):
    monkeypatch.setattr(trial, "_MAX_WORKERS", 0)  # each would take seconds to start
    with mock.patch.object(loader, "WorkerPool", wraps=loader.WorkerPool) as pool:
        output = here("train", "--config", TINY, "--device", "cpu", "train.num_workers=10")
    assert pool.call_args.args[0] == 0
    assert ", 0 loader workers" in output


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5), st.integers(0, 30))
def test_a_split_is_complete_and_no_slower_than_an_even_one(costs, extra):
    total = len(costs) + extra
    counts, even = best_split(total, costs), best_split(total, [1] * len(costs))
    assert sum(counts) == total and min(counts) >= 1
    assert max(n * cost for n, cost in zip(counts, costs)) <= max(n * cost for n, cost in zip(even, costs))


def test_only_a_clear_difference_in_speed_changes_the_split():
    balancer = LoadBalancer(24, 2, enabled=True)
    for costs, expected in [((1, 1.15), [12, 12]), ((1, 2), [16, 8]), ((1, 2.1), [16, 8]), ((1, 1.05), [12, 12])]:
        for _ in range(4):
            balancer.observe([n * cost for n, cost in zip(balancer.counts, costs)], step_seconds=20)
        assert balancer.counts == expected


def change_shares(dist_ctx, photos):
    results, parallelize.ONE_UNIT_LIMIT = [], 0  # block by block, as on a GPU
    for strategy, splits in [("ddp", [[2, 2]] * 4), *[(s, [[2, 2], [3, 1], [1, 3], [2, 2]]) for s in ("ddp", "fsdp")]]:
        trainer = steps.make_trainer(dist_ctx, tiny_config("parallel.balance=false"), rounds=2, strategy=strategy)
        with steps.from_files(trainer, str(photos)) as stepper:
            for stepper.balancer.counts in splits:
                values = stepper.step().metrics
        results.append(values["total_loss"])
    return results


def gradients_after_each_micro_batch(dist_ctx, photos):
    """Returns the addresses of the student's gradients, in a first step of two micro-batches."""
    trainer = steps.make_trainer(dist_ctx, tiny_config(), rounds=2, strategy="ddp")
    weights = trainer.method.trained.parameters.values()
    addresses = []

    def note(*_):
        addresses.append([weight.grad is not None and weight.grad.data_ptr() for weight in weights])

    trainer.method.trained.module.register_forward_pre_hook(note)
    with steps.from_files(trainer, str(photos)) as stepper:
        stepper.step()
    note()
    return addresses[1:]


def both_cases(dist_ctx, photos):
    return gradients_after_each_micro_batch(dist_ctx, photos), change_shares(dist_ctx, photos)


@pytest.fixture(scope="module")
def on_two_ranks(photos):
    return on_ranks(both_cases, 2, photos)[0]


def test_ddp_accumulates_into_its_buckets_from_the_first_step(on_two_ranks):
    accumulated, synchronized = on_two_ranks[0]
    assert all(accumulated)
    assert accumulated == synchronized


def test_changing_the_split_in_mid_run_changes_no_result(on_two_ranks):
    even, *others = on_two_ranks[1]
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
    assert bottleneck([StepTimes(*times) for times in ranks], torch.device("cuda")).startswith(verdict)
