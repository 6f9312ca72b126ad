"""What features show without labels. These measures reveal a collapse, but they do not prove quality."""

import torch
import torch.nn.functional as F
from torch import Tensor


def spread(features: Tensor) -> Tensor:
    """Return the root-mean-square distance of L2-normalized features from their mean: 0 if all are alike, at most 1.

    `features` is [N, D], or [groups, N, D] for a value for each group.
    """
    unit_features = F.normalize(features.float(), dim=-1)
    return unit_features.var(-2, correction=0).sum(-1).sqrt()


def effective_rank(features: Tensor) -> float:
    """Return the number of directions that the features [N, D] vary in (Roy and Vetterli, 2007).

    It is exp(H(p)), where H is the entropy, and p holds the singular values, scaled to a sum of 1.
    """
    finite_features = features.nan_to_num(nan=0, posinf=0, neginf=0).double()
    unit_features = F.normalize(finite_features, dim=1)
    singular_values = torch.linalg.svdvals(unit_features - unit_features.mean(0))
    p = singular_values / singular_values.sum().clamp(min=1e-12)
    entropy = torch.special.entr(p).sum()
    return float(entropy.exp())
