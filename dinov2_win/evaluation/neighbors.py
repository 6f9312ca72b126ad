"""Finding the nearest features by cosine similarity, in a bank that may be larger than the device's memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.system import waiting

# The device holds a similarity matrix of at most this many queries by this many rows of the bank.
_QUERIES_PER_PRODUCT = 512
_BANK_ROWS_PER_PRODUCT = 65536


class Bank(NamedTuple):
    """Features, and for each the digest of its image or else 0. A query never finds a row with its own digest."""

    values: Tensor  # [rows, D]
    keys: Tensor  # [rows], int64


def neighbors(bank: Bank, queries: Bank, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the similarities and the bank's rows [queries, k] of each query's neighbors, nearest first.

    A k beyond the bank's size takes all of it. A query's own copy then comes last, with a similarity of -inf.
    """
    queries = Bank(F.normalize(queries.values.to(device), dim=1), queries.keys)
    similarities = queries.values.new_empty(len(queries.values), 0)
    bank_rows = similarities.long()
    for start in range(0, len(bank.values), _BANK_ROWS_PER_PRODUCT):
        rows = slice(start, start + _BANK_ROWS_PER_PRODUCT)
        part = Bank(F.normalize(bank.values[rows].to(device), dim=1), bank.keys[rows])
        part_similarities, part_rows = _nearest_in_part(part, queries, k)

        # Keep the nearest k among the neighbors so far and those in this part.
        similarities = torch.cat([similarities, part_similarities], dim=1)
        bank_rows = torch.cat([bank_rows, start + part_rows], dim=1)
        similarities, nearest = similarities.topk(min(k, similarities.shape[1]))
        bank_rows = bank_rows.gather(1, nearest)
    return similarities.cpu(), bank_rows.cpu()


def _nearest_in_part(part: Bank, queries: Bank, k: int) -> tuple[Tensor, Tensor]:
    device = part.values.device
    has_copies = bool(torch.isin(queries.keys, part.keys[part.keys != 0]).any())
    results = []
    for values, keys in zip(queries.values.split(_QUERIES_PER_PRODUCT), queries.keys.split(_QUERIES_PER_PRODUCT)):
        waiting.heartbeat()
        similarities = values @ part.values.T
        if has_copies:
            similarities.masked_fill_(keys.to(device)[:, None] == part.keys.to(device), -torch.inf)
        results.append(similarities.topk(min(k, len(part.values))))
    return torch.cat([result.values for result in results]), torch.cat([result.indices for result in results])
