"""The report's page. What training puts into it is tested with the run folder."""

import re
from pathlib import Path

from helpers import tiny_config

from dinov2_win.data.datasets.opening import open_dataset
from dinov2_win.visualization.report import Report


def render(photos, rows, verdict=""):
    report = Report(Path("report.html"), store=Path("pictures"), config=tiny_config(), data=open_dataset(str(photos)))
    report.write(step=8, verdict=verdict, rows=rows)
    return Path("report.html").read_text("utf-8")


def test_a_chart_spans_its_plot_and_shows_the_latest_value(photos):
    rows = [
        {"iteration": 0, "iter_time": 1.0, "total_loss": 9.0},
        {"iteration": 3, "iter_time": 1.0, "total_loss": 7.0},
        {"iteration": 7, "iter_time": 1.0, "total_loss": 8.0},
    ]

    page = render(photos, rows)

    loss_line, speed_line = re.findall(r'<polyline points="(.*?)"', page)
    assert loss_line.split() == ["52.0,10.0", "191.0,148.0", "330.0,79.0"]
    assert speed_line.split() == ["52.0,148.0", "191.0,148.0", "330.0,148.0"]
    assert "Loss: 8<" in page
    assert ">step 8<" in page


def test_text_stays_text_and_empty_sections_are_left_out(photos):
    page = render(photos, rows=[], verdict="<i>1 & 2</i>")

    assert "&lt;i&gt;1 &amp; 2&lt;/i&gt;" in page
    assert re.findall(r"<h2>(.*?)</h2>", page) == ["What training sees"]
