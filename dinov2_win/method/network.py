"""A backbone with its projection heads: the shape that student and teacher share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.config.schema import Head
from dinov2_win.model.drop_path import block_drop_rates
from dinov2_win.model.head import DINOHead, FactoredLogits
from dinov2_win.model.vit import VisionTransformer


class NetworkOutput(NamedTuple):
    """What a network makes of one micro-batch of B images."""

    cls_tokens: Tensor  # [2B, D]: the backbone's class tokens of the global crops
    cls_logits: FactoredLogits  # a row for each crop, global ones first
    patch_logits: FactoredLogits  # a row for each scored patch


class BackboneWithHeads(nn.Module):
    """The DINO head scores class tokens. Patch tokens have the iBOT head, or share the DINO head if there is none."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        arch = config.architecture
        has_ibot_head = config.ibot.separate_head and config.ibot.loss_weight > 0
        self.backbone = VisionTransformer(arch)
        self.dino_head = _build_head(arch.embed_dim, config.dino)
        self.ibot_head = _build_head(arch.embed_dim, config.ibot) if has_ibot_head else None
        self.drop_rates = block_drop_rates(config.student.drop_path_rate, arch.depth, config.student.drop_path_uniform)

    def forward(
        self,
        crops: Sequence[Tensor],
        score_patches: Tensor,
        masks: Tensor | None = None,
        drop_path_rng: np.random.Generator | None = None,
    ) -> NetworkOutput:
        """Encode `crops`, of which the first batch holds the global ones, and score their tokens.

        `score_patches` lists the global crops' patches to score, counted through all crops. `masks` [2B, patches] hides
        patches from the backbone, and `drop_path_rng` turns stochastic depth on.
        """
        tokens = self.backbone.encode(crops, masks, self.drop_rates, drop_path_rng)
        global_tokens = tokens[0]
        all_cls_tokens = torch.cat([batch[:, 0] for batch in tokens])
        patch_tokens = self._select_patches(global_tokens, score_patches)

        # The clones are for FSDP, which warns of views among a module's outputs.
        cls_tokens = all_cls_tokens[: len(global_tokens)].clone()
        if self.ibot_head is not None:
            return NetworkOutput(cls_tokens, self.dino_head(all_cls_tokens), self.ibot_head(patch_tokens))
        bottleneck, prototypes = self.dino_head(torch.cat([all_cls_tokens, patch_tokens]))
        cls_part, patch_part = bottleneck.split([len(all_cls_tokens), len(patch_tokens)])
        return NetworkOutput(
            cls_tokens, FactoredLogits(cls_part.clone(), prototypes), FactoredLogits(patch_part.clone(), prototypes)
        )

    def _select_patches(self, tokens: Tensor, patches: Tensor) -> Tensor:
        """Return the rows [len(patches), D] of `tokens` [2B, N, D], skipping each crop's class and register tokens."""
        prefix_length = self.backbone.first_patch
        patches_per_crop = tokens.shape[1] - prefix_length
        crop = patches // patches_per_crop
        prefix_tokens_before = (crop + 1) * prefix_length  # those of the earlier crops, and of the patch's own
        return tokens.flatten(0, 1).index_select(0, patches + prefix_tokens_before)


def _build_head(in_dim: int, settings: Head) -> DINOHead:
    return DINOHead(
        in_dim,
        hidden_dim=settings.head_hidden_dim,
        bottleneck_dim=settings.head_bottleneck_dim,
        num_layers=settings.head_nlayers,
        num_prototypes=settings.head_n_prototypes,
    )
