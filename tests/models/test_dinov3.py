"""DINOv3's files give the features of transformers and of timm, and so do our exports."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from dinov3_models import as_meta_saves_it, of_timm, of_transformers
from helpers import command_here, picture
from safetensors.torch import save_file
from transformers import AutoImageProcessor, AutoModel

from dinov2_win import load_backbone
from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.rotary import rotation_tables
from dinov2_win.storage.reading import read_weights

IMAGES = torch.randn(2, 3, 48, 80, generator=torch.Generator().manual_seed(1))
MASKS = torch.rand(2, 15, generator=torch.Generator().manual_seed(2)) < 0.3
BOTH_KINDS = pytest.mark.parametrize("is_gated", [False, True], ids=["mlp", "swiglu"])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def tokens_of(weights, images=IMAGES, masks=None):
    return load_backbone(weights).encode([images], masks)[0]


def save(model, layout):
    if layout == "hf":
        model.save_pretrained("hf")
        return "hf"
    if layout == "live":
        torch.save(model.state_dict(), "live.pth")
        return "live.pth"
    torch.save(as_meta_saves_it(model), "meta.pth")
    return "meta.pth"


def test_the_angles_on_a_small_grid():
    arch = Architecture(8, depth=1, num_heads=1, patch_size=16, image_size=32, rope_base=100)
    sines = rotation_tables(arch, 2, 3, (1.0,))[0, :, 1]
    first = np.array([0, -0.30902, 0.86603, -0.40674])
    np.testing.assert_allclose(sines[[0, 1, -1]], [0 * first, first, -first], atol=1e-5)


@BOTH_KINDS
@pytest.mark.parametrize("layout", ["hf", "live", "meta"])
def test_features_equal_those_of_transformers(layout, is_gated):
    model = of_transformers(is_gated)
    weights = save(model, layout)
    assert_same(tokens_of(weights), model(IMAGES).last_hidden_state)
    assert_same(tokens_of(weights, masks=MASKS), model(IMAGES, bool_masked_pos=MASKS).last_hidden_state)


@BOTH_KINDS
@pytest.mark.parametrize("suffix", ["", "_qkvb"])
def test_features_equal_those_of_timm(suffix, is_gated):
    model = of_timm(is_gated, suffix)
    save_file(model.state_dict(), "model.safetensors")
    statistics = {"mean": [0.43, 0.411, 0.296], "std": [0.213, 0.156, 0.143]}
    config = {"architecture": model.pretrained_cfg["architecture"], "pretrained_cfg": statistics}
    Path("config.json").write_text(json.dumps(config))
    assert_same(tokens_of("."), model.forward_features(IMAGES))
    assert read_weights(".").preprocessing.mean == statistics["mean"]
    assert read_weights(".").arch.qkv_bias  # which Meta's code expects of an export


def test_rescaled_coordinates_equal_those_of_transformers_in_training():
    model = of_transformers()
    ours = load_backbone(save(model, "hf"))
    torch.manual_seed(3)
    factor = torch.empty(1).uniform_(-math.log(2), math.log(2)).exp().item()
    ours.rescalings = lambda patches: (factor, factor)
    torch.manual_seed(3)
    assert_same(ours.encode([IMAGES])[0], model.train()(IMAGES).last_hidden_state)


def test_a_loaded_model_can_be_exported_as_one_graph():
    model = load_backbone(save(of_transformers(), "hf"))
    assert_same(torch.export.export(model, (IMAGES,), strict=True).module()(IMAGES), model(IMAGES))


def test_a_block_alone_refuses_tokens_without_their_positions():
    model = load_backbone(save(of_transformers(), "hf"))
    with pytest.raises(TypeError, match="positions"):
        model.blocks[0](model.prepare_tokens(IMAGES))


def test_the_class_tokens_attention_is_that_of_transformers():
    model = of_transformers(attn_implementation="eager")
    expected = model(IMAGES, output_attentions=True).attentions[-1][:, :, 0, 5:]
    assert_same(load_backbone(save(model, "hf")).class_attention(IMAGES), expected)


@pytest.mark.parametrize("settings", [{}, {"is_gated": True, "intermediate_size": 300}, {"num_register_tokens": 0}])
def test_exports_give_the_same_features_in_their_libraries(settings):
    model = of_transformers(**settings)
    expected = model(IMAGES).last_hidden_state
    save(model, "hf")
    for layout in ("hf", "timm", "hub"):
        command_here("export", "--weights", "hf", "--format", layout, "--output-dir", f"to_{layout}")
        assert_same(tokens_of(f"to_{layout}"), expected)
        assert "ai.meta.com" in Path(f"to_{layout}/NOTICE_dinov3.txt").read_text()
        assert read_weights(f"to_{layout}").licenses == ["dinov3"]
    assert_same(AutoModel.from_pretrained("to_hf")(IMAGES).last_hidden_state, expected)
    assert_same(timm.create_model("local-dir:to_timm", pretrained=True).eval()(IMAGES), expected[:, 0])
    image = picture(0, (48, 48))
    prepared = AutoImageProcessor.from_pretrained("to_hf")(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(prepared, load_backbone("hf").preprocess(image), atol=0.05, rtol=0)


@BOTH_KINDS
def test_an_export_for_metas_code_has_its_tensors_and_masks_that_keep_learned_biases(is_gated):
    theirs = as_meta_saves_it(of_transformers(is_gated))
    torch.save(theirs, "meta.pth")
    command_here("export", "--weights", "meta.pth", "--format", "hub", "--output-dir", "hub")
    theirs |= {name[:-5]: theirs[name[:-5]] * mask for name, mask in theirs.items() if name.endswith("bias_mask")}
    torch.testing.assert_close(dict(torch.load("hub/backbone.pth")), theirs, rtol=0.003, atol=0, check_dtype=False)


def test_biases_and_masks_that_are_all_zero_are_read_as_the_releases_have_them():
    model = of_transformers(query_bias=True)
    tensors = as_meta_saves_it(model)
    torch.save({name: own * 0 if name.endswith("bias_mask") else own for name, own in tensors.items()}, "meta.pth")
    backbone = read_weights("meta.pth")
    assert not backbone.tensors["blocks.0.attn.qkv.bias"].any()
    assert (backbone.arch.key_bias, backbone.arch.norm_eps) == (False, 1e-5)


def test_a_teacher_of_metas_trainer_keeps_its_key_bias_and_leaves_its_heads():
    model = of_transformers(key_bias=True, layer_norm_eps=1e-6)
    tensors = {f"backbone.{name}": own for name, own in as_meta_saves_it(model).items() if "bias_mask" not in name}
    for index, layer in enumerate(model.model.layer):
        tensors[f"backbone.blocks.{index}.attn.qkv.bias"][128:256] = layer.attention.k_proj.bias.data
    torch.save({"teacher": tensors | {"dino_head.last_layer.weight": torch.ones(8, 4)}}, "teacher.pth")
    assert_same(tokens_of("teacher.pth"), model(IMAGES).last_hidden_state)
    assert not read_weights("teacher.pth").heads
    assert read_weights("teacher.pth", {"norm_eps": 1e-5}).arch.norm_eps == 1e-5


@pytest.mark.parametrize(("name", "red_mean"), [("x_sat493m-0.pth", 0.430), ("x_lvd1689m-0.pth", 0.485)])
def test_a_files_name_tells_its_normalization_and_its_periods_its_heads(name, red_mean, printed):
    tensors = as_meta_saves_it(of_transformers(num_attention_heads=1))
    torch.save(tensors | {"local_cls_norm.weight": torch.ones(128), "local_cls_norm.bias": torch.ones(128)}, name)
    backbone = read_weights(name)
    assert (backbone.preprocessing.mean[0], backbone.arch.num_heads) == (red_mean, 1)
    assert "local_cls_norm" in printed()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rope_embed.periods": 10 ** (torch.arange(16) / 16)}, "periods"),
        ({"cls_norm.weight": torch.ones(128)}, "cls_norm"),
        ({"blocks.1.attn.q_norm.weight": torch.ones(64)}, "Unused: blocks.1.attn.q_norm"),
        ({"stages.0.0.gamma": torch.ones(1)}, "ConvNeXt"),
    ],
)
def test_another_model_is_refused(change, words):
    torch.save(as_meta_saves_it(of_transformers()) | change, "other.pth")
    with pytest.raises(UserError, match=words):
        read_weights("other.pth")


def test_a_gate_without_its_activation_is_refused():
    with pytest.raises(UserError, match="silu"):
        read_weights(save(of_transformers(is_gated=True, hidden_act="gelu"), "hf"))


@pytest.mark.parametrize("name", ["dinov3_convnext_tiny", "facebook/dinov3-convnext-tiny-pretrain-lvd1689m"])
def test_the_convnexts_are_refused_by_name(name):
    with pytest.raises(UserError, match="ConvNeXt"):
        read_weights(name)
