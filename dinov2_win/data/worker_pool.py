"""Worker processes that fill shared buffers, in order.

Unlike under a DataLoader, a worker never holds the dataset's index, imports torch only if its job does, and creates
no shared memory for each batch, which on Windows is slow and counts against commit memory.
"""

import itertools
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
from dinov2_win.system import interrupts, os_support, waiting
from dinov2_win.system.segment import Segment

Job = TypeVar("Job")
Result = TypeVar("Result")


class WorkerPool:
    """`count` processes, which keep at least `ahead` jobs ahead of the caller; with 0, jobs run in the caller."""

    def __init__(self, count: int, buffer_bytes: int, ahead: int = 1) -> None:
        self._buffer_bytes = buffer_bytes
        self._slots = 1 + -(-ahead // max(count, 1))  # for each worker; one may be in the caller's hands
        self._workers = [_Worker(self._slots, buffer_bytes) for _ in range(count)]

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def map(
        self, function: Callable[[Job, np.ndarray], Result], jobs: Iterable[Job]
    ) -> Generator[tuple[Job, Result, np.ndarray], None, None]:
        """Each job, with what `function(job, buffer)` returned and the buffer, which is valid until the next item."""
        if not self._workers:
            buffer = np.empty(self._buffer_bytes, np.uint8)
            for job in jobs:
                waiting.heartbeat()
                yield job, function(job, buffer), buffer
            return
        for worker in self._workers:
            while worker.pending:  # left by a caller that stopped early
                worker.receive()
        queued: deque[_Worker] = deque()
        for job, worker in zip(jobs, itertools.cycle(self._workers)):
            if len(queued) == self._slots * len(self._workers):
                yield queued.popleft().receive()
            worker.send(function, job)
            queued.append(worker)
        while queued:
            yield queued.popleft().receive()


class _Worker:
    def __init__(self, slots: int, buffer_bytes: int) -> None:
        self.pending: deque[tuple[Any, int]] = deque()
        self._slots = itertools.cycle(range(slots))
        self._segment = Segment(slots * buffer_bytes)
        self._buffers = self._segment.bytes.reshape(slots, -1)
        context = multiprocessing.get_context("spawn")
        their_jobs, self._jobs = context.Pipe(duplex=False)
        self._results, their_results = context.Pipe(duplex=False)
        arguments = (their_jobs, their_results, self._segment.address, slots, buffer_bytes)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        interrupts.start_child(self._process)
        their_jobs.close()
        their_results.close()

    def send(self, function: Callable[..., Any], job: Any) -> None:
        slot = next(self._slots)
        self.pending.append((job, slot))
        try:
            self._jobs.send((function, job, slot))
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[Any, Any, np.ndarray]:
        job, slot = self.pending.popleft()
        # On Windows, the pipe of a worker that died before it took over its end stays open.
        if self._results not in interrupts.wait([self._results, self._process.sentinel]):
            raise self._death()
        try:
            result = self._results.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, RunError):
            raise result
        waiting.heartbeat()
        return job, result, self._buffers[slot]

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._jobs.close()
        self._results.close()

    def _death(self) -> RunError:
        self._process.join(5)
        return RunError(f"A loader worker ended with {os_support.explain_exit(self._process.exitcode or 0)}.")


def _serve(jobs: Connection, results: Connection, address: str, slots: int, buffer_bytes: int) -> None:
    os_support.become_child()
    os_support.tolerate_lost_output()
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    buffers = Segment(slots * buffer_bytes, address).bytes.reshape(slots, -1)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:  # on a thread, so that the parent never blocks on a full pipe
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
            result = RunError(f"A loader worker failed:\n{text}{os_support.explain_error(text)}")
        results.send(result)
