"""Noticing that a rank on another machine has ended. On Windows, Gloo would wait for it until its time limit."""

import selectors
import socket
import weakref

from dinov2_win.distributed.stores import Exchange


class PeerMonitor:
    """Silent connections from every member to the first. The system closes one when its process ends."""

    def __init__(self, exchange: Exchange, me: int, size: int, address: str) -> None:
        if me == 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with socket.create_server((address, 0), family=family, backlog=size) as listener:
                exchange.share(listener.getsockname()[:2])
                self._lines = [listener.accept()[0] for _ in range(size - 1)]
        else:
            self._lines = [socket.create_connection(tuple(exchange.share(None)[0]))]
        for line in self._lines:
            weakref.finalize(self, line.close)

    def cut(self) -> bool:
        with selectors.DefaultSelector() as selector:
            for line in self._lines:
                selector.register(line, selectors.EVENT_READ)
            return bool(self._lines and selector.select(0))
