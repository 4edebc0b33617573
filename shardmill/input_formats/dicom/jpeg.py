"""A pydicom decoding plugin on imagecodecs, for the JPEG variants that Pillow lacks."""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

_LABEL = "shardmill"
_DECODER_NAMES = {
    uid.JPEGExtended12Bit: "jpeg_decode",
    uid.JPEGLossless: "jpeg_decode",
    uid.JPEGLosslessSV1: "jpeg_decode",
    uid.JPEGLSLossless: "jpegls_decode",
    uid.JPEGLSNearLossless: "jpegls_decode",
    uid.JPEG2000: "jpeg2k_decode",
    uid.JPEG2000Lossless: "jpeg2k_decode",
    uid.HTJ2K: "jpeg2k_decode",
    uid.HTJ2KLossless: "jpeg2k_decode",
    uid.HTJ2KLosslessRPCL: "jpeg2k_decode",
}


def is_available(transfer_syntax: str) -> bool:
    """pydicom requires this name."""
    return transfer_syntax in _DECODER_NAMES


def decode_frame(data: bytes, runner: Any) -> bytearray:
    name = _DECODER_NAMES[runner.transfer_syntax]
    if not data.rstrip(b"\0\xff").endswith(b"\xff\xd9"):  # libjpeg would fill in the rest.
        raise ValueError("the frame is truncated before its end marker")
    options = {}
    if name == "jpeg_decode" and runner.samples_per_pixel == 3:  # pydicom converts the colours.
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}
    pixels = getattr(imagecodecs, name)(data, **options)
    if runner.samples_per_pixel > 1:
        is_planar = pixels.shape[-1] != runner.samples_per_pixel
        runner.set_option("planar_configuration", int(is_planar))
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return bytearray(pixels.tobytes())


def register_plugin() -> None:
    for transfer_syntax in _DECODER_NAMES:
        get_decoder(transfer_syntax).add_plugin(_LABEL, (__name__, "decode_frame"))
