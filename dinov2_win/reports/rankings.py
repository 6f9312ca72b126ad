"""Ranked lists of images, each of which becomes a table and a gallery."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import ImageOps

from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.inference.collection import Collection
from dinov2_win.reports.image_grids import as_text, image_grid, to_image
from dinov2_win.reports.page import Page
from dinov2_win.reports.samples import Thumbnail, decode_readable

_SHOWN = 24
_SIDE = 150  # of a picture, in pixels


class Entry(NamedTuple):
    """One place in a ranking."""

    rows: Sequence[int]  # of the collection: the images that it is about
    cells: dict[str, object]  # of its table
    caption: str


@dataclass(frozen=True)
class Ranking:
    """A list whose entries are made as they are needed, since there may be one for each of very many images."""

    heading: str
    summary: str  # a sentence for the verdict
    advice: str
    images: Collection
    length: int
    entry: Callable[[int], Entry]
    further_columns: Sequence[str] = ()  # that even an empty table has

    @classmethod
    def without_entries(cls, heading: str, reason: str, images: Collection) -> "Ranking":
        """Return an empty one, which says why."""
        return cls(heading, f"{heading}: {reason}.", "", images, 0, lambda _: Entry([], {}, ""))

    @property
    def columns(self) -> list[str]:
        """The headings of its table."""
        return list(self.entry(0).cells) if self.length else ["file", *self.further_columns]

    def entries(self) -> Iterator[Entry]:
        """Yield them in order."""
        return map(self.entry, range(self.length))


def ranking_page(
    title: str,
    verdict: list[str],
    facts: dict[str, list[str]],
    rankings: Iterable[Ranking],
    extractor: FeatureExtractor,
) -> Page:
    """Return a report with the first entries of each ranking."""
    page = Page(title, verdict, facts)
    for ranking in rankings:
        entries = itertools.islice(ranking.entries(), _SHOWN)
        page.galleries[ranking.heading] = [thumbnail_of(ranking.images, entry, extractor) for entry in entries]
        page.remarks[ranking.heading] = ranking.advice
    return page


def thumbnail_of(images: Collection, entry: Entry, extractor: FeatureExtractor) -> Thumbnail:
    """Return the entry's images side by side."""
    decoded = decode_readable(images.images, images.features.indices[list(entry.rows)], extractor.decoding, _SIDE)
    pictures = [ImageOps.pad(to_image(pixels), (_SIDE, _SIDE), color="white") for pixels in decoded]
    labels = " and ".join(dict.fromkeys(filter(None, map(images.label, entry.rows))))
    caption = ": ".join(filter(None, [labels, entry.caption]))
    picture = as_text(image_grid([pictures])) if pictures else ""
    return Thumbnail(
        picture, " and ".join(map(images.name, entry.rows)), caption, "pair" if len(entry.rows) > 1 else "other"
    )
