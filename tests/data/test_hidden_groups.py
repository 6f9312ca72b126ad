"""Whatever a dataset says of its groups, labels and splits is used or asked about, wherever it is written."""

import os
import re
import shutil
from collections import defaultdict

import openpyxl
import pytest
from data_files import contents, described, read_table, write_images
from helpers import picture

from dinov2_win import api
from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.csv_file import write_manifest
from dinov2_win.data.manifest.memory import Choice
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.errors import UserError

# The number of each image, its class, and its patient.
SHOTS = [(100 + number, "ab"[number // 2 % 2], f"P{number // 2}") for number in range(24)]
PATIENTS = {frozenset({100 + 2 * patient, 101 + 2 * patient}) for patient in range(12)}


def write_rows(path, rows, delimiter=",", encoding="utf-8"):
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), encoding)
    return path


def write_sheets(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def groups_of(source, **settings):
    """Return the numbers in the names of each group's images."""
    manifest = described(source, **settings)
    members = defaultdict(set)
    for name, group in zip(manifest.files.names(), manifest.groups, strict=True):
        members[group].add(int(re.findall(r"\d+", name)[-1]))
    return set(map(frozenset, members.values()))


@pytest.fixture
def loose(tmp_path):
    return write_images(tmp_path / "data", [f"{number}.png" for number, _, _ in SHOTS])


@pytest.mark.parametrize(
    ("name", "header", "cell", "options"),
    [
        ("metadata.csv", ["isic_id", "patient_id"], "im{}", {}),
        ("metadata.csv", ["Bildnummer", "patient_id"], "{}", {}),
        ("patients.txt", ["file", "patient_id"], "im{}.png", {"delimiter": "\t", "encoding": "utf-16"}),
        ("stroke_prediction.csv", ["file", "patient_id"], "im{}.png", {}),
        ("metadata.csv", ["file", "patient_id", "probability"], "im{}.png", {}),
    ],
)
def test_any_table_beside_class_folders_gives_its_patients(tmp_path, name, header, cell, options):
    stem = cell.removesuffix(".png")
    write_images(tmp_path, [f"{label}/{stem.format(number)}.png" for number, label, _ in SHOTS])
    rows = [[cell.format(number), patient, 0.5][: len(header)] for number, _, patient in SHOTS]
    write_rows(tmp_path / name, [header, *rows], **options)
    assert groups_of(tmp_path) == PATIENTS


def test_predictions_notes_and_annotations_give_no_labels(loose):
    write_rows(loose / "predictions.csv", [["file", "label", "patient"], *((f"{n}.png", *rest) for n, *rest in SHOTS)])
    (loose / "readme.txt").write_text("Our images\n100.png is blurred\nAsk Ann\nSee the paper\n")
    write_rows(loose / "history.csv", [["epoch", "phase"], *((number, label) for number, label, _ in SHOTS)])
    for number, label, _ in SHOTS:
        (loose / f"{number}.txt").write_text(f"{number}.png {label}\n")
    assert {label for _, label, _ in contents(loose)} == {None}


def test_many_batches_may_each_have_a_table(tmp_path):
    write_images(tmp_path, [f"lot {patient}/{number}.png" for number, _, patient in SHOTS])
    for patient in {patient for _, _, patient in SHOTS}:
        rows = [(f"{number}.png", label) for number, label, own in SHOTS if own == patient]
        write_rows(tmp_path / f"lot {patient}" / "labels.csv", [["file", "label"], *rows])
    with pytest.raises(UserError, match="--label-column label"):
        described(tmp_path)
    labels = {name[-7:-4]: label for name, label, _ in contents(tmp_path, label_column="label")}
    assert labels == {str(number): label for number, label, _ in SHOTS}


def test_lists_called_train_and_val_are_splits(loose):
    write_rows(loose / "train.txt", [(f"{number}.png", label) for number, label, _ in SHOTS[:20]], " ")
    write_rows(loose / "val.txt", [(f"{number}.png", label) for number, label, _ in SHOTS[20:]], " ")
    assert contents(loose) == [(f"{n}.png", label, "train" if n < 120 else "val") for n, label, _ in SHOTS]


@pytest.mark.parametrize("heading", ["PID", "animal_id", "Pflanze"])
def test_a_column_that_behaves_as_groups_is_asked_about(loose, heading):
    write_rows(loose / "labels.csv", [["id", "label", heading], *SHOTS])
    with pytest.raises(UserError, match=f"--group-column {heading}"):
        described(loose)
    assert groups_of(loose, group_column=heading) == PATIENTS
    assert len(groups_of(loose, group_column="none")) == len(SHOTS)


def test_a_resumed_run_is_not_asked_about_groups(loose):
    write_rows(loose / "labels.csv", [["id", "label", "PID"], *SHOTS])
    names = [f"{number}.png" for number, _, _ in SHOTS]
    choice = Choice(names[:20], names[20:], [])
    manifest = read_manifest(DataRequest(str(loose), Data(), Purpose.RUN, holds_out=True, recall=lambda _: choice))
    assert manifest.is_learned.tolist() == 20 * [True] + 4 * [False]


def test_other_columns_raise_no_question(loose):
    rows = [(number, label, "ab".index(label), number, number % 3, number % 11) for number, label, _ in SHOTS]
    write_rows(loose / "labels.csv", [["id", "label", "class_id", "photo_id", "camera", "age"], *rows])
    assert len(groups_of(loose)) == len(SHOTS)


def test_a_patient_who_is_named_in_the_first_row_alone_is_asked_about(loose):
    rows = [(number, label, "" if number % 2 else patient) for number, label, patient in SHOTS]
    with pytest.raises(UserError, match="fill it down"):
        described(write_rows(loose / "labels.csv", [["id", "label", "Patient"], *rows]))


def test_two_patients_are_two_groups(loose):
    rows = [(number, label, number % 2) for number, label, _ in SHOTS]
    assert len(groups_of(write_rows(loose / "labels.csv", [["id", "label", "patient_id"], *rows]))) == 2


@pytest.mark.parametrize("header", [["category", "diagnosis"], ["label", "class"], ["x", "y"]])
def test_of_two_columns_with_usual_names_neither_is_guessed(loose, header):
    rows = [(number, number % 3, label) for number, label, _ in SHOTS]
    with pytest.raises(UserError, match="Several columns"):
        described(write_rows(loose / "labels.csv", [["id", *header], *rows]))


@pytest.mark.parametrize("is_given", [False, True])
def test_each_sheet_of_a_workbook_counts(loose, is_given):
    source = loose / "labels.xlsx" if is_given else loose
    labels = [["id", "label"], *(shot[:2] for shot in SHOTS)]
    patients = [["id", "patient"], *(shot[::2] for shot in SHOTS)]
    counts = [["label", "count"], ["a", 112], ["b", 112]]
    write_sheets(loose / "labels.xlsx", train=labels[:21], test=labels[:1] + labels[21:], who=patients, counts=counts)
    assert contents(source) == [(f"{n}.png", label, "train" if n < 120 else "test") for n, label, _ in SHOTS]
    assert groups_of(source) == PATIENTS

    write_sheets(loose / "labels.xlsx", draft=labels, corrected=[labels[0], (100, "b"), *labels[2:]])
    with pytest.raises(UserError, match="different labels"):
        described(source)


@pytest.mark.parametrize(("subject", "is_asked"), [("patient", False), ("plant", True)])
def test_subjects_that_are_numbered_anew_in_each_class_are_groups(tmp_path, subject, is_asked):
    zooms = ("40X", "100X", "200X", "400X")
    write_images(tmp_path, [f"{c}/{zoom}/{subject}{n}/{n}.png" for c in "ab" for zoom in zooms for n in range(5)])
    if is_asked:
        with pytest.raises(UserError, match=r"100X.*folders:2.*plant0.*folders:3"):
            described(tmp_path)
    assert groups_of(tmp_path, group_column="folders:3" if is_asked else "") == {frozenset({n}) for n in range(5)}


def test_patients_may_lie_above_the_classes(tmp_path):
    write_images(tmp_path, [f"patient{n}/{label}/{n}.png" for n in range(6) for label in "abcd"])
    with pytest.raises(UserError, match="--label-column folders:2"):
        described(tmp_path)
    assert [label for _, label, _ in contents(tmp_path, label_column="folders:2")] == 6 * list("abcd")
    assert groups_of(tmp_path, label_column="folders:2") == {frozenset({n}) for n in range(6)}
    assert len(set(described(tmp_path, label_column="folders").labels)) == 6
    with pytest.raises(UserError, match="no level 3"):
        described(tmp_path, label_column="folders:3")


@pytest.mark.parametrize("pattern", ["cars_{split}/{label}", "{label}_{split}", "cars {split}/{label}-{split}"])
def test_a_split_may_be_part_of_a_folders_name(tmp_path, pattern):
    places = [(label, split) for label in "ab" for split in ("test", "train")]
    write_images(tmp_path, [pattern.format(label=label, split=split) + "/1.png" for label, split in places])
    assert sorted(row[1:] for row in contents(tmp_path)) == places


def test_a_manifest_reads_back_when_most_files_are_annotations(tmp_path):
    write_images(tmp_path / "data", [f"Images/{label}/{number}.png" for number, label, _ in SHOTS])
    (tmp_path / "data/Annotations").mkdir()
    for number in range(60):
        (tmp_path / f"data/Annotations/{number}.xml").write_text("<annotation/>")
    rows = api.describe(tmp_path / "data", output=tmp_path / "data/first.csv")
    assert len(rows) == len(SHOTS) + 60
    write_manifest(described(tmp_path / "data/first.csv"), tmp_path / "data/second.csv")
    assert read_table(tmp_path / "data/second.csv") == rows


def test_a_heading_with_a_number_is_no_missing_file(loose):
    table = write_rows(loose / "labels.csv", [["Photo 2024", "Rust"], *((f"{n}.png", label) for n, label, _ in SHOTS)])
    assert not described(table, label_column="Rust").others


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps every time of a file that is overwritten")
def test_a_copy_is_found_after_it_has_replaced_a_file_of_its_size_and_date(tmp_path):
    paths = [tmp_path / f"{number}.bmp" for number in range(3)]
    for number, path in enumerate(paths):
        picture(number).save(path)
        os.utime(path, (1e9, 1e9))
    assert len(groups_of(tmp_path)) == 3
    shutil.copy2(paths[0], paths[1])
    assert groups_of(tmp_path) == {frozenset({0, 1}), frozenset({2})}


@pytest.mark.parametrize("settings", [{}, {"label_column": "label"}])
def test_a_sheet_of_rejected_images_adds_neither_images_nor_classes(loose, settings):
    labels = [["id", "label"], *(shot[:2] for shot in SHOTS[:20])]
    rejected = [["id", "reason"], (120, "blurred"), (121, "dark"), (122, "dark")]
    table = write_sheets(loose / "labels.xlsx", labels=labels, rejected=rejected)
    assert [row[:2] for row in contents(table, **settings)] == [(f"{n}.png", label) for n, label, _ in SHOTS[:20]]


def test_a_named_column_need_be_in_only_one_table(loose):
    write_rows(loose / "all.txt", [[f"{number}.png"] for number, _, _ in SHOTS])
    write_rows(loose / "facts.csv", [["id", "kind", "who", "fold"], *((*shot, shot[0] // 4) for shot in SHOTS[:20])])
    manifest = described(loose, label_column="kind", group_column="who", split_column="fold=25")
    assert manifest.labels.tolist() == [label for _, label, _ in SHOTS[:20]] + 4 * [""]
    assert manifest.is_scored.tolist() == 4 * [True] + 20 * [False]
    assert len(set(manifest.groups)) == 14
    with pytest.raises(UserError, match="has no column sort"):
        described(loose, label_column="sort")


def test_of_several_partitions_none_is_followed(loose):
    for fold in range(2):
        for split, remainder in (("train", fold), ("test", 1 - fold)):
            write_rows(loose / f"{split}_{fold}.txt", [[f"{n}.png"] for n, _, _ in SHOTS if n % 2 == remainder])
    assert {split for _, _, split in contents(loose)} == {"none"}


def test_two_odd_folders_among_the_classes_are_no_splits(tmp_path):
    classes = ["cat", "dog", "extra_test", "extra_train"]
    write_images(tmp_path, [f"{label}/1.png" for label in classes])
    assert [row[1:] for row in contents(tmp_path)] == [(label, "none") for label in classes]


def test_an_id_of_the_image_itself_is_no_group(loose):
    rows = [(f"{number}.png", number, label, box) for number, label, _ in SHOTS for box in range(2)]
    write_rows(loose / "boxes.csv", [["file", "image_id", "label", "xmin"], *rows])
    assert len(groups_of(loose)) == len(SHOTS)
