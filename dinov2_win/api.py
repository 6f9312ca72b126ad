"""The commands as Python functions, for scripts and notebooks.

Each call runs in a process of its own, which prints through this one. So a script needs no `__main__` guard, and its
threads, signals, random numbers, environment and GPU memory stay as they were.

Arguments are named after the commands' flags. `overrides` holds settings, such as {"augment.preset": "overhead"}, and
any further flag is a keyword, such as `nproc=2` or `quick=True`. Bad input raises `UserError`, and other failures
`RunError`.
"""

import contextlib
import csv
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from dinov2_win import jobs
from dinov2_win.commands import request_class
from dinov2_win.commands.spelling import from_keywords
from dinov2_win.data.manifest.csv_file import from_cell
from dinov2_win.errors import RunError, UserError
from dinov2_win.inference.records import Prediction
from dinov2_win.storage import findings
from dinov2_win.system import events, files, logs

__all__ = [
    "Embeddings",
    "Prediction",
    "RunError",
    "TrainResult",
    "UserError",
    "audit",
    "compare",
    "describe",
    "embed",
    "evaluate",
    "export",
    "fit",
    "predict",
    "search",
    "train",
]

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]
Images = Sources | Image.Image | Iterable[PathLike | Image.Image]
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
    output = _run(
        "train",
        overrides,
        data=data,
        val_data=val_data,
        output_dir=output_dir,
        config=config,
        init=init,
        steps=steps,
        **flags,
    )
    if output is None:
        raise UserError("Without `data` that was only a trial, which saves nothing.")
    path = output / "training_metrics.json"
    lines = path.read_bytes().splitlines() if path.exists() else []  # A queued run has none yet.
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
    output = _run("evaluate", overrides, protocol=protocol, output_dir=output_dir, **named, **flags)
    assert output is not None, "An evaluation always has a folder."
    return json.loads((output / "results.json").read_bytes()) | {"output_dir": str(output)}


def fit(
    data: Sources,
    *,
    output_dir: PathLike,
    weights: PathLike | None = None,
    task: Literal["classify", "multilabel", "regress", "segment", "anomaly"] | None = None,
    train_backbone: bool = False,
    overrides: Overrides = None,
    **flags: object,
) -> dict[str, Any]:
    """Make a model. Return the content of results.json, with its folder as "output_dir". A paused one has only that."""
    named = {"data": data, "weights": weights, "task": task, "train_backbone": train_backbone}
    end = _run_job("fit", overrides, output_dir=output_dir, **named, **flags)
    assert end.output is not None, "A model always has a folder."
    results = {} if end.is_paused else json.loads(Path(end.output, "results.json").read_bytes())
    return results | {"output_dir": end.output}


def describe(data: Sources, *, overrides: Overrides = None, **flags: object) -> list[dict[str, str]]:
    """Print how a dataset is understood, and return the rows of its manifest."""
    with files.scratch_folder() as scratch:
        output = _run("describe", overrides, data=data, **({"output": Path(scratch, "manifest.csv")} | flags))
        assert output is not None, "It was given a file."
        return _table(output)


def audit(
    data: Sources,
    *,
    output_dir: PathLike,
    weights: PathLike | None = None,
    overrides: Overrides = None,
    **flags: object,
) -> dict[str, list[dict[str, str]]]:
    """Rank a dataset's faults. Return the rows of each table, by its name without `.csv`."""
    _run("audit", overrides, data=data, output_dir=output_dir, weights=weights, **flags)
    return {Path(name).stem: _table(Path(output_dir, name)) for name in findings.OF_AUDIT if name.endswith(".csv")}


def search(
    data: Sources, query: Images, *, weights: PathLike | None = None, overrides: Overrides = None, **flags: object
) -> list[dict[str, str]]:
    """Return the rows of the images that are most like each `query`, the nearest first."""
    with files.scratch_folder() as scratch:
        flags = {"output_dir": Path(scratch, "found")} | flags
        output = _run("search", overrides, data=data, query=_as_files(query, scratch), weights=weights, **flags)
        assert output is not None, "It was given a folder."
        return _table(output / findings.MATCHES)


def compare(
    runs: Sequence[PathLike] = (),
    *,
    recipes: Mapping[str, str] | None = None,
    overrides: Overrides = None,
    **flags: object,
) -> list[dict[str, str]]:
    """Compare runs, after training any `recipes`, which are arguments of `train` by their names. Return the scores."""
    output = _run("compare", overrides, runs=list(runs), recipe=recipes, **flags)
    assert output is not None, "A comparison always has a folder."
    return _table(output / findings.SCORES)


def embed(
    weights: PathLike,
    data: Images,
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
        _run("embed", overrides, weights=weights, data=_as_files(data, scratch), output=path, patches=patches, **flags)
        with np.load(files.full_path(path)) as arrays:
            positions = {key: arrays[key] for key in _POSITION_KEYS if key in arrays}
            left_out = dict(arrays["left_out"].tolist())
            return Embeddings(arrays["files"].tolist(), arrays["features"], arrays.get("patches"), positions, left_out)


def predict(
    model: PathLike, data: Images, *, output: PathLike | None = None, overrides: Overrides = None, **flags: object
) -> list[Prediction]:
    """Apply the model of `fit` or `evaluate`. `output` is a CSV file to keep, or the folder that masks need."""
    with files.scratch_folder() as scratch:
        target = Path(output or Path(scratch, "predictions.csv"))
        table = _run("predict", overrides, model=model, data=_as_files(data, scratch), output=target, **flags)
        assert table is not None, "Predictions always have a table."
        return [_prediction(row, target) for row in _table(table)]


def export(
    weights: PathLike | None = None,
    format: Literal["hub", "timm", "hf", "onnx"] = "onnx",
    output_dir: PathLike | None = None,
    *,
    model: PathLike | None = None,
    overrides: Overrides = None,
    **flags: object,
) -> Path:
    """Write a backbone for another library, or a whole `model` as ONNX. Return its folder."""
    _run("export", overrides, weights=weights, model=model, format=format, output_dir=output_dir, **flags)
    return Path(output_dir or "")


def _run(command: str, overrides: Overrides, **keywords: object) -> Path | None:
    """Run a job, and return its output."""
    end = _run_job(command, overrides, **keywords)
    return Path(end.output) if end.output else None


def _run_job(command: str, overrides: Overrides, **keywords: object) -> events.Finished:
    """Run a job, print its messages, and return how it has ended. An interrupt is raised once the job has saved."""
    settings = [f"{key}={_as_setting(value)}" for key, value in (overrides or {}).items()]
    request = from_keywords(request_class(command), keywords | {"overrides": settings})
    with files.scratch_folder() as scratch:
        job = jobs.start(request, Path(scratch), ends_with_caller=True)
        was_interrupted = False
        while True:
            try:
                for event in job.events():
                    if isinstance(event, events.Message):
                        _print(logs.as_line(event))
                break
            except KeyboardInterrupt:
                was_interrupted = True
                job.stop()
        if was_interrupted:
            raise KeyboardInterrupt
        end = job.result()
        if sys.stderr:  # Under pythonw there is none.
            sys.stderr.write(job.stray_output)
    if end.exit_code:
        raise RunError(f"{command} was stopped before its end.")
    return end


def _table(path: Path) -> list[dict[str, str]]:
    with files.full_path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _as_setting(value: object) -> str:
    if value is None or isinstance(value, list | tuple):
        return json.dumps(value, default=os.fspath)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):  # Nobody may be reading.
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _as_files(data: Images, folder: str) -> list[PathLike]:
    """Save any Pillow images in `folder`, each named by its position."""
    paths: list[PathLike] = []
    for position, item in enumerate(data if isinstance(data, Iterable) and not isinstance(data, str) else [data]):
        if isinstance(item, Image.Image):
            path = Path(folder, f"{position}.tif")  # That format holds every mode.
            ImageOps.exif_transpose(item).save(path)
            paths.append(path)
        elif isinstance(item, str | os.PathLike):
            paths.append(item)
        else:
            raise UserError(f"Give paths or Pillow images, and no {type(item).__name__}. See `Image.fromarray`.")
    return paths


def _prediction(row: dict[str, str], output: Path) -> Prediction:
    """Undo what keeps a spreadsheet from running a cell."""
    file = row["file"].removeprefix("./")
    if row.get("left_out"):
        return Prediction(file, left_out=row["left_out"])
    position = {key: int(row[key]) for key in _POSITION_KEYS if key in row} or None
    if "mask" in row:
        return Prediction(file, mask=output / row["mask"], position=position)
    return Prediction.of(file, from_cell(row["label"]), row, position=position)
