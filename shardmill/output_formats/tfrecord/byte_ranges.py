"""Vectorised copies of many byte ranges into and out of one buffer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.core.features import Array, Indices

Bytes = NDArray[np.uint8]

_TILE_BYTES = 256 << 10
_MAX_LOOPED_CHANNELS = 4
_MAX_INDEXED_BYTES = 32
"""Up to this mean width, an index for each byte costs less than a Python object for each range."""
_MIN_RANGES_PER_WIDTH = 64


def as_bytes(buffer: bytes | bytearray | memoryview | Bytes) -> Bytes:
    return np.frombuffer(buffer, np.uint8)


def get_window_view(data: Bytes, width: int) -> Array:
    """A view whose element `i` is the `width` bytes at offset `i`, so indexing it is a memcpy."""
    return np.ndarray((max(len(data) - width + 1, 0),), f"V{width}", data, strides=(1,))


def get_strided_view(
    data: Bytes, start: int, step: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """A view of `shape[0]` C-ordered arrays that are `step` bytes apart."""
    strides = [dtype.itemsize]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    strides[-1] = step
    return np.ndarray(shape, dtype, data, start, strides[::-1])


def gather_rows(data: Bytes, starts: Indices, width: int) -> Bytes:
    """The `width` bytes at each start, as rows. Evenly spaced rows are not copied."""
    count = len(starts)
    if not count or not width:
        return np.empty((count, width), np.uint8)
    step = int(starts[1] - starts[0]) if count > 1 else width
    if count <= 2 or (starts[1:] - starts[:-1] == step).all():
        return get_strided_view(data, int(starts[0]), step, (count, width), data.dtype)
    return get_window_view(data, width)[starts].view(np.uint8).reshape(count, width)


def slice_ranges(data: Bytes, starts: Indices, stops: Indices) -> Iterator[memoryview]:
    return map(data.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def concatenate_ranges(data: Bytes, starts: Indices, stops: Indices) -> Bytes:
    """The concatenation of `data[start:stop]` for each range."""
    widths = stops - starts
    if len(widths) and widths.min() == widths.max():
        return np.ascontiguousarray(gather_rows(data, starts, int(widths[0]))).reshape(-1)
    if (total := int(widths.sum())) < _MAX_INDEXED_BYTES * len(widths):
        indices: Indices = np.repeat(stops - np.cumsum(widths), widths) + np.arange(total)
        return data[indices]
    return as_bytes(bytearray().join(slice_ranges(data, starts, stops)))


def copy_strings(data: Bytes, starts: Indices, stops: Indices) -> Array:
    """Each `data[start:stop]` as `bytes`, in an array of objects."""
    widths = stops - starts
    if len(widths) <= _MIN_RANGES_PER_WIDTH or len(widths) <= _MIN_RANGES_PER_WIDTH * np.ptp(
        widths
    ):
        return np.fromiter(map(bytes, slice_ranges(data, starts, stops)), object, len(starts))
    strings = np.empty(len(widths), object)
    for width, rows in group_by_value(widths):
        strings[rows] = get_window_view(data, width)[starts[rows]].astype(object) if width else b""
    return strings


def group_by_value(values: Indices) -> Iterator[tuple[int, Indices | slice]]:
    """Each distinct value, with its indices in `values`."""
    if not len(values):
        return
    low, high = int(values.min()), int(values.max())
    if low == high:
        yield low, slice(None)
        return
    # numpy sorts 16-bit integers by radix, in linear time.
    sort_keys = (values - low).astype(np.uint16) if high - low < 1 << 16 else values
    order = np.argsort(sort_keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        yield int(values[rows[0]]), rows


def copy_samples(target: Array, source: Array) -> None:
    """Copies and casts into C-ordered samples. A transpose is copied in tiles that fit the cache."""
    if source.nbytes <= _TILE_BYTES or source.flags.c_contiguous:
        target[...] = source
        return
    strides = {axis: abs(source.strides[axis]) for axis, n in enumerate(source.shape) if n > 1}
    innermost = max(strides)
    if strides[innermost] == min(strides.values()):
        target[...] = source
    elif source.shape[innermost] <= _MAX_LOOPED_CHANNELS:  # numpy's inner loop would be that short.
        for channel in range(source.shape[innermost]):
            index = (slice(None),) * innermost + (channel,)
            copy_samples(target[index], source[index])
    else:
        *_, second, axis = sorted(strides, key=strides.__getitem__)
        # In Fortran order, the lines of a plane lie far apart and evict each other from the cache.
        is_packed = axis == innermost and len(strides) > 2
        axis = second if is_packed else axis
        min_step = 64 if axis == innermost else 1
        step = max(_TILE_BYTES * source.shape[axis] // source.nbytes, min_step)
        if step >= source.shape[axis]:
            target[...] = source
            return
        for start in range(0, source.shape[axis], step):
            tile = (slice(None),) * axis + (slice(start, start + step),)
            if is_packed:
                target[tile] = source[tile].copy("K")
            else:
                copy_samples(target[tile], source[tile])
