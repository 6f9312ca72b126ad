"""From a placement to a `DistContext`: meet, pick the device and the adapter, and take the best backend that works."""

import logging
import os
import socket
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from dinov2_win.distributed import firewall, network, rendezvous
from dinov2_win.distributed.backend import process_group
from dinov2_win.distributed.backend.peer_monitor import PeerMonitor
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.placement import (
    DEFAULT_PORT,
    Connection,
    Placement,
    TcpAddress,
    inherited_placement,
    parse_address,
)
from dinov2_win.distributed.stores import ANSWER_SECONDS, LOST_ADVICE, Exchange
from dinov2_win.errors import PeerError, RunError, UserError
from dinov2_win.system import explanations, hardware, torch_private, waiting, windows

log = logging.getLogger(__name__)

BACKENDS = ("nccl", "shm", "gloo")  # in order of preference
NCCL_TEST_SECONDS = 60  # for its first all-reduce, which also sets up its connections


def connect(place: Placement, options: Connection, always_group: bool = False) -> DistContext:
    """Meet the other ranks, and create the default process group on the first backend that works for all of them.

    A job of one rank gets no process group, unless `always_group` asks for one.
    """
    if place.nodes == 1 and place.count == 1 and not always_group:
        return DistContext(hardware.choose_device(options.device, local_rank=0))
    store, rank, size = rendezvous.rendezvous(place, options.timeout)
    exchange = Exchange(rendezvous.for_polling(store, place), rank, size, options.timeout)
    if place.address is not None and not options.watched:
        # Every rank has signed in, and none has slow work to do until they can watch each other.
        exchange.timeout = min(options.timeout, ANSWER_SECONDS)
    machines = _find_machines(exchange, place.machine, _first_host(place), options)
    if len(set(machines)) > 1:
        _watch_machines(exchange, rank, machines)
    exchange.timeout = options.timeout
    dist_ctx, gpus_are_shared = _choose_devices(exchange, rank, machines, options)

    candidates = BACKENDS if options.backend == "auto" else (options.backend,)
    reasons: list[str] = []
    for name in candidates:
        try:
            with exchange.together():
                _check_available(name, dist_ctx, gpus_are_shared)
            with exchange.together():
                _create_groups(name, dist.PrefixStore(name, store), dist_ctx, options)
                if name == "nccl":
                    _self_test_within(dist_ctx, NCCL_TEST_SECONDS)
                else:
                    _self_test(dist_ctx)
        except OSError as error:
            reasons.append(f"{name}: {error}")
            _discard_groups(name)
        else:
            why_not_others = f" ({'; '.join(reasons)})" if reasons else ""
            log.info("Backend: %s%s.", name, why_not_others)
            return dist_ctx

    error_type = RunError if options.backend == "auto" else UserError
    advice = explanations.explain_error(" ".join(reasons))
    raise error_type(f"No backend works. {'; '.join(reasons)}. {advice}".strip())


def join_existing_group(options: Connection) -> DistContext:
    """Work beside the caller's default group, in groups of our own: theirs might hand Gloo a CUDA tensor."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    host = os.environ.get("MASTER_ADDR")
    machines = _find_machines(_GroupExchange(), socket.gethostname(), host, options)
    dist_ctx, _ = _choose_devices(_GroupExchange(), rank, machines, options)
    dist_ctx.backend = "gloo" if options.backend == "gloo" else "shm"
    if size > 1:
        dist_ctx.host_group = _new_group(dist_ctx.backend, _collective_timeout(options))
        dist_ctx.device_group = dist_ctx.host_group
        if dist_ctx.device.type == "cuda" and "nccl" in dist.get_backend():
            dist_ctx.backend = "nccl"
            dist_ctx.device_group = dist.group.WORLD
    return dist_ctx


def init_default_group(rank: int | None, size: int | None, url: str | None, name: str) -> torch.device:
    """Implement `dinov2_win.init_distributed`, for the backend `name`."""
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be auto, nccl, shm or gloo, not {name!r}")
    if dist.is_initialized():
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    place = None
    if rank is not None and size is not None and url is not None:
        if not 0 <= rank < size:
            raise ValueError(f"rank counts from 0 and must be below world_size, but rank={rank} and world_size={size}.")
        place = Placement(parse_address(url), node=rank, nodes=size)
    elif (rank, size, url) == (None, None, None):
        place = inherited_placement(trust_variables=True)
    if place is None:
        raise ValueError("Pass all of rank, world_size and url, or pass none and start with torchrun or srun.")
    dist_ctx = connect(place, Connection(backend=name), always_group=True)
    _export_variables(dist_ctx, place)
    return dist_ctx.device


def tested_backend(dist_ctx: DistContext) -> str:
    """Test the backend on a sum, and return its name, followed by what slows it down, if anything."""
    _self_test(dist_ctx)
    group = dist_ctx.device_group
    if isinstance(group, process_group.HostProcessGroup) and group.page_lock_failure:
        return f"{dist_ctx.backend}, unpinned and slower: its memory cannot be page-locked ({group.page_lock_failure})"
    return dist_ctx.backend


def candidate_groups(dist_ctx: DistContext) -> tuple[dict[str, Any], Any]:
    """Return the groups whose speeds to compare: one for each backend that works here, and plain Gloo."""
    groups = {dist_ctx.backend: dist_ctx.device_group}
    fallbacks = BACKENDS[BACKENDS.index(dist_ctx.backend) + 1 :]
    for name in fallbacks:
        groups[name] = _new_group(name)
    store = dist.PrefixStore("plain", torch_private.default_store())
    plain_gloo = torch_private.create_gloo(store, dist_ctx.rank, dist_ctx.size, timedelta(minutes=5), "127.0.0.1")
    return groups, plain_gloo


class _GroupExchange:
    """Stands in for an `Exchange` where the caller has a process group, and we have no store."""

    def share(self, value: object) -> list:
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def leave(self) -> None:
        """The caller's group outlives us, so no rank has to stay for the others."""


def _first_host(place: Placement) -> str | None:
    """Return the name or address of the first machine, or None if the ranks meet in a file."""
    if place.address is None:
        return os.environ["MASTER_ADDR"]
    return place.address.host if isinstance(place.address, TcpAddress) else None


def _export_variables(dist_ctx: DistContext, place: Placement) -> None:
    """Set what torchrun would. Libraries such as accelerate look there, and not at the process group, for a job."""
    variables: dict[str, object] = {
        "RANK": dist_ctx.rank,
        "WORLD_SIZE": dist_ctx.size,
        "LOCAL_RANK": dist_ctx.local_rank,
        "LOCAL_WORLD_SIZE": dist_ctx.local_size,
    }
    if isinstance(place.address, TcpAddress):
        variables |= {"MASTER_ADDR": place.address.host, "MASTER_PORT": place.address.port}
    elif place.address is not None:  # the ranks met in a file
        first_address = dist_ctx.broadcast_object(process_group.host_info.address)
        variables |= {"MASTER_ADDR": first_address, "MASTER_PORT": DEFAULT_PORT}
    os.environ.update({name: str(value) for name, value in variables.items()})


def _find_machines(
    exchange: Exchange | _GroupExchange, machine: str, host: str | None, options: Connection
) -> list[str]:
    """Choose this rank's network address, tell the backend, and return each rank's machine."""
    backends = exchange.share(options.backend)
    if len(set(backends)) > 1:
        exchange.leave()
        asked = ", ".join(f"{name} on rank {backends.index(name)}" for name in dict.fromkeys(backends))
        raise UserError(f"The ranks ask for different backends: {asked}. Give all the same parallel.backend.")

    machines = exchange.share(machine)
    address = "127.0.0.1"
    if len(set(machines)) > 1:
        address = _choose_address(exchange, on_first=machine == machines[0], host=host, wanted=options.interface)
        log.info("This machine talks to the others from %s.", address)
    stream_signals = options.stream_signals
    if stream_signals is None:
        stream_signals = not windows.WINDOWS
    process_group.host_info = process_group.HostInfo(machine, address, stream_signals)
    process_group.register()
    return machines


def _watch_machines(exchange: Exchange, rank: int, machines: list[str]) -> None:
    """Check that the machines reach each other, and from now on have `exchange` notice one that is lost."""
    address = process_group.host_info.address
    firewall.check_free_ports(exchange, rank, machines, address)
    try:
        monitor = PeerMonitor(exchange, rank, len(machines), address, ANSWER_SECONDS)
    except OSError as error:
        raise PeerError(f"Lost contact with a rank while connecting ({error}). {LOST_ADVICE}") from error
    exchange.peer_has_ended = monitor.peer_has_ended


def _choose_devices(
    exchange: Exchange | _GroupExchange, rank: int, machines: list[str], options: Connection
) -> tuple[DistContext, bool]:
    """Choose this rank's device, and learn who shares it.

    Return a context that has no groups yet, and whether any two ranks of the job share a GPU.
    """
    machine = machines[rank]
    local_rank = machines[:rank].count(machine)
    device = hardware.choose_device(options.device, local_rank)
    devices = exchange.share(f"{machine} {hardware.device_identity(device)}")
    device_types = exchange.share(device.type)
    if len(set(device_types)) > 1:
        exchange.leave()
        raise UserError("Some machines would train on GPUs and some on the CPU. Pass the same --device to all.")
    gpus_are_shared = device.type == "cuda" and len(set(devices)) < len(devices)
    if gpus_are_shared:
        log.warning("There are more ranks than cards, so ranks share a card. That is slower than one rank on each.")

    dist_ctx = DistContext(
        device=device,
        rank=rank,
        size=len(machines),
        local_rank=local_rank,
        local_size=machines.count(machine),
        device_ranks=devices.count(devices[rank]),
    )
    return dist_ctx, gpus_are_shared


def _choose_address(exchange: Exchange | _GroupExchange, on_first: bool, host: str | None, wanted: str | None) -> str:
    """Return the address from which this machine talks to the others.

    Unless an adapter is `wanted`, the others take their route to the first machine, and that takes its route to them.
    """
    wanted = wanted or os.environ.get("GLOO_SOCKET_IFNAME")
    address = network.adapter_address(wanted) if wanted else None
    candidates = [address] if address else network.own_addresses()
    first_machines_candidates = exchange.share(candidates)[0]
    if not on_first:
        address = address or network.route_to(host or network.nearest(first_machines_candidates))
    chosen = exchange.share(None if on_first else address)
    others = [other for other in chosen if other]
    return address or network.route_to(others[0])


def _check_available(name: str, dist_ctx: DistContext, gpus_are_shared: bool) -> None:
    if name == "nccl" and not dist.is_nccl_available():
        raise OSError("not in this torch build")
    if name == "nccl" and (dist_ctx.device.type != "cuda" or gpus_are_shared):
        raise OSError("needs a card for each rank")


def _create_groups(name: str, store: dist.Store, dist_ctx: DistContext, options: Connection) -> None:
    if name == "nccl":
        adapter_names = {str(interface.ip): adapter for adapter, interface in network.adapters().items()}
        os.environ.setdefault("NCCL_SOCKET_IFNAME", adapter_names.get(process_group.host_info.address, "^lo,docker"))
    limit = _collective_timeout(options)
    dist.init_process_group(
        process_group.NAMES.get(name, name), store=store, rank=dist_ctx.rank, world_size=dist_ctx.size, timeout=limit
    )
    dist_ctx.backend = name
    dist_ctx.device_group = dist.group.WORLD
    dist_ctx.host_group = _new_group("gloo", limit) if name == "nccl" else dist.group.WORLD


def _discard_groups(name: str) -> None:
    """Remove what a failed backend has left. NCCL may still hang in its test, so it is aborted."""
    if not dist.is_initialized():
        return
    if name == "nccl":
        torch_private.abort_process_groups()
    else:
        dist.destroy_process_group()


def _new_group(name: str, limit: timedelta | None = None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=process_group.NAMES[name], timeout=limit))


def _collective_timeout(options: Connection) -> timedelta:
    """Return the collectives' timeout. It is longer than the launcher's, which can say more about a hang."""
    return timedelta(days=7) if options.watched else timedelta(seconds=options.timeout + 15)


def _self_test_within(dist_ctx: DistContext, seconds: float) -> None:
    """Run the self-test on another thread: where peer-to-peer copies are broken, NCCL hangs in it."""

    def test_on_this_device() -> None:
        if dist_ctx.device.type == "cuda":
            torch.cuda.set_device(dist_ctx.device)
        _self_test(dist_ctx)

    try:
        waiting.call_within(seconds, test_on_this_device)
    except TimeoutError:
        raise OSError(f"its first all-reduce did not finish within {seconds:g} s") from None


def _self_test(dist_ctx: DistContext) -> None:
    """Raise OSError unless an all-reduce on the device gives 1 + 2 + ... + size."""
    total = dist_ctx.all_reduce(torch.full((5000,), dist_ctx.rank + 1.0, device=dist_ctx.device))
    expected = dist_ctx.size * (dist_ctx.size + 1) / 2
    if not (total == expected).all():
        raise OSError("a test sum came out wrong")
