"""Sending files: pictures of the user's images, and what the jobs have written."""

from pathlib import Path

import flask
from werkzeug.wrappers import Response

from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.system import files
from dinov2_win.web import pictures
from dinov2_win.web.guard import STORED_FILE_POLICY
from dinov2_win.web.views.common import project_named

blueprint = flask.Blueprint("files", __name__, url_prefix="/datasets/<name>")

_OUTSIDE = "That file is outside the folders that you have chosen."


@blueprint.get("/picture")
def picture(name: str) -> Response:
    """Send a thumbnail."""
    project = project_named(name)
    path = _full_path(flask.request.args["path"])
    if not pictures.is_within(path, [project.folder, *map(pictures.root_of, [project.data, *project.chosen])]):
        flask.abort(403, _OUTSIDE)
    try:
        return Response(
            pictures.thumbnail(path), mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=300"}
        )
    except UnreadableImage as error:
        flask.abort(404, f"Cannot show it: {error}.")


@blueprint.get("/files/<path:path>")
def stored(name: str, path: str) -> Response:
    """Send a file from the project's own folder."""
    return stored_file(project_named(name).folder, path)


def stored_file(folder: Path, name: str) -> Response:
    """Send a file from within `folder`. A report is shown without any scripts, and all else is downloaded."""
    path = _full_path(f"{files.plain(folder)}/{name}")
    if not pictures.is_within(path, [folder]):
        flask.abort(403, _OUTSIDE)
    if not path.is_file():
        flask.abort(404, "That file is no longer there.")
    response = flask.send_file(path, as_attachment=path.suffix != ".html")
    response.headers["Content-Security-Policy"] = STORED_FILE_POLICY
    return response


def _full_path(text: str) -> Path:
    if "\0" in text:
        flask.abort(403, _OUTSIDE)
    return files.full_path(files.plain(text))  # Windows would leave `..` alone in a path that has the long prefix.
