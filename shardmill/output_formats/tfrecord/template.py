"""The parser's fast path, for records that repeat the structure of the first one.

The bytes between the values are compared with the first record's, so a batch costs a few numpy
calls for each feature. An entry of under 128 bytes may differ in length, as a varint or a short
string does. For any other batch, valid or not, the functions here return None.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardmill.core.features import Array, Column, Feature, Indices
from shardmill.output_formats.tfrecord import byte_ranges, wire
from shardmill.output_formats.tfrecord.byte_ranges import Bytes

_MAX_VARINT_BYTES = 10
_LENGTH_BYTES = (1, -5, -3, -1)
"""The lengths that include the value, in the header of an entry of under 128 bytes. That header
is two pairs of a tag and a length, the name, and three more pairs."""


class _Rows:
    """Reads the same field of each record, given its offset in the first and each one's `shifts`."""

    def __init__(self, data: Bytes, shifts: Indices) -> None:
        self.data, self.shifts = data, shifts
        self._step = int(shifts[1]) if (np.diff(shifts) == shifts[1]).all() else 0

    def gather_items(self, offset: int, width: int) -> Array:
        """One opaque item of `width` bytes for each record. Evenly spaced ones are not copied."""
        if self._step:
            return np.ndarray(len(self.shifts), f"V{width}", self.data, offset, (self._step,))
        return byte_ranges.get_window_view(self.data[offset:], width)[self.shifts]

    def gather_bytes(self, offset: int, width: int) -> Bytes:
        return self.gather_items(offset, width)[:, np.newaxis].view(np.uint8)


class _Values(NamedTuple):
    """The packed numbers, or the one string, that a feature has in each record."""

    kind: int
    rows: _Rows
    offset: int
    widths: int | Indices


def parse_by_template(
    data: Bytes,
    starts: Indices,
    stops: Indices,
    first: Mapping[str, wire.FieldRange],
    features: Mapping[str, Feature],
) -> dict[str, Column] | None:
    """Parses two or more feature maps, from `starts` to `stops`. `first` locates the first's lists."""
    if not all(name in first and _is_supported(features[name]) for name in features):
        return None
    try:
        located = _locate_values(data, starts, stops, first)
    except (
        IndexError,
        TypeError,
        ValueError,
    ):  # A length leads out of `data`, or a list has not 1 item.
        return None
    columns: dict[str, Column] = {}
    for name, feature in features.items():
        if located is None or (column := _decode_values(located[name], feature)) is None:
            return None
        columns[name] = column
    return columns


def _is_supported(feature: Feature) -> bool:
    is_packed = feature.encoding in ("raw", "float_list")
    return all(feature.shape) if is_packed else not feature.shape


def _locate_values(
    data: Bytes, starts: Indices, stops: Indices, first: Mapping[str, wire.FieldRange]
) -> dict[str, _Values] | None:
    view, offset = data.data, int(starts[0])
    rows, located = _Rows(data, starts - offset), {}
    for name, (kind, start, stop) in first.items():
        (item,) = wire.list_items(view, kind, start, stop)
        width = len(item)
        header = bytes(view[offset : stop - width])
        if start <= offset or view[start] != wire.FIRST:
            return None
        items, expected = rows.gather_items(offset, len(header)), header * len(starts)
        located[name] = _Values(kind, rows, stop - width, width)
        if items.tobytes() != expected:
            if header[1] > 0x7F or header[4:-6] != name.encode():
                return None
            headers = items.copy()[:, np.newaxis].view(np.uint8)
            lengths = headers[:, 1].copy()
            growth = lengths - np.uint8(header[1])
            for index in _LENGTH_BYTES:
                headers[:, index] -= growth
            widths = lengths.astype(np.int64) + (width - header[1])
            if headers.tobytes() != expected or lengths.max() > 0x7F or widths.min() < 0:
                return None
            located[name] = _Values(kind, rows, stop - width, widths)
            rows = _Rows(data, rows.shifts + (widths - width))
        offset = stop
    return located if (rows.shifts + offset == stops).all() else None


def _decode_values(values: _Values, feature: Feature) -> Array | None:
    kind, rows, offset, widths = values
    if kind != wire.KINDS[feature.encoding]:
        return None
    if feature.encoding == "bytes_list":
        starts = rows.shifts + offset
        return byte_ranges.copy_strings(rows.data, starts, starts + widths)
    if feature.encoding == "int64_list":
        numbers = _decode_varints(values)
        return None if numbers is None else numbers.astype(feature.numpy_dtype, copy=False)
    stored = np.dtype("<f4") if kind == wire.FLOAT_LIST else feature.numpy_dtype.newbyteorder("<")
    sizes = [size or 0 for size in feature.shape]
    if not isinstance(widths, int) or widths != stored.itemsize * math.prod(sizes):
        return None
    packed = rows.gather_bytes(offset, widths).view(stored)
    return packed.reshape(-1, *sizes).astype(feature.numpy_dtype, copy=False)


def _decode_varints(values: _Values) -> Indices | None:
    """Requires exactly one varint, padded or not, in each record."""
    _, rows, offset, widths = values
    low, high = (widths, widths) if isinstance(widths, int) else (widths.min(), widths.max())
    if low < 1 or high > _MAX_VARINT_BYTES:
        return None
    positions = np.arange(high)[:, np.newaxis]
    if low == high:
        digits = rows.gather_bytes(offset, int(high)).T.copy()
    else:
        digits = rows.data[offset:].take(rows.shifts + positions, mode="clip")
        digits *= positions < widths
    if ((digits > 0x7F) != (positions < widths - 1)).any():
        return None
    digits &= 0x7F
    numbers: Indices = digits[-1].astype(np.int64)
    for digit in digits[-2::-1]:
        numbers <<= 7
        numbers |= digit
    return numbers
