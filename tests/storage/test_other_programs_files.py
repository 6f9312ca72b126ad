"""Weights that other programs have wrapped, split or described, and exports that other programs change."""

import dataclasses
import functools
import http.server
import json
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command_here, train_here
from safetensors.torch import load_file
from test_weights import PLAIN, REGISTERS, in_chunks_of_two_blocks, random_backbone, with_prefix

import dinov2_win
from dinov2_win.errors import UserError
from dinov2_win.storage.exports.writing import export
from dinov2_win.storage.reading import read_weights

BACKBONE = random_backbone(PLAIN)


def exported(layout, backbone=BACKBONE):
    Path(layout).mkdir()
    export(backbone, layout, Path(layout))
    return layout


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def saved_by_transformers(**options):
    from transformers import AutoModelForImageClassification

    AutoModelForImageClassification.from_pretrained(exported("hf"), num_labels=2).save_pretrained("saved", **options)
    return "saved"


def test_a_sharded_classifier_loads_without_its_head(printed):
    folder = saved_by_transformers(max_shard_size="300KB")
    assert len(list(Path(folder).glob("*.safetensors"))) > 1
    torch.testing.assert_close(read_weights(folder).tensors, BACKBONE.tensors)
    assert "Leaving out the classifier" in printed()


def test_a_compiled_model_and_a_forks_run_load(printed):
    torch.save(with_prefix("_orig_mod.", BACKBONE.tensors), "compiled.pth")
    Path("run/eval/training_9").mkdir(parents=True)
    torch.save(
        {"teacher": with_prefix("backbone._orig_mod.", BACKBONE.tensors)}, "run/eval/training_9/teacher_checkpoint.pth"
    )
    Path("run/config.yaml").write_text(
        "student: {embed_dim: 64, num_heads: 2}\nstains: [{a: 1}]\ntrain: {centering: none}"
    )
    for source in ("compiled.pth", "run"):
        torch.testing.assert_close(read_weights(source).tensors, BACKBONE.tensors)
    assert read_weights("run").arch.num_heads == 2
    assert "says of stains" in printed()


def test_a_processors_size_and_statistics_are_honored_and_absurd_ones_refused():
    folder = saved_by_transformers()
    processor = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}, "image_mean": [0.5] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    preprocessing = read_weights(folder).preprocessing
    assert (preprocessing.image_size, preprocessing.crop_fraction, preprocessing.mean) == (336, 1, [0.5] * 3)

    for changes in ({"num_attention_heads": 0}, {"num_attention_heads": 1, "num_hidden_layers": 10**9}):
        edit_json("saved/config.json", **changes)
        with pytest.raises(UserError, match="must be from 1 to 256"):
            read_weights(folder)


def test_a_partly_cached_model_gets_the_rest(monkeypatch, printed):
    import huggingface_hub

    folder = Path(saved_by_transformers()).resolve()

    def download(repository, **_):
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
        return folder

    def offline(repository, **_):
        raise OSError("no network")

    monkeypatch.setattr(
        huggingface_hub,
        "try_to_load_from_cache",
        lambda _, name: str(folder / name) if (folder / name).exists() else None,
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    read_weights("owner/model")
    assert "Could not fetch the preprocessing" in printed()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert read_weights("owner/model").preprocessing.mean == [0.5] * 3


def test_the_users_interpolation_applies_to_our_own_files():
    assert read_weights(exported("hub"), {"interpolate_offset": 0.0}).arch.interpolate_offset == 0


def test_timms_oblong_positions_are_refused():
    edit_json(f"{exported('timm')}/config.json", model_args={"img_size": [28, 112]})
    with pytest.raises(UserError, match="28 x 112"):
        read_weights("timm")


def test_a_sign_in_page_is_not_cached(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.pth"
        Path("model.pth").write_text("<html>Please sign in</html>")
        with pytest.raises(UserError, match="did not serve a weights file"):
            read_weights(url)
        torch.save(BACKBONE.tensors, "model.pth")
        assert read_weights(url).is_same_model(BACKBONE)
        server.shutdown()


def test_timm_can_give_an_export_a_classifier_and_other_channels():
    import timm

    model = timm.create_model(f"local-dir:{exported('timm')}", pretrained=True, num_classes=10, in_chans=1)
    assert model(torch.zeros(1, 1, 56, 56)).shape == (1, 10)


@pytest.mark.parametrize("layout", ["hf", "timm"])
def test_the_range_of_values_is_in_an_exports_settings(layout):
    from safetensors.torch import load_file, save_file

    preprocessing = dataclasses.replace(BACKBONE.preprocessing, value_range=[0.0, 4095.0])
    path = Path(exported(layout, dataclasses.replace(BACKBONE, preprocessing=preprocessing)), "model.safetensors")
    assert read_weights(layout).preprocessing.value_range == [0, 4095]
    save_file(
        {name: tensor.clone() for name, tensor in load_file(path).items()}, path
    )  # as their library saves it again
    assert read_weights(layout).preprocessing.value_range == [0, 4095]


def test_an_export_can_have_the_originals_chunked_names():
    command_here(
        "export", "--weights", exported("hub"), "--format", "hub", "--block-chunks", 2, "--output-dir", "chunked"
    )
    torch.testing.assert_close(dict(torch.load("chunked/backbone.pth")), in_chunks_of_two_blocks(BACKBONE.tensors))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_or_exported_backbone_takes_any_batch():
    model = dinov2_win.load_backbone(exported("hub", random_backbone(REGISTERS)))
    images = torch.randn(5, 3, 56, 56)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for copy in (torch.jit.trace(model, images[:2]), program.module()):
        torch.testing.assert_close(copy(images), model(images))


def test_onnx_gives_our_features_in_any_batch_and_replaces_only_its_own(finished_run):
    onnxruntime = pytest.importorskip("onnxruntime")
    arguments = ("export", "--weights", finished_run, "--output-dir", "out", "--image-size", 24, "--format")
    command_here(*arguments, "hub")
    assert "In onnxruntime" in command_here(*arguments, "onnx")
    assert runpy.run_path("out/example.py")["features"].shape == (1, 32)

    model = dinov2_win.load_backbone(finished_run).requires_grad_(False)
    session = onnxruntime.InferenceSession("out/model.onnx")
    for batch in (1, 7):
        images = torch.randn(batch, 3, 24, 24)
        features, patches = session.run(None, {"images": images.numpy()})
        np.testing.assert_allclose(features, model(images), atol=1e-4)
        np.testing.assert_allclose(patches, model.patch_features(images), atol=1e-4)

    command_here(*arguments, "hub")
    Path("out/backbone.pth").unlink()
    other_model = ("export", "--weights", exported("hub"), "--format", "onnx", "--output-dir", "out")
    assert "other weights: model.onnx" in command_here(*other_model, status=2)


def test_a_runs_teachers_are_named_for_its_block_chunks_even_if_it_began_without(photos, other_photos):
    """Earlier releases ignored the key, so to their paused runs it is new."""
    arguments = ("--val-data", other_photos, "--steps", 2, "student.depth=4")
    train_here(photos, "paused", *arguments, "--stop-at", 1)
    assert "backbone.blocks.3.norm1.weight" in torch.load("paused/teacher_checkpoint.pth")["teacher"]
    Path("paused/best_teacher_checkpoint.pth").unlink()
    assert "Resuming at step 1" in train_here(photos, "paused", *arguments, "student.block_chunks=2")

    flat = read_weights("paused/checkpoints").tensors
    expected = with_prefix("backbone.", in_chunks_of_two_blocks(flat))
    for name in ("teacher_checkpoint.pth", "best_teacher_checkpoint.pth"):
        teacher = torch.load(f"paused/{name}")["teacher"]
        assert {key for key in teacher if key.startswith("backbone.")} == expected.keys()
    torch.testing.assert_close(read_weights("paused").tensors, flat)


def test_an_evaluation_and_a_pickled_repository_serve_as_weights(finished_run, photos):
    command_here("evaluate", "knn", "--weights", finished_run, "--data", photos, "--output-dir", "scores")
    command_here("export", "--weights", "scores", "--format", "hf", "--output-dir", "repository")
    torch.save(load_file("repository/model.safetensors"), "repository/pytorch_model.bin")
    Path("repository/model.safetensors").unlink()

    expected = read_weights(str(finished_run)).tensors["blocks.0.attn.qkv.weight"]
    for source in ("scores", "scores/predictor_knn.safetensors", "repository"):
        assert read_weights(source).tensors["blocks.0.attn.qkv.weight"].equal(expected), source
