"""TIFF, BigTIFF, OME-TIFF, ImageJ and GeoTIFF. tifffile parses them and decodes each segment."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

import numpy as np
import tifffile

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import (
    LazyArray,
    Shape,
    create_missing_key_error,
    create_truncation_error,
    get_full_region,
)
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.chunks import ChunkDecoder, ChunkedArray
from shardmill.input_formats.contiguous import Buffer, ByteSource
from shardmill.input_formats.geotiff import apply_band_scaling, read_affine
from shardmill.input_formats.libraries import MAX_CHUNK_BYTES, open_library_stream, translate_errors
from shardmill.input_formats.raw_arrays import describe_contiguous_array
from shardmill.input_formats.trees import InputHandle, SingleArrayTree

_DAMAGE_MESSAGE = re.compile(
    r"(truncated (tile|strip)|corrupted tag list|invalid (page offset|offset to|circular)"
    r"|invalid value offset \d\d|missing (data offset|required tags|\d+ (frames|pages))"
    r"|(metadata|metadata invalid) or corrupted file|metadata specify|incompletely written).*"
)
"""tifffile only logs these, and continues with fewer pages or with zeros."""
_GDAL_METADATA_TAG, _NODATA_TAG = 42112, 42113
_FIRST_PRIVATE_TAG = 1 << 15
_PLAIN_TAGS = {
    33432,
    33550,
    33723,
    33922,
    34264,
    34377,
    34665,
    34675,
    34735,
    34736,
    34737,
    42112,
    42113,
}
"""Private tags that leave the shape as it is: GeoTIFF, GDAL, Exif, ICC, IPTC and Photoshop."""
_FETCH_BYTES = 8 << 20
_MAX_CACHED_SEGMENTS = 1 << 18
_SEGMENTS_PER_FILE = 1 << 10
"""The cost of a cached file, in segments: its decoders keep the parsed tags alive."""

_LOGGER = logging.getLogger("tifffile")
_capture = threading.local()


def _capture_record(record: logging.LogRecord) -> bool:
    if (messages := getattr(_capture, "messages", None)) is not None:
        messages.append(record.getMessage())
    return messages is None


_LOGGER.addFilter(_capture_record)


@contextlib.contextmanager
def _raise_logged_damage() -> Iterator[None]:
    """Silences tifffile's log in this thread, and raises `ValueError` if it reports damage."""
    if not _LOGGER.isEnabledFor(logging.WARNING):
        _LOGGER.disabled = False
        _LOGGER.setLevel(logging.WARNING)
    messages = _capture.messages = list[str]()
    try:
        yield
    finally:
        _capture.messages = None
    if match := next(filter(None, map(_DAMAGE_MESSAGE.search, messages)), None):
        raise ValueError(f"it is truncated or damaged ({match[0].partition('. ')[0]})")


class _Series(NamedTuple):
    """What reading a series needs once its `TiffFile` is closed."""

    shape: Shape
    dtype: np.dtype[Any]
    data_offset: int | None
    """Set if the values are contiguous and uncompressed. The series then lists no segments."""
    keyframe: Any
    segments: Indices
    """The offset and the size of each strip or tile, in C order."""
    jpeg_tables: list[bytes | None]
    """For each page."""
    attributes: dict[str, Any]
    gdal_metadata: str

    @classmethod
    def from_tifffile(cls, series: Any) -> "_Series":
        """`series` is a `TiffPageSeries`, or a `TiffPage` that is the whole series."""
        keyframe, is_page = series.keyframe, isinstance(series, tifffile.TiffPage)
        if keyframe.dtype is None or (not is_page and series.transform):
            raise ValueError("its sample format is not supported")
        if is_page:
            offset, all_pages = series.dataoffsets[0] if series.is_final else None, [series]
        else:
            offset, all_pages = series.dataoffset, series
        pages = [] if offset else list(all_pages)
        if missing_count := sum(page is None for page in pages):
            raise ValueError(f"{missing_count} of its {len(pages)} pages are missing")
        count = math.prod(keyframe.chunked) if pages else 0
        segments = [(page.dataoffsets[:count], page.databytecounts[:count]) for page in pages]
        if any(len(values) < count for pair in segments for values in pair):
            raise ValueError(f"a page lists fewer than its {count:,} strips or tiles")
        if pages and len(pages) * keyframe.size != series.size:
            raise ValueError(f"{len(pages):,} pages do not fill the shape {series.shape}")
        dtype = keyframe.dtype.newbyteorder(series.parent.byteorder if offset else "=")
        table = np.array(segments, np.int64).reshape(len(pages), 2, count).swapaxes(0, 1)
        tables = [page.jpegtables for page in pages]
        metadata = (
            _read_attributes(series.axes, keyframe),
            keyframe.tags.valueof(_GDAL_METADATA_TAG, ""),
        )
        return cls(
            series.shape,
            dtype,
            offset,
            keyframe,
            table.reshape(2, -1),
            tables,
            *metadata,
        )


def _read_attributes(axes: str, keyframe: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {"axes": axes}
    if (affine := read_affine(keyframe.tags)) is not None:
        attributes["affine"] = affine
    if _NODATA_TAG in keyframe.tags:
        attributes["nodata"] = float(keyframe.nodata)
    return attributes


_series_cache: BoundedCache[FileInfo, dict[str, _Series | Invalid]] = BoundedCache(
    _MAX_CACHED_SEGMENTS,
    lambda series: (
        _SEGMENTS_PER_FILE + sum(s.segments.size for s in series.values() if isinstance(s, _Series))
    ),
)


@contextlib.contextmanager
def _open_tiff(file: ByteSource) -> Iterator[Any]:
    with (
        open_library_stream(file, "the TIFF file") as stream,
        _raise_logged_damage(),
        # Each file of a multi-file OME or Micro-Manager dataset is an input of its own.
        tifffile.TiffFile(stream, _multifile=False, is_ndtiff=False) as tiff,
    ):
        yield tiff


def _read_spacing(file: ByteSource) -> list[float]:
    with _open_tiff(file) as tiff:
        series = tiff.series[0]
        return [abs(float(series.coord_scales.get(axis, 1))) for axis in series.axes]


def _is_plain_page(page: Any) -> bool:
    """Whether `page` has no metadata that could give its series another shape."""
    descriptions = ("", f'{{"shape": {list(page.shape)}}}')
    has_vendor_tags = any(code >= _FIRST_PRIVATE_TAG for code in {*page.tags.keys()} - _PLAIN_TAGS)
    return page.description in descriptions and not (page.subifds or has_vendor_tags)


def _read_series(file: ByteSource) -> dict[str, _Series | Invalid]:
    """Each level of each series by its path. The first is the root."""
    result: dict[str, _Series | Invalid] = {}
    with _open_tiff(file) as tiff:
        if not (page_count := len(tiff.pages)):  # It follows the chain of pages to its end.
            raise ValueError("it has no pages, so it may be truncated")
        if page_count == 1 and _is_plain_page(
            tiff.pages.first
        ):  # Finding series is as slow as parsing.
            return {"": _Series.from_tifffile(tiff.pages.first)}
        for index, series in enumerate(tiff.series):
            for level_index, level in enumerate(series.levels):
                path = f"series/{index}/level/{level_index}".removesuffix("/level/0")
                path = path.removeprefix("series/0").lstrip("/")
                try:
                    with translate_errors(f"'{path}'" if path else "the TIFF image"):
                        result[path] = _Series.from_tifffile(level)
                except Invalid as error:
                    if not path:
                        raise
                    result[path] = error
    return result


class _SegmentDecoder(ChunkDecoder):
    def __init__(self, file: ByteSource, series: _Series) -> None:
        self._file, self._series, page = file, series, series.keyframe
        rows, columns = page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth
        self.segment_shape: Shape = (page.tiledepth, rows, columns, page.shaped[-1])
        self._segments_per_page = math.prod(page.chunked)

    @override
    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        step = _FETCH_BYTES // (math.prod(self.segment_shape) * self._series.dtype.itemsize) + 1
        for start in range(0, len(chunk_indices), step):
            indices = chunk_indices[start : start + step]
            encoded = self._file.read_ranges(*self._series.segments[:, indices].tolist())
            with translate_errors("a strip or tile"), _raise_logged_damage():
                decoded = list(map(self._decode_segment, indices, encoded))
            yield from decoded

    def _decode_segment(self, index: int, data: Buffer) -> Buffer:
        series, (page_index, index) = self._series, divmod(index, self._segments_per_page)
        values, _, _ = series.keyframe.decode(
            bytes(data) or None,
            index,
            jpegtables=series.jpeg_tables[page_index],
            jpegheader=series.keyframe.jpegheader,
        )
        if values is None or values.shape != self.segment_shape:  # It is absent, or at an edge.
            padded = np.full(self.segment_shape, series.keyframe.nodata, series.dtype)
            if values is not None:
                padded[get_full_region(values.shape)] = values
            values = padded
        return np.ascontiguousarray(values, series.dtype).reshape(-1).view(np.uint8).data


class TiffTree(SingleArrayTree):
    """The root is the first series. The paths `series/1` and `level/1` name further images."""

    def __init__(self, handle: InputHandle) -> None:
        self._input, file = handle, handle.content
        self._series = _series_cache.get_or_compute(handle.info, lambda: _read_series(file))
        array, attributes = self._describe_series(""), self._get_series("").attributes
        attributes = attributes | {"spacing": lambda: _read_spacing(file)}
        if other_paths := list(filter(None, self._series)):
            attributes["other_images"] = other_paths
        if "series/1" in self._series:
            array.notes += (Note("a TIFF file has several series, and 'image' is only the first"),)
        super().__init__(handle, array, attributes)

    @override
    def get_node(self, path: str) -> LazyArray:
        return self._describe_series(path) if path else self._array

    def _get_series(self, path: str) -> _Series:
        series = self._series.get(path) or create_missing_key_error(path)
        if isinstance(series, Invalid):
            raise Invalid(series.reason, series.detail)
        return series

    def _describe_series(self, path: str) -> LazyArray:
        series = self._get_series(path)
        if series.data_offset:
            file = self._input.content
            array = describe_contiguous_array(file, series.data_offset, series.shape, series.dtype)
        else:
            array = self._describe_segments(series)
        if self._input.decode is False:
            return array
        with translate_errors("the GDAL metadata"):
            return apply_band_scaling(array, series.gdal_metadata, series.attributes)

    def _describe_segments(self, series: _Series) -> LazyArray:
        file, page, (offsets, sizes) = self._input.content, series.keyframe, series.segments
        decoder = _SegmentDecoder(file, series)
        # The axes are pages, separate samples, depth, rows, columns and interleaved samples.
        shape, chunk_shape = (len(series.jpeg_tables), *page.shaped), (1, 1, *decoder.segment_shape)
        aligned_shape = _align_chunk_shape(series.shape, shape[1:], chunk_shape[1:])
        if aligned_shape:
            shape, chunk_shape = series.shape, aligned_shape
        read_region = ChunkedArray(
            shape, series.dtype, chunk_shape, decoder, self._input.cleanup
        ).read
        array = LazyArray(series.shape, series.dtype, read_region, chunk_shape)
        if not aligned_shape:
            array.chunk_shape = series.shape
            array.read_region = lambda region: _read_reshaped(read_region, shape, series)[region]
        if page.compression != tifffile.COMPRESSION.NONE:
            array.filters = (str(getattr(page.compression, "name", page.compression)).lower(),)
        if absent_count := int(np.count_nonzero(sizes == 0)):
            text = "an absent strip or tile of a sparse TIFF file reads as its nodata value"
            array.notes = (Note(text, absent_count),)
        if (end_offset := int((offsets + sizes).max(initial=0))) > file.size:
            array.problem = create_truncation_error(end_offset, file.size)
        elif not 0 < math.prod(chunk_shape) * series.dtype.itemsize <= MAX_CHUNK_BYTES:
            detail = f"its strips or tiles are {chunk_shape}, and the limit is 2 GiB."
            array.problem = Invalid(RejectionReason.TOO_LARGE, detail)
        elif array.filters and page.compression not in tifffile.TIFF.DECOMPRESSORS:
            detail = f"imagecodecs has no decoder for the TIFF compression {array.filters[0]}."
            array.problem = Invalid(RejectionReason.UNAVAILABLE_FILTER, detail)
        return array


def _read_reshaped(read_region: Callable[..., Array], shape: Shape, series: _Series) -> Array:
    return read_region(get_full_region(shape)).reshape(series.shape)


def _align_chunk_shape(shape: Shape, page_shape: Shape, segment_shape: Shape) -> Shape | None:
    """`segment_shape` on the axes of a series. None if `shape` splits or merges a page's axes."""
    page_axes = [axis for axis in zip(page_shape, segment_shape, strict=True) if axis != (1, 1)]
    steps = []
    for size in reversed(shape):
        if page_axes and page_axes[-1][0] == size:
            steps.append(page_axes.pop()[1])
        elif page_axes and size > 1:
            return None
        else:
            steps.append(1)
    return None if page_axes else tuple(reversed(steps))
