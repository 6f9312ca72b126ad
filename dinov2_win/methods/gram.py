"""Gram anchoring (Siméoni et al., 2025): DINOv2's objective, and a term that protects the features of patches.

The student's patches are free to move, as long as the cosines between those of one crop stay near a frozen model's.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.loading.batches import Batch
from dinov2_win.data.transforms.views import NUM_GLOBAL_VIEWS
from dinov2_win.errors import UserError
from dinov2_win.methods.base import Context
from dinov2_win.methods.costs import FP32, Footprint, Pass, Sizes
from dinov2_win.methods.dinov2 import DINOv2, Targets
from dinov2_win.methods.frozen_teacher import FrozenTeacher
from dinov2_win.methods.network import Network
from dinov2_win.methods.start import Start
from dinov2_win.storage.reading import read_weights

_ANCHOR = "gram"  # the frozen model's prefix in a checkpoint


def gram_loss(patches: Tensor, anchors: Tensor) -> Tensor:
    """Return the mean of (X X^T - Y Y^T)^2, where X and Y [crops, N, *] are these tokens at unit length."""
    x, y = (F.normalize(tokens.float(), dim=-1) for tokens in (patches, anchors))
    return torch.baddbmm(y @ y.mT, x, x.mT, beta=-1).square().mean()


class AnchoredDINOv2(DINOv2):
    """The frozen model sees the student's own global crops, unmasked, and is never refreshed."""

    def __init__(self, context: Context) -> None:
        self._anchor = FrozenTeacher.from_record(context.record)
        super().__init__(context)

    @classmethod
    def start(cls, config: Config, cli_keys: frozenset[str]) -> Start:
        source = config.gram.teacher or config.student.pretrained_weights
        if not source:
            raise UserError("Gram anchoring needs a trained model to hold on to. Give --init, or gram.teacher.")
        start = super().start(config, cli_keys)
        weights = start.models.get(source) or read_weights(source)
        anchor, tensors = FrozenTeacher.of(weights, source, start.config.student.in_chans)
        if source == config.student.pretrained_weights:  # The user may have corrected its normalization.
            anchor = dataclasses.replace(anchor, mean=None, std=None)
        tensors = start.tensors | {f"{_ANCHOR}.{name}": tensor for name, tensor in tensors.items()}
        return Start(start.config, tensors, start.models | {source: weights}, dataclasses.asdict(anchor))

    def build_others(self) -> dict[str, Network]:
        return super().build_others() | {_ANCHOR: self._anchor.build()}

    def loss(self, batch: Batch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        network = self.networks[_ANCHOR]
        with torch.no_grad():  # No other batch needs these, so they are not kept among the step's targets.
            (anchors,) = network([self._anchor.own_view(batch.global_crops, self.config)])
        student_out = self.run_student(batch, with_patch_tokens=True)
        assert student_out.patch_tokens is not None, "They were asked for."
        gram = gram_loss(student_out.patch_tokens, anchors[:, network.module.backbone.first_patch :])
        total, logged = self.objective(student_out, batch, targets)
        return total + self.config.gram.loss_weight * gram, logged | {"gram_loss": gram}

    def passes(self) -> list[Pass]:
        *others, students = super().passes()
        crops = sum(count for count, _ in students.crops)
        anchors = self._anchor.pass_of(self.networks[_ANCHOR], self.config)
        return [*others, anchors, students._replace(used_tokens=crops + self._global_patches())]

    def footprint(self, sizes: Sizes) -> Footprint:
        patches = self._global_patches()
        # Backward keeps the student's tokens before and after their scaling, and the differences of the cosines.
        saved = FP32 * patches * (2 * self.config.architecture.embed_dim + patches // NUM_GLOBAL_VIEWS)
        inputs = sizes.dtype.itemsize * patches * (self.config.architecture.embed_dim + self._anchor.arch.embed_dim)
        in_backward = 2 * FP32 * patches**2 // NUM_GLOBAL_VIEWS
        heads = super().footprint(sizes)
        held = sizes.pass_images * (saved + inputs)
        return heads._replace(loss=held + max(heads.loss, sizes.pass_images * in_backward))
