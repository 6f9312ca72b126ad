import dataclasses
import importlib.util
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import tiny_config
from torch._dynamo.backends.common import aot_autograd

from dinov2_win.config import build_config, parse_overrides
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.attention import sdpa, why_unusable
from dinov2_win.model.layers import Block
from dinov2_win.model.packing import draw_drop_path_rows, pack, unpack
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.training.accelerators import accelerate, choose_attention, choose_compile, separate_compile_caches
from dinov2_win.weights.backbone import build_on_meta

ARCH = Architecture(16, depth=2, num_heads=2, patch_size=4, image_size=16)
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "ffn", "count"),
    [
        ("small", "mlp", 22_056_576),
        ("base", "mlp", 86_580_480),
        ("large", "mlp", 304_368_640),
        ("giant2", "swiglufused", 1_136_480_768),
    ],
)
def test_the_released_models_parameter_counts(name, ffn, count):
    settings = [
        f"student.arch=vit_{name}",
        f"student.ffn_layer={ffn}",
        "student.patch_size=14",
        "crops.global_crops_size=518",
    ]
    model = build_on_meta(build_config(parse_overrides(settings)).architecture)
    assert sum(weight.numel() for weight in model.parameters()) == count


@pytest.mark.parametrize("activation_checkpointing", [False, True])
@pytest.mark.parametrize("ffn", ["mlp", "swiglu", "identity"])
def test_stochastic_depth_equals_the_plain_formula(ffn, activation_checkpointing):
    torch.manual_seed(0)
    block, layout = Block(dataclasses.replace(ARCH, ffn_layer=ffn)).double(), ((4, 5), (7, 3))
    block.activation_checkpointing = activation_checkpointing
    x = torch.randn(41, 16, dtype=torch.double, requires_grad=True)
    attn_rows, mlp_rows = draw_drop_path_rows(layout, [0.4, 0.4], np.random.default_rng(0), x)
    assert attn_rows.layout == ((2, 5), (4, 3)) and not torch.equal(attn_rows.rows, mlp_rows.rows)

    def gate(subset):  # b / k on the kept sequences, and 0 on the others
        kept = unpack(torch.zeros(41, 1, dtype=torch.double).index_fill(0, subset.rows, 1), layout)
        return pack([part / part.mean() for part in kept])

    expected = x + gate(attn_rows) * block.ls1.gamma * block.attn(block.norm1(x), layout, None)
    expected = expected + gate(mlp_rows) * block.ls2.gamma * block.mlp(block.norm2(expected), None)
    found, inputs = block(x, layout, attn_rows, mlp_rows), [x, *block.parameters()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)))


def test_crops_never_attend_to_each_other():
    model, crops = VisionTransformer(ARCH), [torch.randn(2, 3, 16, 16), torch.randn(3, 3, 8, 8)]
    for together, images in zip(model.encode(crops), crops):
        torch.testing.assert_close(together[-1], model.encode([images[-1:]])[0][0])


def test_a_kernel_is_judged_by_a_real_call(printed):
    assert why_unusable(sdpa, CPU, torch.float32) is None
    assert "differ" in why_unusable(lambda q, k, v: sdpa(k, q, v), CPU, torch.float32)
    assert (
        choose_attention(tiny_config("train.attention=xformers"), CPU, torch.float32) == "sdpa"
    )  # it has no CPU kernel
    assert "Going without xFormers" in printed()


def test_compile_falls_back_without_triton(printed, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not choose_compile(tiny_config("train.steps=5000"), torch.device("cuda"), torch.bfloat16)
    assert "triton-windows" in printed()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_compiled_blocks_give_the_same_gradients(device, printed):
    if not choose_compile(tiny_config("train.compile=true"), torch.device(device), torch.float32):
        pytest.skip("no compiler")
    model, crops = (
        VisionTransformer(ARCH).to(device),
        [torch.randn(4, 3, side, side, device=device) for side in (16, 8)],
    )

    def gradients():
        tokens = model.encode(crops, drop_rates=[0.4, 0.4], rng=np.random.default_rng(0))
        return torch.autograd.grad(sum(x[..., 0].mean() for x in tokens), list(model.blocks.parameters()))

    eager = gradients()
    accelerate(model, "sdpa", activation_checkpointing=True, compiled=True)
    torch.testing.assert_close(gradients(), eager, atol=1e-4, rtol=1e-3)
    assert "Going without" not in printed()


@pytest.fixture
def compile_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return lambda: [Path(os.environ[name]) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]


def test_each_rank_compiles_into_its_own_cache(compile_caches, tmp_path):
    for rank in (0, 1, 1):
        separate_compile_caches(rank)
        assert compile_caches() == [tmp_path / "inductor" / f"rank{rank}", tmp_path / "triton" / f"rank{rank}"]


@pytest.mark.parametrize("failing", [1, 2, 3], ids=["forward", "backward", "recompilation"])
def test_a_compile_failure_falls_back_to_eager(failing, compile_caches, printed, monkeypatch):
    """Dynamo and AOTAutograd are the real ones. Only the code generator is replaced, by one that fails once."""
    caches_seen = []

    def generate(graph, inputs):
        caches_seen.append(compile_caches()[0].name)
        if len(caches_seen) == failing:
            raise PermissionError("the cache is locked")
        return make_boxed_func(graph.forward)

    def gradients():
        outputs = [model.encode([images])[0] for images in crops]
        return torch.autograd.grad(sum(x[..., 0].mean() for x in outputs), list(model.blocks.parameters()))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=aot_autograd(fw_compiler=generate)))
    model = VisionTransformer(ARCH)
    crops = [torch.randn(2, 3, side, side) for side in (16, 8)]
    eager = gradients()
    accelerate(model, "sdpa", activation_checkpointing=False, compiled=True)
    torch.testing.assert_close(gradients(), eager)
    assert printed().count("Going without torch.compile: PermissionError: the cache is locked") == 1
    assert caches_seen == ["rank0"] * failing
