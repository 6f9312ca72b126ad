"""Weighted k-nearest-neighbor classification of class tokens, as in DINO (Caron et al., 2021).

The training images' features form the "bank", whose nearest rows vote on a query's class.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.classification.predictors import KnnPredictor, Ranking, rank_in_turns
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.probes.knn import KnnProbe
from dinov2_win.evaluation.scores import Classification

log = logging.getLogger(__name__)


def fit(train: LabeledFeatures, val: LabeledFeatures, k: int, temperature: float) -> KnnPredictor:
    """Return the classifier whose bank is `train`. An image of `val` will not find its own copy there.

    A copy under another label is not its own, but a mistake in the labels, and counts like any other neighbor.
    """
    subset = val.dataset.class_subset
    val_labels = torch.tensor(subset)[val.targets] if subset else val.targets  # as the bank numbers them
    val_images = set(zip(val.features.digests.tolist(), val_labels.tolist()))
    train_images = zip(train.features.digests.tolist(), train.targets.tolist())
    is_copy = torch.tensor([image in val_images for image in train_images])
    return KnnPredictor(train.values, train.targets, train.features.digests * is_copy, k, temperature)


def further_scores(
    dist_ctx: DistContext, predictor: KnnPredictor, train: LabeledFeatures, val: LabeledFeatures, options: KnnProbe
) -> dict[str, Any]:
    """Return for results.json the scores at each k, and any few-shot scores."""
    if copies := int(torch.isin(val.features.digests, predictor.keys).sum()):
        log.warning(
            "%d of the %d validation images are in the k-NN bank too. None finds its own copy.", copies, len(val.values)
        )
    outcomes = classify(dist_ctx, predictor, val, sorted({*options.ks}))
    scores: dict[str, Any] = {"k": {k: outcome.accuracies() for k, outcome in outcomes.items()}}
    if all_shots := [shots for shots in options.shots if shots > 0]:
        scores["few_shot"] = {shots: _few_shot(dist_ctx, train, val, options, shots) for shots in all_shots}
    return scores


def classify(
    dist_ctx: DistContext, predictor: KnnPredictor, val: LabeledFeatures, ks: Sequence[int]
) -> dict[int, Classification]:
    """Classify `val` with each of `ks` neighbors."""

    def rank(features: Features) -> list[Ranking]:
        similarities, rows = predictor.neighbors(features, max(ks), dist_ctx.device)
        return [predictor.vote(similarities[:, :k], rows[:, :k], val.dataset.class_subset) for k in ks]

    rankings = rank_in_turns(dist_ctx, val.features, rank)
    return {k: val.outcome(ranking.classes) for k, ranking in zip(ks, rankings, strict=True)}


def _few_shot(
    dist_ctx: DistContext, train: LabeledFeatures, val: LabeledFeatures, options: KnnProbe, shots: int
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
        outcomes = classify(dist_ctx, fit(train.select(rows), val, shots, options.temperature), val, ks)
        trials.append({k: outcome.accuracies() for k, outcome in outcomes.items()})
    return {
        k: {
            name: None if first is None else np.mean([trial[k][name] for trial in trials], axis=0).tolist()
            for name, first in trials[0][k].items()
        }
        for k in ks
    }
