"""What must be known, besides the tensors, to rebuild a backbone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """Field names are those of the config's `student` section."""

    embed_dim: int
    depth: int
    num_heads: int
    patch_size: int
    image_size: int  # the side, in pixels, that the position table covers
    in_chans: int = 3
    ffn_layer: str = "mlp"
    layerscale: float | None = 1.0  # the initial value; None for no LayerScale
    qkv_bias: bool = True
    proj_bias: bool = True
    ffn_bias: bool = True
    num_register_tokens: int = 0
    interpolate_offset: float = 0.1
    interpolate_antialias: bool = False

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def hidden_dim(self) -> int:
        if self.ffn_layer == "swiglu":
            return (8 * self.embed_dim // 3 + 7) // 8 * 8
        return 4 * self.embed_dim
