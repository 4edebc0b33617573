"""Presents a table as a tree with one array for each leaf column."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import base
from shardmill.input_formats.base import LazyArray, Region, ValueType
from shardmill.input_formats.options import ColumnType
from shardmill.input_formats.tables.base import Table, translate_arrow_errors, validate_names
from shardmill.input_formats.tables.leaves import Leaf, list_leaves, to_numpy
from shardmill.input_formats.trees import InputHandle, MappingTree, index_groups

_OBJECT = np.dtype(object)


class TableTree(MappingTree):
    def __init__(self, handle: InputHandle, table: Table) -> None:
        self.table = table
        self.column_types: dict[str, ColumnType] = {}
        """The columns that another file with the same header could give a narrower type."""
        leaves = list_leaves(table.schema)
        validate_names([leaf.name for leaf in leaves], base.create_unreadable_error)
        first_rows = [0, *itertools.accumulate(table.row_counts)]
        cursors = {name: _Cursor(table, name, first_rows) for name in table.schema.names}
        arrays, names = {}, {leaf.name for leaf in leaves}
        for leaf in leaves:
            column_type = handle.options.column_types.get(leaf.name)
            read_rows = cursors[leaf.column].read_rows
            array = self._describe_leaf(leaf, column_type, first_rows[-1], read_rows)
            # `speed` and `speed/max` cannot be an array and a group.
            is_path = all(leaf.name.split("/")) and names.isdisjoint(index_groups([leaf.name]))
            arrays[leaf.name if is_path else leaf.name.replace("/", "_") or "_"] = array
        if len(arrays) < len(leaves):
            raise base.create_unreadable_error("two column names differ only in '/' and '_'.")
        super().__init__(handle, arrays)
        for cursor in cursors.values():
            handle.cleanup.callback(cursor.seek_block, 0)

    def _describe_leaf(
        self,
        leaf: Leaf,
        column_type: ColumnType | None,
        row_count: int,
        read_rows: Callable[[slice], Iterator[pa.Array]],
    ) -> LazyArray:
        profile, target, fill_value = self.table.profiles[leaf.name], leaf.type, None
        problem = profile.problem
        if column_type:
            target = pa.type_for_alias(column_type)
            is_exact = get_dtype(leaf.type).kind in "biuf" and not profile.has_large_integers
            if column_type == "float64" and not is_exact:
                content = "integers beyond 2^53" if profile.has_large_integers else "text"
                problem = problem or (
                    f"'{leaf.name}' is float64 in `column_types` or in other files, but holds "
                    f"{content}. Set `column_types: {{{leaf.name}: string}}` to keep its text."
                )
        elif leaf.is_integral and profile.has_nulls and profile.has_large_integers:
            limits = np.iinfo(get_dtype(target))
            fill_value = int(limits.min or limits.max)
        elif pa.types.is_null(target) or (leaf.is_integral and profile.has_nulls):
            target = pa.float64()
        dtype = get_dtype(target)
        if not problem and target in (pa.float64(), pa.string()):
            self.column_types[leaf.name] = "string" if dtype.hasobject else "float64"

        def read_region(region: Region) -> Array:
            parts = []
            with translate_arrow_errors(f"the column '{leaf.name}'"):
                for rows in read_rows(region[0]):
                    flat, offsets = leaf.extract_values(rows)
                    values = convert_values(flat.cast(target), dtype, fill_value)
                    if offsets is not None:
                        items = map(slice, offsets[:-1].tolist(), offsets[1:].tolist())
                        values = np.fromiter(map(values.__getitem__, items), object, len(rows))
                    parts.append(values.reshape(len(rows), *leaf.shape))
            parts = parts or [np.empty((0, *leaf.shape), array.dtype)]
            return (parts[0] if len(parts) == 1 else np.concatenate(parts))[:, *region[1:]]

        array = LazyArray((row_count, *leaf.shape), dtype, read_region)
        if leaf.is_ragged:
            array.dtype = np.dtype(
                object, metadata={"vlen": np.dtype("i8") if dtype.kind in "mM" else dtype}
            )
        if array.dtype.hasobject:
            array.nbytes = profile.nbytes + _OBJECT.itemsize * array.size
        if self.table.rows_per_chunk and math.prod(array.shape):
            array.chunk_shape = (self.table.rows_per_chunk, *leaf.shape)
        array.value_type = ValueType(fill_value=fill_value)
        array.notes = tuple(map(Note, profile.notes))
        array.problem = Invalid(RejectionReason.WRONG_DTYPE, problem) if problem else None
        return array


def get_dtype(data_type: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_timestamp(data_type):
        return np.dtype(f"M8[{data_type.unit}]")
    if pa.types.is_date(data_type):
        return np.dtype("M8[D]" if data_type == pa.date32() else "M8[ms]")
    if pa.types.is_time(data_type) or pa.types.is_duration(data_type):
        return np.dtype(f"m8[{data_type.unit}]")
    if pa.types.is_floating(data_type) or pa.types.is_null(data_type):
        return np.dtype(np.float64 if pa.types.is_null(data_type) else f"f{data_type.byte_width}")
    is_integral = pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)
    return np.dtype(str(data_type)) if is_integral else _OBJECT


def convert_values(values: pa.Array, dtype: np.dtype[Any], fill_value: int | None) -> Array:
    if dtype.hasobject:
        items = values.cast(pa.large_binary()).to_pylist()
        items = [item or b"" for item in items] if values.null_count else items
        return np.fromiter(items, object, len(items))
    if dtype.kind in "mM":
        values = values.view(pa.type_for_alias(f"int{values.type.bit_width}")).cast(pa.int64())
        return to_numpy(values, np.iinfo(np.int64).min).view(dtype)
    if dtype.kind == "b":
        return to_numpy(values.cast(pa.uint8()), 0).view(dtype)
    return to_numpy(values, np.nan if fill_value is None else fill_value)


class _Cursor:
    """Reads one column. Ascending reads decode each block once, and hold one batch of it."""

    def __init__(self, table: Table, name: str, first_rows: list[int]) -> None:
        self._table, self._name, self._first_rows = table, name, first_rows
        self.seek_block(0)

    def seek_block(self, index: int) -> None:
        self._batches = _iterate_column(self._table, self._name, index)
        self._values: pa.Array = ()
        self._start = self._first_rows[index]

    def read_rows(self, rows: slice) -> Iterator[pa.Array]:
        position, block = rows.start, bisect.bisect_right(self._first_rows, rows.start) - 1
        if not self._first_rows[block] - len(self._values) <= self._start <= position:
            self.seek_block(block)
        while position < rows.stop:
            if part := self._values[position - self._start : rows.stop - self._start]:
                position += len(part)
                yield part
                continue
            try:
                self._start += len(self._values)
                self._values = next(self._batches)
            except BaseException:
                self.seek_block(0)
                raise


def _iterate_column(table: Table, name: str, first_block: int) -> Iterator[pa.Array]:
    for index in range(first_block, len(table.row_counts)):
        remaining = table.row_counts[index]
        for batch in table.read_block(index, [name]):
            if (remaining := remaining - len(batch)) >= 0:
                yield batch.column(name)
        if remaining:
            detail = f"block {index} of '{name}' does not have {table.row_counts[index]:,} rows."
            raise base.create_corruption_error(detail)
