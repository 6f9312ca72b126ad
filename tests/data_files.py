"""Writing datasets in the forms in which people keep them."""

import csv
import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from helpers import picture
from PIL import Image

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NO_MASK
from dinov2_win.data.manifest.reading import open_dataset, read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose


def write_images(root, names):
    """Write a PNG under each name, whatever its extension, and return `root`."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name, "PNG")
    return root


def png(seed):
    """Return the bytes of a picture."""
    content = io.BytesIO()
    picture(seed).save(content, "PNG")
    return content.getvalue()


def write_tar(path, content_by_name):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in content_by_name.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_zip(path, content_by_name, method=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return path


def write_dicom(path, pixels, photometric="MONOCHROME2", syntax=None, **tags):
    """Write [H, W], [frames, H, W] or for RGB [H, W, 3], with further `tags` by their keywords."""
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    dataset.update(tags)
    if syntax == pydicom.uid.RLELossless:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_table(path):
    """Return the rows of a CSV file that we have written."""
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def opened(source, **settings):
    """Open a dataset with some `data` settings."""
    return open_dataset(str(source), Data(**settings))


def contents(source, **settings):
    """Return the name, the class and the split of each image of a dataset."""
    manifest = read_manifest(DataRequest(str(source), Data(**settings)))
    for column in ("file", "label", "split"):
        manifest.require(column)
    return [
        (manifest.files.name(row), manifest.labels[row] or None, Split(manifest.splits[row]).name.lower())
        for row in np.flatnonzero(manifest.is_used).tolist()
    ]


def described(source, masks="", **settings):
    """Return the manifest that `describe` shows."""
    return read_manifest(DataRequest(str(source), Data(**settings), Purpose.DESCRIPTION, holds_out=True, masks=masks))


def mask_pairs(manifest):
    """Return the name of each image's mask, which is None if it has none, and empty text for an empty one."""
    names = dict(enumerate(manifest.files.names())) | {NO_MASK: None, EMPTY_MASK: ""}
    return {names[row]: names[manifest.masks[row]] for row in np.flatnonzero(manifest.is_used)}


def places(source, **settings):
    """Return the class and the split of each image of a dataset."""
    return [(class_name, split) for _, class_name, split in contents(source, **settings)]


MASK_COLORS = np.array([[0, 0, 0], [0, 176, 0], [255, 0, 0]], np.uint8)


def scene(seed):
    """Return a noisy picture of a green box and a red one on gray, and the class of each pixel."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((24, 40), np.uint8)
    for label, size in ((1, 16), (2, 10)):
        top, left = rng.integers(0, [24 - size, 40 - size])
        labels[top : top + size, left : left + size] = label
    pixels = np.array([[90, 90, 90], [20, 200, 20], [220, 20, 20]])[labels] + rng.integers(-20, 20, (24, 40, 3))
    return Image.fromarray(pixels.astype(np.uint8)), labels


def write_scenes(root, kind="colors", counts=(8, 4)):
    """Write images/<split>/N.png and annotations/<split>/N_mask.png, with masks of indices, a palette or colors."""
    for split, count in zip(("train", "val"), counts):
        for folder in ("images", "annotations"):
            (root / folder / split).mkdir(parents=True)
        for number in range(count):
            image, labels = scene([len(split), number])
            mask = Image.fromarray(MASK_COLORS[labels] if kind == "colors" else labels)
            if kind == "palette":
                mask.putpalette(MASK_COLORS.tobytes())
            image.save(root / "images" / split / f"{number}.png")
            mask.save(root / "annotations" / split / f"{number}_mask.png")
    return root
