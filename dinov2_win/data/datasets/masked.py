"""Images with their segmentation masks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset, Selection
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.images.label_masks import Legend


@dataclass(frozen=True)
class MaskedDataset:
    """A dataset in which every image has a mask."""

    images: Dataset
    masks: dict[str, ImageRef]  # by the name of the image's file

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that have a mask, which are all."""
        return np.arange(len(self.images))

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
