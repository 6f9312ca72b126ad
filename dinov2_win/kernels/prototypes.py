"""The prototypes of a head, normalized by one kernel in each direction."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dinov2_win.models.head import Prototypes
from dinov2_win.system.torch_private import weight_norm


class FusedPrototypes(Prototypes):
    """`Prototypes` through torch's own weight normalization."""

    def forward(self) -> Tensor:
        if self.weight_v.dtype == torch.float32:
            return self._normalized()
        # FSDP gathers the weights in half precision. Backward casts them again, instead of keeping a copy in fp32.
        return checkpoint(self._normalized, use_reentrant=False, preserve_rng_state=False)

    def _normalized(self) -> Tensor:
        return weight_norm(self.weight_v.float(), self.weight_g.float(), 0)
