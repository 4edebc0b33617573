"""Converts a decoded image to the mode and dtype of its feature."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason

CHANNEL_COUNTS = {"index": 1, "gray": 1, "rgb": 3, "rgba": 4}

_PILLOW_MODES = {"L": "gray", "RGB": "rgb", "RGBA": "rgba"}
_BYTE_TO_WORD = 257
"""The factor that maps 255 to 65535."""


class PixelFormat(NamedTuple):
    """The mode and dtype of a file or a feature. A palette image has the mode `index`."""

    mode: str
    dtype: str


def extract_pixels(image: Image.Image) -> Array:
    """The values of `image` in its own mode, always with a channel axis."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def convert_pixels(
    image: Image.Image, bit_depth: int, target: PixelFormat, lossless: bool
) -> Array:
    """Returns (height, width, channels). If `lossless`, it never drops colour or transparency."""
    if target.mode == "index":
        return _extract_indices(image, bit_depth, target.dtype)
    if _PILLOW_MODES.get(image.mode) == target.mode and "transparency" not in image.info:
        return _rescale_pixels(extract_pixels(image), target.dtype)
    color, alpha = _split_alpha(image)
    opaque = np.iinfo(color.dtype).max
    if lossless and target.mode != "rgba" and alpha is not None:
        # An image of zeros alone, such as a new canvas, has no content for its alpha to describe.
        is_blank = not (alpha.any() or color.any())
        if alpha.min() < opaque and not is_blank:
            raise _create_loss_error("transparency", target.mode)
    if target.mode == "gray" and color.shape[2] > 1:
        if lossless and not _is_gray(color):
            raise _create_loss_error("colour", target.mode)
        color = extract_pixels(Image.fromarray(color).convert("L"))
    pixels = np.empty((*color.shape[:2], CHANNEL_COUNTS[target.mode]), color.dtype)
    pixels[..., :3] = color
    pixels[..., 3:] = opaque if alpha is None else alpha
    return _rescale_pixels(pixels, target.dtype)


def _split_alpha(image: Image.Image) -> tuple[Array, Array | None]:
    """One or three colour channels, and the alpha channel if the image has transparency data."""
    if image.mode == "P":
        image = image.convert("RGBA")
    elif image.mode in ("1", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels = extract_pixels(image)
    if image.mode in ("LA", "RGBA"):
        return pixels[..., :-1], pixels[..., -1:]
    if (transparent_color := image.info.get("transparency")) is None:
        return pixels, None
    is_opaque = np.any(pixels != np.array(transparent_color), axis=2, keepdims=True)
    return pixels, is_opaque.astype(pixels.dtype) * np.iinfo(pixels.dtype).max


def _extract_indices(image: Image.Image, bit_depth: int, dtype: str) -> Array:
    """The stored palette indices or grey levels. They are class numbers, so are never scaled."""
    if image.mode == "P":
        return extract_pixels(image).astype(dtype, copy=False)
    color, _ = _split_alpha(image)
    if not _is_gray(color):
        raise Invalid(
            RejectionReason.WRONG_IMAGE_MODE,
            "image_mode is 'index', but this image has colours and no palette, so it stores no "
            "class indices. Use image_mode 'rgb', and map colours to classes in a step.",
        )
    indices = color[..., :1]
    if bit_depth < 8:  # Pillow has scaled the levels to 0-255.
        indices = indices // (255 // (2**bit_depth - 1))
    if bit_depth > 8 * color.itemsize or indices.max() > np.iinfo(dtype).max:
        detail = f"this image's 16-bit indices cannot be read as {dtype}."
        raise Invalid(RejectionReason.WRONG_DTYPE, detail)
    return indices.astype(dtype, copy=False)


def _rescale_pixels(pixels: Array, dtype: str) -> Array:
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(dtype) if dtype == "uint8" else pixels.astype(dtype) * _BYTE_TO_WORD


def _is_gray(color: Array) -> bool:
    return bool((color == color[..., :1]).all())


def _create_loss_error(lost_content: str, mode: str) -> Invalid:
    return Invalid(
        RejectionReason.WRONG_IMAGE_MODE,
        f"converting this image to '{mode}', the mode of most images of its feature, would drop "
        f"its {lost_content}. Set image_mode (rgb, rgba, gray or index) to convert all images.",
    )
