"""Telling images from other files, by their names where those say anything."""

import functools
import importlib.util
import logging
from collections import Counter
from collections.abc import Callable
from typing import BinaryIO

from PIL import Image

from dinov2_win.data.dicom import INSTALL_ADVICE, is_dicom
from dinov2_win.data.formats import pillow_formats

log = logging.getLogger(__name__)

FIRST_RELEASE_EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm"}
DICOM_EXTENSIONS = {"dcm", "dic", "dicom", "ima"}
ARCHIVE_EXTENSIONS = {"tar", "zip"}
_OTHER_NAMES = {"mpo", "svs", "ndpi", "scn", "btf", "tf8", "gtif", "gtiff", "qptiff"}  # for JPEG and for TIFF
_JUNK = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "thumbs.db", "desktop.ini", "dicomdir"}
# Files that people would expect to be trained on, so that passing over them deserves a warning.
_UNSUPPORTED = {
    "heic", "heif", "avif", "jxl", "jxr", "jp2", "j2k", "svg", "eps", "exr", "hdr", "xcf",  # Other image formats.
    "nii", "nrrd", "mha", "mhd", "czi", "nd2", "lif", "lsm", "mrxs", "vsi",  # Scans and microscopes' files.
    "npy", "npz", "h5", "hdf", "hdf5", "nc", "mat", "img", "ecw", "sid",  # Arrays and maps.
    "cr2", "cr3", "nef", "arw", "dng", "raf", "orf", "rw2", "raw",  # Cameras' raw files.
    "gz", "tgz", "bz2", "xz", "7z", "rar", "zip", "tar",  # Archives that are compressed whole, or lie inside another.
}  # fmt: skip
_NEEDS_PYDICOM = "DICOM files"


def is_junk(name: str) -> bool:
    """Return whether a file or folder is hidden, or is an operating system's own."""
    return name.startswith(".") or name.lower() in _JUNK


def extension(name: str) -> str:
    """Return what follows the last dot of a file's name, in lower case. A number, as in DICOM's names, is none."""
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() if stem and "/" not in suffix and not suffix.isdecimal() else ""


@functools.cache
def image_extensions() -> frozenset[str]:
    """Return the extensions of all the files that are taken for images."""
    of_pillow = {dotted[1:] for dotted, name in Image.registered_extensions().items() if name in pillow_formats()}
    return frozenset(of_pillow | _OTHER_NAMES | DICOM_EXTENSIONS)


def kind_of(name: str, open_file: Callable[[], BinaryIO]) -> str:
    """Return a file's extension. If it has none, return `dcm` or `png` if its content shows an image."""
    if suffix := extension(name):
        return suffix
    try:
        with open_file() as file:
            if is_dicom(file):
                return "dcm"
            Image.open(file, formats=pillow_formats())
    except Image.DecompressionBombError:  # Our own limit decides, when it is read.
        pass
    except Exception:  # Pillow's readers raise nearly anything on other files.
        return ""
    return "png"


class FileSorter:
    """Says which files of one source are images, and counts the others."""

    def __init__(self, as_first_release: bool = False) -> None:
        self.left_out: Counter[str] = Counter()
        self._as_first_release = as_first_release
        self._extensions = FIRST_RELEASE_EXTENSIONS if as_first_release else image_extensions()
        self._has_pydicom = importlib.util.find_spec("pydicom") is not None

    def is_image(self, name: str, kind: str) -> bool:
        """Decide on the file `name`, of which `kind_of` has returned `kind`."""
        if self._as_first_release:  # It went by the name alone.
            kind = extension(name)
        if kind in DICOM_EXTENSIONS and not self._has_pydicom:
            self.left_out[_NEEDS_PYDICOM] += 1
        elif kind in self._extensions:
            return True
        else:
            self.left_out[f".{kind} files" if kind else "files without an extension"] += 1
        return False


def warn_of_unread_images(left_out: Counter[str], place: str) -> None:
    """Warn of those files that a `FileSorter` has left out, and that seem to hold images."""
    if left_out[_NEEDS_PYDICOM]:
        log.warning("Ignoring %d DICOM files in %s. %s", left_out[_NEEDS_PYDICOM], place, INSTALL_ADVICE)
    counts = [f"{left_out[f'.{kind} files']} .{kind}" for kind in sorted(_UNSUPPORTED) if left_out[f".{kind} files"]]
    if counts:
        log.warning(
            "Ignoring files in %s whose format cannot be read: %s. Convert or unpack them.", place, ", ".join(counts)
        )


def advice_without_images(left_out: Counter[str]) -> str:
    """Say what would be read, for a source in which nothing was."""
    if left_out[_NEEDS_PYDICOM]:
        return f"It has DICOM files. {INSTALL_ADVICE}"
    return (
        "These are read: jpg, png, tif, webp, bmp and whatever else Pillow opens, DICOM, and tar and zip files of them."
    )
