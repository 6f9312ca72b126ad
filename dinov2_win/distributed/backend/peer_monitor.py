"""Noticing that a rank on another machine has ended. On Windows, Gloo would wait for it until its time limit."""

import contextlib
import selectors
import socket
import weakref

from dinov2_win.distributed import network
from dinov2_win.distributed.stores import Exchange


class PeerMonitor:
    """Holds a silent connection from every member to the first. The system closes one when its process ends.

    With `seconds`, it also does once the other machine has been unreachable for that long, however busy its ranks are.
    """

    def __init__(self, exchange: Exchange, me: int, size: int, address: str, seconds: int | None = None) -> None:
        if me == 0:
            with network.listen(address, backlog=size) as listener:
                listener.settimeout(seconds)
                exchange.share(listener.getsockname()[:2])
                self._sockets = [listener.accept()[0] for _ in range(size - 1)]
        else:
            host, port = exchange.share(None)[0]
            self._sockets = [socket.create_connection((host, port), seconds)]
        for connection in self._sockets:
            weakref.finalize(self, connection.close)
            if seconds:
                _probe_each_second(connection, seconds)

    def peer_has_ended(self) -> bool:
        """Return whether a connection was closed. Nothing is ever sent, so only that makes one readable."""
        if not self._sockets:
            return False
        with selectors.DefaultSelector() as selector:
            for connection in self._sockets:
                selector.register(connection, selectors.EVENT_READ)
            return bool(selector.select(timeout=0))


def _probe_each_second(connection: socket.socket, probes: int) -> None:
    """Have the system close `connection` once this many probes in a row have gone unanswered."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": probes}.items():
        with contextlib.suppress(AttributeError, OSError):  # Older Windows lacks these, and the time limit remains.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
