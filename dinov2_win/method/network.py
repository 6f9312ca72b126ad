"""A backbone with its heads: the shape that student and teacher share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.data.loader import MicroBatch
from dinov2_win.model.head import DINOHead, FactoredLogits
from dinov2_win.model.vit import VisionTransformer


class Outputs(NamedTuple):
    features: Tensor  # [2B, D]: the backbone's class tokens of the global crops
    classes: FactoredLogits  # a row for each crop, global ones first
    patches: FactoredLogits  # a row for each masked patch


class Network(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        arch, student = config.architecture, config.student
        self.backbone = VisionTransformer(arch)
        self.dino_head = DINOHead(arch.embed_dim, config.dino)
        self.uses_patches = config.ibot.loss_weight > 0
        separate = self.uses_patches and config.ibot.separate_head
        self.ibot_head = DINOHead(arch.embed_dim, config.ibot) if separate else None
        self.drop_rates = [
            student.drop_path_rate if student.drop_path_uniform else student.drop_path_rate * i / max(arch.depth - 1, 1)
            for i in range(arch.depth)
        ]

    def forward(self, batch: MicroBatch) -> Outputs:
        """In training mode this is the student, which sees every crop, masked; otherwise the teacher."""
        if self.training:
            tokens = self.backbone.encode(batch.crops, batch.masks, self.drop_rates, batch.drop_path_rng)
        else:
            tokens = self.backbone.encode(batch.crops[:1])
        classes = torch.cat([part[:, 0] for part in tokens])
        masked = batch.masked_patches if self.uses_patches else batch.masked_patches[:0]
        rows = masked + (masked // batch.masks.shape[1] + 1) * self.backbone.first_patch
        patches = tokens[0].flatten(0, 1).index_select(0, rows)
        features = classes[: len(batch.masks)].clone()  # FSDP warns of views among the outputs
        if self.ibot_head is not None:  # called even without patches: every rank must join a sharded module
            return Outputs(features, self.dino_head(classes), self.ibot_head(patches))
        bottleneck, prototypes = self.dino_head(torch.cat([classes, patches]))
        parts = bottleneck.split([len(classes), len(patches)])
        return Outputs(features, *(FactoredLogits(part.clone(), prototypes) for part in parts))
