"""The plain model."""

import dataclasses

import numpy as np
import pytest
import torch

import dinov2_win
from dinov2_win.config import build_config, parse_overrides
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.drop_path import block_drop_rates, draw_branch_scales
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.storage.backbone import build_on_meta

ARCH = Architecture(embed_dim=64, depth=2, num_heads=1, patch_size=4, image_size=16, num_register_tokens=1)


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


@pytest.mark.parametrize("ffn", ["mlp", "swiglu", "identity"])
@pytest.mark.parametrize("layerscale", [0.5, None])
def test_forward_hooks_fire_on_every_module_of_a_loaded_backbone(ffn, layerscale):
    arch = dataclasses.replace(ARCH, ffn_layer=ffn, layerscale=layerscale)
    torch.save(VisionTransformer(arch).state_dict(), "weights.pth")
    model = dinov2_win.load_backbone("weights.pth")
    outputs = {}
    for module in model.modules():
        module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))

    model(torch.randn(3, 3, 16, 16))

    assert [name for name, module in model.named_modules() if module not in outputs] == []
    assert outputs[model.blocks[0]].shape == (3, 1 + 1 + 16, 64)


def test_all_methods_show_the_same_tokens():
    model = VisionTransformer(ARCH)
    images = torch.randn(2, 3, 16, 24)
    [tokens] = model.encode([images])
    torch.testing.assert_close(model(images), tokens[:, 0])
    torch.testing.assert_close(model.patch_features(images), tokens[:, 2:].unflatten(1, (4, 6)))
    torch.testing.assert_close(model.last_layers(images, 2)[-1], tokens)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_model_computes_in_its_inputs_dtype(dtype):
    assert VisionTransformer(ARCH)(torch.randn(1, 3, 16, 16, dtype=dtype)).dtype == dtype


def test_sides_that_are_no_multiple_of_the_patch_size_are_refused():
    with pytest.raises(ValueError, match="multiples of the patch size 4"):
        VisionTransformer(ARCH)(torch.randn(1, 3, 16, 18))


def test_stochastic_depth_keeps_an_exact_share_and_the_mean():
    rates = block_drop_rates(0.4, depth=2, uniform=False)
    of_ten, of_one = draw_branch_scales([10, 1], rates, np.random.default_rng(0))
    assert (of_ten > 0).sum(1).tolist() == [10, 10, 6, 6]
    assert (of_one == 1).all()  # a branch keeps at least one sequence
    assert (of_ten[2] != of_ten[3]).any()
    np.testing.assert_allclose(of_ten.mean(1), 1)
