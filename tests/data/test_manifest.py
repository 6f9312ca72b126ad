"""The manifest accounts for every file, keeps each group on one side, and reads back from its CSV file."""

import random
import shutil
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openpyxl
import pytest
from data_files import described, mask_pairs, png, read_table, scene, write_images, write_zip
from helpers import command_here, run
from PIL import Image

from dinov2_win.config.schema import Data
from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest.csv_file import write_manifest
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.errors import UserError

CLASSES = ["cat", "Möwe", "猫", "a, b", "=1+1", "007"]
JUNK = ["notes.txt", "Thumbs.db", ".hidden.png", "docs/read me.pdf", "photo.heic"]


class Truth(NamedTuple):
    label: str
    subject: str
    split: str
    content: int  # the seed of its picture


def random_dataset(rng):
    """Write a dataset under `data`. Return what to give as `--data`, and the truth by each image's file name."""
    has_splits, has_subjects, has_masks, has_table, is_zipped = (rng.random() < 0.4 for _ in range(5))
    truths = {}
    rows = [["file", "label", *["split"] * has_splits, *["patient_id"] * has_subjects]]
    classes = rng.sample(CLASSES, rng.randint(2, 4))
    for label in classes:
        for number in range(rng.randint(4, 6)):
            subject = f"p{classes.index(label)}{number}"
            split = ("train", "val", "train", "test", "train", "train")[number] if has_splits else ""
            for shot in range(rng.randint(1, 3)):
                is_copy = number > 3 and rng.random() < 0.3
                content = rng.choice(list(truths.values())).content if is_copy else len(truths)
                name = f"{subject}-{shot}.png"
                truths[name] = Truth(label, subject if has_subjects else name, split, content)
                folders = [] if has_table else [split, label, *[subject] * has_subjects]
                photo, labels = scene(content)
                for top, image in (
                    [("images", photo), ("masks", Image.fromarray(labels))] if has_masks else [("", photo)]
                ):
                    Path("data", top, *folders).mkdir(parents=True, exist_ok=True)
                    image.save(Path("data", top, *folders, name))
                rows.append([name, label, *[split] * has_splits, *[subject] * has_subjects])
    for name in rng.sample(JUNK, rng.randint(0, 3)):
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_text("junk")

    if has_table:
        table = write_table(rng, rows)
        if not (is_zipped or has_masks) and rng.random() < 0.5:
            return table, truths
    if is_zipped:
        shutil.make_archive("packed", "zip", "data")
    return "packed.zip" if is_zipped else "data", truths


def write_table(rng, rows):
    if rng.random() < 0.3:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        for cell in workbook.active["B"]:
            cell.data_type = "s"
        workbook.save("data/labels.xlsx")
        return "data/labels.xlsx"
    delimiter = rng.choice(",;\t")
    lines = [delimiter.join(f'"{cell}"' for cell in row) for row in rows]
    Path("data/labels.csv").write_text("\n".join(lines), rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return "data/labels.csv"


def written_rows(source, path):
    write_manifest(described(source), Path(path).resolve())
    return read_table(path)


@pytest.mark.parametrize("seed", range(60))
def test_random_datasets(seed):
    source, truths = random_dataset(random.Random(seed))
    rows = written_rows(source, "manifest.csv")

    named = [Path(row[column]).name for row in rows for column in ("file", "mask") if row[column]]
    on_disk = [path.name for path in Path("data").rglob("*") if path.is_file()]
    is_a_table = source.startswith("data/labels")
    assert sorted(named) == sorted(truths if is_a_table else on_disk)

    splits_of = defaultdict(set)
    for row in rows:
        truth = truths.get(Path(row["file"]).name)
        if not truth:
            assert row["left_out"]
            continue
        assert Path(row["mask"]).name == (Path(row["file"]).name if Path("data/masks").exists() else "")
        assert row["label"] == truth.label.replace("=", "'=")  # which a spreadsheet would otherwise run
        assert row["split"] == truth.split or not truth.split
        assert row["left_out"] in ("", reasons.SHARES_GROUP)
        for key in () if row["left_out"] else (truth.subject, truth.content, ("named", row["group"])):
            splits_of[key].add(row["split"])
    assert {len(splits) for splits in splits_of.values()} == {1}
    groups = {row["group"] for row in rows} - {""}
    assert {"train", "val"} <= set.union(*splits_of.values()) or len(groups) == 1

    assert written_rows("manifest.csv", "again.csv") == rows


def test_describe_needs_no_torch_and_keeps_an_edited_manifest(photos):
    program = "import sys; from dinov2_win.describe import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    output = run([sys.executable, "-c", program, "--data", photos, "--output", "manifest.csv"])
    assert "20 for training, 6 for validation" in output
    assert output.split()[-1] == "False"

    command_here("describe", "--data", photos, "--output", "manifest.csv")
    edited = Path("manifest.csv").read_text("utf-8-sig").replace(",blue,", ",navy,")
    Path("manifest.csv").write_text(edited)
    command_here("describe", "--data", photos, "--output", "manifest.csv", status=2)
    assert "navy 6" in command_here("describe", "--data", "manifest.csv")


def test_a_validation_folder_inside_the_data_is_not_trained_on(tmp_path):
    labeled = [f"labeled/{name}/{number}.png" for name in "abcde" for number in range(2)]
    write_images(tmp_path, [*labeled, "other/1.png"])
    manifest = read_manifest(DataRequest(str(tmp_path), Data(), Purpose.RUN, val_data=str(tmp_path / "labeled")))
    assert [manifest.files.name(row) for row in np.flatnonzero(manifest.is_learned)] == ["other/1.png"]
    assert len(set(manifest.groups[manifest.is_scored])) == len(labeled)


def test_a_split_that_divides_every_subject_is_refused(tmp_path):
    write_images(tmp_path, [f"{split}/{'ab'[n % 2]}/p{n}/1.png" for split in ("train", "val") for n in range(6)])
    with pytest.raises(UserError, match="--split-column none"):
        described(tmp_path)
    regrouped = described(tmp_path, split_column="none")
    assert np.count_nonzero(regrouped.splits == Split.VAL) == 4
    assert described(tmp_path, group_column="none").is_used.all()


@pytest.mark.parametrize("folder", ["{subject}", "{subject}/images", "images/{subject}", "{site}/{subject}"])
def test_subjects_folders_are_groups_where_masks_are_scored(folder):
    for number in range(12):
        path = Path("data", folder.format(subject=f"p{number // 2}", site="ab"[number // 6]), f"{number}.png")
        mask = Path(str(path).replace("images", "masks")).with_stem(f"{number}_mask")
        for target, content in zip((path, mask), scene(number)):
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(content)).save(target)
    manifest = described("data")
    assert (len(set(manifest.groups[manifest.is_used])), manifest.is_scored.sum()) == (6, 2)


def test_the_groups_of_a_faulty_table_beside_the_images_are_not_lost(tmp_path):
    write_images(tmp_path, [f"{name}/{number}.png" for name in "ab" for number in range(3)])
    Path("patients.csv").write_text("file,patient_id\n0.png,p\n1.png,q\n2.png,r\n")
    with pytest.raises(UserError, match=r"0.png could be a/0.png or b/0.png"):
        described(tmp_path)
    assert described(tmp_path, group_column="none").is_scored.sum() == 2


def test_loose_images_and_an_archive_are_both_read_but_an_unpacked_one_counts_once(tmp_path):
    write_images(tmp_path / "data", ["0.png", "1.png"])
    write_zip(tmp_path / "data" / "more.zip", {"7.png": png(7)})
    write_zip(tmp_path / "data" / "packed.zip", {f"{seed}.png": png(seed) for seed in range(2)})
    manifest = described("data")
    assert dict(zip(manifest.files.names(), manifest.left_out)) == {
        "0.png": "",
        "1.png": "",
        "more.zip/7.png": "",
        "packed.zip/0.png": reasons.UNPACKED,
        "packed.zip/1.png": reasons.UNPACKED,
    }


def test_names_from_a_zip_file_that_does_not_declare_utf8():
    write_zip(Path("a.zip"), {"XXX/1.png": png(0), "dog/1.png": png(1)}, zipfile.ZIP_STORED)
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"XXX", "猫".encode()))
    assert set(described("a.zip").labels) == {"猫", "dog"}


def test_imagenets_classes_have_their_names(tmp_path):
    write_images(tmp_path, ["train/n01440764/1.png", "train/n01443537/1.png"])
    Path("labels.txt").write_text("n01440764,tench\nn01443537,goldfish\n")
    assert "tench 1, goldfish 1" in command_here("describe", "--data", f"ImageNet:split=TRAIN:root={tmp_path}")


def groups_of(source, **settings):
    """Return how many groups the images in use make up."""
    manifest = described(source, **settings)
    return len(set(manifest.groups[manifest.is_used]))


def write_facts(path, header, row, numbers=range(24)):
    """Write a row for each number `n`. Its subject `p` has four images, and its class is `c`."""
    Path(path).write_text("\n".join([header, *(row.format(**facts(number)) for number in numbers)]))


def facts(number):
    return {"n": number, "p": number // 4, "c": "ab"[number // 4 % 2], "view": number % 4, "study": number // 2}


def write_layout(pattern):
    write_images(Path("data"), [pattern.format(**facts(number)) for number in range(24)])


@pytest.mark.parametrize(
    ("layout", "header", "row", "groups"),
    [
        ("images/train/{c}/{n}.png", "file,patient_id", "{n}.png,p{p}", 6),
        ("all/{c}/{n}.png", "file,id_patient,label", "data/all/{c}/{n}.png,p{p},{c}", 6),
        ("p{p}/{n}.png", "file,study_id,label", "p{p}/{n}.png,{study},{c}", 6),
        ("{c}/view{view}/{n}.png", "file,lesion_id", "{n}.png,{p}", 6),
        ("{c}/view{view}/p{p}/{n}.png", "", "", 6),
        ("{c}/p{p}/view{view}/{n}.png", "", "", 6),
        ("{c}/{c}/{n}.png", "", "", 24),
    ],
)
def test_the_subjects_are_found_among_folders_and_columns(layout, header, row, groups):
    write_layout(layout)
    if header:
        write_facts("data/facts.csv", header, row)
    assert groups_of("data", label_column="label" if "label" in header else "") == groups


def test_a_class_with_one_subject_is_not_split():
    write_images(Path("data"), [f"{'ab'[n > 3]}/p{n // 4}/{n}.png" for n in range(24)])
    manifest = described("data")
    assert set(manifest.labels[manifest.is_scored]) == {"b"}


def test_one_table_may_have_the_labels_and_another_the_groups():
    write_layout("input/{n}.png")
    write_facts("data/truth.csv", "image,diagnosis", "{n},{c}")
    write_facts("data/metadata.csv", "image,lesion_id,site", "{n},{p},site {view}")
    assert set(described("data").labels) == {"a", "b"}
    assert groups_of("data") == groups_of("data", group_column="lesion_id", label_column="diagnosis") == 6


def test_tables_named_as_splits_are_splits_whose_groups_are_joined():
    write_layout("images/{n}.png")
    write_facts("data/train.csv", "image,label,patient_id", "{n},{c},{p}", range(15))
    write_facts("data/val.csv", "image,label,Patient ID", "{n},{c},{p}", range(15, 24))
    manifest = described("data")
    assert (manifest.is_learned.sum(), manifest.is_scored.sum()) == (12, 9)


def test_folders_do_not_silently_win_over_a_table_with_several_candidates():
    write_layout("batch{view}/{n}.png")
    write_facts("data/facts.csv", "image,grade,camera", "{n}.png,{c},c{p}")
    with pytest.raises(UserError, match="--label-column"):
        described("data")
    assert set(described("data", label_column="grade").labels) == {"a", "b"}


@pytest.mark.parametrize("setting", ["label_column", "group_column"])
def test_a_named_column_needs_a_table(setting, photos):
    with pytest.raises(UserError, match="no table"):
        described(photos, **{setting: "grade"})


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Image_{n}L.png", "Image_{n}L_1stHO.png"),
        ("I{n}/I{n}_Dermoscopic_Image/I{n}.bmp", "I{n}/I{n}_lesion/I{n}_lesion.bmp"),
    ],
)
def test_masks_with_unusual_suffixes_are_not_trained_on(image, mask):
    for number in range(6):
        for pattern, content in zip((image, mask), scene(number)):
            path = Path("data", pattern.format(n=number))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(content)).save(path)
    assert mask_pairs(described("data")) == {image.format(n=n): mask.format(n=n) for n in range(6)}
