"""What the `visualize` command is asked to do. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dinov2_win.config import Config


@dataclass(frozen=True, kw_only=True)
class VisualizeOptions:
    """One picture: its kind, the images that it shows and where to write it."""

    kind: str  # "pca", "attention" or "crops"
    data: str  # an image, a folder or a dataset string
    output: str  # a .png or .jpg file
    weights: str = ""  # "crops" needs none
    count: int = 6  # how many images of `data` to show
    image_size: int | None = None  # None is twice the size that is stored with the weights
    config: Config = field(default_factory=Config)
    arch_overrides: Mapping[str, Any] = field(default_factory=dict)  # for weights that do not describe themselves
