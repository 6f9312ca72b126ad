"""Weighted k-nearest-neighbour classification of class tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.metrics import LabeledDataset, top5
from dinov2_win.system import waiting

DEFAULT_K = 20
TEMPERATURE = 0.07
_QUERIES, _BANK_ROWS = 512, 65536  # at once on the device


def neighbors(bank: Tensor, queries: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and bank rows [queries, k], nearest first. The bank stays on the host and visits the device in parts."""
    queries = F.normalize(queries.to(device), dim=1)
    cosines = queries.new_empty(len(queries), 0)
    rows = cosines.long()
    for start in range(0, len(bank), _BANK_ROWS):
        part = F.normalize(bank[start : start + _BANK_ROWS].to(device), dim=1)
        found = [(chunk @ part.T).topk(min(k, len(part))) for chunk in queries.split(_QUERIES)]
        cosines = torch.cat([cosines, torch.cat([best.values for best in found])], dim=1)
        rows = torch.cat([rows, torch.cat([best.indices for best in found]) + start], dim=1)
        cosines, order = cosines.topk(min(k, cosines.shape[1]))
        rows = rows.gather(1, order)
        waiting.heartbeat()
    return cosines.cpu(), rows.cpu()


def classify(
    dist_ctx: DistContext,
    bank: Tensor,
    labels: Tensor,
    queries: Features,
    val: LabeledDataset,
    ks: Sequence[int],
    temperature: float,
) -> dict[int, dict[str, Any]]:
    """The scores for each k. A k beyond the bank's size uses all of it."""
    classes, size = len(val.classes), 16 * _QUERIES
    predictions = torch.zeros(len(ks), len(queries.values), min(5, classes), dtype=torch.long)
    with failing_together(dist_ctx):
        for start in range(dist_ctx.rank * size, len(queries.values), dist_ctx.size * size):
            cosines, rows = neighbors(bank, queries.values[start : start + size], max(ks), dist_ctx.device)
            weights = (cosines / temperature).softmax(1)
            for prediction, k in zip(predictions, ks):
                votes = torch.zeros(len(rows), classes).scatter_add_(1, labels[rows[:, :k]], weights[:, :k])
                prediction[start : start + size] = top5(votes)
    return {k: val.score(prediction, queries.indices) for k, prediction in zip(ks, dist_ctx.all_reduce(predictions))}


def evaluate(
    dist_ctx: DistContext,
    bank: Features,
    train: LabeledDataset,
    queries: Features,
    val: LabeledDataset,
    ks: Sequence[int],
    temperature: float,
    shots: Sequence[int],
    tries: int,
) -> dict[str, Any]:
    """`shots` lists the numbers of training images for each class to try as well."""
    labels, ks = train.targets(bank.indices), sorted(set(ks))
    scores = classify(dist_ctx, bank.values, labels, queries, val, sorted({*ks, DEFAULT_K}), temperature)
    result: dict[str, Any] = scores[DEFAULT_K] | {"k": {k: _mean([score]) for k, score in scores.items()}}
    for count in (count for count in shots if count > 0):
        few_ks = [*(k for k in ks if k < count), count]
        trials = []
        for trial in range(tries):
            rng = np.random.default_rng(trial)
            rows = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:count] for c in labels.unique()])
            trials.append(classify(dist_ctx, bank.values[rows], labels[rows], queries, val, few_ks, temperature))
        result.setdefault("few_shot", {})[count] = {k: _mean([trial[k] for trial in trials]) for k in few_ks}
    return result


def _mean(scores: list[dict[str, Any]]) -> dict[str, float]:
    return {key: float(np.mean([score[key] for score in scores])) for key in ("top1", "top5")}
