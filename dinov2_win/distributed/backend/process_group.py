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

from dinov2_win.distributed.backend.call_check import CallChecker
from dinov2_win.distributed.backend.scheduling import Scheduler, Work
from dinov2_win.distributed.backend.shm import SharedMemory
from dinov2_win.distributed.backend.transports import Gloo, NullTransport, Transport, TwoLevel, finish
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system import torch_private

NAMES = {"shm": "hostmem", "gloo": "hoststaged"}  # ours, as registered with torch


@dataclass
class HostInfo:
    """Where this process is. Torch creates groups, `new_group` too, and has no way to pass this on."""

    machine: str = field(default_factory=socket.gethostname)
    address: str = "127.0.0.1"
    stream_signals: bool = False


site = HostInfo()


def register() -> None:
    for name in NAMES.values():
        if name not in dist.Backend.backend_list:
            dist.Backend.register_backend(
                name, lambda *args, name=name: HostProcessGroup(name, *args), devices=["cpu", "cuda"]
            )


class HostProcessGroup(torch_private.NamedGroup):
    def __init__(self, name: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        gloo = Gloo(dist.PrefixStore("all", store), rank, size, timeout, site.address)
        super().__init__(rank, size, name, gloo.group)
        self._gloo, self._store, self._timeout = gloo, store, timeout.total_seconds()
        self._scheduler = Scheduler()
        self._transports: dict[str, Transport] = {}
        self._network: Gloo | None = None
        self.page_lock_failure: str | None = None  # why the shared memory for CUDA tensors is not pinned
        if name == NAMES["gloo"]:
            self._transports = {"cpu": self._gloo, "cuda": self._gloo}
        else:
            self._connect_machines(timeout)
        self._checker = CallChecker(self._transport(torch.empty(0, device="cpu")), size)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return self._reduce_in_place("all_reduce", tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        targets = tensors if self.rank() == opts.rootRank else [tensor.clone() for tensor in tensors]
        return self._reduce_in_place(f"reduce to rank {opts.rootRank}", targets, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        root = opts.rootRank

        def action() -> None:
            for tensor in tensors:
                with _flat(tensor) as x:
                    self._transport(x).broadcast(x, root)

        return self._submit(f"broadcast from rank {root} of {self._describe(tensors)}", action, tensors, [], opts)

    def barrier(self, opts: Any = None) -> Work:
        # Agreeing on the call is the barrier: no rank gets past that before all have arrived.
        return self._submit("barrier", lambda: None, [torch.zeros(1, device="cpu")], [], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        def action() -> None:
            self._check_parts(outputs, tensors)
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out:
                    self._transport(out).all_gather(out.view(self.size(), tensor.numel()), _read(tensor))

        call = f"all_gather of {self._describe(tensors)} into {self._describe(outputs)}"
        return self._submit(call, action, outputs, tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        def action() -> None:
            for parts, tensor in zip(outputs, tensors):
                self._check_own_part(parts, tensor)
                gathered = tensor.new_empty(self.size(), max(part.numel() for part in parts))  # sizes may differ
                gathered[self.rank(), : tensor.numel()] = _read(tensor)
                self._transport(tensor).all_gather(gathered, gathered[self.rank()])
                _fill(parts, [row[: part.numel()] for row, part in zip(gathered, parts)])

        lists = " and ".join(self._describe_parts(parts, tensor) for parts, tensor in zip(outputs, tensors))
        return self._submit(f"all_gather into {lists}", action, outputs[0], tensors, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        def action() -> None:
            self._check_parts(tensors, outputs)
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out, self._reduction(_read(tensor), out, opts) as (x, op):
                    self._transport(x).reduce_scatter(out, x.view(self.size(), len(out)), op)

        call = f"reduce_scatter ({_op_name(opts)}) of {self._describe(tensors)} into {self._describe(outputs)}"
        return self._submit(call, action, outputs, tensors, opts)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        (parts,) = tensors

        def action() -> None:
            self._check_own_part(parts, outputs[0])
            joined = torch.cat([_read(part) for part in parts])  # sizes may differ
            self._all_reduce(joined, opts)
            _fill(outputs, [joined.split([part.numel() for part in parts])[self.rank()]])

        call = f"reduce_scatter ({_op_name(opts)}) of {self._describe_parts(parts, outputs[0])}"
        return self._submit(call, action, outputs, parts, opts)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        return self._exchange("all_to_all", outputs, tensors, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receive: list[int], send: list[int], opts: Any = None
    ) -> Work:
        return self.alltoall(self._split_rows(output, receive), self._split_rows(tensor, send), opts)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        parts = outputs[0] if self.rank() == opts.rootRank else self._only(tensors[0], None)
        return self._exchange(f"gather to rank {opts.rootRank}", parts, self._only(tensors[0], opts.rootRank), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        parts = list(output.data.view(self.size(), -1)) if self.rank() == opts.rootRank else []
        return self.gather([parts], [tensor], opts)

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:  # type: ignore[override]
        parts = tensors[0] if self.rank() == opts.rootRank else self._only(outputs[0], None)
        return self._exchange(f"scatter from rank {opts.rootRank}", self._only(outputs[0], opts.rootRank), parts, opts)

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> dist.Work:
        return self._gloo.group.send([_read(tensors[0]).cpu()], destination, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        return _Receipt(tensors[0], lambda staged: self._gloo.group.recv([staged], source, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return _Receipt(tensors[0], lambda staged: self._gloo.group.recv_anysource([staged], tag))

    def shutdown(self) -> None:
        self._scheduler.close()

    def _submit(
        self, call: str, action: Callable[[], None], outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Run `action` in its turn, once every rank has described its `call` in the same words."""

        def checked() -> None:
            self._checker.check_call(call)
            action()

        return self._scheduler.submit(checked, outputs, inputs, overlap=getattr(opts, "asyncOp", True))

    def _reduce_in_place(self, name: str, tensors: list[Tensor], opts: Any) -> Work:
        def action() -> None:
            for tensor in tensors:
                if tensor.is_sparse:
                    # In inference mode, torch cannot move an ordinary sparse tensor between devices.
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        self._gloo.all_reduce(tensor, _op_name(opts))
                else:
                    with _flat(tensor) as x:
                        self._all_reduce(x, opts)

        return self._submit(f"{name} ({_op_name(opts)}) of {self._describe(tensors)}", action, tensors, [], opts)

    def _exchange(self, name: str, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        """One tensor to and from each rank; any may be empty."""

        def action() -> None:
            receive, send = ([tensor.numel() for tensor in group] for group in (outputs, tensors))
            if len(dtypes) > 1 or not len(receive) == len(send) == self.size():
                raise ValueError(f"{name} needs one dtype, and a tensor for each of the {self.size()} ranks")
            self._checker.check_counts(receive, send)
            received = torch.empty(sum(receive), dtype=outputs[0].dtype)
            self._gloo.all_to_all(received, torch.cat([_read(tensor) for tensor in tensors]), receive, send)
            _fill(outputs, list(received.split(receive)))

        dtypes = sorted({str(tensor.dtype) for tensor in outputs + tensors})
        call = f"{name} of {len(tensors)} parts into {len(outputs)}, in {' and '.join(dtypes)}"
        return self._submit(call, action, outputs, tensors, opts)

    def _connect_machines(self, timeout: timedelta) -> None:
        """Learn which ranks share a machine, and link the first rank of each machine to the others' over Gloo."""
        rank, size = self.rank(), self.size()
        where = Exchange(self._store, rank, size, self._timeout).share(site.machine)
        self._machines = [[r for r in range(size) if where[r] == machine] for machine in dict.fromkeys(where)]
        leaders = [ranks[0] for ranks in self._machines]
        if len(leaders) > 1 and rank in leaders:
            store = dist.PrefixStore("leaders", self._store)
            self._network = Gloo(store, leaders.index(rank), len(leaders), timeout, site.address)

    def _transport(self, x: Tensor) -> Transport:
        """Each device type has its own, made on first use: the host and a GPU cannot share one set of counters."""
        kind = x.device.type
        if kind not in self._transports:
            here = next(ranks for ranks in self._machines if self.rank() in ranks)
            local: Transport = NullTransport()
            if len(here) > 1:
                store = dist.PrefixStore(f"{kind}-{here[0]}", self._store)
                on_stream = kind == "cuda" and site.stream_signals
                local = SharedMemory(store, self.rank(), here, x.device, self._timeout, on_stream)
                self.page_lock_failure = local.page_lock_failure
            several = len(self._machines) > 1
            self._transports[kind] = TwoLevel(self.rank(), self._machines, local, self._network) if several else local
        return self._transports[kind]

    def _all_reduce(self, out: Tensor, opts: Any) -> None:
        with self._reduction(out, out, opts) as (x, op):
            self._transport(x).all_reduce(out.copy_(x), op)

    @contextlib.contextmanager
    def _reduction(self, x: Tensor, out: Tensor, opts: Any) -> Iterator[tuple[Tensor, str]]:
        """Express torch's reductions of `x` into `out` by those that a transport knows."""
        op = _op_name(opts)
        if op == "PREMUL_SUM":
            yield x * torch_private.premultiplier(opts.reduceOp), "SUM"
        elif op == "AVG":
            yield x, "SUM"
            out.div_(self.size(), rounding_mode=None if out.is_floating_point() else "trunc")
        else:
            yield x, "MAX" if op == "SUM" and x.dtype == torch.bool else op

    def _describe(self, tensors: list[Tensor]) -> str:
        """Say what must be the same on all ranks. Shapes may differ, and so may devices where Gloo carries both."""
        described = []
        for tensor in tensors:
            size = f"sparse {list(tensor.shape)}" if tensor.is_sparse else tensor.numel()
            device = " on a GPU" if tensor.is_cuda and self._transports.get("cuda") is not self._gloo else ""
            described.append(f"{size} x {tensor.dtype}{device}")
        return ", ".join(described)

    def _describe_parts(self, parts: list[Tensor], own: Tensor) -> str:
        """Describe a list with a part for each rank. This rank's `own` tensor shows only if it does not fit in."""
        misfit = "" if self._fits(parts, own) else f", with {self._describe([own])} for its own part"
        return f"[{self._describe(parts)}]{misfit}"

    def _fits(self, parts: list[Tensor], own: Tensor) -> bool:
        return len(parts) == self.size() and self._describe([parts[self.rank()]]) == self._describe([own])

    def _check_own_part(self, parts: list[Tensor], own: Tensor) -> None:
        if not self._fits(parts, own):
            raise ValueError(f"{self._describe([own])} is not one of {self.size()} parts in [{self._describe(parts)}]")

    def _check_parts(self, wholes: list[Tensor], parts: list[Tensor]) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            if whole.numel() != self.size() * part.numel() or whole.dtype != part.dtype:
                raise ValueError(
                    f"{whole.dtype} {tuple(whole.shape)} is not {self.size()} times {part.dtype} {tuple(part.shape)}"
                )

    def _split_rows(self, tensor: Tensor, counts: list[int]) -> list[Tensor]:
        """A part for each rank, of `counts` rows or else of equally many."""
        return list(tensor.data.split(counts) if counts else tensor.data.tensor_split(self.size()))

    def _only(self, tensor: Tensor, rank: int | None) -> list[Tensor]:
        return [tensor if other == rank else tensor.new_empty(0) for other in range(self.size())]


class _Receipt(torch_private.ForwardedWork):
    """A message that Gloo receives on the CPU. As with Gloo's own, it is waiting for it that completes it."""

    def __init__(self, tensor: Tensor, receive: Callable[[Tensor], dist.Work]) -> None:
        self._tensor = tensor
        self._staged = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        self._delivered = False
        super().__init__(receive(self._staged))

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._delivered:
            if timeout:
                self.inner.wait(timeout)  # the caller's own limit: Gloo's error says so, and no peer is to blame
            else:
                finish(self.inner)
            _fill([self._tensor], [self._staged])
            self._delivered = True
        return True

    def is_completed(self) -> bool:
        return self._delivered


def _op_name(opts: Any) -> str:
    return "SUM" if opts is None else opts.reduceOp.op.name


def _read(tensor: Tensor) -> Tensor:
    # A tensor of one element or none is contiguous whatever its stride, but only stride 1 can be viewed as bytes.
    return tensor.data.contiguous().as_strided([tensor.numel()], [1])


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
