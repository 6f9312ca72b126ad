"""Distillation: a student learns from a frozen model, and its moving average, which makes no targets, is the result.

A teacher with heads gives DINOv2's own targets (Oquab et al., 2023, section 5). One without, such as a released
backbone, has its tokens regressed, as in Proteus (Zhang et al., 2024).
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.data.batches import Batch
from dinov2_win.data.views import NUM_GLOBAL_VIEWS
from dinov2_win.method.adaptation import adapt_average, adapt_student
from dinov2_win.method.base import Method, Network, Role
from dinov2_win.method.cross_entropy import LogitsFormat
from dinov2_win.method.dinov2 import DINOv2, Targets
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.method.network import BackboneWithHeads, Encoder
from dinov2_win.method.targets import StartAllGather
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.layers import LayerNorm, Linear
from dinov2_win.system.transfer import upload


def build_method(
    config: Config,
    frozen_teacher: FrozenTeacher | None,
    device: torch.device,
    all_gather: StartAllGather,
    logits_format: LogitsFormat,
) -> Method:
    """Return DINOv2, or with a `frozen_teacher`, the distillation that suits it."""
    if frozen_teacher is None:
        return DINOv2(config, device, all_gather, logits_format)
    if frozen_teacher.heads:
        return DINODistillation(config, frozen_teacher, device, all_gather, logits_format)
    return FeatureDistillation(config, frozen_teacher)


class DINODistillation(DINOv2):
    """DINOv2's objective with a frozen teacher. Nothing is hidden from the student, and iBOT scores every patch."""

    def __init__(
        self,
        config: Config,
        frozen_teacher: FrozenTeacher,
        device: torch.device,
        all_gather: StartAllGather,
        logits_format: LogitsFormat,
    ) -> None:
        super().__init__(config, device, all_gather, logits_format)
        self.frozen_teacher = frozen_teacher
        self.teacher = frozen_teacher.build()

    def build_student(self) -> BackboneWithHeads:
        student = super().build_student()
        student.backbone.mask_token.requires_grad_(False)
        return student

    def compute_targets(self, batches: Sequence[Batch], teacher_temp: float) -> list[Targets]:
        return super().compute_targets([self._scoring_every_patch(batch) for batch in batches], teacher_temp)

    def loss(self, batch: Batch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        return super().loss(self._scoring_every_patch(batch), targets)

    def _teacher_crops(self, batch: Batch) -> Tensor:
        return self.frozen_teacher.own_view(batch.global_crops, self.config)

    def _hidden_patches(self, batch: Batch) -> None:
        return None

    def _scoring_every_patch(self, batch: Batch) -> Batch:
        masks = torch.ones_like(batch.masks)
        patches = torch.arange(masks.numel(), device=masks.device)
        share = 1 / (NUM_GLOBAL_VIEWS * self.micro_batch_size * masks.shape[1])
        shares = torch.full_like(patches, share, dtype=torch.float32)
        return dataclasses.replace(batch, masks=masks, masked_patches=patches, patch_shares=shares)


class Predictions(NamedTuple):
    """The student's guesses at the teacher's output, for B images."""

    cls_tokens: Tensor  # [2B, teacher's width]
    tokens: Tensor  # [2B, 1 + patches, teacher's width]
    masked_patches: Tensor  # [M, teacher's width], from a second look at the crops with these patches hidden


class BackboneWithProjectors(Encoder):
    """A backbone with a projector to the teacher's width for each of the `Predictions`."""

    def __init__(self, arch: Architecture, teacher_dim: int) -> None:
        super().__init__(arch)

        def projector() -> nn.Module:
            layers = OrderedDict(norm=LayerNorm(arch.embed_dim), linear=Linear(arch.embed_dim, teacher_dim))
            return nn.Sequential(layers)

        self.cls_projector = projector()
        self.token_projector = projector()
        self.masked_projector = projector()

    def forward(self, batch: Batch) -> Predictions:  # type: ignore[override]
        """See every global crop unmasked, and in the same pass those that have a mask once more, with it."""
        count = len(batch.global_crops)
        again = upload(batch.masked_crops, batch.masks.device)
        crops = torch.cat([batch.global_crops, batch.global_crops[again]])
        masks = torch.cat([torch.zeros_like(batch.masks), batch.masks[again]])
        scales = batch.branch_scales[0]
        scales = np.concatenate([scales, scales[:, batch.masked_crops]], axis=1)

        (tokens,) = self.backbone.transform(self.backbone.prepare_crops([crops], masks), [scales])
        unmasked, masked = _without_registers(tokens, self.backbone.first_patch).split([count, len(again)])
        patches_per_crop = masks.shape[1]
        row = torch.searchsorted(again, batch.masked_patches // patches_per_crop)
        hidden_patches = masked[row, 1 + batch.masked_patches % patches_per_crop]
        return Predictions(
            self.cls_projector(unmasked[:, 0]), self.token_projector(unmasked), self.masked_projector(hidden_patches)
        )


class FeatureDistillation(Method[Tensor]):
    """The sum of three mean squared errors to the teacher's output: class tokens, all tokens, and masked patches."""

    def __init__(self, config: Config, frozen_teacher: FrozenTeacher) -> None:
        self.config = config
        self.frozen_teacher = frozen_teacher
        with torch.device("meta"):
            average = Encoder(config.architecture)  # The projectors are of no use afterwards.
            adapt_average(average.backbone, config)
            self.average = Network(average, Role.AVERAGED)
            self.student = Network(self.build_student(), Role.TRAINED)
        self.teacher = frozen_teacher.build()

    def build_student(self) -> BackboneWithProjectors:
        student = BackboneWithProjectors(self.config.architecture, self.frozen_teacher.arch.embed_dim)
        adapt_student(student.backbone, self.config)
        return student

    @torch.no_grad()
    def compute_targets(self, batches: Sequence[Batch], teacher_temp: float) -> list[Tensor]:
        """Return the teacher's tokens [2B, 1 + patches, D] for each batch's global crops. It sees them unmasked."""
        targets = []
        for batch in batches:
            (tokens,) = self.teacher([self.frozen_teacher.own_view(batch.global_crops, self.config)])
            targets.append(_without_registers(tokens, self.teacher.module.backbone.first_patch))
        return targets

    def loss(self, batch: Batch, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        predictions = self.student(batch)
        targets = targets.float()
        logged = {
            "class_token_loss": F.mse_loss(predictions.cls_tokens.float(), targets[:, 0]),
            "token_loss": F.mse_loss(predictions.tokens.float(), targets),
        }

        # The third term is a mean over each micro-batch's masked patches, however many images this batch has.
        hidden_targets = targets[:, 1:].flatten(0, 1)[batch.masked_patches]
        errors = (predictions.masked_patches.float() - hidden_targets).square().mean(1)
        micro_batches = len(batch) / self.config.train.batch_size_per_gpu
        logged["masked_patch_loss"] = (errors * batch.patch_shares).sum() / micro_batches

        total = torch.stack(list(logged.values())).sum()
        return total, logged | {"total_loss": total}


def _without_registers(tokens: Tensor, first_patch: int) -> Tensor:
    return torch.cat([tokens[:, :1], tokens[:, first_patch:]], dim=1)
