"""Jobs get the data as the page shows it: what was given, with the user's edits, and nothing else frozen in."""

import shutil
from pathlib import Path

import pytest
from helpers import class_folders, picture, request

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import as_plain_location
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.web.labels import Labels


def described(data, *arguments):
    """Return a function that gives the labels as they then are."""
    end = request("describe", "--data", data, "--output", "work/read/manifest.csv", *arguments).run()
    return lambda: Labels(Path(end.output), end.facts, Path("work").resolve())


def at(name):
    return as_plain_location(Path(name).resolve())


def as_a_job_reads(labels, **options):
    asked = DataRequest(str(labels.snapshot(**options)), Data(), Purpose.SCORE, holds_out=True)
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
    assert [labels().snapshot(holds_out).read_text("utf-8-sig").count(",val,") for holds_out in (False, True)] == [0, 2]
    Path("data").rename("moved")
    labels().follow(at("data"), at("moved"))
    assert described("moved")().rows[at("moved/red/0.jpg")].label == "rare"
