"""DINOv2 (Oquab et al., 2023): a student learns to predict what a slowly moving copy of itself sees.

Each image is cut into two large *global* crops and several small *local* ones. In each step:

1. The teacher sees the global crops. Its scores over K prototypes become the targets, once centering or
   Sinkhorn-Knopp has spread them over all prototypes, and a low temperature has sharpened them.
2. The student sees every crop, with some patches of the global ones masked.
3. The student minimizes  w_dino * DINO + w_ibot * iBOT + w_koleo * KoLeo,  where H is the cross-entropy:
       DINO  = mean H(teacher(global crop), student(any other crop))     on class tokens     (Caron et al., 2021)
       iBOT  = mean H(teacher(patch), student(the same patch, masked))   on patch tokens     (Zhou et al., 2022)
       KoLeo = -mean log(distance to the nearest other image)            on class tokens     (Sablayrolles et al., 2019)
4. The teacher moves toward the student:  teacher = m * teacher + (1 - m) * student.

`losses.py` has the three losses, and `targets.py` makes the targets. docs/method.md explains why this works.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.batches import Batch
from dinov2_win.evaluation.health import spread
from dinov2_win.method.adaptation import adapt_average, adapt_student
from dinov2_win.method.balancing import PrototypeBalancer
from dinov2_win.method.base import Method, Network, Role
from dinov2_win.method.cross_entropy import LogitsFormat
from dinov2_win.method.losses import dino_loss, ibot_loss, koleo_loss
from dinov2_win.method.micro_batches import by_crop_and_micro_batch, by_micro_batch, rest_of_micro_batch
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.method.targets import StartAllGather, StepLogits, TeacherProbs


@dataclass
class Targets:
    """What is known of a batch of B images before the student learns from it."""

    cls_probs: TeacherProbs  # [2B, K]: a distribution for each global crop
    patch_probs: TeacherProbs  # [masked patches, K]
    rest_of_micro_batch: Tensor | None  # for KoLeo, if the batch is only a part of one: the student's other tokens
    step_logits: list[StepLogits]  # of the class tokens and any patches, which all batches share
    feature_spread: Tensor  # only logged: a value near 0 shows that the features have collapsed


class DINOv2(Method[Targets]):
    """The student, the teacher and their objective. `all_gather` lets centering and Sinkhorn see the whole step."""

    def __init__(
        self, config: Config, device: torch.device, all_gather: StartAllGather, logits_format: LogitsFormat
    ) -> None:
        self.config = config
        self.logits_format = logits_format
        self.micro_batch_size = config.train.batch_size_per_gpu
        with torch.device("meta"):  # the trainer decides where the weights live
            self.student = Network(self.build_student(), Role.TRAINED)
            self.average = Network(self._build_average(), Role.AVERAGED)
        self.teacher = self.average
        self.balancer = PrototypeBalancer(config, device, all_gather)
        self.balancer.overlap_with(self.student.module.backbone.blocks)

    def build_student(self) -> BackboneWithHeads:
        student = BackboneWithHeads(self.config.architecture, self.config.head_shapes)
        adapt_student(student.backbone, self.config)
        return student

    @torch.no_grad()
    def compute_targets(self, batches: Sequence[Batch], teacher_temp: float) -> list[Targets]:
        # The teacher sees the global crops, unmasked. The targets depend on the whole step, so it comes first.
        cls_logits = StepLogits(self.logits_format, teacher_temp)
        patch_logits = StepLogits(self.logits_format, teacher_temp)
        cls_probs = []
        patch_probs = []
        cls_tokens = []
        for batch in batches:
            teacher_out = self.teacher([self._teacher_crops(batch)], score_patches=self._patches_to_score(batch))
            cls_probs.append(cls_logits.add(teacher_out.cls_logits))
            patch_probs.append(patch_logits.add(teacher_out.patch_logits, batch.patch_shares))
            cls_tokens.append(teacher_out.cls_tokens)
            del teacher_out  # with its copy of the prototypes

        step_logits = [cls_logits, patch_logits] if self.config.ibot.loss_weight else [cls_logits]
        self.balancer.start(step_logits)
        of_batches = zip(cls_probs, patch_probs, self._rests_for_koleo(batches), strict=True)
        feature_spread = spread(by_micro_batch(cls_tokens, self.micro_batch_size)).mean()
        return [Targets(*of_batch, step_logits, feature_spread) for of_batch in of_batches]

    def loss(self, batch: Batch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        # The student sees every crop, with the global ones masked.
        student_out = self.student(
            batch.crops,
            score_patches=self._patches_to_score(batch),
            masks=self._hidden_patches(batch),
            branch_scales=batch.branch_scales,
        )
        self.balancer.finish()

        # The logged terms are scaled as the original logs them, so they do not add up to the total.
        teacher_probs = targets.cls_probs.compute()
        dino = dino_loss(student_out.cls_logits, teacher_probs, self.logits_format)
        total = self.config.dino.loss_weight * dino.total
        logged = {"dino_global_crops_loss": dino.global_crops, "dino_local_crops_loss": dino.local_crops}

        if self.config.dino.koleo_loss_weight:
            # Each global crop has its own term. Together, an image's nearest neighbor would be its other crop.
            groups = by_crop_and_micro_batch(student_out.cls_tokens, self.micro_batch_size, targets.rest_of_micro_batch)
            koleo = self.config.dino.koleo_loss_weight * koleo_loss(groups)
            total = total + 2 * koleo
            logged["koleo_loss"] = koleo  # for one global crop

        if self.config.ibot.loss_weight:
            ibot = ibot_loss(student_out.patch_logits, targets.patch_probs, batch.masks, batch.masked_patches)
            total = total + self.config.ibot.loss_weight * ibot
            logged["ibot_loss"] = ibot / 2  # for one global crop

        logged["total_loss"] = total
        logged["teacher_entropy"] = torch.special.entr(teacher_probs.float()).sum(1).mean()
        logged["feature_spread"] = targets.feature_spread
        return total, logged

    def after_step(self, targets: Sequence[Targets], teacher_momentum: float) -> None:
        self.balancer.after_step(targets[0].step_logits)
        self.average.update_ema(self.student, teacher_momentum)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | self.balancer.state_dict()

    def _build_average(self) -> BackboneWithHeads:
        average = BackboneWithHeads(self.config.architecture, self.config.head_shapes)
        adapt_average(average.backbone, self.config)
        return average

    def _teacher_crops(self, batch: Batch) -> Tensor:
        return batch.global_crops

    def _hidden_patches(self, batch: Batch) -> Tensor | None:
        return batch.masks

    def _rests_for_koleo(self, batches: Sequence[Batch]) -> Sequence[Tensor | None]:
        """KoLeo compares all images of a micro-batch. If that comes in parts, the student must see them all first."""
        if len(batches[0]) >= self.micro_batch_size or not self.config.dino.koleo_loss_weight:
            return [None] * len(batches)
        cls_tokens = []
        for batch in batches:
            global_scales = batch.branch_scales[:1]
            no_patches = batch.masked_patches[:0]
            student_out = self.student([batch.global_crops], no_patches, self._hidden_patches(batch), global_scales)
            cls_tokens.append(student_out.cls_tokens)
        return rest_of_micro_batch(cls_tokens, self.micro_batch_size)

    def _patches_to_score(self, batch: Batch) -> Tensor:
        """Both networks score the patches that are hidden from the student, if iBOT is on."""
        return batch.masked_patches if self.config.ibot.loss_weight else batch.masked_patches[:0]
