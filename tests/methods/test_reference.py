"""Replays six steps that the original code took, and compares the results. See tests/fixtures/reference/README.md."""

import json
import math

import pytest
import torch
from helpers import ROOT, on_ranks
from safetensors.torch import load_file

from dinov2_win.config import build_config, parse_overrides, read_settings, resolve
from dinov2_win.data.loading.batches import MicroBatch
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import full_tensor
from dinov2_win.kernels import cpu_tuning
from dinov2_win.methods import cross_entropy
from dinov2_win.parallel import fsdp
from dinov2_win.parallel.load_balancer import LoadBalancer
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.training import train_state
from dinov2_win.training.train_step import TrainStep

CASES = sorted(path.parent for path in (ROOT / "tests" / "fixtures" / "reference").glob("*/steps.json"))


def read_recording(case):
    return json.loads((case / "steps.json").read_text())


def ranks_for(case):
    """Return on how many ranks the distributed test replays a case."""
    return max(2, read_recording(case)["world_size"])


def with_prefix(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_near(actual, expected, tolerance, name):
    assert (actual.cpu().double() - expected).norm() <= tolerance * expected.double().norm(), name


def replay_config(case, recorded_ranks, copies):
    """Return the case's config for a step that holds each recorded micro-batch `copies` times."""
    settings = read_settings(case / "config.yaml")
    recorded = build_config(settings)
    global_batch_size = recorded.train.batch_size_per_gpu * recorded_ranks * copies
    base_lr = recorded.optim.base_lr / copies**0.5  # undoes the scaling with the batch size
    overrides = [f"train.global_batch_size={global_batch_size}", f"optim.base_lr={base_lr!r}"]
    return resolve(build_config(settings, parse_overrides(overrides)))


def recorded_micro_batch(tensors, step, rank, device):
    inputs = with_prefix(tensors, f"step{step}.rank{rank}.")
    crops = [inputs["global_crops"].to(device, torch.float32)]
    if len(inputs.get("local_crops", [])) > 0:
        crops.append(inputs["local_crops"].to(device, torch.float32))
    return MicroBatch(
        crops, inputs["masks"].bool().numpy(), branch_scales=[]
    )  # the recordings have no stochastic depth


def assert_logged(logged, expected, step):
    for name, value in expected.items():
        if name == "grad_norm":
            for module, norm in value.items():
                assert logged[f"grad_norm_{module}"] == pytest.approx(norm, rel=1e-4), (step, module)
        else:
            tolerance = 2e-5 if "loss" in name else 1e-12  # the others are values of the schedules
            assert logged[name] == pytest.approx(value, abs=tolerance), (step, name)


def replay(dist_ctx, case, plan):
    """Compare the first step's gradients, every step's logged values, and the final teacher."""
    tensors = load_file(case / "tensors.safetensors")
    recording = read_recording(case)
    recorded_ranks = recording["world_size"]
    # With more ranks than were recorded, the micro-batches are repeated, which changes no mean.
    copies = math.ceil(dist_ctx.size / recorded_ranks)
    micro_batch_ids = LoadBalancer(recorded_ranks * copies, dist_ctx.size, enabled=False).micro_batch_ids(dist_ctx.rank)

    train_step = TrainStep(dist_ctx, replay_config(case, recorded_ranks, copies), plan)
    student_weights = train_step.method.student.tensors
    initial_weights = with_prefix(tensors, "initial.")
    assert student_weights.keys() == initial_weights.keys()
    train_state.initialize(train_step, initial_weights)

    for step, expected in enumerate(recording["steps"]):
        micro_batches = [
            recorded_micro_batch(tensors, step, index % recorded_ranks, dist_ctx.device) for index in micro_batch_ids
        ]
        step_losses = train_step.forward_backward(train_step.regroup(micro_batches))
        if step == 0:
            train_step.parallel.wait_for_grads()
            for name, grad in sorted(with_prefix(tensors, "gradient.").items()):
                assert_near(full_tensor(student_weights[name].grad), grad, 1e-4, name)
        assert_logged(train_step.update(step_losses), expected, step)

    for name, weight in train_state.gather_teacher(train_step, run_id="").tensors.items():
        if not name.endswith("attn.qkv.bias"):  # the keys' bias has no true gradient, and moves by rounding errors
            assert_near(weight, tensors[f"final_teacher.{name}"], 2e-5, name)


def replay_under_each_strategy(dist_ctx, cases):
    """FSDP shards block by block, as on a GPU. On a CPU it also runs as one unit, as it does for small models."""
    on_cpu = dist_ctx.device.type == "cpu"
    variants = [("ddp", 0), ("fsdp", 0), ("fsdp_full", 0)]
    if on_cpu:
        variants.append(("fsdp", 10**9))
    for case_index, case in enumerate(cases):
        for variant_index, (strategy, one_unit_limit) in enumerate(variants):
            is_split = (case_index + variant_index) % 2  # so each strategy, and each case, runs both ways
            plan = Plan(
                strategy=strategy, images_per_forward=3 if is_split else None, attention="sdpa" if on_cpu else "packed"
            )
            fsdp.ONE_UNIT_LIMIT = one_unit_limit
            try:
                replay(dist_ctx, case, plan)
            except AssertionError as error:
                raise AssertionError(f"{case.name} under {plan}") from error
    return len(cases)


@pytest.mark.parametrize(
    ("as_at_full_size", "plan"),
    [
        pytest.param(False, Plan(), id="plain"),
        pytest.param(True, Plan(images_per_forward=1000), id="joined"),
        pytest.param(False, Plan(images_per_forward=3), id="split"),
        pytest.param(True, Plan(recomputed_blocks=1), id="partly recomputed"),
    ],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_in_one_process(case, as_at_full_size, plan, monkeypatch):
    if as_at_full_size:  # the paths that only large tensors take
        monkeypatch.setitem(cross_entropy.CHUNK_BYTES, "cpu", 2000)
        monkeypatch.setattr(cpu_tuning, "RECOMPUTE_MIN_BYTES", 0)
        monkeypatch.setattr(cpu_tuning, "ONEDNN_MIN_MULTIPLIES", 0)
    replay(DistContext(), case, plan)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("ranks", sorted({ranks_for(case) for case in CASES}))
def test_reference_under_ddp_and_fsdp(ranks, device):
    cases = [case for case in CASES if ranks_for(case) == ranks]
    replayed_by_rank = on_ranks(replay_under_each_strategy, ranks, cases, device=device)
    assert replayed_by_rank == [len(cases)] * ranks
