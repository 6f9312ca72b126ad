"""YOLO's text: one file for each image, with a line `class x y x y ...` for each polygon, in shares of its size."""

import contextlib
import functools
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from dinov2_win.data.images.drawings import Shape
from dinov2_win.data.manifest.annotations.base import Annotated, Annotations
from dinov2_win.errors import UserError
from dinov2_win.system.text import read_text

FORMAT = "YOLO"

_LINE = re.compile(r"\d+(\s+-?\d*\.?\d+(e-?\d+)?){4,}")
_LEVELS_UP = 3  # at which the names of the classes may lie, as for `labels/train/1.txt`
_MOST_BYTES = 1 << 20


def read(text: str, path: Path) -> Annotations | None:
    """Return None if the text is of another kind."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not all(map(_LINE.fullmatch, lines)):
        return None
    names = _class_names(path.parent)
    shapes = []
    for number, *coordinates in map(str.split, lines):
        if len(coordinates) >= 6:  # Four are a detector's box.
            points = list(map(float, coordinates[: len(coordinates) // 2 * 2]))  # An odd one is a confidence.
            shapes.append(Shape(names.get(int(number), number), points))
    classes = [names[number] for number in sorted(names)]
    return Annotations(FORMAT, [Annotated(path.stem, shapes, None)], classes, unused=len(lines) - len(shapes))


@functools.lru_cache(maxsize=16)
def _class_names(folder: Path) -> Mapping[int, str]:
    """They are in the dataset's YAML file, or in `classes.txt`. Without either, classes go by their numbers."""
    for place in [folder, *folder.parents][:_LEVELS_UP]:
        for path in sorted(place.glob("*.y*ml")):
            with contextlib.suppress(UserError, yaml.YAMLError, KeyError, TypeError, ValueError):
                names = yaml.load(read_text(path, _MOST_BYTES, "a list"), yaml.BaseLoader)["names"]
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): name for number, name in pairs if isinstance(name, str)}
        with contextlib.suppress(UserError):
            return dict(enumerate(read_text(place / "classes.txt", _MOST_BYTES, "a list").strip().splitlines()))
    return {}
