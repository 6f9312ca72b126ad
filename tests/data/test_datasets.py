import gzip
import io
import os
import tarfile

import numpy as np
import pytest
import tifffile
from helpers import assert_identical, here, losses, picture, train_here
from PIL import Image

import dinov2_win
from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.decoding import Decoding, decode
from dinov2_win.data.specs import Spec, open_dataset, parse_spec
from dinov2_win.errors import UserError
from dinov2_win.system.files import full_path
from dinov2_win.weights.reading import read_weights


def put(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name, "PNG")
    return root


def names(dataset):
    return [dataset.name(index) for index in range(len(dataset))]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def test_junk_is_ignored_and_unreadable_formats_are_counted(tmp_path, printed):
    junk = ["Thumbs.db", "desktop.ini", "._a.jpg", "__MACOSX/cat/a.jpg", "notes.txt", "a.HEIC", "b.heic"]
    dataset = open_dataset(str(put(tmp_path, "cat/deep/b.JPG", "cat/a.Png", "loose.TIFF", "dog/c.webp", *junk)))
    assert names(dataset) == ["loose.TIFF", "cat/a.Png", "cat/deep/b.JPG", "dog/c.webp"]
    assert dataset.labels(["dog", "cat"]).tolist() == [-1, 1, 1, 0]
    assert "2 .heic" in printed()


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_links_are_followed_once(tmp_path):
    root, outside = put(tmp_path / "root", "a/1.png"), put(tmp_path / "outside", "2.png")
    for link, target in {"a/up": root, "a/top": tmp_path, "b": outside, "c": outside, "self": root / "self"}.items():
        (root / link).symlink_to(target)
    assert names(open_dataset(str(root))) == ["a/1.png", "b/2.png"]


def test_the_originals_dataset_strings(tmp_path):
    assert parse_spec(r"ImageNet:split=VAL:root=D:\in1k:extra=D:\in1k") == Spec("ImageNet", r"D:\in1k", "val")
    assert parse_spec(r"D:\images") == Spec("folder", r"D:\images")
    put(tmp_path, "train/n02/n02_1.JPEG", "train/n01/n01_7.JPEG", "val/n01/ILSVRC2012_val_00000001.JPEG")
    for extra in ("", f":extra={tmp_path / 'absent'}"):
        assert open_dataset(f"ImageNet:split=TRAIN:root={tmp_path}{extra}").classes == ["n01", "n02"]
    with pytest.raises(UserError, match="does not exist"):
        open_dataset(f"ImageNet:split=TEST:root={tmp_path}")


def test_imagenet22k_tars_are_classes_and_may_hold_gzipped_members(tmp_path):
    content = (put(tmp_path / "loose", "a.png") / "a.png").read_bytes()
    (root := tmp_path / "22k").mkdir()
    write_tar(root / "n01.tar", {"n01_1.JPEG": content})
    write_tar(root / "n02.tar", {"n02_1.JPEG": gzip.compress(content)})
    dataset = open_dataset(f"ImageNet22k:root={root}:extra={root}")
    assert dataset.classes == ["n01", "n02"]
    assert all(np.array_equal(decode(dataset.source(i), Decoding()), picture(0)) for i in range(2))


def test_shards_train_and_resume_exactly_as_the_same_files_do(photos, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for number, folder in enumerate(sorted(photos.iterdir())):
        members = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        write_tar(shards / f"{number}.tar", members | {name[:-3] + "cls": folder.name.encode() for name in members})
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
    assert "Skipping" not in output and np.isfinite(losses(root / "run")).all()
    assert "is complete" in train_here(root, root / "run", "--steps", 3)  # the run's own files are no new data
    here("export", "--weights", root / "run", "--format", "hf", "--output-dir", root / "hf")
    assert dinov2_win.load_backbone(root / "hf").arch.embed_dim == 32


def test_damaged_images_are_logged_once_and_too_many_stop_the_run(tmp_path):
    root = put(tmp_path / "data", *(f"{n}.png" for n in range(8)))
    (root / "empty.jpg").touch()
    (root / "text.png").write_text("not an image")
    output = train_here(root, "some")
    assert output.count("empty.jpg") == output.count("text.png") == 1
    for n in range(20):
        (root / f"{n}.jpg").touch()
    assert "Too many images cannot be read" in train_here(root, "many", status=2)


@pytest.mark.parametrize(("bands", "from_rgb"), [(1, False), (1, True), (5, False), (5, True)])
def test_bands_train_evaluate_and_export(bands, from_rgb, finished_run, tmp_path):
    rng, scales = np.random.default_rng(0), 40 * 4 ** np.arange(bands)
    for index in range(8):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        values = (rng.random((24, 24, bands)) * scales).astype(np.uint16).squeeze()
        tifffile.imwrite(folder / f"{index}.tif", values, photometric="minisblack", planarconfig="contig")
    train_here("data", "run", "--steps", 2, f"student.in_chans={bands}", *["--init", finished_run] * from_rgb)
    assert "Top-1 100" in here(
        "evaluate",
        "knn",
        "--weights",
        "run",
        "--train-data",
        "data",
        "--val-data",
        "data",
        "--output-dir",
        "eval",
        "--temperature",
        1e-4,
    )
    here("export", "--weights", "run", "--format", "timm", "--output-dir", "timm")
    exported = read_weights("timm")
    assert exported.arch.in_chans == bands
    assert exported.preprocessing.mean == pytest.approx([0.5] * bands, abs=0.05)  # dim bands keep their contrast


def test_damage_below_the_limit_passes_whoever_finds_it_first():
    report = CorruptImageReport(5000, 0.05)
    report.add({f"seen by the monitor {n}": "empty" for n in range(25)}, 1000)
    report.add({"seen by training": "empty"}, 8)
    report.add({f"later {n}": "empty" for n in range(200)}, 3992)
    with pytest.raises(UserError, match="256 so far"):
        report.add({f"last {n}": "empty" for n in range(30)}, 1000)
