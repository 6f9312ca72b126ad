"""A column of labels settles the task that a person would see in it, or else is asked about."""

import csv
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import picture

from dinov2_win.config.schema import Data
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import as_number, tags_of
from dinov2_win.errors import UserError


def read_column(cells, heading="label", task="auto"):
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", heading), *((f"{row}.png", cell) for row, cell in enumerate(cells))])
    for row in range(len(cells)):
        picture(row).save(f"{row}.png")
    return read_manifest(DataRequest("labels.csv", Data(task=task), Purpose.SCORE, holds_out=True))


@pytest.mark.parametrize("form", ["{}.125", "{},5", "{}.5%", "{}.5 %"])
def test_numbers_are_read_as_people_write_them(form):
    manifest = read_column([form.format(number) for number in range(12)] + ["20."], "cover")
    assert manifest.task == "regress"
    assert sorted(int(as_number(label)) for label in manifest.labels) == [*range(12), 20]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["945", "1,503", "2,750", "800", "12,000"], "thousands"),
        (["945", "1.503", "2.750", "800"], "thousands"),
        (["1,2", "2,3", "1", "3"], "--task multilabel"),
        (["20", "21", "25", "34"], "--task regress"),
    ],
)
def test_numbers_with_two_readings_are_asked_about(cells, words):
    with pytest.raises(UserError, match=words):
        read_column(cells * 3)


def test_numbers_with_a_unit_are_not_taken_for_classes():
    with pytest.raises(UserError, match="without the unit"):
        read_column(["5 g", "7.5 g", "12g"] * 4, "weight")


def test_a_slip_in_a_column_of_any_name_is_found():
    with pytest.raises(UserError, match="#DIV/0!"):
        read_column([f"{number}.25" for number in range(20)] + ["#DIV/0!"], "area")


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (["tree;green (dark)", "tree", "green (dark)"], {"tree", "green (dark)"}),
        (["['a', 'b']", "['a']", "[]"], {"a", "b"}),
        (["a b", "a c", "a", "b c"], {"a", "b", "c"}),
        (["1,2", "2,3", "1", "3"], {"1", "2", "3"}),
    ],
)
def test_tags_keep_their_spelling(cells, tags):
    assert {tag for label in read_column(cells * 3, task="multilabel").labels for tag in tags_of(label)} == tags


def test_the_only_label_among_unlabeled_images_is_not_taken_for_the_good_one():
    with pytest.raises(UserError, match="--good-class"):
        read_column(["scratch"] * 3 + [""] * 9, task="anomaly")


@pytest.mark.parametrize(("name", "dtype"), [("a.tif", np.uint16), ("a.tif", np.float32), ("a.png", np.uint16)])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_exported_example_reads_deep_colors_as_we_do(name, dtype, channels):
    pytest.importorskip("onnxruntime")
    from dinov2_win.inference import onnx_example

    values = 700 + 10 * np.array(picture(0), dtype)
    if name.endswith(".tif"):
        tifffile.imwrite(name, values, photometric="rgb")
    else:
        Path(name).write_bytes(imagecodecs.png_encode(values))
    example = object.__new__(onnx_example.Model)  # Reading needs no network.
    example.view = {"mean": [0.5] * channels, "value_range": [700, 2000]}
    expected = decode(ImageRef(name, name), Decoding(channels=channels, value_range=[700, 2000]))
    np.testing.assert_allclose(example.read(Path(name)), expected, atol=1)
