"""Folders, tar shards and the original's dataset strings open and train, whatever odd files they hold."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from data_files import write_images, write_tar
from helpers import assert_identical, command_here, losses, picture, train_here
from PIL import Image

import dinov2_win
from dinov2_win.data.datasets.dataset import UNLABELED
from dinov2_win.data.datasets.specs import Spec, parse_spec
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.loading.corrupt_images import CorruptImageReport
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.errors import UserError
from dinov2_win.storage.reading import read_weights
from dinov2_win.system.files import full_path


def write_16_bit_tiffs(root, channels):
    """Write eight images of noise in two classes. Each channel is four times as bright as the one before."""
    rng = np.random.default_rng(0)
    brightness = 40 * 4 ** np.arange(channels)
    for index in range(8):
        folder = root / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        values = (rng.random((24, 24, channels)) * brightness).astype(np.uint16).squeeze()
        tifffile.imwrite(folder / f"{index}.tif", values, photometric="minisblack", planarconfig="contig")


def image_names(dataset):
    return [dataset.name(index) for index in range(len(dataset))]


def corrupt_images(prefix, count):
    return {f"{prefix} {number}": "empty" for number in range(count)}


def test_junk_is_ignored_and_unsupported_formats_are_counted(tmp_path, printed):
    images = ["cat/deep/b.JPG", "cat/a.Png", "loose.TIFF", "dog/c.webp"]
    junk = ["Thumbs.db", "desktop.ini", "._a.jpg", "__MACOSX/cat/a.jpg", "notes.txt"]
    write_images(tmp_path, [*images, *junk, "a.HEIC", "b.heic"])

    dataset = open_dataset(str(tmp_path))

    assert image_names(dataset) == ["loose.TIFF", "cat/a.Png", "cat/deep/b.JPG", "dog/c.webp"]
    assert dataset.labels(["dog", "cat"]).tolist() == [UNLABELED, 1, 1, 0]
    assert "2 .heic" in printed()


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_links_are_followed_once(tmp_path):
    root = write_images(tmp_path / "root", ["a/1.png"])
    outside = write_images(tmp_path / "outside", ["2.png"])
    links = {"a/up": root, "a/top": tmp_path, "b": outside, "c": outside, "self": root / "self"}
    for link, target in links.items():
        (root / link).symlink_to(target)

    assert image_names(open_dataset(str(root))) == ["a/1.png", "b/2.png"]


def test_drive_letters_survive_in_dataset_strings():
    assert parse_spec(r"ImageNet:split=VAL:root=D:\in1k:extra=D:\in1k") == Spec("ImageNet", r"D:\in1k", "val")
    assert parse_spec(r"D:\images") == Spec("folder", r"D:\images")


def test_imagenet_opens_without_its_extra_folder(tmp_path):
    write_images(tmp_path, ["train/n02/n02_1.JPEG", "train/n01/n01_7.JPEG", "val/n01/ILSVRC2012_val_00000001.JPEG"])
    spec = f"ImageNet:split=TRAIN:root={tmp_path}"

    assert open_dataset(spec).classes == ["n01", "n02"]
    assert open_dataset(f"{spec}:extra={tmp_path / 'absent'}").classes == ["n01", "n02"]
    with pytest.raises(UserError, match="does not exist"):
        open_dataset(f"ImageNet:split=TEST:root={tmp_path}")


def test_imagenet22k_tars_are_classes_and_may_hold_gzipped_members(tmp_path):
    picture(0).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    root = tmp_path / "22k"
    write_tar(root / "n01.tar", {"n01_1.JPEG": content})
    write_tar(root / "n02.tar", {"n02_1.JPEG": gzip.compress(content)})

    dataset = open_dataset(f"ImageNet22k:root={root}:extra={root}")

    assert dataset.classes == ["n01", "n02"]
    for index in range(2):
        assert np.array_equal(decode(dataset.ref(index), Decoding()), picture(0))


def test_shards_train_and_resume_exactly_as_the_same_files_do(photos, tmp_path):
    shards = tmp_path / "shards"
    for number, folder in enumerate(sorted(photos.iterdir())):
        paths = sorted(folder.iterdir())
        images = {path.name: path.read_bytes() for path in paths}
        labels = {f"{path.stem}.cls": folder.name.encode() for path in paths}
        write_tar(shards / f"{number}.tar", images | labels)
    assert open_dataset(str(shards)).classes == ["blue", "green", "red"]

    train_here(photos, "from files")
    train_here(shards, "from shards", "--stop-at", 3)
    train_here(shards, "from shards")

    assert_identical("from files", "from shards")


@pytest.mark.windows
def test_odd_images_and_odd_paths_train(tmp_path):
    root = full_path(tmp_path / "a b&c %d% =e [f] (g) 图像" / ("long" * 35) / ("er" * 60))
    root.mkdir(parents=True)
    for size in [(1, 1), (1, 900), (3000, 2)]:
        Image.new("RGB", size, "red").save(root / f"{size}.png")

    output = train_here(f"{root}{os.sep}", root / "run", "--steps", 3)
    assert "Skipping" not in output
    assert np.isfinite(losses(root / "run")).all()

    # The run's folder lies among the images, and its files must not count as new data.
    assert "is complete" in train_here(root, root / "run", "--steps", 3)

    command_here("export", "--weights", root / "run", "--format", "hf", "--output-dir", root / "hf")
    assert dinov2_win.load_backbone(root / "hf").arch.embed_dim == 32


def test_corrupt_images_are_logged_once_and_too_many_stop_the_run(tmp_path):
    root = write_images(tmp_path / "data", [f"{number}.png" for number in range(8)])
    (root / "empty.jpg").touch()
    (root / "text.png").write_text("not an image")
    output = train_here(root, "some")
    assert output.count("empty.jpg") == 1
    assert output.count("text.png") == 1

    for number in range(20):
        (root / f"{number}.jpg").touch()
    assert "Too many images cannot be read" in train_here(root, "many", status=2)


@pytest.mark.parametrize("from_rgb", [False, True], ids=["from scratch", "from RGB weights"])
@pytest.mark.parametrize("channels", [1, 5])
def test_other_channel_counts_train_evaluate_and_export(channels, from_rgb, finished_run, tmp_path):
    write_16_bit_tiffs(tmp_path / "data", channels)
    init = ["--init", finished_run] if from_rgb else []
    train_here("data", "run", "--steps", 2, f"student.in_chans={channels}", *init)

    command_here("evaluate", "knn", "--weights", "run", "--data", "data", "--output-dir", "eval", "--temperature", 1e-5)
    command_here("predict", "--model", "eval", "--data", "data/a", "--output", "labels.csv")
    assert Path("labels.csv").read_text().count(".tif,a,") >= 3  # Three of the four are in the bank.

    command_here("export", "--weights", "run", "--format", "timm", "--output-dir", "timm")
    exported = read_weights("timm")
    assert exported.arch.in_chans == channels
    # Dim channels keep their contrast.
    assert exported.preprocessing.mean == pytest.approx([0.5] * channels, abs=0.05)


def test_corrupt_images_below_the_limit_pass_whoever_finds_them_first():
    report = CorruptImageReport(dataset_size=5000, max_fraction=0.05)
    report.add(corrupt_images("seen by the evaluation", 25), images_read=1000)
    report.add(corrupt_images("seen by training", 1), images_read=8)
    report.add(corrupt_images("later", 200), images_read=3992)

    with pytest.raises(UserError, match="256 so far"):
        report.add(corrupt_images("last", 30), images_read=1000)
