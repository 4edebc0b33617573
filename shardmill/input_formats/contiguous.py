"""Reads a region of an uncompressed array in a file, by byte ranges."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardmill import storage
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import Region, Shape, create_corruption_error, get_region_shape
from shardmill.storage.ranges import get_page_cache

_MAX_SURPLUS_BYTES = 16 << 20
_MAX_GAP_BYTES = 4 << 10

Buffer = bytes | bytearray | memoryview


class ByteSource(NamedTuple):
    """An open file of known size."""

    read_at: Callable[[int, int], bytes]
    size: int
    request_bytes: int = 16 << 10
    """See `IoProfile`. The default is for a local disk."""

    @classmethod
    def from_reader(cls, reader: storage.RangeReader, info: FileInfo) -> "ByteSource":
        profile = storage.get_io_profile(info.path)
        if not profile.has_high_latency:
            return cls(reader.read_at, info.size, profile.request_bytes)
        read_at = partial(get_page_cache(info).read_through, reader.read_at)
        return cls(read_at, info.size, profile.request_bytes)

    def read_exactly(self, offset: int, size: int) -> bytes:
        data = self.read_at(offset, size) if 0 <= offset <= self.size - size and size else b""
        if len(data) != size:
            detail = f"the file has {self.size:,} bytes, but needs {offset + size:,}."
            raise create_corruption_error(detail)
        return data

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[Buffer]:
        """Many ranges, with one request for those that are nearly adjacent.

        A range outside the file is returned empty, and does not affect the others.
        """
        runs: list[list[int]] = []
        ends: list[int] = []
        for index in sorted(range(len(offsets)), key=offsets.__getitem__):
            offset, size = offsets[index], sizes[index]
            if size <= 0 or not 0 <= offset <= self.size - size:
                continue
            if runs and offset - ends[-1] <= _MAX_GAP_BYTES + size // 8:
                runs[-1].append(index)
                ends[-1] = max(ends[-1], offset + size)
            else:
                runs.append([index])
                ends.append(offset + size)
        result: list[Buffer] = [b""] * len(offsets)
        for run, end in zip(runs, ends, strict=True):
            base = offsets[run[0]]
            data = memoryview(self.read_at(base, end - base))
            for index in run:
                start = offsets[index] - base
                result[index] = data[start : start + sizes[index]]
        return result


class ContiguousArray(NamedTuple):
    """An array in C order at `offset`."""

    file: ByteSource
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    shuffled: bool = False
    """Whether all first bytes come first, then all second bytes, as HDF5's filter leaves them."""

    def read(self, region: Region) -> Array:
        sizes, width = get_region_shape(region), self.dtype.itemsize
        if 0 in sizes or not width:
            return np.zeros(sizes, self.dtype)
        if self.shuffled:
            source = ContiguousArray(self.file, self.offset, (width, *self.shape), np.dtype("u1"))
            planes = source.read((slice(0, width), *region))
            return unshuffle_bytes(planes, self.dtype).reshape(sizes)
        if sizes == self.shape:
            data = self.file.read_exactly(self.offset, math.prod(sizes) * width)
            return np.frombuffer(data, self.dtype).reshape(sizes)
        strides = [math.prod(self.shape[axis + 1 :]) * width for axis in range(len(region))]
        axis = self._choose_run_axis(sizes, strides)
        start = self.offset + sum(region[i].start * strides[i] for i in range(axis + 1))

        def read_run(index: Shape) -> Array:
            offset = start + sum(map(int.__mul__, index, strides))
            data = self.file.read_exactly(offset, sizes[axis] * strides[axis])
            values = np.frombuffer(data, self.dtype).reshape(-1, *self.shape[axis + 1 :])
            return values[(slice(None), *region[axis + 1 :])]

        if axis == 0:
            return read_run(())
        result = np.empty(sizes, self.dtype)
        for index in np.ndindex(sizes[:axis]):
            result[index] = read_run(index)
        return result

    def _choose_run_axis(self, sizes: Shape, strides: list[int]) -> int:
        """The axis that each request runs along. Later axes are fetched whole, then cropped."""

        def estimate_cost(axis: int) -> float:
            fetched_bytes = sizes[axis] * strides[axis]
            if fetched_bytes - math.prod(sizes[axis:]) * self.dtype.itemsize > _MAX_SURPLUS_BYTES:
                return math.inf
            return math.prod(sizes[:axis]) * (fetched_bytes + self.file.request_bytes)

        return min(range(len(sizes)), key=estimate_cost)


def unshuffle_bytes(planes: Array, dtype: np.dtype[Any]) -> Array:
    """Turns bytes that are sorted by their position in an element back into elements."""
    planes = planes.reshape(dtype.itemsize, -1)
    result = np.empty(planes.shape[::-1], np.uint8)
    # One strided copy per plane is several times faster than numpy's transposing copy.
    for position, plane in enumerate(planes):
        result[:, position] = plane
    return result.reshape(-1).view(dtype)
