"""No command costs the user a file: not by a name in the data, a second command, a full disk or a kill."""

import contextlib
import errno
import io
import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data_files import scene, write_scenes
from helpers import ROOT, command_here, picture
from PIL import Image

from dinov2_win.errors import UserError
from dinov2_win.reports.image_grids import PICTURE, image_grid
from dinov2_win.storage.evaluation_folder import locate_predictor
from dinov2_win.storage.exports import writing
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import files, outputs

RELEASE = ROOT / "tests/fixtures/releases/0.1.0"
ON_CPU = ("--device", "cpu")


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def segment(weights, data, folder):
    arguments = ("--quick", "--weights", weights, "--data", data, "--output-dir", folder, *ON_CPU)
    return command_here("evaluate", "segmentation", *arguments)


def predict(model, data, output):
    command_here("predict", "--model", model, "--data", data, "--output", output, *ON_CPU)
    return dict(line.split(",") for line in Path(output, "predictions.csv").read_text("utf-8-sig").splitlines()[1:])


def fill_the_disk_at(name, monkeypatch):
    write = files.write_atomically

    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        files, "write_atomically", lambda path, content: write(path, full if path.name == name else content, 0)
    )


@pytest.fixture(scope="module")
def segmenter(finished_run, tmp_path_factory):
    root = tmp_path_factory.mktemp("segmenter")
    segment(finished_run, write_scenes(root / "data", counts=(3, 2)), root / "model")
    return root / "model"


def test_names_in_a_zip_cannot_lead_masks_out_of_the_folder(finished_run):
    Path("keep").mkdir()
    with zipfile.ZipFile("data.zip", "w") as archive:
        for number in range(5):
            image, labels = scene(number)
            image.save(f"keep/{number}.png")
            for name, member in ((f"{number}.png", image), (f"{number}_mask.png", Image.fromarray(labels))):
                content = io.BytesIO()
                member.save(content, "PNG")
                archive.writestr(f":../:../:../keep/{name}", content.getvalue())
    photos = contents("keep")

    segment(finished_run, "data.zip", "scores")
    masks = predict("scores", "data.zip", "new/masks")

    assert contents("keep") == photos
    assert len(list(Path("scores/predictions_segmentation").rglob("*.png"))) == 1
    assert sorted(masks.values()) == [f"./data.zip/keep/{number}.png" for number in range(5)]


def test_each_image_gets_a_mask_of_its_own_and_masks_are_never_segmented(segmenter):
    Path("data").mkdir()
    sides = {"a.jpg": 32, "a.png": 40, "a.jpg.png": 48}
    for name, side in sides.items():
        picture(side, (side, side)).save(f"data/{name}")
    masks = predict(segmenter, "data", "data/out")
    assert {name: Image.open(f"data/out/{mask}").width for name, mask in masks.items()} == sides

    first = contents("data/out")
    Path("data/out/predictions.csv").unlink()  # as after a kill
    Path("data/out/a.png.png.0123abcd.partial").touch()
    for output in ("data/out", "data/other"):
        predict(segmenter, "data", output)
        assert contents(output) == first


def test_an_evaluation_among_its_images_does_not_score_its_own_masks(finished_run):
    root = write_scenes(Path("data"), counts=(3, 2))
    segment(finished_run, root, "data/scores")
    first = json.loads(contents("data/scores")["results.json"])
    assert "Warning" not in segment(finished_run, root, "data/scores")
    second = json.loads(contents("data/scores")["results.json"])
    assert second | {"account": None} == first | {"account": None}


@pytest.mark.parametrize("name", ["labels.csv", "labels.npz", "photo.jpg", "photo.png", "mine.json"])
def test_the_users_file_is_refused_as_an_output(name, finished_run, photos):
    Path("labels.csv").write_text("file,f0,f1,label\r\n", "utf-8-sig", newline="")
    np.savez("labels.npz", features=[1], files=["a.jpg"], version=1, labels=[0])
    picture(0).save("photo.jpg")
    picture(0).save("photo.png")
    Path("mine.json").write_text('{"version": 1}')
    before = contents(".")

    flags = ("--weights", finished_run, "--data", photos, "--output")
    commands = {"labels": ("embed", *flags), "photo": ("visualize", "pca", *flags), "mine": ("benchmark", "--json")}
    assert "did not write it" in command_here(*commands[Path(name).stem], name, status=2)
    assert contents(".") == before


def test_our_own_outputs_are_replaced_and_are_not_read_as_images(finished_run, photos):
    shutil.copytree(photos / "red", "data")
    shutil.copy(RELEASE / "features.npz", "a.npz")
    flags = ("--weights", finished_run, "--data", "data", *ON_CPU, "--output")
    for name in ("a.npz", "a.csv", "a.csv"):
        Path(f"{name}.0123abcd.partial").touch()
        command_here("embed", *flags, name)
    assert len(np.load("a.npz")["files"]) == 9
    assert sorted(path.name for path in Path().glob("*a.*")) == ["a.csv", "a.npz"]

    drawn = []
    for _ in range(2):
        command_here("visualize", "pca", *flags, "data/pca.png")
        drawn.append(Path("data/pca.png").read_bytes())
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("name", ["pca.png", "pca.jpg"])
@pytest.mark.parametrize("shape", [(1, 3), (2, 1)])
def test_a_picture_that_an_earlier_release_drew_is_ours(name, shape):
    rows, columns = shape
    image_grid([[picture([row, column]) for column in range(columns)] for row in range(rows)]).save(name, quality=90)
    outputs.check_replaceable(Path(name), PICTURE)


@pytest.mark.parametrize("protocol", [["knn"], ["linear", "--quick", "--epochs", 1]], ids=["knn", "linear"])
def test_the_earlier_model_stays_until_the_new_one_is_whole(protocol, finished_run, photos, monkeypatch):
    arguments = ("evaluate", *protocol, "--weights", finished_run, "--data", photos, "--output-dir", "out", *ON_CPU)
    command_here(*arguments)
    first = contents("out")

    with monkeypatch.context() as patch:
        fill_the_disk_at("results.json", patch)
        assert "Free some disk space" in command_here(*arguments, "data.mean=0.1", status=2)
    assert locate_predictor("out").read_bytes() == first[f"predictor_{protocol[0]}.safetensors"]
    assert set(first.values()) <= set(contents("out").values())

    Path("out/.evaluate.partial").mkdir()  # as after a kill
    Path("out/.evaluate.partial/predictor_knn.safetensors.0123abcd.partial").touch()
    command_here(*arguments, "data.mean=0.1")
    assert not list(Path("out").rglob("*.partial"))
    assert json.loads(Path("out/results.json").read_text())["preprocessing"]["mean"][0] == 0.1
    kept = contents("out/earlier-1")
    assert kept.items() <= first.items()
    assert set(kept.values()) == set(first.values())


def test_a_repeated_evaluation_keeps_a_mask_that_the_user_has_corrected(finished_run, segmenter):
    shutil.copytree(segmenter, "out")
    mask = "predictions_segmentation/images/val/0.png"
    Path("out", mask).write_bytes(b"corrected")
    segment(finished_run, segmenter.parent / "data", "out")
    assert Path("out/earlier-1", mask).read_bytes() == b"corrected"


def test_of_two_exports_at_once_one_is_refused(finished_run, monkeypatch):
    models = [read_weights(str(finished_run)), read_weights(str(RELEASE / "exports/hub"))]
    folder = files.writable_folder("out")
    write = writing.write_torch_file
    both_writing = threading.Barrier(2)

    def write_together_if_possible(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_writing.wait(timeout=0.5)
        write(*arguments)

    monkeypatch.setattr(writing, "write_torch_file", write_together_if_possible)
    with ThreadPoolExecutor() as pool:
        exports = [pool.submit(writing.export, model, "hub", folder) for model in models]
    errors = [export.exception() for export in exports]
    assert read_weights("out").digest() == models[errors.index(None)].digest()
    assert "holds other weights" in str(errors[1 - errors.index(None)])


def test_a_full_disk_leaves_the_earlier_export_whole(finished_run, monkeypatch):
    backbone = read_weights(str(finished_run))
    folder = files.writable_folder("out")
    writing.export(backbone, "hf", folder)
    before = contents("out")
    fill_the_disk_at("example.py", monkeypatch)
    with pytest.raises(UserError, match="Free some disk space"):
        writing.export(backbone.resized(32), "hf", folder)
    assert contents("out") == before
