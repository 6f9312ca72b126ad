"""Opening a dataset from what the user wrote. Every command does so through this."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data import online_only
from dinov2_win.data.datasets import file_types
from dinov2_win.data.datasets.archives import Archives
from dinov2_win.data.datasets.dataset import Concatenation, Dataset, Listing
from dinov2_win.data.datasets.filters import filtered
from dinov2_win.data.datasets.folders import ImageFolder
from dinov2_win.data.datasets.layout import Group, folder_of, read_layout
from dinov2_win.data.datasets.mask_files import find_masks
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.datasets.specs import locate, parse_spec, sources_of
from dinov2_win.data.datasets.tables import Table
from dinov2_win.data.source import Source
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

_TABLE_EXTENSIONS = {"csv", "tsv", "txt", "lst", "list"}
_SPREADSHEET_EXTENSIONS = {"xlsx", "xlsm", "xls", "ods"}


class Listed(NamedTuple):
    """The files of one source, and which of them are the masks of others."""

    files: Listing
    is_mask: np.ndarray


def open_dataset(text: str, settings: Data | None = None, channels: int = 3) -> Dataset:
    """Return all the images that `text` names, in all splits, for a model with this many `channels`."""
    settings = settings or Data()
    return cut_into_pieces(open_files(text, settings), settings, channels)


def open_files(text: str, settings: Data, as_first_release: bool = False, mentions_masks: bool = True) -> Dataset:
    """Return the whole files that `text` names. Splits are made of these, so that none cuts through a file.

    A run that the first release began goes on with the files that it had: those of the last source, with fewer
    extensions, and without regard to splits or masks.
    """
    sources = sources_of(text)[-1:] if as_first_release else sources_of(text)
    parts: dict[str, Dataset] = {}
    has_online_only_files = False
    for source, path in {source: locate(source)[0] for source in sources}.items():
        name = path.name if path.name not in parts else f"{path.name} ({len(parts) + 1})"
        listed = list_source(source, settings, as_first_release)
        has_online_only_files |= listed.files.has_online_only_files
        parts[name] = _without_masks(listed, mentions_masks)
    files = Concatenation(parts) if len(parts) > 1 else next(iter(parts.values()))
    files = filtered(files, settings.include, settings.exclude)
    if has_online_only_files:  # Only those that the filters have kept matter.
        online_only.report(_online_only_paths(files), files.description)
    return files


def list_source(text: str, settings: Data, as_first_release: bool = False) -> Listed:
    """List one source, and give its files their classes and splits."""
    spec = parse_spec(text)
    (path,) = locate(text)
    files = FashionMnist(path) if spec.kind == "FashionMNIST" else _list_path(path, settings, as_first_release)
    if not len(files):
        raise UserError(f"There are no images in {path}. {file_types.advice_without_images(files.left_out)}")
    file_types.warn_of_unread_images(files.left_out, files.description)
    is_mask = np.zeros(len(files), bool)
    if not isinstance(files, ImageFolder | Archives):
        return Listed(files, is_mask)

    names = list(files.names())
    if settings.skip_masks and not as_first_release:
        is_mask[find_masks(names)] = True
    finds_splits = spec.kind == "folder" and not as_first_release
    if isinstance(files, Archives):
        files.assign(files.read_groups(~is_mask, spec.kind == "ImageNet22k", finds_splits))
    else:
        folders = [folder_of(name) for name in names]
        layout = read_layout({folder for folder, masks in zip(folders, is_mask) if not masks}, False, finds_splits)
        files.assign(layout.get(folder, Group()) for folder in folders)
    return Listed(files, is_mask)


def _online_only_paths(files: Dataset) -> list[str]:
    ticker = Ticker(f"Looking for online-only files in {files.description}", "files", len(files))
    paths = []
    for index in range(len(files)):
        ticker.advance()
        path = files.source(index).path
        if online_only.is_online_only(path):
            paths.append(path)
    return paths


def _without_masks(listed: Listed, mentions_masks: bool) -> Dataset:
    files, is_mask = listed
    images = files.select(~is_mask)
    if is_mask.any() and mentions_masks:
        images.left_out["masks"] += len(files) - len(images)
        log.warning(
            "%s has %d masks beside its images, such as %s. They are left out, as by --exclude. If they are images, "
            "set data.skip_masks=false.",
            files.description,
            np.count_nonzero(is_mask),
            files.name(int(is_mask.argmax())),
        )
    return images


def _list_path(path: Path, settings: Data, as_first_release: bool) -> Listing:
    if path.is_dir():
        return _list_folder(path, settings, as_first_release)
    online_only.require(str(path))
    kind = file_types.kind_of(path.name, lambda: path.open("rb"))
    if kind in file_types.ARCHIVE_EXTENSIONS:
        return _list_archives(path.parent, [path.name], settings, as_first_release)
    if kind in _TABLE_EXTENSIONS:
        return Table(path, settings)
    if kind in _SPREADSHEET_EXTENSIONS:
        raise UserError(f"{path} is a spreadsheet. Save it as CSV, and give that file.")
    return SingleImage(path, kind)


def _list_folder(path: Path, settings: Data, as_first_release: bool) -> Listing:
    """Return a folder's loose images, or those in its archives if it has at least as many of these."""
    folder = ImageFolder(path, as_first_release)
    if len(folder.archives) < max(len(folder), 1):
        if folder.archives:
            log.warning("Reading the loose images in %s, and not its %d archives.", path, len(folder.archives))
        return folder
    if len(folder):
        log.warning("Reading the archives in %s, and not its %d loose images.", path, len(folder))
    archives = _list_archives(path, folder.archives, settings, as_first_release)
    archives.left_out += folder.left_out
    return archives


def _list_archives(root: Path, shards: list[str], settings: Data, as_first_release: bool) -> Archives:
    for shard in shards:
        online_only.require(str(root / shard))
    archives = Archives(root, shards, as_first_release)
    if archives.unread_share > settings.max_damaged_fraction and not as_first_release:
        raise UserError(
            f"{archives.description} is damaged, which hides {archives.unread_share:.0%} of it. Copy it again, "
            "or to go on with the rest, raise data.max_damaged_fraction."
        )
    return archives


class SingleImage(Listing):
    """One file, if it is an image."""

    def __init__(self, path: Path, kind: str) -> None:
        sorter = file_types.FileSorter()
        super().__init__(str(path), [path.name] if sorter.is_image(path.name, kind) else [])
        self.left_out = sorter.left_out
        self._path = str(path)

    def source(self, index: int) -> Source:
        """Return the file."""
        return Source(name=self._path, path=self._path, container=self._path)


class FashionMnist(Listing):
    """The bundled part of Fashion-MNIST: gray pictures of clothes, 28 pixels wide, for the demo and for trials."""

    NAMES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

    def __init__(self, path: Path) -> None:
        with np.load(path) as arrays:
            self._images = arrays["images"]
            labels = arrays["labels"]
        names = (f"{path.stem}/{index}" for index in range(len(labels)))
        super().__init__(f"the bundled Fashion-MNIST ({path.stem})", names)
        self.assign(Group(self.NAMES[label]) for label in labels)

    def source(self, index: int) -> Source:
        """Return an image's pixels, which are in memory."""
        return Source(self.name(index), pixels=self._images[index])
