"""Polygons in each format give the masks that were drawn."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import picture

from dinov2_win.config.schema import Data
from dinov2_win.data.images.drawings import Drawing, Shape
from dinov2_win.data.manifest.annotations import coco
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NO_MASK
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.transforms.masked_views import read_labels
from dinov2_win.errors import UserError
from dinov2_win.evaluation.scored_data import ScoredData, ScoredSets
from dinov2_win.evaluation.tasks import SegmentationTask
from dinov2_win.training.start.run_data import RunData

WIDTH, HEIGHT = 48, 40
NUMBERS = range(6)


def corners(number):
    left, top, right, bottom = 4 + 3 * number, 8, 30 + number, 24
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def write_coco():
    images = [{"id": own, "file_name": f"{own}.png", "width": WIDTH, "height": HEIGHT} for own in NUMBERS]
    shapes = [{"image_id": own, "category_id": 7, "segmentation": [corners(own).ravel().tolist()]} for own in NUMBERS]
    content = {"images": images, "annotations": shapes, "categories": [{"id": 7, "name": "rust"}]}
    Path("data/instances.json").write_text(json.dumps(content))


def write_labelme():
    for number in NUMBERS:
        shape = {"label": "rust", "shape_type": "rectangle", "points": corners(number)[::2].tolist()}
        content = {"shapes": [shape], "imageWidth": WIDTH, "imageHeight": HEIGHT}
        Path(f"data/images/{number}.json").write_text(json.dumps(content))


def write_yolo():
    Path("data/labels").mkdir()
    Path("data/data.yaml").write_text("names: [rust]")
    for number in NUMBERS:
        shares = (corners(number) / (WIDTH, HEIGHT)).ravel()
        Path(f"data/labels/{number}.txt").write_text(" ".join(["0", *map(str, shares)]))


@pytest.mark.parametrize("write", [write_coco, write_labelme, write_yolo])
def test_each_image_gets_its_own_polygons(write):
    Path("data/images").mkdir(parents=True)
    for number in NUMBERS:
        picture(number, (WIDTH, HEIGHT)).save(f"data/images/{number}.png")
    write()
    request = DataRequest("data", Data(task="auto"), Purpose.SCORE, holds_out=True)
    task = SegmentationTask.open(read_manifest(request), ScoredSets(ScoredData("data")), request.settings, 3)
    assert task.legend.names == ["background", "rust"]
    assert len(task.train.images) + len(task.val.images) == len(NUMBERS)
    for index in task.train.indices:
        (left, top), _, (right, bottom), _ = corners(int(Path(task.train.images.file_name(index)).stem))
        expected = np.zeros((HEIGHT, WIDTH))
        expected[top:bottom, left:right] = 1
        np.testing.assert_array_equal(
            read_labels(task.train.mask(index), task.legend, (HEIGHT, WIDTH), 10**6), expected
        )


@pytest.mark.parametrize("counts", [[2, 3, 1, 2, 4], "231O3"], ids=["plain", "packed"])
def test_cocos_runs_are_read(counts):
    image = {"id": 1, "file_name": "a.png", "width": 4, "height": 3}
    annotation = {"image_id": 1, "category_id": 1, "segmentation": {"counts": counts, "size": [3, 4]}}
    found = coco.read({"images": [image], "annotations": [annotation], "categories": [{"id": 1, "name": "rust"}]})
    assert found.images[0].shapes[0].runs == [2, 3, 1, 2, 4]


def test_a_window_of_a_drawing_is_that_part_of_the_whole():
    triangle = Shape("a", [2.2, -3, 37.5, 11.1, 9, 28.4])
    drawing = Drawing(40, 30, [(2, Shape("b", runs=[305, 20, 875])), (1, triangle)])
    whole = drawing.draw(0, 0, 40, 30)
    assert (whole[5:25, 10] == 2).all()
    assert (whole > 0).sum() == pytest.approx(triangle.area, rel=0.03)
    for left, top in [(0, 0), (8, 4), (28, 20)]:
        np.testing.assert_array_equal(drawing.draw(left, top, 12, 10), whole[top : top + 10, left : left + 12])


@pytest.mark.parametrize(
    ("write", "folder", "mask"),
    [(write_coco, "other", NO_MASK), (write_labelme, "good", NO_MASK), (write_yolo, "images/val", EMPTY_MASK)],
)
def test_an_image_does_not_get_the_polygons_of_its_namesake(write, folder, mask):
    for place in ("images", folder):
        Path("data", place).mkdir(parents=True)
    for number in NUMBERS:
        picture(number, (WIDTH, HEIGHT)).save(f"data/images/{number}.png")
    picture(9, (WIDTH, HEIGHT)).save(f"data/{folder}/0.png")
    write()
    for path in Path("data").glob("instances.json"):
        path.write_text(path.read_text().replace('"file_name": "', '"file_name": "images/'))
    manifest = read_manifest(DataRequest("data", Data(), Purpose.DESCRIPTION).for_task("segment"))
    masks = dict(zip(manifest.files.names(), manifest.masks))
    assert masks[f"{folder}/0.png"] == mask
    assert masks["images/0.png"] >= 0


def test_a_corrected_polygon_changes_the_fingerprint_by_which_fine_tuning_resumes():
    def fingerprint():
        request = DataRequest("data", Data(), Purpose.SCORE, holds_out=True).for_task("segment")
        return RunData.for_fine_tuning(request).train.fingerprint

    Path("data/images").mkdir(parents=True)
    for number in NUMBERS:
        picture(number, (WIDTH, HEIGHT)).save(f"data/images/{number}.png")
    write_coco()
    before = fingerprint()
    assert fingerprint() == before
    path = Path("data/instances.json")
    path.write_text(path.read_text().replace(" 24", " 25"))
    assert fingerprint().labels != before.labels


def yolo_images(splits=("",)):
    for split in splits:
        Path("data/images", split).mkdir(parents=True)
        for number in NUMBERS:
            picture(number + 10 * len(split), (WIDTH, HEIGHT)).save(Path("data/images", split, f"{number}.png"))
    write_yolo()


def read_for_fit():
    return read_manifest(DataRequest("data", Data(task="auto"), Purpose.SCORE, holds_out=True))


@pytest.mark.parametrize("line", ["0 0.5 0.5", "rust 0.1 0.1 0.5 0.1 0.5 0.5", "0 4 8 30 8 30 24"])
def test_a_faulty_line_is_named_and_does_not_make_background(line):
    yolo_images()
    path = Path("data/labels/2.txt")
    path.write_text(f"{path.read_text()}\n{line}")
    with pytest.raises(UserError, match=r"2\.txt: .*line 2"):
        read_for_fit()


def test_poses_are_no_polygons():
    yolo_images()
    Path("data/data.yaml").write_text("names: [person]\nkpt_shape: [2, 2]")
    with pytest.raises(UserError, match="no labels"):
        read_for_fit()


def test_an_image_with_only_a_box_is_not_background_and_one_without_anything_is(printed):
    yolo_images()
    Path("data/labels/0.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("data/labels/1.txt").unlink()
    assert read_for_fit().masks[:2].tolist() == [NO_MASK, EMPTY_MASK]
    assert "1.png, for all background" in printed()


def test_a_split_without_any_shape_is_not_scored_on():
    yolo_images(("train", "val"))
    Path("data/labels").rename("data/train")
    Path("data/labels").mkdir()
    Path("data/train").rename("data/labels/train")
    manifest = read_for_fit()
    assert {manifest.files.name(row).split("/")[1] for row in np.flatnonzero(manifest.is_scored)} == {"train"}
