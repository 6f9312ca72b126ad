"""Weighted k-nearest-neighbor classification of class tokens, as in DINO (Caron et al., 2021).

The training images' features form the "bank", whose nearest rows vote on a query's class.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.metrics import LabeledFeatures
from dinov2_win.evaluation.options import KnnOptions
from dinov2_win.evaluation.outcomes import Classification
from dinov2_win.evaluation.predictors import KnnPredictor

log = logging.getLogger(__name__)

DEFAULT_K = 20  # the k of the headline score, unless only others are asked for
_QUERIES_PER_CHUNK = 8192  # The ranks take such chunks in turn.


def fit(train: LabeledFeatures, val: LabeledFeatures, temperature: float = KnnOptions.temperature) -> KnnPredictor:
    """Return the classifier whose bank is `train`. An image of `val` will not find its own copy there.

    A copy under another label is not its own, but a mistake in the labels, and counts like any other neighbor.
    """
    subset = val.dataset.class_subset
    val_labels = torch.tensor(subset)[val.targets] if subset else val.targets  # as the bank numbers them
    val_images = set(zip(val.features.digests.tolist(), val_labels.tolist()))
    train_images = zip(train.features.digests.tolist(), train.targets.tolist())
    is_copy = torch.tensor([image in val_images for image in train_images])
    return KnnPredictor(train.values, train.targets, train.features.digests * is_copy, DEFAULT_K, temperature)


def evaluate(
    dist_ctx: DistContext, train: LabeledFeatures, val: LabeledFeatures, options: KnnOptions
) -> tuple[KnnPredictor, dict[str, Any]]:
    """Return the classifier, and for results.json the scores at other values of k and any few-shot scores."""
    headline_k = DEFAULT_K if DEFAULT_K in options.ks else options.ks[0]
    predictor = dataclasses.replace(fit(train, val, options.temperature), k=headline_k)
    if copies := int(torch.isin(val.features.digests, predictor.keys).sum()):
        log.warning(
            "%d of the %d validation images are in the k-NN bank too. None finds its own copy.", copies, len(val.values)
        )
    outcomes = classify(dist_ctx, predictor, val, sorted({*options.ks}))
    details: dict[str, Any] = {"k": {k: outcome.accuracies() for k, outcome in outcomes.items()}}
    details |= {"headline_k": headline_k, "voters": len(train.values)}
    if options.shots:
        details["few_shot"] = {shots: _few_shot(dist_ctx, train, val, options, shots) for shots in options.shots}
    return predictor, details


def classify(
    dist_ctx: DistContext, predictor: KnnPredictor, val: LabeledFeatures, ks: Sequence[int]
) -> dict[int, Classification]:
    """Classify `val` with each of `ks` neighbors."""
    count = len(val.values)
    chunks = [np.arange(start, min(start + _QUERIES_PER_CHUNK, count)) for start in range(0, count, _QUERIES_PER_CHUNK)]
    rankings = torch.zeros(len(ks), count, 5, dtype=torch.long)
    with failing_together(dist_ctx):
        for chunk in chunks[dist_ctx.rank :: dist_ctx.size]:
            similarities, rows = predictor.neighbors(val.features.select(chunk), max(ks), dist_ctx.device)
            for position, k in enumerate(ks):
                ranking = predictor.vote(similarities[:, :k], rows[:, :k], val.dataset.class_subset)
                rankings[position, chunk] = ranking.classes

    dist_ctx.all_reduce(rankings)  # Each chunk is zero on all ranks but one.
    return {k: val.outcome(ranking) for k, ranking in zip(ks, rankings)}


def _few_shot(
    dist_ctx: DistContext, train: LabeledFeatures, val: LabeledFeatures, options: KnnOptions, shots: int
) -> dict[int, dict[str, Any]]:
    """Return the mean accuracies for each k, over random banks of `shots` images of each class."""
    smaller_ks = sorted({k for k in options.ks if k < shots})
    ks = [*smaller_ks, shots]
    labels = train.targets.numpy()
    order = labels.argsort(kind="stable")
    rows_by_class = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)

    trials = []
    for seed in range(options.trials):
        rng = np.random.default_rng(seed)
        rows = np.concatenate([rng.permutation(class_rows)[:shots] for class_rows in rows_by_class])
        outcomes = classify(dist_ctx, fit(train.select(rows), val, options.temperature), val, ks)
        trials.append({k: outcome.accuracies() for k, outcome in outcomes.items()})
    return {
        k: {
            name: None if first is None else np.mean([trial[k][name] for trial in trials], axis=0).tolist()
            for name, first in trials[0][k].items()
        }
        for k in ks
    }
