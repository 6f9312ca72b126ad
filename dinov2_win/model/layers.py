"""The transformer block and its parts. Tokens are [B, N, D]: sequences, tokens in each, and channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.model.architecture import Architecture


class Linear(nn.Linear):
    """A linear layer that computes in its input's dtype, and starts from normal weights."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)


class Conv2d(nn.Conv2d):
    """An unpadded convolution that computes in its input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.conv2d(x, self.weight.to(x.dtype), bias, self.stride)


class LayerNorm(nn.LayerNorm):
    """A layer norm that computes in its input's dtype."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, eps=1e-6)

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


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.num_heads = arch.num_heads
        self.qkv = Linear(arch.embed_dim, 3 * arch.embed_dim, bias=arch.qkv_bias)
        self.proj = Linear(arch.embed_dim, arch.embed_dim, bias=arch.proj_bias)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.queries_keys_values(x)
        mixed = F.scaled_dot_product_attention(q, k, v)  # [B, heads, N, head_dim]
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def queries_keys_values(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return q, k and v, each [B, heads, N, head_dim]."""
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1))  # [B, N, 3, heads, head_dim]
        return qkv.permute(2, 0, 3, 1, 4).unbind()


class Mlp(nn.Module):
    """The usual feed-forward layer: fc2(GELU(fc1(x)))."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.fc1 = Linear(arch.embed_dim, arch.hidden_dim, bias=arch.ffn_bias)
        self.act = nn.GELU()
        self.fc2 = Linear(arch.hidden_dim, arch.embed_dim, bias=arch.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class GatedSiLU(nn.Module):
    """Splits its input into a gate and a value, and returns SiLU(gate) * value."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


class SwiGLU(nn.Module):
    """The gated feed-forward layer w3(SiLU(w1(x)) * w2(x)) (Shazeer, 2020), with w1 and w2 in one matrix."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.w12 = Linear(arch.embed_dim, 2 * arch.hidden_dim, bias=arch.ffn_bias)
        self.act = GatedSiLU()
        self.w3 = Linear(arch.hidden_dim, arch.embed_dim, bias=arch.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.w3(self.act(self.w12(x)))


class Block(nn.Module):
    """A pre-norm transformer block: attention, then a feed-forward layer, each as a residual branch."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.norm1 = LayerNorm(arch.embed_dim)
        self.attn = Attention(arch)
        self.ls1 = _layer_scale(arch)
        self.norm2 = LayerNorm(arch.embed_dim)
        self.mlp = _feed_forward(arch)
        self.ls2 = _layer_scale(arch)

    def forward(self, x: Tensor, attn_scale: Tensor | None = None, mlp_scale: Tensor | None = None) -> Tensor:
        """The scales [B, 1, 1] apply stochastic depth. They are 0 for the sequences that skip a branch."""
        x = _add_branch(x, self.ls1(self.attn(self.norm1(x))), attn_scale)
        return _add_branch(x, self.ls2(self.mlp(self.norm2(x))), mlp_scale)


def _add_branch(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return x + branch if scale is None else x + branch * scale


def _layer_scale(arch: Architecture) -> nn.Module:
    return LayerScale(arch.embed_dim, arch.layerscale) if arch.layerscale else nn.Identity()


def _feed_forward(arch: Architecture) -> nn.Module:
    if arch.ffn_layer == "identity":
        return nn.Identity()
    return SwiGLU(arch) if arch.ffn_layer == "swiglu" else Mlp(arch)
