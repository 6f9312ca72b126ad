"""Choosing data, and seeing how it is understood."""

import os
from pathlib import Path

import flask
import psutil
from werkzeug.wrappers import Response

from dinov2_win.data.datasets.dataset import as_plain_location
from dinov2_win.data.datasets.specs import locate
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension
from dinov2_win.data.listing.folders import is_folder
from dinov2_win.data.manifest.tables.rows import SPREADSHEET_EXTENSIONS
from dinov2_win.data.manifest.targets import TASKS
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.system.windows import WINDOWS
from dinov2_win.web.labels import LEFT_OUT
from dinov2_win.web.pictures import root_of
from dinov2_win.web.views.common import Card, labels_of, latest_done, paged, project_named, workspace
from dinov2_win.web.views.runs import listed_runs
from dinov2_win.web.workspace import Project

blueprint = flask.Blueprint("data", __name__)

_DATA_FILES = {"csv", "tsv", *SPREADSHEET_EXTENSIONS, *ARCHIVE_EXTENSIONS}
_MOST_LISTED = 500
# The flags that settle how data is read. Those that may repeat take a comma between their values.
_OPTIONS = {
    "label_column": "a table's column of labels; or folders, or none. For tags, several with commas",
    "group_column": "its column of patients or scenes, or none",
    "split_column": "its column of train, val and test, or none",
    "file_column": "its column of files",
    "mask_column": "its column of masks, or none",
    "image_folder": "where its files are",
    "masks": "a folder of masks, or a pattern such as *_gt.png",
    "include": "use only the files that match, such as *.tif",
    "exclude": "leave out the files or folders that match",
    "good_class": "for anomalies, the label of the good images",
}
_REPEATED = ("label_column", "include", "exclude")


@blueprint.get("/")
def home() -> str:
    """List the datasets, and the runs of this computer."""
    return flask.render_template("home.html", projects=workspace().projects(), runs=listed_runs())


@blueprint.get("/browse")
def browse() -> str:
    """List the names in a folder, to choose data from, or with `model`, images to predict."""
    folder = files.full_path(flask.request.args.get("path", "").strip().strip('"') or Path.home())
    if folder.is_file():
        folder = folder.parent
    try:
        with os.scandir(folder) as entries:
            visible = [
                (entry.name, is_folder(entry)) for entry in entries if entry.name[0] != "." and entry.name.isprintable()
            ]
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot open {folder}. Check that it exists, and that you may read it.") from error
    subfolders = sorted((name for name, is_one in visible if is_one), key=str.casefold)
    data_files = sorted(name for name, is_one in visible if not is_one and extension(name) in _DATA_FILES)
    model = flask.request.args.get("model", type=int)
    return flask.render_template(
        "browse.html",
        folder=folder,
        subfolders=subfolders[:_MOST_LISTED],
        data_files=data_files[:_MOST_LISTED],
        is_cut=max(len(subfolders), len(data_files)) > _MOST_LISTED,
        file_count=len(visible) - len(subfolders),
        drives=[own.mountpoint for own in psutil.disk_partitions(all=True)] if WINDOWS else [],
        model=model,
        action=flask.url_for("models.predict", number=model) if model else flask.url_for(".choose"),
    )


@blueprint.post("/datasets")
def choose() -> Response:
    """Begin with some data."""
    return _describe(workspace().project_for(flask.request.form["path"]))


@blueprint.get("/datasets/<name>/")
def account(name: str) -> str:
    """Show the manifest's account, and the images of one label or of all."""
    project = project_named(name)
    labels = labels_of(project)
    wanted = flask.request.args.get("label")
    shows_left_out = "left_out" in flask.request.args
    rows = labels.rows.values() if labels else ()
    if shows_left_out:
        cards = (Card(row.file) for row in rows if row.left_out == LEFT_OUT)
    else:
        cards = (Card(row.file, row.split) for row in rows if not row.left_out and wanted in (None, row.title))
    return flask.render_template(
        "data.html",
        project=project,
        job=next(iter(workspace().jobs(project, "describe")), None),
        described=latest_done(project, "describe"),
        labels=labels,
        cards=paged(cards),
        wanted=wanted,
        shows_left_out=shows_left_out,
        options=_OPTIONS,
        tasks=TASKS,
    )


@blueprint.post("/datasets/<name>/describe")
def settle(name: str) -> Response:
    """Read the data again, with the user's answers."""
    project = project_named(name)
    given = {key: flask.request.form.get(key, "").strip().strip('"') for key in ("task", *_OPTIONS)}
    project.options = {
        key: [own.strip() for own in text.split(",")] if key in _REPEATED else text
        for key, text in given.items()
        if text
    }
    _follow_move(project, flask.request.form.get("data", "").strip().strip('"') or project.data)
    if given["image_folder"]:
        project.choose(given["image_folder"])
    project.save()
    return _describe(project)


def _follow_move(project: Project, data: str) -> None:
    (path,) = locate(data)
    if files.plain(path) == project.data:
        return
    with workspace().lock:
        if (labels := labels_of(project)) and labels.edits:
            labels.follow(*(as_plain_location(root_of(own)) for own in (project.data, data)))
    project.data = files.plain(path)


def _describe(project: Project) -> Response:
    output = project.new_folder("manifests", "reading") / "manifest.csv"
    workspace().start(project, "describe", data=project.data, output=files.plain(output), **project.options)
    return flask.redirect(flask.url_for("data.account", name=project.name), 303)
