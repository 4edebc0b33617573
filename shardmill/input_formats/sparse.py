"""A compressed sparse matrix as a dense `LazyArray`, which reads only the rows of a region."""

import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.core.features import Array, Indices
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import (
    LazyArray,
    Region,
    create_corruption_error,
    get_region_shape,
)
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.raw_arrays import describe_contiguous_array

_ENTRY_BYTES = 32
"""The working memory for one stored value, with its row and column."""


@dataclass(frozen=True)
class CompressedRows:
    """A CSR matrix. A CSC matrix is the CSR matrix of its transpose."""

    name: str
    shape: tuple[int, int]
    offsets: LazyArray
    indices: LazyArray
    values: LazyArray

    def describe_dense(self, cache_key: Hashable) -> LazyArray:
        """`cache_key` identifies the matrix and the version of its file."""

        def read_region(region: Region) -> Array:
            rows, columns = region
            row_count, column_count = get_region_shape(region)
            result = np.zeros((row_count, column_count), self.values.dtype.newbyteorder("="))
            if row_count * self.shape[1] <= column_count * self.shape[0]:
                self._add_values(rows, columns, result)
            else:  # Each band of columns would otherwise read the whole matrix.
                transposed = _transposed_cache.get_or_compute(cache_key, lambda: _Transposed(self))
                result = np.zeros_like(result, order="F")
                for block in transposed.blocks:
                    block._add_values(columns, rows, result.T)
            return result

        components = (self.offsets, self.indices, self.values)
        problem = next((array.problem for array in components if array.problem), None)
        is_consistent = (
            all(len(array.shape) == 1 for array in components)
            and {self.offsets.dtype.kind, self.indices.dtype.kind} <= {"i", "u"}
            and self.offsets.size == self.shape[0] + 1
        )
        if not is_consistent:
            problem = self._create_error("its components do not match its shape")
        notes = tuple(note for array in components for note in array.notes)
        return LazyArray(
            self.shape,
            self.values.dtype,
            read_region,
            problem=problem,
            filters=("sparse",),
            notes=notes,
        )

    def _create_error(self, cause: str) -> Any:
        return create_corruption_error(f"the sparse matrix '{self.name}' is damaged: {cause}.")

    def iterate_entries(self, rows: slice) -> Iterator[tuple[Indices, Indices, Array]]:
        """The row indices, column indices and values of `rows`, in blocks of bounded size."""
        offsets = self.offsets.read_region((slice(rows.start, rows.stop + 1),)).astype(np.int64)
        entry_count = min(self.indices.size, self.values.size)
        if offsets[0] < 0 or offsets[-1] > entry_count or (np.diff(offsets) < 0).any():
            raise self._create_error(f"its offsets do not ascend from 0 to {entry_count:,}")
        step = max(TUNING.chunk_cache_bytes // _ENTRY_BYTES, 1)
        for start in range(offsets[0], offsets[-1], step):
            entries = slice(start, min(start + step, int(offsets[-1])))
            counts = np.diff(offsets.clip(entries.start, entries.stop))
            columns = self.indices.read_region((entries,)).astype(np.int64)
            if columns.min() < 0 or columns.max() >= self.shape[1]:
                raise self._create_error(f"an index is not below {self.shape[1]:,}")
            row_indices = np.repeat(np.arange(rows.start, rows.stop), counts)
            yield row_indices, columns, self.values.read_region((entries,))

    def _add_values(self, rows: slice, columns: slice, result: Array) -> None:
        """Adds the region to the C-contiguous `result`. As in SciPy, duplicates are summed."""
        for row_indices, column_indices, values in self.iterate_entries(rows):
            positions = (row_indices - rows.start) * result.shape[1] + column_indices
            if result.shape[1] < self.shape[1]:
                is_inside = (column_indices >= columns.start) & (column_indices < columns.stop)
                positions, values = positions[is_inside] - columns.start, values[is_inside]
            np.add.at(result.reshape(-1), positions, values)


class _Transposed:
    """The transpose of a matrix, as the sum of `blocks` that lie in a temporary file."""

    def __init__(self, matrix: CompressedRows) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.blocks: list[CompressedRows] = []
        row_count, column_count = matrix.shape
        for rows, columns, values in matrix.iterate_entries(slice(0, row_count)):
            order = np.argsort(columns, kind="stable")
            offsets = np.append(0, np.bincount(columns, minlength=column_count).cumsum())
            indices = rows[order].astype(np.min_scalar_type(row_count))
            components = map(self._write_array, (offsets, indices, values[order]))
            self.blocks.append(CompressedRows(matrix.name, (column_count, row_count), *components))

    def _write_array(self, values: Array) -> LazyArray:
        start, descriptor = self._file.tell(), self._file.fileno()
        self._file.write(values.tobytes())
        self._file.flush()
        file = ByteSource(
            lambda offset, size: os.pread(descriptor, size, offset), self._file.tell()
        )
        return describe_contiguous_array(file, start, values.shape, values.dtype)


_transposed_cache: BoundedCache[Hashable, _Transposed] = BoundedCache(8)
