"""What must be known, besides the tensors, to rebuild a backbone."""

from dataclasses import dataclass

from dinov2_win.config import Config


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

    @classmethod
    def from_config(cls, config: Config) -> "Architecture":
        student = config.student
        return cls(
            *student.sizes(),
            patch_size=student.patch_size,
            image_size=config.crops.global_crops_size,
            in_chans=student.in_chans,
            ffn_layer=student.ffn_layer.removesuffix("fused"),
            layerscale=student.layerscale or None,
            qkv_bias=student.qkv_bias,
            proj_bias=student.proj_bias,
            ffn_bias=student.ffn_bias,
            num_register_tokens=student.num_register_tokens,
            interpolate_offset=student.interpolate_offset,
            interpolate_antialias=student.interpolate_antialias,
        )

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def hidden_dim(self) -> int:
        if self.ffn_layer == "swiglu":
            return (8 * self.embed_dim // 3 + 7) // 8 * 8
        return 4 * self.embed_dim
