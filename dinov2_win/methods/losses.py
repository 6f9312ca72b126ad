"""The three losses of DINOv2. H(p, s) = -sum_k p_k log softmax(s / 0.1)_k is the cross-entropy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.methods.cross_entropy import LogitsFormat, chunked_cross_entropy
from dinov2_win.methods.targets import TeacherProbs
from dinov2_win.models.head import FactoredLogits

STUDENT_TEMPERATURE = 0.1
# Copies of an image that take separate passes differ by fp32's rounding, which is a few times 1e-7 at unit length.
_DUPLICATE_DISTANCE = 1e-6


class DINOLoss(NamedTuple):
    """The DINO loss, and for the log the two parts that add up to it, which carry no gradient."""

    total: Tensor
    global_crops: Tensor
    local_crops: Tensor


class _RepeatedProbs(NamedTuple):
    """Targets of which many rows share each."""

    probs: Tensor
    target_of_row: Tensor

    def of_rows(self, rows: slice) -> "_RepeatedProbs":
        return self._replace(target_of_row=self.target_of_row[rows])

    def compute(self) -> Tensor:
        return self.probs[self.target_of_row]


def dino_loss(student: FactoredLogits, teacher_probs: Tensor, form: LogitsFormat) -> DINOLoss:
    """Return the mean of H(teacher(g), student(v)) over global crops g and all other crops v (Caron et al., 2021).

    `student` has (2 + L) * B rows: global crop 0, global crop 1, then L local crops. `teacher_probs` is [2B, K].
    """
    probs_0, probs_1 = teacher_probs.chunk(2)
    B = len(probs_0)
    L = len(student.bottleneck) // B - 2

    # Each global crop learns the other's target. A local crop learns both: since H is linear in its target, that is
    # one pair with the mean target, counted twice.
    targets = torch.cat([probs_1, probs_0, (probs_0 + probs_1) / 2])  # [3B, K]
    row = torch.arange((2 + L) * B, device=targets.device)
    is_local = row >= 2 * B
    target_of_row = torch.where(is_local, 2 * B + row % B, row)
    num_pairs = (2 + 2 * L) * B
    weights = torch.where(is_local, 2 / num_pairs, 1 / num_pairs)

    total, terms = chunked_cross_entropy(
        student, _RepeatedProbs(targets, target_of_row), weights, STUDENT_TEMPERATURE, form
    )
    return DINOLoss(total, global_crops=terms[: 2 * B].sum(), local_crops=terms[2 * B :].sum())


def ibot_loss(
    student: FactoredLogits, teacher_probs: TeacherProbs, patch_masks: Tensor, masked_patches: Tensor
) -> Tensor:
    """Return the mean over global crops of the mean H(teacher, student) over their masked patches (Zhou et al., 2022).

    Both networks have a row for each of `masked_patches`, which are the true positions in `patch_masks.flatten()`.
    A crop without masked patches adds 0, but counts in the mean.
    """
    num_crops, patches_per_crop = patch_masks.shape
    crop_of_row = masked_patches // patches_per_crop
    weights = 1 / (num_crops * patch_masks.sum(1)[crop_of_row])
    total, _ = chunked_cross_entropy(student, teacher_probs, weights, STUDENT_TEMPERATURE, teacher_probs.form)
    return total


def koleo_loss(features: Tensor) -> Tensor:
    """Return -mean_i log min_j |u_i - u_j|, for `features` scaled to unit length (Sablayrolles et al., 2019).

    `features` is [groups, B, D], and neighbors are sought within each group. Minimizing the loss spreads a group evenly
    over the sphere.
    """
    if features.shape[1] < 2:
        return features.new_zeros((), dtype=torch.float32)
    unit = F.normalize(features.float(), dim=2, eps=1e-8)
    with torch.no_grad():
        cosines = unit @ unit.mT
        cosines.diagonal(dim1=1, dim2=2).fill_(-2)  # below any cosine, so that no image is its own neighbor
        nearest = cosines.argmax(2, keepdim=True)
    gaps = unit - unit.gather(1, nearest.expand_as(unit))
    # Duplicates have no direction to part in. Their gradient would be about 1e7, and drown that of every other image.
    are_distinct = gaps.detach().norm(dim=2, keepdim=True) > _DUPLICATE_DISTANCE
    gaps = torch.where(are_distinct, gaps, 0)
    distances = (gaps + 1e-8).norm(dim=2)
    return -(distances + 1e-8).log().mean()
