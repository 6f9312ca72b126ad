"""Telling masks from images. A name raises the suspicion, and a look at a few of the files settles it.

Both are needed: `with_mask` may be a class of faces, and `7.png` beside `7.jpg` may be a mask.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.formats import read_header, read_image
from dinov2_win.data.images.image_ref import READ_ERRORS, ImageRef
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import extension, folder_of
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NO_MASK, Manifest, Question
from dinov2_win.data.manifest.mask_names import (
    ImageIndex,
    mask_words,
    names_a_mask,
    names_images,
    names_no_defect,
    place_of,
    stem_of,
)
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.data.manifest.scan import size_of

Pairs = dict[int, int]  # the image's row by the mask's

_LOSSLESS = {"png", "tif", "tiff", "bmp", "gif", "pgm", "pbm"}
_INSTANCES_OR_PREVIEWS = re.compile(r"instanceids|segmentationobject|color|classaug")
_FILES_LOOKED_AT = 5  # of each kind
_MOST_UNNAMED_KINDS = 24
_LARGEST_LOOKED_AT = 30_000_000  # pixels; of a larger file, a part is read if its format allows


class _Kind(NamedTuple):
    """What files have in common if one program wrote them for one purpose."""

    folder: str  # its words for masks, or if there are none, its whole path
    suffix: str
    extension: str
    is_named: bool  # as masks are


def find_masks(manifest: Manifest) -> None:
    """Leave out the masks among one source's files, and give each image its own."""
    rows = np.flatnonzero(manifest.is_used).tolist()
    names = _without_shared_folder({row: manifest.files.name(row) for row in rows})
    kinds = _suspects(names)
    if not kinds:
        return
    files = manifest.files
    named = {kind: own for kind, own in kinds.items() if kind.is_named and look_like_masks(files, own, strictly=False)}
    unnamed = _unnamed_masks(files, {kind: own for kind, own in kinds.items() if not kind.is_named}, names)
    if not named and not unnamed:
        return

    suspects = named | unnamed
    suspect_rows = {row for own in suspects.values() for row in own}
    images = {row: name for row, name in names.items() if row not in suspect_rows}
    index = ImageIndex(images)
    has_image_folders = any(map(names_images, set(map(folder_of, images.values()))))
    pairs: Pairs = {}
    for kind, own in suspects.items():
        own_pairs = index.pair({row: names[row] for row in own})
        if kind.is_named:
            if not own_pairs and not (has_image_folders and kind.folder):  # One image's instances have other names.
                continue
        elif 2 * len(own_pairs) < len(own) or look_like_masks(files, list(own_pairs.values()), strictly=True):
            continue
        elif not has_image_folders and not _lie_together(names, own_pairs):
            manifest.questions.append(_image_or_mask(files, *next(iter(own_pairs.items()))))
            continue
        manifest.leave_out(np.array(own), reasons.UNUSED_MASK)
        pairs |= own_pairs
    assign_masks(manifest, pairs)


def assign_masks(manifest: Manifest, pairs: Pairs) -> None:
    """Give images their masks. If one has two, neither is taken until the user has chosen."""
    files = manifest.files
    masks_by_image = defaultdict(list)
    for mask, image in pairs.items():
        if manifest.masks[image] == NO_MASK:
            masks_by_image[image].append(mask)
    for image, masks in masks_by_image.items():
        if len(masks) > 1:
            masks[:] = [row for row in masks if not _INSTANCES_OR_PREVIEWS.search(mask_words(files.name(row)))] or masks
        if len(masks) > 1:
            manifest.questions.append(_which_mask(files, image, masks))
            return

    images = list(masks_by_image)
    masks = [own[0] for own in masks_by_image.values()]
    manifest.masks[images] = masks
    manifest.left_out[masks] = reasons.MASK
    if masks:
        manifest.note("mask", Origin(f"files such as {files.name(masks[0])}, for {files.name(images[0])}"))
        _give_empty_masks(manifest)


def _lie_together(names: Mapping[int, str], pairs: Pairs) -> bool:
    return all(folder_of(names[mask]) == folder_of(names[image]) for mask, image in pairs.items())


def _give_empty_masks(manifest: Manifest) -> None:
    """In a dataset of defects, such as MVTec's, the images in a folder such as `good` have no mask to draw."""
    rows = np.flatnonzero(manifest.is_used & (manifest.masks == NO_MASK)).tolist()
    folders = {row: posixpath.basename(folder_of(manifest.files.name(row))) for row in rows}
    if sound := [row for row in rows if names_no_defect(folders[row])]:
        manifest.masks[sound] = EMPTY_MASK
        manifest.note("mask", Origin(f"the folder {folders[sound[0]]}, whose images have empty ones"))


def _without_shared_folder(names: dict[int, str]) -> dict[int, str]:
    shared = posixpath.commonpath({f"/{folder_of(name)}" for name in names.values()} or {"/"}).strip("/")
    return {row: name[len(shared) + 1 :] for row, name in names.items()} if shared else names


def _suspects(names: Mapping[int, str]) -> dict[_Kind, list[int]]:
    """Sort into kinds the files that could be masks: those in a lossless format, and any in a folder of masks."""
    words_by_folder = {folder: mask_words(folder) for folder in set(map(folder_of, names.values()))}
    kinds = defaultdict(list)
    for row, name in names.items():
        folder, _, file = name.rpartition("/")
        words = words_by_folder[folder]
        format_name = extension(file)
        if words or format_name in _LOSSLESS or "mask" in file:
            _, short, suffix = stem_of(file)
            if words or names_a_mask(suffix):
                kinds[_Kind(words, mask_words(suffix), format_name, is_named=True)].append(row)
            elif format_name in _LOSSLESS:
                has_own_folder = suffix and short in place_of(folder)  # as `IMD7/IMD7_lesion/IMD7_lesion.bmp` has
                kinds[_Kind("" if has_own_folder else folder, suffix, format_name, is_named=False)].append(row)
    return kinds


def _unnamed_masks(files: Dataset, kinds: dict[_Kind, list[int]], names: Mapping[int, str]) -> dict[_Kind, list[int]]:
    """Return the kinds that look like masks, among those whose files have namesakes of another kind."""
    kinds = {kind: own for kind, own in kinds.items() if 1 < len(own) < len(names) and not names_images(kind.folder)}
    if not kinds:
        return {}
    uses = Counter(stem_of(name).short for name in names.values())
    kinds = {kind: own for kind, own in kinds.items() if any(uses[stem_of(names[row]).short] > 1 for row in _some(own))}
    largest_first = sorted(kinds, key=lambda kind: -len(kinds[kind]))
    # A thousand class folders that each have a `1.png` are not all looked into, unless one has turned out to be masks.
    found: dict[_Kind, list[int]] = {}
    for position, kind in enumerate(largest_first):
        if position >= _MOST_UNNAMED_KINDS and not found:
            break
        if look_like_masks(files, kinds[kind], strictly=True):
            found[kind] = kinds[kind]
    return found


def look_like_masks(files: Dataset, rows: Sequence[int], strictly: bool) -> bool:
    """Return whether most of a few files are made of even areas. A name that says so makes up for some unevenness."""
    some = _some(rows)
    photos = 0
    for row in some:
        try:
            photos += not _is_even(files.ref(row), strictly)
        except READ_ERRORS:
            photos += strictly
        if 2 * photos >= len(some):
            return False
    return True


def _is_even(ref: ImageRef, strictly: bool) -> bool:
    header = read_header(ref, channels=3)
    pixels = header.width * header.height
    if ref.name.lower().endswith(".png") and size_of(ref) > max(pixels // 2, 1 << 16):
        return False  # It need not be decoded, since a mask packs far better.
    if pixels > _LARGEST_LOOKED_AT:
        return not strictly
    values = np.nan_to_num(read_image(ref, 3, Data.max_pixels).values)
    values = values[:: max(len(values) // 64, 1)]  # [some rows, W, C]
    even_share = (values[:, 1:] == values[:, :-1]).all(axis=2).mean() if header.width > 1 else 0
    if strictly:
        return even_share >= 0.8
    is_black_and_white = ((values < 32) | (values > 223)).mean() > 0.9 and values.dtype == np.uint8
    return even_share >= 0.5 or is_black_and_white or len(np.unique(values)) <= 32


def _some(rows: Sequence[int]) -> list[int]:
    return list(rows[:: max(len(rows) // _FILES_LOOKED_AT, 1)][:_FILES_LOOKED_AT])


def _image_or_mask(files: Dataset, mask: int, image: int) -> Question:
    folder = folder_of(files.name(mask))
    return Question(
        "file",
        f"In {files.description}, files such as {files.name(mask)} could be images, or the masks of those such as "
        f"{files.name(image)}. If they are images, set data.skip_masks=false. If they are masks, pass --exclude "
        f'"{folder}", and for segmentation give that folder as --masks.',
    )


def _which_mask(files: Dataset, image: int, masks: list[int]) -> Question:
    names = [files.name(row) for row in masks]
    choices = " or ".join(f'--masks "{pattern}"' for pattern in _patterns(names))
    return Question(
        "mask",
        f"{files.name(image)} has {len(names)} masks: {' and '.join(names)}. Choose one kind, as with {choices}, or "
        "give its folder. With two datasets the flags are --train-masks and --val-masks.",
    )


def _patterns(names: list[str]) -> Iterator[str]:
    """Yield a pattern for each name, from the first folder or else the ending in which they differ."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 (It may end within a file's name.)
    for name in names:
        rest = name[shared.rfind("/") + 1 :]
        if "/" in rest:
            yield f"*/{rest.partition('/')[0]}/*"
        else:
            yield f"*{name[max(map(shared.rfind, '_-.')) :]}"
