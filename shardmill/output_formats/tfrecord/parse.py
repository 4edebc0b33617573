"""Reads whole batches of `tf.train.Example`s into columns."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardmill.core.features import Array, Column, Feature, Indices, get_shape_feature_name
from shardmill.core.image_encoding import ImageDecodeError, decode_images, get_stored_features
from shardmill.output_formats.tfrecord import byte_ranges, wire
from shardmill.output_formats.tfrecord.byte_ranges import Bytes
from shardmill.output_formats.tfrecord.framing import FOOTER, HEADER, RecordError, Records
from shardmill.output_formats.tfrecord.template import parse_by_template

_MAX_LOOPED_RECORDS = 8
"""Up to this record count, a Python loop is faster than the fixed cost of numpy."""
_ABSENT = (-1, 0, 0)

Locations = dict[str, Indices]
"""For each feature, the kinds, starts and stops of its lists. The kind is -1 if a record lacks it."""


def parse_examples(records: Records, features: Mapping[str, Feature]) -> dict[str, Column]:
    """The columns of `features`. One whose shape varies is always a list.

    Arrays may be unaligned views of the records. Raises `RecordError` for a record that does not
    hold the features.
    """
    try:
        return decode_images(_parse_stored(records, get_stored_features(features)), features)
    except ImageDecodeError as error:
        raise RecordError(error.index, error.problem) from None


def _parse_stored(records: Records, features: Mapping[str, Feature]) -> dict[str, Column]:
    if not len(records):
        return {
            name: [] if field.varies else np.empty((0, *_get_axis_sizes(field)), field.numpy_dtype)
            for name, field in features.items()
        }
    if len(records) > _MAX_LOOPED_RECORDS:
        cursors, stops = _Cursors(records.data, records.starts + HEADER), records.ends - FOOTER
        if ((cursors.enter_field(wire.FIRST) == stops) & cursors.regular).all():
            first = _locate_in_record(records, 0)
            if columns := parse_by_template(records.data, cursors.offsets, stops, first, features):
                return columns
    locations = locate_features(records)
    return {name: _parse_column(records.data, locations, name, features[name]) for name in features}


def _get_axis_sizes(feature: Feature) -> list[int]:
    return [-1 if size is None else size for size in feature.shape]


def _parse_column(data: Bytes, locations: Locations, name: str, feature: Feature) -> Column:
    values, counts = read_values(data, locations, name, feature)
    sizes, shape_name = _get_axis_sizes(feature), get_shape_feature_name(name)
    if not feature.varies:
        _validate_counts(counts, math.prod(sizes), name, feature)
        return values.reshape(len(counts), *sizes)
    axes = np.array(sizes)
    if shape_name not in locations and feature.shape.count(None) == 1:
        # Other writers leave the one free axis to follow from the number of values.
        shapes = np.where(axes < 0, counts[:, None] // max(-axes.prod(), 1), axes)
    else:
        stored = Feature("int64", (len(axes),), "int64_list")
        shapes = np.asarray(_parse_column(data, locations, shape_name, stored))
        if (is_invalid := ((shapes < 0) | (axes >= 0) & (shapes != axes)).any(axis=1)).any():
            shape = tuple(shapes[index := int(is_invalid.argmax())].tolist())
            raise RecordError(index, f"has '{name}' of shape {shape}, and {feature} was expected.")
    _validate_counts(counts, shapes.prod(axis=1), name, feature)
    flat, stops = values.reshape(-1), np.cumsum(counts)
    pieces = map(flat.__getitem__, map(slice, (stops - counts).tolist(), stops.tolist()))
    return list(map(np.ndarray.reshape, pieces, shapes.tolist()))


def _validate_counts(counts: Indices, expected: Indices | int, name: str, feature: Feature) -> None:
    if (is_invalid := counts != expected).any():
        count = counts[index := int(is_invalid.argmax())]
        raise RecordError(index, f"has {count:,} values of '{name}', which does not fit {feature}.")


def read_values(
    data: Bytes, locations: Locations, name: str, feature: Feature
) -> tuple[Array, Indices]:
    """All values of one feature in C order, and how many each record has."""
    if name not in locations:
        raise RecordError(0, f"has no feature '{name}'. It has: {', '.join(locations) or 'none'}.")
    kinds, kind = locations[name][0], wire.KINDS[feature.encoding]
    if (is_invalid := (kinds != kind) & (kinds != 0)).any():
        index, expected = int(is_invalid.argmax()), wire.KIND_NAMES[kind]
        actual = wire.KIND_NAMES.get(int(kinds[index]), "nothing")
        raise RecordError(index, f"holds {actual} as '{name}', and {expected} was expected.")
    data, starts, stops, counts = _locate_items(data, locations[name], name, feature)
    if feature.encoding == "bytes_list":
        return byte_ranges.copy_strings(data, starts, stops), counts
    widths = stops - starts
    if feature.encoding == "int64_list":
        is_truncated = (widths > 0) & (data.take(stops - 1, mode="clip") > 0x7F)
        varints = byte_ranges.concatenate_ranges(data, starts, stops)
        try:
            values, last_offsets = wire.decode_varints(varints)
        except wire.MalformedMessageError:
            is_truncated[0] |= not is_truncated.any()
        _validate_not_truncated(is_truncated, name)
        counts = widths
        if widths.max() > 1:
            counts = np.diff(np.searchsorted(last_offsets, np.cumsum(widths)), prepend=0)
        return values.astype(feature.numpy_dtype, copy=False), counts
    stored = np.dtype("<f4") if kind == wire.FLOAT_LIST else feature.numpy_dtype.newbyteorder("<")
    _validate_not_truncated(widths % stored.itemsize != 0, name)
    if widths.min() == widths.max() > 0:
        packed = byte_ranges.gather_rows(data, starts, int(widths[0]))
    else:
        packed = byte_ranges.concatenate_ranges(data, starts, stops)
    return packed.view(stored).astype(feature.numpy_dtype, copy=False), widths // stored.itemsize


def _validate_not_truncated(is_truncated: NDArray[np.bool_], name: str) -> None:
    if is_truncated.any():
        raise RecordError(int(is_truncated.argmax()), f"has a value of '{name}' that is cut off.")


def _locate_items(
    data: Bytes, ranges: Indices, name: str, feature: Feature
) -> tuple[Bytes, Indices, Indices, Indices]:
    """A buffer, the starts and stops of the items in it, and the item count of each record.

    An item is a string of a `bytes_list`, or else all the numbers of one record.
    """
    strings = feature.encoding == "bytes_list"
    starts, stops = ranges[1], ranges[2]
    cursors = _Cursors(data, starts)
    has_one_item = (cursors.enter_field(wire.FIRST) == stops) & cursors.regular
    if has_one_item.all():
        return data, cursors.offsets, stops, has_one_item.astype(np.int64)
    if (has_one_item | (starts == stops)).all():
        selected = has_one_item if strings else slice(None)
        starts = np.where(has_one_item, cursors.offsets, stops)
        return data, starts[selected], stops[selected], has_one_item.astype(np.int64)
    items: list[memoryview | bytes] = []
    counts = []
    for index, stored in enumerate(ranges.T.tolist()):
        try:
            record_items = wire.list_items(data.data, *stored)
        except wire.MalformedMessageError as error:
            raise RecordError(index, f"has a malformed list as '{name}': {error}.") from None
        if feature.encoding == "raw" and len(record_items) > 1:
            problem = f"has {len(record_items)} strings as '{name}', and 1 was expected."
            raise RecordError(index, problem)
        items += record_items if strings else [b"".join(record_items)]
        counts.append(len(record_items))
    bounds = np.cumsum([0, *map(len, items)])
    # The extra byte keeps the buffer from being empty.
    data = byte_ranges.as_bytes(b"".join([*items, b"\0"]))
    return data, bounds[:-1], bounds[1:], np.array(counts)


def locate_features(records: Records) -> Locations:
    """Finds every feature of one or more records, without reading its values."""
    tables: Locations = {}
    irregular = list(range(len(records))) if len(records) <= _MAX_LOOPED_RECORDS else []
    if not irregular:
        tables, irregular = _locate_in_lockstep(records)
    locations = [_locate_in_record(records, index) for index in irregular]
    for name in {**tables, **{name: None for by_name in locations for name in by_name}}:
        if name not in tables:
            tables[name] = np.full((3, len(records)), -1)
        if locations:
            tables[name].T[irregular] = [by_name.get(name, _ABSENT) for by_name in locations]
    return tables


def _locate_in_record(records: Records, index: int) -> dict[str, wire.FieldRange]:
    start, stop = int(records.ends[index - 1]) if index else 0, int(records.ends[index])
    try:
        return wire.walk_example(records.data.data, start + HEADER, stop - FOOTER)
    except wire.MalformedMessageError as error:
        raise RecordError(index, f"is not a tf.train.Example: {error}.") from None


class _Cursors:
    """An offset in each record. `regular` turns false for a record that is not as expected."""

    def __init__(self, data: Bytes, offsets: Indices) -> None:
        self.data = data
        self.offsets = offsets
        self.regular: NDArray[np.bool_] = np.ones(len(offsets), bool)

    def enter_field(self, tag: int) -> Indices:
        """Steps into a length-delimited field, and returns where it ends."""
        self.regular &= self.data.take(self.offsets, mode="clip") == tag
        byte = self.data.take(self.offsets + 1, mode="clip")
        self.offsets = self.offsets + 2
        length = (byte & 0x7F).astype(np.int64)
        for shift in range(7, 35, 7):
            if not (continues := byte > 0x7F).any():
                break
            byte = self.data.take(self.offsets, mode="clip") * continues
            self.offsets += continues
            length |= (byte & 0x7F).astype(np.int64) << shift
        else:
            self.regular &= byte < 0x80
        return self.offsets + length

    def skip_bytes(self, text: bytes) -> None:
        """Steps over `text`, which the buffer is known to hold at least once."""
        windows = byte_ranges.get_window_view(self.data, len(text)).view(f"S{len(text)}")
        self.regular &= windows[np.minimum(self.offsets, len(windows) - 1)] == np.bytes_(text)
        self.offsets = self.offsets + len(text)


def _locate_in_lockstep(records: Records) -> tuple[Locations, list[int]]:
    """Parses all records in lockstep, assuming the first's feature order. Lists those that differ."""
    cursors, stops = _Cursors(records.data, records.starts + HEADER), records.ends - FOOTER
    cursors.regular &= cursors.enter_field(wire.FIRST) == stops
    tables = {}
    for name, (kind, _, _) in _locate_in_record(records, 0).items():
        end = cursors.enter_field(wire.FIRST)
        cursors.skip_bytes(wire.encode_prefix(len(name.encode())) + name.encode())
        is_complete = cursors.enter_field(wire.SECOND) == end
        is_complete &= (cursors.enter_field(kind) if kind else cursors.offsets) == end
        cursors.regular &= is_complete
        tables[name] = np.stack((np.full(len(end), kind), cursors.offsets, end))
        cursors.offsets = end
    return tables, np.flatnonzero(~cursors.regular | (cursors.offsets != stops)).tolist()
