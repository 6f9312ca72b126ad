"""The planner fits a run to the machine: its strategy, its precision and its loader workers."""

from unittest import mock

import pytest
import torch
from helpers import TINY, command_here

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.data import loader
from dinov2_win.diagnostics.training_step import estimate_peak_gib
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.system import gpus, hardware, host_memory
from dinov2_win.training import planner, trial
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Planner


def vitl14_config(*overrides):
    preset = read_settings(find_config("vitl14"))
    return resolve(build_config(preset, parse_overrides(["train.precision=bf16", *overrides])))


class IdenticalRanks(DistContext):
    """Stands for ranks on cards that this machine lacks."""

    def all_gather_object(self, value):
        return [value] * self.size


@pytest.fixture
def plan(monkeypatch):
    """Return a function that plans ViT-L/14 on cards with `gib` free, and gives its strategy and checkpointing."""

    def memory_model_for_gpus(config, ranks, dtype, _device_type):
        return MemoryModel(config, ranks, dtype, "cuda")

    def plan(*overrides, gib, ranks):
        monkeypatch.setattr(hardware, "free_memory", lambda *_: gib * hardware.GIB)
        config = vitl14_config(f"train.global_batch_size={32 * ranks}", *overrides)
        chosen = Planner(IdenticalRanks(size=ranks), config).plan()
        return chosen.strategy, chosen.activation_checkpointing

    monkeypatch.setattr(planner, "MemoryModel", memory_model_for_gpus)
    return plan


def test_the_fastest_strategy_that_fits_is_chosen(plan):
    assert plan(gib=79, ranks=2) == ("ddp", False)
    assert plan(gib=23, ranks=1) == ("ddp", True)
    assert plan(gib=11, ranks=2) == ("fsdp", True)

    users_choice = ("parallel.strategy=fsdp_full", "train.activation_checkpointing=true")
    assert plan(*users_choice, gib=79, ranks=2) == ("fsdp_full", True)


def test_room_is_left_for_fragmentation_under_fsdp(plan):
    """This step peaks at 6.6 GiB, and yet the allocator cannot serve it from 7.5."""
    with pytest.raises(UserError, match=r"would fit: .*batch_size_per_gpu="):
        plan(gib=7.5, ranks=2)


def test_what_does_not_fit_is_refused_with_settings_that_do(plan, printed):
    with pytest.raises(UserError, match="These settings would fit") as refusal:
        plan("train.batch_size_per_gpu=256", "train.global_batch_size=256", gib=23, ranks=1)

    suggested = str(refusal.value).partition("would fit: ")[2].split()
    assert plan(*suggested, gib=23, ranks=1)
    assert "Warning" not in printed()


def test_a_model_that_cannot_fit_at_all_is_refused(plan):
    with pytest.raises(UserError, match=r"needs about .* smaller model"):
        plan(gib=6, ranks=1)


@pytest.mark.parametrize(
    ("ranks", "setting", "expected"),
    [
        (1, "train.activation_checkpointing=false", ("ddp", False)),
        (2, "train.activation_checkpointing=true", ("fsdp_full", True)),
        (2, "parallel.strategy=ddp", ("ddp", True)),
    ],
)
def test_a_strategy_that_the_user_chose_is_tried_with_a_warning(plan, printed, ranks, setting, expected):
    assert plan(setting, gib=6, ranks=ranks) == expected
    warning = printed().partition("Warning: ")[2]
    assert "6.0 GiB are free" in warning
    assert "Trying the chosen settings anyway" in warning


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


@pytest.mark.parametrize(("capability", "precision"), [((8, 9), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")])
def test_a_card_gets_the_best_precision_that_it_has(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.best_precision(torch.device("cuda")) == precision


def test_the_weakest_card_decides_the_precision():
    assert hardware.common_precision(["bf16", "fp16", "bf16"]) == "fp16"


@pytest.mark.parametrize(("ranks", "strategy", "limit"), [(1, "ddp", 14), (2, "fsdp", 10.5)])
def test_vitl14_with_activation_checkpointing_is_estimated_within_its_goal(ranks, strategy, limit):
    estimate = estimate_peak_gib(vitl14_config(), ranks, strategy, activation_checkpointing=True)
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
