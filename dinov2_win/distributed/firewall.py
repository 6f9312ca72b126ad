"""Checking that the machines reach each other on free ports. Gloo needs them, and would try in silence."""

import socket

from dinov2_win.distributed import network
from dinov2_win.distributed.stores import Exchange
from dinov2_win.errors import UserError

_CONNECT_SECONDS = 5


def check_free_ports(exchange: Exchange, rank: int, machines: list[str], address: str) -> None:
    """Have each machine's first rank connect to every other's. If one cannot, raise the same error on all ranks."""
    leaders = [machines.index(machine) for machine in dict.fromkeys(machines)]
    with network.listen(address, backlog=len(leaders)) as listener:
        places = exchange.share(listener.getsockname()[:2])
        others = [places[leader] for leader in leaders if leader != rank] if rank in leaders else []
        failures = (_try_to_connect(address, host, port) for host, port in others)
        problems = exchange.share(next(filter(None, failures), None))
    if any(problems):
        exchange.leave()
        raise UserError(
            f"{next(filter(None, problems))} Besides the port of --dist-url, the ranks use free ports of their own. "
            "Let Python through that machine's firewall, or if that is the wrong adapter, give it --interface."
        )


def _try_to_connect(own_address: str, host: str, port: int) -> str | None:
    """Return what went wrong, if anything."""
    try:
        socket.create_connection((host, port), timeout=_CONNECT_SECONDS).close()
    except OSError as error:
        return f"The machine at {own_address} cannot reach port {port} of {host} ({error.strerror or error})."
    return None
