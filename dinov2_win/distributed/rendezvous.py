"""Finding the other ranks and numbering them, on torch's own stores.

A file store may hold the keys of an earlier run. So the first rank opens a fresh session, which is a prefix for keys.
Every rank draws a random ticket, and signs in with it at its seat in the current session. Once all seats are taken,
the first rank publishes the roster of tickets. A rank trusts a session only when the roster shows its own ticket, and
the ticket's position there is its rank.
"""

import itertools
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dinov2_win.distributed.placement import Placement, TcpAddress
from dinov2_win.distributed.stores import RemoteStore, Store, peek, put
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import waiting, windows

log = logging.getLogger(__name__)

_ADVICE = (
    "Start the same command on every machine, each with its own --node-rank and all with the same --dist-url, "
    "and let Python through the firewall. parallel.timeout sets how long to wait."
)


class _Entry(NamedTuple):
    """What a rank signs in with."""

    ticket: str
    node_ranks: int  # how many ranks its node starts
    nodes: int  # how many nodes it expects


def rendezvous(place: Placement, timeout: float) -> tuple[dist.Store, int, int]:
    """Meet the other ranks. Return a store that no earlier run has used, this rank, and the number of ranks."""
    if place.address is None:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        return dist.PrefixStore(f"dinov2_win/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store), rank, size
    first = place.node == 0 and place.index == 0
    if isinstance(place.address, TcpAddress):
        store = _tcp_store(place.address, first, timeout)
    else:
        store = _file_store(place.address, timeout)
    try:
        session, rank, size = _join(for_polling(store, place), place, first, timeout)
    except dist.DistError as error:
        raise RunError(f"Cannot meet at {place.address}: {str(error).splitlines()[0]} {_ADVICE}") from error
    return dist.PrefixStore(session, store), rank, size


def for_polling(store: dist.Store, place: Placement) -> Store:
    """Return `store`, in a form that notices the loss of the machine that serves it, if one does."""
    return RemoteStore(store) if isinstance(place.address, TcpAddress) else store


def _tcp_store(address: TcpAddress, first: bool, timeout: float) -> dist.Store:
    """Host the store if this is the `first` rank, and otherwise connect to it."""
    host, port = address
    if not first:
        _await_listener(address, timeout)
    # Before torch 2.16, the Windows build lacks libuv. Since then, turning it off only earns a warning.
    backend: dict[str, Any] = {"use_libuv": False} if windows.WINDOWS and torch.__version__ < "2.16" else {}
    try:
        # Left to itself, the store listens on every adapter, even for a meeting on loopback.
        private = first and host in ("127.0.0.1", "localhost")
        listener = socket.create_server(("127.0.0.1", port)).detach() if private else None
        return dist.TCPStore(
            "127.0.0.1" if first else host,
            port,
            is_master=first,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener,
            **backend,
        )
    except (OSError, RuntimeError) as error:
        advice = "Is another run using that port? Choose another in --dist-url." if first else _ADVICE
        raise RunError(f"Cannot meet at {host}:{port}: {str(error).splitlines()[0]} {advice}") from error


def _await_listener(address: TcpAddress, timeout: float) -> None:
    """Wait until the first rank listens, and tell the user meanwhile. Torch would retry in silence."""
    for announce in _polls(timeout, 0.2):
        try:
            socket.create_connection(address, timeout=1.5).close()
            return
        except socket.gaierror as error:
            raise UserError(f"The name {address.host} is unknown here. Use the machine's IP address.") from error
        except OSError:
            if announce:
                log.info("Waiting for node 0 at %s:%d.", address.host, address.port)
    raise RunError(f"Node 0 did not answer at {address.host}:{address.port} within {timeout:g} s. {_ADVICE}")


def _file_store(path: str, timeout: float) -> dist.Store:
    """Open a store in the file `path`, or in a file of ours if that is a folder."""
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UserError(f"The folder of {path} does not exist here. --dist-url needs a drive that all machines share.")
    if os.path.isdir(path):
        path = os.path.join(path, "dinov2_win.rendezvous")
    if windows.WINDOWS and not path.isascii():
        raise UserError(f"Torch cannot meet at {path}: on Windows, that path must be ASCII.")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(4096)
        if len(start) > 64 and b"dinov2_win" not in start:
            raise UserError(f"{path} is some other file, and meeting there would damage it. Choose a new name.")
    store = dist.FileStore(path, -1)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def _join(store: Store, place: Placement, first: bool, timeout: float) -> tuple[str, int, int]:
    """Sign in and wait for the roster. Return the session, this rank, and the number of ranks."""
    ticket = uuid.uuid4().hex
    seat = f"seats/{place.node}/{place.index}"
    session = None
    signed_in = False
    missing = list(range(place.nodes))
    if first:
        put(store, "dinov2_win", f"dinov2_win/{ticket}")
    for announce in _polls(timeout, 0.02):
        current_session = peek(store, "dinov2_win")
        if current_session != session:
            session = current_session
            signed_in = peek(store, f"{session}/roster") is None  # A session that has a roster is an earlier run's.
            if signed_in:
                put(store, f"{session}/{seat}", _Entry(ticket, place.count, place.nodes))
        if session is None:
            continue

        if signed_in and _Entry._make(peek(store, f"{session}/{seat}")).ticket != ticket:
            raise UserError(
                f"Another process has joined as number {place.node}. Give each its own --node-rank or rank."
            )
        refusal = peek(store, f"{session}/refusal/{ticket}")
        if refusal:
            raise UserError(refusal)

        entries = [_entries(store, session, node) for node in range(place.nodes)]
        missing = [node for node, node_entries in enumerate(entries) if not node_entries]
        if first:
            _refuse_other_sizes(store, session, entries)
        if first and not missing:
            put(store, f"{session}/roster", [entry.ticket for entry in itertools.chain.from_iterable(entries)])

        roster = peek(store, f"{session}/roster") or []
        if ticket in roster:
            return session, roster.index(ticket), len(roster)
        if roster:
            missing = [0]  # The session is stale, so the first rank has yet to open a new one.
        if announce and place.nodes > 1:
            joined = [node for node in range(place.nodes) if node not in missing]
            log.info("Nodes joined: %s. Waiting for: %s.", joined, missing)
    raise RunError(f"Nodes {missing} did not join within {timeout:g} s. {_ADVICE}")


def _entries(store: Store, session: str, node: int) -> list[_Entry]:
    """Return the entries of a node's ranks, or an empty list until all of them have signed in."""
    leader = peek(store, f"{session}/seats/{node}/0")
    count = _Entry._make(leader).node_ranks if leader else 0
    entries = [peek(store, f"{session}/seats/{node}/{index}") for index in range(count)]
    return [_Entry._make(entry) for entry in entries] if all(entries) else []


def _refuse_other_sizes(store: Store, session: str, entries: list[list[_Entry]]) -> None:
    """On the first rank, turn every rank away if some node expects another number of nodes."""
    for node, node_entries in enumerate(entries):
        if node_entries and node_entries[0].nodes != len(entries):
            refusal = (
                f"The job's size is {len(entries)} for number 0 and {node_entries[0].nodes} for number {node}. "
                "Give all the same --nnodes or world_size."
            )
            for entry in itertools.chain.from_iterable(entries):
                put(store, f"{session}/refusal/{entry.ticket}", refusal)
            time.sleep(1)  # a TCP store ends with this process, and the others have yet to read it
            raise UserError(refusal)


def _polls(timeout: float, pause: float) -> Iterator[bool]:
    """Yield every `pause` seconds until the time is up. Yield True when the user is due a progress message."""
    deadline = waiting.Deadline(timeout)
    next_announcement = 2.0  # seconds
    while not deadline.passed():
        if waiting.stop_requested.is_set():
            raise RunError("Stopped while waiting for the other ranks.")
        waiting.heartbeat()
        announce = deadline.waited > next_announcement
        if announce:
            next_announcement += 15
        yield announce
        time.sleep(pause)
