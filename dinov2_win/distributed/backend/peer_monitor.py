"""Noticing that a rank on another machine has ended. On Windows, Gloo would wait for it until its time limit."""

import selectors
import socket
import weakref

from dinov2_win.distributed.stores import Exchange


class PeerMonitor:
    """Holds a silent connection from every member to the first. The system closes one when its process ends."""

    def __init__(self, exchange: Exchange, me: int, size: int, address: str) -> None:
        if me == 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with socket.create_server((address, 0), family=family, backlog=size) as listener:
                exchange.share(listener.getsockname()[:2])
                self._sockets = [listener.accept()[0] for _ in range(size - 1)]
        else:
            host, port = exchange.share(None)[0]
            self._sockets = [socket.create_connection((host, port))]
        for connection in self._sockets:
            weakref.finalize(self, connection.close)

    def peer_has_ended(self) -> bool:
        """Return whether a connection was closed. Nothing is ever sent, so only that makes one readable."""
        if not self._sockets:
            return False
        with selectors.DefaultSelector() as selector:
            for connection in self._sockets:
                selector.register(connection, selectors.EVENT_READ)
            return bool(selector.select(timeout=0))
