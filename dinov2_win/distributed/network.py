"""Choosing the network adapter. The host name is never asked: VPNs and virtual adapters make it lie."""

import ipaddress
import socket

import psutil

from dinov2_win.errors import UserError

_DISCARD_PORT = 9  # Any port would do for looking up a route.


def adapters() -> dict[str, ipaddress.IPv4Interface]:
    """Return the first IPv4 address of each adapter that is up, by the adapter's name."""
    states = psutil.net_if_stats()
    interfaces = {}
    for name, entries in psutil.net_if_addrs().items():
        is_up = name not in states or states[name].isup
        ipv4 = [entry for entry in entries if entry.family == socket.AF_INET]
        if is_up and ipv4:
            interfaces[name] = ipaddress.IPv4Interface(f"{ipv4[0].address}/{ipv4[0].netmask or 24}")
    return interfaces


def adapter_address(wanted: str) -> str:
    """Return the address of the adapter that has this name or address."""
    known = adapters()
    for name, interface in known.items():
        if wanted.lower() in (name.lower(), str(interface.ip)):
            return str(interface.ip)
    listing = ", ".join(f"{name} ({interface.ip})" for name, interface in known.items())
    raise UserError(f"This machine has no network adapter {wanted}. Pass one of these to --interface: {listing}.")


def own_addresses() -> list[str]:
    """Return the addresses at which other machines might reach this one, or else the loopback address."""
    addresses = [interface.ip for interface in adapters().values()]
    usable = [str(address) for address in addresses if not (address.is_loopback or address.is_link_local)]
    return usable or ["127.0.0.1"]


def route_to(host: str) -> str:
    """Return this machine's address on the route to `host`. No packet is sent."""
    try:
        targets = socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM)
        family, _, _, _, target = min(targets)  # IPv4 sorts first.
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"There is no route to {host} ({error}). Check the address, or pass --interface.") from error


def listen(address: str, backlog: int) -> socket.socket:
    """Return a socket that listens on a free port of `address`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=backlog)


def nearest(candidates: list[str]) -> str:
    """Return the one of another machine's addresses that this machine is most likely to reach."""
    interfaces = adapters().values()

    def preference(text: str) -> tuple[bool, bool]:
        address = ipaddress.ip_address(text)
        # A virtual adapter has the same address on every machine, and leads nowhere.
        is_foreign = all(address != interface.ip for interface in interfaces)
        on_our_network = any(address in interface.network for interface in interfaces)
        return is_foreign, on_our_network

    return max(candidates, key=preference)
