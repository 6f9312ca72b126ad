"""The two ways to distill: through DINOv2's heads, and by regressing tokens."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.data.loading.batches import Batch
from dinov2_win.data.transforms.views import NUM_GLOBAL_VIEWS
from dinov2_win.methods.base import Context, Method, ParamGroup, Reference
from dinov2_win.methods.costs import FP32, Footprint, Pass, Sizes
from dinov2_win.methods.dinov2 import DINOv2, Targets
from dinov2_win.methods.distillation.start import FROZEN
from dinov2_win.methods.encoders import Encoder
from dinov2_win.methods.frozen_teacher import FrozenTeacher
from dinov2_win.methods.head_memory import heads_footprint
from dinov2_win.methods.network import Average, Network
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.layers import LayerNorm, Linear
from dinov2_win.system.transfer import upload


class DINODistillation(DINOv2):
    """DINOv2's objective with a frozen teacher. Nothing is hidden from the student, and iBOT scores every patch."""

    def __init__(self, context: Context) -> None:
        self.frozen_teacher = FrozenTeacher.from_record(context.record)
        super().__init__(context)
        self.teacher = self.networks[FROZEN]

    def fresh_student(self) -> Encoder:
        student = super().fresh_student()
        student.backbone.mask_token.requires_grad_(False)
        return student

    def build_others(self) -> dict[str, Network]:
        return super().build_others() | {FROZEN: self.frozen_teacher.build()}

    def compute_targets(self, batches: Sequence[Batch], step: int) -> list[Targets]:
        return super().compute_targets([self._scoring_every_patch(batch) for batch in batches], step)

    def loss(self, batch: Batch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        return super().loss(self._scoring_every_patch(batch), targets)

    def passes(self) -> list[Pass]:
        return [self.frozen_teacher.pass_of(self.teacher, self.config), *super().passes()[1:]]

    def footprint(self, sizes: Sizes) -> Footprint:
        patches = self._scored_patches()
        return heads_footprint(self.config, self.student.module, sizes, patches, sizes.pass_images * patches)

    def references(self) -> list[Reference]:
        return [self.frozen_teacher.reference(self.teacher, self.config)]

    def _scored_patches(self) -> float:
        return self._global_patches() if self.config.ibot.loss_weight else 0

    def _teacher_crops(self, batch: Batch) -> Tensor:
        return self.frozen_teacher.own_view(batch.global_crops, self.config)

    def _hidden_patches(self, batch: Batch) -> None:
        return None

    def _scoring_every_patch(self, batch: Batch) -> Batch:
        patch_masks = torch.ones_like(batch.patch_masks)
        patches = torch.arange(patch_masks.numel(), device=patch_masks.device)
        share = 1 / (NUM_GLOBAL_VIEWS * self.micro_batch_size * patch_masks.shape[1])
        shares = torch.full_like(patches, share, dtype=torch.float32)
        return dataclasses.replace(batch, patch_masks=patch_masks, masked_patches=patches, patch_shares=shares)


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
        again = upload(batch.masked_crops, batch.patch_masks.device)
        crops = torch.cat([batch.global_crops, batch.global_crops[again]])
        patch_masks = torch.cat([torch.zeros_like(batch.patch_masks), batch.patch_masks[again]])
        scales = batch.branch_scales[0]
        scales = np.concatenate([scales, scales[:, batch.masked_crops]], axis=1)

        (tokens,) = self.backbone.transform(self.backbone.prepare_crops([crops], patch_masks), [scales])
        unmasked, masked = _without_registers(tokens, self.backbone.first_patch).split([count, len(again)])
        patches_per_crop = patch_masks.shape[1]
        row = torch.searchsorted(again, batch.masked_patches // patches_per_crop)
        hidden_patches = masked[row, 1 + batch.masked_patches % patches_per_crop]
        return Predictions(
            self.cls_projector(unmasked[:, 0]), self.token_projector(unmasked), self.masked_projector(hidden_patches)
        )


class FeatureDistillation(Method[Tensor]):
    """The sum of three mean squared errors to the teacher's output: class tokens, all tokens, and masked patches."""

    result = "teacher"

    def __init__(self, context: Context) -> None:
        self.frozen_teacher = FrozenTeacher.from_record(context.record)
        super().__init__(context)
        self.teacher = self.networks[FROZEN]

    def build_student(self) -> BackboneWithProjectors:
        return BackboneWithProjectors(self.config.architecture, self.frozen_teacher.arch.embed_dim)

    def build_others(self) -> dict[str, Network]:
        average = Average(Encoder(self.config.architecture), self.student)  # The projectors are of no use afterwards.
        return {"teacher": average, FROZEN: self.frozen_teacher.build()}

    def compute_targets(self, batches: Sequence[Batch], step: int) -> list[Tensor]:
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

        return torch.stack(list(logged.values())).sum(), logged

    def param_group(self, name: str) -> ParamGroup:
        group = super().param_group(name)
        is_projector = not name.startswith("backbone.")
        return group._replace(lr_multiplier=self.config.distill.projector_lr_mult) if is_projector else group

    def passes(self) -> list[Pass]:
        looks = NUM_GLOBAL_VIEWS * (1 + self.config.ibot.mask_sample_probability)  # Masked crops are seen twice.
        students = Pass(self.student, [(looks, self.config.crops.global_crops_size)])
        return [self.frozen_teacher.pass_of(self.teacher, self.config), students]

    def footprint(self, sizes: Sizes) -> Footprint:
        teachers, students = self.passes()
        target_values = teachers.tokens * self.frozen_teacher.arch.embed_dim  # of one image
        projectors_inputs = 3 * sizes.dtype.itemsize * students.tokens * self.config.architecture.embed_dim
        regression = 3 * FP32 * target_values  # the projected tokens, their targets and their gradient
        targets = sizes.step_images * sizes.dtype.itemsize * target_values
        return Footprint(targets, loss=sizes.pass_images * (projectors_inputs + regression))

    def references(self) -> list[Reference]:
        return [self.frozen_teacher.reference(self.teacher, self.config)]


def _without_registers(tokens: Tensor, first_patch: int) -> Tensor:
    return torch.cat([tokens[:, :1], tokens[:, first_patch:]], dim=1)
