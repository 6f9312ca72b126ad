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

from dinov2_win.data.loading.batches import Batch
from dinov2_win.evaluation.health import spread
from dinov2_win.methods.base import Context, Method, ParamGroup
from dinov2_win.methods.costs import Footprint, Pass, Sizes
from dinov2_win.methods.cross_entropy import LogitsFormat
from dinov2_win.methods.encoders import BackboneWithHeads, NetworkOutput
from dinov2_win.methods.head_memory import heads_footprint, most_masked_patches
from dinov2_win.methods.losses import dino_loss, ibot_loss, koleo_loss
from dinov2_win.methods.micro_batches import by_crop_and_micro_batch, by_micro_batch, rest_of_micro_batch
from dinov2_win.methods.network import Average, Network
from dinov2_win.methods.schedules import schedule_at
from dinov2_win.methods.targets import PrototypeBalancer, StepLogits, TeacherProbs


@dataclass
class Targets:
    """What is known of a batch of B images before the student learns from it."""

    cls_probs: TeacherProbs  # [2B, K]: a distribution for each global crop
    patch_probs: TeacherProbs  # [masked patches, K]
    rest_of_micro_batch: Tensor | None  # for KoLeo, if the batch is only a part of one: the student's other tokens
    step_logits: list[StepLogits]  # of the class tokens and any patches, which all batches share
    feature_spread: Tensor  # only logged: a value near 0 shows that the features have collapsed


class DINOv2(Method[Targets]):
    """The student, the teacher and their objective."""

    result = "teacher"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.teacher = self.networks["teacher"]  # which makes the targets
        self.logits_format = LogitsFormat.choose(context.device.type, context.dtype, context.memory_is_short)
        self.micro_batch_size = self.config.train.batch_size_per_gpu
        self.balancer = PrototypeBalancer(self.config, context.device, context.all_gather)
        self.balancer.overlap_with(self.student.module.backbone.blocks)

    def build_student(self) -> BackboneWithHeads:
        return BackboneWithHeads(self.config.architecture, self.config.head_shapes)

    def build_others(self) -> dict[str, Network]:
        return {"teacher": Average(self.build_student(), self.student)}

    def compute_targets(self, batches: Sequence[Batch], step: int) -> list[Targets]:
        teacher_temp = schedule_at(self.config, step).teacher_temp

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
        return self.objective(self.run_student(batch), batch, targets)

    def run_student(self, batch: Batch, with_patch_tokens: bool = False) -> NetworkOutput:
        """Show the student every crop, with the global ones masked."""
        return self.student(
            batch.crops,
            score_patches=self._patches_to_score(batch),
            patch_masks=self._hidden_patches(batch),
            branch_scales=batch.branch_scales,
            with_patch_tokens=with_patch_tokens,
        )

    def objective(self, student_out: NetworkOutput, batch: Batch, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the weighted sum of the three losses, and the values to log."""
        self.balancer.finish()

        # The logged terms are scaled as the original logs them, so they do not add up to the total.
        teacher_probs = targets.cls_probs.compute()
        dino = dino_loss(student_out.cls_logits, teacher_probs, self.logits_format)
        entropy = torch.special.entr(teacher_probs.float()).sum(1).mean()
        del teacher_probs  # The iBOT loss is the step's peak of memory.
        total = self.config.dino.loss_weight * dino.total
        logged = {"dino_global_crops_loss": dino.global_crops, "dino_local_crops_loss": dino.local_crops}

        if self.config.dino.koleo_loss_weight:
            # Each global crop has its own term. Together, an image's nearest neighbor would be its other crop.
            groups = by_crop_and_micro_batch(student_out.cls_tokens, self.micro_batch_size, targets.rest_of_micro_batch)
            koleo = self.config.dino.koleo_loss_weight * koleo_loss(groups)
            total = total + 2 * koleo
            logged["koleo_loss"] = koleo  # for one global crop

        if self.config.ibot.loss_weight:
            ibot = ibot_loss(student_out.patch_logits, targets.patch_probs, batch.patch_masks, batch.masked_patches)
            total = total + self.config.ibot.loss_weight * ibot
            logged["ibot_loss"] = ibot / 2  # for one global crop

        logged["teacher_entropy"] = entropy
        logged["feature_spread"] = targets.feature_spread
        return total, logged

    def after_step(self, targets: Sequence[Targets], step: int) -> None:
        self.balancer.after_step(targets[0].step_logits)
        super().after_step(targets, step)

    def other_state(self) -> dict[str, Tensor]:
        return self.balancer.state_dict()

    def param_group(self, name: str) -> ParamGroup:
        group = super().param_group(name)
        return group._replace(lr_name="last_layer_lr") if name.split(".")[1] == "last_layer" else group

    def passes(self) -> list[Pass]:
        students = super().passes()[-1]
        global_crops = students.crops[:1]
        used_tokens = sum(count for count, _ in students.crops) + self._scored_patches()
        for_koleo = Pass(self.student, global_crops, only_if_split=True)
        return [Pass(self.teacher, global_crops), for_koleo, students._replace(used_tokens=used_tokens)]

    def footprint(self, sizes: Sizes) -> Footprint:
        patches = self._scored_patches()
        most = most_masked_patches(patches, sizes.pass_images, self.micro_batch_size)
        return heads_footprint(self.config, self.student.module, sizes, patches, most)

    def _scored_patches(self) -> float:
        """Return how many patches of an image iBOT scores on average."""
        ibot = self.config.ibot
        share = ibot.mask_sample_probability * sum(ibot.mask_ratio_min_max) / 2
        return share * self._global_patches() if ibot.loss_weight else 0

    def _global_patches(self) -> int:
        return 2 * (self.config.crops.global_crops_size // self.config.student.patch_size) ** 2

    def _teacher_crops(self, batch: Batch) -> Tensor:
        return batch.global_crops

    def _hidden_patches(self, batch: Batch) -> Tensor | None:
        return batch.patch_masks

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
