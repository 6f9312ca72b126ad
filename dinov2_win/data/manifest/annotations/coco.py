"""COCO's JSON: one file for many images, with polygons or runs of pixels."""

from collections import Counter, defaultdict
from typing import Any

from dinov2_win.data.images.drawings import Shape
from dinov2_win.data.manifest.annotations.base import Annotated, Annotations


def read(content: Any) -> Annotations | None:
    """Return None if the JSON is of another kind."""
    if not isinstance(content, dict) or not {"images", "annotations", "categories"} <= content.keys():
        return None
    names = {own["id"]: str(own["name"]) for own in content["categories"]}
    sizes = {own["id"]: (int(own["width"]), int(own["height"])) for own in content["images"]}
    shapes: dict[Any, list[Shape]] = defaultdict(list)
    unused: Counter[Any] = Counter()
    for annotation in content["annotations"]:
        image = annotation["image_id"]
        own = _shapes_of(annotation.get("segmentation"), names[annotation["category_id"]], sizes[image])
        shapes[image] += own
        unused[image] += not own
    file_names = {own["id"]: own["file_name"] for own in content["images"]}
    images = [Annotated(name, shapes[key], sizes[key], unused[key]) for key, name in file_names.items()]
    return Annotations("COCO", images, [names[key] for key in sorted(names)])


def _shapes_of(segmentation: Any, label: str, size: tuple[int, int]) -> list[Shape]:
    if not isinstance(segmentation, dict):
        return [Shape(label, list(map(float, points))) for points in segmentation or () if len(points) >= 6]
    counts = segmentation["counts"]
    runs = _unpack_runs(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError(f"the runs of a {label} do not cover its image")
    return [Shape(label, runs=runs)]


def _unpack_runs(text: str) -> list[int]:
    """Each character has five bits of a signed number, and one that says whether more follow.

    From the fourth on, a number is the difference from the run two before it.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 0b11111) << shift
        shift += 5
        if not bits & 0b100000:
            value -= (1 << shift) if bits & 0b10000 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
