"""Choosing the network adapter. The host name is never asked: VPNs and virtual adapters make it lie."""

import ipaddress
import socket

import psutil

from dinov2_win.errors import UserError


def adapters() -> dict[str, ipaddress.IPv4Interface]:
    """The adapters that are up, by name, with their IPv4 addresses."""
    states = psutil.net_if_stats()
    return {
        name: ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask or 24}")
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and (name not in states or states[name].isup)
    }


def adapter_address(wanted: str) -> str:
    """The address of the adapter that has this name or address."""
    known = adapters()
    for name, interface in known.items():
        if wanted.lower() in (name.lower(), str(interface.ip)):
            return str(interface.ip)
    listing = ", ".join(f"{name} ({interface.ip})" for name, interface in known.items())
    raise UserError(f"This machine has no network adapter {wanted}. Pass one of these to --interface: {listing}.")


def own_addresses() -> list[str]:
    usable = [i.ip for i in adapters().values() if not (i.ip.is_loopback or i.ip.is_link_local)]
    return [str(address) for address in usable] or ["127.0.0.1"]


def route_to(host: str) -> str:
    """Our address on the route to `host`. No packet is sent."""
    try:
        family, _, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"There is no route to {host} ({error}). Check the address, or pass --interface.") from error


def nearest(candidates: list[str]) -> str:
    """Of another machine's addresses, one on a network of ours. Virtual adapters have the same address everywhere."""
    ours = adapters().values()

    def preference(text: str) -> tuple[bool, bool]:
        address = ipaddress.ip_address(text)
        return all(address != i.ip for i in ours), any(address in i.network for i in ours)

    return max(candidates, key=preference)
