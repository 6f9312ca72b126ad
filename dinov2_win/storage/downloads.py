"""Fetching weights from a URL or from Hugging Face, once. The query of a URL may be a key, so it is never shown."""

import hashlib
import logging
import re
import shutil
import urllib.request
import zipfile
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import BinaryIO

from dinov2_win.errors import UserError
from dinov2_win.models.families import FAMILIES
from dinov2_win.models.families.base import License
from dinov2_win.system import files, outputs

log = logging.getLogger(__name__)

SAFETENSORS_FILE = "model.safetensors"
OLD_HF_FILE = "pytorch_model.bin"

_WITH_QUERY = re.compile(r"(https?://[^\s?]+)\?\S+")
_CONCEALED = re.compile(r".+#([0-9a-f]{16})")
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

_whole_urls: dict[str, str] = {}  # by their concealed forms. Ranks lack these, and find the file in the cache.


def concealed(name: str) -> str:
    """Return the name of weights as it may be printed and stored. A URL's query gives way to the hash of the whole."""
    match = _WITH_QUERY.fullmatch(name)
    if not match:
        return name
    shown = f"{match[1]}#{_hash_of(name)}"
    _whole_urls[shown] = name
    return shown


def download_repository(repository: str, license: License | None) -> Path:
    """Return the folder of a Hugging Face repository. One that is already in the cache needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = None
    try:
        config, processor = (try_to_load_from_cache(repository, f"{own}config.json") for own in ("", "preprocessor_"))
        weights = [try_to_load_from_cache(repository, name) for name in (SAFETENSORS_FILE, OLD_HF_FILE)]
        if isinstance(config, str) and any(isinstance(path, str) for path in weights):
            cached = Path(config).parent
        if cached and processor is not None:  # Not None also means that the repository is known to have none.
            return cached
        _name_license(license)
        folder = Path(snapshot_download(repository, allow_patterns=["*config.json", "model*.safetensors*"]))
        return (
            folder
            if any(folder.glob("model*.safetensors*"))
            else Path(snapshot_download(repository, allow_patterns=OLD_HF_FILE))
        )
    except Exception as error:  # The hub's errors have no common base class.
        if cached:
            log.warning(
                "Could not fetch the preprocessing of %s, so the usual size and normalization apply.", repository
            )
            return cached
        raise UserError(_explain_failure(repository, error)) from None


def _explain_failure(repository: str, error: Exception) -> str:
    """The hub reports a refusal as a lost connection, and keeps the status in the cause."""
    statuses = [getattr(getattr(own, "response", None), "status_code", None) for own in (error, error.__cause__)]
    if any(status in _REFUSALS for status in statuses):
        return (
            f"{repository} is not a path here, and huggingface.co refuses to serve it. If the name is right, the model "
            f"is gated: accept its terms at https://huggingface.co/{repository}, wait to be approved, and run "
            "`hf auth login`. Or give a downloaded file."
        )
    first_line = _without_queries(error).partition("\n")[0]
    return (
        f"{repository} is not a path here, and downloading it from huggingface.co failed: {first_line}\n"
        "Check the name and the connection, or give a downloaded file."
    )


def download_file(url: str) -> Path:
    """Return the cached copy of `url`, after downloading it if there is none."""
    url = concealed(url)
    hidden = _CONCEALED.fullmatch(url)
    # A file's name may be all that tells which model it holds.
    own_name = re.sub(r"[^\w.-]", "_", url.partition("#")[0].rpartition("/")[2], flags=re.ASCII)[-80:].rstrip(".")
    path = (
        files.writable_folder(files.cache_folder() / "weights") / f"{hidden[1] if hidden else _hash_of(url)}-{own_name}"
    )
    with outputs.locked(path, waits=True):
        if not (path.exists() and _looks_like_weights(path)):
            if hidden and url not in _whole_urls:
                raise UserError(f"{url} stands for a URL whose query was not stored. Give that URL again, or a file.")
            _name_license(next((family.license for family in FAMILIES.values() if family.claims(own_name)), None))
            _download(url, path)
    return path


def _download(url: str, path: Path) -> None:
    log.info("Downloading %s.", url)
    try:
        with urllib.request.urlopen(_whole_urls.get(url, url), timeout=60) as response:
            files.write_atomically(path, lambda file: _copy_whole_response(response, file))
    except (OSError, HTTPException) as error:
        advice = " A signed link expires: ask for a new one." if getattr(error, "code", None) in _REFUSALS else ""
        raise UserError(f"Cannot download {url}: {_without_queries(error)}.{advice}") from None
    if not _looks_like_weights(path):
        path.unlink()
        raise UserError(f"{url} did not serve a weights file. It may ask to sign in: download it in a browser.")


def _name_license(license: License | None) -> None:
    if license:
        log.info("These weights are under the %s, which you accept by using them: %s", license.title, license.address)


def _hash_of(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:16]


def _without_queries(error: Exception) -> str:
    return re.sub(r"\?\S+", "", str(error))


def _looks_like_weights(path: Path) -> bool:
    """Return whether a file is a whole zip archive, or starts as safetensors or as torch's older format does."""
    with path.open("rb") as file:
        start = file.read(9)
    header_fits = int.from_bytes(start[:8], "little") < path.stat().st_size
    return zipfile.is_zipfile(path) or (start[8:] == b"{" and header_fits) or start.startswith(b"\x80")


def _copy_whole_response(response: HTTPResponse, file: BinaryIO) -> None:
    shutil.copyfileobj(response, file)
    expected_bytes = response.headers.get("Content-Length")
    if expected_bytes is not None and file.tell() != int(expected_bytes):
        raise OSError("the download was cut short")
