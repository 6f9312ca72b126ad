"""The projection head of DINO and iBOT, which scores a token against K learned prototypes."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.models.architecture import HeadShape
from dinov2_win.models.layers import Linear


class FactoredLogits(NamedTuple):
    """The logits [rows, K] as their two factors: `bottleneck @ prototypes.T`.

    With 131,072 prototypes, the logits of one micro-batch would take over a gigabyte. The losses multiply the factors
    a few rows at a time.
    """

    bottleneck: Tensor  # [rows, bottleneck_dim] in fp32, each row of unit length
    prototypes: Tensor  # [K, bottleneck_dim] in fp32, or in fp16 if the network computes in that


class Prototypes(nn.Module):
    """The weights of a weight-normalized linear layer: each prototype is a length g times a direction v / |v|."""

    def __init__(self, bottleneck_dim: int, num_prototypes: int) -> None:
        super().__init__()
        bound = bottleneck_dim**-0.5
        self.weight_g = nn.Parameter(torch.ones(num_prototypes, 1))
        self.weight_v = nn.Parameter(torch.empty(num_prototypes, bottleneck_dim).uniform_(-bound, bound))

    def forward(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return scale_to_lengths(self.weight_v, self.weight_g).to(dtype)


def scale_to_lengths(directions: Tensor, lengths: Tensor) -> Tensor:
    """Give each row of `directions` its length, in fp32."""
    directions = directions.float()
    return directions * (lengths.float() / directions.norm(dim=1, keepdim=True))


class DINOHead(nn.Module):
    """An MLP down to a bottleneck of unit length, followed by the prototypes (Caron et al., 2021)."""

    def __init__(self, in_dim: int, shape: HeadShape) -> None:
        super().__init__()
        dims = [in_dim, *[shape.hidden_dim] * (shape.nlayers - 1), shape.bottleneck_dim]
        layers: list[nn.Module] = []
        for dim_in, dim_out in pairwise(dims):
            layers += [Linear(dim_in, dim_out), nn.GELU()]
        layers.pop()  # the bottleneck has no activation
        self.mlp = nn.Sequential(*layers) if shape.nlayers > 1 else layers[0]
        self.last_layer = Prototypes(shape.bottleneck_dim, shape.n_prototypes)

    def forward(self, tokens: Tensor) -> FactoredLogits:
        """Score `tokens` [rows, in_dim]."""
        is_fp16 = tokens.dtype == torch.float16
        bottleneck = F.normalize(self.mlp(tokens).float(), dim=-1, eps=1e-6 if is_fp16 else 1e-12)
        return FactoredLogits(bottleneck, self.last_layer(torch.float16 if is_fp16 else torch.float32))
