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
from helpers import here, saved_tensors, train_here

import dinov2_win
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.model.architecture import Architecture
from dinov2_win.weights.backbone import BackboneWeights, build_on_meta
from dinov2_win.weights.reading import read_weights
from dinov2_win.weights.writing import export

PLAIN = Architecture(64, depth=4, num_heads=1, patch_size=14, image_size=56)
REGISTERS = dataclasses.replace(PLAIN, num_register_tokens=4, interpolate_offset=0.0, interpolate_antialias=True)
MODELS = {
    "mlp": PLAIN,
    "registers": REGISTERS,
    "swiglu": dataclasses.replace(PLAIN, embed_dim=1024, depth=1, num_heads=16, ffn_layer="swiglu"),
    "odd": Architecture(40, 2, 4, 7, 28, 5, "swiglu", None, qkv_bias=False, ffn_bias=False, num_register_tokens=2),
}


def random_backbone(arch):
    torch.manual_seed(0)
    tensors = {name: torch.randn(x.shape) / x.shape[-1] ** 0.5 for name, x in build_on_meta(arch).state_dict().items()}
    tensors = {name: x + ("norm" in name or "gamma" in name) for name, x in tensors.items()}
    return BackboneWeights(arch, Preprocessing.usual(arch.image_size, arch.patch_size, arch.in_chans), tensors)


@pytest.mark.parametrize("layout", ["hub", "timm", "hf"])
@pytest.mark.parametrize("model", MODELS)
def test_exports_load_strictly_give_our_features_and_read_back(model, layout, tmp_path):
    backbone = random_backbone(MODELS[model])
    export(backbone, "hub", tmp_path)
    here("export", "--weights", tmp_path, "--format", layout, "--output-dir", "out", "--image-size", 84)
    example = runpy.run_path("out/example.py")
    images, theirs = example["images"], example["model"]
    assert images.shape[2:] == (84, 84)
    with torch.no_grad():
        expected = backbone.build()(images)
        torch.testing.assert_close(example["features"], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(dinov2_win.load_backbone("out")(images), expected, atol=1e-4, rtol=0)
    if layout == "hf":  # timm and we are always strict
        assert not any(type(theirs).from_pretrained("out", output_loading_info=True)[1].values())


@pytest.mark.parametrize("model", ["mlp", "registers", "swiglu"])
def test_files_that_timm_and_transformers_saved_themselves(model, tmp_path):
    backbone = random_backbone(MODELS[model])
    for layout in ("timm", "hf"):
        (tmp_path / layout).mkdir()
        export(backbone, layout, tmp_path / layout)
        example = runpy.run_path(f"{layout}/example.py")
        torch.save(example["model"].state_dict(), "theirs.pth")
        found = dinov2_win.load_backbone("theirs.pth")
        assert found.arch == backbone.arch
        torch.testing.assert_close(found(example["images"]), example["features"], atol=1e-4, rtol=0)


def chunked(tensors):
    return {
        re.sub(r"blocks\.(\d)", lambda m: f"blocks.{int(m[1]) // 2}.{m[1]}", name): x for name, x in tensors.items()
    }


@pytest.mark.parametrize("arch", [PLAIN, REGISTERS], ids=["plain", "registers"])
def test_the_originals_files(arch):
    backbone = random_backbone(arch)
    teacher = {f"backbone.{name}": x for name, x in backbone.tensors.items()} | {"dino_head.mlp.0.bias": torch.ones(1)}
    both = {f"teacher.{name}": x for name, x in teacher.items()} | {
        f"student.{name}": -x for name, x in teacher.items()
    }
    for content in (
        backbone.tensors,
        {"teacher": teacher},
        {"teacher": chunked(teacher)},
        {"model": both, "iteration": 3},
    ):
        torch.save(content, "weights.pth")
        found = read_weights("weights.pth")
        assert (found.arch, found.digest()) == (arch, backbone.digest())


def test_a_tensor_unfilled_or_unused_is_named():
    tensors = random_backbone(PLAIN).tensors
    tensors["extra.weight"] = tensors.pop("blocks.2.ls1.gamma")
    torch.save(tensors, "weights.pth")
    with pytest.raises(UserError, match=r"(?s)Missing: blocks.2.ls1.gamma.*Unused: extra.weight"):
        read_weights("weights.pth")


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_runs_no_code_and_names_other_trouble():
    torch.save({"teacher": RunsCode()}, "code.pth")
    Path("text.pth").write_text("not weights")
    for name, message in {
        "code.pth": "would run code",
        "text.pth": "not a weights file",
        "dinov2_vit14": "Did you mean",
    }.items():
        with pytest.raises(UserError, match=message):
            read_weights(name)
    assert not Path("ran").exists()


def test_weights_from_a_url(tmp_path):
    backbone = random_backbone(PLAIN)
    torch.save(backbone.tensors, "weights.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for _ in range(2):  # the second time from the cache
            assert read_weights(f"http://127.0.0.1:{server.server_port}/weights.pth").digest() == backbone.digest()


def test_a_run_its_checkpoint_and_its_teacher_file_are_the_same_weights(finished_run):
    found = [
        read_weights(str(finished_run / part)) for part in ("", "checkpoints/step_0000008", "teacher_checkpoint.pth")
    ]
    assert len({(backbone.digest(), backbone.arch) for backbone in found}) == 1
    assert (found[0].arch.num_heads, found[0].preprocessing.image_size, found[0].preprocessing.crop_fraction) == (
        2,
        16,
        1,
    )


@pytest.mark.parametrize(
    "option", ["--init=start.pth", "student.pretrained_weights=start.pth", "MODEL.WEIGHTS=start.pth"]
)
def test_continuing_takes_the_files_architecture_and_may_freeze_it(option, photos):
    backbone = random_backbone(REGISTERS)
    torch.save(backbone.tensors, "start.pth")
    settings = (option, "crops.global_crops_size=28", "crops.local_crops_size=14", "optim.freeze_backbone_epochs=50")
    assert "student.embed_dim=64" in train_here(photos, "run", *settings, "--stop-at", 4)
    frozen = saved_tensors("run")
    for name, tensor in backbone.resized(28).tensors.items():
        assert torch.equal(frozen[f"student.backbone.{name}"], tensor) and torch.equal(
            frozen[f"teacher.backbone.{name}"], tensor
        )
    assert not torch.equal(frozen["student.dino_head.mlp.0.weight"], frozen["teacher.dino_head.mlp.0.weight"])
    os.remove("start.pth")  # a resume does not need it
    train_here(photos, "run", *settings)
    assert not torch.equal(saved_tensors("run")["student.backbone.norm.weight"], backbone.tensors["norm.weight"])


def test_the_command_line_cannot_contradict_initial_weights(photos, finished_run):
    assert "student.depth=2" in train_here(photos, "run", "--init", finished_run, "student.depth=3", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(518, 518), (224, 224), (140, 336)])
def test_the_released_small_model_gives_the_features_of_transformers(size):
    from transformers import AutoModel

    # transformers resizes positions to a target size, which is an offset of 0. At 518 pixels nothing is resized.
    ours = read_weights("dinov2_vits14", {} if size == (518, 518) else {"interpolate_offset": 0.0}).build()
    images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        theirs = AutoModel.from_pretrained("facebook/dinov2-small")(images).last_hidden_state
        found = torch.cat([ours(images)[:, None], ours.patch_features(images).flatten(1, 2)], dim=1)
    print(f"largest difference: {(found - theirs).abs().max():.1e}")
    torch.testing.assert_close(found, theirs, atol=1e-4, rtol=0)
