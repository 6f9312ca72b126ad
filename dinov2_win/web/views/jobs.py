"""Following, stopping and repeating any job."""

import dataclasses
import json
from typing import Any

import flask
from werkzeug.wrappers import Response

from dinov2_win.commands.datasets import ReadsData
from dinov2_win.commands.train import TrainRequest
from dinov2_win.storage.evaluation_folder import FINE_TUNING, LATEST_FILE
from dinov2_win.storage.run_folder import REPORT
from dinov2_win.storage.run_status import known_runs
from dinov2_win.system import files
from dinov2_win.web.job_view import JobView
from dinov2_win.web.views import common, models, review, runs
from dinov2_win.web.views.common import job_numbered, labels_of, paged, project_named, workspace
from dinov2_win.web.workspace import Project

blueprint = flask.Blueprint("jobs", __name__, url_prefix="/jobs")

_MOST_LISTED = 100
_ON_THE_DATA = ("audit", "search", "compare", "fit")


@blueprint.get("/")
def every_job() -> str:
    """List the latest jobs."""
    return flask.render_template("jobs.html", jobs=workspace().jobs()[:_MOST_LISTED])


@blueprint.get("/<int:number>")
def job(number: int) -> str:
    """Show how a job stands, and what it has made."""
    view = job_numbered(number)
    state = view.state
    project = workspace().projects().get(view.project)
    made: dict[str, Any] = {}
    if view.output and view.output.is_dir():
        made = (
            _results(view, project)
            if state.end
            else {"charts": runs.charts_of(view.output) or runs.charts_of(view.output / FINE_TUNING)}
        )
    return flask.render_template("job.html", job=view, state=state, project=project, **made)


@blueprint.post("/<int:number>/stop")
def stop(number: int) -> Response:
    """Do what Ctrl+C would. A second one loses unsaved work, so a double click must not count as that."""
    view = job_numbered(number)
    with workspace().lock:
        if not view.job.stops or "now" in flask.request.args:
            view.job.stop()
    return common.show(view)


@blueprint.post("/<int:number>/repeat")
def repeat(number: int) -> Response:
    """Give the same command again, which resumes a run. One that has failed gets the data as it is now."""
    view = job_numbered(number)
    request = view.request
    if "accept" in flask.request.args and isinstance(request, TrainRequest):
        request = dataclasses.replace(request, accept_changed_data=True)
    if isinstance(request, ReadsData) and request.image_folder and not files.full_path(request.image_folder).exists():
        request = dataclasses.replace(request, image_folder=files.plain(project_named(view.project).image_folder))
    with workspace().lock:
        busy = next((own for own in workspace().jobs() if own.output == view.output and own.state.is_busy), None)
        if busy:
            return common.show(busy)
        has_begun_a_run = view.output and (view.output / FINE_TUNING).exists()
        if view.state.word == "failed" and view.command in _ON_THE_DATA and not has_begun_a_run:
            return common.show(common.start_on_data(project_named(view.project), view.command, **request.values()))
        return common.show(workspace().submit(view.project, request, view.job.working_folder))


def _results(view: JobView, project: Project | None) -> dict[str, Any]:
    folder = view.output
    assert folder, "The caller has checked that."
    if not project:  # It has resumed a run from a terminal.
        keys = (key for key, run in known_runs().items() if run.folder == folder)
        return {"report": next((flask.url_for("runs.report", key=key) for key in keys), None)}

    def address_of(name: str) -> str:
        return flask.url_for(
            "files.stored", name=project.name, path=(folder / name).relative_to(project.folder).as_posix()
        )

    results: dict[str, Any] = {"report": address_of(REPORT) if (folder / REPORT).exists() else None}
    wanted = "*" if view.command == "export" else "*.csv"
    results["downloads"] = {
        path.name: address_of(path.name) for path in sorted(folder.glob(wanted)) if path.name[0] != "."
    }
    if view.command == "fit":
        results |= {"verdict": json.loads((folder / LATEST_FILE).read_bytes())["verdict"], "downloads": {}}
    elif view.command == "predict":
        results["cards"] = paged(models.predictions_of(view))
    elif view.command == "search":
        results |= {"cards": paged(review.matches_of(view)), "labels": labels_of(project), "report": None}
    return results
