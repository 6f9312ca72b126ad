"""The images of a command that takes them all, such as `embed`, and the account of those that it leaves out."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.channel_statistics import deep_samples
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.listing import reasons
from dinov2_win.data.loading.corrupt_images import Skipped
from dinov2_win.data.manifest.account import account_of, announce
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.storage.backbone import BackboneWeights

log = logging.getLogger(__name__)


class Inputs:
    """Opens every image of `data`, and says what it has found. The command writes to `output`."""

    def __init__(self, data: str, settings: Data, channels: int, output: Path | None, cuts_tiles: bool = True) -> None:
        self._manifest = read_manifest(DataRequest(data, settings, channels=channels, output=output, plain_names=True))
        self._rows = np.flatnonzero(self._manifest.is_used)
        settings = settings if cuts_tiles else dataclasses.replace(settings, tile_size=0)
        self.images = self._manifest.images(self._rows, settings, channels)
        self.account = account_of(self._manifest, {"Images": self.images}, channels)
        announce(self.account)

    def left_out(self, done: Sequence[int] | np.ndarray, skipped: Skipped) -> list[tuple[str, str]]:
        """Return the name and the reason of whatever has no result, given the images that are `done` or `skipped`."""
        manifest = self._manifest
        images = self.images
        found = [(other.name, other.reason) for other in manifest.others]
        unused = np.flatnonzero(~manifest.is_used).tolist()
        found += [(manifest.files.name(row), manifest.left_out[row]) for row in unused]
        for index in np.setdiff1d(np.arange(len(images)), done).tolist():
            found.append((images.name(index), f"unreadable: {skipped.get(images.ref(index).name, '')}".strip(": ")))
        if images.blank_tiles:
            with_tiles = set(map(images.file_name, range(len(images))))
            names = map(manifest.files.name, self._rows.tolist())
            found += [(name, reasons.BLANK) for name in names if name not in with_tiles]
        return sorted(entry for entry in found if entry[1] not in reasons.GO_WITHOUT_SAYING)


def warn_of_stretching(backbone: BackboneWeights, dataset: Dataset, settings: Data) -> None:
    """A range that was measured here would make an image's result depend on the others that came with it."""
    if not backbone.preprocessing.knows_deep_images and deep_samples(dataset, backbone.arch.in_chans, settings):
        log.warning(
            "These weights have no range for deep images, so each is stretched by itself, and its level is lost. To "
            "keep that, set data.value_range, such as to [0,65535]."
        )
