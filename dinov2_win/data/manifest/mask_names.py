"""What the names of files say about masks, and which mask goes with which image."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dinov2_win.data.manifest.layout import IMAGE_FOLDERS, split_named

_MASK_WORDS = (
    r"masks?|labels?|annotations?|annots?|anns?|segs?|segmentations?|segmentation(?:class|object)(?:aug)?|trimaps?"
    r"|gt(?:fine|coarse)?|ground[-_ ]?truths?|manual\d?|(?:label|labeltrain|instance)ids"
)
_SPLIT_WORDS = "train|training|val|valid|test"  # which may be joined to the others, as in `trainannot`
_MASK_WORD = re.compile(rf"(?<![a-z])({_SPLIT_WORDS})?({_MASK_WORDS}|(?<=gtfine_)color|(?<=gtcoarse_)color)(?![a-z])")
_IMAGE_WORD = re.compile(rf"(?<![a-z])({_SPLIT_WORDS})?(?:{'|'.join(IMAGE_FOLDERS)}|sat|rgb)(?![a-z])")
_INNER_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?)$")  # as in `7.jpg.png`
_SEPARATORS = re.compile(r"[-_. /\\]+")
_SUFFIX = re.compile(r"(\d(st|nd|rd|th))?[^\W\d]")  # as in `_L` and `_1stHO`
_WITHOUT_DEFECT = {"good", "ok", "normal", "healthy", "negative", "nodefect", "defectfree", "free", "intact"}
_MOST_IMAGES_OF_ONE_NAME = 500  # among which the folders are compared


class Stem(NamedTuple):
    """A file's name without its extension, taken apart."""

    core: str  # without any words for images and masks
    short: str  # the same without its last word, if that could be a suffix such as `_L`
    suffix: str  # the words for masks, or else that last word


def names_a_mask(path: str) -> bool:
    """Return whether a name or a path has any of the usual words for masks."""
    return _MASK_WORD.search(path.lower()) is not None


def names_images(path: str) -> bool:
    """Return whether a name or a path has any of the usual words for images."""
    return _IMAGE_WORD.search(path.lower()) is not None


def names_no_defect(folder: str) -> bool:
    """Return whether a folder is named as those of sound parts are."""
    return re.sub(r"[\W_]", "", folder).lower() in _WITHOUT_DEFECT


def mask_words(path: str) -> str:
    """Return those words, which tell one kind of mask from another."""
    return " ".join(match[2] for match in _MASK_WORD.finditer(path.lower()))


def stem_of(name: str) -> Stem:
    """Take apart the name of the file at the end of a path."""
    file = name.rpartition("/")[2].lower()
    stem = _INNER_EXTENSION.sub("", file.rpartition(".")[0] or file)
    words = _other_words(stem)
    has_suffix = len(words) > 1 and _SUFFIX.match(words[-1])
    suffix = mask_words(stem) or (words[-1] if has_suffix else "")
    return Stem("_".join(words), "_".join(words[:-1] if has_suffix else words), suffix)


@functools.lru_cache(maxsize=4096)
def place_of(folder: str) -> frozenset[str]:
    """Return what a folder shares with its counterpart: {train} for both `train/images` and `annotations/train`."""
    return frozenset(_other_words(folder.lower()))


class ImageIndex:
    """Finds the image that a mask belongs to, among some names by their rows."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._places = {row: place_of(name.rpartition("/")[0]) for row, name in names.items()}
        self._by_core = defaultdict(list)
        self._by_short = defaultdict(list)
        self._by_place_and_core = defaultdict(list)
        for row, name in names.items():
            stem = stem_of(name)
            self._by_core[stem.core].append(row)
            self._by_short[stem.short].append(row)
            self._by_place_and_core[self._places[row], stem.core].append(row)

    def pair(self, masks: Mapping[int, str], is_sure: bool = False) -> dict[int, int]:
        """Return the image's row by the mask's, for masks of one kind. If `is_sure`, their folders may be anywhere."""
        stems = {row: stem_of(name) for row, name in masks.items()}
        places = {row: place_of(name.rpartition("/")[0]) for row, name in masks.items()}
        may_lie_apart = is_sure or len(set(places.values())) == 1

        def by_core(row: int) -> list[int]:
            return self._by_place_and_core.get((places[row], stems[row].core)) or self._by_core.get(stems[row].core, [])

        def by_short(row: int) -> list[int]:
            return self._by_core.get(stems[row].short) or self._by_short.get(stems[row].short, [])

        for candidates_of in (by_core, by_short):  # A kind has its suffix throughout, or not at all.
            images = {
                row: self._nearest(candidates_of(row), places[row], may_lie_apart or stems[row].short in places[row])
                for row in masks
            }
            if pairs := {row: image for row, image in images.items() if image is not None}:
                return pairs
        return {}

    def _nearest(self, rows: list[int], place: frozenset[str], may_lie_apart: bool) -> int | None:
        """Return the one of `rows` whose folder is clearly the most like the mask's."""

        def may_match(own: frozenset[str]) -> bool:
            in_other_splits = any(map(split_named, own - place)) and any(map(split_named, place - own))
            return not in_other_splits and (may_lie_apart or own <= place or place <= own)

        if len(rows) > _MOST_IMAGES_OF_ONE_NAME:
            return None
        ranked = sorted((len(self._places[row] ^ place), row) for row in rows if may_match(self._places[row]))
        is_tie = len(ranked) > 1 and ranked[0][0] == ranked[1][0]
        return None if is_tie or not ranked else ranked[0][1]


def _other_words(text: str) -> list[str]:
    rest = _IMAGE_WORD.sub(r"\1 ", _MASK_WORD.sub(r"\1 ", text))
    return [word for word in _SEPARATORS.split(rest) if word]
