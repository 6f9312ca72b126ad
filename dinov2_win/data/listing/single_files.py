"""The sources that need no listing: one image, and the bundled ones."""

from pathlib import Path

import numpy as np

from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.listing.file_types import why_no_image


class SingleImage(Listing):
    """One file, if it is an image."""

    def __init__(self, path: Path, kind: str) -> None:
        reason = why_no_image(kind)
        super().__init__(str(path), path.parent, [] if reason else [path.name])
        if reason:
            self.others[path.name] = reason
        self._path = str(path)

    def ref(self, index: int) -> ImageRef:
        """Return the file."""
        return ImageRef(name=self._path, path=self._path, container=self._path)


class FashionMnist(Listing):
    """The bundled part of Fashion-MNIST: gray pictures of clothes, 28 pixels wide, for the demo and for trials."""

    NAMES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self._images = arrays["images"]
            self.given_labels = [self.NAMES[label] for label in arrays["labels"]]
        names = (f"{path.stem}/{index}" for index in range(len(self._images)))
        super().__init__(f"the bundled Fashion-MNIST ({path.stem})", path.parent, names)

    def ref(self, index: int) -> ImageRef:
        """Return an image's pixels, which are in memory."""
        return ImageRef(self.name(index), pixels=self._images[index])

    def location(self, index: int) -> str:
        return self.name(index)
