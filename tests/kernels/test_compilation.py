"""Compiled blocks give the plain gradients, and a compiler that fails costs nothing but speed."""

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

from dinov2_win.kernels import optimize_for_training
from dinov2_win.kernels.attention import KERNELS
from dinov2_win.kernels.compilation import compile_with_own_cache, separate_compile_caches
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.parallel.planner.accelerators import choose_compile

ARCH = Architecture(embed_dim=16, depth=2, num_heads=2, patch_size=4, image_size=16)


def test_compile_falls_back_without_triton(printed, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not choose_compile(tiny_config("train.steps=5000"), torch.device("cuda"), torch.bfloat16)
    assert "Triton is not installed" in printed()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_compiled_blocks_give_the_same_gradients(device, printed):
    if not choose_compile(tiny_config("train.compile=true"), torch.device(device), torch.float32):
        pytest.skip("no compiler")
    model = VisionTransformer(ARCH).to(device)
    crops = [torch.randn(4, 3, side, side, device=device) for side in (16, 8)]

    def gradients():
        tokens = model.encode(crops, drop_rates=[0.4, 0.4], rng=np.random.default_rng(0))
        return torch.autograd.grad(sum(x[..., 0].mean() for x in tokens), list(model.blocks.parameters()))

    eager = gradients()
    optimize_for_training(model, device, recomputed_blocks=2, compile_blocks=True)
    torch.testing.assert_close(gradients(), eager, atol=1e-4, rtol=1e-3)
    assert "Going without" not in printed()


@pytest.mark.parametrize(
    ("ffn_layer", "drop_rate", "recomputed_blocks", "dtype"),
    [("swiglu", 0.4, 0, torch.bfloat16), ("mlp", 0.0, 1, torch.float16)],
)
def test_a_block_is_one_graph_for_every_step(
    ffn_layer, drop_rate, recomputed_blocks, dtype, compile_caches, monkeypatch
):
    """With `fullgraph`, Dynamo raises at a graph break. Only the code generator is left out."""
    graphs = []

    def generate(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    def gradients(seed):
        tokens = model.encode(crops, drop_rates=[drop_rate] * 2, rng=np.random.default_rng(seed))
        grads = torch.autograd.grad(sum(x.float().sin().sum() for x in tokens), list(model.blocks.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    torch.manual_seed(0)
    torch.compiler.reset()
    compiler = partial(torch.compile, fullgraph=True, backend=aot_autograd(fw_compiler=generate))
    monkeypatch.setattr(torch, "compile", compiler)
    model = VisionTransformer(dataclasses.replace(ARCH, ffn_layer=ffn_layer))
    crops = [torch.randn(4, 3, side, side, dtype=dtype) for side in (16, 8)]
    eager = [gradients(seed) for seed in range(2)]

    optimize_for_training(model, "cuda", recomputed_blocks=recomputed_blocks)
    block = model.blocks[0]
    block.attention_kernel = KERNELS["packed"]
    block.forward = compile_with_own_cache(block.forward)
    for seed, expected in enumerate(eager):
        assert (gradients(seed) - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
    assert len(graphs) == 2  # forward and backward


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
    optimize_for_training(model, "cpu", compile_blocks=True)
    torch.testing.assert_close(gradients(), eager)
    assert printed().count("Going without torch.compile: PermissionError: the cache is locked") == 1
    assert caches_seen == ["rank0"] * failing
