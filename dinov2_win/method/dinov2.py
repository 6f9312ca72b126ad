"""DINO, iBOT and KoLeo together: from the two networks' outputs to one number for each micro-batch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.loader import MicroBatch
from dinov2_win.evaluation.health import spread
from dinov2_win.method.losses import cross_entropy, koleo
from dinov2_win.method.network import Outputs
from dinov2_win.method.targets import Stack, Targets, sinkhorn_knopp, updated_center
from dinov2_win.model.head import FactoredLogits

KINDS = ("classes", "patches")


class Objective:
    """In each step: `set_targets`, then `loss` for each micro-batch, then `finish`."""

    def __init__(self, config: Config, device: torch.device, stack: Stack) -> None:
        self._config, self._stack = config, stack
        heads = (config.dino, config.ibot if config.ibot.separate_head else config.dino)
        self.centers = {kind: torch.zeros(head.head_n_prototypes, device=device) for kind, head in zip(KINDS, heads)}
        self._kinds = KINDS if config.ibot.loss_weight else KINDS[:1]
        self._codes: dict[str, list[Tensor]] = {}
        self._targets: dict[str, Targets] = {}
        self._spreads: list[Tensor] = []

    def set_targets(self, teacher: Iterable[Outputs], temperature: float) -> None:
        """Take in the teacher's outputs for all of this rank's micro-batches, keeping only their codes."""
        self._codes, self._spreads = {kind: [] for kind in self._kinds}, []
        for outputs in teacher:
            self._spreads.append(spread(outputs.features))
            for kind, bottleneck in self._codes.items():
                bottleneck.append(getattr(outputs, kind).bottleneck)
        for kind, bottleneck in self._codes.items():
            prototypes = getattr(outputs, kind).prototypes
            if self._config.train.centering == "centering":
                self._targets[kind] = Targets(prototypes, temperature, -self.centers[kind] / temperature)
            else:
                self._targets[kind] = sinkhorn_knopp(
                    FactoredLogits(torch.cat(bottleneck), prototypes), temperature, self._stack
                )

    def loss(self, index: int, batch: MicroBatch, student: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The objective on this rank's micro-batch `index`, and values to log, scaled as the original logs them."""
        dino, ibot = self._config.dino, self._config.ibot
        class_targets = self._targets["classes"](self._codes["classes"][index])
        total, logged = _dino(student.classes, class_targets)
        total = dino.loss_weight * total
        if dino.koleo_loss_weight:
            term = dino.koleo_loss_weight * torch.stack([koleo(view) for view in student.features.chunk(2)]).sum()
            total, logged["koleo_loss"] = total + term, term / 2
        if ibot.loss_weight:
            term = _ibot(student.patches, self._targets["patches"], self._codes["patches"][index], batch)
            total, logged["ibot_loss"] = total + ibot.loss_weight * term, term / 2
        logged["total_loss"] = total
        logged["teacher_entropy"] = torch.special.entr(class_targets).sum(1).mean()
        logged["feature_spread"] = self._spreads[index]
        return total, {name: value.detach() for name, value in logged.items()}

    def finish(self, applied: bool) -> None:
        """A skipped step leaves the centres as they were."""
        if applied and self._config.train.centering == "centering":
            for kind, bottleneck in self._codes.items():
                center = self.centers[kind]
                center.copy_(updated_center(center, bottleneck, self._targets[kind].prototypes, self._stack))
        self._codes, self._targets = {}, {}


def _dino(student: FactoredLogits, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Each global crop learns the other's target. A local crop learns both, which is their mean at twice the weight."""
    size, device = len(targets) // 2, targets.device
    first, second = targets.chunk(2)
    choices = torch.cat([second, first, (first + second) / 2])  # [3B, K]
    row = torch.arange(len(student.bottleneck), device=device)
    is_local = row >= 2 * size
    choice = torch.where(is_local, 2 * size + row % size, row)
    pairs = 2 * len(row) - 2 * size
    total, terms = cross_entropy(student, lambda rows: choices[choice[rows]], (1 + is_local) / pairs)
    return total, {"dino_global_crops_loss": terms[: 2 * size].sum(), "dino_local_crops_loss": terms[2 * size :].sum()}


def _ibot(student: FactoredLogits, targets: Targets, teacher_codes: Tensor, batch: MicroBatch) -> Tensor:
    """The mean over global crops of the mean over each one's masked patches."""
    crops, patches = batch.masks.shape
    weights = 1 / (crops * batch.masks.sum(1)[batch.masked_patches // patches])
    return cross_entropy(student, lambda rows: targets(teacher_codes[rows]), weights)[0]
