"""The transformer block and its parts. Tokens are [B, N, D]: sequences, tokens in each, and channels."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.models.architecture import Architecture
from dinov2_win.models.rotary import rotate


def draw_normal_(weight: Tensor, std: float) -> Tensor:
    """Give `weight` its first values. On the meta device it has none, and torch would take a second to see that."""
    return weight if weight.is_meta else nn.init.normal_(weight, std=std)


class Linear(nn.Linear):
    """A linear layer that computes in its input's dtype, and starts from normal weights."""

    unbiased: slice | None = None  # outputs whose bias counts as 0, and so gets no gradient

    def reset_parameters(self) -> None:
        draw_normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.effective_bias(self.bias.to(x.dtype))
        return F.linear(x, self.merged_weight().to(x.dtype), bias)

    def merged_weight(self) -> Tensor:
        """Return the weight of the plain layer that computes the same."""
        return self.weight

    def effective_bias(self, bias: Tensor) -> Tensor:
        """Return what is added to the outputs, given the `bias` or a copy of it."""
        if self.unbiased is None:
            return bias
        start, stop = self.unbiased.start, self.unbiased.stop
        return torch.cat([bias[:start], bias.new_zeros(stop - start), bias[stop:]])


class Conv2d(nn.Conv2d):
    """A convolution that computes in its input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.conv2d(x, self.weight.to(x.dtype), bias, self.stride, self.padding)


class LayerNorm(nn.LayerNorm):
    """A layer norm that computes in its input's dtype."""

    def __init__(self, dim: int, eps: float = Architecture.norm_eps) -> None:
        super().__init__(dim, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class LayerScale(nn.Module):
    """Multiplies each channel of a residual branch by a learned factor (Touvron et al., 2021)."""

    def __init__(self, dim: int, init_value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((dim,), init_value))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma.to(x.dtype)


class PatchEmbed(nn.Module):
    """Cuts images [B, C, H, W] into patches, and projects each to a token: [B, N, D], row by row."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.proj = Conv2d(arch.in_chans, arch.embed_dim, kernel_size=arch.patch_size, stride=arch.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Layout(Protocol):
    """How sequences lie in a tensor of tokens, and where in its image each token is."""

    def rotate(self, qkv: Tensor) -> Tensor:
        """Give queries and keys their rotary positions. `qkv` may be overwritten."""

    def attend(self, qkv: Tensor) -> Tensor:
        """Attend within each sequence. This maps [..., 3, heads, head_dim] to [..., heads, head_dim]."""


class BatchLayout:
    """The plain layout [B, N, ...]. Any `rotation` is one of the `rotation_tables`."""

    def __init__(self, rotation: Tensor | None = None) -> None:
        self._rotation = rotation

    def rotate(self, qkv: Tensor) -> Tensor:
        if self._rotation is None:
            raise TypeError("This block needs its tokens' positions. Call the whole model, or its `last_layers`.")
        return rotate(qkv, self._rotation)

    def attend(self, qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))  # [B, heads, N, head_dim]
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class MixingLayers(nn.Module, ABC):
    """The body of a residual branch: last(mix(first(x))). Training runs the two layers its own way, but not `mix`."""

    is_tokenwise: ClassVar[bool] = True  # whether `mix` treats each token by itself

    @abstractmethod
    def ends(self) -> tuple[Linear, Linear]:
        """Return the first layer and the last."""

    @abstractmethod
    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        """Compute what lies between them."""

    def forward(self, x: Tensor, layout: Layout | None = None) -> Tensor:
        first, last = self.ends()
        return last(self.mix(first(x), layout or BatchLayout()))


class Attention(MixingLayers):
    """Multi-head self-attention."""

    is_tokenwise = False

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.num_heads = arch.num_heads
        self.is_rotary = arch.rope_base is not None
        self.qkv = Linear(arch.embed_dim, 3 * arch.embed_dim, bias=arch.qkv_bias)
        if not arch.key_bias:  # Under rotation it would no longer cancel in the softmax.
            self.qkv.unbiased = slice(arch.embed_dim, 2 * arch.embed_dim)
        self.proj = Linear(arch.embed_dim, arch.embed_dim, bias=arch.proj_bias)

    def ends(self) -> tuple[Linear, Linear]:
        return self.qkv, self.proj

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        qkv = x.unflatten(-1, (3, self.num_heads, -1))
        return layout.attend(layout.rotate(qkv) if self.is_rotary else qkv).flatten(-2)


class Mlp(MixingLayers):
    """The usual feed-forward layer: fc2(GELU(fc1(x)))."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.fc1 = Linear(arch.embed_dim, arch.hidden_dim, bias=arch.ffn_bias)
        self.act = nn.GELU()
        self.fc2 = Linear(arch.hidden_dim, arch.embed_dim, bias=arch.ffn_bias)

    def ends(self) -> tuple[Linear, Linear]:
        return self.fc1, self.fc2

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        return self.act(x)


class GatedSiLU(nn.Module):
    """Splits its input into a gate and a value, and returns SiLU(gate) * value."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


class SwiGLU(MixingLayers):
    """The gated feed-forward layer w3(SiLU(w1(x)) * w2(x)) (Shazeer, 2020), with w1 and w2 in one matrix."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.w12 = Linear(arch.embed_dim, 2 * arch.hidden_dim, bias=arch.ffn_bias)
        self.act = GatedSiLU()
        self.w3 = Linear(arch.hidden_dim, arch.embed_dim, bias=arch.ffn_bias)

    def ends(self) -> tuple[Linear, Linear]:
        return self.w12, self.w3

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        return self.act(x)


class Branch(NamedTuple):
    """A residual branch, which adds scale(body(norm(x))) to x."""

    norm: nn.LayerNorm
    body: nn.Module
    scale: nn.Module

    def output(self, x: Tensor, layout: Layout | None) -> Tensor:
        """Return what is added."""
        normalized = self.norm(x)
        return self.scale(
            self.body(normalized, layout) if isinstance(self.body, MixingLayers) else self.body(normalized)
        )


class Block(nn.Module):
    """A pre-norm transformer block: attention, then a feed-forward layer, each as a residual branch."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.norm1 = LayerNorm(arch.embed_dim, arch.norm_eps)
        self.attn = Attention(arch)
        self.ls1 = _layer_scale(arch)
        self.norm2 = LayerNorm(arch.embed_dim, arch.norm_eps)
        self.mlp = _feed_forward(arch)
        self.ls2 = _layer_scale(arch)

    def forward(
        self, x: Tensor, attn_scale: Tensor | None = None, mlp_scale: Tensor | None = None, layout: Layout | None = None
    ) -> Tensor:
        """The scales [B, 1, 1] apply stochastic depth. They are 0 for the sequences that skip a branch."""
        for branch, factor in zip(self.branches(), (attn_scale, mlp_scale), strict=True):
            output = branch.output(x, layout)
            x = x + output if factor is None else x + output * factor
        return x

    def branches(self) -> tuple[Branch, Branch]:
        """Return the branch that mixes tokens, and the one that treats each by itself."""
        return Branch(self.norm1, self.attn, self.ls1), Branch(self.norm2, self.mlp, self.ls2)


def _layer_scale(arch: Architecture) -> nn.Module:
    return LayerScale(arch.embed_dim, arch.layerscale) if arch.layerscale else nn.Identity()


def _feed_forward(arch: Architecture) -> nn.Module:
    if arch.ffn_layer == "identity":
        return nn.Identity()
    return SwiGLU(arch) if arch.ffn_layer == "swiglu" else Mlp(arch)
