"""Checking that all ranks make the same collective call, before any of its data moves.

The ranks compare checksums on the host, so a rank waits for the other ranks' hosts and never for a device. All ranks
reach the same verdict, which leaves the group in step and usable after an error.
"""

import zlib

import torch

from dinov2_win.distributed.backend.shm import SharedMemory
from dinov2_win.distributed.backend.transports import Transport

_DESCRIPTION_BYTES = 256  # longer descriptions are cut in the message, though not in the checksum


class MismatchError(RuntimeError):
    """The ranks of a group made calls that do not fit together."""


class CallChecker:
    """Compares the calls of a group's `size` ranks, over a `host` transport that carries CPU tensors."""

    def __init__(self, host: Transport, size: int) -> None:
        self._host = host
        self._size = size

    def check_call(self, description: str) -> None:
        """Raise on every rank unless all give the same `description`."""
        if not self._all_equal(zlib.crc32(description.encode())):
            raise MismatchError(f"The ranks called different collectives: {self._list_calls(description)}.")

    def check_counts(self, receive: list[int], send: list[int]) -> None:
        """Raise on every rank unless each expects as many elements from each other as that one sends it."""
        counts = self._all_gather(torch.tensor([*receive, *send], device="cpu"))
        expected = counts[:, : self._size].T  # [sender, receiver]
        sent = counts[:, self._size :]
        if not torch.equal(expected, sent):
            sender, receiver = (expected != sent).nonzero()[0].tolist()
            raise MismatchError(
                f"The ranks called a collective with different sizes: rank {sender} sends {sent[sender, receiver]} "
                f"elements to rank {receiver}, which expects {expected[sender, receiver]}."
            )

    def _all_equal(self, checksum: int) -> bool:
        if isinstance(self._host, SharedMemory):
            return len(set(self._host.all_gather_int(checksum))) == 1
        # One reduction finds both extremes, since max(-x) = -min(x).
        extremes = torch.tensor([checksum, -checksum], device="cpu")
        self._host.all_reduce(extremes, "MAX")
        highest, negated_lowest = extremes.tolist()
        return highest == -negated_lowest

    def _list_calls(self, description: str) -> str:
        """Gather every rank's description, and say which ranks made which call."""
        padded = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        rows = self._all_gather(torch.tensor(list(padded), device="cpu"))
        ranks_by_call: dict[str, list[int]] = {}
        for rank, row in enumerate(rows.tolist()):
            call = bytes(row).decode().rstrip()
            ranks_by_call.setdefault(call, []).append(rank)
        return "; ".join(f"ranks {ranks} called {call}" for call, ranks in ranks_by_call.items())

    def _all_gather(self, row: torch.Tensor) -> torch.Tensor:
        rows = row.new_empty(self._size, len(row))
        self._host.all_gather(rows, row)
        return rows
