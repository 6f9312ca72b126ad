"""YOLO's text: one file for each image, with a line `class x y x y ...` for each polygon, in shares of its size."""

import contextlib
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from dinov2_win.data.images.drawings import Shape
from dinov2_win.data.manifest.annotations.base import Annotated, Annotations
from dinov2_win.errors import UserError
from dinov2_win.system.text import read_text

FORMAT = "YOLO"

_LINE = re.compile(r"\d+(\s+-?\d*\.?\d+(e-?\d+)?){4,}")
_LEVELS_UP = 3  # at which the names of the classes may lie, as for `labels/train/1.txt`
_FARTHEST_SHARE = 1.5  # A corner may lie a little outside its image.
_MOST_BYTES = 1 << 20


class _Dataset(NamedTuple):
    names: Mapping[int, str]  # of its classes
    has_poses: bool = False  # whose lines look like those of polygons


def read(text: str, path: Path) -> Annotations:
    """Return what the text says of the image with the same name, or else its first faulty line."""
    dataset = _dataset_around(path.parent)
    lines = {place: line.strip() for place, line in enumerate(text.splitlines(), start=1) if line.strip()}
    shapes = []
    for place, line in lines.items():
        if not _LINE.fullmatch(line):
            return _with_fault(path, f"line {place} is not a class with the corners of a polygon")
        number, *coordinates = line.split()
        if len(coordinates) >= 6 and not dataset.has_poses:  # Four are a detector's box.
            points = list(map(float, coordinates[: len(coordinates) // 2 * 2]))  # An odd one is a confidence.
            if max(points) > _FARTHEST_SHARE:
                return _with_fault(path, f"the corners in line {place} are not shares of the image's size")
            shapes.append(Shape(dataset.names.get(int(number), number), points))
    classes = [dataset.names[number] for number in sorted(dataset.names)]
    return Annotations(FORMAT, [Annotated(path.stem, shapes, None, unused=len(lines) - len(shapes))], classes)


def _with_fault(path: Path, fault: str) -> Annotations:
    return Annotations(FORMAT, [Annotated(path.stem, [], None)], fault=fault)


@functools.lru_cache(maxsize=16)
def _dataset_around(folder: Path) -> _Dataset:
    """Read the dataset's YAML file, or `classes.txt`. Without either, classes go by their numbers."""
    for place in [folder, *folder.parents][:_LEVELS_UP]:
        for path in sorted(place.glob("*.y*ml")):
            with contextlib.suppress(UserError, yaml.YAMLError, KeyError, TypeError, ValueError):
                content = yaml.load(read_text(path, _MOST_BYTES, "a list"), yaml.BaseLoader)
                names = content["names"]
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                names = {int(number): name for number, name in pairs if isinstance(name, str)}
                return _Dataset(names, has_poses="kpt_shape" in content)
        with contextlib.suppress(UserError):
            names = read_text(place / "classes.txt", _MOST_BYTES, "a list").strip().splitlines()
            return _Dataset(dict(enumerate(names)))
    return _Dataset({})
