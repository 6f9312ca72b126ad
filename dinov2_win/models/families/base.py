"""What a family of released models says of itself. Nothing else knows how its files or its network differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.models.architecture import Architecture

if TYPE_CHECKING:
    from dinov2_win.models.vit import VisionTransformer
    from dinov2_win.storage.backbone import BackboneWeights, Tensors


class WeightsFile(NamedTuple):
    """A backbone as some program has saved it."""

    tensors: Tensors
    name: str
    is_bare: bool  # whether the file has only these, with no prefix such as a training program gives them
    json_beside: Callable[[str], dict[str, Any]]  # reads a file in the same folder, which is empty if it is missing


class Converted(NamedTuple):
    """A backbone's tensors in another layout, and the settings that go with them."""

    tensors: Tensors
    settings: dict[str, Any]
    assumed: Mapping[str, Any] = {}  # settings that the file does not show, and that the user may overrule
    notices: Sequence[str] = ()  # sentences on what was assumed or left out


class License(NamedTuple):
    """Terms that weights, and whatever is made of them, come with."""

    title: str
    address: str
    summary: str


class Family(ABC):
    """An architecture, the converters of its files, and the precision that it needs."""

    released: ClassVar[Mapping[str, str]] = {}  # the Hugging Face repository of each model, by a name for `--init`
    fits_fp16: ClassVar[bool] = True  # whether its activations stay in that range
    rope_base: ClassVar[float | None] = None  # of its rotary positions, if it has no position embedding
    license: ClassVar[License | None] = None  # if that restricts what is made of the weights

    def build(self, arch: Architecture) -> VisionTransformer:
        """Return the network, with fresh weights."""
        from dinov2_win.models.vit import VisionTransformer

        return VisionTransformer(arch)

    def claims(self, name: str) -> bool:
        """Return whether a model's or a repository's `name` is of this family. Refuse one that cannot be read."""
        return name in self.released or name in self.released.values()

    @abstractmethod
    def import_file(self, file: WeightsFile) -> Converted | None:
        """Return the tensors under the names of `build`, or None if they are not of this family.

        The settings are whatever is known of `Architecture`, and any `mean`, `std`, `crop_size` and `short_side`.
        """

    def export(self, backbone: BackboneWeights, layout: str) -> Converted:
        """Return the tensors for "timm" or "hf". The settings are the content of JSON files, by their names."""
        raise UserError(f"Models of the family {backbone.arch.family} have no {layout} layout. Use --format onnx.")

    def hub_tensors(self, backbone: BackboneWeights) -> Tensors:
        """Return the tensors as the family's original code names them."""
        return backbone.tensors

    def hub_instructions(self, arch: Architecture, file: str, block_chunks: int) -> list[str]:
        """Return the lines by which that code loads them from `file`, if any can be given."""
        return []
