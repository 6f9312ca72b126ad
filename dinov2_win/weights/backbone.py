"""A backbone at rest: tensors under the released names, and all that is needed to use them."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dinov2_win.config.validation import check_patch_multiple
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.vit import VisionTransformer, resize_positions

METADATA_KEY = "dinov2_win"
METADATA_VERSION = 1

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class BackboneWeights:
    arch: Architecture
    preprocessing: Preprocessing
    tensors: Tensors
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # stored with the file, such as its k-NN score

    def build(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VisionTransformer:
        model = build_on_meta(self.arch)
        model.load_state_dict({name: tensor.to(device, dtype) for name, tensor in self.tensors.items()}, assign=True)
        return model.eval()

    def metadata(self) -> dict[str, Any]:
        return {
            "version": METADATA_VERSION,
            "architecture": dataclasses.asdict(self.arch),
            "preprocessing": dataclasses.asdict(self.preprocessing),
            **({"notes": self.notes} if self.notes else {}),
        }

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].contiguous().numpy().data)
        return digest.hexdigest()[:12]

    def is_same_model(self, other: "BackboneWeights") -> bool:
        """Whether both come from the same training, whatever layout and image size each was exported for."""
        names = [name for name in self.tensors.keys() | other.tensors.keys() if name.endswith(".weight")]
        shared = self.tensors.keys() & other.tensors.keys()
        return all(name in shared and self.tensors[name].equal(other.tensors[name]) for name in names)

    def with_eval_size(self, image_size: int | None, crop_fraction: float | None = None) -> "BackboneWeights":
        """The same weights, shown their images otherwise."""
        size, fraction = image_size or self.preprocessing.image_size, crop_fraction or self.preprocessing.crop_fraction
        check_patch_multiple("The image size", size, self.arch.patch_size)
        preprocessing = dataclasses.replace(self.preprocessing, image_size=size, crop_fraction=fraction)
        return dataclasses.replace(self, preprocessing=preprocessing)

    def resized(self, image_size: int) -> "BackboneWeights":
        """With the position table for `image_size`, at which it gives the same features as before."""
        grid = image_size // self.arch.patch_size
        table = resize_positions(self.tensors["pos_embed"], self.arch, grid, grid)
        return self._with({"pos_embed": table}, image_size=image_size)

    def with_channels(self, channels: int) -> "BackboneWeights":
        """RGB filters adapted to other bands, such that a grey image gives the same tokens as before."""
        if channels == self.arch.in_chans:
            return self
        filters = self.tensors["patch_embed.proj.weight"]
        if channels < self.arch.in_chans:
            filters = filters.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
        else:  # bands take the filters in turn, and share each
            source = torch.arange(channels) % self.arch.in_chans
            filters = filters[:, source] / source.bincount()[source].view(-1, 1, 1)
        return self._with({"patch_embed.proj.weight": filters}, in_chans=channels)

    def with_default_params(self) -> "BackboneWeights":
        """The same function with LayerScale and every bias present, as other libraries expect."""
        if self.arch.ffn_layer == "identity":
            raise UserError("timm and transformers have no model without feed-forward layers. Use --format hub.")
        full = self._with({}, layerscale=self.arch.layerscale or 1.0, qkv_bias=True, proj_bias=True, ffn_bias=True)
        expected = build_on_meta(full.arch).state_dict()
        absent = expected.keys() - self.tensors.keys()
        return full._with({name: torch.full(expected[name].shape, float(name.endswith("gamma"))) for name in absent})

    def _with(self, tensors: Tensors, **changes: Any) -> "BackboneWeights":
        return BackboneWeights(dataclasses.replace(self.arch, **changes), self.preprocessing, self.tensors | tensors)


def build_on_meta(arch: Architecture) -> VisionTransformer:
    """Names and shapes, without memory."""
    with torch.device("meta"):
        return VisionTransformer(arch)
