"""Starts this machine's ranks, watches them and stops them. It never imports torch, so it starts fast and is small."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from typing import Any

from dinov2_win.distributed.placement import Connection, Placement
from dinov2_win.errors import CardsLeftOut, RunError, UserError
from dinov2_win.launch import rank
from dinov2_win.launch.options import Launch, inside_group
from dinov2_win.launch.restarts import RankError, Restarts
from dinov2_win.system import console, drives, explanations, files, gpus, host_memory, interrupts, processes, waiting

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 5  # A rank reports twice a second, so one that is silent for this long is frozen.
START_ALLOWANCE = 120  # seconds for importing torch, however short the job's own time limit

signals_received: set[int] = set()  # during the latest launch


def launch(entry: rank.Entry, *arguments: Any, options: Launch, saves_on_interrupt: bool = False) -> list[Any]:
    """Call `entry(dist_ctx, *arguments)` in each rank, and return this machine's results.

    `entry` is a module-level function. To keep torch out of the launcher, give its name, as "module:function".
    With `saves_on_interrupt`, a first interrupt only sets `waiting.stop_requested` in the ranks.
    """
    if options.nodes > 1 or options.inherited:
        # We report a lost machine ourselves, and torch would bury that under a warning with its C++ stack.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with processes.keep_awake(), console.without_quick_edit(), _handling_interrupts(saves_on_interrupt):
        # If somebody else has started the ranks, this process is one of them.
        if inside_group():
            return [rank.run(entry, arguments, place=None, options=options.connection)]
        if options.inherited:
            return [rank.run(entry, arguments, place=options.inherited, options=options.connection)]

        processes.own_children()
        if options.connection.device == "cpu" or not gpus.visible_gpu_count():
            host_memory.tune_allocator_of_children()
        restarts = Restarts(options, resumes=saves_on_interrupt)
        while True:
            try:
                return _attempt(entry, arguments, restarts.options)
            except RunError as error:
                if waiting.stop_requested.is_set() and not isinstance(error, CardsLeftOut):
                    raise
                restarts.after(error)


@contextlib.contextmanager
def _handling_interrupts(graceful: bool) -> Iterator[None]:
    """Raise KeyboardInterrupt on a signal. If `graceful`, request a stop instead, until a second Ctrl+C."""

    def handle(number: int, _frame: object) -> None:
        again = number in signals_received and number == signal.SIGINT
        signals_received.add(number)
        if again or not graceful:
            raise KeyboardInterrupt
        waiting.stop_requested.set()

    signals_received.clear()
    waiting.stop_requested.clear()
    with interrupts.handled_by(handle, interrupts.interrupt_signals()):
        yield


class _Child:
    """A rank's process, as the launcher sees it. Creating one starts it."""

    def __init__(self, pickled_job: bytes, place: Placement, connection: Connection) -> None:
        self.index = place.index
        self.name = f"Rank {place.index}"
        if place.nodes > 1:
            self.name += f" of node {place.node}"
        self.status = rank.Status(heartbeats=0, in_collective=False, stack="")
        self.silence = waiting.Deadline(_SILENCE_SECONDS)
        self.finished: rank.Finished | None = None

        context = multiprocessing.get_context("spawn")
        their_orders, self.orders = context.Pipe(duplex=False)
        self.reports, their_reports = context.Pipe(duplex=False)
        their_job, job = context.Pipe(duplex=False)
        arguments = (their_orders, their_reports, their_job, place, connection)
        self.process = context.Process(target=rank.supervised, args=arguments)
        interrupts.start_child(self.process)
        for pipe in (their_orders, their_reports, their_job):
            pipe.close()
        # A large job blocks until the rank has started. On the main thread, Windows would break that off for Ctrl+C.
        threading.Thread(target=_send_job, args=(job, pickled_job), daemon=True).start()

    def read(self) -> RunError | None:
        """Take in the pending reports; return the error among them."""
        with contextlib.suppress(EOFError, OSError):
            while self.reports.poll():
                message = self.reports.recv()
                self.silence.reset()
                if isinstance(message, UserError | CardsLeftOut):
                    return message
                if isinstance(message, RunError):
                    return RankError(f"{self.name}: {message}", self.index)
                if isinstance(message, rank.Finished):
                    self.finished = message
                else:
                    self.status = message
        return None


def _send_job(pipe: Pipe, pickled_job: bytes) -> None:
    with pipe, contextlib.suppress(OSError):  # a rank that has died is reported by `_watch`
        pipe.send_bytes(pickled_job)


def _attempt(entry: rank.Entry, arguments: tuple[Any, ...], options: Launch) -> list[Any]:
    """Start the ranks, wait for their results, and end their processes whatever happens."""
    children: list[_Child] = []
    connection = replace(options.connection, watched=options.nodes == 1)
    with files.scratch_folder() as scratch:
        address = options.address if options.nodes > 1 else os.path.join(scratch, "rendezvous")
        try:
            for index in range(options.ranks):
                machine = f"{socket.gethostname()}/{options.node}"
                place = Placement(
                    address, node=options.node, nodes=options.nodes, index=index, count=options.ranks, machine=machine
                )
                children.append(_Child(pickle.dumps((entry, arguments, drives.guards())), place, connection))
            _watch(children, options.connection.timeout)
        finally:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.join()
                child.orders.close()
                child.reports.close()
    return [child.finished.result for child in children if child.finished]


def _watch(children: list[_Child], timeout: float) -> None:
    """Return when all ranks have finished. Raise if one fails, or if none makes progress for `timeout` seconds."""
    stall = waiting.Deadline(timeout)
    heartbeats_seen = 0
    stopping = False
    while not all(child.finished for child in children):
        interrupts.wait([child.reports for child in children], timeout=0.5)
        _raise_if_failed(children)

        if waiting.stop_requested.is_set() and not stopping:
            stopping = True
            log.info("Saving, then stopping. Press Ctrl+C again to stop at once.")
            for child in children:
                with contextlib.suppress(OSError):
                    child.orders.send("stop")

        heartbeats = sum(child.status.heartbeats for child in children)
        if heartbeats != heartbeats_seen:
            heartbeats_seen = heartbeats
            stall.reset()
        stall.seconds = timeout if heartbeats else max(timeout, START_ALLOWANCE)
        frozen = [child for child in children if child.silence.passed()]
        if stall.passed():
            raise RunError(f"No progress for {stall.seconds:g} s (parallel.timeout). {_diagnose(children, frozen)}")


def _raise_if_failed(children: list[_Child]) -> None:
    """Read the ranks' reports, and raise the first failure. A death comes first: the others' errors follow from it."""
    errors = [child.read() for child in children]
    for child in children:
        if child.process.exitcode is not None and not child.finished:
            if waiting.stop_requested.is_set():
                raise KeyboardInterrupt
            raise RunError(f"{child.name} ended with {explanations.explain_exit(child.process.exitcode)}.")
    for error in errors:
        if error:
            raise error


def _diagnose(children: list[_Child], frozen: list[_Child]) -> str:
    """Name the ranks that hang: those that are silent, or else those that the others wait for."""
    stuck = frozen or [child for child in children if not child.status.in_collective]
    if not stuck:
        return (
            "Every rank here waits for another: another machine has hung, or the network link is down. "
            "The same commands resume the run."
        )
    return "\n".join(f"{child.name} hangs. It was last seen at:{child.status.stack}" for child in stuck)
