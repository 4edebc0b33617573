"""JSON Lines: one object a line. The schema is the union of those of all lines."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.tables import leaves, text
from shardmill.input_formats.tables.base import Profile, Table, translate_arrow_errors
from shardmill.input_formats.tables.tree import TableTree
from shardmill.input_formats.trees import InputHandle

_LONG_INTEGER = re.compile(rb"[:,\[]\s*(-?\d{16,})(?=\s*[,\]}])")
_LEADING_NULL = re.compile(rb"(\xef\xbb\xbf)?\s*null")


def open_jsonl(handle: InputHandle) -> TableTree:
    file = text.open_text(handle)
    serialized, offsets, row_counts, profiles = text.load_index(handle, lambda: _build_index(file))
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    get_block = text.cache_blocks(file, offsets, lambda data: _parse_block(data, schema))

    def read_block(index: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        yield from get_block(index).select(names).to_batches()

    profiles = {name: Profile(*fields) for name, fields in profiles.items()}
    return TableTree(handle, Table(schema, row_counts, read_block, profiles))


def _parse_block(data: bytes, schema: pa.Schema | None = None) -> pa.Table:
    # Arrow reads a `null` line as `{}`, but crashes the process if it is the first.
    if match := _LEADING_NULL.match(data):
        data = b"{}" + data[match.end() :]
    with translate_arrow_errors("the JSON Lines file, which needs one object a line,"):
        read_options = json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        options = json.ParseOptions(explicit_schema=schema)
        return json.read_json(pa.BufferReader(data), read_options, options)


def _keep_dates_as_text(field: pa.Field) -> pa.Field:
    """Arrow infers a timestamp only if all strings in a block are dates."""
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(map(_keep_dates_as_text, field.type)))
    if pa.types.is_list(field.type):
        return field.with_type(pa.list_(_keep_dates_as_text(field.type.value_field)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field


def _build_index(file: ByteSource) -> tuple[bytes, list[int], list[int], dict[str, Any]]:
    schema, offsets, row_counts = pa.schema([]), [], []
    profiles: dict[str, Profile] = {}
    block_counts: dict[str, int] = {}
    for offset, data in text.iterate_blocks(
        file, 0, TUNING.text_block_bytes, text.find_last_line_end
    ):
        if data.isspace():
            continue
        block = _parse_block(data)
        offsets.append(offset)
        row_counts.append(len(block))
        with translate_arrow_errors("the JSON Lines file"):
            block_schema = pa.schema(map(_keep_dates_as_text, block.schema))
            schema = pa.unify_schemas([schema, block_schema], promote_options="permissive")
        for leaf in leaves.list_leaves(block.schema):
            values, _ = leaf.extract_values(block[leaf.column].combine_chunks())
            profile = leaves.update_profile(profiles.get(leaf.name, Profile()), values)
            if pa.types.is_floating(leaf.type) and _has_rounded_integer(values, data):
                profile = profile._replace(has_large_integers=True)
            profiles[leaf.name] = profile
            block_counts[leaf.name] = block_counts.get(leaf.name, 0) + 1
    if not schema:
        raise create_unreadable_error("the JSON Lines file has no object with a key.")
    for leaf in leaves.list_leaves(schema):
        profile = profiles[leaf.name]
        if block_counts[leaf.name] < len(offsets) and not profile.has_nulls:
            has_nulls = not leaf.is_ragged or (
                leaf.is_integral and _has_null_items(file, offsets, schema, leaf)
            )
            profile = profile._replace(has_nulls=has_nulls)
        if profile.has_large_integers and pa.types.is_floating(leaf.type):
            problem = "integers that neither int64 nor float64 holds. Write them as strings"
            profile = profile._replace(problem=f"'{leaf.name}' has {problem}.")
        profiles[leaf.name] = profile
    fields = {name: tuple(profile) for name, profile in profiles.items()}
    return schema.serialize().to_pybytes(), [*offsets, file.size], row_counts, fields


def _has_null_items(
    file: ByteSource, offsets: list[int], schema: pa.Schema, leaf: leaves.Leaf
) -> bool:
    """A block may lack a field of a list's objects, or only have empty lists."""
    for start, stop in itertools.pairwise([*offsets, file.size]):
        block = _parse_block(file.read_exactly(start, stop - start), schema)
        if leaf.extract_values(block[leaf.column].combine_chunks())[0].null_count:
            return True
    return False


def _has_rounded_integer(values: pa.Array, data: bytes) -> bool:
    """Arrow parses an integer as a float if it exceeds int64, or shares a column with floats."""
    if not (pc.max(pc.abs(values)).as_py() or 0) >= 2**53:
        return False
    numbers = set(values.to_pylist())
    return text.has_inexact_integer(n for n in _LONG_INTEGER.findall(data) if float(n) in numbers)
