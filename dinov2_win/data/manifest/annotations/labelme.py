"""LabelMe's JSON: one file for each image, which has the same name."""

import math
from typing import Any

import numpy as np

from dinov2_win.data.images.drawings import BACKGROUND, Shape
from dinov2_win.data.manifest.annotations.base import Annotated, Annotations

_CIRCLE_CORNERS = 64


def read(content: Any, stem: str) -> Annotations | None:
    """Return None if the JSON is of another kind."""
    if not isinstance(content, dict) or not {"shapes", "imageWidth", "imageHeight"} <= content.keys():
        return None
    shapes = []
    for shape in content["shapes"]:
        label = BACKGROUND if shape["label"] == "_background_" else str(shape["label"])
        corners = _corners(shape.get("shape_type") or "polygon", np.array(shape["points"], float))
        if len(corners) >= 3:
            shapes.append(Shape(label, corners.flatten().tolist()))
    size = (int(content["imageWidth"]), int(content["imageHeight"]))
    return Annotations("LabelMe", [Annotated(stem, shapes, size, unused=len(content["shapes"]) - len(shapes))])


def _corners(kind: str, points: np.ndarray) -> np.ndarray:
    if kind == "rectangle":
        (left, top), (right, bottom) = points.min(0), points.max(0)
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if kind == "circle":
        center, on_the_edge = points
        angles = np.linspace(0, 2 * math.pi, _CIRCLE_CORNERS, endpoint=False)
        return center + math.dist(center, on_the_edge) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    if kind == "mask":
        raise ValueError("it has a painted mask. Export those as PNG files")
    return points if kind == "polygon" else points[:0]
