"""Fitting a model, predicting with it, and exporting it."""

from collections.abc import Iterator
from pathlib import Path

import flask
from werkzeug.wrappers import Response

from dinov2_win.data.datasets.specs import locate
from dinov2_win.data.manifest.csv_file import from_cell
from dinov2_win.inference.output_kinds import PREDICTIONS_FILE
from dinov2_win.system import files
from dinov2_win.web.job_view import JobView
from dinov2_win.web.pictures import root_of
from dinov2_win.web.views import common
from dinov2_win.web.views.common import Card, job_numbered, project_named, table_rows, workspace

blueprint = flask.Blueprint("models", __name__)


@blueprint.get("/datasets/<name>/fit")
def fit(name: str) -> str:
    """Offer a new model, and list the others."""
    project = project_named(name)
    weights = common.weights_choices()
    own_runs = (own for own in weights if files.full_path(own).is_relative_to(project.folder))
    jobs = workspace().jobs(project, "fit")
    return flask.render_template(
        "fit.html", project=project, weights=weights, latest_run=next(own_runs, None), jobs=jobs
    )


@blueprint.post("/datasets/<name>/fit")
def start(name: str) -> Response:
    """Queue the fitting of a model."""
    project = project_named(name)
    form = flask.request.form
    folder = files.plain(project.new_folder("models", form["title"] or "model"))
    choices = {"weights": form["weights"], "train_backbone": "train_backbone" in form, "output_dir": folder}
    return common.show(common.start_on_data(project, "fit", **choices))


@blueprint.post("/jobs/<int:number>/predict")
def predict(number: int) -> Response:
    """Apply the model of a job to a folder, or to uploaded images."""
    model = job_numbered(number)
    project = project_named(model.project)
    (data,) = locate(flask.request.form["path"]) if "path" in flask.request.form else [common.save_uploads(project)]
    project.choose(files.plain(data))
    paths = {"model": model.output, "data": data, "output": project.new_folder("predictions", data.stem)}
    return common.show(workspace().start(project, "predict", **{key: files.plain(own) for key, own in paths.items()}))


@blueprint.post("/jobs/<int:number>/export")
def export(number: int) -> Response:
    """Write the model of a job as ONNX."""
    model = job_numbered(number)
    project = project_named(model.project)
    folder = files.plain(project.new_folder("exports", "onnx"))
    return common.show(
        workspace().start(project, "export", model=files.plain(model.output), format="onnx", output_dir=folder)
    )


def predictions_of(job: JobView) -> Iterator[Card]:
    """Yield each image of a job of `predict` with its answer, or followed by its mask."""
    assert job.output, "The page gives each prediction a folder."
    root = root_of(job.request.values()["data"])
    for row in table_rows(job.output / PREDICTIONS_FILE):
        path = files.plain(_image_at(root, row["file"].removeprefix("./")))
        if row.get("left_out"):
            yield Card(path, f"Left out: {row['left_out']}")
        elif "mask" in row:
            yield Card(path)
            yield Card(files.plain(job.output / row["mask"]), "Its mask")
        else:
            certainty = f", {float(row['probability']):.0%}" if "probability" in row else ""
            yield Card(path, from_cell(row["label"]) + certainty)


def _image_at(root: Path, name: str) -> Path:
    """The members of an archive that is given by itself have its name before theirs."""
    return root.parent / name if root.is_file() and name.startswith(root.name) else root / name
