"""Checks that a PNG or JPEG file is complete, at a fraction of the cost of decoding it.

Pillow alone is not enough: it fills in missing rows, skips checksums, accepts some files that
TensorFlow rejects, and any code can tell it to pad a short file.
"""

import contextlib
import io
import re
import struct
import threading
from collections.abc import Callable, Iterator

import simplejpeg
from isal import igzip_lib, isal_zlib
from PIL import Image, ImageFile, JpegImagePlugin, MpoImagePlugin, PngImagePlugin

from shardmill.input_formats.base import PNG_SIGNATURE

_PNG_PALETTE = 3
"""The colour type of a PNG file whose pixels are palette indices."""

_PNG_CHANNELS = {0: 1, 2: 3, _PNG_PALETTE: 1, 4: 2, 6: 4}
_CRITICAL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_MAX_FILTER_TYPE = 4
_INFLATE_BYTES = 1 << 20
_ADAM7_ORIGINS = ((0, 0), (4, 0), (0, 4), (2, 0), (0, 2), (1, 0), (0, 1))
_ADAM7_STEPS = ((8, 8), (8, 8), (4, 8), (4, 4), (2, 4), (2, 2), (1, 2))
"""The first column and row of each pass of an interlaced image, and its steps."""

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""Any JPEG marker but those that may lie within a scan."""
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_OTHER_FRAMES = (0xC3, 0xC9, 0xCA)
_TABLES = (0xC4, 0xCC, 0xDB, 0xDC, 0xDD)
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_IGNORED_MESSAGE = re.compile("extraneous bytes|Invalid SOS parameters|progression|subsampling")
"""libjpeg's warnings that lose no pixel, and sampling factors that only TurboJPEG rejects."""
_MP_ENTRIES_TAG = 0xB002
_AUXILIARY_METADATA = re.compile(rb"hdrgm:|HDRGainMap|AuxiliaryImageType|iso:ts:21496|GDepth")
"""Marks a gain map, a depth map or a matte."""

_pixel_limit_lock = threading.Lock()


def open_image[T](plugin: Callable[[io.BytesIO], T], data: bytes) -> T:
    """Parses the header of `data` with a Pillow plugin, without Pillow's limit on pixels."""
    try:
        return plugin(io.BytesIO(data))
    except Image.DecompressionBombError:
        # The JPEG plugin applies the limit itself. It is global, so it is lifted only briefly.
        with _pixel_limit_lock:
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                return plugin(io.BytesIO(data))
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def validate_jpeg(data: bytes) -> None:
    """Raises `ValueError` or `OSError` unless the first image in `data` decodes completely."""
    marker, start, _ = next(s for s in _iterate_segments(data) if s[0] not in _METADATA + _TABLES)
    if marker in _HUFFMAN_FRAMES:
        height, width = struct.unpack_from(">HH", data, start + 5)
        # Each 8x8 block takes a bit or more. This bounds the memory that a false size can claim.
        if height * width > 64 * 8 * len(data):
            raise ValueError(f"{len(data):,} bytes cannot hold {width} x {height} pixels")
        if not _find_decoder_message(data):
            return
    # libjpeg reports only its first warning, so one about metadata could hide one about pixels.
    stripped = _strip_metadata(data)
    message = _find_decoder_message(stripped) if marker in _HUFFMAN_FRAMES else None
    if message and not _IGNORED_MESSAGE.search(message):
        raise ValueError(message)
    open_image(JpegImagePlugin.JpegImageFile, data).load()


def _find_decoder_message(data: bytes) -> str | None:
    """The error or first warning of a decode at 1/8 scale, which still reads every coefficient."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return None


def _iterate_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and stop of each segment of the first image. A scan includes its data."""
    match = _MARKER.search(data, 2)
    while match:
        marker, start = match[0][1], match.start()
        if marker == _END_OF_IMAGE:
            yield marker, start, match.end()
            return
        stop = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        match = _MARKER.search(data, stop)
        yield marker, start, match.start() if match and marker == _START_OF_SCAN else stop
    raise ValueError("the file is truncated before its end marker")


def _strip_metadata(data: bytes) -> bytes:
    required = (*_HUFFMAN_FRAMES, *_OTHER_FRAMES, *_TABLES, _START_OF_SCAN, _END_OF_IMAGE)
    segments = [data[:2]]
    for marker, start, stop in _iterate_segments(data):
        if marker in required:
            segments.append(data[start:stop])
        elif marker not in _METADATA:
            raise ValueError(f"invalid marker 0x{marker:02x} at byte {start:,}")
    return b"".join(segments)


def validate_png(data: bytes) -> None:
    """Raises `ValueError` unless the chunks are intact and hold every row of the image."""
    view, names = memoryview(data), [b""]
    compressed: list[memoryview] = []
    for name, start, stop in _iterate_chunks(data):
        is_critical = name[:1].isupper()
        if not name.isalpha() or (is_critical and name not in _CRITICAL_CHUNKS):
            raise ValueError(f"unknown chunk {name!r} at byte {start:,}")
        if (is_critical or name == b"fdAT") and not _is_chunk_intact(view[start:stop]):
            raise ValueError(f"wrong checksum of chunk {name.decode()} at byte {start:,}")
        # Decoders stop at the first chunk that interrupts the pixel data.
        if name != b"IDAT" or not compressed or names[-1] == b"IDAT":
            names.append(name)
            compressed += [view[start + 8 : stop - 4]] if name == b"IDAT" else []
    width, height, bit_depth, color_type, _, _, interlaced = struct.unpack_from(">II5B", data, 16)
    if names[1] != b"IHDR" or color_type not in _PNG_CHANNELS or not compressed:
        raise ValueError("the file has no valid IHDR chunk or no IDAT chunk")
    if color_type == _PNG_PALETTE and b"PLTE" not in names[: names.index(b"IDAT")]:
        raise ValueError("the palette is missing")
    pixel_bits = bit_depth * _PNG_CHANNELS[color_type]
    passes = []
    grids = zip(_ADAM7_ORIGINS, _ADAM7_STEPS, strict=True) if interlaced else [((0, 0), (1, 1))]
    for (column, row), (column_step, row_step) in grids:
        if column_count := len(range(column, width, column_step)):
            row_bytes = 1 + (column_count * pixel_bits + 7) // 8
            passes.append((len(range(row, height, row_step)), row_bytes))
    try:
        _validate_rows(b"".join(compressed), passes)
    except (igzip_lib.IsalError, EOFError) as error:  # type: ignore[misc]
        raise ValueError(f"the pixel data does not inflate ({error})") from None


def _is_chunk_intact(chunk: bytes | memoryview) -> bool:
    """Whether the checksum of a PNG chunk, given from its length field on, is correct."""
    return isal_zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def find_exif_chunk(data: bytes) -> bytes | None:
    """The content of the last eXIf chunk in the end of a PNG file."""
    start = data.rfind(b"eXIf") - 4
    chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
    return chunk[8:-4] if start >= 0 and _is_chunk_intact(chunk) else None


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and stop of each chunk up to IEND."""
    name, stop = b"", len(PNG_SIGNATURE)
    while name != b"IEND":
        start, name = stop, data[stop + 4 : stop + 8]
        stop = start + 12 + int.from_bytes(data[start : start + 4])
        if stop > len(data):
            raise ValueError("the file is truncated before its IEND chunk")
        yield name, start, stop


def _validate_rows(compressed: bytes, passes: list[tuple[int, int]]) -> None:
    """Inflates in bounded memory. `passes` has the row count and the bytes per row of each pass."""
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    for row_count, row_bytes in passes:
        pass_bytes = row_count * row_bytes
        for offset in range(0, pass_bytes, _INFLATE_BYTES):
            size = min(_INFLATE_BYTES, pass_bytes - offset)
            block, compressed = inflater.decompress(compressed, size), b""
            if len(block) < size:
                raise ValueError("the pixel data ends before the last row")
            if max(block[-offset % row_bytes :: row_bytes], default=0) > _MAX_FILTER_TYPE:
                raise ValueError("a row has an invalid filter type")
    while not inflater.eof:
        if not inflater.decompress(b"", _INFLATE_BYTES) and not inflater.eof:
            raise ValueError("the pixel data ends before its checksum")


def has_multiple_frames(image: ImageFile.ImageFile, data: bytes) -> bool:
    """Whether the valid file `data`, opened as `image`, is an animation, a stereo pair or a stream."""
    if isinstance(image, PngImagePlugin.PngImageFile):
        end_offset = max(stop for _, _, stop in _iterate_chunks(data))
        return image.n_frames > 1 or data.startswith(PNG_SIGNATURE, end_offset)
    # A secondary image that cannot be opened was stripped by an editor, which left its entry.
    errors = OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError
    with contextlib.suppress(*errors):
        if "mp" in image.info:
            return _has_multiple_mpo_frames(data)
        if b"\xff\xd9\xff\xd8\xff" in data:  # Motion JPEG is one file after another.
            end_offset = max(stop for _, _, stop in _iterate_segments(data))
            return _is_frame(open_image(JpegImagePlugin.JpegImageFile, data[end_offset:]), image)
    return False


def _has_multiple_mpo_frames(data: bytes) -> bool:
    primary, secondary = (open_image(JpegImagePlugin.jpeg_factory, data) for _ in range(2))
    if not isinstance(secondary, MpoImagePlugin.MpoImageFile) or not secondary.mpinfo:
        return False
    for index, entry in enumerate(secondary.mpinfo[_MP_ENTRIES_TAG][1:], 1):
        image_type = entry["Attribute"]["MPType"]
        if image_type.startswith("Multi-Frame"):
            return True
        # Phones leave the type of a gain map undefined, and Pillow that of a frame.
        if image_type in ("Undefined", "Baseline MP Primary Image"):
            secondary.seek(index)
            if _is_frame(secondary, primary):
                return True
    return False


def _is_frame(secondary: JpegImagePlugin.JpegImageFile, primary: ImageFile.ImageFile) -> bool:
    """A preview is smaller than the primary image, has fewer channels, or is marked as one."""
    is_smaller = secondary.width * secondary.height < primary.width * primary.height
    is_marked = any(_AUXILIARY_METADATA.search(content) for _, content in secondary.applist)
    return not (is_smaller or len(secondary.getbands()) < len(primary.getbands()) or is_marked)
