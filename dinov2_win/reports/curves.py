"""The charts of runs' metrics. This module does not import torch."""

from collections.abc import Mapping, Sequence

from dinov2_win.reports.charts import LineChart
from dinov2_win.storage.run_status import Row

_TITLES = {
    "knn_top1": "k-NN accuracy, %",
    "miou": "Patch k-NN mIoU, %",
    "total_loss": "Loss",
    "effective_rank": "Effective rank",
    "feature_spread": "Feature spread",
    "teacher_entropy": "Teacher entropy",
    "speed": "Images per second",
}


def with_speed(rows: list[Row], global_batch: int) -> list[Row]:
    """Add the images per second to a run's logged `rows`."""
    return [row | {"speed": global_batch / row["iter_time"]} for row in rows]


def charts_of(rows_by_run: Mapping[str, list[Row]]) -> list[LineChart]:
    """Return a chart for each main metric that any run has logged. A run by itself needs no name."""
    charts = []
    for metric, title in _TITLES.items():
        series = {name: _series([row for row in rows if metric in row], metric) for name, rows in rows_by_run.items()}
        if any(series.values()):
            charts.append(LineChart.of_several(title, series))
    return charts


def _series(rows: list[Row], metric: str) -> list[Sequence[float]]:
    """Return (step, value) for each row, with the ends of the interval if all rows have them."""
    bounds = [f"{metric}_low", f"{metric}_high"]
    columns = [metric, *bounds] if all(bound in row for row in rows for bound in bounds) else [metric]
    return [[_step_of(row), *(row[name] for name in columns)] for row in rows]


def _step_of(row: Row) -> float:
    """A row belongs after its step, unless its scores were taken before that."""
    return row.get("scored_step", row["iteration"] + 1)
