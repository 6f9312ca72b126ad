"""What Python's callers get for each image. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinov2_win.data.manifest.targets import tags_of


@dataclass(frozen=True)
class Prediction:
    """What a model says of one image. Fields that its task has no use for are None."""

    file: str
    label: str | None = None  # as a table has it: a class, tags with `|` between them, a number, or `good` or `anomaly`
    probability: float | None = None  # of that label
    mask: Path | np.ndarray | None = None  # the file that was written, or from a loaded model the class numbers [H, W]
    position: dict[str, int] | None = None  # of a tile or a frame
    left_out: str | None = None  # why it has no answer
    tags: list[str] | None = None
    tag_probabilities: dict[str, float] | None = None
    value: float | None = None  # the number
    anomaly_score: float | None = None
    heat_map: np.ndarray | None = None  # from a loaded model: that score for each pixel of its square view

    @classmethod
    def of(cls, file: str, label: str, columns: Mapping[str, Any], **others: Any) -> "Prediction":
        """Return the prediction with these figures, by the headings of their columns."""
        figures: dict[str, Any] = {
            name: float(columns[name]) for name in ("probability", "anomaly_score") if name in columns
        }
        if of_tags := {name[2:-1]: float(own) for name, own in columns.items() if name.startswith("p(")}:
            figures |= {"tags": tags_of(label), "tag_probabilities": of_tags}
        if "typical_error" in columns:
            figures["value"] = float(label)
        return cls(file, label, **figures, **others)
