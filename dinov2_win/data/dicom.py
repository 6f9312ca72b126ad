"""Reading DICOM files through pydicom, as a viewer shows them."""

from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from dinov2_win.data.raw_image import Header, RawImage, check_size
from dinov2_win.data.source import UnreadableImage

INSTALL_ADVICE = "To read them, run: pip install pydicom"
MAX_FRAMES = 100_000

_PREAMBLE_BYTES = 128
_FIRST_TAGS = (b"\x02\0\0\0", b"\x02\0\x01\0", b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0")


def is_dicom(file: BinaryIO) -> bool:
    """Return whether a file has DICOM's mark, or as old files do, starts with one of its first tags."""
    start = file.read(_PREAMBLE_BYTES + 4)
    file.seek(0)
    return start[_PREAMBLE_BYTES:] == b"DICM" or start.startswith(_FIRST_TAGS)


def read_header(file: BinaryIO) -> Header:
    """Return the size of a file's frames. A report has no frames."""
    return _header(_pydicom().dcmread(file, stop_before_pixels=True, force=True))


def read_frame(file: BinaryIO, frame: int, max_pixels: int) -> RawImage:
    """Return one frame in its modality's units, such as Hounsfield's, with the file's window as its range."""
    pydicom = _pydicom()
    tags = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    header = _header(tags)
    check_size(header.width, header.height, header.bands, max_pixels)
    stored = _stored_values(file, tags, frame)

    kind = tags.get("PhotometricInterpretation", "")
    if kind == "PALETTE COLOR":
        return RawImage(pydicom.pixels.apply_color_lut(stored, tags))
    if stored.ndim == 3:  # pydicom has converted it to RGB.
        return RawImage(stored)

    modality = _of_frame(tags, frame, "PixelValueTransformationSequence")
    is_left_empty = any(
        name in modality and modality.get(name) is None for name in ("RescaleSlope", "RescaleIntercept")
    )
    values = stored if is_left_empty else pydicom.pixels.apply_modality_lut(stored, modality)
    display = _of_frame(tags, frame, "FrameVOILUTSequence")
    window = _window(display)
    if window is None and display.get("VOILUTSequence"):
        values = pydicom.pixels.apply_voi(values.astype(np.int64), display)
    if values.dtype != np.uint8 or window:
        values = values.astype(np.float32)
        if tags.get("PixelPaddingValue") is not None:
            values[stored == tags.PixelPaddingValue] = np.nan
    return RawImage(values[..., None], value_range=window, is_inverted=kind == "MONOCHROME1")


def _pydicom() -> ModuleType:
    try:
        import pydicom.pixels
    except ImportError:
        raise UnreadableImage(f"it is one of the DICOM files. {INSTALL_ADVICE}") from None
    return pydicom


def _header(tags: Any) -> Header:
    if "SOPClassUID" not in tags and "Rows" not in tags:
        raise UnreadableImage("it is cut short, or not a DICOM file")
    frames = int(tags.get("NumberOfFrames") or 1) if "Rows" in tags else 0
    if not 0 <= frames <= MAX_FRAMES:
        raise UnreadableImage(f"it claims {frames:,} frames, and the limit is {MAX_FRAMES:,}")
    bits = tags.get("BitsStored") or tags.get("BitsAllocated", 8)
    return Header(tags.get("Columns", 0), tags.get("Rows", 0), tags.get("SamplesPerPixel", 1), bits, frames)


def _stored_values(file: BinaryIO, tags: Any, frame: int) -> np.ndarray:
    """pydicom reads one frame by itself, except from a file that is deflated whole or lacks its preamble."""
    pydicom = _pydicom()
    file.seek(0)
    syntax = tags.file_meta.get("TransferSyntaxUID")
    if tags.preamble is not None and syntax not in (None, pydicom.uid.DeflatedExplicitVRLittleEndian):
        return pydicom.pixels.pixel_array(file, index=frame)
    whole = pydicom.dcmread(file, force=True)
    whole.file_meta.TransferSyntaxUID = syntax or pydicom.uid.ImplicitVRLittleEndian
    return pydicom.pixels.pixel_array(whole, index=frame)


def _of_frame(tags: Any, frame: int, sequence: str) -> Any:
    """Enhanced files keep these tags in a `sequence`, for each frame or for all. Others keep them at the top."""
    groups = [
        *tags.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *tags.get("SharedFunctionalGroupsSequence", []),
    ]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), tags)


def _window(tags: Any) -> tuple[float, float] | None:
    """Return the ends of the first window (DICOM PS3.3, C.11.2.1.2)."""
    if tags.get("WindowCenter") is None or tags.get("WindowWidth") is None:
        return None
    center, width = (float(np.ravel(values)[0]) for values in (tags.WindowCenter, tags.WindowWidth))
    if tags.get("VOILUTFunction", "LINEAR") == "LINEAR":
        center -= 0.5
        width -= 1
    return (center - width / 2, center + width / 2) if width > 0 else None
