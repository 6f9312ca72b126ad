"""Opening what a user may write for a dataset: a folder, or a string such as `ImageNet:split=TRAIN:root=D:\\in1k`."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinov2_win.data.dataset import Dataset
from dinov2_win.data.folders import ImageFolder, extension
from dinov2_win.data.formats import EXTENSIONS
from dinov2_win.data.shards import TarShards
from dinov2_win.data.source import Source
from dinov2_win.errors import UserError
from dinov2_win.system.files import full_path

log = logging.getLogger(__name__)

BUNDLED_TRAIN = "FashionMNIST:split=TRAIN"

# The splits of each named kind of dataset. The first is the default.
_SPLITS = {"ImageNet": ("train", "val", "test"), "ImageNet22k": ("",), "FashionMNIST": ("train", "test")}
# The original needs `extra` for an index of the files. Listing the folder is quick enough here, so it is ignored.
_OPTIONS = {"split", "root", "extra"}
# Only a colon before `key=` separates two options, so that drive letters survive.
_OPTION_SEPARATOR = re.compile(r":(?=\w+=)")


class Spec(NamedTuple):
    """The parts of a dataset string."""

    kind: str  # "folder", or the name of a dataset.
    root: str
    split: str = ""

    @property
    def has_images(self) -> bool:
        """Return False for the original's placeholders, which name a dataset but no folder."""
        return bool(self.root) or self.kind == "FashionMNIST"


def parse_spec(text: str) -> Spec:
    """Split a dataset string into its parts. Anything that does not start with a dataset's name is a folder."""
    kind, _, option_text = text.partition(":")
    if kind not in _SPLITS:
        return Spec("folder", text)
    if not option_text and Path(text).is_dir():  # A folder that happens to have a dataset's name.
        return Spec("folder", text)

    options = {}
    for option in filter(None, _OPTION_SEPARATOR.split(option_text)):
        key, _, value = option.partition("=")
        options[key] = value
    if unknown := options.keys() - _OPTIONS:
        raise UserError(f"{text} has the unknown part {min(unknown)}. Write {kind}:split=...:root=...")

    splits = _SPLITS[kind]
    split = options.get("split", splits[0]).lower()
    if split not in splits:
        known_splits = ", ".join(splits).upper() or "none"
        raise UserError(f"{kind} has no split {split.upper()}. It has: {known_splits}.")
    return Spec(kind, options.get("root", ""), split)


def locate(text: str) -> Path:
    """Return the folder or file that holds a dataset. This raises if there is none, so it is a quick first check."""
    spec = parse_spec(text)
    if spec.kind == "FashionMNIST":
        return Path(__file__).parent / "fashion_mnist" / f"{spec.split}.npz"
    if not spec.root:
        raise UserError(f"The dataset '{text}' names no folder. Give a folder, or add :root=FOLDER.")
    path = full_path(spec.root) / spec.split
    if path.is_dir() or _is_tar_file(path):
        return path
    problem = "is a file; give the folder of images" if path.exists() else "does not exist"
    raise UserError(f"The data folder {path} {problem}.")


def open_dataset(text: str) -> Dataset:
    """Index the images that a dataset string names."""
    spec = parse_spec(text)
    path = locate(text)
    dataset: Dataset
    if spec.kind == "FashionMNIST":
        dataset = FashionMnist(path)
    elif path.is_file():
        dataset = TarShards(path.parent, [path.name])
    else:
        dataset = _open_folder(path, class_per_shard=spec.kind == "ImageNet22k")
    if len(dataset) == 0:
        raise UserError(f"There are no images in {path}. These are read: {', '.join(sorted(EXTENSIONS))}, and tar.")
    return dataset


def open_images(text: str) -> Dataset:
    """Open a dataset, or one image file as a dataset."""
    path = full_path(text)
    if path.is_file() and not _is_tar_file(path):
        return SingleImage(path)
    return open_dataset(text)


def _open_folder(path: Path, class_per_shard: bool) -> Dataset:
    """Return a folder's loose images, or those in its tar files if it has at least as many of these."""
    folder = ImageFolder(path)
    dataset: Dataset = folder
    if folder.archives and len(folder.archives) >= len(folder):
        dataset = TarShards(path, folder.archives, class_per_shard)
        if len(folder) > 0:
            log.warning("Reading the tar files in %s, and not its %d loose images.", path, len(folder))
    elif folder.archives:
        log.warning("Reading the loose images in %s, and not its %d tar files.", path, len(folder.archives))
    if folder.unsupported:
        counts = ", ".join(f"{count} .{suffix}" for suffix, count in folder.unsupported.most_common())
        log.warning("Ignoring files in %s whose format cannot be read: %s. Convert or unpack them.", path, counts)
    return dataset


def _is_tar_file(path: Path) -> bool:
    return path.is_file() and extension(path.name) == "tar"


class SingleImage(Dataset):
    """One image file."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = str(path)
        self.add([path.name], class_name=None)

    def source(self, index: int) -> Source:
        """Return the file."""
        return Source(name=self._path, path=self._path)


class FashionMnist(Dataset):
    """The bundled part of Fashion-MNIST: gray pictures of clothes, 28 pixels wide, for the demo and for trials."""

    NAMES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

    def __init__(self, path: Path) -> None:
        super().__init__(f"the bundled Fashion-MNIST ({path.stem})")
        with np.load(path) as arrays:
            self._images = arrays["images"]
            for index, label in enumerate(arrays["labels"]):
                self.add([f"{path.stem}/{index}"], self.NAMES[label])

    def source(self, index: int) -> Source:
        """Return an image's pixels, which are in memory."""
        return Source(self.name(index), pixels=self._images[index])
