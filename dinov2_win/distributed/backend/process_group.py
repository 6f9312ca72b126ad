"""The process group that torch calls: it maps torch's many collectives onto the four of a `Transport`.

Each collective defines an `action` that moves the data, and submits it with a description of the call, which all ranks
must agree on. The methods' names and signatures are torch's. Gloo never sees a CUDA tensor.
"""

import contextlib
import functools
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
from dinov2_win.distributed.backend.wire import Wire
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system import torch_private

# For each value of `parallel.backend` that this group serves, the name under which it is registered with torch.
NAMES = {"shm": "hostmem", "gloo": "hoststaged"}


@dataclass
class HostInfo:
    """Where this process runs. It is a global, since torch creates the groups and cannot pass it on to them."""

    machine: str = field(default_factory=socket.gethostname)
    address: str = "127.0.0.1"
    stream_signals: bool = False


host_info = HostInfo()


def register() -> None:
    """Make the backends in `NAMES` known to `init_process_group` and `new_group`."""
    for name in NAMES.values():
        if name not in dist.Backend.backend_list:
            dist.Backend.register_backend(name, functools.partial(HostProcessGroup, name), devices=["cpu", "cuda"])


class HostProcessGroup(torch_private.NamedGroup):
    """A process group that takes the calls that NCCL takes, and moves their data through host memory.

    As the `shm` backend, it uses shared memory inside a machine and Gloo between machines. As the `gloo` backend, it
    uses Gloo throughout. In both, Gloo carries what training does not need to be fast: messages between two ranks,
    all-to-all, gather, scatter and sparse tensors.
    """

    def __init__(self, name: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        gloo = Gloo(dist.PrefixStore("all", store), rank, size, timeout, host_info.address)
        super().__init__(rank, size, name, gloo.group)
        self._gloo = gloo
        self._store = store
        self._timeout = timeout.total_seconds()
        self._scheduler = Scheduler()
        self._transports: dict[str, Transport] = {}  # by device type
        self._network: Gloo | None = None
        self.page_lock_failure: str | None = None  # why the shared memory for CUDA tensors is not pinned
        if name == NAMES["gloo"]:
            self._transports = {"cpu": self._gloo, "cuda": self._gloo}
        else:
            self._connect_machines(timeout)
        self._checker = CallChecker(self._transport(torch.device("cpu")), size)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        """Reduce each tensor over the ranks, in place."""
        return self._reduce_in_place("all_reduce", tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        """Reduce onto the root. The other ranks take part with copies, so that their tensors stay as they are."""
        targets = tensors if self.rank() == opts.rootRank else [tensor.clone() for tensor in tensors]
        return self._reduce_in_place(f"reduce to rank {opts.rootRank}", targets, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        """Overwrite each tensor with the root's."""
        root = opts.rootRank

        def action() -> None:
            for tensor in tensors:
                with _flat(tensor) as x:
                    self._transport(x.device).broadcast(x, root)

        return self._submit(f"broadcast from rank {root} of {self._describe(tensors)}", action, tensors, [], opts)

    def barrier(self, opts: Any = None) -> Work:
        """Wait until every rank has arrived."""
        # Agreeing on the call is the barrier: no rank gets past that before all have arrived.
        return self._submit("barrier", lambda: None, [torch.zeros(1, device="cpu")], [], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        """Concatenate every rank's `tensor` in `output`. FSDP2 gathers parameters with this."""
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        """Run `all_gather_single` on several pairs of tensors, as one collective."""

        def action() -> None:
            self._check_parts(outputs, tensors)
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out:
                    rows = out.view(self.size(), tensor.numel())
                    self._transport(out.device).all_gather(rows, _read(tensor))

        call = f"all_gather of {self._describe(tensors)} into {self._describe(outputs)}"
        return self._submit(call, action, outputs, tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        """Gather each tensor into a list that has a part for each rank."""

        def action() -> None:
            for parts, tensor in zip(outputs, tensors):
                self._check_own_part(parts, tensor)
                longest = max(part.numel() for part in parts)  # Parts may differ in size, so they are padded.
                gathered = tensor.new_empty(self.size(), longest)
                gathered[self.rank(), : tensor.numel()] = _read(tensor)
                self._transport(tensor.device).all_gather(gathered, gathered[self.rank()])
                _fill(parts, [row[: part.numel()] for row, part in zip(gathered, parts)])

        lists = " and ".join(self._describe_parts(parts, tensor) for parts, tensor in zip(outputs, tensors))
        return self._submit(f"all_gather into {lists}", action, outputs[0], tensors, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        """Reduce `tensor`, and keep this rank's shard in `output`. FSDP2 reduces gradients with this."""
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        """Run `reduce_scatter_single` on several pairs of tensors, as one collective."""

        def action() -> None:
            self._check_parts(tensors, outputs)
            for output, tensor in zip(outputs, tensors):
                with _flat(output) as out, self._reduction(_read(tensor), out, opts) as (x, op):
                    self._transport(x.device).reduce_scatter(out, x.view(self.size(), len(out)), op)

        call = f"reduce_scatter ({_op_name(opts)}) of {self._describe(tensors)} into {self._describe(outputs)}"
        return self._submit(call, action, outputs, tensors, opts)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        """Reduce a list that has a part for each rank, and keep this rank's part."""
        (parts,) = tensors

        def action() -> None:
            self._check_own_part(parts, outputs[0])
            # Parts may differ in size, so all are reduced everywhere, and each rank keeps its own.
            joined = torch.cat([_read(part) for part in parts])
            self._all_reduce(joined, opts)
            reduced_parts = joined.split([part.numel() for part in parts])
            _fill(outputs, [reduced_parts[self.rank()]])

        call = f"reduce_scatter ({_op_name(opts)}) of {self._describe_parts(parts, outputs[0])}"
        return self._submit(call, action, outputs, parts, opts)

    def sum_gradients(self, out: Tensor, gradients: Tensor, wire: Wire) -> Work:
        """Start summing flat `gradients`, which travel as `wire` says. Torch has no such collective.

        `out` is `gradients` itself, or else has the size of this rank's shard.
        """

        def action() -> None:
            transport = self._transport(out.device)
            if out is gradients:
                transport.all_reduce(out.data, "SUM", wire)
            else:
                transport.reduce_scatter(out.data, gradients.data.view(self.size(), -1), "SUM", wire)

        call = f"sum of {self._describe([gradients])} as {wire.dtype} into {self._describe([out])}"
        return self._submit(call, action, [out], [gradients], opts=None)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        """Send `tensors[r]` to each rank r, and receive `outputs[r]` from it."""
        return self._all_to_all("all_to_all", outputs, tensors, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receive: list[int], send: list[int], opts: Any = None
    ) -> Work:
        """Run `alltoall` on rows of single tensors. `receive` and `send` count the rows for each rank."""
        return self.alltoall(self._split_rows(output, receive), self._split_rows(tensor, send), opts)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        """Gather onto the root, as an all-to-all in which only the root receives anything."""
        root = opts.rootRank
        incoming = outputs[0] if self.rank() == root else self._empty_parts(tensors[0])
        outgoing = self._empty_parts(tensors[0])
        outgoing[root] = tensors[0]
        return self._all_to_all(f"gather to rank {root}", incoming, outgoing, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        """Concatenate every rank's `tensor` in the root's `output`."""
        parts = list(output.data.view(self.size(), -1)) if self.rank() == opts.rootRank else []
        return self.gather([parts], [tensor], opts)

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:  # type: ignore[override]
        """Hand out the root's parts, as an all-to-all in which only the root sends anything."""
        root = opts.rootRank
        outgoing = tensors[0] if self.rank() == root else self._empty_parts(outputs[0])
        incoming = self._empty_parts(outputs[0])
        incoming[root] = outputs[0]
        return self._all_to_all(f"scatter from rank {root}", incoming, outgoing, opts)

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> dist.Work:
        """Send a tensor to one rank."""
        return self._gloo.group.send([_read(tensors[0]).cpu()], destination, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        """Receive a tensor from one rank."""
        return _StagedReceive(tensors[0], lambda staged: self._gloo.group.recv([staged], source, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        """Receive a tensor from whichever rank sends one."""
        return _StagedReceive(tensors[0], lambda staged: self._gloo.group.recv_anysource([staged], tag))

    def shutdown(self) -> None:
        """Finish the queued collectives, and end the group's thread."""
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

    def _all_to_all(self, name: str, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        """Send one tensor to each rank, and receive one from each. Any of them may be empty."""
        dtypes = sorted({str(tensor.dtype) for tensor in outputs + tensors})

        def action() -> None:
            receive = [output.numel() for output in outputs]
            send = [tensor.numel() for tensor in tensors]
            if len(dtypes) > 1 or len(receive) != self.size() or len(send) != self.size():
                raise ValueError(f"{name} needs one dtype, and a tensor for each of the {self.size()} ranks")
            self._checker.check_counts(receive, send)
            outgoing = torch.cat([_read(tensor) for tensor in tensors])
            incoming = torch.empty(sum(receive), dtype=outputs[0].dtype)
            self._gloo.all_to_all(incoming, outgoing, receive, send)
            _fill(outputs, list(incoming.split(receive)))

        call = f"{name} of {len(tensors)} parts into {len(outputs)}, in {' and '.join(dtypes)}"
        return self._submit(call, action, outputs, tensors, opts)

    def _connect_machines(self, timeout: timedelta) -> None:
        """Learn which ranks share a machine, and link the first rank of each machine to the others' over Gloo."""
        exchange = Exchange(self._store, self.rank(), self.size(), self._timeout)
        ranks_by_machine: dict[str, list[int]] = {}
        for rank, machine in enumerate(exchange.share(host_info.machine)):
            ranks_by_machine.setdefault(machine, []).append(rank)
        self._machines = list(ranks_by_machine.values())

        leaders = [ranks[0] for ranks in self._machines]
        if len(leaders) > 1 and self.rank() in leaders:
            store = dist.PrefixStore("leaders", self._store)
            self._network = Gloo(store, leaders.index(self.rank()), len(leaders), timeout, host_info.address)

    def _transport(self, device: torch.device) -> Transport:
        """Return the transport for this type of device. The host and a GPU cannot share one set of counters."""
        if device.type not in self._transports:
            transport = self._create_local_transport(device)
            if len(self._machines) > 1:
                transport = TwoLevel(self.rank(), self._machines, local=transport, network=self._network)
            self._transports[device.type] = transport
        return self._transports[device.type]

    def _create_local_transport(self, device: torch.device) -> Transport:
        """Connect the ranks of this machine."""
        local_ranks = next(ranks for ranks in self._machines if self.rank() in ranks)
        if len(local_ranks) == 1:
            return NullTransport()
        store = dist.PrefixStore(f"{device.type}-{local_ranks[0]}", self._store)
        on_stream = device.type == "cuda" and host_info.stream_signals
        transport = SharedMemory(store, self.rank(), local_ranks, device, self._timeout, on_stream)
        self.page_lock_failure = transport.page_lock_failure
        return transport

    def _all_reduce(self, out: Tensor, opts: Any) -> None:
        with self._reduction(out, out, opts) as (x, op):
            out.copy_(x)  # This does nothing, unless the reduction has scaled the input.
            self._transport(out.device).all_reduce(out, op)

    @contextlib.contextmanager
    def _reduction(self, x: Tensor, out: Tensor, opts: Any) -> Iterator[tuple[Tensor, str]]:
        """Express torch's reductions of `x` into `out` by those that a transport knows."""
        op = _op_name(opts)
        if op == "PREMUL_SUM":
            yield x * torch_private.premultiplier(opts.reduceOp), "SUM"
        elif op == "AVG":
            yield x, "SUM"
            out.div_(self.size(), rounding_mode=None if out.is_floating_point() else "trunc")
        elif op == "SUM" and x.dtype == torch.bool:
            yield x, "MAX"  # As in NCCL, a sum of booleans is their logical or.
        else:
            yield x, op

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
        """Return whether `parts` has one for each rank, and this rank's has the size and type of `own`."""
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
        """Split `tensor` into a part for each rank, of `counts` rows or else of equally many."""
        return list(tensor.data.split(counts) if counts else tensor.data.tensor_split(self.size()))

    def _empty_parts(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(0) for _ in range(self.size())]


class _StagedReceive(torch_private.ForwardedWork):
    """A message that Gloo receives on the CPU. As with Gloo's own receives, only `wait` completes it."""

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
    """Return the elements of `tensor` as a contiguous [n] tensor, which is a view if it can be."""
    # A tensor of one element or none is contiguous whatever its stride, but only stride 1 can be viewed as bytes.
    return tensor.data.contiguous().as_strided([tensor.numel()], [1])


@contextlib.contextmanager
def _flat(tensor: Tensor) -> Iterator[Tensor]:
    """Yield `tensor` as a contiguous [n] tensor to write into. Like NCCL's writes, these bypass autograd."""
    flat = _read(tensor)
    yield flat
    if not tensor.is_contiguous():
        _fill([tensor], [flat])


def _fill(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value.view(tensor.shape))
