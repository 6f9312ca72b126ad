"""The task and the probe that `fit` takes for each kind of label."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dinov2_win.data.manifest.hold_out import nested_shares
from dinov2_win.data.manifest.manifest import numbered
from dinov2_win.data.manifest.targets import ANOMALY, CLASSIFY, MULTILABEL, REGRESS, SEGMENT, strata
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.fitting import anomalies, linear, masks
from dinov2_win.evaluation.fitting.anomalies import AnomalyDetector, AnomalyTask
from dinov2_win.evaluation.fitting.objectives import OneClass
from dinov2_win.evaluation.fitting.value_task import ValueTask
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.neighbors import Bank
from dinov2_win.evaluation.probes.base import Fitted, Probe
from dinov2_win.evaluation.tasks import ClassificationTask, SegmentationTask

_SHARES = (1 / 16, 1 / 4, 1 / 2)  # of the training images, at which the score is taken too


@dataclass(frozen=True, kw_only=True)
class FitProbe(Probe):
    """A probe that can also show how its score grows with the number of labels."""

    name = "fit"
    sees_whole_images = True

    has_curve: bool = False

    def subsets(self, strata: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
        """Yield whether each image is in each of a few nested parts, which have whole groups and every stratum."""
        if not self.has_curve:
            return
        shares = nested_shares(strata, groups)
        cutoffs = [shares[shares < share].max() for share in _SHARES]
        for cutoff in dict.fromkeys(cutoffs):  # With few groups, several parts are the same.
            is_included = shares <= cutoff
            if not is_included.all():
                yield is_included


@dataclass(frozen=True, kw_only=True)
class LinearHeadProbe(FitProbe):
    """A linear layer on the class token and the mean patch."""

    title = "A linear head"

    def fit(self, task: ClassificationTask | ValueTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        objective = task.objective if isinstance(task, ValueTask) else OneClass(task.train.classes)
        train = task.train.features(extractor, FeatureKind.POOLED)
        indices = train.features.indices
        examples = linear.Examples(
            train.values.to(extractor.dist_ctx.device),
            objective.targets(task.train.classes)[train.targets],
            numbered(strata(np.array(task.train.label_texts(indices), object), objective.task))[1],
            task.train.images.groups[indices],
        )
        choice = linear.choose_regularization(examples, objective)

        def head_of(own: linear.Examples) -> Any:
            weight, bias = linear.LinearModel(own.features, own.targets, objective).fit(choice.C)
            return objective.head(weight.cpu(), bias.cpu())

        subsets = self.subsets(examples.strata, examples.groups)
        smaller = [(int(rows.sum()), head_of(examples.select(rows))) for rows in subsets]
        details = {"C": choice.C.tolist(), "cross_validated_loss": choice.loss}
        return _as_on_the_main_rank(extractor, Fitted(head_of(examples), details, smaller=smaller))


@dataclass(frozen=True, kw_only=True)
class DecoderProbe(FitProbe):
    """A small decoder on the patches and the pixels."""

    title = "A segmenter"

    def fit(self, task: SegmentationTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        device = extractor.dist_ctx.device
        groups = task.train.images.groups
        views = masks.KeptViews.of(extractor, task.train, task.legend)
        rate = masks.choose_learning_rate(views, groups, device)
        head = masks.train_decoder(views, np.arange(len(views.indices)), rate, device)
        smaller = []
        for rows in self.subsets(np.zeros(len(views.indices), int), groups[views.indices]):
            own = masks.train_decoder(views, np.flatnonzero(rows), rate, device)
            smaller.append((len(np.unique(views.indices[rows])), own))
        details = {"learning_rate": rate, "views": len(views.indices)}
        return _as_on_the_main_rank(extractor, Fitted(head, details, smaller=smaller))


@dataclass(frozen=True, kw_only=True)
class AnomalyProbe(FitProbe):
    """The patches of good images."""

    title = "An anomaly detector"

    def fit(self, task: AnomalyTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        device = extractor.dist_ctx.device
        patches = anomalies.good_patches(extractor, task.train)
        bank = anomalies.thinned(patches, device)
        threshold = anomalies.threshold_for(bank, extractor, task.train)
        groups = task.train.images.groups[task.train.indices]
        smaller = []
        for rows in self.subsets(np.zeros(len(groups), int), groups):
            is_own = torch.isin(patches.keys, torch.from_numpy(groups[rows]) + 1)
            own = anomalies.thinned(Bank(patches.values[is_own], patches.keys[is_own]), device)
            smaller.append((int(rows.sum()), AnomalyDetector(own.values, threshold)))
        fitted = Fitted(AnomalyDetector(bank.values, threshold), {"patches": len(bank.values)}, smaller=smaller)
        return _as_on_the_main_rank(extractor, fitted)


class Recipe(NamedTuple):
    """How one of the tasks is opened, and learned."""

    task: Any
    probe: type[FitProbe]


RECIPES = {
    CLASSIFY: Recipe(ClassificationTask, LinearHeadProbe),
    MULTILABEL: Recipe(ValueTask, LinearHeadProbe),
    REGRESS: Recipe(ValueTask, LinearHeadProbe),
    SEGMENT: Recipe(SegmentationTask, DecoderProbe),
    ANOMALY: Recipe(AnomalyTask, AnomalyProbe),
}


def _as_on_the_main_rank(extractor: FeatureExtractor, fitted: Fitted) -> Fitted:
    """Each rank has fitted the same head, but cards of different kinds round differently."""
    return extractor.dist_ctx.broadcast_object(fitted)
