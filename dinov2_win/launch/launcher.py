"""Starts this machine's ranks, watches them and stops them. It never imports torch, so it starts fast and is small."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection as Pipe
from typing import Any, TypeVar

from dinov2_win.distributed.placement import Address, Connection, Placement
from dinov2_win.errors import RunError, UserError
from dinov2_win.launch import rank
from dinov2_win.system import files, gpus, interrupts, os_support, waiting

log = logging.getLogger(__name__)

T = TypeVar("T")

START_ALLOWANCE = 120  # seconds for importing torch, however short the job's own time limit

signals_received: set[int] = set()  # during the latest launch


@dataclass
class Launch:
    ranks: int = 1  # on this machine
    nodes: int = 1
    node: int = 0
    address: Address | None = None
    max_restarts: int = 0
    connection: Connection = field(default_factory=Connection)
    inherited: Placement | None = None  # set when torchrun or srun started this process as a rank

    @property
    def leads(self) -> bool:
        """Whether rank 0 is this process or its child."""
        if _inside_group():
            return sys.modules["torch.distributed"].get_rank() == 0
        return (self.inherited or self).node == 0


def launch(entry: Callable[..., T], *arguments: Any, options: Launch, saves_on_interrupt: bool = False) -> list[T]:
    """Call `entry(dist_ctx, *arguments)` in each rank, and return this machine's results.

    `entry` is a module-level function. To keep torch out of the launcher, it imports what needs torch in its body.
    With `saves_on_interrupt`, a first interrupt only sets `waiting.stop_requested` in the ranks.
    """
    with os_support.keep_awake(), _interrupts(saves_on_interrupt):
        if options.inherited or _inside_group():
            return [rank.run(entry, arguments, None if _inside_group() else options.inherited, options.connection)]
        os_support.own_children()
        if options.connection.device == "cpu" or not gpus.visible_gpu_count():
            os_support.tune_allocator_of_children()
        for attempt in range(1, options.max_restarts + 1):
            try:
                return _attempt(entry, arguments, options)
            except RunError as error:
                if isinstance(error, UserError) or waiting.stop_requested.is_set():
                    raise
                log.warning("%s\nRestarting (%d of %d).", error, attempt, options.max_restarts)
        return _attempt(entry, arguments, options)


def _inside_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_initialized()


@contextlib.contextmanager
def _interrupts(graceful: bool) -> Iterator[None]:
    def handle(number: int, _frame: object) -> None:
        again = number in signals_received and number == signal.SIGINT
        signals_received.add(number)
        if again or not graceful:
            raise KeyboardInterrupt
        waiting.stop_requested.set()

    signals_received.clear()
    waiting.stop_requested.clear()
    with interrupts.handled_by(handle, os_support.interrupt_signals()):
        yield


class _Child:
    def __init__(self, pickled: bytes, place: Placement, connection: Connection) -> None:
        self.name = f"Rank {place.index}" + (f" of node {place.node}" if place.nodes > 1 else "")
        self.status = rank.Status(0, False, "")
        self.silence = waiting.Deadline(5)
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
        threading.Thread(target=_send_job, args=(job, pickled), daemon=True).start()

    def read(self) -> RunError | None:
        """Take in the pending reports; return the error among them."""
        with contextlib.suppress(EOFError, OSError):
            while self.reports.poll():
                message = self.reports.recv()
                self.silence.reset()
                if isinstance(message, RunError):
                    return message if isinstance(message, UserError) else RunError(f"{self.name}: {message}")
                if isinstance(message, rank.Finished):
                    self.finished = message
                else:
                    self.status = message
        return None


def _send_job(pipe: Pipe, pickled: bytes) -> None:
    with pipe, contextlib.suppress(OSError):  # a rank that has died is reported by `_watch`
        pipe.send_bytes(pickled)


def _attempt(entry: Callable[..., Any], arguments: tuple[Any, ...], options: Launch) -> list[Any]:
    children: list[_Child] = []
    connection = replace(options.connection, watched=options.nodes == 1)
    with files.scratch_folder() as scratch:
        address = options.address if options.nodes > 1 else os.path.join(scratch, "rendezvous")
        try:
            for index in range(options.ranks):
                machine = f"{socket.gethostname()}/{options.node}"
                place = Placement(address, options.node, options.nodes, index, options.ranks, machine)
                children.append(_Child(pickle.dumps((entry, arguments)), place, connection))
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
    stall, progress, stopping = waiting.Deadline(timeout), 0, False
    while not all(child.finished for child in children):
        interrupts.wait([child.reports for child in children], 0.5)
        errors = [child.read() for child in children]
        for child in children:  # a death comes first: the others' errors follow from it
            if child.process.exitcode is not None and not child.finished:
                if waiting.stop_requested.is_set():
                    raise KeyboardInterrupt
                raise RunError(f"{child.name} ended with {os_support.explain_exit(child.process.exitcode)}.")
        if error := next(filter(None, errors), None):
            raise error
        if waiting.stop_requested.is_set() and not stopping:
            stopping = True
            log.info("Saving, then stopping. Press Ctrl+C again to stop at once.")
            for child in children:
                with contextlib.suppress(OSError):
                    child.orders.send("stop")
        if progress != (progress := sum(child.status.heartbeats for child in children)):
            stall.reset()
        stall.seconds = timeout if progress else max(timeout, START_ALLOWANCE)
        frozen = [child for child in children if child.silence.passed()]
        if stall.passed():
            raise RunError(f"No progress for {stall.seconds:g} s (parallel.timeout). {_diagnose(children, frozen)}")


def _diagnose(children: list[_Child], frozen: list[_Child]) -> str:
    stuck = frozen or [child for child in children if not child.status.in_collective]
    if not stuck:
        return (
            "Every rank here waits for another: another machine has hung, or the network link is down. "
            "The same commands resume the run."
        )
    return "\n".join(f"{child.name} hangs. It was last seen at:{child.status.stack}" for child in stuck)
