"""Each fast path gives the outputs and the gradients of the plain model."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import tiny_config

from dinov2_win.fast_paths import cpu_tuning, optimize_for_inference, optimize_for_training
from dinov2_win.fast_paths.attention import sdpa, why_unusable
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.training.accelerators import choose_attention

ARCH = Architecture(embed_dim=16, depth=3, num_heads=2, patch_size=4, image_size=16, num_register_tokens=1)
VARIANTS = {
    "mlp": ARCH,
    "swiglu": dataclasses.replace(ARCH, ffn_layer="swiglu"),
    "identity": dataclasses.replace(ARCH, ffn_layer="identity"),
    "bare": dataclasses.replace(ARCH, layerscale=None, qkv_bias=False, proj_bias=False, ffn_bias=False),
}
CPU = torch.device("cpu")


def random_model(arch):
    """Fresh weights have zero biases and equal gammas, which would hide mistakes."""
    torch.manual_seed(0)
    model = VisionTransformer(arch)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model


def outputs_and_gradients(model, dtype, drop_rates):
    generator = torch.Generator().manual_seed(1)
    global_crops = torch.randn(4, 3, 16, 16, generator=generator).to(dtype)
    local_crops = torch.randn(7, 3, 8, 8, generator=generator).to(dtype)
    masks = torch.rand(4, 16, generator=generator) < 0.3
    outputs = model.encode([global_crops, local_crops], masks, drop_rates, np.random.default_rng(0))
    loss = sum(tokens.float().sin().mean() for tokens in outputs)
    return outputs, torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture
def as_at_full_size(monkeypatch):
    """Have small tensors take the paths that only large ones take."""
    monkeypatch.setattr(cpu_tuning, "ONEDNN_MIN_MULTIPLIES", 0)
    monkeypatch.setattr(cpu_tuning, "RECOMPUTE_MIN_BYTES", 0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("drop_rates", [[0, 0, 0], [0.4, 0.4, 0.4], [0, 0.3, 0.6]], ids=str)
@pytest.mark.parametrize("activation_checkpointing", [False, True])
@pytest.mark.parametrize("tuned_for", ["cpu", "cuda"])
def test_training_paths_equal_the_plain_model(
    variant, drop_rates, activation_checkpointing, tuned_for, as_at_full_size
):
    plain = random_model(VARIANTS[variant])
    fast = copy.deepcopy(plain)
    optimize_for_training(fast, tuned_for, activation_checkpointing=activation_checkpointing)

    assert list(fast.state_dict()) == list(plain.state_dict())
    expected = outputs_and_gradients(plain, torch.float32, drop_rates)
    actual = outputs_and_gradients(fast, torch.float32, drop_rates)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_a_tiny_layerscale_does_not_underflow_in_fp16():
    plain = VisionTransformer(dataclasses.replace(ARCH, layerscale=1e-7))
    fast = copy.deepcopy(plain)
    optimize_for_training(fast, "cuda")
    expected = outputs_and_gradients(plain, torch.float16, [0, 0, 0])
    actual = outputs_and_gradients(fast, torch.float16, [0, 0, 0])
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("method", ["forward", "patch_features", "class_attention"])
def test_inference_paths_equal_the_plain_model(method, as_at_full_size):
    plain = random_model(ARCH)
    fast = copy.deepcopy(plain)
    optimize_for_inference(fast, "cpu")
    images = torch.randn(2, 3, 16, 24)
    torch.testing.assert_close(getattr(fast, method)(images), getattr(plain, method)(images))


def test_an_attention_kernel_is_judged_by_a_real_call():
    assert why_unusable(sdpa, CPU, torch.float32) is None
    assert "differ" in why_unusable(lambda q, k, v: sdpa(k, q, v), CPU, torch.float32)


def test_xformers_gives_way_where_it_has_no_kernel(printed):
    assert choose_attention(tiny_config("train.attention=xformers"), CPU, torch.float32) == "sdpa"
    assert "Going without xFormers" in printed()
