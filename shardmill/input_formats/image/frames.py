"""BMP, GIF and WebP files. A decoded animation has the shape (frames, height, width, channels)."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, WebPImagePlugin

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.image import checks
from shardmill.input_formats.image.file import EncodedImage, read_orientation
from shardmill.input_formats.image.modes import PixelFormat
from shardmill.input_formats.libraries import translate_errors

_PLUGINS: dict[str, Callable[[Any], ImageFile.ImageFile]] = {
    "bmp": BmpImagePlugin.BmpImageFile,
    "gif": GifImagePlugin.GifImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
}
_GIF_EXTENSION, _GIF_FRAME, _GIF_TRAILER = b"!,;"


class FramedImage(EncodedImage):
    @override
    @functools.cached_property
    def _header(self) -> tuple[ImageFile.ImageFile, int, int]:
        image = self._open_image(self._leading_bytes if self.format == "bmp" else self._bytes)
        return image, 1 if image.mode == "1" else 8, read_orientation(image)

    @override
    def _open_image(self, data: bytes) -> ImageFile.ImageFile:
        with self._translate_errors():
            return checks.open_image(_PLUGINS[self.format], data)

    @override
    def _translate_errors(self) -> Any:
        return translate_errors(f"the {self.format.upper()} image")

    @override
    @functools.cached_property
    def frame_count(self) -> int:
        with self._translate_errors():
            if self.format == "gif":
                return _count_gif_frames(self._bytes)
            return int(getattr(self._header[0], "n_frames", 1))

    @override
    def get_pixel_format(self) -> PixelFormat:
        """The frames of an animation are composited, and may each have their own palette."""
        pixel_format, (image, _, _) = super().get_pixel_format(), self._header
        if self.frame_count == 1 or pixel_format.mode != "index":
            return pixel_format
        return pixel_format._replace(mode="rgba" if image.has_transparency_data else "rgb")

    @override
    @functools.cached_property
    def _validated_bytes(self) -> bytes:
        data = self._bytes
        with self._translate_errors():
            for frame in self._iterate_frames(data):
                frame.load()
        return data

    def _iterate_frames(self, data: bytes) -> Iterator[Image.Image]:
        image = self._open_image(data)
        if self.format == "bmp" and image.tile[0].codec_name == "raw":
            _, _, offset, arguments = image.tile[0]
            row_bytes: int = arguments[1]  # type: ignore[index,assignment]
            if len(data) <= offset + image.height * row_bytes - 4:  # The last row may lack padding.
                raise ValueError("the file is truncated")
        for index in range(self.frame_count):
            image.seek(index)
            yield image

    @override
    def _decode_pixels(self, target: PixelFormat | None, lossless: bool) -> Array:
        data, is_animation = self._bytes, self.frame_count > 1
        if is_animation and target and target.mode == "index":
            detail = "an animation has no palette indices, since its frames are composited."
            raise Invalid(RejectionReason.WRONG_IMAGE_MODE, f"{detail} Use image_mode 'rgb'.")
        with self._translate_errors():
            frames = [self._convert_frame(f, target, lossless) for f in self._iterate_frames(data)]
            return np.stack(frames) if is_animation else frames[0]


def _count_gif_frames(data: bytes) -> int:
    """Pillow would count the frames of a truncated file without an error."""

    def skip_palette(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    frame_count, offset = 0, 13 + skip_palette(data[10])
    with contextlib.suppress(IndexError):
        while (block_type := data[offset]) != _GIF_TRAILER:
            if block_type == _GIF_FRAME:
                frame_count += 1
                offset += 11 + skip_palette(data[offset + 9])
            elif block_type == _GIF_EXTENSION:
                offset += 2
            else:  # Decoders ignore stray bytes between blocks.
                offset += 1
                continue
            while size := data[offset]:
                offset += size + 1
            offset += 1
        return frame_count
    raise ValueError("the file is truncated before its trailer")


open_bmp = functools.partial(FramedImage, "bmp")
open_gif = functools.partial(FramedImage, "gif")
open_webp = functools.partial(FramedImage, "webp")
