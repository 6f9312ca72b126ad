"""A command's arguments and output, on consoles, pipes and files. Standard library only: setup uses it too."""

import contextlib
import ctypes
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

_STD_INPUT_HANDLE = -10
_ENABLE_MOUSE_INPUT = 0x10
_ENABLE_QUICK_EDIT_MODE = 0x40
_ENABLE_EXTENDED_FLAGS = 0x80  # QuickEdit changes only together with this flag.


@contextlib.contextmanager
def without_quick_edit() -> Iterator[None]:
    """Keep a click in a Windows console from blocking output, and with it the whole job."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            kernel.GetStdHandle.restype = ctypes.c_void_p
            console = ctypes.c_void_p(kernel.GetStdHandle(_STD_INPUT_HANDLE))
            mode = ctypes.c_uint()
            if kernel.GetConsoleMode(console, ctypes.byref(mode)):
                # Mouse input goes too, or Windows Terminal sends us the wheel and clicks that should scroll and select.
                original = mode.value | _ENABLE_EXTENDED_FLAGS
                kernel.SetConsoleMode(console, original & ~(_ENABLE_QUICK_EDIT_MODE | _ENABLE_MOUSE_INPUT))
                undo.callback(kernel.SetConsoleMode, console, original)
        yield


def tolerate_any_text() -> None:
    """Escape the characters that the output cannot encode. On Windows, redirected output is not UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


class _LossyOutput(io.FileIO):
    """A file that drops what it cannot write. A closed pipe is EPIPE on Linux, but EINVAL on Windows."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def tolerate_lost_output() -> None:
    """Go on when the reader of our output has left, as `head` does, or when there is no output, as under pythonw.

    This is done below the streams, since multiprocessing and Python's own exit flush them too.
    """
    _fill_closed_descriptors()
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8", errors="backslashreplace"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__") and not stream.isatty():
            buffer = io.BufferedWriter(_LossyOutput(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))


def _fill_closed_descriptors() -> None:
    """Keep the next files and pipes from getting the standard numbers, to which libraries and children would print."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            null = os.open(os.devnull, os.O_RDWR)
            if null != descriptor:
                os.dup2(null, descriptor)
                os.close(null)
            os.set_inheritable(descriptor, True)


def command_line() -> list[str]:
    r"""Return the arguments as they were meant: Windows reads the end of "D:\my data\" as an escaped quote."""
    arguments = sys.argv[1:]
    has_stray_quote = any(re.match(r'[^"]*"( |$)', argument) for argument in arguments)
    if sys.platform == "win32" and has_stray_quote:
        # Split the raw command line again, without treating backslashes as escapes.
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetCommandLineW.restype = ctypes.c_wchar_p
        words = re.findall(r'(?:"[^"]*"?|[^\s"])+', kernel.GetCommandLineW())
        interpreter_words = len(sys.orig_argv) - len(arguments)
        return [word.replace('"', "") for word in words[interpreter_words:]]
    return arguments
