"""Looks up the rows of a joined table.

Each machine sorts the table once, by the 64-bit hashes of its keys, into an Arrow file. Its
processes map that file into memory, so a task holds only the rows that it looks up.
"""

import mmap
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import Invalid, ShardmillError, UsageError
from shardmill.core.features import Array, Column, Field, Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.hashing import hash_bytes, hash_numbers, hash_values
from shardmill.core.masks import attach_masks, get_masks, get_tilings
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.members import create_changed_error, has_input_changed
from shardmill.input_formats.tables.batches import iterate_record_batches
from shardmill.input_formats.tables.leaves import list_leaves, to_numpy
from shardmill.input_formats.tables.tree import convert_values, get_dtype
from shardmill.sources.join import Join, JoinColumn
from shardmill.sources.opened_input import parse_number
from shardmill.sources.patterns import sort_classes
from shardmill.storage.spool import Spool, load_spool

_HASH_COLUMN = "\0hash"
_CHUNK_ROWS = 1 << 16
_MAX_DETAILED_REJECTIONS = 64

_indexes: "weakref.WeakKeyDictionary[Spool, JoinIndex]" = weakref.WeakKeyDictionary()


def load_join_index(join: Join, info: FileInfo) -> "JoinIndex":
    spool = load_spool(info, join, partial(_write_index, join, info))
    if (index := _indexes.get(spool)) is None:
        content = mmap.mmap(spool.fileno(), spool.size, access=mmap.ACCESS_READ)
        rows = pa.ipc.open_stream(pa.py_buffer(content)).read_next_batch()
        index = _indexes[spool] = JoinIndex(join, rows)
    return index


def _write_index(join: Join, info: FileInfo, file: IO[bytes]) -> None:
    table = _read_table(join, info)
    keys = table[join.key_column]
    chunks = (keys[start : start + _CHUNK_ROWS] for start in range(0, len(keys), _CHUNK_ROWS))
    hashes = np.concatenate([hash_bytes(_to_values(c.combine_chunks()).tolist()) for c in chunks])
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    if not join.multiple and len(repeats := np.flatnonzero(hashes[1:] == hashes[:-1])):
        first, second = order[repeats[order[repeats].argmin()] :][:2].tolist()
        key = (keys[first].as_py() or b"").decode(errors="replace")
        raise ShardmillError(
            f"{info.path}: '{join.key_column}' is '{key}' in the data rows "
            f"{first + 1:,} and {second + 1:,}. Remove repeated keys ({len(repeats):,} in all), or "
            "set 'multiple: true' in join to give each sample all its rows."
        )
    columns = [column.combine_chunks().take(_to_arrow(order)) for column in table.columns]
    rows = pa.record_batch([*columns, _to_arrow(hashes)], [*table.column_names, _HASH_COLUMN])
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_batch(rows)


def _read_table(join: Join, info: FileInfo) -> pa.Table:
    """Returns the key column and the joined columns, with types that have a numpy dtype."""
    if not info.exists:
        raise UsageError(f"join: the table {info.path} does not exist.")
    origins, key = join.columns.values(), join.key_column
    names = [key, *(name for origin in origins for name in origin.column)] if origins else None
    text_origins = (origin for origin in origins if origin.read_as in ("text", "label"))
    text_names = {key, *(name for origin in text_origins for name in origin.column)}
    try:
        batches = list(iterate_record_batches(info, join, names, text_names))
    except Invalid as error:
        raise UsageError(f"join: {info.path}: {error.detail}") from None
    if has_input_changed(info):
        raise create_changed_error(info.path)
    if not any(map(len, batches)):
        raise ShardmillError(f"join: the table {info.path} has no rows.")
    table = pa.Table.from_batches(batches)
    columns = [_cast_column(info, field, table[field.name]) for field in table.schema]
    return pa.Table.from_arrays(columns, table.column_names)


def _cast_column(info: FileInfo, field: pa.Field, values: pa.ChunkedArray) -> pa.ChunkedArray:
    leaf, subject = list_leaves([field])[0], f"join: {info.path}: the column '{field.name}'"
    if leaf.steps:
        raise UsageError(f"{subject} is nested. List only scalar columns in 'columns'.")
    values = pa.chunked_array([leaf.extract_values(chunk)[0] for chunk in values.chunks])
    if not (pa.types.is_null(leaf.type) or (leaf.is_integral and values.null_count)):
        return values.cast(pa.large_binary()) if get_dtype(leaf.type).hasobject else values
    try:
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        problem = "has nulls and integers beyond 2^53. Give it 'read_as: text'."
        raise UsageError(f"{subject} {problem}") from None


def _to_arrow(integers: Array) -> pa.Array:
    """`pa.array` would import pandas."""
    data_type = pa.type_for_alias(integers.dtype.name)
    return pa.Array.from_buffers(data_type, len(integers), [None, pa.py_buffer(integers)])


def _to_values(values: pa.Array) -> Array:
    result = convert_values(values, get_dtype(values.type), None)
    return result.view(np.int64) if result.dtype.kind in "mM" else result


class JoinIndex:
    """The rows of the table, sorted by `key_hashes`. Rows with equal keys keep their order."""

    def __init__(self, join: Join, rows: pa.RecordBatch) -> None:
        self._join, self._rows = join, rows
        self.key_hashes = to_numpy(rows[_HASH_COLUMN], 0)
        names = (n for n in rows.schema.names if n not in (_HASH_COLUMN, join.key_column))
        self._origins = join.columns or {name: JoinColumn(column=(name,)) for name in names}

    def resolve_features(self, inherited: Mapping[str, Mapping[str, Any]]) -> dict[str, JoinColumn]:
        """Sets the classes of labels: to the `inherited` ones, or else to all in the table."""
        origins = dict(self._origins)
        for name, origin in origins.items():
            has_text = {get_dtype(self._rows[column].type).hasobject for column in origin.column}
            if len(has_text) > 1 and not origin.read_as:
                raise UsageError(f"join: '{name}' mixes text and numbers. Give it a 'read_as'.")
            if origin.read_as == "label" and origin.classes is None:
                classes = inherited.get(name, {}).get("classes") or self._list_classes(origin)
                origins[name] = origin.model_copy(update={"classes": tuple(classes)})
        return origins

    def _list_classes(self, origin: JoinColumn) -> tuple[str, ...]:
        values = (v for name in origin.column for v in _to_values(self._rows[name].unique()))
        return sort_classes({value.decode() for value in values if value})

    def get_fields(self, origins: Mapping[str, JoinColumn]) -> dict[str, Field]:
        leading_shape, fields = (None,) * self._join.multiple, {}
        for name, origin in origins.items():
            field = Field.from_column(self._read_feature(origin, np.arange(0)))
            fields[name] = Field(field.dtype, (*leading_shape, *field.shape))
        return fields

    def find_rows(self, key_hashes: Array) -> tuple[Indices, Indices]:
        """Returns the rows of all keys, and for each key the offset of its rows among those."""
        starts = self.key_hashes.searchsorted(key_hashes)
        counts = self.key_hashes.searchsorted(key_hashes, "right") - starts
        offsets = np.append(0, counts.cumsum())
        return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1]), offsets

    def join_batch(
        self, batch: Batch, keys: Sequence[bytes], origins: Mapping[str, JoinColumn]
    ) -> Iterator[Batch | Rejected]:
        """Adds the features in `origins`. `keys` has the join key of each sample."""
        rows, offsets = self.find_rows(hash_bytes(list(keys)))
        is_valid, join = np.diff(offsets) > 0, self._join
        prefix = f"{join.table} has no row whose '{join.key_column}' is"
        remedy = "Add the row, or check left_on and right_on: keys match as text."
        yield from _reject_samples(
            batch, ~is_valid, keys, RejectionReason.MISSING_ROW, prefix, remedy
        )
        columns: dict[str, Column] = {}
        for name, origin in origins.items():
            columns[name] = values = self._read_feature(origin, rows)
            if origin.read_as == "label":
                is_unknown = np.zeros(len(batch), bool)
                is_unknown[offsets.searchsorted((values < 0).nonzero()[0], "right") - 1] = True
                prefix = f"in {join.table}, '{name}' is empty or none of its classes for the key"
                remedy = "Correct the cell, or list the value in 'classes'."
                reason = RejectionReason.UNKNOWN_CLASS
                yield from _reject_samples(
                    batch, is_unknown & is_valid, keys, reason, prefix, remedy
                )
                is_valid &= ~is_unknown
        if not len(kept := np.flatnonzero(is_valid)):
            return
        bounds = list(pairwise(offsets.tolist())) if join.multiple else []
        for name, column in columns.items():
            if join.multiple:
                columns[name] = [np.asarray(column[slice(*bounds[i])]) for i in kept.tolist()]
            else:
                columns[name] = np.asarray(column)[offsets[kept]]
        batch = batch if len(kept) == len(batch) else batch.take(kept)
        joined = Batch(batch.arrays | columns, batch.keys)
        yield attach_masks(joined, get_masks(batch), get_tilings(batch))

    def _read_column(self, name: str, rows: Indices) -> Array:
        return _to_values(self._rows[name].take(_to_arrow(rows)))

    def _read_feature(self, origin: JoinColumn, rows: Indices) -> Array:
        """A label is -1 for a value that is not in `origin.classes`."""
        columns = [self._read_column(name, rows) for name in origin.column]
        if origin.read_as == "number":
            columns = [np.fromiter(map(parse_number, column), np.float64) for column in columns]
        elif origin.read_as == "label":
            labels = {name.encode(): label for label, name in enumerate(origin.classes or ())}
            columns = [np.array([labels.get(text, -1) for text in c], np.int64) for c in columns]
        return np.stack(columns, axis=-1) if len(columns) > 1 else columns[0]

    def hash_rows(self, key_hashes: Array, origins: Mapping[str, JoinColumn]) -> Array:
        """Returns for each key a hash of the cells that it joins, or 0 if it has no row."""
        names = sorted({name for origin in origins.values() for name in origin.column})
        result = np.zeros(len(key_hashes), np.uint64)
        for start in range(0, len(key_hashes), _CHUNK_ROWS):
            rows, offsets = self.find_rows(key_hashes[start : start + _CHUNK_ROWS])
            owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            hashes = hash_numbers(np.arange(len(rows)) - offsets[owners])
            for name in (name for name in names if name in self._rows.schema.names):
                hashes = hash_numbers(hash_values(self._read_column(name, rows)), hashes)
            np.add.at(result, start + owners, hashes)
        return result

    def find_key(self, key_hash: Array) -> str | None:
        """Returns the key whose hash is the one element of `key_hash`."""
        keys = self._read_column(self._join.key_column, self.find_rows(key_hash)[0])
        return keys[0].decode(errors="replace") if len(keys) else None


def _reject_samples(
    batch: Batch, mask: Array, keys: Sequence[bytes], reason: str, prefix: str, remedy: str
) -> Iterator[Rejected]:
    """Names the key of each sample, or of the first if there are many."""
    indices = np.flatnonzero(mask)
    groups = [indices] if len(indices) > _MAX_DETAILED_REJECTIONS else indices[:, np.newaxis]
    for group in groups:
        key = keys[group[0]].decode(errors="replace")
        others = f", and likewise for {len(group) - 1:,} more samples" if len(group) > 1 else ""
        yield Rejected(batch.keys.take(group), reason, f"{prefix} '{key}'{others}. {remedy}")
