"""Reading DICOM files through pydicom, as a viewer shows them."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dinov2_win.data.images.image_ref import Recent, UnreadableImage
from dinov2_win.data.images.raw_image import Header, RawImage, ScanFacts, check_size

INSTALL_ADVICE = "To read them, run: pip install pydicom"
MAX_FRAMES = 100_000

_PREAMBLE_BYTES = 128
# Old files have no preamble, and begin with one of the first tags of the groups 2 or 8.
_FIRST_TAGS = (
    *(b"\x02\0%c\0" % element for element in (0x00, 0x01, 0x02, 0x03, 0x10)),
    *(b"\x08\0%c\0" % element for element in (0x00, 0x05, 0x08, 0x16)),
)
_PIXEL_KEYWORDS = {b"\x08\0": "FloatPixelData", b"\x09\0": "DoubleFloatPixelData"}  # by the tag's element
_PIXEL_VRS = (b"OB", b"OW", b"OF", b"OD", b"UN")
_LEAST_BYTES_OF_A_PACKED_FRAME = 10


class _Parsed(NamedTuple):
    """A file's tags, and where its pixels begin. Without that place, the tags include the pixels."""

    tags: Any
    pixels_at: int | None
    header: Header

    @property
    def kept_bytes(self) -> int:
        """Return about how much memory this takes. Parsed tags are far larger than stored ones."""
        return self.header.nbytes * self.header.frames if self.pixels_at is None else 100 * self.pixels_at + (1 << 20)


# Parsing a long scan's tags for each of its frames would take the square of the time.
_recent_files: Recent[_Parsed] = Recent(256 << 20, lambda own: own.kept_bytes)


def is_dicom(file: BinaryIO) -> bool:
    """Return whether a file has DICOM's mark, or as old files do, starts with one of its first tags."""
    start = file.read(_PREAMBLE_BYTES + 4)
    file.seek(0)
    return start[_PREAMBLE_BYTES:] == b"DICM" or start.startswith(_FIRST_TAGS)


def read_header(file: BinaryIO, key: Hashable) -> Header:
    """Return the size of the frames of the file that `key` stands for. A report has no frames."""
    return _parsed(file, key).header


def read_scan_facts(file: BinaryIO, key: Hashable) -> ScanFacts:
    """Return a file's number of frames, and whose they are."""
    parsed = _parsed(file, key)
    subjects = (str(parsed.tags.get(name) or "") for name in ("PatientID", "StudyInstanceUID", "SeriesInstanceUID"))
    return ScanFacts(parsed.header.frames, *subjects)


def read_frame(file: BinaryIO, key: Hashable, frame: int, max_pixels: int) -> RawImage:
    """Return one frame in its modality's units, such as Hounsfield's, with what the file says on showing them."""
    parsed = _parsed(file, key)
    tags, _, header = parsed
    check_size(header.width, header.height, header.bands, max_pixels)
    stored = _stored_values(file, parsed, frame)

    kind = tags.get("PhotometricInterpretation", "")
    if kind == "PALETTE COLOR":
        return RawImage(_palette_colors(stored, tags))
    if stored.ndim == 3:  # pydicom has converted it to RGB.
        return RawImage(stored, value_range=(0, 2**header.bits - 1))

    modality = _of_frame(tags, frame, "PixelValueTransformationSequence")
    is_left_empty = any(
        name in modality and modality.get(name) is None for name in ("RescaleSlope", "RescaleIntercept")
    )
    values = stored if is_left_empty else _pydicom().pixels.apply_modality_lut(stored, modality)
    value_range, curve = _display(_of_frame(tags, frame, "FrameVOILUTSequence"))
    if value_range is None and values.dtype == np.uint8 and header.bits < 8:
        value_range = (0, 2**header.bits - 1)
    if values.dtype != np.uint8 or value_range:
        values = values.astype(np.float32)
        if tags.get("PixelPaddingValue") is not None:
            values[stored == tags.PixelPaddingValue] = np.nan
    return RawImage(values[..., None], value_range=value_range, is_inverted=kind == "MONOCHROME1", curve=curve)


def _pydicom() -> ModuleType:
    try:
        import pydicom.pixels
    except ImportError:
        raise UnreadableImage(f"it is one of the DICOM files. {INSTALL_ADVICE}") from None
    return pydicom


@functools.cache
def _decoder(syntax: str) -> Any:
    decoder = _pydicom().pixels.get_decoder(syntax)
    from dinov2_win.data.images import dicom_codecs

    if dicom_codecs.is_available(syntax):
        with contextlib.suppress(ValueError):  # It is there already.
            decoder.add_plugin("imagecodecs", (dicom_codecs.__name__, "decode_frame"))
    return decoder


def _parsed(file: BinaryIO, key: Hashable) -> _Parsed:
    return _parse(file) if key is None else _recent_files.get(key, lambda: _parse(file))


def _parse(file: BinaryIO) -> _Parsed:
    pydicom = _pydicom()
    tags = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    pixels_at = file.tell()
    header = _header(tags)
    syntax = tags.file_meta.get("TransferSyntaxUID") or pydicom.uid.ImplicitVRLittleEndian
    if syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
        file.seek(0)
        tags = pydicom.dcmread(file, force=True)
        _check_frame_count(header, len(tags.get("PixelData", b"")), is_packed=False)
        return _Parsed(tags, None, header)

    tags.file_meta.TransferSyntaxUID = syntax
    _check_frame_count(
        header, file.seek(0, os.SEEK_END) - pixels_at, syntax.is_transfer_syntax and syntax.is_compressed
    )
    return _Parsed(tags, pixels_at, header)


def _header(tags: Any) -> Header:
    if "SOPClassUID" not in tags and "Rows" not in tags:
        raise UnreadableImage("it is cut short, or not a DICOM file")
    frames = int(tags.get("NumberOfFrames") or 1) if "Rows" in tags else 0
    if not 0 <= frames <= MAX_FRAMES:
        raise UnreadableImage(f"it claims {frames:,} frames, and the limit is {MAX_FRAMES:,}")
    bits = tags.get("BitsStored") or tags.get("BitsAllocated", 8)
    return Header(tags.get("Columns", 0), tags.get("Rows", 0), tags.get("SamplesPerPixel", 1), bits, frames)


def _check_frame_count(header: Header, pixel_bytes: int, is_packed: bool) -> None:
    """A file that was cut a little short keeps its earlier frames."""
    frame_bytes = _LEAST_BYTES_OF_A_PACKED_FRAME if is_packed else header.width * header.height * header.bits / 8
    if header.frames > 1 and header.frames * frame_bytes > 2 * pixel_bytes:
        raise UnreadableImage(f"it claims {header.frames:,} frames, and is too small for them")


def _stored_values(file: BinaryIO, parsed: _Parsed, frame: int) -> np.ndarray:
    pydicom = _pydicom()
    tags = parsed.tags
    if parsed.pixels_at is None:
        return pydicom.pixels.pixel_array(tags, index=frame)

    # The element's own bytes say whether it has a VR, since some files do not keep to their syntax.
    file.seek(parsed.pixels_at)
    element = file.read(8)
    vr = element[4:6] if element[4:6] in _PIXEL_VRS else None
    if len(element) < 8:
        raise UnreadableImage("it has no pixels, or is cut short")
    file.seek(4 if vr else 0, os.SEEK_CUR)
    options = pydicom.pixels.as_pixel_options(
        tags, pixel_keyword=_PIXEL_KEYWORDS.get(element[2:4], "PixelData"), pixel_vr=vr and vr.decode()
    )
    values, _ = _decoder(tags.file_meta.TransferSyntaxUID).as_array(file, index=frame, **options)
    return values


def _palette_colors(indices: np.ndarray, tags: Any) -> np.ndarray:
    if "RedPaletteColorLookupTableData" in tags:
        descriptor = tags.RedPaletteColorLookupTableDescriptor
        tables = (tags[f"{color}PaletteColorLookupTableData"].value for color in ("Red", "Green", "Blue"))
        table = np.stack([_table(descriptor, data) for data in tables], axis=1)
        return _look_up(table >> (8 if table.max() > 255 else 0), descriptor[1], indices).astype(np.uint8)
    colors = _pydicom().pixels.apply_color_lut(indices, tags)[..., :3]  # Its tables are in segments.
    return (colors >> 8 * (colors.itemsize - 1)).astype(np.uint8)


def _table(descriptor: Any, data: Any) -> np.ndarray:
    """Return the entries of a lookup table. Those of 8 bits may each have a byte, or two."""
    if not isinstance(data, bytes):
        return np.atleast_1d(np.array(data, np.uint16))
    count = descriptor[0] or 1 << 16
    return np.frombuffer(data, "<u2" if len(data) >= 2 * count else np.uint8, count).astype(np.uint16)


def _look_up(table: np.ndarray, first_value: int, values: np.ndarray) -> np.ndarray:
    return table[(np.nan_to_num(values).astype(np.int64) - first_value).clip(0, len(table) - 1)]


def _of_frame(tags: Any, frame: int, sequence: str) -> Any:
    """Enhanced files keep these tags in a `sequence`, for each frame or for all. Others keep them at the top."""
    of_frames = tags.get("PerFrameFunctionalGroupsSequence", [])
    groups = [*([of_frames[frame]] if frame < len(of_frames) else []), *tags.get("SharedFunctionalGroupsSequence", [])]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), tags)


def _display(tags: Any) -> tuple[tuple[float, float] | None, Callable[[np.ndarray], np.ndarray] | None]:
    """Return black and white, and any curve that comes first: by the first window, or else the first table.

    DICOM PS3.3, C.11.2 has the formulas.
    """
    if tags.get("WindowCenter") is not None and tags.get("WindowWidth") is not None:
        center, width = (float(np.ravel(values)[0]) for values in (tags.WindowCenter, tags.WindowWidth))
        function = tags.get("VOILUTFunction") or "LINEAR"
        if function == "SIGMOID" and width > 0:
            return (-1, 1), lambda values: np.tanh(2 * (values - center) / width)  # tanh(x / 2) = 2 sigmoid(x) - 1
        if function == "LINEAR":
            center -= 0.5
            width -= 1
        if width > 0:
            return (center - width / 2, center + width / 2), None
    if not tags.get("VOILUTSequence"):
        return None, None
    item = tags.VOILUTSequence[0]
    _, first_value, bits = item.LUTDescriptor
    table = _table(item.LUTDescriptor, item.LUTData).astype(np.float32)
    return (0, max(2**bits - 1, table.max())), functools.partial(_look_up, table, first_value)
