"""Assembles regions from chunks, and caches the chunks that the next region needs."""

import itertools
import math
import operator
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any, Protocol

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import Region, Shape, get_region_shape, shift_slice
from shardmill.input_formats.contiguous import Buffer, ByteSource, ContiguousArray

_MAX_SLAB_PLANES = 4
"""Up to this many planar channels each get `TUNING.slab_bytes`, for longer inner loops."""


class ChunkDecoder(Protocol):
    """Decodes chunks, which are indexed in C order. Both methods raise `Invalid` on corruption."""

    def decode_chunks(self, chunk_indices: list[int], /) -> Iterator[Buffer]:
        """The elements of each chunk in turn."""

    def stream_chunk(self, index: int, /) -> tuple[Iterable[Buffer], bool]:
        """One chunk in pieces of bounded size, and whether its bytes are still shuffled."""
        return self.decode_chunks([index]), False


class ChunkedArray:
    """An array that is stored in chunks. It serves one thread, and lives until `cleanup` closes."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        chunk_shape: Shape,
        decoder: ChunkDecoder,
        cleanup: ExitStack,
    ) -> None:
        self._shape, self._dtype, self._chunk_shape = shape, dtype, chunk_shape
        self._decoder, self._cleanup = decoder, cleanup
        self._grid = get_chunk_grid(shape, chunk_shape)
        self._chunk_bytes = math.prod(chunk_shape) * dtype.itemsize
        self._cache: dict[int, Array | ContiguousArray | Invalid] = {}
        self._spill_file: IO[bytes] | None = None

    def read(self, region: Region, cast_dtype: np.dtype[Any] | None = None) -> Array:
        """Small chunks are cast to `cast_dtype`, if it is given, while they are copied."""
        sizes = get_region_shape(region)
        if 0 in sizes:
            return np.empty(sizes, self._dtype)
        axes = zip(region, self._chunk_shape, strict=True)
        grid_ranges = [range(axis.start // step, -(-axis.stop // step)) for axis, step in axes]
        indices = np.ravel_multi_index(np.ix_(*grid_ranges), self._grid).ravel().tolist()
        decoded_bytes = len(indices) * self._chunk_bytes
        region_bytes = math.prod(sizes) * self._dtype.itemsize
        is_aligned = not has_partial_chunks(region, self._shape, self._chunk_shape)
        if TUNING.assemble_slabs and 8 * self._chunk_bytes <= TUNING.slab_bytes:
            max_bytes = max(1.1 * region_bytes, TUNING.chunk_cache_bytes if is_aligned else 0)
            if len(indices) > 1 and decoded_bytes <= max_bytes:
                return self._assemble_slabs(region, grid_ranges, indices, cast_dtype or self._dtype)
        if is_aligned and self._chunk_bytes <= max(2 * region_bytes, TUNING.chunk_cache_bytes):
            chunks = map(self._view_chunk, self._decoder.decode_chunks(indices))
            return self._copy_chunks(region, grid_ranges, chunks)
        self._evict_chunks(region)
        return self._copy_chunks(region, grid_ranges, self._load_chunks(indices))

    def _view_chunk(self, data: Buffer) -> Array:
        return np.ndarray(self._chunk_shape, self._dtype, data)

    def _assemble_slabs(
        self, region: Region, grid_ranges: list[range], indices: list[int], dtype: np.dtype[Any]
    ) -> Array:
        """Assembles many small chunks with one numpy call per slab, instead of one per chunk."""
        rank, counts, steps = len(region), tuple(map(len, grid_ranges)), self._chunk_shape
        result = self._allocate_result(tuple(map(operator.mul, counts, steps)), region, dtype)
        paired = result.reshape([size for pair in zip(counts, steps, strict=True) for size in pair])
        blocks = paired.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
        plane_count = min(counts[-1], _MAX_SLAB_PLANES) if self._is_planar(region) else 1
        slab_capacity = plane_count * TUNING.slab_bytes // self._chunk_bytes
        axis = next(axis for axis in range(rank) if math.prod(counts[axis + 1 :]) <= slab_capacity)
        slab_length = slab_capacity // math.prod(counts[axis + 1 :])
        chunks = self._decoder.decode_chunks(indices)
        for outer in np.ndindex(counts[:axis]):
            for start in range(0, counts[axis], slab_length):
                slab = blocks[outer][start : start + slab_length]
                data = b"".join(itertools.islice(chunks, math.prod(slab.shape[:-rank])))
                _copy_lines(slab, np.ndarray(slab.shape, self._dtype, data))
        origins = (axis.start * step for axis, step in zip(grid_ranges, steps, strict=True))
        return result[tuple(map(shift_slice, region, origins))]

    def _copy_chunks(
        self, region: Region, grid_ranges: list[range], chunks: Iterable[Array | ContiguousArray]
    ) -> Array:
        sources, targets = [], []
        for extent, grid_range, step in zip(region, grid_ranges, self._chunk_shape, strict=True):
            origins = range(grid_range.start * step, grid_range.stop * step, step)
            overlaps = [slice(max(extent.start, i), min(extent.stop, i + step)) for i in origins]
            sources.append(list(map(shift_slice, overlaps, origins)))
            targets.append([shift_slice(overlap, extent.start) for overlap in overlaps])
        parts = (
            chunk.read(source) if isinstance(chunk, ContiguousArray) else chunk[source]
            for chunk, source in zip(chunks, itertools.product(*sources), strict=True)
        )
        if all(len(grid_range) == 1 for grid_range in grid_ranges):
            return next(parts)
        result = self._allocate_result(get_region_shape(region), region, self._dtype)
        for target, part in zip(itertools.product(*targets), parts, strict=True):
            result[target] = part
        return result

    def _is_planar(self, region: Region) -> bool:
        """Separately chunked channels or columns stay planar, so that chunks are copied by line."""
        return self._chunk_shape[-1] == 1 and get_region_shape(region)[1:] == self._shape[1:]

    def _allocate_result(self, sizes: Shape, region: Region, dtype: np.dtype[Any]) -> Array:
        if self._is_planar(region):
            return np.moveaxis(np.empty((sizes[-1], *sizes[:-1]), dtype), 0, -1)
        return np.empty(sizes, dtype)

    def _evict_chunks(self, region: Region) -> None:
        """Evicts the chunks before `region` on the first axis that it does not cover."""
        sizes = get_region_shape(region)
        axis = next((i for i, size in enumerate(sizes) if size != self._shape[i]), 0)
        first = region[axis].start // self._chunk_shape[axis]
        stride, count = math.prod(self._grid[axis + 1 :]), self._grid[axis]
        self._cache = {i: chunk for i, chunk in self._cache.items() if i // stride % count >= first}
        if self._spill_file and ContiguousArray not in map(type, self._cache.values()):
            self._spill_file.seek(0)

    def _load_chunks(self, chunk_indices: list[int]) -> Iterator[Array | ContiguousArray]:
        uncached = [index for index in chunk_indices if index not in self._cache]
        memory_count = sum(isinstance(chunk, np.ndarray) for chunk in self._cache.values())
        free_slots = max(TUNING.chunk_cache_bytes // self._chunk_bytes - memory_count, 0)
        is_oversized = self._chunk_bytes > TUNING.chunk_cache_bytes
        decoded = self._decoder.decode_chunks([] if is_oversized else uncached)
        for index in chunk_indices:
            if index not in self._cache:
                try:
                    if is_oversized:
                        self._cache[index] = self._spill_chunk(*self._decoder.stream_chunk(index))
                    elif free_slots > 0:
                        self._cache[index] = self._view_chunk(next(decoded))
                        free_slots -= 1
                    else:
                        self._cache[index] = self._spill_chunk([next(decoded)], shuffled=False)
                except Invalid as error:
                    self._cache[index] = error
            chunk = self._cache[index]
            if isinstance(chunk, Invalid):
                raise Invalid(chunk.reason, chunk.detail)
            yield chunk

    def _spill_chunk(self, pieces: Iterable[Buffer], shuffled: bool) -> ContiguousArray:
        """Writes a spill file even if rows could be streamed, since the checksum comes last."""
        if self._spill_file is None:
            self._spill_file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        spill, start = self._spill_file, self._spill_file.tell()
        spill.writelines(pieces)
        spill.flush()
        file = ByteSource(lambda offset, size: os.pread(spill.fileno(), size, offset), spill.tell())
        return ContiguousArray(file, start, self._chunk_shape, self._dtype, shuffled)


def _copy_lines(target: Array, source: Array) -> None:
    """Copies a line of a few bytes as one integer, since numpy's inner loop would be that short."""
    target, source = target.squeeze(), source.squeeze()
    if source.ndim and target.dtype == source.dtype and target.strides[-1] == target.itemsize:
        line_bytes = source.shape[-1] * source.itemsize
        if line_bytes in (2, 4, 8):
            target, source = target.view(f"u{line_bytes}"), source.view(f"u{line_bytes}")
    target[...] = source


def get_chunk_grid(shape: Shape, chunk_shape: Shape) -> Shape:
    """The number of chunks on each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, chunk_shape, strict=True))


def has_partial_chunks(region: Region, shape: Shape, chunk_shape: Shape) -> bool:
    """Whether some chunk has elements both inside and outside `region`."""
    axes = zip(region, shape, chunk_shape, strict=True)
    return any(s.start % step or (s.stop % step and s.stop != size) for s, size, step in axes)
