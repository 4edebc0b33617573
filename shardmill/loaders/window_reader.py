"""Reads windows of blocks ahead of the consumer, with all threads working on the next one."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from shardmill.core.columns import Columns, make_contiguous
from shardmill.core.features import STRING, Array, Column, Field, Indices
from shardmill.core.tuning import TUNING
from shardmill.dataset.shard_reader import find_split_points
from shardmill.loaders.epoch_order import Blocks, Window

_TAIL_DIVISOR = 32
"""The copied tail is this fraction of a window, which is usually several batches."""
_ALIGNMENT = 64
"""TensorFlow copies an array whose address is not a multiple of this."""
_HEAP_BLOCK_BYTES = 31 << 20
"""Once glibc has freed a block of this size, it reuses smaller ones instead of mapping new pages."""


def read_windows(
    windows: Iterable[Window],
    read_blocks: Callable[[Blocks], Columns],
    features: Mapping[str, Field],
    chunk_size: int,
    thread_count: int,
) -> Iterator[Columns]:
    """Yields the records of each window. A task reads about `chunk_size` bytes of blocks.

    It reads ahead by two tasks for each thread, or by one window of the shuffle if that is less.
    """
    np.empty(_HEAP_BLOCK_BYTES, np.uint8)  # Freed at once, with no page touched.
    pool = ThreadPoolExecutor(thread_count)
    buffers = {name: _Buffers(field) for name, field in features.items()}

    def read_in_order(window: Window) -> Columns:
        columns, rows = read_blocks(window.blocks), slice(window.start, window.stop)
        return {name: _make_contiguous(column[rows]) for name, column in columns.items()}

    def scatter_blocks(
        blocks: Blocks, first: int, positions: Future[Indices], out: dict[str, Array]
    ) -> None:
        columns = read_blocks(blocks)
        targets = positions.result()[first : first + blocks.records.sum()]
        for name, column in columns.items():
            is_ragged = isinstance(column, list)
            values = np.fromiter(column, object, len(column)) if is_ragged else np.asarray(column)
            if out[name].size:
                _view_samples(out[name])[targets] = _view_samples(values)

    def submit_window(window: Window) -> Iterator[Columns]:
        """Returns an iterator that waits for the result."""
        if window.get_positions is None:
            return map(Future.result, [pool.submit(read_in_order, window)])
        blocks, positions = window.blocks, pool.submit(window.get_positions)
        firsts = np.append(0, np.cumsum(blocks.records)).tolist()
        # The extra row is the target of position -1.
        out = {name: buffers[name].allocate_column(firsts[-1] + 1) for name in features}
        bounds = pairwise([0, *find_split_points(blocks.raw_size, chunk_size), len(blocks.block)])
        tasks = [
            pool.submit(scatter_blocks, blocks.take(slice(i, j)), firsts[i], positions, out)
            for i, j in bounds
        ]
        return collect_window(tasks, out, window.start, window.stop)

    def collect_window(
        tasks: list[Future[None]], out: dict[str, Array], start: int, stop: int
    ) -> Iterator[Columns]:
        for task in tasks:
            task.result()
        # The tail is a copy, so that the consumer releases `out` before it asks for more.
        tail_start = stop - (stop - start) // _TAIL_DIVISOR
        yield finish_columns({name: column[start:tail_start] for name, column in out.items()})
        if tail_start < stop:
            yield finish_columns({name: out[name][tail_start:stop].copy() for name in out})

    def finish_columns(arrays: dict[str, Array]) -> Columns:
        return {
            name: make_contiguous(list(array)) if features[name].varies else array
            for name, array in arrays.items()
        }

    pending: deque[tuple[Iterator[Columns], int]] = deque()
    try:
        for window in windows:
            pending.append((submit_window(window), int(window.blocks.raw_size.sum())))
            while len(pending) > 1 and (
                window.get_positions
                or len(pending) > 2 * thread_count
                or sum(size for _, size in pending) > 2 * TUNING.shuffle_window_bytes
            ):
                yield from pending.popleft()[0]
        while pending:
            yield from pending.popleft()[0]
    finally:
        pool.shutdown(cancel_futures=True)


class _Buffers:
    """Reuses the memory of a window's column once no batch refers to it, to avoid page faults."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._free: deque[Array] = deque(maxlen=1)

    def allocate_column(self, count: int) -> Array:
        field = self._field
        shape = count, *(size or 0 for size in field.shape)
        if field.varies or field.dtype == STRING:
            return np.empty(count if field.varies else shape, object)
        size = count * field.nbytes
        if not self._free or len(buffer := self._free.pop()) < size:
            buffer = _allocate_aligned(size + size // 16)  # Windows differ slightly in size.
        # Through a memoryview, so that the base of every view is `values` and not `buffer`.
        values = np.frombuffer(buffer.data[:size], field.numpy_dtype)
        weakref.finalize(values, self._free.append, buffer).atexit = False
        return values.reshape(shape)


def _allocate_aligned(size: int) -> Array:
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size]


def _make_contiguous(column: Column) -> Column:
    """Like `make_contiguous`, but aligns a copy, and is twice as fast for small samples."""
    if isinstance(column, list) or column.dtype == object or column.flags.carray or not column.size:
        return make_contiguous(column)
    copy = _allocate_aligned(column.nbytes).view(column.dtype).reshape(column.shape)
    _view_samples(copy)[:] = _view_samples(column)
    return copy


def _view_samples(column: Array) -> Array:
    """Each sample as one opaque item, which numpy indexes with a single memcpy."""
    if column.ndim == 1 or column.dtype == object:
        return column
    rows = column.reshape(len(column), -1)
    if rows.strides[1] != rows.itemsize:
        rows = rows.copy()
    return rows.view(f"V{rows[0].nbytes}")[:, 0]
