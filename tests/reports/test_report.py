"""The reports of runs and of evaluations, in a real browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import opened, write_scenes
from helpers import command_here, train_here

from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.reports.charts import LineChart
from dinov2_win.reports.feature_maps import pca_picture
from dinov2_win.storage.reading import read_weights

AWKWARD = "<img src=x onerror=alert(1)> & a very long name of a class " + "w" * 60


def look_at(browser, path, width):
    """Open a page, and check that it stands alone and fits the window."""
    page = browser.new_page(viewport={"width": width, "height": 700})
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path(path).resolve().as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for table in page.locator("table.classes").all():
        assert table.evaluate("table => table.offsetWidth <= table.parentElement.clientWidth"), "A column is cut off."
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("#verdict").bounding_box()["y"] < 200
    return page


@pytest.mark.parametrize("width", [1400, 360])
def test_a_runs_report_shows_its_proof(browser, width, photos, other_photos):
    for folder, source in {"train": photos, "val": other_photos}.items():
        shutil.copytree(source, folder)
        Path(folder, "red").rename(Path(folder, AWKWARD))
    train_here("train", "run", "--val-data", "val", "--steps", 2)
    page = look_at(browser, "run/report.html", width)

    assert "k-NN went from" in page.inner_text("#verdict")
    assert page.locator(".classes tr").first.inner_text().split()[:5] == [
        "Class",
        "Images",
        "Before",
        "After",
        "Change",
    ]
    assert page.locator(".classes th", has_text="onerror").text_content() == AWKWARD
    shares = [
        [int(cell or 0) for cell in map(str.strip, row.locator("td").all_inner_texts())]
        for row in page.locator(".confusion tr").all()[1:]
    ]
    assert [sum(row) for row in shares] == [100] * 3
    assert page.locator(".neighbors figcaption").count() == 2 * 6 * 6
    assert page.locator("svg").first.locator("text").count() >= 5
    assert "26 images in" in page.inner_text("dl")
    assert f"torch {torch.__version__}" in page.inner_text("dl")


def test_evaluations_have_reports_too(browser, finished_run, photos, tmp_path):
    weights = ("--weights", finished_run, "--baseline", finished_run, "--output-dir", "out")
    for protocol, data in {"knn": photos, "segmentation": write_scenes(tmp_path / "scenes")}.items():
        command_here("evaluate", protocol, "--quick", *weights, "--data", data)
        results = json.loads(Path("out/results.json").read_text())
        for width in (1400, 360):
            page = look_at(browser, "out/report.html", width)
            assert f"{results.get('miou') or results['top1']:.2f}%" in page.inner_text("#verdict")
            assert page.locator(".classes tr > th:first-child").all_text_contents()[1:] == list(results["per_class"])


def test_a_chart_has_round_ticks_and_a_band():
    chart = LineChart.of("k-NN", [(0, 61.8, 58.7, 64.8), (300, 71.4, 68.5, 74.1), (600, 73.9, 71.1, 76.5)])
    assert [tick.label for tick in chart.y_ticks] == ["55", "60", "65", "70", "75", "80"]
    assert [tick.label for tick in chart.x_ticks] == ["0", "200", "400", "600"]
    assert chart.lines[0].points[0] == (chart.left, pytest.approx(chart.bottom - 150 * 6.8 / 25))
    assert len(chart.lines[0].band) == 6
    assert len(LineChart.of("flat", [(0, 0.0)]).y_ticks) == 2


def test_the_colors_of_a_second_picture_match_the_firsts(finished_run, photos):
    extractor = FeatureExtractor(DistContext(), read_weights(str(finished_run)), Resources())
    arguments = (extractor, opened(photos), np.arange(26))
    first, components = pca_picture(*arguments, earlier=None)
    second, _ = pca_picture(*arguments, earlier=components[:, [2, 0, 1]] * [1, -1, 1])

    red, green, blue = np.asarray(first, int)[-50:, :50].transpose(2, 0, 1)
    assert np.abs(np.asarray(second, int)[-50:, :50] - np.dstack([blue, 255 - red, green])).max() <= 1
