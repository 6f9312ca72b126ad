"""What each reader of an annotation format returns."""

from collections.abc import Sequence
from typing import NamedTuple

from dinov2_win.data.images.drawings import Shape


class Annotated(NamedTuple):
    """What a file says of one image."""

    file: str  # the image's path, or its name without an extension
    shapes: Sequence[Shape]
    size: tuple[int, int] | None  # its width and height; without them, the points are shares of those
    unused: int = 0  # annotations that mark no area, such as points and a detector's boxes


class Annotations(NamedTuple):
    """The content of one annotation file."""

    format: str
    images: Sequence[Annotated]
    classes: Sequence[str] = ()  # in the file's own order, if it has one
    fault: str = ""  # if the file is not in the format after all, which matters only if an image needs it
