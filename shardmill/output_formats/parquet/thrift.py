"""Encodes the part of Thrift's compact protocol that Parquet's page headers and footer need."""

from typing import NamedTuple

from shardmill.output_formats.tfrecord.wire import encode_prefix

_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12
_LONG_LIST = 15


class Value(NamedTuple):
    type_code: int
    data: bytes


def encode_varint(number: int) -> bytes:
    """The same as in protocol buffers, without the tag."""
    return encode_prefix(number)[1:]


def encode_i32(number: int) -> Value:
    """Also takes an unsigned `number`, which it stores with the same bits."""
    signed = number - (number >> 31 << 32)
    return Value(_I32, encode_varint(signed << 1 ^ signed >> 31))


def encode_i64(number: int) -> Value:
    """`number` must not be negative."""
    return Value(_I64, encode_varint(number << 1))


def encode_string(text: str) -> Value:
    return Value(_BINARY, encode_varint(len(data := text.encode())) + data)


def encode_list(items: list[Value]) -> Value:
    header = bytes([min(len(items), _LONG_LIST) << 4 | (items[0].type_code if items else _STRUCT)])
    length = encode_varint(len(items)) if len(items) >= _LONG_LIST else b""
    return Value(_LIST, header + length + b"".join(item.data for item in items))


def encode_struct(*fields: Value | None) -> Value:
    """Field IDs count from 1. None omits a field."""
    parts, previous_id = [], 0
    for field_id, field in enumerate(fields, 1):
        if field:
            parts += [bytes([(field_id - previous_id) << 4 | field.type_code]), field.data]
            previous_id = field_id
    return Value(_STRUCT, b"".join(parts) + b"\0")
