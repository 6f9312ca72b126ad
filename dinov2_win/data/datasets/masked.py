"""Images with their segmentation masks, which lie beside them, in a sibling folder, or where the user says."""

import dataclasses
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets import splits
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.mask_files import is_image_folder, is_mask_folder, pairing_key
from dinov2_win.data.datasets.opening import list_source, open_files
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.datasets.specs import locate, sources_of
from dinov2_win.data.source import Source
from dinov2_win.errors import UserError
from dinov2_win.system import files

log = logging.getLogger(__name__)

_LEVELS_UP = 2  # at which a folder such as `images` may lie, as in `images/train`


@dataclass(frozen=True)
class MaskedDataset:
    """A dataset in which every image has a mask."""

    images: Dataset
    masks: dict[str, Source]  # by the name of the image's file

    def mask(self, index: int) -> Source:
        """Return an image's mask. That of a tile is the same window on the whole mask."""
        return self.masks[self.images.file_name(index)]._replace(window=self.images.source(index).window)

    def all_masks(self) -> list[Source]:
        """Return the mask of each file."""
        return [self.masks[name] for name in dict.fromkeys(map(self.images.file_name, range(len(self.images))))]

    def with_images(self, images: Dataset) -> "MaskedDataset":
        """Return this for a part of its images."""
        return dataclasses.replace(self, images=images)

    def cut(self, settings: Data, channels: int) -> "MaskedDataset":
        """Return this for the tiles of its images."""
        return self.with_images(cut_into_pieces(self.images, settings, channels))


def open_masked_splits(
    train: tuple[str, str | None], val: tuple[str, str | None] | None, settings: Data
) -> tuple[MaskedDataset, MaskedDataset]:
    """Open the images and the masks that each pair names. Without `val`, split `train`."""
    first = open_masked(*train, settings)
    if val is None:
        parts = splits.split_in_two(first.images, settings.val_fraction, needs_classes=False)
        return first.with_images(parts.train), first.with_images(parts.val)
    second = open_masked(*val, settings)
    scored = splits.validation_part(second.images, needs_classes=False) or second.images
    return first.with_images(splits.training_part(first.images)), second.with_images(scored)


def open_masked(text: str, masks_text: str | None, settings: Data) -> MaskedDataset:
    """Open the images of `text` that have a mask. Without `masks_text`, the masks are looked for nearby."""
    images = open_files(text, dataclasses.replace(settings, skip_masks=True), mentions_masks=False)
    candidates = list(_given_masks(masks_text, text, settings) if masks_text else _nearby_masks(text, settings))
    masks = _pair(images, candidates, has_source_names=len(sources_of(text)) > 1)

    unpaired = [name for name in images.names() if name not in masks]
    if not masks:
        raise UserError(
            f"No image of {images.description} has a mask in {masks_text or 'its own or a sibling folder'}. That of "
            f"{unpaired[0]} would have the same name, perhaps with a suffix such as _mask, and any extension."
        )
    if unpaired:
        log.warning(
            "Leaving out %d images of %s without a mask, such as %s.", len(unpaired), images.description, unpaired[0]
        )
    return MaskedDataset(images.select(np.array([name in masks for name in images.names()])), masks)


def _given_masks(masks_text: str, text: str, settings: Data) -> Iterator[tuple[str, Source]]:
    """Yield names and files. Where masks lie among images, only the masks count."""
    for source in sources_of(masks_text):
        listed, is_mask = list_source(source, dataclasses.replace(settings, skip_masks=True))
        takes_all = not is_mask.any() and locate(source)[0] not in locate(text)
        for index in range(len(listed)) if takes_all else np.flatnonzero(is_mask).tolist():
            yield listed.name(index), listed.source(index)


def _nearby_masks(text: str, settings: Data) -> Iterator[tuple[str, Source]]:
    for source, path in zip(sources_of(text), locate(text), strict=True):
        own = list(_given_masks(source, text, settings))
        yield from own
        for folder in [] if own else _sibling_mask_folders(path):
            yield from _given_masks(files.plain(folder), text, settings)


def _sibling_mask_folders(path: Path) -> Iterator[Path]:
    """Yield `annotations/train` for `images/train`, and `train_masks` for `train_images`."""
    for folder in filter(lambda folder: is_image_folder(folder.name), [path, *path.parents][:_LEVELS_UP]):
        for sibling in sorted(folder.parent.iterdir()):
            counterpart = sibling / path.relative_to(folder)
            is_alike = pairing_key(f"{sibling.name}/x") == pairing_key(f"{folder.name}/x")
            if is_mask_folder(sibling.name) and is_alike and counterpart.is_dir():
                yield counterpart


def _pair(images: Dataset, masks: list[tuple[str, Source]], has_source_names: bool) -> dict[str, Source]:
    """Pair by the folders and the name, or failing that by the name alone, if only one image has it."""
    by_key = defaultdict(list)
    by_stem = defaultdict(list)
    for name, source in masks:
        by_key[pairing_key(name)].append(source)
        by_stem[_stem(name)].append(source)
    stem_uses = Counter(map(_stem, images.names()))

    pairs = {}
    for name in images.names():
        key = pairing_key(name.partition("/")[2] if has_source_names else name)
        matches = by_key.get(key) or (by_stem.get(_stem(name), []) if stem_uses[_stem(name)] == 1 else [])
        if len(matches) > 1:
            raise UserError(f"{name} has two masks, {matches[0].name} and {matches[1].name}. Give a folder with one.")
        if matches:
            pairs[name] = matches[0]
    return pairs


def _stem(name: str) -> str:
    return pairing_key(name).rpartition("/")[2]
