"""Training, and watching, resuming and comparing runs, wherever they were begun."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import flask
from werkzeug.wrappers import Response

from dinov2_win.commands.spelling import split_words
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.targets import CLASSIFY
from dinov2_win.errors import UserError
from dinov2_win.reports import curves
from dinov2_win.reports.charts import LineChart
from dinov2_win.storage import run_folder
from dinov2_win.storage.run_status import KnownRun, RunStatus, known_runs
from dinov2_win.system import files
from dinov2_win.web.job_view import JobView
from dinov2_win.web.labels import Labels
from dinov2_win.web.views import common
from dinov2_win.web.views.common import labels_of, project_named, workspace
from dinov2_win.web.views.files import stored_file

blueprint = flask.Blueprint("runs", __name__)

_MOST_LISTED = 50
_FEWEST_TO_SCORE_BY = 5  # labels in each of two classes
_KINDS = {
    "natural": "Ordinary photos",
    "overhead": "From above, or any way up",
    "microscopy": "Stained tissue or cells",
    "xray": "X-rays and other scans",
    "industrial": "Parts and surfaces",
}


class ListedRun(NamedTuple):
    """A row in a list of runs."""

    key: str
    status: RunStatus


def listed_runs() -> list[ListedRun]:
    """Return the latest runs of this computer."""
    listed = []
    for key, run in list(known_runs().items())[:_MOST_LISTED]:
        with contextlib.suppress(UserError, OSError):  # Its settings have been spoiled by hand.
            listed.append(ListedRun(key, RunStatus.of(run.folder, in_brief=True)))
    return listed


def charts_of(folder: Path) -> list[LineChart]:
    """Return the curves of a run, if it has begun."""
    if not run_folder.written_config(folder):
        return []
    status = RunStatus.of(folder)
    return curves.charts_of({"": curves.with_speed(status.rows, status.config.global_batch)})


@blueprint.get("/datasets/<name>/train")
def train(name: str) -> str:
    """Offer a new run, and list the others."""
    project = project_named(name)
    labels = labels_of(project)
    runs = listed_runs()
    begun = {run.status.folder for run in runs}
    return flask.render_template(
        "train.html",
        project=project,
        weights=common.weights_choices(),
        kinds=_KINDS,
        can_hold_out=labels is not None and (_has_classes(labels) or labels.task not in ("", CLASSIFY)),
        runs=runs,
        jobs=[own for own in workspace().jobs(project, "train") if own.output not in begun or own.state.is_busy],
        comparisons=workspace().jobs(project, "compare"),
    )


@blueprint.post("/datasets/<name>/train")
def start(name: str) -> Response:
    """Queue a run."""
    project = project_named(name)
    form = flask.request.form
    labels = common.required_labels(project)
    holds_out = "holds_out" in form
    # Only classes can score a run as it goes. With other labels, it just leaves the images of a later score alone.
    is_scored = holds_out and _has_classes(labels)
    data = files.plain(labels.snapshot(project.image_folder, holds_out=holds_out and not is_scored))
    overrides = [
        f"augment.preset={form['kind']}",
        *([f"crops.global_crops_size={form['size']}"] if form["size"] else []),
    ]
    overrides += [*project.options.get("overrides", []), *split_words(form["settings"])]
    job = workspace().start(
        project,
        "train",
        data=data,
        image_folder=files.plain(project.image_folder),
        val_data=data if is_scored else None,
        label_column=None if is_scored else NONE,
        init=form["weights"],
        config="lora" if "adapters" in form else "finetune",
        steps=form["steps"],
        output_dir=files.plain(project.new_folder("runs", form["title"] or form["kind"])),
        overrides=overrides,
    )
    return common.show(job)


@blueprint.post("/datasets/<name>/compare")
def compare(name: str) -> Response:
    """Queue a comparison of the ticked runs, on this dataset's labels."""
    project = project_named(name)
    runs = [files.plain(_run_at(key).folder) for key in flask.request.form.getlist("run")]
    if not runs:
        raise UserError("No run was ticked. Go back, and tick some first.")
    folder = files.plain(project.new_folder("comparisons", "comparison"))
    return common.show(common.start_on_data(project, "compare", runs=runs, output_dir=folder))


@blueprint.get("/runs/<key>")
def run(key: str) -> Response | str:
    """Show a run: by its latest job, or else by its folder alone."""
    folder = _run_at(key).folder
    status = RunStatus.of(folder)
    job = _latest_job(folder)
    if job and (job.state.is_busy or not status.is_running):
        return common.show(job)
    has_report = (folder / run_folder.REPORT).exists()
    return flask.render_template("run.html", key=key, status=status, charts=charts_of(folder), has_report=has_report)


@blueprint.get("/runs/<key>/report")
def report(key: str) -> Response:
    """Send a run's report, which is all of its folder that the page serves."""
    return stored_file(_run_at(key).folder, run_folder.REPORT)


@blueprint.post("/runs/<key>/resume")
def resume(key: str) -> Response:
    """Queue the rest of a run that was begun in a terminal."""
    folder, started_in = _run_at(key)
    config = files.plain(run_folder.written_config(folder))
    where = Path(files.plain(started_in)) if started_in.is_dir() else None
    request = workspace().request_for("train", config=config, output_dir=files.plain(folder), takes_settings=False)
    return common.show(workspace().submit("", request, where))


def _run_at(key: str) -> KnownRun:
    return known_runs().get(key) or flask.abort(404, "That run is no longer where it was.")


def _latest_job(folder: Path) -> JobView | None:
    return next((own for own in workspace().jobs(command="train") if own.output == folder), None)


def _has_classes(labels: Labels) -> bool:
    large_classes = sum(count >= _FEWEST_TO_SCORE_BY for label, count in labels.counts.items() if label)
    return labels.task in ("", CLASSIFY) and large_classes >= 2
