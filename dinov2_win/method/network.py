"""A backbone with its projection heads: the shape that student and teacher share."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.config.schema import Head
from dinov2_win.model.drop_path import BranchScales
from dinov2_win.model.head import DINOHead, FactoredLogits
from dinov2_win.model.vit import VisionTransformer


class NetworkOutput(NamedTuple):
    """What a network makes of a batch of B images."""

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

    @property
    def heads(self) -> list[DINOHead]:
        """The one or two heads."""
        return [head for head in (self.dino_head, self.ibot_head) if head is not None]

    def forward(
        self,
        crops: Sequence[Tensor],
        score_patches: Tensor,
        masks: Tensor | None = None,
        branch_scales: BranchScales | None = None,
    ) -> NetworkOutput:
        """Encode `crops`, of which the first batch holds the global ones, and score their tokens.

        `score_patches` lists the global crops' patches to score, counted through all crops. `masks` [2B, patches] hides
        patches from the backbone, and `branch_scales` apply stochastic depth.
        """
        sequences = self.backbone.prepare_crops(crops, masks)
        tokens = self.backbone.transform_and_select(sequences, branch_scales, score_patches)
        row_counts = [sum(len(batch) for batch in crops), len(score_patches)]
        all_cls_tokens, patch_tokens = tokens.split(row_counts)

        # The clones are for FSDP, which warns of views among a module's outputs.
        cls_tokens = all_cls_tokens[: len(crops[0])].clone()
        if self.ibot_head is not None:
            return NetworkOutput(cls_tokens, self.dino_head(all_cls_tokens), self.ibot_head(patch_tokens))
        bottleneck, prototypes = self.dino_head(tokens)
        cls_part, patch_part = bottleneck.split(row_counts)
        return NetworkOutput(
            cls_tokens, FactoredLogits(cls_part.clone(), prototypes), FactoredLogits(patch_part.clone(), prototypes)
        )


def _build_head(in_dim: int, settings: Head) -> DINOHead:
    return DINOHead(
        in_dim,
        hidden_dim=settings.head_hidden_dim,
        bottleneck_dim=settings.head_bottleneck_dim,
        num_layers=settings.head_nlayers,
        num_prototypes=settings.head_n_prototypes,
    )
