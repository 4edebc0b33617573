"""PNG and JPEG files, as their encoded bytes or as pixels of shape (height, width, channels)."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import base
from shardmill.input_formats.base import LazyArray
from shardmill.input_formats.image import checks, modes
from shardmill.input_formats.image.modes import PixelFormat
from shardmill.input_formats.trees import BaseTree, InputHandle

_HEADER_BYTES = 64 << 10
_PNG_BIT_DEPTH_OFFSET = 24
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The operation that undoes each EXIF orientation. From 5 on, width and height swap."""
_PLUGINS = {"png": PngImagePlugin.PngImageFile, "jpeg": JpegImagePlugin.JpegImageFile}
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, IndexError, EOFError, struct.error, zlib.error)
_ORIENTATION_NOTE = Note(
    "kept images encoded whose EXIF orientation most decoders ignore (--decode applies it)"
)
_BIT_DEPTH_NOTE = Note("reduced 16-bit images to 8 bits, by image_mode")


class EncodedImage(BaseTree):
    def __init__(self, format: str, handle: InputHandle) -> None:
        super().__init__(handle)
        self.format, self._file, self._decode = format, handle.content, handle.decode

    def get_node(self, path: str) -> LazyArray:
        if path:
            raise base.create_missing_key_error(path)
        return self.describe_pixels() if self._decode else self.describe_bytes()

    def describe_bytes(self) -> LazyArray:
        """The file as one string."""
        array = LazyArray((), np.dtype(object), lambda _: np.array(self._validated_bytes, object))
        array.nbytes = self._file.size
        with contextlib.suppress(Invalid):  # Reading reports it.
            if self._may_have_exif():
                _, _, orientation = self._header
                array.notes = (_ORIENTATION_NOTE,) if orientation > 1 else ()
        return array

    def describe_pixels(
        self, mode: str | None = None, dtype: str | None = None, lossless: bool = True
    ) -> LazyArray:
        """The upright image. With no `mode` or `dtype`, it keeps its own channels or dtype."""
        image, bit_depth, orientation = self._header
        native_dtype = "uint16" if image.mode == "I;16" else "uint8"
        dtype = dtype or native_dtype
        target = PixelFormat(mode, dtype) if mode else None
        channel_count = modes.CHANNEL_COUNTS[mode] if mode else Image.getmodebands(_get_mode(image))
        is_rotated = orientation >= 5
        shape: base.Shape = (*(image.size if is_rotated else image.size[::-1]), channel_count)
        shape = (self.frame_count,) * (self.frame_count > 1) + shape
        decode = functools.cache(lambda: self._decode_pixels(target, lossless))
        array = LazyArray(shape, np.dtype(dtype), lambda region: decode()[region], shape)
        array.is_rotated = is_rotated and self.frame_count == 1
        if not lossless:
            if bit_depth == 16 and "uint8" in (dtype, native_dtype) and mode != "index":
                array.notes = (_BIT_DEPTH_NOTE,)
        elif bit_depth == 16 and native_dtype == "uint8":
            array.problem = Invalid(
                RejectionReason.WRONG_DTYPE,
                "decoding this 16-bit colour PNG would lose its low 8 bits. Keep it encoded, or "
                "set image_mode to convert it.",
            )
        elif dtype != native_dtype:
            array.problem = Invalid(
                RejectionReason.WRONG_DTYPE,
                f"this image is {native_dtype}, but most images of its feature are {dtype}. Set "
                "image_mode: 'index' keeps the values, and the other modes rescale them.",
            )
        return array

    def get_pixel_format(self) -> PixelFormat:
        """The narrowest format that holds any image with this header."""
        image, _, _ = self._header
        mode = "gray" if image.mode in ("1", "L", "I;16") else "rgb"
        if image.mode == "P":
            mode = "index"
        elif image.has_transparency_data:
            mode = "rgba"
        return PixelFormat(mode, "uint16" if image.mode == "I;16" else "uint8")

    @functools.cached_property
    def frame_count(self) -> int:
        """The number of frames that decoding gives."""
        return 1

    @functools.cached_property
    def _bytes(self) -> bytes:
        return self._file.read_exactly(0, self._file.size)

    @functools.cached_property
    def _leading_bytes(self) -> bytes:
        is_small = self._file.size <= _HEADER_BYTES
        return self._bytes if is_small else self._file.read_at(0, _HEADER_BYTES)

    def _may_have_exif(self) -> bool:
        """False for a JPEG with no APP1 segment before its scan, which saves parsing its header."""
        scan_offset = self._leading_bytes.rfind(b"\xff\xda") if self.format == "jpeg" else -1
        return scan_offset < 0 or self._leading_bytes.find(b"\xff\xe1", 0, scan_offset) >= 0

    @functools.cached_property
    def _header(self) -> tuple[ImageFile.ImageFile, int, int]:
        """The image, opened but not loaded, its bit depth and its orientation."""
        start = self._leading_bytes
        try:
            image = self._open_image(start)
        except Invalid:  # Thumbnails and colour profiles can push the size far into the file.
            image = self._open_image(self._bytes)
        is_png = self.format == "png"
        if is_png and "exif" not in image.info:  # Some programs write it after the pixels.
            offset = max(self._file.size - _HEADER_BYTES, 0)
            end = self._file.read_at(offset, _HEADER_BYTES) if offset else start
            if exif := checks.find_exif_chunk(end):
                image.info["exif"] = exif
        return image, start[_PNG_BIT_DEPTH_OFFSET] if is_png else 8, read_orientation(image)

    def _open_image(self, data: bytes) -> ImageFile.ImageFile:
        with self._translate_errors():
            return checks.open_image(_PLUGINS[self.format], data)

    @functools.cached_property
    def _validated_bytes(self) -> bytes:
        with self._translate_errors():
            if self.format == "jpeg":  # Its decoder also checks the header.
                checks.validate_jpeg(self._bytes)
            else:
                self._open_image(self._bytes)
                checks.validate_png(self._bytes)
        return self._bytes

    def _decode_pixels(self, target: PixelFormat | None, lossless: bool) -> Array:
        opened = self._open_image(self._validated_bytes)
        with self._translate_errors():
            if checks.has_multiple_frames(opened, self._validated_bytes):
                raise Invalid(
                    RejectionReason.WRONG_SHAPE,
                    f"this {self.format.upper()} file holds several frames, and decoding reads "
                    "only the first. Keep it encoded, or save each frame as a file.",
                )
            return self._convert_frame(opened, target, lossless)

    def _convert_frame(
        self, frame: Image.Image, target: PixelFormat | None, lossless: bool
    ) -> Array:
        first_frame, bit_depth, orientation = self._header
        image = frame.transpose(_TRANSPOSITIONS[orientation]) if orientation > 1 else frame
        image.load()
        if target:
            return modes.convert_pixels(image, bit_depth, target, lossless)
        mode = _get_mode(first_frame)
        return modes.extract_pixels(image if image.mode == mode else image.convert(mode))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Pillow only ever sees bytes in memory, so its `OSError` means corrupt data."""
        try:
            yield
        except _PILLOW_ERRORS as error:
            detail = f"the {self.format.upper()} image is damaged: {error}."
            raise base.create_corruption_error(detail) from None


open_png = functools.partial(EncodedImage, "png")
open_jpeg = functools.partial(EncodedImage, "jpeg")


def read_orientation(image: ImageFile.ImageFile) -> int:
    """The EXIF orientation. It is 1 if the tag is absent or damaged, as in image viewers."""
    try:
        # The override in `PngImageFile` would load the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (*_PILLOW_ERRORS, TypeError):
        return 1
    return int(orientation) if orientation in _TRANSPOSITIONS else 1


def _get_mode(image: Image.Image) -> str:
    """The Pillow mode of an image that is decoded with no `image_mode`."""
    if image.mode in ("1", "L", "I;16", "LA", "RGB", "RGBA"):
        return "L" if image.mode == "1" else image.mode
    return "RGBA" if image.has_transparency_data else "RGB"
