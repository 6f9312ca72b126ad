"""What a family of released models says of itself. Nothing else knows how its files or its network differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture

if TYPE_CHECKING:
    from dinov2_win.models.vit import VisionTransformer
    from dinov2_win.storage.backbone import BackboneWeights, Tensors


class WeightsFile(NamedTuple):
    """A backbone as some program has saved it."""

    tensors: Tensors
    is_bare: bool  # whether the file has only these, with no prefix such as a training program gives them
    json_beside: Callable[[str], dict[str, Any]]  # reads a file in the same folder, which is empty if it is missing


class Converted(NamedTuple):
    """A backbone's tensors in another layout, and the settings that go with them."""

    tensors: Tensors
    settings: dict[str, Any]


class Family(ABC):
    """An architecture, the converters of its files, and the precision that it needs."""

    released: ClassVar[Mapping[str, str]] = {}  # the Hugging Face repository of each model, by a name for `--init`
    fits_fp16: ClassVar[bool] = True  # whether its activations stay in that range

    def build(self, arch: Architecture) -> VisionTransformer:
        """Return the network, with fresh weights."""
        from dinov2_win.models.vit import VisionTransformer

        return VisionTransformer(arch)

    @abstractmethod
    def import_file(self, file: WeightsFile) -> Converted | None:
        """Return the tensors under the names of `build`, or None if they are not of this family.

        The settings are whatever is known of `Architecture`, and any `mean`, `std`, `crop_size` and `short_side`.
        """

    def export(self, backbone: BackboneWeights, layout: str) -> Converted:
        """Return the tensors for "timm" or "hf". The settings are the content of JSON files, by their names."""
        raise UserError(f"Models of the family {backbone.arch.family} have no {layout} layout. Use --format onnx.")
