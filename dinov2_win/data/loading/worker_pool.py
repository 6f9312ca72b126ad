"""Worker processes that fill shared buffers, and whose results come back in order.

Unlike under a DataLoader, a worker never holds the dataset's index, imports torch only if its job does, and creates
no shared memory for each batch, which on Windows is slow and counts against commit memory.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import pickle
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np

from dinov2_win.errors import RunError
from dinov2_win.system import console, explanations, interrupts, processes, waiting
from dinov2_win.system.segment import Segment

Job = TypeVar("Job")
Result = TypeVar("Result")


class WorkerPool(contextlib.AbstractContextManager["WorkerPool"]):
    """`count` processes, which keep at least `ahead` jobs ahead of the caller. With 0, jobs run in the caller."""

    def __init__(self, count: int, buffer_bytes: int, ahead: int = 1) -> None:
        self._buffer_bytes = buffer_bytes
        # Each worker has a buffer for each job that it runs ahead, and one that may be in the caller's hands.
        self._slots_per_worker = math.ceil(ahead / max(count, 1)) + 1
        self._workers = [_Worker(self._slots_per_worker, buffer_bytes) for _ in range(count)]

    def __exit__(self, *_: object) -> None:
        """End the worker processes."""
        for worker in self._workers:
            worker.close()

    def map(
        self, function: Callable[[Job, np.ndarray], Result], jobs: Iterable[Job]
    ) -> Generator[tuple[Job, Result, np.ndarray], None, None]:
        """Yield each job with the result of `function(job, buffer)` and the buffer, which lasts until the next item."""
        if not self._workers:
            buffer = np.empty(self._buffer_bytes, np.uint8)
            for job in jobs:
                waiting.heartbeat()
                yield job, function(job, buffer), buffer
            return

        # Drop what an earlier caller left behind when it stopped early.
        for worker in self._workers:
            while worker.pending:
                worker.receive()

        capacity = self._slots_per_worker * len(self._workers)
        in_flight: deque[_Worker] = deque()  # The worker of each unfinished job, oldest first.
        for job, worker in zip(jobs, itertools.cycle(self._workers)):
            if len(in_flight) == capacity:
                yield in_flight.popleft().receive()
            worker.send(function, job)
            in_flight.append(worker)
        while in_flight:
            yield in_flight.popleft().receive()


class _Worker:
    """The parent's end of one worker process: two pipes, and a ring of buffers ("slots") in shared memory."""

    def __init__(self, slots: int, buffer_bytes: int) -> None:
        self.pending: deque[tuple[Any, int]] = deque()  # Each unfinished job, with its slot.
        self._slots = itertools.cycle(range(slots))
        self._segment = Segment(slots * buffer_bytes)
        self._buffers = self._segment.bytes.reshape(slots, -1)

        context = multiprocessing.get_context("spawn")
        child_jobs, self._jobs = context.Pipe(duplex=False)
        self._results, child_results = context.Pipe(duplex=False)
        arguments = (child_jobs, child_results, self._segment.address, slots, buffer_bytes)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with processes.single_threaded_children():
            interrupts.start_child(self._process)
        # With the child's ends closed here, its death breaks the pipes instead of leaving us waiting.
        child_jobs.close()
        child_results.close()

    def send(self, function: Callable[..., Any], job: Any) -> None:
        """Queue a job for the next slot."""
        slot = next(self._slots)
        self.pending.append((job, slot))
        try:
            self._jobs.send((function, job, slot))
        except OSError:
            raise self._exit_error() from None

    def receive(self) -> tuple[Any, Any, np.ndarray]:
        """Wait for the oldest job, and return it with its result and its buffer."""
        job, slot = self.pending.popleft()
        # On Windows, the pipe of a worker that died before it took over its end stays open.
        if self._results not in interrupts.wait([self._results, self._process.sentinel]):
            raise self._exit_error()
        try:
            result = self._results.recv()
        except (EOFError, OSError):
            raise self._exit_error() from None
        if isinstance(result, RunError):
            raise result
        waiting.heartbeat()
        return job, result, self._buffers[slot]

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._process.join()
        self._process.close()
        self._jobs.close()
        self._results.close()

    def _exit_error(self) -> RunError:
        self._process.join(timeout=5)
        return RunError(f"A loader worker ended with {explanations.explain_exit(self._process.exitcode or 0)}.")


def _serve(jobs: Connection, results: Connection, address: str, slots: int, buffer_bytes: int) -> None:
    """Run jobs in a worker process until the parent goes away. An error goes back in place of the result."""
    interrupts.become_child()
    console.tolerate_lost_output()
    processes.run_at_full_speed()
    buffers = Segment(slots * buffer_bytes, address).bytes.reshape(slots, -1)

    # A thread empties the pipe while a job runs, so that the parent never blocks on a full one.
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(jobs.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, job, slot = pickle.loads(inbox.get())
            result = function(job, buffers[slot])
        except RunError as error:
            result = error
        except Exception:
            text = traceback.format_exc()
            result = RunError(f"A loader worker failed:\n{text}{explanations.explain_error(text)}")
        results.send(result)
