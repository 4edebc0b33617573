"""Flattens nested Arrow columns to leaves, each of which makes one feature."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.core.features import Array, Indices
from shardmill.input_formats.tables.base import MAX_EXACT_INTEGER, Profile

_ITEMS, _FIXED_ITEMS, _LENGTHS = "items", "fixed items", "lengths"
_MAX_FLOAT_DIGITS, _MAX_INTEGER_DIGITS = 15, 18


class Leaf(NamedTuple):
    """The innermost values of a column, or the lengths of its inner lists."""

    name: str
    column: str
    type: pa.DataType
    steps: tuple[int | str, ...] = ()
    """From the column to the values: the index of a struct's field, or an operation on lists."""
    shape: tuple[int, ...] = ()
    """Of each row, from lists of a fixed size."""

    @property
    def is_ragged(self) -> bool:
        return _ITEMS in self.steps

    @property
    def is_integral(self) -> bool:
        """Whether its numpy dtype has no value for a null."""
        return bool(pa.types.is_integer(self.type) or pa.types.is_boolean(self.type))

    def extract_values(self, values: pa.Array) -> tuple[pa.Array, Indices | None]:
        """The flat values in some rows of the column and, if ragged, the offsets of the rows."""
        offsets = None
        for step in self.steps:
            values = _decode_values(values)
            if isinstance(step, int):
                values = values.flatten()[step]
            elif step == _FIXED_ITEMS and values.null_count:  # Flattening would skip these rows.
                filler = pa.scalar([None] * values.type.list_size, values.type)
                values = values.fill_null(filler).flatten()
            elif step == _FIXED_ITEMS:
                values = values.flatten()
            else:
                lengths = to_numpy(pc.list_value_length(values), 0).astype(np.int64)
                if step == _LENGTHS:
                    return pa.array(lengths), offsets
                inner_offsets = np.append(0, lengths.cumsum())
                offsets = inner_offsets if offsets is None else inner_offsets[offsets]
                values = values.flatten()
        values = _decode_values(values)
        if pa.types.is_decimal(values.type):  # Arrow's direct cast is not correctly rounded.
            values = values.cast(pa.string())
        return values.cast(self.type), offsets


def to_numpy(values: pa.Array, fill_value: float) -> Array:
    """Converts numbers. Arrow's own methods for this import pandas, which takes half a second."""
    data = pa.Array.from_buffers(
        values.type, len(values), [None, values.buffers()[1]], 0, values.offset
    )
    result = np.from_dlpack(data)
    if values.null_count:
        result = result.copy()
        result[np.from_dlpack(values.is_null().cast(pa.uint8())).view(bool)] = fill_value
    return result


def _decode_values(values: pa.Array) -> pa.Array:
    decoded_type = _get_decoded_type(values.type)
    return values if decoded_type == values.type else values.cast(decoded_type)


def _get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.storage_type
    if pa.types.is_map(data_type):
        return pa.list_(pa.struct([data_type.key_field, data_type.item_field]))
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def list_leaves(schema: Iterable[pa.Field]) -> list[Leaf]:
    roots = (Leaf(field.name, field.name, field.type) for field in schema)
    return [leaf for root in roots for leaf in _expand_leaf(root)]


def _expand_leaf(leaf: Leaf) -> Iterator[Leaf]:
    def descend(step: int | str, inner: pa.DataType, name: str = "") -> Leaf:
        path = f"{leaf.name}/{name}" if name else leaf.name
        return leaf._replace(name=path, type=inner, steps=(*leaf.steps, step))

    data_type = _get_decoded_type(leaf.type)
    if pa.types.is_struct(data_type):
        for index, field in enumerate(data_type):
            yield from _expand_leaf(descend(index, field.type, field.name))
    elif pa.types.is_fixed_size_list(data_type) and not leaf.is_ragged:
        shape = (*leaf.shape, data_type.list_size)
        yield from _expand_leaf(descend(_FIXED_ITEMS, data_type.value_type)._replace(shape=shape))
    elif hasattr(data_type, "value_type") and (leaf.is_ragged or leaf.shape):
        if leaf.shape:  # The fixed lists are read as ragged ones.
            steps = tuple(_ITEMS if step == _FIXED_ITEMS else step for step in leaf.steps)
            leaf = leaf._replace(steps=steps, shape=())
        yield descend(_LENGTHS, pa.int64(), "row_lengths")
        yield from _expand_leaf(descend(_ITEMS, data_type.value_type, "values"))
    elif hasattr(data_type, "value_type"):
        yield from _expand_leaf(descend(_ITEMS, data_type.value_type))
    elif pa.types.is_decimal(data_type):
        is_integer = data_type.scale == 0 and data_type.precision <= _MAX_INTEGER_DIGITS
        inexact_type = pa.float64() if data_type.precision <= _MAX_FLOAT_DIGITS else pa.string()
        yield leaf._replace(type=pa.int64() if is_integer else inexact_type)
    else:
        yield leaf._replace(type=data_type)


def count_stored_leaves(field: pa.Field) -> int:
    return sum(_LENGTHS not in leaf.steps for leaf in list_leaves([field]))


def update_profile(profile: Profile, values: pa.Array) -> Profile:
    """Adds more of a leaf's `values`."""
    is_large = profile.has_large_integers
    if pa.types.is_integer(values.type) and len(values) > values.null_count:
        is_large |= max(map(abs, pc.min_max(values).as_py().values())) > MAX_EXACT_INTEGER
    has_nulls = profile.has_nulls or values.null_count > 0
    return Profile(has_nulls, is_large, profile.nbytes + values.nbytes, *profile[3:])
