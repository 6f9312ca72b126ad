"""Micro-batches, which define a step's result, and batches, which are what one pass through a network takes.

Where memory allows, a batch holds several micro-batches. Where it is short, a batch is a part of one.
In all of them, row v * B + b of a tensor of crops is view v of image b.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.loading.corrupt_images import Skipped
from dinov2_win.data.transforms.views import NUM_GLOBAL_VIEWS
from dinov2_win.models.drop_path import BranchScales
from dinov2_win.system.transfer import upload_together


@dataclass
class MicroBatch:
    """The crops of B images, and on the host what was drawn for them. It plays one rank of the original."""

    crops: list[Tensor]  # The global crops [2B, C, S, S], and then any local ones [LB, C, s, s].
    patch_masks: np.ndarray  # [2B, patches] bool: the patches of the global crops that are hidden from the student
    branch_scales: BranchScales  # The student's stochastic depth.
    corrupt_images: Skipped = field(default_factory=dict)  # The images that had to be replaced by others.
    labels: Tensor | None = None  # if the method has asked for them: [B], with -1 for none, or of masks [B, S, S]
    first_views: int = NUM_GLOBAL_VIEWS  # in the first tensor of crops

    def __len__(self) -> int:
        return len(self.patch_masks) // self.first_views


@dataclass
class Batch:
    """The B images that go through a network together."""

    crops: list[Tensor]
    patch_masks: Tensor
    masked_patches: Tensor  # [M]: the true positions in patch_masks.flatten()
    patch_shares: Tensor  # [M]: for each of them, 1 / the number of masked patches in its micro-batch
    branch_scales: BranchScales
    masked_crops: np.ndarray  # on the host: the rows of `patch_masks` that have any true position
    labels: Tensor | None
    first_views: int

    def __len__(self) -> int:
        return len(self.patch_masks) // self.first_views

    @property
    def global_crops(self) -> Tensor:
        """Return the crops that the teacher sees, [2B, C, S, S]."""
        return self.crops[0]


class _Part(NamedTuple):
    """Some consecutive images of a micro-batch."""

    micro_batch: MicroBatch
    images: slice = slice(None)

    def of_rows(self, rows: Tensor) -> Tensor:
        """Return this part [views, images, ...] of a tensor that has a row for each of the micro-batch's crops."""
        return rows.unflatten(0, (-1, len(self.micro_batch)))[:, self.images]


def regroup(micro_batches: Sequence[MicroBatch], images_per_forward: int) -> list[Batch]:
    """Join or split `micro_batches` into the fewest batches of at most `images_per_forward` images, in their order."""
    size = len(micro_batches[0])
    if images_per_forward >= size:
        groups = even_slices(len(micro_batches), longest=images_per_forward // size)
        return [_join([_Part(micro_batch) for micro_batch in micro_batches[group]]) for group in groups]
    parts = even_slices(size, longest=images_per_forward)
    return [_join([_Part(micro_batch, images)]) for micro_batch in micro_batches for images in parts]


def even_slices(length: int, longest: int) -> list[slice]:
    """Cut `range(length)` into the fewest slices of at most `longest`, as even as can be, longer ones first."""
    count = math.ceil(length / longest)
    shortest, longer = divmod(length, count)
    edges = [index * shortest + min(index, longer) for index in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _join(parts: list[_Part]) -> Batch:
    def join_rows(tensors: Sequence[Tensor]) -> Tensor:
        pieces = [part.of_rows(rows) for part, rows in zip(parts, tensors, strict=True)]
        joined = torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]
        return joined.flatten(0, 1)

    def join_host_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return join_rows([torch.from_numpy(array) for array in arrays]).numpy()

    micro_batches = [part.micro_batch for part in parts]
    crops = [join_rows(of_size) for of_size in zip(*(own.crops for own in micro_batches), strict=True)]
    scales_by_size = zip(*(own.branch_scales for own in micro_batches), strict=True)
    branch_scales = [join_host_rows([scales.T for scales in of_size]).T for of_size in scales_by_size]

    # The masked patches are listed on the host, where that waits for no device.
    patch_masks = join_host_rows([own.patch_masks for own in micro_batches])
    shares = join_host_rows([own.patch_masks / max(own.patch_masks.sum(), 1) for own in micro_batches])
    on_host = [patch_masks, np.flatnonzero(patch_masks), shares[patch_masks].astype(np.float32)]
    masks_on_device, masked_patches, patch_shares = upload_together(on_host, crops[0].device)
    all_labels = [own.labels for own in micro_batches if own.labels is not None]
    labels = join_rows(all_labels) if all_labels else None
    masked_crops = np.flatnonzero(patch_masks.any(1))
    views = micro_batches[0].first_views
    return Batch(crops, masks_on_device, masked_patches, patch_shares, branch_scales, masked_crops, labels, views)
