"""Serving the page on loopback. This process never imports torch."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import webbrowser
from pathlib import Path
from typing import Any

import filelock
import flask
import jinja2
import waitress.server
from werkzeug.exceptions import HTTPException

from dinov2_win.commands.app import AppRequest
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.web import guard
from dinov2_win.web.views import BLUEPRINTS, WORKSPACE
from dinov2_win.web.workspace import Workspace

log = logging.getLogger(__name__)

_USUAL_PORT = 8642
_THREADS = 8  # so that slow thumbnails leave some for the pages
_TOKEN_FILE = ".token"
_ADDRESS_FILE = ".address"


def serve(request: AppRequest) -> None:
    """Answer until an interrupt. If this workspace has a server already, only open its page."""
    folder = files.writable_folder(request.workspace)
    token = _token_of(folder)
    lock = filelock.FileLock(folder / ".server.lock", timeout=2)
    try:
        lock.acquire()
    except filelock.Timeout:
        _show(f"{(folder / _ADDRESS_FILE).read_text('ascii')}?token={token}", request)
        return

    shared = {
        name: value for name, value in request.values().items() if name in ("nproc", "gpus", "device", "overrides")
    }
    server = _listen(create_app(Workspace(folder, shared), token), request.port)
    address = f"http://127.0.0.1:{server.effective_port}/"
    files.write_atomically(folder / _ADDRESS_FILE, address)
    _show(f"{address}?token={token}", request)
    log.info("Your work is kept in %s. Closing this window ends the page, but not its jobs.", folder)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page of thumbnails always fills it.
    with lock:
        server.run()


def create_app(workspace: Workspace, token: str) -> flask.Flask:
    """Return the WSGI application."""
    app = flask.Flask(__name__)
    app.config |= {WORKSPACE: workspace, "MAX_CONTENT_LENGTH": guard.MAX_UPLOAD_BYTES}
    app.config["MAX_FORM_PARTS"] = guard.MAX_UPLOADS + 10
    # The charts and the styles are the reports' own.
    loaders = [jinja2.PackageLoader("dinov2_win", path) for path in ("web/templates", "reports")]
    app.jinja_options = {"loader": jinja2.ChoiceLoader(loaders), "autoescape": True, "trim_blocks": True}
    app.jinja_env.filters["plain"] = files.plain
    app.jinja_env.globals["upload_limit"] = guard.UPLOAD_LIMIT
    guard.protect(app, token)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    app.register_error_handler(UserError, lambda error: _error_page(files.plain(error), 400))
    app.register_error_handler(
        OSError, lambda error: _error_page(f"Cannot use that file: {files.describe(error)}", 400)
    )
    app.register_error_handler(HTTPException, lambda error: _error_page(guard.explain(error), error.code))
    return app


def _error_page(message: str, status: int) -> tuple[str, int]:
    return flask.render_template("error.html", message=message), status


def _listen(app: flask.Flask, port: int | None) -> Any:
    def listen_at(own: int) -> Any:
        listener = socket.create_server(("127.0.0.1", own))
        # With this limit, a request that announces more is refused before any of it is read.
        return waitress.server.create_server(
            app, sockets=[listener], threads=_THREADS, max_request_body_size=guard.MAX_UPLOAD_BYTES
        )

    if port is None:
        with contextlib.suppress(OSError):
            return listen_at(_USUAL_PORT)
    try:
        return listen_at(port or 0)
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {files.describe(error)} Choose another --port.") from error


def _token_of(folder: Path) -> str:
    """It stays the same, so that an open tab goes on after a restart."""
    path = folder / _TOKEN_FILE
    if not path.exists() or not path.stat().st_size:
        with open(path, "w", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_urlsafe(32))
    return path.read_text("ascii").strip()


def _show(address: str, request: AppRequest) -> None:
    log.info("The page is at %s", address)
    if not request.no_browser:
        threading.Thread(target=webbrowser.open, args=[address]).start()  # A browser in the terminal would block.
