"""From a placement to a `DistContext`: meet, pick the device and the adapter, and take the best backend that works."""

import concurrent.futures
import logging
import os
import socket
import threading
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from dinov2_win.distributed import network, rendezvous
from dinov2_win.distributed.backend import process_group
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.placement import (
    DEFAULT_PORT,
    Connection,
    Placement,
    TcpAddress,
    inherited_placement,
    parse_address,
)
from dinov2_win.distributed.stores import Exchange
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import hardware, os_support, torch_private, waiting

log = logging.getLogger(__name__)

NCCL_TEST_SECONDS = 60  # for its first all-reduce, which also sets up its connections


def connect(place: Placement, options: Connection, always_group: bool = False) -> DistContext:
    if place.nodes == place.count == 1 and not always_group:
        return DistContext(hardware.choose_device(options.device, 0))
    store, rank, size = rendezvous.rendezvous(place, options.timeout)
    exchange = Exchange(store, rank, size, options.timeout)
    host = place.address.host if isinstance(place.address, TcpAddress) else None
    if place.address is None:
        host = os.environ["MASTER_ADDR"]
    dist_ctx, shared_cards = _locate(exchange, rank, place.machine, host, options)

    reasons = []
    for name in ("nccl", "shm", "gloo") if options.backend == "auto" else (options.backend,):
        try:
            with exchange.together():
                _check_available(name, dist_ctx, shared_cards)
            with exchange.together():
                _create_groups(name, dist.PrefixStore(name, store), dist_ctx, options)
                if name == "nccl":
                    _self_test_within(dist_ctx, NCCL_TEST_SECONDS)
                else:
                    _self_test(dist_ctx)
        except OSError as error:
            reasons.append(f"{name}: {error}")
            if dist.is_initialized() and name == "nccl":
                torch_private.abort_process_groups()
            elif dist.is_initialized():
                dist.destroy_process_group()
        else:
            log.info("Backend: %s%s.", name, f" ({'; '.join(reasons)})" if reasons else "")
            return dist_ctx
    failure = RunError if options.backend == "auto" else UserError
    raise failure(f"No backend works. {'; '.join(reasons)}. {os_support.explain_error(' '.join(reasons))}".strip())


def join_existing_group(options: Connection) -> DistContext:
    """Work beside the caller's default group, in groups of our own: theirs might hand Gloo a CUDA tensor."""
    rank, size = dist.get_rank(), dist.get_world_size()
    host = os.environ.get("MASTER_ADDR")
    dist_ctx, _ = _locate(_GroupExchange(), rank, socket.gethostname(), host, options)
    dist_ctx.backend = "gloo" if options.backend == "gloo" else "shm"
    if size > 1:
        dist_ctx.host_group = _new_group(dist_ctx.backend, _limit(options))
        dist_ctx.device_group = dist_ctx.host_group
        if dist_ctx.device.type == "cuda" and "nccl" in dist.get_backend():
            dist_ctx.backend, dist_ctx.device_group = "nccl", dist.group.WORLD
    return dist_ctx


def init_default_group(rank: int | None, size: int | None, url: str | None, name: str) -> torch.device:
    if name not in ("auto", "nccl", *process_group.NAMES):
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
    """The name of the backend, which has just added up a tensor, followed by what slows it down, if anything."""
    _self_test(dist_ctx)
    group = dist_ctx.device_group
    if isinstance(group, process_group.HostProcessGroup) and group.page_lock_failure:
        return f"{dist_ctx.backend}, unpinned and slower: its memory cannot be page-locked ({group.page_lock_failure})"
    return dist_ctx.backend


def candidate_groups(dist_ctx: DistContext) -> tuple[dict[str, Any], Any]:
    """For comparing speeds on one machine: a group for each backend that works here, and one of plain Gloo."""
    groups = {dist_ctx.backend: dist_ctx.device_group}
    for name in list(process_group.NAMES)[dist_ctx.backend == "gloo" :]:
        groups[name] = groups.get(name) or _new_group(name)
    store = dist.PrefixStore("plain", torch_private.default_store())
    return groups, torch_private.create_gloo(store, dist_ctx.rank, dist_ctx.size, timedelta(minutes=5), "127.0.0.1")


class _GroupExchange:
    def share(self, value: object) -> list:
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def leave(self) -> None:
        """The caller's group outlives us, so no rank has to stay for the others."""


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
        variables |= {"MASTER_ADDR": dist_ctx.broadcast_object(process_group.site.address), "MASTER_PORT": DEFAULT_PORT}
    os.environ.update({name: str(value) for name, value in variables.items()})


def _locate(
    exchange: Exchange | _GroupExchange, rank: int, machine: str, host: str | None, options: Connection
) -> tuple[DistContext, bool]:
    """Learn who shares this machine and its devices. Also says whether any two ranks share a card."""
    backends = exchange.share(options.backend)
    if len(set(backends)) > 1:
        exchange.leave()
        asked = ", ".join(f"{name} on rank {backends.index(name)}" for name in dict.fromkeys(backends))
        raise UserError(f"The ranks ask for different backends: {asked}. Give all the same parallel.backend.")
    machines = exchange.share(machine)
    local_rank = machines[:rank].count(machine)
    device = hardware.choose_device(options.device, local_rank)
    devices = exchange.share(f"{machine} {hardware.device_identity(device)}")
    if len(set(exchange.share(device.type))) > 1:
        exchange.leave()
        raise UserError("Some machines would train on GPUs and some on the CPU. Pass the same --device to all.")
    shared_cards = device.type == "cuda" and len(set(devices)) < len(devices)
    if shared_cards:
        log.warning("There are more ranks than cards, so ranks share a card. That is slower than one rank on each.")

    address = "127.0.0.1"
    if len(set(machines)) > 1:
        address = _choose_address(exchange, machine == machines[0], host, options.interface)
        log.info("This machine talks to the others from %s.", address)
    on_stream = not os_support.WINDOWS if options.stream_signals is None else options.stream_signals
    process_group.site = process_group.HostInfo(machine, address, on_stream)
    process_group.register()
    dist_ctx = DistContext(
        device, rank, len(machines), local_rank, machines.count(machine), devices.count(devices[rank])
    )
    return dist_ctx, shared_cards


def _choose_address(exchange: Exchange | _GroupExchange, on_first: bool, host: str | None, wanted: str | None) -> str:
    """The others take their route to the first machine, and the first machine its route to them."""
    wanted = wanted or os.environ.get("GLOO_SOCKET_IFNAME")
    address = network.adapter_address(wanted) if wanted else None
    offered = exchange.share([address] if address else network.own_addresses())[0]
    if not on_first:
        address = address or network.route_to(host or network.nearest(offered))
    others = [other for other in exchange.share(None if on_first else address) if other]
    return address or network.route_to(others[0])


def _check_available(name: str, dist_ctx: DistContext, shared_cards: bool) -> None:
    if name == "nccl" and not dist.is_nccl_available():
        raise OSError("not in this torch build")
    if name == "nccl" and (dist_ctx.device.type != "cuda" or shared_cards):
        raise OSError("needs a card for each rank")


def _create_groups(name: str, store: dist.Store, dist_ctx: DistContext, options: Connection) -> None:
    if name == "nccl":
        names = {str(interface.ip): adapter for adapter, interface in network.adapters().items()}
        os.environ.setdefault("NCCL_SOCKET_IFNAME", names.get(process_group.site.address, "^lo,docker"))
    limit = _limit(options)
    dist.init_process_group(
        process_group.NAMES.get(name, name), store=store, rank=dist_ctx.rank, world_size=dist_ctx.size, timeout=limit
    )
    dist_ctx.backend = name
    dist_ctx.device_group = dist_ctx.host_group = dist.group.WORLD
    if name == "nccl":
        dist_ctx.host_group = _new_group("gloo", limit)


def _new_group(name: str, limit: timedelta | None = None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=process_group.NAMES[name], timeout=limit))


def _limit(options: Connection) -> timedelta:
    """Beyond the launcher's own limit, as the launcher can say more about a hang."""
    return timedelta(days=7) if options.watched else timedelta(seconds=options.timeout + 15)


def _self_test_within(dist_ctx: DistContext, seconds: float) -> None:
    """On boards whose peer-to-peer copies are broken, NCCL hangs instead of failing. So another thread tries it."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            if dist_ctx.device.type == "cuda":
                torch.cuda.set_device(dist_ctx.device)
            _self_test(dist_ctx)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()  # unlike an executor's, it cannot keep the process alive
    deadline = waiting.Deadline(seconds)
    while not concurrent.futures.wait([outcome], timeout=0.5).done:
        waiting.heartbeat()
        if deadline.passed():
            raise OSError(f"its first all-reduce did not finish within {seconds:g} s")
    outcome.result()


def _self_test(dist_ctx: DistContext) -> None:
    total = dist_ctx.all_reduce(torch.full((5000,), dist_ctx.rank + 1.0, device=dist_ctx.device))
    if not bool((total == dist_ctx.size * (dist_ctx.size + 1) / 2).all()):
        raise OSError("a test sum came out wrong")
