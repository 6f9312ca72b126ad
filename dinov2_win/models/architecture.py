"""What must be known, besides the tensors, to rebuild a backbone or a head."""

from dataclasses import dataclass

# The most that a setting or a file may ask for. Each is far beyond any published model.
LIMITS = {
    "embed_dim": 16384,
    "depth": 256,
    "num_heads": 256,
    "patch_size": 256,
    "image_size": 8192,
    "in_chans": 1024,
    "num_register_tokens": 256,
}
MAX_PATCHES_ALONG_A_SIDE = 256
# The fields of an architecture that its tensors cannot show. The user may give them for a file that does not.
ARCH_OVERRIDE_KEYS = ("num_heads", "interpolate_offset", "interpolate_antialias", "norm_eps")


@dataclass(frozen=True)
class Architecture:
    """The shape of a vision transformer. Weights files store these fields, under these names."""

    embed_dim: int
    depth: int
    num_heads: int
    patch_size: int
    image_size: int  # the side, in pixels, that any position embedding covers
    in_chans: int = 3
    ffn_layer: str = "mlp"  # or "swiglu", or "identity"
    layerscale: float | None = 1.0  # the initial value, or None for no LayerScale
    qkv_bias: bool = True
    proj_bias: bool = True
    ffn_bias: bool = True
    num_register_tokens: int = 0
    interpolate_offset: float = 0.1
    interpolate_antialias: bool = False
    family: str = "dinov2"
    rope_base: float | None = None  # of rotary positions, which take the place of the position embedding
    norm_eps: float = 1e-6
    ffn_width: int | None = None  # if `hidden_dim` is not the usual one
    key_bias: bool = True  # Otherwise the keys' third of the bias of `qkv` stays 0.

    @property
    def head_dim(self) -> int:
        """The width of one attention head."""
        return self.embed_dim // self.num_heads

    @property
    def grid(self) -> int:
        """The number of patches along each side of the position embedding."""
        return self.image_size // self.patch_size

    def sequence_length(self, size: int) -> int:
        """Return the number of tokens of a square image with this side."""
        return 1 + self.num_register_tokens + (size // self.patch_size) ** 2

    @property
    def hidden_dim(self) -> int:
        """The width of the feed-forward layer, after its activation."""
        if self.ffn_width:
            return self.ffn_width
        if self.ffn_layer != "swiglu":
            return 4 * self.embed_dim
        # SwiGLU has three matrices instead of two, so it gets two thirds of the width, rounded up to a multiple of 8.
        two_thirds = 8 * self.embed_dim // 3
        return (two_thirds + 7) // 8 * 8


@dataclass(frozen=True)
class HeadShape:
    """The shape of a projection head. The settings have these names, after `head_`."""

    n_prototypes: int
    bottleneck_dim: int
    nlayers: int
    hidden_dim: int
