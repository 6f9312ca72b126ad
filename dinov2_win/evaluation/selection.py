"""Choosing among a probe's classifiers."""

import logging
import math

import torch.nn.functional as F

from dinov2_win.evaluation.metrics import LabeledFeatures
from dinov2_win.evaluation.predictors import LinearPredictor, Ranking
from dinov2_win.system import waiting

log = logging.getLogger(__name__)


def merit(predictor: LinearPredictor, selection: LabeledFeatures) -> tuple[float, float]:
    """Return what to maximize. Small sets tie on accuracy, and then the loss decides."""
    waiting.heartbeat()
    logits = predictor.logits(selection.values)[:, selection.dataset.class_subset or slice(None)]
    accuracy = selection.outcome(Ranking.of_logits(logits, class_subset=None).classes).score
    loss = float(F.cross_entropy(logits, selection.targets))
    return accuracy, -math.inf if math.isnan(loss) else -loss


def chosen_on(is_val: bool) -> dict[str, str]:
    """Return the entry of results.json that says on which images a probe's settings were chosen."""
    if is_val:
        log.warning("The classifier was chosen on the images that it is scored on, as in the paper. That flatters it.")
    return {"chosen_on": "validation" if is_val else "training"}
