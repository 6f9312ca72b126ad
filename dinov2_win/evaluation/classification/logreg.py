"""Multinomial logistic regression on class tokens, fitted by L-BFGS."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from dinov2_win.evaluation.classification.predictors import LinearPredictor, chosen, merit
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.fitting.linear import LinearModel
from dinov2_win.evaluation.fitting.objectives import OneClass
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.probes.base import Fitted
from dinov2_win.evaluation.probes.logreg import LogRegProbe
from dinov2_win.evaluation.tasks import ClassificationTask

# C is the inverse of the regularization's strength, as in scikit-learn. These are four to a decade, from 1e-6 to 1e5.
C_VALUES = [10 ** (-6 + step / 4) for step in range(45)]
_SELECTION_SHARE = 0.1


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
    model = _new_model([train], options, device)
    best_C = max(C_VALUES, key=lambda C: merit(_solve(model, C, options), selection))
    return chosen(_solve(_new_model(learned, options, device), best_C, options), {"C": best_C}, on_val)


def _new_model(training_sets: Sequence[LabeledFeatures], options: LogRegProbe, device: torch.device) -> LinearModel:
    features = torch.cat([part.values for part in training_sets]).to(device, getattr(torch, options.dtype))
    labels = torch.cat([part.targets for part in training_sets])
    return LinearModel(features, labels, OneClass(training_sets[0].dataset.classes))


def _solve(model: LinearModel, C: float, options: LogRegProbe) -> LinearPredictor:
    weight, bias = model.fit(C, options.max_iterations)
    return LinearPredictor(weight.cpu(), bias.cpu())
