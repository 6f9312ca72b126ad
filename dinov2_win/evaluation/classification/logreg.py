"""Multinomial logistic regression on class tokens, fitted by L-BFGS."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.evaluation.classification.predictors import LinearPredictor, chosen, merit
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.probes.base import Fitted
from dinov2_win.evaluation.probes.logreg import LogRegProbe
from dinov2_win.evaluation.tasks import ClassificationTask
from dinov2_win.system import waiting

# C is the inverse of the regularization's strength, as in scikit-learn. These are four to a decade, from 1e-6 to 1e5.
C_VALUES = [10 ** (-6 + step / 4) for step in range(45)]
_SELECTION_SHARE = 0.1


class LogisticRegression:
    """A linear classifier that minimizes C * (summed cross-entropy) + |weights|^2 / 2 on its training set."""

    def __init__(self, features: Tensor, labels: Tensor, num_classes: int, max_iterations: int = 1000) -> None:
        # Centering changes only the intercept, which has no penalty, and makes the problem far better conditioned.
        self._mean = features.mean(0)
        self._features = features - self._mean
        self._labels = labels.to(features.device)
        self._weights = features.new_zeros(num_classes, features.shape[1], requires_grad=True)
        self._intercept = features.new_zeros(num_classes, requires_grad=True)
        self._max_iterations = max_iterations

    def fit(self, C: float) -> None:
        """Find the minimum for `C`, starting from the weights of the previous fit."""
        optimizer = torch.optim.LBFGS(
            [self._weights, self._intercept],
            max_iter=self._max_iterations,
            history_size=10,
            tolerance_grad=1e-7,
            tolerance_change=1e-12,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Tensor:
            waiting.heartbeat()
            optimizer.zero_grad()
            # This is the objective divided by C * N, which keeps it at one scale for the tolerances.
            logits = F.linear(self._features, self._weights, self._intercept)
            cross_entropy = F.cross_entropy(logits, self._labels)
            penalty = self._weights.square().sum() / (2 * C * len(self._labels))
            loss = cross_entropy + penalty
            loss.backward()
            return loss

        optimizer.step(closure)

    @torch.no_grad()
    def predictor(self) -> LinearPredictor:
        """Return the classifier as it stands, for features that are not centered."""
        return LinearPredictor(self._weights.cpu().clone(), (self._intercept - self._weights @ self._mean).cpu())


def fit(task: ClassificationTask, extractor: FeatureExtractor, options: LogRegProbe) -> Fitted:
    """Choose C, by default on a tenth of the training images. Then fit once more, on all that may be learned from."""
    device = extractor.dist_ctx.device if options.solver_device == "cuda" else torch.device("cpu")
    on_val = not task.selection and bool(options.select_on_val or options.selection_data)
    # If C is chosen on a part of the training set, that part is scored by the validation set's metric.
    train = dataclasses.replace(task.train, metric=task.val.metric).features(extractor)
    learned = [train]
    if task.selection:
        selection = task.selection.features(extractor)
        learned.append(selection)
    elif on_val:
        selection = task.val.features(extractor)
    else:
        is_held_out = np.isin(train.features.indices, train.dataset.hold_out(_SELECTION_SHARE))
        selection = train.select(is_held_out) if is_held_out.any() else train  # Each class may be a single group.
        train = train.select(~is_held_out)
    best_C = _choose_C(_new_model([train], options, device), selection)
    model = _new_model(learned, options, device)
    model.fit(best_C)
    return chosen(model.predictor(), {"C": best_C}, on_val)


def _new_model(
    training_sets: Sequence[LabeledFeatures], options: LogRegProbe, device: torch.device
) -> LogisticRegression:
    features = torch.cat([part.values for part in training_sets]).to(device, getattr(torch, options.dtype))
    labels = torch.cat([part.targets for part in training_sets])
    num_classes = len(training_sets[0].dataset.classes)
    return LogisticRegression(features, labels, num_classes, options.max_iterations)


def _choose_C(model: LogisticRegression, selection: LabeledFeatures) -> float:
    """Return the C that does best on `selection`."""
    selection_scores = {}
    for C in C_VALUES:
        model.fit(C)
        selection_scores[C] = merit(model.predictor(), selection)
    return max(C_VALUES, key=lambda C: selection_scores[C])
