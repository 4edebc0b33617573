"""The protocol buffer wire format, as far as `tf.train.Example` needs it."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from shardmill.core.features import Array, Indices
from shardmill.output_formats.tfrecord.byte_ranges import Bytes

# The tags of length-delimited fields 1, 2 and 3.
FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A
BYTES_LIST, FLOAT_LIST, INT64_LIST = FIRST, SECOND, THIRD
KIND_NAMES = {BYTES_LIST: "bytes_list", FLOAT_LIST: "float_list", INT64_LIST: "int64_list"}
KINDS = {name: kind for kind, name in KIND_NAMES.items()} | {"raw": BYTES_LIST}
"""By the name of an `Encoding`."""

_SIZE_LIMITS = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)
_SPREAD_STEPS = (4, 0x00FFFFFFF0000000), (2, 0x0FFFC0000FFFC000), (1, 0x3F803F803F803F80)
"""Shifting the bits of each mask left in turn gives each 7-bit digit a byte of its own."""
_FIXED_SIZES = {1: 8, 5: 4}
_EMPTY_RANGE = (0, 0)
_SPLIT_FEATURE_MESSAGE = "a feature is stored in several pieces"
"""No encoder writes that. Protobuf would merge them, so taking the last would lose values."""

FieldRange = tuple[int, int, int]
"""A tag, and the start and stop of a field's content. A feature with no list has the tag 0."""


class MalformedMessageError(ValueError):
    """The bytes are not a valid message of the expected type."""


@lru_cache(maxsize=4096)
def encode_prefix(length: int, tag: int = FIRST) -> bytes:
    """The tag and length prefix of a field of `length` bytes."""
    encoded = bytearray([tag])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    encoded.append(length)
    return bytes(encoded)


def count_varint_bytes(bits: Array) -> Indices:
    """The size of the shortest varint of each uint64."""
    return np.searchsorted(_SIZE_LIMITS, bits, side="right") + 1


def encode_padded_varints(bits: Array, width: int) -> Bytes:
    """Varints of `width` bytes, on a new last axis, for uint64s that need no more than that."""
    words = np.empty((*bits.shape, -(-width // 8)), "<u8")
    continuation_bits = int.from_bytes(b"\x80" * (width - 1), "little")
    digits = bits & (1 << 56) - 1
    for shift, mask in _SPREAD_STEPS[(width <= 4) + (width <= 2) :]:
        digits += (digits & mask) * ((1 << shift) - 1)
    np.bitwise_or(digits, continuation_bits % 2**64, out=words[..., 0])
    if width > 8:
        words[..., 1] = bits >> 56 | bits >> 63 << 8 | continuation_bits >> 64
    return words.view(np.uint8)[..., :width]


def encode_varints(values: Array) -> tuple[Bytes, Indices]:
    """The concatenated shortest varints of `values`, and the size of each."""
    bits = values.astype(np.int64).view(np.uint64)
    sizes = count_varint_bytes(bits)
    padded = encode_padded_varints(bits, int(sizes.max(initial=1)))
    data = padded[np.arange(padded.shape[1]) < sizes[:, np.newaxis]]
    data[sizes.cumsum() - 1] &= 0x7F
    return data, sizes


def decode_varints(data: Bytes) -> tuple[Indices, Indices]:
    """The values of concatenated varints, and the offset of the last byte of each."""
    last_offsets = np.flatnonzero(data < 0x80)
    if len(last_offsets) == len(data):
        return data.astype(np.int64), last_offsets
    sizes = np.diff(last_offsets, prepend=-1)
    if data[-1] > 0x7F or sizes.max() > 10:
        raise MalformedMessageError("a number is cut off or too long")
    values = data[last_offsets].astype(np.int64)
    for distance in range(1, int(sizes.max())):
        lower = data.take(last_offsets - distance, mode="clip") & 0x7F
        values = np.where(sizes > distance, values << 7 | lower, values)
    return values, last_offsets


def _read_varint(view: memoryview, offset: int, stop: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if offset >= stop:
            break
        byte = view[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise MalformedMessageError("a number is cut off or too long")


def _iterate_fields(view: memoryview, offset: int, stop: int, *tags: int) -> Iterator[FieldRange]:
    """The fields of a message, each of which must have one of `tags`."""
    while offset < stop:
        tag = view[offset]
        if tag & 0x87 == 2 and offset + 1 < stop and view[offset + 1] < 0x80:
            start, offset = offset + 2, offset + 2 + view[offset + 1]
        else:
            tag, start = _read_varint(view, offset, stop)
            if tag & 7 == 2:
                length, start = _read_varint(view, start, stop)
                offset = start + length
            elif tag & 7 == 0:
                offset = _read_varint(view, start, stop)[1]
            elif tag & 7 in _FIXED_SIZES:
                offset = start + _FIXED_SIZES[tag & 7]
            else:
                raise MalformedMessageError("it is no protocol buffer")
        if offset > stop:
            raise MalformedMessageError("a field is longer than its message")
        # Protobuf skips unknown fields, so it parses nearly any message as an empty Example.
        if tag not in tags:
            raise MalformedMessageError("it has fields that an Example does not")
        yield tag, start, offset


def _iterate_map(view: memoryview, offset: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """The key of each entry of a map, and the start and stop of its value."""
    for _, entry_start, entry_stop in _iterate_fields(view, offset, stop, FIRST):
        key, value = b"", _EMPTY_RANGE
        for tag, start, end in _iterate_fields(view, entry_start, entry_stop, FIRST, SECOND):
            if tag == FIRST:
                key = bytes(view[start:end])
            elif value is _EMPTY_RANGE:
                value = start, end
            else:
                raise MalformedMessageError(_SPLIT_FEATURE_MESSAGE)
        try:
            yield key.decode(), *value
        except UnicodeDecodeError:
            raise MalformedMessageError("a feature's name is not UTF-8") from None


def _locate_list(view: memoryview, offset: int, stop: int) -> FieldRange:
    last = (0, 0, 0)
    for field in _iterate_fields(view, offset, stop, FIRST, SECOND, THIRD):
        if field[0] == last[0]:
            raise MalformedMessageError(_SPLIT_FEATURE_MESSAGE)
        last = field
    return last


def walk_example(view: memoryview, offset: int, stop: int) -> dict[str, FieldRange]:
    """The features of one `Example`, in the order in which they are stored."""
    return {
        name: _locate_list(view, start, end)
        for _, map_start, map_stop in _iterate_fields(view, offset, stop, FIRST)
        for name, start, end in _iterate_map(view, map_start, map_stop)
    }


def list_sequence_example_names(view: memoryview) -> tuple[list[str], list[str]]:
    """The names of the context features and of the feature lists of a `SequenceExample`."""
    context, lists = [], []
    for tag, map_start, map_stop in _iterate_fields(view, 0, len(view), FIRST, SECOND):
        for name, start, stop in _iterate_map(view, map_start, map_stop):
            if tag == FIRST:
                context.append(name)
                continue
            lists.append(name)
            for _, step_start, step_stop in _iterate_fields(view, start, stop, FIRST):
                _locate_list(view, step_start, step_stop)
    if not lists:
        raise MalformedMessageError("it has no feature lists")
    return sorted(context), sorted(lists)


def list_items(view: memoryview, kind: int, offset: int, stop: int) -> list[memoryview]:
    """The strings of a bytes list, or the runs of numbers, packed or not, of another list."""
    unpacked_tag = {FLOAT_LIST: 0x0D, INT64_LIST: 0x08}.get(kind, FIRST)
    fields = _iterate_fields(view, offset, stop, FIRST, unpacked_tag)
    return [view[start:end] for _, start, end in fields]
