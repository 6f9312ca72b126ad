"""Six steps of the real trainer against what the original code produced: see tests/fixtures/reference/README.md."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT, on_ranks
from safetensors.torch import load_file

from dinov2_win.config import build_config, parse_overrides, read_settings, resolve
from dinov2_win.data.loader import MicroBatch
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import full_tensor
from dinov2_win.fast_paths import cpu_tuning
from dinov2_win.method import cross_entropy
from dinov2_win.training import parallelize, train_state
from dinov2_win.training.load_balancer import LoadBalancer
from dinov2_win.training.planner import Plan
from dinov2_win.training.train_step import TrainStep

CASES = sorted(path.parent for path in (ROOT / "tests" / "fixtures" / "reference").glob("*/steps.json"))


def recorded_ranks(case):
    return json.loads((case / "steps.json").read_text())["world_size"]


def assert_near(ours, theirs, tolerance, name):
    assert (ours.cpu().double() - theirs).norm() <= tolerance * theirs.double().norm(), name


def replay(dist_ctx, case, plan):
    tensors, count = load_file(case / "tensors.safetensors"), recorded_ranks(case)
    settings = read_settings(case / "config.yaml")
    size = build_config(settings).train.batch_size_per_gpu
    copies = -(-dist_ctx.size // count)  # more ranks than recorded repeat the micro-batches, which changes no mean
    rate = build_config(settings).optim.base_lr / copies**0.5
    overrides = [f"train.global_batch_size={size * count * copies}", f"optim.base_lr={rate!r}"]
    config = resolve(build_config(settings, parse_overrides(overrides)))

    def group(prefix):
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    def micro_batch(step, rank):
        inputs = group(f"step{step}.rank{rank % count}.")
        crops = [
            inputs[kind].to(dist_ctx.device, torch.float32)
            for kind in ("global_crops", "local_crops")
            if kind in inputs
        ]
        return MicroBatch.of([x for x in crops if len(x)], inputs["masks"].bool().numpy(), np.random.default_rng(0))

    trainer = TrainStep(dist_ctx, config, plan)
    assert trainer.method.trained.parameters.keys() == group("initial.").keys()
    train_state.initialize(trainer, group("initial."))
    share = LoadBalancer(count * copies, dist_ctx.size, enabled=False).micro_batch_ids(dist_ctx.rank)
    for step, expected in enumerate(json.loads((case / "steps.json").read_text())["steps"]):
        own_losses = trainer.forward_backward([micro_batch(step, rank) for rank in share])
        if step == 0:
            for name, theirs in sorted(group("gradient.").items()):
                weight = trainer.method.trained.parameters[name]
                assert_near(full_tensor(weight.grad), theirs, 1e-4, name)
        logged = trainer.update(own_losses)
        for module, norm in expected.pop("grad_norm").items():
            assert logged[f"grad_norm_{module}"] == pytest.approx(norm, rel=1e-4), (step, module)
        for name, value in expected.items():
            assert logged[name] == pytest.approx(value, abs=2e-5 if "loss" in name else 1e-12), (step, name)
    for name, ours in train_state.gather_teacher(trainer).tensors.items():
        if not name.endswith("attn.qkv.bias"):
            assert_near(ours, tensors[f"final_teacher.{name}"], 2e-5, name)


def replay_each(dist_ctx, cases, strategies):
    """FSDP both block by block, as on a GPU, and as one unit, as small models are on a CPU."""
    variants = [(name, 0) for name in strategies]
    if dist_ctx.device.type == "cpu":
        variants.append(("fsdp", 10**9))
    for case in cases:
        for strategy, parallelize.ONE_UNIT_LIMIT in variants:
            try:
                replay(dist_ctx, case, Plan(strategy=strategy))
            except AssertionError as error:
                raise AssertionError(f"{case.name} under {strategy}") from error
    return len(cases)


@pytest.mark.parametrize(("as_at_full_size", "activation_checkpointing"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_in_one_process(case, as_at_full_size, activation_checkpointing, monkeypatch):
    if as_at_full_size:  # the paths that only large tensors take
        monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 500)
        monkeypatch.setattr(cpu_tuning, "RECOMPUTE_MIN_BYTES", 0)
        monkeypatch.setattr(cpu_tuning, "ONEDNN_MIN_MULTIPLIES", 0)
    replay(DistContext(), case, Plan(activation_checkpointing=activation_checkpointing))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("ranks", sorted({max(2, recorded_ranks(case)) for case in CASES}))
def test_reference_under_ddp_and_fsdp(ranks, device):
    cases = [case for case in CASES if max(2, recorded_ranks(case)) == ranks]
    assert on_ranks(replay_each, ranks, cases, ["ddp", "fsdp", "fsdp_full"], device=device) == [len(cases)] * ranks
