"""Weighted k-nearest-neighbor classification of class tokens, as in DINO (Caron et al., 2021).

The training images' features form the "bank". A query's k nearest features in the bank each vote for their own
class, with the weight exp(cosine similarity / temperature).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.metrics import LabeledDataset, LabeledFeatures, Score, top5
from dinov2_win.evaluation.options import KnnOptions
from dinov2_win.system import waiting

DEFAULT_K = 20  # the k of the headline score
TEMPERATURE = KnnOptions.temperature

# The device holds a similarity matrix of at most this many queries by this many rows of the bank.
_QUERIES_PER_PRODUCT = 512
_BANK_ROWS_PER_PRODUCT = 65536
_QUERIES_PER_CHUNK = 16 * _QUERIES_PER_PRODUCT  # The ranks take such chunks in turn.


def evaluate(
    dist_ctx: DistContext, train: LabeledFeatures, val: LabeledFeatures, options: KnnOptions
) -> dict[str, Any]:
    """Return the score at `DEFAULT_K`, with the other values of k under "k" and any few-shot scores."""
    ks = sorted({*options.ks, DEFAULT_K})
    scores = classify(dist_ctx, train.values, train.targets, val.features, val.dataset, ks, options.temperature)

    result = dict(scores[DEFAULT_K])
    result["k"] = {k: _mean_accuracy([score]) for k, score in scores.items()}
    if options.shots:
        result["few_shot"] = {shots: _few_shot(dist_ctx, train, val, options, shots) for shots in options.shots}
    return result


def classify(
    dist_ctx: DistContext,
    bank: Tensor,
    labels: Tensor,
    queries: Features,
    val: LabeledDataset,
    ks: Sequence[int],
    temperature: float,
) -> dict[int, Score]:
    """Score the `queries`, which are features of `val`, for each k. A k beyond the bank's size uses all of it."""
    num_queries = len(queries.values)
    num_classes = len(val.classes)
    chunks = [slice(start, start + _QUERIES_PER_CHUNK) for start in range(0, num_queries, _QUERIES_PER_CHUNK)]

    predictions = torch.zeros(len(ks), num_queries, min(5, num_classes), dtype=torch.long)
    with failing_together(dist_ctx):
        for chunk in chunks[dist_ctx.rank :: dist_ctx.size]:
            similarities, bank_rows = neighbors(bank, queries.values[chunk], max(ks), dist_ctx.device)
            weights = (similarities / temperature).softmax(1)
            for position, k in enumerate(ks):
                votes = torch.zeros(len(bank_rows), num_classes)
                votes.scatter_add_(1, labels[bank_rows[:, :k]], weights[:, :k])
                predictions[position, chunk] = top5(votes)

    dist_ctx.all_reduce(predictions)  # Each chunk is zero on all ranks but one.
    return {k: val.score(predictions[position], queries.indices) for position, k in enumerate(ks)}


def neighbors(bank: Tensor, queries: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the cosine similarities and bank rows [queries, k] of each query's neighbors, nearest first.

    The bank may be larger than the device's memory, so it goes there in parts.
    """
    queries = F.normalize(queries.to(device), dim=1)
    similarities = queries.new_empty(len(queries), 0)
    bank_rows = similarities.long()
    for start in range(0, len(bank), _BANK_ROWS_PER_PRODUCT):
        part = F.normalize(bank[start : start + _BANK_ROWS_PER_PRODUCT].to(device), dim=1)
        part_similarities, part_rows = _nearest_in_part(part, queries, k)

        # Keep the nearest k among the neighbors so far and those in this part.
        similarities = torch.cat([similarities, part_similarities], dim=1)
        bank_rows = torch.cat([bank_rows, start + part_rows], dim=1)
        similarities, nearest = similarities.topk(min(k, similarities.shape[1]))
        bank_rows = bank_rows.gather(1, nearest)
        waiting.heartbeat()
    return similarities.cpu(), bank_rows.cpu()


def _nearest_in_part(part: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    k = min(k, len(part))
    results = [(batch @ part.T).topk(k) for batch in queries.split(_QUERIES_PER_PRODUCT)]
    similarities = torch.cat([result.values for result in results])
    rows = torch.cat([result.indices for result in results])
    return similarities, rows


def _few_shot(
    dist_ctx: DistContext, train: LabeledFeatures, val: LabeledFeatures, options: KnnOptions, shots: int
) -> dict[int, dict[str, float]]:
    """Return the mean accuracy for each k, over random banks of `shots` images of each class."""
    smaller_ks = sorted({k for k in options.ks if k < shots})
    ks = [*smaller_ks, shots]
    labels = train.targets
    rows_by_class = [np.flatnonzero(labels == label) for label in labels.unique()]

    trials = []
    for seed in range(options.trials):
        rng = np.random.default_rng(seed)
        rows = np.concatenate([rng.permutation(class_rows)[:shots] for class_rows in rows_by_class])
        scores = classify(
            dist_ctx, train.values[rows], labels[rows], val.features, val.dataset, ks, options.temperature
        )
        trials.append(scores)
    return {k: _mean_accuracy([scores[k] for scores in trials]) for k in ks}


def _mean_accuracy(scores: list[Score]) -> dict[str, float]:
    return {
        "top1": float(np.mean([score["top1"] for score in scores])),
        "top5": float(np.mean([score["top5"] for score in scores])),
    }
