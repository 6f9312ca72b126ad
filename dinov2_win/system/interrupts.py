"""Ctrl+C, which a console sends to every process of a command.

Only the process that the user started acts on it. Ranks and workers ignore it, and are told by their parent to stop.
"""

import contextlib
import ctypes
import multiprocessing.connection
import multiprocessing.resource_tracker
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection as Pipe
from multiprocessing.process import BaseProcess
from types import FrameType

_PR_SET_PDEATHSIG = 1  # Linux then sends this process a signal when its parent ends.


def interrupt_signals() -> list[signal.Signals]:
    """Return the signals of Ctrl+C, Ctrl+Break, `kill` and Slurm's warning of preemption, where they exist."""
    return [getattr(signal, name) for name in ("SIGINT", "SIGBREAK", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None], numbers: Sequence[int]) -> Iterator[None]:
    """Handle these signals for the length of a block. Off the main thread, Python allows none."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous_handler = signal.signal(number, handler)
                undo.callback(signal.signal, number, previous_handler)
        yield


@contextlib.contextmanager
def raising_keyboard_interrupt() -> Iterator[None]:
    """Have Ctrl+C end a block with KeyboardInterrupt, even where a library turns that into an error of its own.

    Extension modules do so as they are imported, and so does a class statement.
    """
    pressed = False

    def handle(_number: int, _frame: FrameType | None) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    in_background = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # as a shell script's `&` leaves it
    try:
        with handled_by(handle, [] if in_background else [signal.SIGINT]):
            yield
    except Exception as error:
        if pressed:
            raise KeyboardInterrupt from error
        raise


def start_child(process: BaseProcess) -> None:
    """Start a process that no interrupt can reach during the imports that come before its `become_child`.

    Keep its arguments small: on Windows, Ctrl+C is lost while this waits for the child to read them.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform != "win32":
            multiprocessing.resource_tracker.ensure_running()  # its start, otherwise inside ours, unblocks signals
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupt_signals())  # children inherit this
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        elif signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a rank passes on what it inherited itself
            kernel = ctypes.WinDLL("kernel32")
            kernel.SetConsoleCtrlHandler(None, True)  # children inherit this
            undo.callback(kernel.SetConsoleCtrlHandler, None, False)
        process.start()


def become_child() -> None:
    """Leave interrupts to the parent, and on Linux die with it."""
    for number in interrupt_signals():
        signal.signal(number, signal.SIG_IGN)  # also drops one that came while `start_child` blocked it
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupt_signals())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wait(handles: Sequence[Pipe | int], timeout: float | None = None) -> Sequence[object]:
    """Return the pipes or sentinels that are ready. Unlike multiprocessing's on Windows, this outlasts Ctrl+C."""
    while True:
        with contextlib.suppress(InterruptedError):
            return multiprocessing.connection.wait(handles, timeout)
