"""The transformer block and its parts, on packed tokens [T, D]. Parameter names are those of the released weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dinov2_win.model.architecture import Architecture
from dinov2_win.model.attention import Kernel, sdpa
from dinov2_win.model.packing import DropPathRows, PackedLayout, PutRows, TakeRows, pack, unpack
from dinov2_win.model.products import linear

RECOMPUTE_MIN_BYTES = 8 << 20  # bytes


class Linear(nn.Linear):
    product: Callable[..., Tensor] = staticmethod(linear)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        """`gamma` [out] scales the output. Folded into the weights, it saves a pass over the tokens and their copy."""
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if gamma is not None:
            if x.dtype == torch.float16:  # weights times a small gain would underflow
                return self.forward(x) * gamma.to(x.dtype)
            weight, bias = weight * gamma[:, None], None if bias is None else bias * gamma
        return self.product(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class LayerNorm(nn.LayerNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class LayerScale(nn.Module):
    """Holds the gain, which the branch's last linear layer applies."""

    def __init__(self, width: int, initial: float | None) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), initial)) if initial else None


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.num_heads = arch.num_heads
        self.kernel: Kernel = sdpa
        self.qkv = Linear(arch.embed_dim, 3 * arch.embed_dim, arch.qkv_bias)
        self.proj = Linear(arch.embed_dim, arch.embed_dim, arch.proj_bias)

    def forward(self, x: Tensor, layout: PackedLayout, gamma: Tensor | None) -> Tensor:
        mixed = [self.kernel(*self.split_heads(part)).flatten(2) for part in unpack(self.qkv(x), layout)]
        return self.proj(pack(mixed), gamma)

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """[B, N, 3D] to q, k and v [B, N, heads, channels]."""
        return qkv.unflatten(2, (3, self.num_heads, -1)).unbind(2)


class Mlp(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.fc1 = Linear(arch.embed_dim, arch.hidden_dim, arch.ffn_bias)
        self.fc2 = Linear(arch.hidden_dim, arch.embed_dim, arch.ffn_bias)

    def forward(self, x: Tensor, gamma: Tensor | None) -> Tensor:
        return _activate_and_project(F.gelu, self.fc1(x), self.fc2, gamma)


class SwiGlu(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.w12 = Linear(arch.embed_dim, 2 * arch.hidden_dim, arch.ffn_bias)
        self.w3 = Linear(arch.hidden_dim, arch.embed_dim, arch.ffn_bias)

    def forward(self, x: Tensor, gamma: Tensor | None) -> Tensor:
        return _activate_and_project(_gated, self.w12(x), self.w3, gamma)


def _gated(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


def _activate_and_project(
    activate: Callable[[Tensor], Tensor], hidden: Tensor, layer: Linear, gamma: Tensor | None
) -> Tensor:
    """A CPU activates again in backward, which is cheap there and saves a quarter of a block's memory."""

    def finish(hidden: Tensor) -> Tensor:
        return layer(activate(hidden), gamma)

    if hidden.is_cpu and hidden.requires_grad and hidden.nbytes > RECOMPUTE_MIN_BYTES:
        return checkpoint(finish, hidden, use_reentrant=False, preserve_rng_state=False)
    return finish(hidden)


class NoFfn(nn.Module):
    def forward(self, x: Tensor, gamma: Tensor | None) -> Tensor:
        return x if gamma is None else x * gamma.to(x.dtype)


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation_checkpointing = False  # activation checkpointing
        self.norm1 = LayerNorm(arch.embed_dim)
        self.attn = Attention(arch)
        self.ls1 = LayerScale(arch.embed_dim, arch.layerscale)
        self.norm2 = LayerNorm(arch.embed_dim)
        self.mlp = NoFfn() if arch.ffn_layer == "identity" else {"mlp": Mlp, "swiglu": SwiGlu}[arch.ffn_layer](arch)
        self.ls2 = LayerScale(arch.embed_dim, arch.layerscale)

    def forward(
        self,
        x: Tensor,
        layout: PackedLayout,
        attn_rows: DropPathRows | None = None,
        mlp_rows: DropPathRows | None = None,
    ) -> Tensor:
        """`attn_rows` and `mlp_rows` limit the two branches to some sequences: stochastic depth."""
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(
                self._branches, x, layout, attn_rows, mlp_rows, use_reentrant=False, preserve_rng_state=False
            )
        return self._branches(x, layout, attn_rows, mlp_rows)

    def _branches(
        self, x: Tensor, layout: PackedLayout, attn_rows: DropPathRows | None, mlp_rows: DropPathRows | None
    ) -> Tensor:
        layout = attn_rows.layout if attn_rows else layout
        x = _add_branch(x, attn_rows, lambda rows: self.attn(self.norm1(rows), layout, self.ls1.gamma))
        return _add_branch(x, mlp_rows, lambda rows: self.mlp(self.norm2(rows), self.ls2.gamma))


def _add_branch(x: Tensor, subset: DropPathRows | None, branch: Callable[[Tensor], Tensor]) -> Tensor:
    if subset is None:
        return x + branch(x)
    x, taken = TakeRows.apply(x, subset.rows)
    return PutRows.apply(x, subset.rows, torch.addcmul(taken, branch(taken), subset.scale))
