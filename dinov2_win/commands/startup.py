"""Ctrl+C while a command's modules are still being imported.

`python -m dinov2_win.COMMAND` runs none of its own code before its imports, so importing this module does the work.
It is the first of ours that every command imports, and it leaves any other program alone.
"""

import contextlib
import os
import signal
import sys

INTERRUPTED = 130  # 128 + SIGINT, as shells report it


def exit_on_interrupt() -> None:
    """Leave at once on Ctrl+C. Outside a command's `main` there is nothing to save or to undo."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


def _exit(_number: int, _frame: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Stopped.\n")  # print cannot be entered again, if it was that which was interrupted
    os._exit(INTERRUPTED)


_program = getattr(sys.modules["__main__"], "__spec__", None)
if _program is not None and _program.parent == "dinov2_win":
    exit_on_interrupt()
