"""Reads the chunks and shards of one Zarr array."""

import itertools
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import override

import numpy as np

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.parallel import map_in_order
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import LazyArray, Region, Shape, create_corruption_error
from shardmill.input_formats.chunks import (
    ChunkDecoder,
    ChunkedArray,
    get_chunk_grid,
)
from shardmill.input_formats.contiguous import Buffer
from shardmill.input_formats.libraries import MAX_CHUNK_BYTES, translate_errors
from shardmill.input_formats.zarr.codecs import ArrayMetadata
from shardmill.input_formats.zarr.stores import Store

_FETCH_BYTES = 16 << 20
_ABSENT_OFFSET = 2**64 - 1
_MAX_CACHED_INDEXES = 64

type _EncodedChunk = tuple[str, Buffer | None]
"""The key, and the bytes of a chunk in it unless the chunk is absent."""


class ZarrArray(ChunkDecoder):
    def __init__(self, store: Store, path: str, metadata: ArrayMetadata, thread_count: int) -> None:
        self._store, self._path, self._metadata = store, path, metadata
        self._thread_count, self._chunk_shape = thread_count, metadata.codecs.shape
        self._grid = get_chunk_grid(metadata.shape, self._chunk_shape)
        self._dtype = np.dtype(object) if metadata.dtype.kind in "OT" else metadata.dtype
        self._chunk_bytes = math.prod(self._chunk_shape) * self._dtype.itemsize
        self._shard_indexes: dict[str, Array] = {}
        self._string_chunks: dict[Shape, Array] = {}

    def describe_array(self, key_count: int, stored_bytes: int, cleanup: ExitStack) -> LazyArray:
        """`key_count` and `stored_bytes` are the totals of the array's chunks in the store."""
        metadata, dtype, name = self._metadata, self._dtype, self._path or "data"
        array = LazyArray(metadata.shape, dtype, self._read_strings, self._chunk_shape or None)
        array.filters = tuple(codec for codec in metadata.codec_names if codec != "bytes")
        if dtype.hasobject:  # An estimate, so that partitions of encoded images stay small.
            array.nbytes = max(stored_bytes, array.size * dtype.itemsize)
        elif metadata.shape:
            array.read_region = ChunkedArray(
                array.shape, dtype, self._chunk_shape, self, cleanup
            ).read
        else:
            array.read_region = lambda _: next(self._read_chunks([()]))
        absent_count = math.prod(get_chunk_grid(metadata.shape, metadata.key_shape)) - key_count
        if absent_count > 0:
            text = (
                f"an absent chunk of '{name}' reads as its fill value, {metadata.codecs.fill_value}"
            )
            array.notes = (Note(text, absent_count),)
        if self._chunk_bytes > MAX_CHUNK_BYTES:
            detail = f"'{name}' has chunks of {self._chunk_bytes:,} bytes, and the limit is 2 GiB."
            array.problem = Invalid(RejectionReason.TOO_LARGE, detail)
        return array

    @override
    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        axes = np.unravel_index(np.array(chunk_indices, np.int64), self._grid)
        for chunk in self._read_chunks(list(zip(*(axis.tolist() for axis in axes), strict=True))):
            yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data

    def _read_strings(self, region: Region) -> Array:
        """`ChunkedArray` needs elements of a fixed size. The last region's chunks are kept."""
        steps = self._chunk_shape
        ranges = [range(r.start // n, -(-r.stop // n)) for r, n in zip(region, steps, strict=True)]
        positions = list(itertools.product(*ranges))
        cached = {p: self._string_chunks[p] for p in positions if p in self._string_chunks}
        uncached = [position for position in positions if position not in cached]
        self._string_chunks = cached | dict(zip(uncached, self._read_chunks(uncached), strict=True))
        result = np.empty([extent.stop - extent.start for extent in region], object)
        for position, chunk in self._string_chunks.items():
            offsets = [r.start - i * n for r, i, n in zip(region, position, steps, strict=True)]
            sizes = zip(offsets, result.shape, strict=True)
            part = chunk[
                tuple(slice(max(offset, 0), offset + size) for offset, size in sizes) or ...
            ]
            sizes = zip((max(-offset, 0) for offset in offsets), part.shape, strict=True)
            result[tuple(slice(start, start + size) for start, size in sizes) or ...] = part
        return result

    def _read_chunks(self, positions: list[Shape]) -> Iterator[Array]:
        batch_size = _FETCH_BYTES // max(self._chunk_bytes, 1) + 1
        if self._metadata.index_codecs:
            batches = itertools.batched(positions, batch_size, strict=False)
            encoded: Iterator[_EncodedChunk] = itertools.chain.from_iterable(
                map(self._fetch_from_shards, batches)
            )
        else:
            thread_count = min(self._thread_count, len(positions), batch_size)
            encoded = map_in_order(self._fetch_chunk, positions, thread_count)
        return itertools.starmap(self._decode_chunk, encoded)

    def _decode_chunk(self, key: str, data: Buffer | None) -> Array:
        codecs = self._metadata.codecs
        with translate_errors(f"the chunk '{key}'"):
            if data is None:
                chunk = np.full(codecs.shape, codecs.fill_value, self._dtype)
            else:
                chunk = codecs.decode_chunk(data).astype(self._dtype, copy=False)
            if self._dtype.hasobject:
                chunk = np.array(list(map(_encode_string, chunk.flat)), object)
            return chunk.reshape(codecs.shape)

    def _get_key(self, position: Shape) -> str:
        return posixpath.join(self._path, self._metadata.get_key(position))

    def _fetch_chunk(self, position: Shape) -> _EncodedChunk:
        key = self._get_key(position)
        return key, self._store.read_member(key) if key in self._store.names else None

    def _fetch_from_shards(self, positions: tuple[Shape, ...]) -> list[_EncodedChunk]:
        """Neighbouring chunks of one shard share a request."""
        chunks_per_shard = np.floor_divide(self._metadata.key_shape, self._chunk_shape)
        shards, inner_positions = np.divmod(np.array(positions, np.int64), chunks_per_shard)
        rows_by_shard: dict[Shape, list[int]] = defaultdict(list)
        for row, shard in enumerate(shards.tolist()):
            rows_by_shard[tuple(shard)].append(row)
        result: list[_EncodedChunk] = [("", None)] * len(positions)

        def fetch_shard(shard: Shape) -> None:
            key, rows = self._get_key(shard), rows_by_shard[shard]
            if key in self._store.names:
                entries = self._read_shard_index(key)[tuple(inner_positions[rows].T)]
                offsets, sizes = entries.reshape(-1, 2).T.tolist()
                chunks = self._store.read_ranges(key, offsets, sizes)
                for row, offset, data in zip(rows, offsets, chunks, strict=True):
                    result[row] = key, None if offset == _ABSENT_OFFSET else data

        if len(self._shard_indexes) > max(_MAX_CACHED_INDEXES, len(rows_by_shard)):
            self._shard_indexes.clear()
        list(map_in_order(fetch_shard, rows_by_shard, min(self._thread_count, len(rows_by_shard))))
        return result

    def _read_shard_index(self, key: str) -> Array:
        """The offset and the size of each chunk."""
        metadata = self._metadata
        if key not in self._shard_indexes and metadata.index_codecs:
            size = metadata.index_bytes
            offset = 0 if metadata.is_index_first else self._store.get_size(key) - size
            (data,) = self._store.read_ranges(key, [offset], [size])
            if len(data) < size:
                raise create_corruption_error(f"the shard '{key}' is shorter than its index.")
            with translate_errors(f"the index of the shard '{key}'"):
                self._shard_indexes[key] = metadata.index_codecs.decode_chunk(data)
        return self._shard_indexes[key]


def _encode_string(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
