"""When and where a group's collectives run: in the order of their calls, beside computation if the caller allows."""

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

HIGH_PRIORITY = -1  # of a CUDA stream

blocked_seconds = 0.0  # how long this process has stood in synchronous collectives


class Work(dist.Work):
    """The handle of a collective. Unlike torch's own wrapper of a future, it raises a failed collective's error."""

    def __init__(self, future: Future, future_for_callbacks: Callable[[], Future] | None = None) -> None:
        super().__init__()
        self.future = future
        self._future_for_callbacks = future_for_callbacks

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the collective. As in torch, a `timeout` of zero means no limit.

        The collective goes on after a timeout, and can be waited for again.
        """
        if timeout and not self.future.done():
            finished = threading.Event()
            self.future.add_done_callback(lambda _: finished.set())
            if not finished.wait(timeout.total_seconds()) and not self.future.done():
                raise RuntimeError(f"Waiting for a collective timed out after {timeout.total_seconds():g} s.")
        self.future.wait()
        return True

    def is_completed(self) -> bool:
        """Return whether the collective has failed or finished. On CUDA, its copies may still be queued."""
        return self.future.done()

    def result(self) -> list[Tensor]:
        """Wait for the collective, and return its output tensors."""
        return self.future.wait()

    def get_future(self) -> Future:
        """Return a future of the output tensors."""
        future = self._future_for_callbacks() if self._future_for_callbacks else self.future
        # DDP reads the future from C++, which sees an error only if a callback raised it.
        return future.then(lambda finished: finished.wait())


class Scheduler:
    """Runs one group's collectives one at a time: asynchronous ones on a worker thread, others on the caller's."""

    def __init__(self) -> None:
        self._thread_state = threading.local()
        self._worker = concurrent.futures.ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="collectives",
            initializer=setattr,  # A method of ours would keep this scheduler, and so its thread, alive forever.
            initargs=(self._thread_state, "is_worker", True),
        )
        self._last_queued: concurrent.futures.Future[None] | None = None
        self._submitted = 0  # collectives, not counting those that ran ahead of the queue
        self._stream: torch.cuda.Stream | None = None

    def submit(self, action: Callable[[], None], outputs: list[Tensor], inputs: list[Tensor], overlap: bool) -> Work:
        """Run `action`, which reads `inputs` and writes `outputs`, in its turn. With `overlap`, return at once."""
        global blocked_seconds
        device = (outputs or inputs)[0].device
        on_gpu = device.type == "cuda"
        future = _new_future(device)
        inputs_ready = torch.cuda.current_stream(device).record_event() if on_gpu else None
        borrowed = inputs + outputs if overlap else []

        def run() -> None:
            try:
                with self._on_own_stream(device, inputs_ready, borrowed):
                    with torch.inference_mode():
                        action()
                    future.set_result(outputs)  # On CUDA, whoever waits for the future waits for our stream.
            except Exception as error:
                future.set_exception(error)

        if self._on_worker_thread():
            # The caller is an earlier collective's callback, and may wait for this one, so this one cannot queue.
            # Running it ahead of the queue also gives every rank the same order, however their timing differs.
            run()
            return Work(future)

        self._submitted += 1
        if overlap:
            self._last_queued = self._worker.submit(run)
        else:
            start = time.perf_counter()
            if self._last_queued:
                self._last_queued.result()
            run()
            future.wait()
            blocked_seconds += time.perf_counter() - start
        return Work(future, functools.partial(self._behind_the_queue, future, device, self._submitted))

    def close(self) -> None:
        """Finish the queued collectives, and end the worker thread."""
        self._worker.shutdown()

    def _on_worker_thread(self) -> bool:
        return getattr(self._thread_state, "is_worker", False)

    def _behind_the_queue(self, future: Future, device: torch.device, number: int) -> Future:
        """Return a future like that of collective `number`, which also waits for all that has been queued since.

        A callback may start a collective. On a rank whose queue is already empty, that one follows all earlier calls.
        It must do so on every rank.
        """
        queue_is_empty = self._last_queued is None or self._last_queued.done()
        if queue_is_empty or number == self._submitted or self._on_worker_thread():
            return future
        queue_done = _new_future(device)
        self._last_queued = self._worker.submit(queue_done.set_result, None)
        return queue_done.then(lambda _: future.wait())

    @contextlib.contextmanager
    def _on_own_stream(
        self, device: torch.device, inputs_ready: torch.cuda.Event | None, borrowed: list[Tensor]
    ) -> Iterator[None]:
        """Move to the group's own CUDA stream, behind the kernels that produce the inputs.

        The caller may free the `borrowed` tensors early, so the allocator is told that this stream uses them.
        """
        if inputs_ready is None:
            yield
            return
        torch.cuda.set_device(device)
        if self._stream is None:
            self._stream = torch.cuda.Stream(device, priority=HIGH_PRIORITY)
        self._stream.wait_event(inputs_ready)
        for tensor in borrowed:
            if not tensor.is_sparse:  # A sparse one has been copied to the host by the time the action returns.
                tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield


def _new_future(device: torch.device) -> Future:
    return Future(devices=[device] if device.type == "cuda" else None)
