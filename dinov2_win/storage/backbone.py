"""A backbone's tensors, under the names that the released models use, and all that is needed to use them."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dinov2_win.config.validation import check_patch_multiple
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.families import family_named
from dinov2_win.models.vit import VisionTransformer, resize_positions
from dinov2_win.storage.migrations import WEIGHTS_VERSION

METADATA_KEY = "dinov2_win"
RUN_ID = "run_id"  # the note that all weights of one training run share
INHERITED = "settings"  # the note with the settings that a run passes on
ORIGIN = "origin"  # the note with the name of the released model that they come from
LICENSES = "licenses"  # the note with the families whose licenses they are under
TRAINED_SIZE = "trained_size"  # the note on the side of the training crops, if the position embedding covers another

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class BackboneWeights:
    """A state dict that describes itself. `build` makes a module of it."""

    arch: Architecture
    preprocessing: Preprocessing
    tensors: Tensors
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # stored with the file, such as its k-NN score
    heads: Tensors = dataclasses.field(default_factory=dict)  # any that the file has, named as in a teacher file

    @property
    def trained_size(self) -> int:
        """Return the side, in pixels, of the images that the model was last trained on."""
        return self.notes.get(TRAINED_SIZE, self.arch.image_size)

    @property
    def licenses(self) -> list[str]:
        """Return the families whose licenses the weights are under."""
        return self.notes.get(LICENSES, [])

    def build(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VisionTransformer:
        """Return the model with these weights, in evaluation mode."""
        model = build_on_meta(self.arch)
        state_dict = {name: tensor.to(device, dtype) for name, tensor in self.tensors.items()}
        model.load_state_dict(state_dict, assign=True)
        return model.eval()

    def metadata(self) -> dict[str, Any]:
        """Return the description that is stored with the tensors."""
        metadata = {
            "version": WEIGHTS_VERSION,
            "architecture": dataclasses.asdict(self.arch),
            "preprocessing": dataclasses.asdict(self.preprocessing),
        }
        if self.notes:
            metadata["notes"] = self.notes
        return metadata

    def digest(self) -> str:
        """Return a short hash of the tensors' values."""
        return _digest(self.tensors)

    def model_digest(self) -> str:
        """Return a hash that all exports of one model share, whatever their layout and their image size."""
        # An export may change tokens and positions, or add biases and LayerScale, but it changes no ".weight".
        return _digest({name: tensor for name, tensor in self.tensors.items() if name.endswith(".weight")})

    def is_same_model(self, other: "BackboneWeights") -> bool:
        """Return whether both come from the same training."""
        return self.model_digest() == other.model_digest()

    def with_eval_size(self, image_size: int | None, crop_fraction: float | None = None) -> "BackboneWeights":
        """Return the same tensors with another central crop in their preprocessing. None keeps the stored value."""
        preprocessing = dataclasses.replace(
            self.preprocessing,
            image_size=image_size or self.preprocessing.image_size,
            crop_fraction=crop_fraction or self.preprocessing.crop_fraction,
        )
        check_patch_multiple("The image size", preprocessing.image_size, self.arch.patch_size)
        return dataclasses.replace(self, preprocessing=preprocessing)

    def resized(self, image_size: int) -> "BackboneWeights":
        """Interpolate any position embedding for `image_size`. At that size, the features stay the same."""
        arch = dataclasses.replace(self.arch, image_size=image_size)
        if arch.rope_base:
            return self._derive(arch, {})
        pos_embed = resize_positions(self.tensors["pos_embed"], self.arch, arch.grid, arch.grid)
        return self._derive(arch, {"pos_embed": pos_embed})

    def with_channels(self, channels: int) -> "BackboneWeights":
        """Adapt the patch embedding to another number of channels, so that a gray image keeps its tokens."""
        if channels == self.arch.in_chans:
            return self
        filters = self.tensors["patch_embed.proj.weight"]  # [D, C, patch, patch]
        if channels < self.arch.in_chans:
            # The new channels share the sum of the old filters.
            filters = filters.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
        else:
            # The new channels take the old filters in turn, and those that take the same one share it.
            old_channel = torch.arange(channels) % self.arch.in_chans
            times_taken = old_channel.bincount()[old_channel]
            filters = filters[:, old_channel] / times_taken.view(-1, 1, 1)
        arch = dataclasses.replace(self.arch, in_chans=channels)
        return self._derive(arch, {"patch_embed.proj.weight": filters})

    def with_default_params(self) -> "BackboneWeights":
        """Add any missing LayerScale (ones) and biases (zeros), since timm and transformers expect them all."""
        if self.arch.ffn_layer == "identity":
            raise UserError("timm and transformers have no model without feed-forward layers. Use --format hub.")
        arch = dataclasses.replace(
            self.arch, layerscale=self.arch.layerscale or 1.0, qkv_bias=True, proj_bias=True, ffn_bias=True
        )
        defaults = {}
        for name, expected in build_on_meta(arch).state_dict().items():
            if name not in self.tensors:
                neutral_value = 1.0 if name.endswith("gamma") else 0.0
                defaults[name] = torch.full(expected.shape, neutral_value)
        return self._derive(arch, defaults)

    def _derive(self, arch: Architecture, changed_tensors: Tensors) -> "BackboneWeights":
        return dataclasses.replace(self, arch=arch, tensors=self.tensors | changed_tensors)


def build_on_meta(arch: Architecture) -> VisionTransformer:
    """Return a model whose parameters have names and shapes, but take no memory."""
    with torch.device("meta"):
        return family_named(arch.family).build(arch)


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].contiguous().numpy().data)
    return digest.hexdigest()[:12]
