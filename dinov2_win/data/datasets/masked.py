"""Images with their segmentation masks."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset, Selection
from dinov2_win.data.datasets.fingerprint import Fingerprint, digest, sample_bytes
from dinov2_win.data.images.image_ref import READ_ERRORS, ImageRef
from dinov2_win.data.images.label_masks import Legend
from dinov2_win.system import waiting


@dataclass(frozen=True)
class MaskedDataset:
    """A dataset in which every image has a mask."""

    images: Dataset
    masks: dict[str, ImageRef]  # by the name of the image's file

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that have a mask, which are all."""
        return np.arange(len(self.images))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """A summary of the images, and of every mask."""
        summary = hashlib.sha256()
        for name in dict.fromkeys(map(self.images.file_name, self.indices.tolist())):
            waiting.heartbeat()
            mask = self.masks[name]
            with contextlib.suppress(*READ_ERRORS):  # It is reported when it is decoded.
                summary.update(repr(mask.drawing).encode() if mask.drawing else sample_bytes(mask))
        return dataclasses.replace(self.images.fingerprint, labels=digest(summary.digest()))

    def mask(self, index: int) -> ImageRef:
        """Return an image's mask. That of a tile or a frame is the same part of the whole mask."""
        image = self.images.ref(index)
        return self.masks[self.images.file_name(index)]._replace(window=image.window, frame=image.frame)

    def whole_masks(self) -> Iterator[ImageRef]:
        """Yield the mask of each file, or of each of its frames."""
        frames = ((self.images.file_name(index), self.images.ref(index).frame) for index in range(len(self.images)))
        return (self.masks[name]._replace(frame=frame) for name, frame in dict.fromkeys(frames))


class ImagesWithMasks(Selection):
    """The same as one dataset, from which a loader can make batches."""

    def __init__(self, masked: MaskedDataset, legend: Legend) -> None:
        super().__init__(masked.images, masked.indices)
        self.mask = masked.mask
        self.legend = legend
        self.fingerprint = masked.fingerprint
