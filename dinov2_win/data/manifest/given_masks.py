"""Masks that the user names, and those that lie beside a source instead of in it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.specs import is_pattern, locate, sources_of
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import ANNOTATION_EXTENSIONS, extension
from dinov2_win.data.manifest.annotations.pairing import annotations_at, with_annotations
from dinov2_win.data.manifest.filters import matching
from dinov2_win.data.manifest.manifest import NO_MASK, Manifest
from dinov2_win.data.manifest.mask_names import ImageIndex, names_a_mask, names_images, place_of, stem_of
from dinov2_win.data.manifest.masks import Pairs, assign_masks, look_like_masks
from dinov2_win.data.manifest.sources import list_source
from dinov2_win.errors import UserError
from dinov2_win.system import files

_LEVELS_UP = 2  # at which a folder such as `images` may lie, as in `images/train`
_MOST_SIBLINGS = 8


def with_masks(manifest: Manifest, text: str, masks_text: str, settings: Data) -> Manifest:
    """Return the manifest of `text` with the masks of `masks_text`: sources or patterns. By default, look nearby."""
    has_masks = (manifest.masks != NO_MASK).any() or _asks_which(manifest)
    if has_masks and (not masks_text or _has_shapes(manifest)):
        return manifest
    given = sources_of(masks_text) if masks_text else []
    patterns = list(filter(is_pattern, given))
    places = [source for source in given if source not in patterns]
    is_own = _is_a_mask(manifest)
    if not places and not is_own.any():
        places = [files.plain(folder) for path in locate(text) for folder in _sibling_folders(path)]

    # All that was found by itself is forgotten.
    manifest.masks[:] = NO_MASK
    manifest.left_out[is_own] = reasons.UNUSED_MASK
    manifest.questions = [question for question in manifest.questions if question.column not in ("mask", "file")]
    manifest.origins.pop("mask", None)
    own_count = len(manifest.files)
    parts = {place: part for place in places if (part := _list_masks(place, text, settings, bool(masks_text)))}
    prefixes = [f"../{locate(place)[0].name}/" for place in parts]  # A mask must not get its image's name.
    whole = Manifest.join([manifest, *parts.values()], ["", *prefixes])
    whole.files.description = manifest.files.description

    locations = whole.files.plain_locations()
    is_candidate = _is_a_mask(whole) & (np.arange(len(whole.files)) >= (own_count if parts else 0))
    if patterns:
        matches = matching(whole.files, patterns, by_location=True)
        is_candidate = matches & (is_candidate if (matches & is_candidate).any() else whole.is_used)
    candidates = {row: locations[row] for row in np.flatnonzero(is_candidate).tolist()}
    whole.leave_out(np.flatnonzero(np.isin(locations[:own_count], list(candidates.values()))), reasons.UNUSED_MASK)

    index = ImageIndex({row: locations[row] for row in np.flatnonzero(whole.is_used).tolist()})
    pairs: Pairs = {}
    for source in np.unique(whole.sources[is_candidate]):
        pairs |= index.pair({row: own for row, own in candidates.items() if whole.sources[row] == source}, is_sure=True)
    assign_masks(whole, pairs)
    if parts:  # A folder of masks may lie inside the data's.
        in_use = [locations[row] for row in whole.masks[whole.masks >= own_count].tolist()]
        whole.left_out[np.flatnonzero(np.isin(locations[:own_count], in_use))] = reasons.LISTED_TWICE
    return whole


def may_have_masks(manifest: Manifest, text: str) -> bool:
    """Return whether `with_masks` would have anything to look at."""
    return bool(_is_a_mask(manifest).any()) or any(any(_sibling_folders(path)) for path in locate(text))


def with_shapes(manifest: Manifest, text: str, masks_text: str) -> Manifest:
    """Return the manifest with the annotations of `masks_text`, or else with any among its files or beside `images`."""
    if masks_text:
        places = [path for source in sources_of(masks_text) if not is_pattern(source) for path in locate(source)]
        return with_annotations(manifest, annotations_at(places))
    folders = [own for path in locate(text) for own in [path, *path.parents][:_LEVELS_UP] if names_images(own.name)]
    beside = [folder.parent / name for folder in folders for name in ("labels", "annotations")]
    return with_annotations(manifest, manifest.annotations | annotations_at(filter(Path.is_dir, beside)))


def require_masks(manifest: Manifest, masks_text: str) -> None:
    """Refuse a dataset in which no image has a mask."""
    manifest.require("mask")
    if (manifest.masks[manifest.is_used] == NO_MASK).all():
        raise UserError(
            f"No image of {manifest.files.description} has a mask in {masks_text or 'its own or a sibling folder'}. "
            f"That of {manifest.files.name(int(manifest.is_used.argmax()))} would have the same name, perhaps with a "
            "suffix such as _mask, and any extension. For other names, list both in a table (--mask-column). "
            "Polygons of COCO, YOLO and LabelMe are read too, but not their boxes."
        )


def _has_shapes(manifest: Manifest) -> bool:
    masks = manifest.masks[manifest.masks >= 0]
    return len(masks) > 0 and extension(manifest.files.name(int(masks[0]))) in ANNOTATION_EXTENSIONS


def _asks_which(manifest: Manifest) -> bool:
    return any(question.column == "mask" for question in manifest.questions)


def _is_a_mask(manifest: Manifest) -> np.ndarray:
    return (manifest.left_out == reasons.MASK) | (manifest.left_out == reasons.UNUSED_MASK)


def _list_masks(place: str, text: str, settings: Data, is_given: bool) -> Manifest | None:
    """Return a source's files as masks. Where masks lie among images, only the masks count."""
    try:
        listed, _ = list_source(place, dataclasses.replace(settings, skip_masks=True))
    except UserError:
        if is_given:
            raise
        return None
    is_mask = _is_a_mask(listed)
    rows = np.flatnonzero(is_mask if is_mask.any() or locate(place)[0] in locate(text) else listed.is_used)
    if not is_given and not look_like_masks(listed.files, rows.tolist(), strictly=not names_a_mask(place)):
        return None
    masks = Manifest.of(listed.files.take(rows))
    masks.left_out[:] = reasons.UNUSED_MASK
    return masks


def _sibling_folders(path: Path) -> Iterator[Path]:
    """Yield `annotations/train` for `images/train`, and `train_masks` for `train` or `train_images`.

    Beside such a folder, others may hold a second kind of masks under any name. They are yielded too.
    """
    for folder in [path, *path.parents][:_LEVELS_UP] if path.is_dir() else []:
        try:
            siblings = [own for own in sorted(folder.parent.iterdir()) if own != folder]
        except OSError:
            continue
        siblings = [own for own in siblings if (own / path.relative_to(folder)).is_dir()]
        named = [own for own in siblings if names_a_mask(own.name) and place_of(own.name) == place_of(folder.name)]
        if named and names_images(folder.name) and not place_of(folder.name) and len(siblings) <= _MOST_SIBLINGS:
            named += [
                own for own in siblings if own not in named and _has_namesakes(own / path.relative_to(folder), path)
            ]
        yield from (own / path.relative_to(folder) for own in named)


def _has_namesakes(folder: Path, images: Path) -> bool:
    first, second = ({stem_of(file.name).short for file in own.glob("*.*")} for own in (folder, images))
    return bool(first & second)
