"""A `torch.distributed` backend that takes what NCCL takes, for systems without it.

This file maps torch's many collectives onto a transport's four. Gloo never sees a CUDA tensor.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.runtime import torch_private
from dinov2_win.runtime.scheduling import Scheduler, Work
from dinov2_win.runtime.shm import SharedMemory
from dinov2_win.runtime.stores import Exchange
from dinov2_win.runtime.transports import Alone, Gloo, Transport, TwoLevel, finish

NAMES = {"shm": "hostmem", "gloo": "hoststaged"}  # ours, as registered with torch


@dataclass
class Site:
    """Where this process is. Torch creates groups, `new_group` too, and has no way to pass this on."""

    machine: str = field(default_factory=socket.gethostname)
    address: str = "127.0.0.1"
    stream_signals: bool = False


site = Site()


def register() -> None:
    for name in NAMES.values():
        if name not in dist.Backend.backend_list:
            dist.Backend.register_backend(name, lambda *args, name=name: Group(name, *args), devices=["cpu", "cuda"])


class Group(torch_private.NamedGroup):
    def __init__(self, name: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        gloo = Gloo(dist.PrefixStore("all", store), rank, size, timeout, site.address)
        super().__init__(rank, size, name, gloo.group)
        self._gloo, self._store, self._timeout = gloo, store, timeout.total_seconds()
        self._scheduler = Scheduler()
        self._transports: dict[str, Transport] = {}
        self._network: Gloo | None = None
        if name == NAMES["gloo"]:
            self._transports = {"cpu": self._gloo, "cuda": self._gloo}
            return
        where = Exchange(store, rank, size, self._timeout).share(site.machine)
        self._machines = [[r for r in range(size) if where[r] == machine] for machine in dict.fromkeys(where)]
        leaders = [ranks[0] for ranks in self._machines]
        if len(leaders) > 1 and rank in leaders:
            arguments = (dist.PrefixStore("leaders", store), leaders.index(rank), len(leaders), timeout, site.address)
            self._network = Gloo(*arguments)
        self._transport(torch.empty(0))

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        def action() -> None:
            for tensor in tensors:
                with _flat(tensor) as x:
                    self._all_reduce(x, opts)

        return self._submit(action, tensors, [], opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        return self.allreduce(tensors if self.rank() == opts.rootRank else [t.clone() for t in tensors], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        root = opts.rootRank

        def action() -> None:
            for tensor in tensors:
                with _flat(tensor) as x:
                    self._transport(x).broadcast(x, root)

        return self._submit(action, tensors, [], opts)

    def barrier(self, opts: Any = None) -> Work:
        token = torch.zeros(1)
        return self._submit(lambda: self._all_reduce(token, None), [token], [], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        self._check_parts(outputs, tensors)

        def action() -> None:
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out:
                    self._transport(out).all_gather(out.view(self.size(), tensor.numel()), _read(tensor))

        return self._submit(action, outputs, tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        def action() -> None:
            for parts, tensor in zip(outputs, tensors):
                gathered = tensor.new_empty(self.size(), max(part.numel() for part in parts))  # sizes may differ
                gathered[self.rank(), : tensor.numel()] = _read(tensor)
                self._transport(tensor).all_gather(gathered, gathered[self.rank()])
                _fill(parts, [row[: part.numel()] for row, part in zip(gathered, parts)])

        return self._submit(action, outputs[0], tensors, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        self._check_parts(tensors, outputs)

        def action() -> None:
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out, self._reduction(_read(tensor), out, opts) as (x, op):
                    self._transport(x).reduce_scatter(out, x.view(self.size(), len(out)), op)

        return self._submit(action, outputs, tensors, opts)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        (parts,) = tensors

        def action() -> None:
            joined = torch.cat([_read(part) for part in parts])  # sizes may differ
            self._all_reduce(joined, opts)
            _fill(outputs, [joined.split([part.numel() for part in parts])[self.rank()]])

        return self._submit(action, outputs, parts, opts)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        """One tensor to and from each rank; any may be empty."""

        def action() -> None:
            receive, send = ([tensor.numel() for tensor in group] for group in (outputs, tensors))
            received = torch.empty(sum(receive), dtype=outputs[0].dtype)
            self._gloo.all_to_all(received, torch.cat([_read(tensor) for tensor in tensors]), receive, send)
            _fill(outputs, list(received.split(receive)))

        return self._submit(action, outputs, tensors, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receive: list[int], send: list[int], opts: Any = None
    ) -> Work:
        even = [len(tensor) // self.size()] * self.size()
        return self.alltoall(list(output.data.split(receive or even)), list(tensor.data.split(send or even)), opts)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        parts = outputs[0] if self.rank() == opts.rootRank else self._only(tensors[0], None)
        return self.alltoall(parts, self._only(tensors[0], opts.rootRank), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        parts = list(output.data.view(self.size(), -1)) if self.rank() == opts.rootRank else []
        return self.gather([parts], [tensor], opts)

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:  # type: ignore[override]
        parts = tensors[0] if self.rank() == opts.rootRank else self._only(outputs[0], None)
        return self.alltoall(self._only(outputs[0], opts.rootRank), parts, opts)

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> dist.Work:
        return self._gloo.group.send([_read(tensors[0]).cpu()], destination, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        staged = torch.empty(tensors[0].numel(), dtype=tensors[0].dtype)
        return _Receipt(self._gloo.group.recv([staged], source, tag), lambda: _fill(tensors, [staged]))

    def shutdown(self) -> None:
        self._scheduler.close()

    def _submit(self, action: Callable[[], None], outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        return self._scheduler.submit(action, outputs, inputs, overlap=getattr(opts, "asyncOp", True))

    def _transport(self, x: Tensor) -> Transport:
        """Each device type has its own, made on first use: the host and a GPU cannot share one set of counters."""
        kind = x.device.type
        if kind not in self._transports:
            here = next(ranks for ranks in self._machines if self.rank() in ranks)
            local: Transport = Alone()
            if len(here) > 1:
                store = dist.PrefixStore(f"{kind}-{here[0]}", self._store)
                on_stream = kind == "cuda" and site.stream_signals
                local = SharedMemory(store, self.rank(), here, x.device, self._timeout, on_stream)
            several = len(self._machines) > 1
            self._transports[kind] = TwoLevel(self.rank(), self._machines, local, self._network) if several else local
        return self._transports[kind]

    def _all_reduce(self, out: Tensor, opts: Any) -> None:
        with self._reduction(out, out, opts) as (x, op):
            self._transport(x).all_reduce(out.copy_(x), op)

    @contextlib.contextmanager
    def _reduction(self, x: Tensor, out: Tensor, opts: Any) -> Iterator[tuple[Tensor, str]]:
        """Express torch's reductions of `x` into `out` by those that a transport knows."""
        op = "SUM" if opts is None else opts.reduceOp.op.name
        if op == "PREMUL_SUM":
            yield x * torch_private.premultiplier(opts.reduceOp), "SUM"
        elif op == "AVG":
            yield x, "SUM"
            out.div_(self.size(), rounding_mode=None if out.is_floating_point() else "trunc")
        else:
            yield x, "MAX" if op == "SUM" and x.dtype == torch.bool else op

    def _check_parts(self, wholes: list[Tensor], parts: list[Tensor]) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            if whole.numel() != self.size() * part.numel() or whole.dtype != part.dtype:
                raise ValueError(
                    f"{whole.dtype} {tuple(whole.shape)} is not {self.size()} times {part.dtype} {tuple(part.shape)}"
                )

    def _only(self, tensor: Tensor, rank: int | None) -> list[Tensor]:
        return [tensor if other == rank else tensor.new_empty(0) for other in range(self.size())]


class _Receipt(dist.Work):
    def __init__(self, work: dist.Work, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._work: dist.Work | None = work
        self._deliver = deliver

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            finish(self._work)
            self._deliver()
            self._work = None
        return True


def _read(tensor: Tensor) -> Tensor:
    return tensor.data.contiguous().view(-1)


@contextlib.contextmanager
def _flat(tensor: Tensor) -> Iterator[Tensor]:
    """A contiguous [n] form of `tensor` to write into. Like NCCL's writes, these pass autograd by."""
    flat = _read(tensor)
    yield flat
    if not tensor.is_contiguous():
        _fill([tensor], [flat])


def _fill(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value.view(tensor.shape))
