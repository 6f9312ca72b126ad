"""Adapters and frozen blocks train what ExPLoRA trains, and nothing else."""

import pytest
import torch
from stages import first_step, next_micro_batches, stage_settings, whole_state

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
from dinov2_win.methods.adaptation import adapt_student
from dinov2_win.storage.backbone import build_on_meta
from dinov2_win.storage.reading import read_weights
from dinov2_win.training import train_state

QKV = "backbone.blocks.0.attn.qkv"


def take_steps(train_step, photos, count):
    for _ in range(count):
        train_step(next_micro_batches(train_step, photos))


def result(train_step):
    return train_state.gather_teacher(train_step, run_id="").backbone


def test_vit_large_trains_as_many_values_as_published():
    config = build_config(read_settings(find_config("lora")), parse_overrides(["student.arch=vit_large"]))
    vit = build_on_meta(config.architecture)
    adapt_student(vit, config)
    trained = sum(weight.numel() for weight in vit.parameters() if weight.requires_grad)
    assert trained - vit.mask_token.numel() == 18_723_840


def test_at_step_0_the_model_is_the_one_that_it_started_from_at_any_size(finished_run):
    train_step = first_step(*stage_settings("adapters", finished_run), "crops.global_crops_size=8")
    torch.testing.assert_close(result(train_step).tensors, read_weights(str(finished_run)).tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "also_changed"),
    [("adapters", ("blocks.0.norm", "blocks.0.attn.qkv.weight", "mask_token")), ("last block", ())],
)
def test_frozen_weights_stay_and_exist_once(photos, finished_run, stage, also_changed):
    train_step = first_step(*stage_settings(stage, finished_run))
    take_steps(train_step, photos, 3)
    start = read_weights(str(finished_run)).tensors
    end = result(train_step).tensors
    changed = {name for name in start if not end[name].equal(start[name])}
    assert changed == {name for name in start if name.startswith(("blocks.1.", "norm.", *also_changed))}
    keys = slice(32, 64)
    assert end["blocks.0.attn.qkv.weight"][keys].equal(start["blocks.0.attn.qkv.weight"][keys])

    method = train_step.method
    train_step.forward_backward(train_step.regroup(next_micro_batches(train_step, photos)))
    stored = whole_state(train_step)
    frozen = method.student.tensors.keys() - method.student.trained_params.keys()
    assert f"{QKV}.weight" in frozen
    for name in frozen:
        assert method.student.tensors[name].grad is None
        assert method.networks["teacher"].tensors[name] is method.student.tensors[name]
        assert [key for key in stored if key.endswith(f".{name}")] == [f"teacher.{name}"]


def test_the_teachers_adapted_rows_follow_the_students_merged_ones(photos, finished_run):
    train_step = first_step(*stage_settings("adapters", finished_run))
    student = train_step.method.student.tensors
    expected = student[f"{QKV}.weight"].double()
    for _ in range(5):
        momentum = train_step(next_micro_batches(train_step, photos))["mom"]
        queries, values = 2 * student[f"{QKV}.adapter.up"].double() @ student[f"{QKV}.adapter.down"].double()
        merged = student[f"{QKV}.weight"] + torch.cat([queries, torch.zeros_like(queries), values])
        expected = momentum * expected + (1 - momentum) * merged.detach()

    actual = result(train_step).tensors["blocks.0.attn.qkv.weight"]
    assert (actual - student[f"{QKV}.weight"]).abs().max() > 1e-4
    torch.testing.assert_close(actual.double(), expected, atol=1e-7, rtol=0)

    images = torch.randn(2, 3, 16, 16)
    (tokens,) = train_step.method.networks["teacher"].module.backbone.encode([images])
    torch.testing.assert_close(result(train_step).build()(images), tokens[:, 0])


@pytest.mark.parametrize("recomputed_blocks", [0, 2])
def test_the_fast_path_takes_the_gradients_that_autograd_does(photos, finished_run, recomputed_blocks):
    train_step = first_step(*stage_settings("adapters", finished_run), recomputed_blocks=recomputed_blocks)
    take_steps(train_step, photos, 3)
    fast = train_step.method.student.module
    plain = train_step.method.fresh_student()
    plain.load_state_dict(fast.state_dict())
    images = torch.randn(3, 3, 16, 16)
    direction = torch.randn(32)

    def gradients(network):
        (tokens,) = network.backbone.encode([images], masks=torch.eye(3, 16, dtype=torch.bool))
        trained = [weight for weight in network.backbone.parameters() if weight.requires_grad]
        return torch.autograd.grad((tokens @ direction).square().mean(), trained)

    assert all(gradient.abs().max() > 0 for gradient in gradients(plain))
    torch.testing.assert_close(gradients(fast), gradients(plain), atol=1e-5, rtol=1e-3)


def test_the_first_layer_is_trained_when_the_channels_change(photos, finished_run):
    train_step = first_step(*stage_settings("last block", finished_run), "student.in_chans=1")
    take_steps(train_step, photos, 2)
    trained = train_step.method.student.trained_params
    assert "backbone.patch_embed.proj.weight" in trained
    assert f"{QKV}.weight" not in trained
