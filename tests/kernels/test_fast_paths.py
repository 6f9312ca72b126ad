"""Each fast path gives the outputs and the gradients of the plain model."""

import copy
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import tiny_config

from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.kernels import cpu_tuning, optimize, replace_layers
from dinov2_win.kernels.attention import KERNELS, sdpa, why_unusable
from dinov2_win.models.architecture import Architecture, HeadShape
from dinov2_win.models.drop_path import draw_branch_scales
from dinov2_win.models.head import DINOHead
from dinov2_win.models.layers import Attention, Block
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.parallel.planner import accelerators
from dinov2_win.parallel.planner.accelerators import choose_attention, clearly_fastest

ARCH = Architecture(embed_dim=16, depth=3, num_heads=2, patch_size=4, image_size=16, num_register_tokens=1)
VARIANTS = {
    "mlp": ARCH,
    "swiglu": dataclasses.replace(ARCH, ffn_layer="swiglu"),
    "rotary": dataclasses.replace(ARCH, rope_base=100.0, key_bias=False),
    "identity": dataclasses.replace(ARCH, ffn_layer="identity"),
    "bare": dataclasses.replace(ARCH, layerscale=None, qkv_bias=False, proj_bias=False, ffn_bias=False),
}
SIZES = [(4, 16), (7, 8)]  # the number and the side of the global crops, and of the local ones
CPU = torch.device("cpu")


def random_model(arch):
    """Fresh weights have zero biases and equal gammas, which would hide mistakes."""
    torch.manual_seed(0)
    model = VisionTransformer(arch)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    model.rescalings = lambda patches: (0.6, patches / 10, 1.7)
    return model


def outputs_and_gradients(model, dtype, drop_rates):
    """Return all tokens, those that training selects, and the gradients of a loss on both."""
    device = model.cls_token.device
    generator = torch.Generator().manual_seed(1)
    crops = [torch.randn(count, 3, side, side, generator=generator).to(device, dtype) for count, side in SIZES]
    masks = (torch.rand(4, 16, generator=generator) < 0.3).to(device)
    outputs = model.encode(crops, masks, drop_rates, np.random.default_rng(0))

    scales = draw_branch_scales([4, 7], drop_rates, np.random.default_rng(1))
    patches = torch.tensor([0, 15, 16, 40, 63], device=device)
    outputs.append(model.transform_and_select(model.prepare_crops(crops, masks), scales, patches))
    # A head on several blocks reads tokens that later blocks must not overwrite.
    outputs += [tokens for own in model.transform_last(model.prepare_crops(crops, masks), scales, 3) for tokens in own]
    loss = sum(tokens.float().sin().mean() for tokens in outputs)
    return outputs, torch.autograd.grad(loss, list(model.parameters()))


@pytest.fixture
def as_at_full_size(monkeypatch):
    """Have small tensors take the paths that only large ones take."""
    monkeypatch.setattr(cpu_tuning, "ONEDNN_MIN_MULTIPLIES", 0)
    monkeypatch.setattr(cpu_tuning, "RECOMPUTE_MIN_BYTES", 0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("drop_rates", [[0, 0, 0], [0.4, 0.4, 0.4], [0, 0.3, 0.6]], ids=str)
@pytest.mark.parametrize("recomputed_blocks", [0, 2, 3])
@pytest.mark.parametrize("tuned_for", ["cpu", "cuda"])
def test_training_paths_equal_the_plain_model(variant, drop_rates, recomputed_blocks, tuned_for, as_at_full_size):
    plain = random_model(VARIANTS[variant])
    fast = copy.deepcopy(plain)
    optimize(fast, tuned_for, recomputed_blocks=recomputed_blocks)

    assert list(fast.state_dict()) == list(plain.state_dict())
    expected = outputs_and_gradients(plain, torch.float32, drop_rates)
    actual = outputs_and_gradients(fast, torch.float32, drop_rates)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("rows", "is_large"), [(8, False), (512, True)])
def test_only_large_products_go_through_onednn(rows, is_large):
    with torch.profiler.profile() as profiler:
        cpu_tuning.onednn_linear(torch.ones(rows, 512), torch.ones(512, 512))
    assert any(event.name == "aten::conv2d" for event in profiler.events()) == is_large


class OtherAttention(Attention):
    def mix(self, x, layout):
        return super().mix(x.tanh(), layout)


@pytest.mark.parametrize(
    ("path", "base", "method"), [("blocks.0", Block, "forward"), ("blocks.0.attn", Attention, "mix")]
)
def test_a_model_that_training_would_change_is_refused(path, base, method):
    model = random_model(ARCH)
    model.get_submodule(path).__class__ = type("Own", (base,), {method: lambda self, x, *_: x})
    with pytest.raises(TypeError, match=f"Own.{method}"):
        optimize(model, "cpu")


@pytest.mark.parametrize("tuned_for", ["cpu", "cuda"])
def test_training_runs_a_familys_own_attention(tuned_for, as_at_full_size):
    plain = random_model(ARCH)
    for block in plain.blocks:
        block.attn.__class__ = OtherAttention
        block.norm2 = torch.nn.RMSNorm(ARCH.embed_dim)
    fast = copy.deepcopy(plain)
    optimize(fast, tuned_for, recomputed_blocks=1)
    expected, actual = (outputs_and_gradients(model, torch.float32, [0.4] * 3) for model in (plain, fast))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("drop_rates", [[0, 0, 0], [0.4, 0.4, 0.4]], ids=str)
@pytest.mark.parametrize("variant", ["swiglu", "rotary"])
def test_packed_attention_equals_the_plain_model(variant, drop_rates):
    plain = random_model(VARIANTS[variant])
    fast = copy.deepcopy(plain).cuda()
    optimize(fast, "cuda", attention="packed", recomputed_blocks=1)
    expected = outputs_and_gradients(plain, torch.float32, drop_rates)
    actual = outputs_and_gradients(fast, torch.float32, drop_rates)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("variant", ["mlp", "swiglu", "rotary"])
def test_the_paths_without_gradients_equal_the_plain_model(variant):
    plain = random_model(VARIANTS[variant])
    fast = copy.deepcopy(plain)
    optimize(fast, "cuda")
    crops = [torch.randn(count, 3, side, side) for count, side in SIZES]
    with_gradients = fast.encode(crops)
    with torch.no_grad():
        torch.testing.assert_close(fast.encode(crops), with_gradients, rtol=0, atol=0)
        torch.testing.assert_close(fast.eval().encode(crops), plain.encode(crops))


def test_a_branch_that_keeps_nothing_gives_its_weights_a_gradient_of_zero():
    model = random_model(ARCH)
    optimize(model, "cuda")
    scales = np.ones((6, 2))
    scales[0] = 0
    (tokens,) = model.transform(model.prepare_crops([torch.randn(2, 3, 16, 16)], None), [scales])
    tokens.sin().sum().backward()
    assert not model.blocks[0].attn.qkv.weight.grad.any()
    assert model.blocks[1].attn.qkv.weight.grad.any()


def test_casts_are_reused_within_a_step_and_not_after_it():
    plain = random_model(ARCH)
    fast = copy.deepcopy(plain)
    caster = optimize(fast, "cuda")
    rates = [0.4] * 3
    expected = outputs_and_gradients(plain, torch.float64, rates)

    with caster.reusing_copies():
        torch.testing.assert_close(outputs_and_gradients(fast, torch.float64, rates), expected)
        for model in (plain, fast):
            model.blocks[0].attn.qkv.weight.data.mul_(2)
        torch.testing.assert_close(outputs_and_gradients(fast, torch.float64, rates), expected)
    changed = outputs_and_gradients(plain, torch.float64, rates)
    torch.testing.assert_close(outputs_and_gradients(fast, torch.float64, rates), changed)
    with caster.reusing_copies():
        torch.testing.assert_close(outputs_and_gradients(fast, torch.float64, rates), changed)


def test_the_fused_prototypes_equal_the_plain_ones():
    def value_and_gradients(head):
        prototypes = head.last_layer()
        return prototypes, torch.autograd.grad(prototypes.sin().sum(), list(head.last_layer.parameters()))

    plain = DINOHead(4, HeadShape(n_prototypes=9, bottleneck_dim=5, nlayers=1, hidden_dim=4))
    plain.last_layer.weight_g.data.normal_()
    fast = copy.deepcopy(plain)
    replace_layers(fast)
    torch.testing.assert_close(value_and_gradients(fast), value_and_gradients(plain))


def test_a_tiny_layerscale_does_not_underflow_in_fp16():
    plain = VisionTransformer(dataclasses.replace(ARCH, layerscale=1e-7))
    fast = copy.deepcopy(plain)
    optimize(fast, "cuda")
    expected = outputs_and_gradients(plain, torch.float16, [0, 0, 0])
    actual = outputs_and_gradients(fast, torch.float16, [0, 0, 0])
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", FeatureKind)
@pytest.mark.parametrize("tuned_for", ["cpu", "cuda"])
@torch.no_grad()
def test_features_equal_the_plain_models(kind, tuned_for, as_at_full_size):
    plain = random_model(ARCH).eval()
    fast = copy.deepcopy(plain)
    optimize(fast, tuned_for)
    images = torch.randn(2, 3, 16, 24)
    torch.testing.assert_close(kind.of(fast, images), kind.of(plain, images))
    torch.testing.assert_close(FeatureKind.CLASS_TOKEN.of(fast, images), plain(images))


@pytest.mark.cuda
@pytest.mark.parametrize("gamma", [1e-5, 0.1, 4.0])
def test_fp16_sums_follow_the_plain_model_at_any_layerscale(gamma):
    """The last layers' outputs are so large that fp16 sums would overflow under the usual boost."""
    plain = random_model(VARIANTS["swiglu"])
    for block in plain.blocks:
        block.mlp.w3.weight.data.mul_(50)  # Times gamma, that is near the most that folded weights can hold.
        block.ls1.gamma.data.fill_(gamma)
        block.ls2.gamma.data.fill_(gamma)
    expected = outputs_and_gradients(plain, torch.float32, [0.4] * 3)[0]
    results = []
    for has_fp16_sums in (False, True):
        fast = copy.deepcopy(plain).cuda()
        optimize(fast, "cuda", attention="packed")
        if has_fp16_sums:
            fast.fit_fp16_sums()
        results.append(outputs_and_gradients(fast, torch.float16, [0.4] * 3)[0])
        torch.testing.assert_close(results[-1], expected, atol=0.02, rtol=0.02, check_device=False, check_dtype=False)
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    assert gamma < 0.1 or not results[0][0].equal(results[1][0])


def test_an_attention_kernel_is_judged_by_a_real_call():
    assert why_unusable(sdpa, CPU, torch.float32) is None
    assert "differ" in why_unusable(lambda qkv, layout: sdpa(qkv.flip(1), layout), CPU, torch.float32)


def test_xformers_gives_way_where_it_has_no_kernel(printed):
    assert choose_attention(tiny_config("train.attention=xformers"), CPU, torch.float32) == "sdpa"
    assert "Going without xFormers" in printed()


@pytest.mark.parametrize(("xformers_seconds", "chosen"), [(1.2, "packed"), (0.95, "packed"), (0.8, "xformers")])
def test_a_kernel_is_taken_only_if_it_is_clearly_faster(xformers_seconds, chosen):
    assert clearly_fastest({"packed": 1.0, "xformers": xformers_seconds}) == chosen


@pytest.mark.cuda
def test_a_working_xformers_is_timed_on_the_runs_crops(monkeypatch):
    """`sdpa` stands in for xFormers, which has no kernels for a simulated card."""
    monkeypatch.setitem(KERNELS, "xformers", sdpa)
    with mock.patch.object(accelerators, "clearly_fastest", wraps=clearly_fastest) as choice:
        chosen = choose_attention(tiny_config(), torch.device("cuda"), torch.float16)
    seconds = choice.call_args.args[0]
    assert {"packed", "xformers"} <= seconds.keys()
    assert chosen == clearly_fastest(seconds)
