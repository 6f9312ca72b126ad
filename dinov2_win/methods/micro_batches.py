"""Finding the micro-batches in the class tokens of batches, for what compares the images of a micro-batch.

A batch may hold several micro-batches, or a part of one (`batches.py`). Its tokens are [2B, D]: the first global
crop of each image, and then the second.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def by_micro_batch(tokens_by_batch: Sequence[Tensor], micro_batch_size: int) -> Tensor:
    """Return the tokens of all batches as [micro-batches, 2 * micro_batch_size, D]."""
    grouped = _join_images(tokens_by_batch).unflatten(1, (-1, micro_batch_size))  # [2, micro-batches, size, D]
    return grouped.transpose(0, 1).flatten(1, 2)


def rest_of_micro_batch(tokens_by_part: Sequence[Tensor], micro_batch_size: int) -> list[Tensor]:
    """For each part of a micro-batch, return the tokens [2, other images, D] of that micro-batch's other parts."""
    all_tokens = _join_images(tokens_by_part)
    rests = []
    start = 0
    for tokens in tokens_by_part:
        stop = start + len(tokens) // 2
        first = start - start % micro_batch_size
        before = all_tokens[:, first:start]
        after = all_tokens[:, stop : first + micro_batch_size]
        rests.append(torch.cat([before, after], dim=1))
        start = stop
    return rests


def by_crop_and_micro_batch(tokens: Tensor, micro_batch_size: int, rest: Tensor | None) -> Tensor:
    """Return a batch's `tokens` as [groups, micro_batch_size, D], with a group for each crop of each micro-batch.

    A part of a micro-batch is completed with the `rest`, which has no gradient. A loss on the whole then counts with
    only the part's share of the step, so the gradient of the part's own tokens is raised to make up for that.
    """
    if rest is None:
        return tokens.unflatten(0, (-1, micro_batch_size))
    own = tokens.unflatten(0, (2, -1)).float()
    own = own.detach() + (own - own.detach()) * (micro_batch_size / own.shape[1])
    return torch.cat([own, rest.float()], dim=1)


def _join_images(tokens_by_batch: Sequence[Tensor]) -> Tensor:
    """Return the tokens of all batches as [2, images, D]."""
    return torch.cat([tokens.unflatten(0, (2, -1)) for tokens in tokens_by_batch], dim=1)
