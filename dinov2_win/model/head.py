"""The projection head. It stops short of the logits, which are too large to hold at once."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.model.layers import Linear


class FactoredLogits(NamedTuple):
    """Logits in factored form, `codes @ prototypes.T`, in fp32."""

    bottleneck: Tensor  # [rows, bottleneck], unit length
    prototypes: Tensor  # [K, bottleneck]


class HeadLinear(Linear):
    product = staticmethod(F.linear)  # the number of rows changes at every step, and oneDNN builds a kernel for each


class Prototypes(nn.Module):
    """A weight-normalised linear layer: a trained length and a direction for each prototype."""

    def __init__(self, bottleneck: int, count: int) -> None:
        super().__init__()
        bound = bottleneck**-0.5
        self.weight_g = nn.Parameter(torch.ones(count, 1))
        self.weight_v = nn.Parameter(torch.empty(count, bottleneck).uniform_(-bound, bound))

    def forward(self) -> Tensor:
        directions = self.weight_v.float()
        return directions * (self.weight_g.float() / directions.norm(dim=1, keepdim=True))


class DINOHead(nn.Module):
    def __init__(self, width: int, settings: Any) -> None:
        super().__init__()
        widths = [width, *[settings.head_hidden_dim] * (settings.head_nlayers - 1), settings.head_bottleneck_dim]
        layers = [layer for a, b in pairwise(widths) for layer in (HeadLinear(a, b), nn.GELU())][:-1]
        self.mlp = nn.Sequential(*layers) if len(layers) > 1 else layers[0]
        self.last_layer = Prototypes(settings.head_bottleneck_dim, settings.head_n_prototypes)

    def forward(self, tokens: Tensor) -> FactoredLogits:
        epsilon = 1e-6 if tokens.dtype == torch.float16 else 1e-12
        return FactoredLogits(F.normalize(self.mlp(tokens).float(), dim=-1, eps=epsilon), self.last_layer())
