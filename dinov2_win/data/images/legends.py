"""Finding the classes in a dataset's masks, which different tools and careless saving have often blurred."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.images.label_masks import (
    COLOR,
    EMPTY,
    IGNORED,
    MAX_CLASSES,
    NO_DATA,
    CodedMask,
    Legend,
    colors_of,
    read_mask,
)
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

_MOST_CODES = 20_000  # with the blends of soft edges
_SOLID_SHARE = 0.2  # of a class's pixels, at least, have the same value to their right and below
_STRAY_SHARE = 1e-3  # of all pixels
_STRAY_PIXELS_AMONG_INDICES = 20
_HIGHEST_INDEX = 200  # Soft edges between black and white go higher.
_SOFT_FROM = 12  # values that form no areas
_MOST_IN_EDGES = 0.25  # of all pixels
_LEAST_CONTRAST = 24  # between the values of two classes that have blurred


class _Census:
    """What has been seen of each code."""

    def __init__(self) -> None:
        self.pixels: Counter[int] = Counter()
        self.solid_pixels: Counter[int] = Counter()
        self.indices: dict[int, set[int | None]] = defaultdict(set)  # in the palettes; None is a file without one
        self.combinations: set[frozenset[int]] = set()  # of the codes in one file, if they are few

    def add(self, mask: CodedMask) -> None:
        codes = mask.codes
        corner = codes[:-1, :-1]
        is_solid = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:])
        solid, others = (np.unique(values, return_counts=True) for values in (corner[is_solid], codes))
        self.solid_pixels.update(dict(zip(*(array.tolist() for array in solid), strict=True)))
        own = dict(zip(*(array.tolist() for array in others), strict=True))
        self.pixels.update(own)
        for code in own:
            self.indices[code].add(mask.palette_indices.get(code))
        if len(own) <= 4:
            self.combinations.add(frozenset(own))


def read_legend(masks: Iterable[ImageRef], settings: Data) -> Legend:
    """Find the classes in `masks`. Those that cannot be read are reported when they are needed."""
    census, failure = _take_census(masks, settings)
    codes = set(census.pixels) - {NO_DATA}
    aliases = _same_indices(census, codes, settings)
    aliases |= _blurred(census, codes - aliases.keys())
    if settings.ignore_label is None:
        aliases |= _one_object(census, codes - aliases.keys())
    codes -= aliases.keys()
    if NO_DATA in census.pixels and len(codes) == 1 and 0 not in codes:
        log.warning("The masks have one class beside no-data, which therefore counts as the background.")
        aliases[NO_DATA] = 0
        codes.add(0)

    only_indices = {code: next(iter(census.indices[code])) for code in codes if len(census.indices[code]) == 1}
    index_of = {code: index for code, index in only_indices.items() if index is not None}
    has_one_palette = len(set(index_of.values())) == len(codes)
    names = index_of if has_one_palette else {code: code for code in codes}
    ignored = _usual_ignored(set(names.values())) if settings.ignore_label is None else settings.ignore_label
    ordered = sorted((code for code in codes if names[code] != ignored), key=names.__getitem__)
    if not 2 <= len(ordered) <= MAX_CLASSES:
        problem = f"The masks have {len(ordered)} classes ({_show(ordered)}), and need from 2 to {MAX_CLASSES}."
        raise UserError(f"{problem} {failure}".strip())

    legend = Legend(ordered, [names[code] for code in ordered] if has_one_palette else None, aliases)
    ignoring = f" Pixels of {ignored} are ignored (data.ignore_label)." if ignored in names.values() else ""
    if NO_DATA in census.pixels and NO_DATA not in aliases:
        ignoring += " Pixels without data are ignored."
    log.info("The masks have %d classes: %s.%s", len(ordered), ", ".join(legend.names[:30]), ignoring)
    return legend


def _take_census(masks: Iterable[ImageRef], settings: Data) -> tuple[_Census, str]:
    """Return the census, and a sentence on any mask that could not be read."""
    census = _Census()
    failure = ""
    ticker = Ticker("Reading masks", "files")
    for ref in masks:
        ticker.advance()
        try:
            if ref.name != EMPTY.name:
                census.add(read_mask(ref, settings.max_pixels))
        except UnreadableImage as error:
            failure = f"{ref.name} cannot be read: {error}."
        if len(census.pixels) > _MOST_CODES:
            raise _too_many_values(ref.name)
    return census, failure


def _same_indices(census: _Census, codes: set[int], settings: Data) -> dict[int, int]:
    """Return the colors that stand for the same index as another, if indices are to decide."""
    by_index = defaultdict(list)
    for code in sorted(codes):
        for index in census.indices[code]:
            by_index[index].append(code)
    clashes = {index: own for index, own in by_index.items() if len(own) > 1}
    if None in by_index or not clashes or settings.mask_palette == "color":
        return {}
    if any(len(census.indices[code]) > 1 for code in codes):  # Each file has a palette of just its own colors.
        if settings.mask_palette == "index":
            raise UserError("One color has several indices in the masks' palettes, so set data.mask_palette=color.")
        return {}
    if settings.mask_palette == "auto":
        index, colors = next(iter(clashes.items()))
        raise UserError(
            f"The masks' palettes differ: the index {index} has the colors {_show(colors)}. By their indices there are "
            f"{len(by_index)} classes, and by their colors {len(codes)}. Set data.mask_palette=index, or "
            "data.mask_palette=color."
        )
    return {code: own[0] for own in clashes.values() for code in own[1:]}


def _blurred(census: _Census, codes: set[int]) -> dict[int, int]:
    """Return the nearest class of each value that only soft edges or a few stray pixels have."""
    pixels = census.pixels
    total = sum(pixels[code] for code in codes)
    commonest_first = sorted(codes, key=lambda code: -pixels[code])
    thin = {code for code in commonest_first[2:] if census.solid_pixels[code] < _SOLID_SHARE * pixels[code]}
    # Among indices that count up from 0, even a thin and rare one is a class.
    counted = next(number for number in range(len(codes) + 1) if number not in codes)
    are_indices = counted > 1 and max(codes - {IGNORED}) < _HIGHEST_INDEX
    if not are_indices and len(thin) >= _SOFT_FROM and sum(pixels[code] for code in thin) < _MOST_IN_EDGES * total:
        classes = commonest_first[:1]
        for code in commonest_first[1:]:
            if code not in thin and _distances([code], classes).min() >= _LEAST_CONTRAST:
                classes.append(code)
    else:
        most = _STRAY_PIXELS_AMONG_INDICES if are_indices else _STRAY_SHARE * total
        strays = {code for code in thin if code >= counted and code != IGNORED and pixels[code] < most}
        classes = [code for code in commonest_first if code not in strays]

    others = sorted(codes.difference(classes))
    if len(classes) > MAX_CLASSES + 1:
        raise _too_many_values("all masks")
    if not others:
        return {}
    log.warning(
        "In the masks, %d values (%s) form no areas, and hold %.2g%% of the pixels. They count as the nearest of %s.",
        len(others),
        _show(others),
        100 * sum(pixels[code] for code in others) / total,
        _show(sorted(classes)),
    )
    return {code: classes[nearest] for code, nearest in zip(others, _distances(others, classes).argmin(1), strict=True)}


def _one_object(census: _Census, codes: set[int]) -> dict[int, int]:
    """Some tools write an object as 1, and others as 255. Where 255 is to be ignored, it lies beside 1 in some file."""
    if codes != {0, 1, IGNORED} or any({1, IGNORED} <= own for own in census.combinations):
        return {}
    log.warning("Some masks hold 0 and 1, and others 0 and 255. Both count as one object (data.ignore_label).")
    return {1: IGNORED}


def _usual_ignored(values: set[int]) -> int | None:
    """Among indices, 255 is to be ignored. Among colors it is white, and so it is among evenly spaced grays."""
    steps = np.diff(sorted(values))
    is_white = len(steps) and (max(values) >= COLOR or (steps.min() > 1 and np.ptp(steps) <= 3))
    return None if is_white else IGNORED


def _distances(codes: list[int], classes: list[int]) -> np.ndarray:
    """Return the largest difference in any color, as [codes, classes]."""
    return np.abs(colors_of(codes)[:, None] - colors_of(classes)).max(axis=2)


def _show(codes: list[int]) -> str:
    texts = [f"#{code - COLOR:06x}" if code >= COLOR else str(code) for code in codes[:8]]
    return ", ".join(texts) + (", ..." if len(codes) > 8 else "")


def _too_many_values(up_to: str) -> UserError:
    return UserError(
        f"The masks have over {MAX_CLASSES} different values, up to {up_to}. Each class needs one exact value or "
        "color, which JPEG and smooth resizing do not keep."
    )
