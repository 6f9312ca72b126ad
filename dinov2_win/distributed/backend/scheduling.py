"""When and where a group's collectives run: in the order of their calls, beside computation if the caller allows."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

blocked_seconds = 0.0  # how long this process has stood in synchronous collectives


class Work(dist.Work):
    """Unlike torch's own wrapper of a future, this raises a failed collective's error."""

    def __init__(self, future: torch.futures.Future) -> None:
        super().__init__()
        self.future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in torch, a `timeout` of zero is none. The collective goes on after one, and can be awaited again."""
        if timeout and not self.future.done():
            finished = threading.Event()
            self.future.add_done_callback(lambda _: finished.set())
            if not finished.wait(timeout.total_seconds()) and not self.future.done():
                raise RuntimeError(f"Waiting for a collective timed out after {timeout.total_seconds():g} s.")
        self.future.wait()
        return True

    def is_completed(self) -> bool:
        return self.future.done()

    def result(self) -> list[Tensor]:
        return self.future.wait()

    def get_future(self) -> torch.futures.Future:
        # DDP reads the future from C++, which sees an error only if a callback raised it.
        return self.future.then(lambda finished: finished.wait())


class Scheduler:
    def __init__(self) -> None:
        self._local = threading.local()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "collectives", setattr, (self._local, "worker", True))
        self._latest: concurrent.futures.Future[None] | None = None
        self._stream: torch.cuda.Stream | None = None

    def submit(self, action: Callable[[], None], outputs: list[Tensor], inputs: list[Tensor], overlap: bool) -> Work:
        global blocked_seconds
        device = (outputs or inputs)[0].device
        future: torch.futures.Future = torch.futures.Future(devices=[device] if device.type == "cuda" else None)
        ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

        def run() -> None:
            try:
                with self._after(ready, device, inputs + outputs if overlap else []):
                    with torch.inference_mode():
                        action()
                    future.set_result(outputs)  # on CUDA, whoever waits for it waits for our stream
            except Exception as error:
                future.set_exception(error)

        if getattr(self._local, "worker", False):
            # The caller is an earlier collective's callback, and may wait for this one, so this one cannot queue.
            # Running it ahead of the queue also gives every rank the same order, however their timing differs.
            run()
            return Work(future)
        if overlap:
            self._latest = self._thread.submit(run)
            return Work(future)
        start = time.perf_counter()
        if self._latest:
            self._latest.result()
        run()
        future.wait()
        blocked_seconds += time.perf_counter() - start
        return Work(future)

    def close(self) -> None:
        self._thread.shutdown()

    @contextlib.contextmanager
    def _after(self, ready: torch.cuda.Event | None, device: torch.device, borrowed: list[Tensor]) -> Iterator[None]:
        """Move to the group's own stream, behind the kernels that produce the input."""
        if ready is None:
            yield
            return
        torch.cuda.set_device(device)
        self._stream = self._stream or torch.cuda.Stream(device, priority=-1)
        self._stream.wait_event(ready)
        for tensor in borrowed:
            if not tensor.is_sparse:  # those are copied to the host, and so are done with, before the action returns
                tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield
