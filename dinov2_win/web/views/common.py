"""What the screens share."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import flask
from werkzeug.wrappers import Response

from dinov2_win.errors import UserError
from dinov2_win.storage.locate import TEACHER_FILE
from dinov2_win.storage.run_status import known_runs, name_of
from dinov2_win.system import files
from dinov2_win.system.output_names import paths_inside
from dinov2_win.web.guard import MAX_UPLOADS
from dinov2_win.web.job_view import JobView
from dinov2_win.web.labels import Labels
from dinov2_win.web.workspace import Project, Workspace

T = TypeVar("T")

WORKSPACE = "WORKSPACE"  # its key in the application's config

_PAGE_SIZE = 48
_RELEASED = {
    "dinov2_vits14": "DINOv2, small: the quickest",
    "dinov2_vitb14": "DINOv2, base: better, for a card of 8 GB",
    "dinov2_vitl14": "DINOv2, large: for a card of 12 GB",
    "dinov3_vits16": "DINOv3, small: needs access from Meta",
}


class Card(NamedTuple):
    """An image on a screen."""

    path: str
    caption: str = ""


class Paged(NamedTuple, Generic[T]):
    """The part of a long list that the address asks for."""

    entries: list[T]
    number: int  # from 1
    has_more: bool


def workspace() -> Workspace:
    """Return the server's."""
    return flask.current_app.config[WORKSPACE]


def project_named(name: str) -> Project:
    """Return the project in an address."""
    return workspace().projects().get(name) or flask.abort(404, "There is no such dataset. Choose it again.")


def job_numbered(number: int) -> JobView:
    """Return the job in an address."""
    return next((own for own in workspace().jobs() if own.number == number), None) or flask.abort(
        404, "There is no such job."
    )


def latest_done(project: Project, command: str) -> JobView | None:
    """Return the last job of a command that has succeeded, and whose result is still there."""
    done = (own for own in workspace().jobs(project, command) if own.state.end)
    return next((own for own in done if own.output and own.output.exists()), None)


def labels_of(project: Project) -> Labels | None:
    """Return the project's images with their labels, once its data has been read."""
    described = latest_done(project, "describe")
    if not (described and described.output and (end := described.state.end)):
        return None
    task = project.options.get("task") or end.facts["task"]
    return Labels(described.output, end.facts | {"task": task}, project.folder)


def required_labels(project: Project) -> Labels:
    """Return the same, for an action that needs them."""
    if labels := labels_of(project):
        return labels
    raise UserError("The data has not been read yet. The Data screen says why.")


def start_on_data(project: Project, command: str, **keywords: Any) -> JobView:
    """Start or queue a command on the project's images, as the page shows them."""
    labels = required_labels(project)
    if labels.question and command in ("fit", "compare"):  # In a table of ours, they would pass for classes.
        raise UserError(f"{labels.question} That is set on the Data screen, under How to read it.")
    keywords |= {
        "data": files.plain(labels.snapshot(project.image_folder)),
        "image_folder": files.plain(project.image_folder),
        "task": labels.task,
        "good_class": project.options.get("good_class"),
        "overrides": project.options.get("overrides", []),
    }
    return workspace().start(project, command, **keywords)


def weights_choices() -> dict[str, str]:
    """Return what to show for each model that a job can start from."""
    folders = (run.folder for run in known_runs().values() if (run.folder / TEACHER_FILE).exists())
    return _RELEASED | {files.plain(folder): f"Your run {name_of(folder)}" for folder in folders}


def paged(entries: Iterable[T]) -> Paged[T]:
    """Take only as many `entries` as are needed."""
    number = min(max(flask.request.args.get("page", 1, int), 1), 10**9)
    taken = list(itertools.islice(entries, (number - 1) * _PAGE_SIZE, number * _PAGE_SIZE + 1))
    return Paged(taken[:_PAGE_SIZE], number, len(taken) > _PAGE_SIZE)


def table_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of a table that a job has written."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        yield from csv.DictReader(file, restval="")


def save_uploads(project: Project) -> Path:
    """Keep the form's files in a new folder, and return that."""
    uploads = [own for own in flask.request.files.getlist("images") if own.filename]
    if not uploads:
        raise UserError("No file was chosen. Go back, and choose some images first.")
    if len(uploads) > MAX_UPLOADS:
        flask.abort(413)
    folder = project.new_folder("uploads", "images")
    names = [(own.filename or "").replace("\\", "/").rpartition("/")[2] for own in uploads]
    for upload, path in zip(uploads, paths_inside(folder, names), strict=True):
        upload.save(path)
    return folder


def show(job: JobView) -> Response:
    """Lead to a job's screen."""
    return flask.redirect(flask.url_for("jobs.job", number=job.number), 303)
