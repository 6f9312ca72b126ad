"""Splits, filters, several sources and archives are understood as people mean them."""

import zipfile

import numpy as np
import pytest
from data_files import contents, described, opened, places, png, write_images, write_tar, write_zip
from helpers import picture

from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.errors import UserError
from dinov2_win.system import logs


def pictures(names):
    return {name: png(seed) for seed, name in enumerate(names)}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("test/a/1 train/a/1 val/b/1", "a test, a train, b val"),
        ("Training/a/1 Validation/a/1", "a train, a val"),
        ("set/seg_test/seg_test/a/1 set/seg_train/seg_train/b/1", "a test, b train"),
        ("train2017/1 val2017/1", "None train, None val"),
        ("train/a/images/1 unlabeled/1 valid/a/images/1", "a train, None none, a val"),
        ("cat/test/1 cat/train/1 dog/train/1", "cat test, cat train, dog train"),
        ("0 all/test/a/1 all/train/a/1", "None none, a test, a train"),
        ("copy/test/a/1 test/a/1 train/a/1", "None test, a test, a train"),
        ("car/1 train/1", "car none, train none"),
        ("control/1 test/1", "control none, test none"),
    ],
)
@pytest.mark.parametrize("form", ["folder", "zip", "tar"])
def test_splits_are_found_above_the_classes(names, expected, form, tmp_path):
    names = [f"{name}.png" for name in names.split()]
    write = {"zip": write_zip, "tar": write_tar}.get(form)
    source = write(tmp_path / f"data.{form}", pictures(names)) if write else write_images(tmp_path / "data", names)
    assert ", ".join(f"{class_name} {split}" for class_name, split in places(source)) == expected


def test_one_labeled_folder_is_split_by_class_whatever_its_form(tmp_path):
    names = [
        f"{name}/{name}{number}.png"
        for name, count in {"a": 20, "b": 5, "c": 2, "d": 1}.items()
        for number in range(count)
    ]
    folder = write_images(tmp_path / "folder", names)
    flat = write_images(tmp_path / "flat", [name[2:] for name in names])
    (flat / "labels.csv").write_text("".join(f"{name[2:]},{name[0]}\n" for name in reversed(names)))

    held_out = []
    for source in (folder, flat / "labels.csv", write_zip(tmp_path / "a.zip", pictures(names))):
        manifest = described(source)
        train, val = (manifest.whole_files(np.flatnonzero(own)) for own in (manifest.is_learned, manifest.is_scored))
        assert np.bincount(val.labels(train.classes), minlength=4).tolist() == [4, 1, 1, 0]
        assert len({*train.names(), *val.names()}) == len(names) == len(train) + len(val)
        held_out.append({name.rpartition("/")[2] for name in val.names()})
    assert held_out[0] == held_out[1] == held_out[2]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"include": ["*.TIF"]}, ["cat/old/2.tif"]),
        ({"include": ["cat"], "exclude": ["old/"]}, ["cat/1.png"]),
        ({"include": ["**/1.*", "bobcat\\*"]}, ["bobcat/3.png", "cat/1.png"]),
        ({"exclude": ["cat/*"]}, ["bobcat/3.png"]),
    ],
)
def test_filters_match_files_and_folders(settings, expected, tmp_path):
    write_images(tmp_path, ["cat/1.png", "cat/old/2.tif", "bobcat/3.png"])
    assert list(opened(tmp_path, **settings).names()) == expected
    with pytest.raises(UserError, match="leave none of the 3 images"):
        opened(tmp_path, include=["*.gif"])


def test_filters_take_brackets_and_whole_paths_and_say_when_nothing_matches(tmp_path, printed):
    write_images(tmp_path, ["old [2020]/1.png", "blurred/2.png", "3.png"])
    assert list(opened(tmp_path, exclude=["old [2020]", str(tmp_path / "blurred"), "typo"]).names()) == ["3.png"]
    assert printed().count("matches no file") == 1


def test_sources_are_joined_and_their_classes_matched_by_name(tmp_path):
    first = write_images(tmp_path / "2023" / "photos", ["cat/1.png"])
    second = write_images(tmp_path / "2024" / "photos", ["cat/1.png", "dog/1.png"])
    sources = "\n".join(map(str, [first, second, second / "dog" / "1.png"]))
    assert [entry[:2] for entry in contents(sources)] == [
        ("photos/cat/1.png", "cat"),
        ("photos (2)/cat/1.png", "cat"),
        ("photos (2)/dog/1.png", "dog"),
    ]


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ({"a.tar": "cat/images/0.png dog/images/0.png"}, ["cat", "dog"]),
        ({"a.zip": "pets/cat/0.png pets/dog/0.png"}, ["cat", "dog"]),
        ({"cat.tar": "0.png", "dog.zip": "0.png"}, ["cat", "dog"]),
        ({"a.tar": "cat/0.png", "b.tar": "dog/0.png"}, ["cat", "dog"]),
        ({"shard-000000.tar": "0.png", "shard-000001.tar": "0.png"}, [None, None]),
        ({"a.tar": "7.depth.png 7.jpg 7.seg.png scan.001.png scan.002.png"}, [None] * 3),
    ],
)
def test_archives_have_the_classes_that_folders_would(shards, expected, tmp_path):
    for name, members in shards.items():
        (write_zip if name.endswith("zip") else write_tar)(tmp_path / "data" / name, pictures(members.split()))
    assert [class_name for class_name, _ in places(tmp_path / "data")] == expected


def test_archives_may_be_the_splits(tmp_path):
    for split in ("train", "val"):
        write_zip(tmp_path / "data" / f"pets-{split}-000.zip", pictures([f"{split}/cat/0.png", f"{split}/dog/0.png"]))
    assert places(tmp_path / "data") == [("cat", "train"), ("dog", "train"), ("cat", "val"), ("dog", "val")]


@pytest.mark.windows
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zipped_images_are_read_in_place_and_checked(method, tmp_path):
    path = write_zip(
        tmp_path / "a.zip", {"图/0.png": png(0), "图/no extension": png(1), "__MACOSX/._0.png": b""}, method
    )
    dataset = opened(path)
    assert len(dataset) == 2
    for index in range(2):
        assert np.array_equal(decode(dataset.ref(index), Decoding()), picture(index))

    content = bytearray(path.read_bytes())
    content[200] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(UnreadableImage):
        decode(dataset.ref(0), Decoding())
    path.write_bytes(content[:-30])
    with pytest.raises(UserError, match="damaged or incomplete"):
        opened(path)


def test_damage_in_a_tar_is_reported_at_every_use(tmp_path, printed):
    path = write_tar(tmp_path / "a.tar", pictures(f"{number}.png" for number in range(20)))
    whole = path.read_bytes()
    header = opened(path).ref(5).offset - 512

    for cut in (header, header + 100):
        path.write_bytes(whole[:cut])
        for _ in range(2):
            logs.start_logging()  # as each command does
            assert len(opened(path)) == 5
            assert "is damaged: it is cut short" in printed()

    path.write_bytes(whole[:header] + b"x" + whole[header + 1 :])
    for _ in range(2):
        with pytest.raises(UserError, match=r"is damaged, which hides 7\d%"):
            opened(path)
    assert len(opened(path, max_damaged_fraction=1)) == 5


def test_a_zeroed_header_is_not_the_end_of_a_tar(tmp_path):
    path = write_tar(tmp_path / "a.tar", pictures(f"{number}.png" for number in range(20)))
    whole = path.read_bytes()
    header = opened(path).ref(5).offset - 512
    path.write_bytes(whole[:header] + bytes(1024) + whole[header + 1024 :])
    with pytest.raises(UserError, match="is damaged"):
        opened(path)


def test_whatever_pillow_reads_is_read_and_other_images_are_counted(tmp_path, printed):
    formats = {"a.pnm": "PPM", "b.avif": "AVIF", "c.jp2": "JPEG2000", "d.svs": "TIFF", "e.tga": "TGA"}
    for name, kind in (formats | {"no_extension": "JPEG", "really_avif.jpg": "AVIF", "f.mpo": "MPO"}).items():
        picture(0).save(tmp_path / name, kind)
    np.save(tmp_path / "g.npy", np.zeros(3))
    (tmp_path / "README").write_text("Some words.")

    dataset = opened(tmp_path)
    assert len(dataset) == 8
    assert "1 .npy" in printed()
    for index in range(8):
        assert np.abs(decode(dataset.ref(index), Decoding()) - np.asarray(picture(0), int)).mean() < 6
