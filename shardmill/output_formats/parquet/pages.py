"""Converts between a feature's arrays and the uncompressed content of one version 1 data page.

A tensor is a nested list. pyarrow's writer and reader process list levels value by value, which takes
longer than zstd. Here the levels follow from the shapes, so values are copied in bulk, and reading
skips the levels.
"""

import math
import struct
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from shardmill.core.columns import flatten_values
from shardmill.core.features import STRING, Array, Column, Field
from shardmill.output_formats.parquet.thrift import encode_varint
from shardmill.output_formats.tfrecord.byte_ranges import Bytes

_LENGTH = struct.Struct("<I")
_ALIGNMENT = 64
_GROUP_SIZE = 8
"""A bit-packed run has a multiple of this many values."""

type Shape = tuple[int, ...]


@lru_cache
def get_element_type(dtype_name: str) -> tuple[np.dtype[Any], Shape]:
    """The dtype of a column's elements, and the last axis that a dtype unknown to Parquet adds."""
    dtype = np.dtype(object if dtype_name == STRING else dtype_name)
    element = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    if element.itemsize > 8:
        element = np.dtype(np.uint8)
    return element, () if element == dtype else (dtype.itemsize // element.itemsize,)


def has_dictionary(element: np.dtype[Any]) -> bool:
    """Parquet widens integers to 32 bits, but indices into a dictionary of all 256 take a byte."""
    return element.kind in "iu" and element.itemsize == 1


def build_dictionary(element: np.dtype[Any]) -> bytes:
    return np.arange(256, dtype=np.uint8).view(element).astype("<i4").tobytes()


def _get_plain_dtype(element: np.dtype[Any]) -> np.dtype[Any]:
    is_widened = element.kind in "iu" and element.itemsize == 2
    return np.dtype("<i4") if is_widened else element.newbyteorder("<")


def encode_page(column: Column, field: Field) -> tuple[Bytes, int]:
    """Returns the page and its number of entries: values and empty lists."""
    element, last_axis = get_element_type(field.dtype)
    if isinstance(column, list):
        prefix, entry_count = _encode_levels([sample.shape + last_axis for sample in column])
        values = flatten_values(column)
    else:
        prefix, entry_count = _encode_uniform_levels(column.shape[1:] + last_axis, len(column))
        values = column
    if last_axis:
        values = values.ravel().view(element)
    if element.kind == "O":
        strings = values.ravel().tolist()
        pairs = zip(map(_LENGTH.pack, map(len, strings)), strings, strict=True)
        return np.frombuffer(b"".join([prefix, *chain.from_iterable(pairs)]), np.uint8), entry_count
    if element.kind == "b":
        values = np.packbits(values, bitorder="little")
    dtype, padding = values.dtype if element.kind == "b" else _get_plain_dtype(element), 0
    if has_dictionary(element):
        prefix, padding = prefix + _encode_index_header(values.size), -values.size % _GROUP_SIZE
    stop = len(prefix) + values.size * dtype.itemsize
    page = np.empty(stop + padding, np.uint8)
    page[: len(prefix)], page[stop:] = np.frombuffer(prefix, np.uint8), 0
    page[len(prefix) : stop].view(dtype).reshape(values.shape)[...] = values
    return page, entry_count


def decode_page(page: Bytes, field: Field, value_count: int) -> Array:
    """The `value_count` values of a page of `encode_page`, flat. They may be a view of `page`."""
    element, last_axis = get_element_type(field.dtype)
    count, offset = value_count * math.prod(last_axis), 0
    for _ in range(2 if field.shape or last_axis else 0):
        offset += _LENGTH.size + _LENGTH.unpack_from(page.data, offset)[0]
    if element.kind == "O":
        data, strings = page.tobytes(), []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            strings.append(data[start:offset])
        return np.fromiter(strings, object, count)
    if element.kind == "b":
        return np.unpackbits(page[offset:], count=count, bitorder="little").view(bool)
    if has_dictionary(element):
        offset += len(_encode_index_header(count))
    values = page[offset:].view(_get_plain_dtype(element))[:count]
    return values.astype(element, copy=False).view(field.numpy_dtype)


def _encode_run_header(count: int) -> bytes:
    """Starts a bit-packed run of `count` values."""
    return encode_varint(-(-count // _GROUP_SIZE) << 1 | 1)


def _encode_index_header(count: int) -> bytes:
    """The bit width of dictionary indices, and the start of their only run."""
    return b"\x08" + _encode_run_header(count)


@lru_cache(maxsize=64)
def _encode_uniform_levels(shape: Shape, count: int) -> tuple[bytes, int]:
    if not shape:
        return b"", count
    return _join_levels(np.tile(_build_levels(shape), count), len(shape))


def _encode_levels(shapes: list[Shape]) -> tuple[bytes, int]:
    by_shape = {shape: _build_levels(shape) for shape in set(shapes)}
    return _join_levels(np.hstack([by_shape[shape] for shape in shapes]), len(shapes[0]))


def _build_levels(shape: Shape) -> Bytes:
    """The repetition levels of one sample in row 0, and its definition levels in row 1."""
    depth = shape.index(0) if 0 in shape else len(shape)
    levels = np.full((2, math.prod(shape[:depth])), depth, np.uint8)
    for level in reversed(range(depth)):
        levels[0, :: math.prod(shape[level:depth])] = level
    return levels


def _join_levels(levels: Bytes, rank: int) -> tuple[bytes, int]:
    """Pads the definition levels, so that the values that follow them are aligned."""
    repetition, definition = (_pack_levels(row, rank.bit_length()) for row in levels)
    definition += bytes(-(2 * _LENGTH.size + len(repetition) + len(definition)) % _ALIGNMENT)
    sections = (_LENGTH.pack(len(data)) + data for data in (repetition, definition))
    return b"".join(sections), levels.shape[1]


def _pack_levels(levels: Bytes, bit_width: int) -> bytes:
    if (levels == levels[0]).all():
        return encode_varint(len(levels) << 1) + levels[:1].tobytes()
    bits = np.zeros((len(levels) + -len(levels) % _GROUP_SIZE, bit_width), np.uint8)
    for bit in range(bit_width):
        bits[: len(levels), bit] = levels >> bit & 1
    return _encode_run_header(len(levels)) + np.packbits(bits, bitorder="little").tobytes()
