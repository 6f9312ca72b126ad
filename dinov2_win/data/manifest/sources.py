"""The manifest of one source: its files, and what their folders and any tables say of them."""

import contextlib
import functools
import logging
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.datasets.specs import Spec, locate, parse_spec
from dinov2_win.data.images.dicom import INSTALL_ADVICE
from dinov2_win.data.images.label_masks import is_predicted_mask
from dinov2_win.data.listing import online_only, reasons
from dinov2_win.data.listing.archive_members import read_contents
from dinov2_win.data.listing.archives import Archives
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension, folder_of, kind_of
from dinov2_win.data.listing.folders import ImageFolder
from dinov2_win.data.listing.single_files import FashionMnist, SingleImage
from dinov2_win.data.manifest.annotations.pairing import annotations_in
from dinov2_win.data.manifest.layout import Place, places_in_archives, read_layout
from dinov2_win.data.manifest.manifest import NONE, Manifest, Other
from dinov2_win.data.manifest.masks import find_masks
from dinov2_win.data.manifest.origin import THE_FOLDERS
from dinov2_win.data.manifest.scan import size_of
from dinov2_win.data.manifest.tables.beside import read_tables_beside
from dinov2_win.data.manifest.tables.listed import manifest_of_table
from dinov2_win.data.manifest.tables.rows import SPREADSHEET_EXTENSIONS, TEXT_EXTENSIONS
from dinov2_win.data.manifest.targets import SEGMENT
from dinov2_win.errors import UserError
from dinov2_win.system.text import read_text

log = logging.getLogger(__name__)

_CLASS_LISTS = ("labels.txt", "LOC_synset_mapping.txt", "words.txt")  # as ImageNet comes with
_CLASS_LINE = re.compile(r'(?m)^(n\d{8})[,\t ]+"?([^,"\n]+)')
_OUTPUT_MARKS = ("predictions.csv", "results.json")  # by which a folder of our outputs is known
_OWN_PICTURE = "predictions_segmentation.jpg"


def list_source(text: str, settings: Data, output: Path | None = None) -> tuple[Manifest, bool]:
    """Return the manifest of one source, and whether any of its files has yet to be downloaded."""
    spec = parse_spec(text)
    (path,) = locate(text)
    if spec.kind == "FashionMNIST":
        bundled = FashionMnist(path)
        manifest = Manifest.of(bundled)
        manifest.labels[:] = bundled.given_labels
        return manifest, False

    if path.is_dir():
        folder = ImageFolder(path)
        manifest = _of_folder(folder, spec, settings, output)
        manifest.class_titles = _read_class_titles(path)
        has_online_only_files = folder.has_online_only_files
    else:
        manifest = _of_file(path, spec, settings)
        has_online_only_files = isinstance(manifest.files, Listing) and manifest.files.has_online_only_files
    if settings.label_column == NONE:
        manifest.labels[:] = ""
    _check_images(manifest, path)
    return manifest, has_online_only_files


def _of_file(path: Path, spec: Spec, settings: Data) -> Manifest:
    online_only.require(str(path))
    kind = kind_of(path.name, lambda: path.open("rb"))
    if kind in ARCHIVE_EXTENSIONS:
        return _of_archives(path.parent, [path.name], spec, settings)
    if kind in TEXT_EXTENSIONS | SPREADSHEET_EXTENSIONS:
        return manifest_of_table(path, settings)
    return _of_listing(SingleImage(path, kind))


def _of_listing(listing: Listing) -> Manifest:
    others = (Other(name, os.path.join(listing.root, name), reason) for name, reason in listing.others.items())
    return Manifest.of(listing, others)


def _of_folder(folder: ImageFolder, spec: Spec, settings: Data, output: Path | None) -> Manifest:
    """Return a folder's loose images, and then those in its archives."""
    loose = _of_listing(folder)
    names = list(folder.names())
    _leave_out_own_outputs(loose, folder, names, output)
    if settings.skip_masks:
        find_masks(loose)
    folders = [folder_of(name) for name in names]
    counted = {own for own, is_used in zip(folders, loose.is_used, strict=True) if is_used}
    layout = read_layout(counted, finds_splits=spec.kind == "folder")
    _place(loose, [layout.get(own, Place()) for own in folders])
    read_tables_beside(loose, folder, settings)
    loose.annotations = annotations_in(folder) if settings.task in ("auto", SEGMENT) else {}

    shards = _readable_shards(folder, loose)
    if not shards:
        return loose
    packed = _of_archives(folder.root, shards, spec, settings)
    _leave_out_unpacked(packed, folder, names)
    has_class_folders = len({place.class_name for place in layout.values()} - {""}) > 1
    if has_class_folders:  # An archive in a class's folder is of that class.
        for row, name in enumerate(packed.files.names()):
            shard_folder = next(folder_of(shard) for shard in shards if name.startswith(f"{shard}/"))
            if layout.get(shard_folder, Place()).class_name:
                packed.labels[row], packed.splits[row] = layout[shard_folder]
    whole = Manifest.join([loose, packed])
    whole.files.description = folder.description
    return whole


def _readable_shards(folder: ImageFolder, loose: Manifest) -> list[str]:
    """Beside loose images, an archive that cannot be opened may be anything, and is only reported."""
    shards = []
    for shard in folder.archives:
        try:
            online_only.require(str(folder.root / shard))
            if len(folder) > len(folder.archives):
                read_contents(folder.root / shard)
        except UserError as error:
            if len(folder) <= len(folder.archives):
                raise
            log.warning("%s", error)
            loose.others.append(Other(shard, str(folder.root / shard), reasons.DAMAGED_ARCHIVE))
        else:
            shards.append(shard)
    return shards


def _of_archives(root: Path, shards: list[str], spec: Spec, settings: Data) -> Manifest:
    archives = Archives(root, shards)
    if archives.unread_share > settings.max_damaged_fraction:
        raise UserError(
            f"{archives.description} is damaged, which hides {archives.unread_share:.0%} of it. Copy it again, "
            "or to go on with the rest, raise data.max_damaged_fraction."
        )
    manifest = _of_listing(archives)
    manifest.left_out[archives.further_images] = reasons.FURTHER_IMAGE
    if settings.skip_masks:
        find_masks(manifest)
    _place(manifest, places_in_archives(archives, manifest.is_used, spec.kind == "ImageNet22k", spec.kind == "folder"))
    read_tables_beside(manifest, archives, settings)
    manifest.annotations = annotations_in(archives) if settings.task in ("auto", SEGMENT) else {}
    return manifest


def _place(manifest: Manifest, places: list[Place]) -> None:
    manifest.labels[:] = [place.class_name for place in places]
    manifest.splits[:] = [place.split for place in places]
    for column, values in (("label", manifest.labels), ("split", manifest.splits)):
        if values[manifest.is_used].astype(bool).any():
            manifest.note(column, THE_FOLDERS)


def _leave_out_unpacked(packed: Manifest, folder: ImageFolder, loose_names: list[str]) -> None:
    """A download often still lies beside what was unpacked from it."""
    rows_by_file: dict[str, list[int]] = {}
    for row, name in enumerate(loose_names):
        rows_by_file.setdefault(name.rpartition("/")[2], []).append(row)
    sizes_of = functools.cache(lambda file: {size_of(folder.ref(row)) for row in rows_by_file[file]})
    twins = [
        row
        for row, name in enumerate(packed.files.names() if loose_names else ())
        if (file := name.rpartition("/")[2]) in rows_by_file and size_of(packed.files.ref(row)) in sizes_of(file)
    ]
    if 2 * len(twins) > len(packed.files):  # A few equal names and sizes may be chance.
        packed.leave_out(np.array(twins, int), reasons.UNPACKED)


def _leave_out_own_outputs(manifest: Manifest, folder: ImageFolder, names: list[str], output: Path | None) -> None:
    """Only files in a folder of outputs are opened. A killed `predict` leaves no table, so `output` counts as one."""
    places = {f"{folder_of(name)}/".lstrip("/") for name in folder.others if name.endswith(_OUTPUT_MARKS)}
    own_name = ""
    if output:
        with contextlib.suppress(ValueError):
            own_name = Path(os.path.realpath(output)).relative_to(os.path.realpath(folder.root)).as_posix()
            places.add("" if own_name == "." else f"{own_name}/")
    prefixes = tuple(places)
    for row, name in enumerate(names if prefixes else ()):
        if name == own_name or (name.startswith(prefixes) and _is_our_picture(folder.root / name)):
            manifest.left_out[row] = reasons.OWN_OUTPUT


def _is_our_picture(path: Path) -> bool:
    return path.name == _OWN_PICTURE or (path.suffix in (".png", ".tif") and is_predicted_mask(path))


def _read_class_titles(folder: Path) -> dict[str, str]:
    """Return the names of ImageNet's classes by their codes. Two that share a name keep their codes beside it."""
    for path in (place / name for place in (folder, folder.parent) for name in _CLASS_LISTS):
        with contextlib.suppress(UserError):
            titles = {code: title.strip() for code, title in _CLASS_LINE.findall(read_text(path, 16 << 20, "a list"))}
            uses = Counter(titles.values())
            if titles:
                return {code: title if uses[title] == 1 else f"{title} ({code})" for code, title in titles.items()}
    return {}


def _check_images(manifest: Manifest, path: Path) -> None:
    """Refuse a source without images, and warn of files that people would expect to be among them."""
    dicom_files = sum(other.reason == reasons.NEEDS_PYDICOM for other in manifest.others)
    if not manifest.is_used.any():
        advice = (
            "These are read: jpg, png, tif, webp, bmp and whatever else Pillow opens, DICOM, and tar and zip files."
        )
        if dicom_files:
            advice = f"It has DICOM files. {INSTALL_ADVICE}"
        elif len(manifest.files):
            advice = f"Its files are left out, as {manifest.left_out[0]}."
        raise UserError(f"There are no images in {path}. {advice}")
    if dicom_files:
        log.warning("Ignoring %d DICOM files in %s. %s", dicom_files, path, INSTALL_ADVICE)
    kinds = Counter(extension(other.name) for other in manifest.others if other.reason == reasons.UNKNOWN_FORMAT)
    if kinds:
        counts = ", ".join(f"{count} .{kind}" for kind, count in sorted(kinds.items()))
        log.warning("Ignoring files in %s whose format cannot be read: %s. Convert or unpack them.", path, counts)
