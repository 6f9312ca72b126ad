"""The prototypes of a head, normalized by one kernel in each direction."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dinov2_win.models.head import Prototypes, scale_to_lengths
from dinov2_win.system.compilation import fusible
from dinov2_win.system.torch_private import weight_norm


class FusedPrototypes(Prototypes):
    """`Prototypes` through torch's own weight normalization."""

    def forward(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.weight_v.itemsize >= dtype.itemsize:
            return _normalized(self.weight_v, self.weight_g, dtype)
        # FSDP gathers the weights in half precision. Backward casts them again, instead of keeping a copy in fp32.
        weights = (self.weight_v, self.weight_g)
        return checkpoint(_normalized.eager, *weights, dtype, use_reentrant=False, preserve_rng_state=False)


@fusible
def _normalized(directions: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():  # It makes one kernel of the plain form, and needs no cast before it.
        return scale_to_lengths(directions, lengths).to(dtype)
    return weight_norm(directions.to(dtype), lengths.to(dtype), 0)
