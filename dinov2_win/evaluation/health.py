"""What features show without labels. These are hints, not proof."""

import torch
import torch.nn.functional as F
from torch import Tensor


def spread(features: Tensor) -> Tensor:
    """The root-mean-square distance of unit features from their mean: 0 if all are alike, at most 1."""
    return F.normalize(features.float(), dim=1).var(0, correction=0).sum().sqrt()


def effective_rank(features: Tensor) -> float:
    """How many directions the features vary in: the exponential of the entropy of their singular values."""
    unit = F.normalize(features.nan_to_num(0, 0, 0).double(), dim=1)
    singular = torch.linalg.svdvals(unit - unit.mean(0))
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-12)).sum().exp())
