"""What a user may write for a dataset: a folder, or a string such as `ImageNet:split=TRAIN:root=D:\\in1k`."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinov2_win.data.dataset import Dataset
from dinov2_win.data.decoding import EXTENSIONS, Source
from dinov2_win.data.folders import ImageFolder, extension
from dinov2_win.data.shards import TarShards
from dinov2_win.errors import UserError
from dinov2_win.system.files import full_path

log = logging.getLogger(__name__)

BUNDLED_TRAIN = "FashionMNIST:split=TRAIN"
_SPLITS = {"ImageNet": ("train", "val", "test"), "ImageNet22k": ("",), "FashionMNIST": ("train", "test")}


class Spec(NamedTuple):
    kind: str  # "folder", or a key of _SPLITS
    root: str
    split: str = ""

    @property
    def has_images(self) -> bool:
        """False for the original's placeholders, which name a dataset but no folder."""
        return bool(self.root) or self.kind == "FashionMNIST"


def parse_spec(text: str) -> Spec:
    kind, _, rest = text.partition(":")
    if kind not in _SPLITS or (not rest and Path(text).is_dir()):
        return Spec("folder", text)
    # Only a colon before `key=` separates, so that drive letters survive.
    options = dict(part.partition("=")[::2] for part in re.split(r":(?=\w+=)", rest) if part)
    if unknown := options.keys() - {"split", "root", "extra"}:
        raise UserError(f"{text} has the unknown part {min(unknown)}. Write {kind}:split=...:root=...")
    split = options.get("split", _SPLITS[kind][0]).lower()
    if split not in _SPLITS[kind]:
        raise UserError(f"{kind} has no split {split.upper()}. It has: {', '.join(_SPLITS[kind]).upper() or 'none'}.")
    return Spec(kind, options.get("root", ""), split)


def locate(text: str) -> Path:
    """Where the images lie. It raises if they cannot be there, which makes it a quick first check."""
    spec = parse_spec(text)
    if spec.kind == "FashionMNIST":
        return Path(__file__).parent / "fashion_mnist" / f"{spec.split}.npz"
    if not spec.root:
        raise UserError(f"The dataset '{text}' names no folder. Give a folder, or add :root=FOLDER.")
    path = full_path(spec.root) / spec.split
    if not (path.is_dir() or (path.is_file() and extension(path.name) == "tar")):
        problem = "is a file; give the folder of images" if path.exists() else "does not exist"
        raise UserError(f"The data folder {path} {problem}.")
    return path


def open_dataset(text: str) -> Dataset:
    spec, path = parse_spec(text), locate(text)
    if spec.kind == "FashionMNIST":
        return FashionMnist(path)
    dataset: Dataset
    if path.is_file():
        dataset = TarShards(path.parent, [path.name])
    else:
        # Listing the folder is quick enough that the original's `extra` index is not needed.
        dataset = folder = ImageFolder(path)
        if len(folder.archives) >= max(len(folder), 1):
            dataset = TarShards(path, folder.archives, class_per_shard=spec.kind == "ImageNet22k")
            if len(folder):
                log.warning("Reading the tar files in %s, and not its %d loose images.", path, len(folder))
        elif folder.archives:
            log.warning("Reading the loose images in %s, and not its %d tar files.", path, len(folder.archives))
        if folder.unsupported:
            counts = ", ".join(f"{count} .{kind}" for kind, count in folder.unsupported.most_common())
            log.warning("Ignoring files in %s whose format cannot be read: %s. Convert or unpack them.", path, counts)
    if not len(dataset):
        raise UserError(f"There are no images in {path}. These are read: {', '.join(sorted(EXTENSIONS))}, and tar.")
    return dataset


def open_images(text: str) -> Dataset:
    """A dataset, or one image file as a dataset."""
    path = full_path(text)
    return SingleImage(path) if path.is_file() and extension(path.name) != "tar" else open_dataset(text)


class SingleImage(Dataset):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.add([path.name], None)

    def source(self, index: int) -> Source:
        return Source(self.description, self.description)


class FashionMnist(Dataset):
    """The bundled images."""

    NAMES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

    def __init__(self, path: Path) -> None:
        super().__init__(f"the bundled Fashion-MNIST ({path.stem})")
        with np.load(path) as arrays:
            self._images = arrays["images"]
            for index, label in enumerate(arrays["labels"]):
                self.add([f"{path.stem}/{index}"], self.NAMES[label])

    def source(self, index: int) -> Source:
        return Source(self.name(index), pixels=self._images[index])
