"""Weights go to and come from the original, timm and transformers, and training continues from them."""

import dataclasses
import functools
import http.server
import os
import re
import runpy
import threading
from pathlib import Path

import pytest
import torch
from helpers import command_here, saved_tensors, train_here

import dinov2_win
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.storage.backbone import BackboneWeights, build_on_meta
from dinov2_win.storage.exports.writing import export
from dinov2_win.storage.reading import read_weights

PLAIN = Architecture(embed_dim=64, depth=4, num_heads=1, patch_size=14, image_size=56)
REGISTERS = dataclasses.replace(PLAIN, num_register_tokens=4, interpolate_offset=0.0, interpolate_antialias=True)
ARCHITECTURES = {
    "mlp": PLAIN,
    "registers": REGISTERS,
    "swiglu": dataclasses.replace(PLAIN, embed_dim=1024, depth=1, num_heads=16, ffn_layer="swiglu"),
    "odd": Architecture(
        embed_dim=40,
        depth=2,
        num_heads=4,
        patch_size=7,
        image_size=28,
        in_chans=5,
        ffn_layer="swiglu",
        layerscale=None,
        qkv_bias=False,
        ffn_bias=False,
        num_register_tokens=2,
    ),
}


def random_backbone(arch):
    """Return weights in which every tensor has a visible effect on the features."""
    torch.manual_seed(0)
    tensors = {}
    for name, template in build_on_meta(arch).state_dict().items():
        tensors[name] = torch.randn(template.shape) / template.shape[-1] ** 0.5
        if "norm" in name or "gamma" in name:
            tensors[name] += 1
    return BackboneWeights(arch, Preprocessing.usual(arch.image_size, arch.patch_size, arch.in_chans), tensors)


def with_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def in_chunks_of_two_blocks(tensors):
    """Rename "blocks.3" to "blocks.1.3", as the original does under FSDP."""

    def add_chunk(match):
        block = int(match[1])
        return f"blocks.{block // 2}.{block}"

    return {re.sub(r"blocks\.(\d)", add_chunk, name): tensor for name, tensor in tensors.items()}


def assert_same_features(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["hub", "timm", "hf"])
@pytest.mark.parametrize("arch_name", ARCHITECTURES)
def test_exports_load_strictly_give_our_features_and_read_back(arch_name, layout, tmp_path):
    backbone = random_backbone(ARCHITECTURES[arch_name])
    export(backbone, "hub", tmp_path)

    command_here("export", "--weights", tmp_path, "--format", layout, "--output-dir", "out", "--image-size", 84)
    example = runpy.run_path("out/example.py")

    images = example["images"]
    assert images.shape[2:] == (84, 84)
    with torch.no_grad():
        expected = backbone.build()(images)
        assert_same_features(example["features"], expected)
        assert_same_features(dinov2_win.load_backbone("out")(images), expected)
    if layout == "hf":  # The other two loaders are always strict.
        model_class = type(example["model"])
        _, problems = model_class.from_pretrained("out", output_loading_info=True)
        assert not any(problems.values())


@pytest.mark.parametrize("layout", ["timm", "hf"])
@pytest.mark.parametrize("arch_name", ["mlp", "registers", "swiglu"])
def test_state_dicts_that_timm_and_transformers_saved_load(arch_name, layout):
    backbone = random_backbone(ARCHITECTURES[arch_name])
    Path("export").mkdir()
    export(backbone, layout, Path("export").resolve())
    example = runpy.run_path("export/example.py")
    torch.save(example["model"].state_dict(), "saved.pth")

    model = dinov2_win.load_backbone("saved.pth")

    assert model.arch == backbone.arch
    assert_same_features(model(example["images"]), example["features"])


@pytest.mark.parametrize("kind", ["released model", "teacher", "teacher in chunks", "training checkpoint"])
@pytest.mark.parametrize("arch", [PLAIN, REGISTERS], ids=["plain", "registers"])
def test_the_originals_files_load(arch, kind):
    backbone = random_backbone(arch)
    teacher = with_prefix("backbone.", backbone.tensors) | {"dino_head.mlp.0.bias": torch.ones(1)}
    student = {name: -tensor for name, tensor in teacher.items()}
    both = with_prefix("teacher.", teacher) | with_prefix("student.", student)
    contents = {
        "released model": backbone.tensors,
        "teacher": {"teacher": teacher},
        "teacher in chunks": {"teacher": in_chunks_of_two_blocks(teacher)},
        "training checkpoint": {"model": both, "iteration": 3},
    }
    torch.save(contents[kind], "weights.pth")

    loaded = read_weights("weights.pth")

    assert loaded.arch == arch
    assert loaded.digest() == backbone.digest()


def test_missing_and_unused_tensors_are_named():
    tensors = random_backbone(PLAIN).tensors
    tensors["extra.weight"] = tensors.pop("blocks.2.ls1.gamma")
    torch.save(tensors, "weights.pth")

    with pytest.raises(UserError, match=r"(?s)Missing: blocks.2.ls1.gamma.*Unused: extra.weight"):
        read_weights("weights.pth")


class MakesAFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_runs_no_code():
    torch.save({"teacher": MakesAFolderWhenUnpickled()}, "code.pth")

    with pytest.raises(UserError, match="would run code"):
        read_weights("code.pth")
    assert not Path("ran").exists()


def test_a_text_file_is_refused():
    Path("text.pth").write_text("not weights")
    with pytest.raises(UserError, match="not a weights file"):
        read_weights("text.pth")


def test_a_mistyped_model_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean"):
        read_weights("dinov2_vit14")


def test_weights_from_a_url_are_downloaded_once(tmp_path):
    backbone = random_backbone(PLAIN)
    torch.save(backbone.tensors, "weights.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()  # It answers only one request.
        url = f"http://127.0.0.1:{server.server_port}/weights.pth"
        downloaded = read_weights(url)
        cached = read_weights(url)

    assert downloaded.digest() == backbone.digest()
    assert cached.digest() == backbone.digest()


def test_a_run_its_checkpoint_and_its_teacher_file_are_the_same_weights(finished_run):
    from_run = read_weights(str(finished_run))
    assert from_run.arch.num_heads == 2
    assert from_run.preprocessing.image_size == 16
    assert from_run.preprocessing.crop_fraction == 1

    for path in ("checkpoints/step_0000008", "teacher_checkpoint.pth"):
        from_path = read_weights(str(finished_run / path))
        assert from_path.digest() == from_run.digest()
        assert from_path.arch == from_run.arch


@pytest.mark.parametrize(
    "option", ["--init=start.pth", "student.pretrained_weights=start.pth", "MODEL.WEIGHTS=start.pth"]
)
def test_continuing_takes_the_files_architecture_and_may_freeze_it(option, photos):
    backbone = random_backbone(REGISTERS)
    torch.save(backbone.tensors, "start.pth")
    settings = (option, "crops.global_crops_size=28", "crops.local_crops_size=14", "optim.freeze_backbone_epochs=50")

    # In the first half of the run, only the heads learn.
    assert "student.embed_dim=64" in train_here(photos, "run", *settings, "--stop-at", 4)
    halfway = saved_tensors("run")
    for name, tensor in backbone.resized(28).tensors.items():
        assert torch.equal(halfway[f"student.backbone.{name}"], tensor)
        assert torch.equal(halfway[f"teacher.backbone.{name}"], tensor)
    assert not torch.equal(halfway["student.dino_head.mlp.0.weight"], halfway["teacher.dino_head.mlp.0.weight"])

    os.remove("start.pth")  # A resume does not need it.
    train_here(photos, "run", *settings)
    assert not torch.equal(saved_tensors("run")["student.backbone.norm.weight"], backbone.tensors["norm.weight"])


def test_the_command_line_cannot_contradict_initial_weights(photos, finished_run):
    assert "student.depth=2" in train_here(photos, "run", "--init", finished_run, "student.depth=3", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(518, 518), (224, 224), (140, 336)])
def test_the_released_small_model_gives_the_features_of_transformers(size):
    from transformers import AutoModel

    # transformers resizes positions to a target size, which is an offset of 0. At 518 pixels nothing is resized.
    arch_overrides = {} if size == (518, 518) else {"interpolate_offset": 0.0}
    model = read_weights("dinov2_vits14", arch_overrides).build()
    reference = AutoModel.from_pretrained("facebook/dinov2-small")
    images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))

    with torch.no_grad():
        expected = reference(images).last_hidden_state
        class_token = model(images)[:, None]
        patch_tokens = model.patch_features(images).flatten(1, 2)
    tokens = torch.cat([class_token, patch_tokens], dim=1)

    print(f"largest difference: {(tokens - expected).abs().max():.1e}")
    assert_same_features(tokens, expected)
