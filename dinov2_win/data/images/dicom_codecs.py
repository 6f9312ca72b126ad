"""A decoding plugin for pydicom, by which imagecodecs reads JPEG Lossless, JPEG-LS and 12-bit JPEG."""

from typing import Any

import imagecodecs
from pydicom import uid

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)

# pydicom looks for these two names.
DECODER_DEPENDENCIES = dict.fromkeys([*_JPEG, *_JPEG_LS], ("imagecodecs",))


def is_available(syntax: str) -> bool:
    """Return whether this plugin reads a transfer syntax."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Return one frame's samples, interleaved and in their stored color space."""
    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(encoded)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # The same on both sides converts nothing.
        values = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(values.shape[-1] != runner.samples_per_pixel))
    return values.astype(f"<u{runner.bits_allocated // 8}").tobytes()
