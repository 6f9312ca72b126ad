"""A regularized linear head, whose strength is chosen by cross-validation over whole groups."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.manifest.hold_out import folds
from dinov2_win.evaluation.fitting.objectives import Objective
from dinov2_win.system import waiting
from dinov2_win.system.progress import Ticker

# C is the inverse of the regularization's strength, as in scikit-learn, for features whose variance is 1 on average.
_C_VALUES = torch.logspace(-4, 2, 13)
_USUAL_C = 1.0  # where nothing can be held out
_FOLDS = 5
_MOST_ROWS = 20_000  # that are cross-validated
_PATIENCE = 2  # values of C in a row that bring no part's loss down
_QUICK_ITERATIONS = 30


class LinearModel:
    """Minimizes C * (the summed loss) + |weights|^2 / 2, by L-BFGS."""

    def __init__(self, features: Tensor, targets: Tensor, objective: Objective) -> None:
        # Centering changes only the intercept, which has no penalty, and turning the features changes nothing. But
        # along their principal axes the curvature is known, and the solver needs far fewer steps.
        self._mean = features.mean(0)
        centered = features - self._mean
        self._variances, self._axes = (own.to(features) for own in _principal_axes(centered))
        self._features = centered @ self._axes
        self._targets = targets.to(features.device)
        self._objective = objective
        self._weights = features.new_zeros(len(objective.names), len(self._variances))
        self._intercept = features.new_zeros(len(objective.names))

    @torch.enable_grad()
    def fit(self, C: Tensor | float, max_iterations: int = 300) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias for `C`, which may differ by output. This starts from the previous fit."""
        penalty = 1 / (torch.as_tensor(C).to(self._weights).reshape(-1, 1) * len(self._features))
        curvature = self._objective.curvature
        scales = (curvature * self._variances + penalty).rsqrt()
        weights = (self._weights / scales).requires_grad_()
        intercept = (self._intercept * curvature**0.5).requires_grad_()
        precision = torch.finfo(weights.dtype).eps
        optimizer = torch.optim.LBFGS(
            [weights, intercept],
            max_iter=max_iterations,
            history_size=10,
            tolerance_grad=precision**0.6,
            tolerance_change=precision,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Tensor:
            waiting.heartbeat()
            optimizer.zero_grad()
            own = weights * scales
            outputs = F.linear(self._features, own, intercept / curvature**0.5)
            # This is the objective divided by C * N, which keeps it at one scale for the tolerances.
            loss = self._objective.losses(outputs, self._targets).mean(0).sum() + (penalty * own.square()).sum() / 2
            loss.backward()
            return loss

        optimizer.step(closure)
        self._weights = weights.detach() * scales
        self._intercept = intercept.detach() / curvature**0.5
        weight = self._weights @ self._axes.T
        return weight, self._intercept - weight @ self._mean


def _principal_axes(centered: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances [rank] of centered features [images, D] along their principal axes, and those [D, rank]."""
    images, width = centered.shape
    if 2 * images < width:  # With so few labels, this is much quicker than a matrix of D x D.
        axes, singular_values, _ = torch.linalg.svd(centered.T.cpu().double(), full_matrices=False)
        return singular_values.square() / images, axes
    variances, axes = torch.linalg.eigh((centered.T @ centered / images).cpu().double())
    return variances[-images:].clamp(min=0), axes[:, -images:]


class Examples(NamedTuple):
    """Images to learn from."""

    features: Tensor  # [images, D]
    targets: Tensor
    strata: np.ndarray  # of which each fold is to have its share
    groups: np.ndarray

    def select(self, rows: np.ndarray) -> "Examples":
        """Return some of them."""
        return Examples(self.features[rows], self.targets[rows], self.strata[rows], self.groups[rows])


class Choice(NamedTuple):
    """What cross-validation has found."""

    C: Tensor  # [parts], for the features as they are
    loss: float | None  # the mean on the images that were held out, if any could be


def choose_regularization(examples: Examples, objective: Objective) -> Choice:
    """Go from the strongest regularization to weaker ones, for as long as the held-out images gain by it."""
    variance = max(float(examples.features.var(0, correction=0).mean()), 1e-12)
    fold_of_row = folds(examples.strata, examples.groups, _FOLDS)
    held_out = [fold_of_row == fold for fold in np.unique(fold_of_row[fold_of_row >= 0])]
    if not held_out:
        return Choice(torch.tensor([_USUAL_C / variance]), None)
    held_out = held_out[: max(_FOLDS * _MOST_ROWS // len(fold_of_row), 1)]  # With many images, one fold tells enough.
    models = [LinearModel(*examples.select(~rows)[:2], objective) for rows in held_out]

    ticker = Ticker("Cross-validating", "settings", len(_C_VALUES))
    by_C = []
    for C in _C_VALUES / variance:
        losses = []
        for model, rows in zip(models, held_out, strict=True):
            outputs = F.linear(examples.features[rows], *model.fit(C, _QUICK_ITERATIONS))
            losses.append(objective.losses(outputs, examples.targets[rows].to(outputs.device)))
        by_C.append(torch.cat(losses).mean(0).cpu())
        ticker.advance()
        least, best = torch.stack(by_C).nan_to_num(torch.inf).min(0)
        if best.max() < len(by_C) - _PATIENCE:
            break
    return Choice(_C_VALUES[best] / variance, float(least.mean()))
