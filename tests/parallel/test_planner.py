"""The planner fits a run to the machine: its strategy, its precision and its loader workers."""

from unittest import mock

import pytest
import torch
from helpers import TINY, command_here

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.data.loading import loader
from dinov2_win.diagnostics.training_step import MemoryCase, estimate_peaks_gib
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.parallel.planner import planner
from dinov2_win.parallel.planner.planner import Planner
from dinov2_win.parallel.planner.search import CandidateSearch
from dinov2_win.parallel.planner.speed import Rates
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import gpus, hardware, host_memory
from dinov2_win.training import trial

RTX_4090 = Rates(flops=181e12, link_bytes=12e9)


def vitl14_config(*overrides):
    preset = read_settings(find_config("vitl14"))
    return resolve(build_config(preset, parse_overrides(["train.precision=bf16", *overrides])))


class IdenticalRanks(DistContext):
    """Stands for ranks on cards that this machine lacks."""

    def all_gather_object(self, value):
        return [value] * self.size


@pytest.fixture
def plan(monkeypatch):
    """Return a function that plans ViT-L/14 on RTX 4090s with `gib` free: (strategy, recomputed, images in a pass)."""

    def search_for_gpus(work, budget, dtype, *_):
        return CandidateSearch(work, budget, dtype, "cuda", RTX_4090)

    def plan(*overrides, gib, ranks, **context):
        monkeypatch.setattr(hardware, "free_memory", lambda *_: gib * hardware.GIB)
        config = vitl14_config(f"train.global_batch_size={32 * ranks}", *overrides)
        chosen = Planner(IdenticalRanks(size=ranks, **context), config).plan()
        return chosen.strategy, chosen.recomputed_blocks, chosen.images_per_forward

    monkeypatch.setattr(planner, "CandidateSearch", search_for_gpus)
    return plan


def test_only_as_many_blocks_are_recomputed_as_memory_needs(plan):
    counts = [plan(gib=gib, ranks=1)[1] for gib in (79, 23, 19, 15)]
    assert counts == sorted(set(counts))
    assert counts[0] == 0
    assert counts[1] <= 3
    assert plan("train.activation_checkpointing=true", gib=79, ranks=1) == ("ddp", 24, 32)


def test_micro_batches_are_joined_where_memory_allows(plan):
    assert plan("train.global_batch_size=128", gib=79, ranks=1) == ("ddp", 0, 128)
    assert plan("train.global_batch_size=128", gib=48, ranks=1) == ("ddp", 0, 64)
    assert plan("train.global_batch_size=128", "train.images_per_forward=32", gib=79, ranks=1) == ("ddp", 0, 32)


def test_a_micro_batch_that_does_not_fit_is_split(plan, printed):
    *_, images_per_forward = plan("train.batch_size_per_gpu=256", "train.global_batch_size=256", gib=15, ranks=1)
    assert images_per_forward < 256
    assert plan(gib=7.2, ranks=2)[0] == "fsdp_full"
    assert "Warning" not in printed()


def test_communication_counts_in_the_choice_of_a_strategy():
    """Both send as much. But `ddp` can hide it only behind backward, and `fsdp_heads` some behind the teacher."""

    def strategy(link_bytes):
        work = Workload(vitl14_config("train.global_batch_size=64", "ibot.separate_head=false"), ranks=2)
        rates = RTX_4090._replace(link_bytes=link_bytes)
        return CandidateSearch(work, 79 * hardware.GIB, torch.bfloat16, "cuda", rates).fastest().strategy

    assert strategy(link_bytes=48e9) == "ddp"
    assert strategy(link_bytes=3e9) == "fsdp_heads"


def test_the_backbone_stays_whole_where_it_has_room(plan):
    assert plan(gib=79, ranks=2) == ("ddp", 0, 32)
    assert plan("parallel.strategy=fsdp_full", gib=79, ranks=2) == ("fsdp_full", 0, 32)


def test_after_running_out_the_plan_is_smaller_or_the_run_stops(plan):
    assert plan(gib=23, ranks=1, times_out_of_memory=1)[1] > plan(gib=23, ranks=1)[1]
    with pytest.raises(UserError, match="activation_checkpointing=auto"):
        plan(
            "train.activation_checkpointing=false",
            "train.images_per_forward=32",
            gib=12,
            ranks=1,
            times_out_of_memory=1,
        )


def test_a_model_that_cannot_fit_at_all_is_refused(plan):
    with pytest.raises(UserError, match=r"needs about .* smaller model"):
        plan(gib=6, ranks=1)


@pytest.mark.parametrize(
    ("ranks", "gib", "setting", "advice"),
    [
        (1, 6, "train.activation_checkpointing=false", "smaller model"),
        (2, 8, "parallel.strategy=ddp", "would fit: parallel.strategy=auto"),
        (1, 12, "train.images_per_forward=512", "would fit: train.images_per_forward=auto"),
    ],
)
def test_what_the_user_chose_is_tried_with_a_warning(plan, printed, ranks, gib, setting, advice):
    larger_step = "train.global_batch_size=512"
    plan(setting, larger_step, gib=gib, ranks=ranks)
    warning = printed().partition("Warning: ")[2]
    assert f"{gib}.0 GiB are free" in warning
    assert "Trying the chosen settings anyway" in warning
    assert advice in warning

    if "would fit" in advice:
        plan(advice.removeprefix("would fit: "), larger_step, gib=gib, ranks=ranks)
        assert "Warning" not in printed()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.global_batch_size=32"], "too few for 2 ranks"),
        (["train.global_batch_size=96", "parallel.strategy=fsdp_full"], "equal work"),
    ],
)
def test_a_batch_that_the_ranks_cannot_divide_is_refused(plan, settings, message):
    with pytest.raises(UserError, match=message):
        plan(*settings, gib=79, ranks=2)


@pytest.mark.parametrize(("ranks", "strategy", "limit"), [(1, "ddp", 14), (2, "fsdp", 10.5)])
def test_vitl14_with_activation_checkpointing_is_estimated_within_its_goal(ranks, strategy, limit):
    case = MemoryCase(ranks=ranks, strategy=strategy, activation_checkpointing=True)
    (estimate,) = estimate_peaks_gib(None, vitl14_config(), [case])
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
    commit = host_memory.Commit(limit=16 * hardware.GIB, free=3 * hardware.GIB)
    monkeypatch.setattr(host_memory, "commit_memory", lambda: commit)
    dist_ctx = DistContext(size=2, local_size=2)
    assert dist_ctx.workers(0) == dist_ctx.workers(None) == 0
    assert "Warning" not in printed()

    assert dist_ctx.workers(10) == 10
    warning = printed().partition("Warning: ")[2]
    assert "20 loader workers" in warning
    assert "train.num_workers" in warning


def test_a_trial_prints_the_number_of_workers_that_it_starts(monkeypatch):
    monkeypatch.setattr(trial, "_MAX_WORKERS", 0)  # each would take seconds to start
    with mock.patch.object(loader, "WorkerPool", wraps=loader.WorkerPool) as pool:
        output = command_here("train", "--config", TINY, "--device", "cpu", "train.num_workers=10")
    assert pool.call_args.args[0] == 0
    assert ", 0 loader workers" in output
