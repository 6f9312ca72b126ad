"""Multinomial logistic regression on class tokens, by L-BFGS."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.metrics import LabeledDataset, top5
from dinov2_win.system import waiting

STRENGTHS = [10 ** (-6 + j / 4) for j in range(45)]  # C, the inverse of the regularisation


class Regression:
    """Minimises C x (summed cross-entropy) + |weights|^2 / 2. Each fit starts from the one before."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int, max_iterations: int = 1000) -> None:
        # Centring changes only the unpenalised intercept, and makes the problem far better conditioned.
        self._center = features.mean(0)
        self._features, self._labels = features - self._center, labels.to(features.device)
        self._weights = features.new_zeros(classes, features.shape[1], requires_grad=True)
        self._intercept = features.new_zeros(classes, requires_grad=True)
        self._max_iterations = max_iterations

    def fit(self, strength: float) -> "Regression":
        optimizer = torch.optim.LBFGS(
            [self._weights, self._intercept],
            max_iter=self._max_iterations,
            history_size=10,
            tolerance_grad=1e-7,
            tolerance_change=1e-12,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            waiting.heartbeat()
            optimizer.zero_grad()
            loss = F.cross_entropy(F.linear(self._features, self._weights, self._intercept), self._labels)
            loss = loss + self._weights.square().sum() / (2 * strength * len(self._labels))
            loss.backward()
            return loss

        optimizer.step(objective)
        return self

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features.to(self._center) - self._center, self._weights, self._intercept).cpu()


def evaluate(
    train: tuple[Features, LabeledDataset],
    val: tuple[Features, LabeledDataset],
    selection: tuple[Features, LabeledDataset] | None,
    device: torch.device,
    dtype: torch.dtype,
    max_iterations: int,
) -> dict[str, Any]:
    """Choose C on `selection`, or else on a tenth of `train`. Then refit on both, unless the selection is `val`."""
    features, labeled = train
    if selection is None:
        rows = np.random.default_rng(0).permutation(len(features.indices))
        held, kept = (Features(features.values[r], features.indices[r]) for r in np.split(rows, [len(rows) // 10 or 1]))
        selection, train = (held, labeled), (kept, labeled)

    def regression(*parts: tuple[Features, LabeledDataset]) -> Regression:
        values = torch.cat([part.values for part, _ in parts]).to(device, dtype)
        labels = torch.cat([source.targets(part.indices) for part, source in parts])
        return Regression(values, labels, len(labeled.classes), max_iterations)

    def selection_score(model: Regression, part: Features, source: LabeledDataset) -> tuple[float, float]:
        """Small sets tie on accuracy, and the loss then decides."""
        logits = model.logits(part.values)
        loss = F.cross_entropy(logits, source.targets(part.indices))
        return source.score(top5(logits), part.indices)["top1"], -float(loss)

    model = regression(train)
    selection_scores = {strength: selection_score(model.fit(strength), *selection) for strength in STRENGTHS}
    best = max(selection_scores, key=selection_scores.__getitem__)
    model = (regression(train) if selection is val else regression(train, selection)).fit(best)
    return val[1].score(top5(model.logits(val[0].values)), val[0].indices) | {"C": best}
