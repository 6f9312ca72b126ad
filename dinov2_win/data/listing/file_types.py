"""Telling images from other files, by their names where those say anything."""

import functools
import importlib.util
from collections.abc import Callable
from typing import BinaryIO

from PIL import Image

from dinov2_win.data.images.dicom import is_dicom
from dinov2_win.data.images.formats import pillow_formats
from dinov2_win.data.listing import reasons

DICOM_EXTENSIONS = {"dcm", "dic", "dicom", "ima"}
ANNOTATION_EXTENSIONS = ("json", "txt")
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


def why_no_image(kind: str) -> str:
    """Return the reason to leave out a file of which `kind_of` has returned `kind`, or else nothing."""
    if kind in DICOM_EXTENSIONS and not _has_pydicom():
        return reasons.NEEDS_PYDICOM
    if kind in image_extensions():
        return ""
    return reasons.UNKNOWN_FORMAT if kind in _UNSUPPORTED else reasons.NOT_AN_IMAGE


def why_hidden(name: str) -> str:
    """Return the reason to leave out a file whose path, such as `a/.b/c.jpg`, is hidden, or else nothing."""
    *folders, file = name.split("/")
    if any(map(is_junk, folders)):
        return reasons.IN_HIDDEN_FOLDER
    if not is_junk(file):
        return ""
    is_resource_fork = file.startswith("._")  # which macOS writes beside each file
    return reasons.HIDDEN if extension(file) in image_extensions() and not is_resource_fork else reasons.NOT_AN_IMAGE


def folder_of(name: str) -> str:
    """Return `a/b` for `a/b/c.jpg`, and nothing for `c.jpg`."""
    return name.rpartition("/")[0]


def folder_order(name: str) -> str:
    """Return a key that sorts paths as a folder is scanned: its files, and then each of its subfolders."""
    folder, slash, file = name.rpartition("/")
    return (folder + slash).replace("/", "\0") + "\0" + file


@functools.cache
def _has_pydicom() -> bool:
    return importlib.util.find_spec("pydicom") is not None
