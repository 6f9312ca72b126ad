"""A compiled step has the eager one's values and gradients, and a compiler that fails costs nothing but speed."""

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

from dinov2_win.diagnostics.cards import first_gradients
from dinov2_win.distributed.context import DistContext
from dinov2_win.kernels import executor, layer_scale, optimize, residual, rotation
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.parallel.planner.accelerators import choose_compile
from dinov2_win.system import compilation
from dinov2_win.system.compilation import compiling, fusible, fusible_in_place, separate_compile_caches

ARCH = Architecture(embed_dim=16, depth=3, num_heads=2, patch_size=4, image_size=16, ffn_layer="swiglu")


@pytest.fixture
def graphs(compile_caches, monkeypatch):
    """Dynamo and AOTAutograd are the real ones. `graphs.generate` stands in for the code generator."""

    class Graphs(list):
        def generate(self, graph):
            return graph.forward

    def record(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graphs.generate(graph))

    graphs = Graphs()
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    )
    monkeypatch.setattr(compilation._Switch, "has_failed", False)
    for module in (executor, layer_scale, residual, rotation):  # Their functions are to forget earlier tests.
        for name, own in list(vars(module).items()):
            if isinstance(own, compilation.Fusible):
                monkeypatch.setattr(module, name, compilation.Fusible(own.eager, own._overwrites_first))
    return graphs


def gradients(model, images, seed):
    generator = torch.Generator().manual_seed(seed)
    crops = [torch.randn(images, 3, side, side, generator=generator) for side in (16, 8)]
    tokens = model.encode(crops, drop_rates=[0.4, 0.3, 0], rng=np.random.default_rng(seed))
    return torch.autograd.grad(sum(x.sin().mean() for x in tokens), list(model.blocks.parameters()))


def test_compile_falls_back_without_triton(printed, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not choose_compile(tiny_config("train.steps=5000"), torch.device("cuda"), torch.bfloat16)
    assert "Triton is not installed" in printed()


@pytest.mark.parametrize("rope_base", [None, 100.0])
def test_the_same_graphs_serve_any_number_of_rows(rope_base, graphs, printed):
    model = VisionTransformer(dataclasses.replace(ARCH, rope_base=rope_base))
    expected = [gradients(model, images, seed=images) for images in (5, 9)]
    optimize(model, "cuda", recomputed_blocks=1)
    with compiling(True):
        torch.testing.assert_close(gradients(model, 5, seed=5), expected[0])
        count = len(graphs)
        torch.testing.assert_close(gradients(model, 9, seed=9), expected[1])
    assert len(graphs) == count > 4
    assert "Going without" not in printed()


@pytest.mark.parametrize("failing", [1, 3, 5], ids=["first", "a backward pass", "after recomputed blocks"])
def test_a_compiler_that_fails_changes_no_gradient(failing, graphs, printed):
    def generate(graph):
        if len(graphs) == failing:
            raise PermissionError("the cache is locked")
        return graph.forward

    graphs.generate = generate
    model = VisionTransformer(ARCH)
    expected = gradients(model, 4, seed=0)
    optimize(model, "cuda", recomputed_blocks=1)
    with compiling(True):
        torch.testing.assert_close(gradients(model, 4, seed=0), expected)
    assert printed().count("Going without torch.compile: PermissionError: the cache is locked") == 1
    assert len(graphs) == failing


@pytest.mark.parametrize("wrong_graph", [1, 2], ids=["values", "gradients"])
def test_a_kernel_with_wrong_results_is_never_used(wrong_graph, graphs, printed):
    def generate(graph):
        factor = 1.2 if len(graphs) == wrong_graph else 1
        return lambda *inputs: [own * factor if torch.is_tensor(own) else own for own in graph.forward(*inputs)]

    graphs.generate = generate
    x = torch.randn(5, 3, requires_grad=True)
    with compiling(True):
        result = fusible(lambda x: x.sin())(x)
    torch.testing.assert_close((result, *torch.autograd.grad(result.sum(), x)), (x.sin(), x.cos()))
    assert "differs from the eager one" in printed()


def test_a_trial_overwrites_nothing_and_is_repeated_after_an_overflow(graphs):
    calls = []

    def add_one(x):
        if not torch.compiler.is_compiling():
            calls.append("eager")
        x.add_(1)

    add_one = fusible_in_place(add_one)
    x = torch.zeros(4)
    with compiling(True):
        for values in (torch.full((4,), torch.inf), x, x):
            add_one(values)
    assert x.tolist() == [2] * 4
    assert len(calls) == 2 * 2  # Each trial calls it on the values, and on zeros.


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("family", ["dinov2", "dinov3"])
def test_a_whole_compiled_step_has_the_same_gradients(device, family, photos, printed):
    """This takes the real code generator, for the augmentation, the blocks and the losses."""
    settings = ("train.num_workers=0", "train.precision=fp32", "student.drop_path_rate=0.3")
    settings += ("train.centering=sinkhorn_knopp", "crops.local_crops_number=0", f"student.family={family}")
    if not choose_compile(tiny_config("train.compile=true"), torch.device(device), torch.float32):
        pytest.skip("no compiler")
    eager, compiled = (
        first_gradients(
            DistContext(torch.device(device)), tiny_config(*settings, f"train.compile={own}"), 1, str(photos)
        )
        for own in (False, True)
    )
    torch.testing.assert_close(compiled, eager, atol=1e-5, rtol=1e-3)
    assert "Going without torch" not in printed()


@pytest.fixture
def compile_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return lambda: [Path(os.environ[name]) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]


def test_each_rank_compiles_into_its_own_cache(compile_caches, tmp_path):
    for rank in (0, 1, 1):
        separate_compile_caches(rank)
        assert compile_caches() == [tmp_path / "inductor" / f"rank{rank}", tmp_path / "triton" / f"rank{rank}"]


def test_a_kernel_that_loses_a_small_sum_fails_its_trial():
    def accumulate(total, change):
        total += change

    fusible_function = fusible_in_place(accumulate)
    fusible_function._compiled = lambda total, change: None
    with pytest.raises(compilation.WrongResults):
        fusible_function.try_out([torch.ones(4, 4), torch.full((4, 4), 1e-5)])
