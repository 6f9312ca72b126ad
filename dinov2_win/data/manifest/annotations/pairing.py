"""Finding the annotation file of each image, and later its shapes."""

import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import numpy as np

from dinov2_win.data.datasets.dataset import Listing, as_plain_location
from dinov2_win.data.images.drawings import BACKGROUND, UNLABELED_AREA, Drawing, Shape
from dinov2_win.data.images.formats import read_header
from dinov2_win.data.images.image_ref import READ_ERRORS, ImageRef, UnreadableImage, open_image_bytes
from dinov2_win.data.images.label_masks import MAX_CLASSES, NO_DATA, Legend
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import ANNOTATION_EXTENSIONS, extension
from dinov2_win.data.manifest.annotations import coco, labelme, yolo
from dinov2_win.data.manifest.annotations.base import Annotated, Annotations
from dinov2_win.data.manifest.layout import split_in_name, split_in_path
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NO_MASK, Manifest, Question
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker
from dinov2_win.system.text import counted, decode_text

log = logging.getLogger(__name__)

_MOST_BYTES = 1 << 30

T = TypeVar("T")
_Fit = tuple[int, ...]  # A greater one is better.


class _Pair(NamedTuple):
    location: str  # of an annotation file
    image: Annotated


class _AnnotationFiles(Listing):
    def __init__(self, refs: Mapping[str, ImageRef]) -> None:
        super().__init__("annotations", Path(), (f"../{PurePosixPath(location).name}" for location in refs))
        self._locations = list(refs)
        self._refs = list(refs.values())

    def ref(self, index: int) -> ImageRef:
        return self._refs[index]

    def location(self, index: int) -> str:
        return self._locations[index]

    def plain_locations(self) -> list[str]:
        return self._locations


def annotations_in(listing: Listing) -> dict[str, ImageRef]:
    """Return the files of a source that may be annotations, by their locations."""
    names = [name for name, reason in listing.others.items() if reason == reasons.NOT_AN_IMAGE]
    root = as_plain_location(listing.root).rstrip("/")
    return {
        f"{root}/{name}": listing.ref_of_other(name)
        for name in sorted(names)
        if extension(name) in ANNOTATION_EXTENSIONS
    }


def annotations_at(paths: Iterable[Path]) -> dict[str, ImageRef]:
    """Return the same of some files, and of whatever lies below some folders."""
    found = (own for path in paths for own in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    return {
        as_plain_location(own): ImageRef(str(own), str(own))
        for own in found
        if extension(own.name) in ANNOTATION_EXTENSIONS
    }


def with_annotations(manifest: Manifest, candidates: Mapping[str, ImageRef]) -> Manifest:
    """Return the manifest with those of the `candidates` that mark areas on its images, if it has no other masks."""
    if not candidates or (manifest.masks != NO_MASK).any():
        return manifest
    ticker = Ticker("Reading annotations", "files", len(candidates))
    contents = {}
    for location, ref in candidates.items():
        ticker.advance()
        if content := read_annotations(ref, location):
            contents[location] = content
    pairs = _pair(manifest, {location: own for location, own in contents.items() if not own.fault})
    if unused := sum(pair.image.unused for pair in pairs.values()):
        log.warning("Ignoring %s that mark no area, such as points and boxes.", counted(unused, "annotation"))
    if not any(pair.image.shapes for pair in pairs.values()):
        return manifest
    used = sorted({pair.location for pair in pairs.values()})
    formats = sorted({contents[location].format for location in used})
    if yolo.FORMAT in formats:
        _refuse_faulty_files(manifest, contents, pairs)

    own = Manifest.of(_AnnotationFiles({location: candidates[location] for location in used}))
    own.left_out[:] = reasons.MASK
    whole = Manifest.join([manifest, own])
    whole.files.description = manifest.files.description
    rows = {location: row for row, location in enumerate(used, start=len(manifest.files))}
    whole.others = [other for other in whole.others if as_plain_location(other.location) not in rows]
    whole.masks[list(pairs)] = [rows[pair.location] for pair in pairs.values()]
    whole.note("mask", Origin(f"the shapes in {counted(len(used), 'file')} of {' and '.join(formats)}"))
    if formats == [yolo.FORMAT]:  # It needs no file for an image that has only background.
        whole.masks[whole.is_used & (whole.masks == NO_MASK)] = EMPTY_MASK
    _take_splits_from_names(whole, pairs, contents)
    _settle_images_without_shapes(whole, pairs)
    return whole


def _refuse_faulty_files(manifest: Manifest, contents: Mapping[str, Annotations], pairs: Mapping[int, _Pair]) -> None:
    """An image whose only file is faulty would pass for background. Other faulty files may be any text."""
    faulty = {location: content for location, content in contents.items() if content.fault}
    scratch = dataclasses.replace(manifest, questions=[])  # Doubts about those files are not put to the user.
    for row, pair in _pair(scratch, faulty).items():
        if row not in pairs:
            raise _unusable(pair.location, faulty[pair.location].fault)


def _settle_images_without_shapes(manifest: Manifest, pairs: Mapping[int, _Pair]) -> None:
    """These are all background, unless they have boxes or points, or nobody has drawn on any of their split."""
    rows = np.arange(len(manifest.files))
    is_drawn = np.isin(rows, [row for row, pair in pairs.items() if pair.image.shapes])
    has_objects = np.isin(rows, [row for row, pair in pairs.items() if pair.image.unused])
    is_bare = (manifest.masks != NO_MASK) & ~is_drawn
    is_unknown = is_bare & (has_objects | ~np.isin(manifest.splits, manifest.splits[is_drawn]))
    manifest.masks[is_unknown] = NO_MASK

    def warn(which: np.ndarray, meaning: str) -> None:
        if which.any():
            example = manifest.files.name(int(which.argmax()))
            log.warning("Taking %s without a shape, such as %s, %s.", counted(which.sum(), "image"), example, meaning)

    warn(is_unknown, "for unlabeled: they have boxes or points, or their whole split has no shape")
    warn(is_bare & ~is_unknown, "for all background. Leave out any that are not annotated yet")


def read_annotations(ref: ImageRef, location: str) -> Annotations | None:
    """Return what a file holds, or None if it is in none of the formats."""
    path = Path(location)
    try:
        with open_image_bytes(ref) as file:
            raw = file.read(_MOST_BYTES + 1)
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {location}: {error}.") from error
    if len(raw) > _MOST_BYTES:
        raise UserError(f"{location} is over the limit of {_MOST_BYTES >> 30} GiB for annotations. Split it.")
    text = decode_text(raw)
    if extension(path.name) == "txt":
        return yolo.read(text, path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        log.warning("Passing over %s, which is not valid JSON: %s.", location, error)
        return None
    try:
        return coco.read(content) or labelme.read(content, path.stem)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise _unusable(location, problem) from error


def _unusable(location: str, problem: object) -> UserError:
    return UserError(f"Cannot use the annotations in {location}: {problem}.")


def draw_masks(manifest: Manifest, rows: Sequence[int], channels: int) -> tuple[dict[int, Drawing], Legend]:
    """Return the drawing of each of these `rows`, whose masks are annotation files, and the legend of all."""
    files = manifest.files
    contents = {}
    for mask in np.unique(manifest.masks[rows]).tolist():
        content = read_annotations(files.ref(mask), files.location(mask))
        if content is None or content.fault:
            raise _unusable(files.location(mask), content.fault if content else "it is not of COCO, YOLO or LabelMe")
        contents[mask] = content
    by_stem = {mask: _by_stem(content.images) for mask, content in contents.items()}
    annotated = {}
    for row in rows:
        location = as_plain_location(files.location(row))
        of_file = by_stem[int(manifest.masks[row])]
        named = of_file.get(_stem(location)) or next(iter(of_file.values()) if len(of_file) == 1 else iter(()), [])
        if not named:
            raise UserError(f"{files.location(int(manifest.masks[row]))} says nothing of {location}.")
        annotated[row] = max(named, key=lambda image: _shared_ending(image.file, location))

    drawn = {shape.label for image in annotated.values() for shape in image.shapes} - {BACKGROUND, UNLABELED_AREA}
    declared = [name for content in contents.values() for name in content.classes]
    names = [BACKGROUND, *dict.fromkeys(name for name in [*declared, *sorted(drawn)] if name in drawn)]
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(f"The annotations have {len(names) - 1} classes, and need from 1 to {MAX_CLASSES - 1}.")
    codes = {name: code for code, name in enumerate(names)} | {UNLABELED_AREA: NO_DATA}
    drawings = {row: _drawing(image, codes, files.ref(row), channels) for row, image in annotated.items()}
    return drawings, Legend(list(range(len(names))), titles=names)


def _drawing(image: Annotated, codes: Mapping[str, int], ref: ImageRef, channels: int) -> Drawing:
    if image.size:
        return Drawing(*image.size, [(codes[shape.label], shape) for shape in image.shapes])
    try:
        size = read_header(ref, channels)[:2]
    except UnreadableImage:  # It is reported when it is needed.
        size = (1, 1)
    shapes = [Shape(own.label, (np.reshape(own.points, (-1, 2)) * size).flatten().tolist()) for own in image.shapes]
    return Drawing(*size, [(codes[shape.label], shape) for shape in shapes])


def _pair(manifest: Manifest, contents: Mapping[str, Annotations]) -> dict[int, _Pair]:
    """Return the file that speaks of each image. Names recur between folders, so each must suit the other best."""
    locations = manifest.files.plain_locations()
    namesakes = defaultdict(list)
    for row in np.flatnonzero(manifest.is_used).tolist():
        namesakes[_stem(locations[row])].append(row)

    def ask(text: str) -> None:
        manifest.questions.append(Question("mask", text))

    speakers: dict[int, dict[str, _Fit]] = defaultdict(dict)
    annotated: dict[tuple[int, str], Annotated] = {}
    for location, content in contents.items():
        for image in content.images:
            rows = namesakes.get(_stem(image.file, is_stem=content.format != "COCO"), ())
            fits = {row: fit for row in rows if (fit := _fit(location, image.file, locations[row]))}
            best = _best_of(fits)
            if len(best) > 1:
                ask(
                    f"{location} could mean {locations[best[0]]} or {locations[best[1]]}. Leave one out with --exclude."
                )
            if best:
                speakers[best[0]][location] = fits[best[0]]
                annotated[best[0], location] = image

    pairs = {}
    for row in sorted(speakers):
        location, *others = _best_of(speakers[row])
        pairs[row] = _Pair(location, annotated[row, location])
        if others:
            ask(f"{locations[row]} is annotated in both {location} and {others[0]}. Name the right ones with --masks.")
    return pairs


def _best_of(fits: Mapping[T, _Fit]) -> list[T]:
    best = max(fits.values(), default=None)
    return [candidate for candidate, fit in fits.items() if fit == best]


def _fit(annotation: str, file: str, image: str) -> _Fit | None:
    """Return how well an annotation file, which names `file`, suits an image. None means not at all."""
    common = _shared_parts(PurePosixPath(annotation).parent.parts, PurePosixPath(image).parent.parts)
    own, images = (PurePosixPath(*PurePosixPath(path).parts[common:]) for path in (annotation, image))
    own_split = split_in_path(str(own.parent)) or split_in_name(own.stem)
    shared_folders = len(set(own.parent.parts) & set(images.parent.parts))
    images_split = split_in_path(str(images.parent))
    is_of_the_split = own_split == images_split
    if own_split and images_split and not is_of_the_split:
        return None
    return _shared_ending(file, image), common, is_of_the_split, shared_folders, "keypoints" not in own.name


def _take_splits_from_names(
    manifest: Manifest, pairs: Mapping[int, _Pair], contents: Mapping[str, Annotations]
) -> None:
    """`train.json` beside `val.json` are splits, unless the folders have others."""
    splits = {row: split_in_name(Path(own).stem) for row, (own, _) in pairs.items() if contents[own].format == "COCO"}
    if len(set(splits.values())) > 1 and all(splits.values()) and not manifest.splits.any():
        manifest.splits[list(splits)] = list(splits.values())
        manifest.note("split", Origin("the names of the annotation files"))


def _by_stem(images: Iterable[Annotated]) -> dict[str, list[Annotated]]:
    by_stem = defaultdict(list)
    for image in images:
        by_stem[_stem(image.file)].append(image)
    return by_stem


def _stem(file: str, is_stem: bool = False) -> str:
    return (file if is_stem else PurePosixPath(file.replace("\\", "/")).stem).casefold()


def _shared_ending(first: str, second: str) -> int:
    """Return in how many of their last parts two paths agree."""
    return _shared_parts(*(path.replace("\\", "/").casefold().split("/")[::-1] for path in (first, second)))


def _shared_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """Return in how many parts two paths agree, from their beginning."""
    for count, (own, other) in enumerate(zip(first, second)):
        if own != other:
            return count
    return min(len(first), len(second))
