"""What a head says of whole images, in the form in which tables and callers get it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.frozen_model import FeatureKind


class Answers(NamedTuple):
    """A label for each image, and further figures by the headings of their columns."""

    labels: list[str]
    columns: dict[str, np.ndarray]

    @classmethod
    def join(cls, parts: Sequence["Answers"]) -> "Answers":
        """Put the images of all `parts` one after the other."""
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        return cls([label for part in parts for label in part.labels], columns)


@runtime_checkable
class ImageHead(Protocol):
    """A head that labels whole images."""

    @property
    def kind(self) -> FeatureKind:
        """The features that it takes."""

    def outputs(self, values: Tensor) -> Tensor:
        """Map features to [images, outputs], by operators that ONNX has."""

    def answers(self, features: Features, names: Sequence[str], device: torch.device) -> Answers:
        """Label some images. The `names` are those of the outputs."""
