"""Small exchanges through a torch store, for use before there are collectives."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from dinov2_win.errors import PeerError
from dinov2_win.system.waiting import Deadline, call_within

ANSWER_SECONDS = 15  # for what a living machine answers at once
LOST_ADVICE = "A machine has stopped, or its network link is down. Read the output of the others."


class RemoteStore:
    """The calls of a store that the first machine serves. Torch's own would block for good if that lost its power."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def check(self, keys: list[str]) -> bool:
        """Return whether all of `keys` have a value."""
        return self._call(lambda: self._store.check(keys))

    def get(self, key: str) -> bytes:
        """Return the value of `key`, which must have one."""
        return self._call(lambda: self._store.get(key))

    def set(self, key: str, value: str) -> None:
        """Give `key` a value."""
        self._call(lambda: self._store.set(key, value))

    def _call(self, call: Callable[[], Any]) -> Any:
        try:
            return call_within(ANSWER_SECONDS, call)
        except (dist.DistError, TimeoutError) as error:
            raise PeerError(f"Lost contact with the first machine while connecting. {LOST_ADVICE}") from error


Store = dist.Store | RemoteStore


def peek(store: Store, key: str) -> Any:
    """Return the value of `key`, or None if it has none yet. Unlike `store.get`, this never waits."""
    return json.loads(store.get(key)) if store.check([key]) else None


def put(store: Store, key: str, value: Any) -> None:
    """Store `value` as JSON."""
    store.set(key, json.dumps(value))


class Exchange:
    """An all-gather of small values through a store. All members must make the same calls in the same order."""

    def __init__(self, store: Store, me: int, size: int, timeout: float) -> None:
        self._store = store
        self._me = me
        self._size = size
        self.timeout = timeout
        self.peer_has_ended: Callable[[], bool] = lambda: False  # Whoever can tell may replace this.
        self._turn = 0

    def share(self, value: Any) -> list[Any]:
        """Return every member's `value`, which must be serializable as JSON."""
        self._turn += 1
        keys = [f"exchange/{self._turn}/{member}" for member in range(self._size)]
        put(self._store, keys[self._me], value)
        deadline = Deadline(self.timeout)
        while not self._store.check(keys):
            if deadline.passed() or self.peer_has_ended():
                # A member may have answered, and then have left, since the last look.
                missing = [member for member, key in enumerate(keys) if not self._store.check([key])]
                if missing:
                    raise PeerError(f"Ranks {missing} did not answer within {deadline.waited:.0f} s. {LOST_ADVICE}")
            time.sleep(0.005)
        return [peek(self._store, key) for key in keys]

    def leave(self) -> None:
        """Call this before giving up. The first member may host the store, so it stays until all have read it."""
        if self._me == 0:
            self.share(None)
        else:
            with contextlib.suppress(dist.DistError, PeerError):  # the first may be gone as soon as this has arrived
                put(self._store, f"exchange/{self._turn + 1}/{self._me}", None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails for any member, raise OSError for all, so that all can fall back alike."""
        problem = None
        try:
            yield
        except (OSError, RuntimeError, ValueError, PeerError) as error:
            problem = str(error) or repr(error)
        problems = [text for text in self.share(problem) if text]
        if problems:
            raise OSError(problems[0])
