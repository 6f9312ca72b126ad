"""A manifest's images with their masks, each turned as it must be to lie on its image."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.drawings import Drawing
from dinov2_win.data.images.formats import read_header
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.images.label_masks import EMPTY, Legend
from dinov2_win.data.images.legends import read_legend
from dinov2_win.data.images.raw_image import UPRIGHT, Header
from dinov2_win.data.listing.file_types import ANNOTATION_EXTENSIONS, extension
from dinov2_win.data.manifest.annotations.pairing import draw_masks
from dinov2_win.data.manifest.manifest import NO_MASK, Manifest
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)


class MaskedImages:
    """Opens any part of the images that have a mask."""

    def __init__(self, manifest: Manifest, settings: Data, channels: int) -> None:
        self._manifest = manifest
        # An even tile may be all of one class, such as calm water.
        self.settings = dataclasses.replace(settings, min_tile_contrast=0)
        self._channels = channels
        self._has_mask = manifest.is_used & (manifest.masks != NO_MASK)
        self._turns = self._find_turns()
        self._drawings: dict[int, Drawing] = {}
        self._legend_of_drawings: Legend | None = None
        rows = np.flatnonzero(self._has_mask & (manifest.masks >= 0)).tolist()
        drawn = [row for row in rows if extension(manifest.files.name(manifest.masks[row])) in ANNOTATION_EXTENSIONS]
        if drawn and len(drawn) < len(rows):
            raise UserError(
                f"{manifest.files.description} has both annotation files and pictures as masks. Use one kind."
            )
        if drawn:
            self._drawings, self._legend_of_drawings = draw_masks(manifest, drawn, channels)

    def legend(self, parts: Iterable[MaskedDataset]) -> Legend:
        """Return the classes in the masks of some of its `part`s."""
        if self._legend_of_drawings:
            log.info("The annotations have these classes: %s.", ", ".join(self._legend_of_drawings.names[:30]))
            return self._legend_of_drawings
        return read_legend((mask for part in parts for mask in part.whole_masks()), self.settings)

    def part(self, which: np.ndarray, name: str) -> MaskedDataset:
        """Return the files for which `which` is true, which are the `name` split."""
        manifest = self._manifest
        rows = np.flatnonzero(which & self._has_mask)
        if not len(rows):
            raise UserError(f"No {name} image of {manifest.files.description} has a mask.")
        if len(lacking := np.flatnonzero(which & ~self._has_mask)):
            example = manifest.files.name(int(lacking[0]))
            log.warning("Leaving out %d %s images without a mask, such as %s.", len(lacking), name, example)
        masks = {}
        for row, mask in zip(rows.tolist(), manifest.masks[rows].tolist(), strict=True):
            ref = manifest.files.ref(mask) if mask >= 0 else EMPTY
            masks[manifest.files.name(row)] = ref._replace(
                turn=self._turns.get(row, UPRIGHT), drawing=self._drawings.get(row)
            )
        return MaskedDataset(manifest.images(rows, self.settings, self._channels, name), masks)

    def _find_turns(self) -> dict[int, int]:
        """Return the orientation of each photo whose mask was drawn on its stored pixels, by the photo's row.

        Only a sideways photo that is not square shows how its mask was drawn. The others are taken to be like those.
        """
        wanted = self.settings.turn_masks
        pairs = {} if wanted is False else self._turned_photos()
        fits_stored = {row: fit for row, headers in pairs.items() if (fit := _fits_stored_pixels(*headers)) is not None}
        usual = wanted or (bool(fits_stored) and all(fits_stored.values()))
        turns = {row: photo.orientation for row, (photo, _) in pairs.items() if wanted or fits_stored.get(row, usual)}
        if turns and not wanted:
            log.warning(
                "%d masks are turned as their photos' EXIF data says, since they fit only the stored pixels "
                "(data.turn_masks).",
                len(turns),
            )
        if not wanted and (doubtful := pairs.keys() - fits_stored.keys() - turns.keys()):
            log.warning(
                "%d photos, such as %s, are turned by their EXIF data, and their masks are not. If the masks were "
                "drawn on the stored pixels, scores are too low: set data.turn_masks=true. Otherwise set it to false.",
                len(doubtful),
                self._manifest.files.name(min(doubtful)),
            )
        return turns

    def _turned_photos(self) -> dict[int, tuple[Header, Header]]:
        """Return the headers of the photos that have an orientation and of their masks, if those have none."""
        manifest = self._manifest
        rows = np.flatnonzero(self._has_mask & (manifest.masks >= 0)).tolist()
        ticker = Ticker("Looking at the photos' orientations", "files", len(rows))
        pairs = {}
        for row in rows:
            ticker.advance()
            with contextlib.suppress(UnreadableImage):
                photo = read_header(manifest.files.ref(row), self._channels)
                if UPRIGHT < photo.orientation <= 8:
                    mask = read_header(manifest.files.ref(int(manifest.masks[row])), 3)
                    if mask.orientation == UPRIGHT:
                        pairs[row] = (photo, mask)
        return pairs


def _fits_stored_pixels(photo: Header, mask: Header) -> bool | None:
    """Return None if the shapes cannot tell."""
    if photo.orientation < 5 or photo.width == photo.height:
        return None
    return math.log(photo.width / photo.height) * math.log(mask.width / mask.height) < 0
