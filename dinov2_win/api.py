"""The commands as Python functions, for scripts and notebooks.

Each call runs in a process of its own, which prints through this one. So a script needs no `__main__` guard, and its
threads, signals, random numbers, environment and GPU memory stay as they were.

Arguments are named after the commands' flags. `overrides` holds settings, such as {"augment.preset": "overhead"}, and
any further flag is a keyword, such as `nproc=2` or `quick=True`. Bad input raises `UserError`, and other failures
`RunError`.
"""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dinov2_win.cli.embedded import run_command
from dinov2_win.data.manifest.csv_file import from_cell
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import files

__all__ = [
    "Embeddings",
    "Prediction",
    "RunError",
    "TrainResult",
    "UserError",
    "embed",
    "evaluate",
    "export",
    "predict",
    "train",
]

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]
Overrides = Mapping[str, object] | None

_POSITION_KEYS = ["frame", "x", "y"]


@dataclass(frozen=True)
class TrainResult:
    """A run that is complete or paused. It can be given wherever weights are wanted."""

    output_dir: Path
    weights: Path
    report: Path
    metrics: list[dict[str, float]]  # the lines of training_metrics.json

    def __fspath__(self) -> str:
        return str(self.output_dir)


@dataclass(frozen=True)
class Embeddings:
    """The features of some images, with a row for each."""

    files: list[str]
    features: np.ndarray  # [images, D]
    patches: np.ndarray | None  # [images, rows, columns, D], if they were asked for
    positions: dict[str, np.ndarray]  # `x` and `y` for tiles, and `frame` for frames
    left_out: dict[str, str]  # why each file that has no row has none


@dataclass(frozen=True)
class Prediction:
    """What a model says of one image: its label and the probability of that, or else the file with its mask."""

    file: str
    label: str | None = None
    probability: float | None = None
    mask: Path | None = None
    position: dict[str, int] | None = None  # of a tile or a frame
    left_out: str | None = None  # why it has none of these


def train(
    data: Sources | None = None,
    *,
    val_data: Sources | None = None,
    output_dir: PathLike | None = None,
    config: PathLike | None = None,
    init: PathLike | None = None,
    steps: int | None = None,
    overrides: Overrides = None,
    **flags: object,
) -> TrainResult:
    """Start or resume a run, and wait for it. An interrupt saves the run, and then raises KeyboardInterrupt."""
    named = {
        "data": data,
        "val_data": val_data,
        "output_dir": output_dir,
        "config": config,
        "init": init,
        "steps": steps,
    }
    output = run_command("train", [], named | flags, overrides)
    if output is None:
        raise UserError("Without `data` that was only a trial, which saves nothing.")
    lines = (output / "training_metrics.json").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines if line.startswith(b'{"iteration"')]
    return TrainResult(output, output / "teacher_checkpoint.pth", output / "report.html", rows)


def evaluate(
    protocol: Literal["knn", "linear", "logreg", "segmentation"] = "knn",
    *,
    weights: PathLike,
    data: Sources | None = None,
    train_data: Sources | None = None,
    val_data: Sources | None = None,
    output_dir: PathLike | None = None,
    baseline: PathLike | None = None,
    overrides: Overrides = None,
    **flags: object,
) -> dict[str, Any]:
    """Score a backbone. Return the content of results.json, with the folder to `predict` from as "output_dir"."""
    named = {"weights": weights, "data": data, "train_data": train_data, "val_data": val_data, "baseline": baseline}
    output = run_command("evaluate", [protocol], named | {"output_dir": output_dir} | flags, overrides)
    assert output is not None, "An evaluation always has a folder."
    return json.loads((output / "results.json").read_bytes()) | {"output_dir": str(output)}


def embed(
    weights: PathLike,
    data: Sources,
    *,
    output: PathLike | None = None,
    patches: bool = False,
    overrides: Overrides = None,
    **flags: object,
) -> Embeddings:
    """Return the features of images. With `output`, they are also kept in that .npz file."""
    if output is not None and Path(output).suffix.lower() != ".npz":
        raise UserError(f"The output {output} must be a file whose name ends in .npz.")
    with files.scratch_folder() as scratch:
        path = Path(output or Path(scratch, "features.npz"))
        named = {"weights": weights, "data": data, "output": path, "patches": patches}
        run_command("embed", [], named | flags, overrides)
        with np.load(files.full_path(path)) as arrays:
            positions = {key: arrays[key] for key in _POSITION_KEYS if key in arrays}
            left_out = dict(arrays["left_out"].tolist())
            return Embeddings(arrays["files"].tolist(), arrays["features"], arrays.get("patches"), positions, left_out)


def predict(
    model: PathLike, data: Sources, *, output: PathLike | None = None, overrides: Overrides = None, **flags: object
) -> list[Prediction]:
    """Apply the model in an evaluation's folder. `output` is a CSV file to keep, or the folder that masks need."""
    with files.scratch_folder() as scratch:
        target = Path(output or Path(scratch, "predictions.csv"))
        run_command("predict", [], {"model": model, "data": data, "output": target} | flags, overrides)
        table = target if target.suffix.lower() == ".csv" else target / "predictions.csv"
        with files.full_path(table).open(encoding="utf-8-sig", newline="") as file:
            return [_prediction(row, target) for row in csv.DictReader(file)]


def export(
    weights: PathLike,
    format: Literal["hub", "timm", "hf", "onnx"],
    output_dir: PathLike,
    *,
    overrides: Overrides = None,
    **flags: object,
) -> Path:
    """Write a backbone for another library, and return its folder."""
    run_command("export", [], {"weights": weights, "format": format, "output_dir": output_dir} | flags, overrides)
    return Path(output_dir)


def _prediction(row: dict[str, str], output: Path) -> Prediction:
    """Undo what keeps a spreadsheet from running a cell."""
    file = row["file"].removeprefix("./")
    if row.get("left_out"):
        return Prediction(file, left_out=row["left_out"])
    position = {key: int(row[key]) for key in _POSITION_KEYS if key in row} or None
    if "mask" in row:
        return Prediction(file, mask=output / row["mask"], position=position)
    return Prediction(file, from_cell(row["label"]), float(row["probability"]), position=position)
