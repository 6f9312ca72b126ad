"""Whom the page answers: only its own pages, at its own address, in a browser that has been given the token."""

import secrets

import flask
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.wrappers import Response

MAX_UPLOAD_BYTES = 256 << 20
MAX_UPLOADS = 500
UPLOAD_LIMIT = f"{MAX_UPLOADS} files and {MAX_UPLOAD_BYTES >> 20} MiB"

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; object-src 'none'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# A stored file may show its styles and its own pictures, and run nothing.
STORED_FILE_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"
_COOKIE_SECONDS = 365 * 24 * 3600


def protect(app: flask.Flask, token: str) -> None:
    """Check every request, and restrict what a browser does with every response."""

    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    @app.before_request
    def check() -> Response | None:
        request = flask.request
        port = request.environ["SERVER_PORT"]
        host = request.headers.get("Host")
        if host not in (f"127.0.0.1:{port}", f"localhost:{port}"):  # Another site may have its name lead here.
            flask.abort(403, "This page answers only at its own address.")
        is_reading = request.method in ("GET", "HEAD")
        if request.headers.get("Origin", f"http://{host}" if is_reading else "") != f"http://{host}":
            flask.abort(403, "This request came from another site.")

        cookie = f"dinov2_win_{port}"  # Browsers share cookies between ports.
        if is_reading and is_right(request.args.get("token", "")):
            response = flask.redirect("/")  # which takes the token out of the address bar
            response.set_cookie(cookie, token, _COOKIE_SECONDS, httponly=True, samesite="Strict")
            return response
        if not is_right(request.cookies.get(cookie, "")):
            flask.abort(403, "Open the page by the address that `dinov2-win app` prints, or double-click start.bat.")
        return None

    @app.after_request
    def restrict(response: Response) -> Response:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response


def explain(error: HTTPException) -> str:
    """Return what to tell the user of a refusal."""
    if isinstance(error, RequestEntityTooLarge):
        return f"An upload may have up to {UPLOAD_LIMIT}. For more, choose their folder."
    if error.code == 500:
        return "The page has failed. Its window says why. Your jobs and your files are as they were."
    return error.description or error.name
