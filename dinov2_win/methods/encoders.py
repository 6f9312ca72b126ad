"""The modules that a method trains or learns from: a backbone, alone or with projection heads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dinov2_win.models.architecture import Architecture, HeadShape
from dinov2_win.models.drop_path import BranchScales
from dinov2_win.models.families import family_named
from dinov2_win.models.head import DINOHead, FactoredLogits


class Encoder(nn.Module):
    """A backbone. Subclasses add heads, which serve only for training."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.backbone = family_named(arch.family).build(arch)

    @property
    def heads(self) -> list[nn.Module]:
        """The modules that follow the backbone."""
        return [module for module in self.children() if module is not self.backbone]

    def forward(self, crops: Sequence[Tensor]) -> Any:
        """Return the output tokens [B, N, D] for each batch in `crops`."""
        return self.backbone.encode(crops)


class NetworkOutput(NamedTuple):
    """What a network makes of a batch of B images."""

    cls_tokens: Tensor  # [2B, D]: the backbone's class tokens of the global crops
    cls_logits: FactoredLogits  # a row for each crop, global ones first
    patch_logits: FactoredLogits  # a row for each scored patch
    patch_tokens: Tensor | None = None  # [2B, patches, D]: the backbone's, of the global crops, if they were asked for


class BackboneWithHeads(Encoder):
    """The DINO head scores class tokens. Patch tokens have the iBOT head, or share the DINO head if there is none."""

    def __init__(self, arch: Architecture, heads: Mapping[str, HeadShape]) -> None:
        super().__init__(arch)
        self.dino_head = DINOHead(arch.embed_dim, heads["dino"])
        self.ibot_head = DINOHead(arch.embed_dim, heads["ibot"]) if "ibot" in heads else None

    def forward(  # type: ignore[override]
        self,
        crops: Sequence[Tensor],
        score_patches: Tensor,
        patch_masks: Tensor | None = None,
        branch_scales: BranchScales | None = None,
        with_patch_tokens: bool = False,
    ) -> NetworkOutput:
        """Encode `crops`, of which the first batch holds the global ones, and score their tokens.

        `score_patches` lists the global crops' patches to score, counted through all crops. `patch_masks`
        [2B, patches] hides patches from the backbone, and `branch_scales` apply stochastic depth.
        """
        sequences = self.backbone.prepare_crops(crops, patch_masks)
        crop_count = sum(len(batch) for batch in crops)
        if not with_patch_tokens:
            tokens = self.backbone.transform_and_select(sequences, branch_scales, score_patches)
            return self._score(tokens, crop_count, len(crops[0]))

        patch_count = sequences[0].tokens[:, self.backbone.first_patch :, 0].numel()
        every_patch = torch.arange(patch_count, device=score_patches.device)
        tokens = self.backbone.transform_and_select(sequences, branch_scales, every_patch)
        cls_tokens, patch_tokens = tokens.split([crop_count, patch_count])
        output = self._score(torch.cat([cls_tokens, patch_tokens[score_patches]]), crop_count, len(crops[0]))
        return output._replace(patch_tokens=patch_tokens.unflatten(0, (len(crops[0]), -1)).clone())

    def _score(self, tokens: Tensor, crop_count: int, global_count: int) -> NetworkOutput:
        """The rows of `tokens` are each crop's class token, global crops first, and then the patches to score."""
        row_counts = [crop_count, len(tokens) - crop_count]
        all_cls_tokens, patch_tokens = tokens.split(row_counts)

        # The clones are for FSDP, which warns of views among a module's outputs.
        cls_tokens = all_cls_tokens[:global_count].clone()
        if self.ibot_head is not None:
            return NetworkOutput(cls_tokens, self.dino_head(all_cls_tokens), self.ibot_head(patch_tokens))
        bottleneck, prototypes = self.dino_head(tokens)
        cls_part, patch_part = bottleneck.split(row_counts)
        return NetworkOutput(
            cls_tokens, FactoredLogits(cls_part.clone(), prototypes), FactoredLogits(patch_part.clone(), prototypes)
        )
