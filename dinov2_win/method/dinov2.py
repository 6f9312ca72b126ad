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
from dinov2_win.data.loader import MicroBatch
from dinov2_win.evaluation.health import spread
from dinov2_win.method.base import Method, Network, Role
from dinov2_win.method.losses import dino_loss, ibot_loss, koleo_loss
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.method.targets import AllGather, StepLogits, TeacherProbs, centered, sinkhorn_knopp, update_center_


@dataclass
class Targets:
    """What the teacher made of one micro-batch of B images."""

    cls_probs: TeacherProbs  # [2B, K]: a distribution for each global crop
    patch_probs: TeacherProbs | None  # [masked patches, K], unless iBOT is off
    feature_spread: Tensor  # only logged: a value near 0 shows that the features have collapsed


class DINOv2(Method[Targets]):
    """The student, the teacher and their objective. `all_gather` lets centering and Sinkhorn see the whole step."""

    exported = "teacher"

    def __init__(self, config: Config, device: torch.device, all_gather: AllGather) -> None:
        self.config = config
        self.all_gather = all_gather
        with torch.device("meta"):  # the trainer decides where the weights live
            self.teacher = Network(BackboneWithHeads(config), Role.AVERAGED)
            self.student = Network(BackboneWithHeads(config), Role.TRAINED)
        self.networks = {"teacher": self.teacher, "student": self.student}

        # Running means of the teacher's logits, for `train.centering=centering`.
        patch_head = config.ibot if config.ibot.separate_head else config.dino
        self.cls_center = torch.zeros(config.dino.head_n_prototypes, device=device)
        self.patch_center = torch.zeros(patch_head.head_n_prototypes, device=device)

    @torch.no_grad()
    def compute_targets(self, micro_batches: Sequence[MicroBatch], teacher_temp: float) -> list[Targets]:
        # The teacher sees the global crops, unmasked. The targets depend on the whole step, so it comes first.
        cls_logits = StepLogits()
        patch_logits = StepLogits()
        spreads = []
        for batch in micro_batches:
            teacher_out = self.teacher([batch.global_crops], score_patches=self._patches_to_score(batch))
            cls_logits.append(teacher_out.cls_logits)
            patch_logits.append(teacher_out.patch_logits)
            spreads.append(spread(teacher_out.cls_tokens))

        cls_probs = self._to_probs(cls_logits, self.cls_center, teacher_temp)
        patch_probs: Sequence[TeacherProbs | None] = [None] * len(micro_batches)
        if self.config.ibot.loss_weight:
            patch_probs = self._to_probs(patch_logits, self.patch_center, teacher_temp)
        return [Targets(*fields) for fields in zip(cls_probs, patch_probs, spreads, strict=True)]

    def loss(self, batch: MicroBatch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        # The student sees every crop, with the global ones masked.
        student_out = self.student(
            batch.crops,
            score_patches=self._patches_to_score(batch),
            masks=batch.masks,
            drop_path_rng=batch.drop_path_rng,
        )

        # The logged terms are scaled as the original logs them, so they do not add up to the total.
        teacher_probs = targets.cls_probs.compute()
        dino = dino_loss(student_out.cls_logits, teacher_probs)
        total = self.config.dino.loss_weight * dino.total
        logged = {"dino_global_crops_loss": dino.global_crops, "dino_local_crops_loss": dino.local_crops}

        if self.config.dino.koleo_loss_weight:
            # Each global crop has its own term. Together, an image's nearest neighbor would be its other crop.
            first_crops, second_crops = student_out.cls_tokens.chunk(2)
            koleo = self.config.dino.koleo_loss_weight * (koleo_loss(first_crops) + koleo_loss(second_crops))
            total = total + koleo
            logged["koleo_loss"] = koleo / 2  # for one global crop

        if targets.patch_probs is not None:
            ibot = ibot_loss(student_out.patch_logits, targets.patch_probs, batch.masks, batch.masked_patches)
            total = total + self.config.ibot.loss_weight * ibot
            logged["ibot_loss"] = ibot / 2  # for one global crop

        logged["total_loss"] = total
        logged["teacher_entropy"] = torch.special.entr(teacher_probs).sum(1).mean()
        logged["feature_spread"] = targets.feature_spread
        return total, logged

    def after_step(self, targets: Sequence[Targets], teacher_momentum: float) -> None:
        if self.config.train.centering == "centering":
            update_center_(self.cls_center, [target.cls_probs for target in targets], self.all_gather)
            patch_probs = [target.patch_probs for target in targets if target.patch_probs is not None]
            if patch_probs:
                update_center_(self.patch_center, patch_probs, self.all_gather)
        self.teacher.update_ema(self.student, teacher_momentum)

    def state_dict(self) -> dict[str, Tensor]:
        # Stored checkpoints have these names, in this spelling.
        return super().state_dict() | {"centre.classes": self.cls_center, "centre.patches": self.patch_center}

    def _to_probs(self, logits: StepLogits, center: Tensor, temperature: float) -> list[TeacherProbs]:
        """Turn logits into targets that use all prototypes. Otherwise both networks could agree on just one."""
        if self.config.train.centering == "sinkhorn_knopp":
            return sinkhorn_knopp(logits, temperature, self.all_gather)
        return centered(logits, center, temperature)

    def _patches_to_score(self, batch: MicroBatch) -> Tensor:
        """Both networks score the patches that are hidden from the student, if iBOT is on."""
        return batch.masked_patches if self.config.ibot.loss_weight else batch.masked_patches[:0]
