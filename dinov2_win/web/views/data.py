"""Choosing data, and seeing how it is understood."""

import os
import shlex
from pathlib import Path

import flask
import psutil
from werkzeug.wrappers import Response

from dinov2_win.commands.spelling import split_words
from dinov2_win.data.datasets.specs import locate
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension
from dinov2_win.data.listing.folders import is_folder
from dinov2_win.data.manifest.tables.rows import SPREADSHEET_EXTENSIONS
from dinov2_win.data.manifest.targets import SEGMENT, TASKS
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.system.windows import WINDOWS
from dinov2_win.web.labels import Row
from dinov2_win.web.moves import follow_move
from dinov2_win.web.pictures import root_of
from dinov2_win.web.views.common import Card, labels_of, latest_done, paged, project_named, workspace
from dinov2_win.web.views.runs import listed_runs
from dinov2_win.web.workspace import Project

blueprint = flask.Blueprint("data", __name__)

_DATA_FILES = {"csv", "tsv", *SPREADSHEET_EXTENSIONS, *ARCHIVE_EXTENSIONS}
_MOST_LISTED = 500
# The flags that settle how data is read. Those that may repeat take a comma between their values.
_OPTIONS = {
    "label_column": "a table's column of labels; or folders, folders:LEVEL, or none. For tags, several with commas",
    "group_column": "its column of patients or scenes; or folders:LEVEL, or none",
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
    if labels and shows_left_out:
        cards = (Card(path, labels.edits[path].left_out) for path in labels.edited if labels.edits[path].left_out)
    else:
        cards = (Card(row.file, _caption_of(row)) for row in rows if not row.left_out and wanted in (None, row.title))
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
        settings=shlex.join(project.options.get("overrides", [])),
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
    if settings := split_words(flask.request.form.get("settings", "")):
        project.options["overrides"] = settings
    (data,) = locate(flask.request.form.get("data", "").strip().strip('"') or project.data)
    if files.plain(data) != project.data:
        with workspace().lock:
            follow_move(project.folder, root_of(project.data), root_of(files.plain(data)))
        project.data = files.plain(data)
    if given["image_folder"]:
        project.choose(given["image_folder"])
    project.save()
    return _describe(project)


def _caption_of(row: Row) -> str:
    mask = f"mask: {row.mask.rpartition('/')[2]}" if row.mask else ""
    return "; ".join(filter(None, [row.split, mask]))


def _describe(project: Project) -> Response:
    options = project.options
    labels = labels_of(project)
    # These two are about the labels that jobs get, and this reading sees none that are given on the page.
    if labels and (labels.edits or not labels.classes) and options.get("task") != SEGMENT:
        options = {key: value for key, value in options.items() if key not in ("task", "good_class")}
    output = project.new_folder("manifests", "reading") / "manifest.csv"
    workspace().start(project, "describe", data=project.data, output=files.plain(output), **options)
    return flask.redirect(flask.url_for("data.account", name=project.name), 303)
