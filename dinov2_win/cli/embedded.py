"""Running a command in a process of its own, on behalf of a Python caller.

The two talk through files in a temporary folder. On Windows, a thread that waits on a pipe can block the loading of
libraries, and cannot be interrupted.
"""

import codecs
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from dinov2_win.errors import RunError, UserError
from dinov2_win.system import files

_POLL_SECONDS = 0.1
_REPEATED_FLAGS = {"data", "train_data", "val_data", "masks", "train_masks", "val_masks", "include", "exclude"}
_OUTPUT_VARIABLE = "DINOV2_WIN_EXCHANGE"  # the temporary folder, in the command's process


def run_command(
    name: str, words: Sequence[str], flags: Mapping[str, object], overrides: Mapping[str, object] | None
) -> Path | None:
    """Run a command to its end, and raise what it fails with. Return the output folder, if it `announce`d one."""
    settings = [f"{key}={_as_setting(value)}" for key, value in (overrides or {}).items()]
    arguments = [*words, *settings, *(word for flag, value in flags.items() for word in _as_words(flag, value))]
    with files.scratch_folder() as scratch:
        folder = Path(scratch)
        (folder / "job").write_text(json.dumps({"name": name, "arguments": arguments, "caller": os.getpid()}))
        status = _follow(_start(folder), folder)
        errors = (folder / "stderr").read_text("utf-8", errors="replace")
        announced = folder / "output"
        if status == 0:
            if sys.stderr:  # Under pythonw there is none.
                sys.stderr.write(errors)
            return Path(json.loads(announced.read_bytes())) if announced.exists() else None
    last_error = errors.rpartition("\nError: ")[2].removeprefix("Error: ").strip()
    message = last_error or f"{name} ended with the code {status}."
    raise UserError(message) if status == UserError.exit_code else RunError(message)


def announce(output_dir: Path) -> None:
    """Tell a Python caller, if there is one, which folder the command has chosen."""
    if exchange := os.environ.get(_OUTPUT_VARIABLE):
        Path(exchange, "output").write_text(json.dumps(files.plain(output_dir)))


def _as_words(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if not isinstance(value, list | tuple):
        return [f"{flag}={_as_text(value)}"]
    if name in _REPEATED_FLAGS:
        return [f"{flag}={_as_text(item)}" for item in value]
    return [flag, *map(_as_text, value)]


def _as_text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _as_setting(value: object) -> str:
    return json.dumps(value, default=_as_text) if value is None or isinstance(value, list | tuple) else _as_text(value)


def _start(folder: Path) -> subprocess.Popen[bytes]:
    """The command gets a process group of its own, so that each interrupt reaches it once, through the caller."""
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONIOENCODING": "utf-8", _OUTPUT_VARIABLE: str(folder)}
    group: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        words = [sys.executable, "-P", "-m", __name__]  # -P keeps the caller's folder from hiding any module.
        return subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=os.environ | variables, **group
        )


def _follow(process: subprocess.Popen[bytes], folder: Path) -> int:
    """Print what the command prints until it ends. Pass any interrupt on, and raise it once the command has saved."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    interrupts = 0
    status = None
    with (folder / "stdout").open("rb") as output:
        while status is None:
            try:
                time.sleep(_POLL_SECONDS)
                status = process.poll()
                _print(decoder.decode(output.read()).replace("\r", ""))
            except KeyboardInterrupt:
                interrupts += 1
                (folder / f"interrupt {interrupts}").touch()
    if interrupts:
        raise KeyboardInterrupt
    return status


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):  # Nobody may be reading.
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _relay_interrupts(folder: Path, caller: psutil.Process) -> None:
    """Raise each of the caller's interrupts here. If the caller ends, that counts as one, so that a run saves."""
    relayed = 0
    while caller.is_running():
        time.sleep(_POLL_SECONDS)
        if (folder / f"interrupt {relayed + 1}").exists():
            relayed += 1
            signal.raise_signal(signal.SIGINT)
    if not relayed:
        signal.raise_signal(signal.SIGINT)


def _main() -> int:
    folder = Path(os.environ[_OUTPUT_VARIABLE])
    job = json.loads((folder / "job").read_bytes())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A caller in the background passes on that it ignores it.
    threading.Thread(target=_relay_interrupts, args=(folder, psutil.Process(job["caller"])), daemon=True).start()
    return importlib.import_module(f"dinov2_win.{job['name']}").main(job["arguments"])


if __name__ == "__main__":
    sys.exit(_main())
