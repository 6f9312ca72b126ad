"""Damage in a weights file is noticed, and no command replaces work that is not its own."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, command_here, run, train_here

from dinov2_win.errors import UserError
from dinov2_win.storage.reading import read_weights


@pytest.fixture(scope="module")
def other_run(photos, tmp_path_factory):
    """A run whose weights differ from those of `finished_run`."""
    folder = tmp_path_factory.mktemp("other_run")
    train_here(photos, folder, "--steps", 2, "train.seed=1")
    return folder


def export(weights, layout, *options, status=0):
    """Export to the folder "out", and return what was printed."""
    return command_here(
        "export", "--weights", weights, "--format", layout, "--output-dir", "out", *options, status=status
    )


def damage(path):
    """Overwrite 4 KiB in the middle of a file with zeros."""
    with open(path, "r+b") as file:
        file.seek(Path(path).stat().st_size // 2)
        file.write(bytes(4096))


def file_contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_damaged_teacher_is_refused_and_its_run_falls_back(finished_run, printed):
    shutil.copytree(finished_run, "run")
    damage("run/teacher_checkpoint.pth")

    with pytest.raises(UserError, match="is damaged"):
        read_weights("run/teacher_checkpoint.pth")

    assert read_weights("run").digest() == read_weights(str(finished_run)).digest()
    assert "Using the teacher in" in printed()
    assert "Using the teacher in" in export("run", "hub")


@pytest.mark.parametrize(("layout", "name"), [("hub", "backbone.pth"), ("hf", "model.safetensors")])
def test_a_damaged_export_is_refused(layout, name, finished_run):
    export(finished_run, layout)
    damage(f"out/{name}")

    with pytest.raises(UserError, match="is damaged"):
        read_weights("out")


def test_a_file_saved_without_checksums_loads(finished_run):
    backbone = read_weights(str(finished_run))
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(backbone.tensors, "weights.pth")
    finally:
        torch.serialization.set_crc32_options(True)

    assert read_weights("weights.pth", {"num_heads": 2}).digest() == backbone.digest()


@pytest.mark.parametrize("name", ["config.json", "example.py"])
@pytest.mark.parametrize("exported_before", [False, True])
def test_an_export_spares_the_users_files(name, exported_before, finished_run):
    Path("out").mkdir()
    if exported_before:
        export(finished_run, "hf")
    Path("out", name).write_text('{"mine": 1}')
    before = file_contents("out")

    assert f"its own {name}" in export(finished_run, "hf", status=2)
    assert file_contents("out") == before

    export(finished_run, "hf", "--overwrite")
    assert file_contents("out")[name] != before[name]


def test_an_export_spares_another_model_and_two_models_are_ambiguous(finished_run, other_run):
    export(finished_run, "hub")
    for layout in ("hub", "hf"):
        assert "holds other weights: backbone.pth" in export(other_run, layout, status=2)

    export(other_run, "hf", "--overwrite")
    with pytest.raises(UserError, match="two different models"):
        read_weights("out")


def test_another_model_from_the_same_path_is_another_model(finished_run, other_run):
    export(shutil.copy(finished_run / "teacher_checkpoint.pth", "model.pth"), "hub")
    shutil.copy(other_run / "teacher_checkpoint.pth", "model.pth")
    assert "holds other weights" in export("model.pth", "hub", status=2)


@pytest.mark.parametrize("ours", [True, False], ids=["first release", "another program"])
def test_weights_that_list_no_files_do_not_make_every_file_ours(ours):
    shutil.copytree(ROOT / "tests/fixtures/releases/0.1.0/exports/hub", "out")
    shutil.copy("out/backbone.pth", "model.pth")
    if not ours:
        torch.save(dict(read_weights("model.pth").tensors), "out/backbone.pth")
    Path("out/config.json").write_text('{"mine": 1}')

    expected = "its own config.json, which" if ours else "its own config.json and example.py, which"
    assert expected in export("model.pth", "timm", status=2)


def test_a_run_may_repeat_its_export_in_any_layout_and_after_more_steps(photos):
    for step in (2, 4):
        train_here(photos, "run", "--stop-at", step)
        export("run", "hub", "--image-size", 16)
        export("run", "timm", "--image-size", 16)
        export("run", "hf", "--image-size", 32)
        assert read_weights("out").digest() == read_weights("run").digest()


@pytest.mark.parametrize("protocol", [["knn"], ["linear", "--quick", "--epochs", 1]], ids=["knn", "linear"])
def test_a_second_evaluation_keeps_the_first(protocol, finished_run, other_run, photos, other_photos):
    def evaluate(weights):
        data = ("--train-data", photos, "--val-data", other_photos)
        command_here("evaluate", *protocol, "--weights", weights, *data, "--output-dir", "out", "--device", "cpu")
        return file_contents("out")

    first = evaluate(finished_run)

    repeated = evaluate(finished_run)
    # safetensors writes the entries of its header in any order.
    predictor = f"predictor_{protocol[0]}.safetensors"
    assert sorted(repeated[predictor]) == sorted(first[predictor])
    assert repeated == first | {predictor: repeated[predictor]}
    assert not Path("out/earlier-1").exists()  # A repeat has nothing to keep.

    second = evaluate(other_run)
    assert json.loads(second["results.json"])["weights"] == str(other_run)
    assert set(file_contents("out/earlier-1").values()) == set(repeated.values())


def test_using_the_package_changes_nothing_global(finished_run, photos):
    program = f"""
import logging, os
import PIL.Image, torch

def global_settings():
    tiff_log = logging.getLogger("tifffile")
    logs = (tiff_log.level, tiff_log.disabled, logging.raiseExceptions, list(logging.root.handlers))
    return PIL.Image.MAX_IMAGE_PIXELS, logs, dict(os.environ), torch.get_num_threads(), torch.initial_seed()

before = global_settings()

import dinov2_win
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef

dinov2_win.load_backbone({str(finished_run)!r})
decode(ImageRef("", {str(photos / "red" / "0.jpg")!r}), Decoding())
print(global_settings() == before)
"""
    assert run([sys.executable, "-c", program]).strip() == "True"
