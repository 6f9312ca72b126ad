"""Jobs get the data as the page shows it: what was given, with the user's edits, and nothing else frozen in."""

import shutil
from pathlib import Path

import pytest
from helpers import class_folders, metrics, picture, request, train_here

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import as_plain_location
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.system.files import full_path
from dinov2_win.web.labels import Labels
from dinov2_win.web.moves import follow_move


def described(data, *arguments):
    """Return a function that gives the labels as they then are."""
    end = request("describe", "--data", data, "--output", "work/read/manifest.csv", *arguments).run()
    return lambda: Labels(Path(end.output), end.facts, Path("work").resolve())


def at(name):
    return as_plain_location(Path(name).resolve())


def as_a_job_reads(labels):
    asked = DataRequest(str(labels.snapshot(Path.cwd())), Data(image_folder="."), Purpose.SCORE, holds_out=True)
    return read_manifest(asked.for_task(labels.task or "auto"))


def test_classes_that_look_like_numbers_stay_classes_and_new_ones_come_last():
    data = class_folders(Path("data"), {"red": 5, "green": 5, "blue": 5})
    for old, new in zip(("red", "green", "blue"), ("0.1", "0.5", "2.5")):
        (data / old).rename(data / new)
    labels = described(data)
    labels().give([at("data/0.1/0.jpg")], "0.05")
    assert as_a_job_reads(labels()).task == "classify"
    assert labels().classes == ["0.1", "0.5", "2.5", "0.05"]


def test_leaving_out_one_copy_across_a_split_lets_the_other_in_and_can_be_undone():
    class_folders(Path("data/train"), {"red": 4, "green": 4})
    class_folders(Path("data/val"), {"red": 2, "green": 2}, seed=1)
    shutil.copy("data/train/red/0.jpg", "data/val/red/copy.jpg")
    labels = described("data")
    labels().leave_out([at("data/val/red/copy.jpg")])
    manifest = as_a_job_reads(labels())
    assert (manifest.is_learned.sum(), manifest.is_scored.sum()) == (8, 4)
    labels().undo([at("data/val/red/copy.jpg")])
    assert not labels().edits


def test_an_unlabeled_validation_folder_is_scored_on_once_it_is_labeled():
    class_folders(Path("data/train"), {"red": 5, "green": 5})
    Path("data/val").mkdir()
    for number in range(3):
        picture(number).save(f"data/val/{number}.png")
    labels = described("data")
    assert labels().counts[""] == 3
    labels().give([at(f"data/val/{number}.png") for number in range(3)], "red")
    manifest = as_a_job_reads(labels())
    assert (manifest.is_learned.sum(), manifest.is_scored.sum()) == (10, 3)


@pytest.mark.windows
def test_labels_follow_their_images_and_a_snapshot_can_keep_our_split():
    class_folders(Path("data"), {"red": 5, "green": 5})
    labels = described("data")
    labels().give([at("data/red/0.jpg")], "rare")
    assert [
        labels().snapshot(Path.cwd(), holds_out).read_text("utf-8-sig").count(",val,") for holds_out in (False, True)
    ] == [0, 2]
    Path("data").rename("moved")
    follow_move(*map(full_path, ("work", "data", "moved")))
    assert described("moved")().rows[at("moved/red/0.jpg")].label == "rare"


@pytest.mark.parametrize("new_root", ["data", "data/all/red", "copy"])
def test_labels_stay_on_their_images_in_a_folder_above_or_below_and_in_a_copy(new_root):
    class_folders(Path("data/all"), {"red": 5, "green": 5})
    shutil.copytree("data/all", "copy")
    shutil.copytree("data/all/green", "data/all/red/red")  # Other images have the same names below the new root.
    described("data/all")().give([at("data/all/red/0.jpg")], "rare")
    follow_move(*map(full_path, ("work", "data/all", new_root)))
    assert described(new_root)().edited == [at("copy/red/0.jpg" if new_root == "copy" else "data/all/red/0.jpg")]


def test_a_paused_run_resumes_after_its_images_have_moved():
    class_folders(Path("data"), {"red": 8, "green": 8})
    table = described("data")().snapshot(full_path("data"))
    train_here(table, "run", "--val-data", table, "--image-folder", "data", "--stop-at", 2)
    Path("data").rename("moved")
    train_here(table, "run", "--val-data", table, "--image-folder", "moved")
    assert len(metrics("run")) == 8


def test_a_class_keeps_its_key_and_a_digit_is_its_own():
    class_folders(Path("data"), {"red": 4})
    labels = described("data/red")
    first, second, third, fourth = labels().rows
    labels().give([first, second], "cracked")
    labels().give([third], "intact")
    labels().give([first], "intact")
    labels().give([fourth], "7")
    assert labels().keys == {"cracked": "1", "intact": "2", "7": "7"}
    labels().undo([second])
    assert labels().keys == {"intact": "2", "7": "7"}


def test_each_column_of_labels_has_its_own_edits_and_grades_are_asked_about():
    class_folders(Path("data"), {"red": 9})
    rows = [f"{number}.jpg,{'ab'[number % 2]},{number % 3}" for number in range(9)]
    Path("data/red/table.csv").write_text("\n".join(["file,kind of leaf,severity", *rows]))
    described("data/red", "--label-column", "kind of leaf")().give([at("data/red/0.jpg")], "c")
    grades = described("data/red", "--label-column", "severity")()
    assert grades.counts == {"0": 3, "1": 3, "2": 3}
    assert [path.name for path in grades.other_tables] == ["labels-kind-of-leaf.csv"]
    assert "--task regress" in grades.question
    assert described("data/red/table.csv", "--label-column", "kind of leaf")().counts["c"] == 1


def test_a_columns_edits_do_not_depend_on_what_its_table_is_called():
    class_folders(Path("data"), {"red": 4})
    rows = [f"{number}.jpg,{'ab'[number % 2]}" for number in range(4)]
    table = Path("data/red/table.csv")
    table.write_text("\n".join(["file,kind", *rows]))
    described("data/red", "--label-column", "kind")().give([at("data/red/0.jpg")], "c")
    table.rename("data/red/list of leaves.csv")
    assert described("data/red", "--label-column", "kind")().counts["c"] == 1
