"""Lists chunks, fetches them by byte ranges, and decodes them outside HDF5 and its global lock."""

import contextlib
import ctypes
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5z

from shardmill.core.errors import Invalid
from shardmill.core.features import Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.tuning import TUNING
from shardmill.input_formats import inflating
from shardmill.input_formats.base import Deflated, create_corruption_error
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import Buffer, unshuffle_bytes
from shardmill.input_formats.hdf5.handle import OpenDataset
from shardmill.output_formats.tfrecord.byte_ranges import as_bytes, slice_ranges

SHUFFLE, DEFLATE = h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE
FILTERS = [[], [SHUFFLE], [DEFLATE], [SHUFFLE, DEFLATE]]

_LIBRARY = ctypes.PyDLL(h5z.__file__)
"""The HDF5 that h5py is linked to, for a call that h5py does not wrap."""
_FETCH_BYTES = 8 << 20
_MIN_CACHED_CHUNK_COUNT = 256

# HDF5 can only list or count all chunks of a dataset, so its partitions share the results.
_tables = BoundedCache[tuple[FileInfo, int], Indices](128 << 20, lambda table: table.nbytes + 4096)
_allocated_counts: BoundedCache[tuple[FileInfo, int], int] = BoundedCache(1 << 14)


def has_chunk_options(properties: Any) -> bool:
    """The only option leaves edge chunks unfiltered, which their filter masks do not record."""
    options = ctypes.c_uint()
    with h5py._objects.phil:
        failed = _LIBRARY.H5Pget_chunk_opts(ctypes.c_int64(properties.id), ctypes.byref(options))
    return bool(failed or options.value)


def supports_direct_read(dataset: OpenDataset, has_options: bool) -> bool:
    if has_options or dataset.filters not in FILTERS or not TUNING.read_chunks_directly:
        return False
    # HDF5 lists wrong chunk offsets if the only unlimited axis is not the first.
    limits = dataset.id.get_space().get_simple_extent_dims(True)
    if limits.count(h5s.UNLIMITED) == 1 and limits[0] != h5s.UNLIMITED:
        return False
    # Older versions omit the user block from chunk addresses.
    is_recent = h5py.version.hdf5_version_tuple >= (1, 14, 6)
    return is_recent or not dataset.file.id.get_create_plist().get_userblock()


def locate_single_chunk(dataset: OpenDataset, nbytes: int) -> Deflated | None:
    chunks: list[Any] = []
    # Here and below, a corrupt chunk table is left for the read to report.
    with contextlib.suppress(Invalid), dataset.file.translate_errors(dataset.name):
        dataset.id.chunk_iter(chunks.append)
        if len(chunks) == 1 and not chunks[0].filter_mask and not any(chunks[0].chunk_offset):
            shuffle_width = dataset.dtype.itemsize * (SHUFFLE in dataset.filters)
            return Deflated(chunks[0].byte_offset, chunks[0].size, nbytes, shuffle_width)
    return None


def count_unallocated_chunks(dataset: OpenDataset) -> int:
    chunk_count = math.prod(dataset.chunk_grid)
    with contextlib.suppress(Invalid), dataset.file.translate_errors(dataset.name):
        if chunk_count < _MIN_CACHED_CHUNK_COUNT:
            return chunk_count - int(dataset.id.get_num_chunks())
        key = (dataset.file.info, dataset.header_address)
        return chunk_count - _allocated_counts.get_or_compute(key, dataset.id.get_num_chunks)
    return 0


def _read_chunk_table(dataset: OpenDataset) -> Indices:
    """Four rows: the sorted flat index, offset, size and filter mask of the allocated chunks."""
    grid, name = dataset.chunk_grid, dataset.name
    parts: list[Indices] = []
    rows: list[int] = []
    limits = np.array(dataset.id.get_space().get_simple_extent_dims(True), np.uint64)
    corruption_error = create_corruption_error(f"the table of the chunks of '{name}' is damaged.")

    def flush_rows() -> None:
        table = np.array(rows, np.uint64).astype(np.int64).reshape(-1, len(grid) + 3)
        if (table[:, 3:].view(np.uint64) >= limits).any():
            raise corruption_error
        grid_indices = table[:, 3:] // dataset.chunk_shape
        is_inside = (grid_indices < grid).all(axis=1)
        chunk_indices = np.ravel_multi_index(tuple(grid_indices[is_inside].T), grid)
        parts.append(np.vstack([chunk_indices, table[is_inside, :3].T]))
        rows.clear()

    def append_row(chunk: Any) -> None:
        rows.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))
        if len(rows) > 1 << 18:
            flush_rows()

    dataset.id.chunk_iter(append_row)
    flush_rows()
    result: Indices = np.ascontiguousarray(np.hstack(parts))
    # HDF5 lists chunks in order. Its older tables have no checksum, and a chunk with a
    # corrupt offset would read as fill values.
    if (np.diff(result[0]) <= 0).any():
        raise corruption_error
    return result


class DirectChunkDecoder:
    """The `ChunkDecoder` for `FILTERS`. `dtype` is that of the stored elements."""

    def __init__(self, dataset: OpenDataset, dtype: np.dtype[Any], is_partial: bool) -> None:
        self._dataset, self._file, self._dtype = dataset, dataset.file.handle.content, dtype
        self._element_count = math.prod(dataset.chunk_shape)
        if is_partial and TUNING.cache_chunk_tables:
            key = (dataset.file.info, dataset.header_address)
            self._table = _tables.get_or_compute(key, lambda: _read_chunk_table(dataset))
        else:
            self._table = _read_chunk_table(dataset)
        # A set bit in a chunk's filter mask means that the filter was skipped.
        bits = {code: 1 << position for position, code in enumerate(dataset.filters)}
        self._shuffle_bit, self._deflate_bit = bits.get(SHUFFLE, 0), bits.get(DEFLATE, 0)

    def _read_fill_bytes(self) -> bytes:
        if self._dataset.dtype.hasobject:  # The elements are descriptors, and this one is empty.
            return bytes(self._dtype.itemsize)
        return self._dataset.read_fill_value().tobytes()

    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        nbytes = self._element_count * self._dtype.itemsize
        offsets, sizes, masks = self._locate_chunks(chunk_indices)
        max_key_bytes = nbytes / TUNING.repeated_chunk_ratio if TUNING.cache_repeated_chunks else 0
        cache: dict[bytes, Buffer] = {}
        for data, mask in zip(self._fetch_chunks(offsets, sizes), masks.tolist(), strict=True):
            if mask < 0:
                yield self._read_fill_bytes() * self._element_count
                continue
            key = bytes(data) if not mask and len(data) < max_key_bytes else b""
            if key in cache:
                yield cache[key]
                continue
            if self._deflate_bit & ~mask and nbytes <= len(data) * inflating.MAX_EXPANSION:
                data = inflating.inflate_chunk(data, nbytes)
            if len(data) != nbytes:
                raise inflating.create_chunk_error(self._dataset.name)
            if self._shuffle_bit & ~mask and self._dtype.itemsize > 1:
                data = unshuffle_bytes(np.frombuffer(data, np.uint8), self._dtype).view("u1").data
            if key and (len(cache) + 1) * nbytes <= TUNING.inflate_buffer_bytes:
                cache[key] = data
            yield data

    def stream_chunk(self, chunk_index: int) -> tuple[Iterable[Buffer], bool]:
        count, itemsize, name = self._element_count, self._dtype.itemsize, self._dataset.name
        offset, size, mask = self._locate_chunks([chunk_index])[:, 0].tolist()
        if size < 0:
            element = self._read_fill_bytes()
            step = TUNING.inflate_buffer_bytes // itemsize + 1
            return (element * min(step, count - start) for start in range(0, count, step)), False
        pieces = inflating.read_in_pieces(self._file, offset, size)
        if self._deflate_bit & ~mask:
            pieces = inflating.inflate_pieces(pieces, count * itemsize, name, zlib.MAX_WBITS)
        elif size != count * itemsize:
            raise inflating.create_chunk_error(self._dataset.name)
        return pieces, bool(self._shuffle_bit & ~mask)

    def _locate_chunks(self, chunk_indices: list[int]) -> Indices:
        """The offset, size and filter mask of each chunk; -1 for an unallocated one."""
        if not self._table.size:
            return np.full((3, len(chunk_indices)), -1)
        rows = self._table.take(np.searchsorted(self._table[0], chunk_indices), axis=1, mode="clip")
        return np.where(rows[0] == chunk_indices, rows[1:], -1)

    def _fetch_chunks(self, offsets: Indices, sizes: Indices) -> Iterator[Buffer]:
        """The stored bytes of each chunk, fetched about `_FETCH_BYTES` at a time."""
        batches = np.maximum(sizes, 0).cumsum() // _FETCH_BYTES
        bounds = [0, *((batches[1:] != batches[:-1]).nonzero()[0] + 1).tolist(), len(sizes)]
        parts = itertools.starmap(slice, itertools.pairwise(bounds))
        return itertools.chain.from_iterable(self._read_ranges(offsets[s], sizes[s]) for s in parts)

    def _read_ranges(self, offsets: Indices, sizes: Indices) -> Iterable[Buffer]:
        """Adjacent chunks take one request, and no Python loop."""
        is_many = len(sizes) > TUNING.max_unvectorized_chunks
        if is_many and ((sizes > 0) & (offsets >= 0) & (offsets <= self._file.size - sizes)).all():
            start = int(offsets.min())
            stops = offsets - start + sizes
            if stops.max() <= 1.125 * sizes.sum():
                data = as_bytes(self._file.read_at(start, int(stops.max())))
                return slice_ranges(data, offsets - start, stops)
        return self._file.read_ranges(offsets.tolist(), sizes.tolist())
