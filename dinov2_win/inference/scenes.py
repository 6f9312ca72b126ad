"""Segmenting an image that is large or has a place on the map, a band of rows at a time.

A model that has learned from tiles sees the same tiles here, and the ranks take those in turn. Any other sees the whole
image at its own size, and only the enlarging of its answer goes by bands.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.pieces import value_range_of
from dinov2_win.data.images.decoding import decode, gaps_in, shrunk
from dinov2_win.data.images.formats import geo_tags_of, read_header
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage, Window
from dinov2_win.data.images.label_masks import IGNORED
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.segmentation.segmenters import Segmenter, likeliest
from dinov2_win.system.progress import Ticker

LARGE_FROM_PIXELS = 1 << 25
_BAND_PIXELS = 1 << 22
_DETAIL = 4  # times the model's size, which the short side of a whole scene is shrunk to at least


class Scene:
    """One image, as a segmenter with these `settings` sees it. Raise `UnreadableImage` if it has no header."""

    def __init__(self, ref: ImageRef, settings: Data, channels: int) -> None:
        self._ref = ref
        self._settings = settings
        self._channels = channels
        self._header = header = read_header(ref, channels)
        self.shape = (header.height, header.width)
        self.geo_tags: list[Any] = geo_tags_of(ref)
        self._is_tiled = 0 < settings.tile_size < max(self.shape)
        self.needs_tiff = bool(self.geo_tags) or math.prod(self.shape) > LARGE_FROM_PIXELS
        self.needs_bands = self.needs_tiff or self._is_tiled

    def bands(self, extractor: FeatureExtractor, segmenter: Segmenter) -> Iterator[np.ndarray]:
        """Yield the class numbers [rows, W] from the top down. Every rank must take them all.

        In a mask that becomes a TIFF, pixels without data are IGNORED.
        """
        return (self._bands_of_tiles if self._is_tiled else self._bands_of_the_whole)(extractor, segmenter)

    def _bands_of_tiles(self, extractor: FeatureExtractor, segmenter: Segmenter) -> Iterator[np.ndarray]:
        height, width = self.shape
        size = self._settings.tile_size
        lefts = range(0, width, size)
        ticker = Ticker(f"Segmenting {self._ref.name}", "tiles", len(lefts) * math.ceil(height / size))

        def labels_of(left: int, top: int) -> np.ndarray:
            # A tile at the right or the bottom moves inward, so that it is whole, and gives only its new part.
            columns, rows = min(size, width), min(size, height)
            window = Window(min(left, width - columns), min(top, height - rows), columns, rows)
            ref = self._part(window, extractor)
            gaps = self._gaps(ref)
            labels = np.full((rows, columns), IGNORED, np.uint8)
            if not gaps.all():
                scores = segmenter.class_scores(extractor, decode(ref, extractor.decoding))
                labels = np.where(gaps, labels, likeliest(scores, labels.shape))
            ticker.advance(extractor.dist_ctx.size)
            return labels[top - window.top :, left - window.left :]

        for top in range(0, height, size):
            yield np.hstack(_in_turns(extractor, [functools.partial(labels_of, left, top) for left in lefts]))

    def _bands_of_the_whole(self, extractor: FeatureExtractor, segmenter: Segmenter) -> Iterator[np.ndarray]:
        height, width = self.shape
        factor = 1
        if height * width > LARGE_FROM_PIXELS:
            factor = max(min(height, width) // (_DETAIL * extractor.preprocessing.image_size), 1)
        rows = max(_BAND_PIXELS // (width * factor), 1) * factor
        windows = [Window(0, top, width, min(rows, height - top)) for top in range(0, height, rows)]

        @functools.cache
        def scores() -> Tensor:
            if factor == 1:
                return segmenter.class_scores(extractor, decode(self._ref, extractor.decoding))
            parts = [shrunk(decode(self._part(window, extractor), extractor.decoding), factor) for window in windows]
            return segmenter.class_scores(extractor, np.concatenate(parts))

        def labels_of(window: Window) -> np.ndarray:
            labels = likeliest(scores(), self.shape, slice(window.top, window.bottom))
            return np.where(self._gaps(self._ref._replace(window=window)), np.uint8(IGNORED), labels)

        for window in windows:
            yield from _in_turns(extractor, [functools.partial(labels_of, window)])

    def _part(self, window: Window, extractor: FeatureExtractor) -> ImageRef:
        needs_range = self._header.bits > 8 and not extractor.decoding.value_range
        return self._ref._replace(window=window, value_range=self._value_range if needs_range else None)

    @functools.cached_property
    def _value_range(self) -> list[float]:
        """All parts of a deep image are stretched alike."""
        return value_range_of(self._ref, self._header, self._settings, self._channels)

    def _gaps(self, ref: ImageRef) -> np.ndarray:
        return gaps_in(ref, self._channels, self._settings.max_pixels) if self.needs_tiff else np.array(False)


def _in_turns(extractor: FeatureExtractor, jobs: list[functools.partial[np.ndarray]]) -> list[np.ndarray]:
    """Return the result of each job on every rank. If one cannot read its part, all raise that."""
    dist_ctx = extractor.dist_ctx
    own: list[np.ndarray] | str
    try:
        own = [job() for job in jobs[dist_ctx.rank :: dist_ctx.size]]
    except UnreadableImage as error:
        own = str(error)
    of_ranks: list[Any] = dist_ctx.all_gather_object(own)
    for result in of_ranks:
        if isinstance(result, str):
            raise UnreadableImage(result)
    return [of_ranks[turn % dist_ctx.size][turn // dist_ctx.size] for turn in range(len(jobs))]
