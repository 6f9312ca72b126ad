"""Multinomial logistic regression on class tokens, fitted by L-BFGS."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.evaluation.metrics import LabeledFeatures, top5
from dinov2_win.evaluation.options import LogRegOptions
from dinov2_win.system import waiting

# C is the inverse of the regularization's strength, as in scikit-learn. These are four to a decade, from 1e-6 to 1e5.
C_VALUES = [10 ** (-6 + step / 4) for step in range(45)]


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
    def logits(self, features: Tensor) -> Tensor:
        """Map features [N, D] to logits [N, classes] on the CPU."""
        centered = features.to(self._mean) - self._mean
        return F.linear(centered, self._weights, self._intercept).cpu()


def evaluate(
    train: LabeledFeatures,
    val: LabeledFeatures,
    selection: LabeledFeatures | None,
    options: LogRegOptions,
    device: torch.device,
) -> dict[str, Any]:
    """Choose C on `selection`, or else on a tenth of `train`. Then fit once more, and return the score on `val`."""
    if selection is None:
        selection, train = _hold_out_a_tenth(train)
    best_C = _choose_C(_new_model([train], options, device), selection)

    # The final fit also learns from the selection set, unless that is the set which it is scored on.
    training_sets = [train] if selection is val else [train, selection]
    model = _new_model(training_sets, options, device)
    model.fit(best_C)
    return val.score(top5(model.logits(val.values))) | {"C": best_C}


def _hold_out_a_tenth(train: LabeledFeatures) -> tuple[LabeledFeatures, LabeledFeatures]:
    """Return a random tenth of `train`, and the rest."""
    rows = np.random.default_rng(0).permutation(len(train.values))
    held_out = max(len(rows) // 10, 1)
    return train.select(rows[:held_out]), train.select(rows[held_out:])


def _new_model(
    training_sets: Sequence[LabeledFeatures], options: LogRegOptions, device: torch.device
) -> LogisticRegression:
    features = torch.cat([part.values for part in training_sets]).to(device, getattr(torch, options.dtype))
    labels = torch.cat([part.targets for part in training_sets])
    num_classes = len(training_sets[0].dataset.classes)
    return LogisticRegression(features, labels, num_classes, options.max_iterations)


def _choose_C(model: LogisticRegression, selection: LabeledFeatures) -> float:
    """Return the C with the best accuracy on `selection`. Small sets tie on accuracy, and then the loss decides."""
    selection_scores = {}
    for C in C_VALUES:
        model.fit(C)
        logits = model.logits(selection.values)
        accuracy = selection.score(top5(logits))["top1"]
        loss = float(F.cross_entropy(logits, selection.targets))
        selection_scores[C] = (accuracy, -loss)
    return max(C_VALUES, key=lambda C: selection_scores[C])
