"""Encodes a whole batch of `tf.train.Example`s in one buffer.

Samples whose values take equally many bytes share every wire header, so each such group is written
with two array copies, however many samples it has. Padded varints make such groups larger.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Column, Feature, Indices, get_shape_feature_name
from shardmill.core.image_encoding import encode_images, get_stored_features
from shardmill.core.rejection_reason import RejectionReason
from shardmill.output_formats.tfrecord import byte_ranges, framing, wire
from shardmill.output_formats.tfrecord.byte_ranges import Bytes
from shardmill.output_formats.tfrecord.framing import Records

_BYTE = np.dtype(np.uint8)
_FLOAT = np.dtype("<f4")
_ALL = slice(None)
_MIN_DIRECT_COPY_BYTES = 16 << 10
"""From this value size, a Python call for each sample costs less than a second copy."""
_MAX_TEMPLATE_GAP_BYTES = 256
"""Up to this value size, writing zeros between two headers costs less than a second copy call."""
_MAX_PADDING_BYTES = 16
"""For a sample's list of varints, in addition to an eighth of their size."""
_MAX_SCATTERED_RECORD_BYTES = 1024
_MIN_SCATTERED_GROUP_SIZE = 256
"""Within these limits, a second copy of each record costs less than a scatter for each entry."""


class _Group(NamedTuple):
    """One feature of the samples at `rows`: `header`, then `width` bytes of `values` as `dtype`."""

    rows: Indices | slice
    header: bytes
    values: Array
    dtype: np.dtype[Any]
    width: int


def encode_examples(
    arrays: Mapping[str, Column], features: Mapping[str, Feature], *, pad_varints: bool = False
) -> Records:
    """One framed `Example` for each sample, with its features in the order of their names.

    With `pad_varints`, the integers of a feature of fixed shape may get the width of the widest.
    Records are then of one size more often, but their bytes depend on the other samples.
    """
    count = len(arrays[next(iter(features))])
    if not count:
        return Records.concatenate_all([])
    arrays, features = encode_images(arrays, features), get_stored_features(features)
    entries = [
        _group_by_width(name, encoding, column, pad_varints and has_fixed_shape)
        for name, encoding, column, has_fixed_shape in sorted(_list_columns(arrays, features))
    ]
    varying = [groups for groups in entries if len(groups) > 1]
    with np.errstate(over="ignore"):
        if not varying:
            return _encode_equal_sizes([group for (group,) in entries], count)
        max_size = sum(len(groups[-1].header) + groups[-1].width for groups in entries)
        is_small = max_size <= _MAX_SCATTERED_RECORD_BYTES
        if is_small and len(varying) == 1 and count >= _MIN_SCATTERED_GROUP_SIZE * len(varying[0]):
            return _encode_each_size(entries, varying[0], count)
        return _encode_varying_sizes(entries, count)


def _list_columns(
    arrays: Mapping[str, Column], features: Mapping[str, Feature]
) -> Iterator[tuple[str, str, Column, bool]]:
    """The name, encoding and values of each stored feature, and whether its shape is fixed."""
    for name, feature in features.items():
        column = arrays[name]
        yield name, feature.encoding, column, not feature.varies
        if not feature.varies:
            continue
        if (shape_name := get_shape_feature_name(name)) in features:
            need = f"'{name}' varies in shape, so it needs the name '{shape_name}'"
            detail = f"{need}, which another feature has. Rename one of them."
            raise Invalid(RejectionReason.NAME_CLASH, detail)
        if isinstance(column, np.ndarray):
            shapes = np.tile(column.shape[1:], (len(column), 1))
        else:
            shapes = np.array([sample.shape for sample in column])
        yield shape_name, "int64_list", shapes, True


def _group_by_width(name: str, encoding: str, column: Column, pad_varints: bool) -> list[_Group]:
    def create_group(rows: Indices | slice, values: Array, dtype: np.dtype[Any]) -> _Group:
        width = values.size // len(values) * dtype.itemsize
        return _Group(rows, _encode_entry_header(name, encoding, width), values, dtype, width)

    if pad_varints and encoding == "int64_list":
        column = np.asarray(column)
    first_array = column if isinstance(column, np.ndarray) else column[0]
    dtype = _FLOAT if encoding == "float_list" else first_array.dtype.newbyteorder("<")
    if isinstance(column, np.ndarray):
        if encoding in ("raw", "float_list"):
            return [create_group(_ALL, column, dtype)]
        if encoding == "int64_list" and column.size:
            bits = column.astype(np.int64, copy=False).view(np.uint64)
            width = -(-int(bits.max()).bit_length() // 7)
            if width <= 1:
                return [create_group(_ALL, column, _BYTE)]
            if pad_varints and _is_padding_small(bits, width):
                varints = wire.encode_padded_varints(bits, width).view(f"V{width}")
                return [create_group(_ALL, varints, varints.dtype)]
        if encoding == "bytes_list" and column.size == len(column):
            groups = _group_single_strings(column.reshape(-1))
            return [create_group(rows, fields, _BYTE) for rows, fields in groups]
        flat = column.reshape(-1)
        bounds = np.arange(len(column) + 1) * (column.size // len(column))
    else:
        flat = np.concatenate(column, axis=None)
        bounds = np.cumsum([0, *(sample.size for sample in column)])
    if encoding in ("raw", "float_list"):
        data, bounds = flat.astype(dtype, copy=False).view(np.uint8), bounds * dtype.itemsize
    else:
        encode_values = wire.encode_varints if encoding == "int64_list" else _encode_strings
        data, sizes = encode_values(flat)
        bounds = np.concatenate(([0], np.cumsum(sizes)))[bounds]
    return [
        create_group(rows, byte_ranges.gather_rows(data, bounds[:-1][rows], width), _BYTE)
        for width, rows in byte_ranges.group_by_value(np.diff(bounds))
    ]


def _is_padding_small(bits: Array, width: int) -> bool:
    max_padding = _MAX_PADDING_BYTES * len(bits)
    if bits.size * (width - 1) <= max_padding:
        return True
    size = int(wire.count_varint_bytes(bits).sum())
    return bits.size * width - size <= max_padding + size // 8


def _group_single_strings(values: Array) -> Iterator[tuple[Indices | slice, Bytes]]:
    """For each length, the indices of those strings, and their fields as rows."""
    strings = values.tolist()
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    data, starts = byte_ranges.as_bytes(b"".join(strings)), lengths.cumsum() - lengths
    for length, rows in byte_ranges.group_by_value(lengths):
        content = byte_ranges.gather_rows(data, starts[rows], length)
        prefix = byte_ranges.as_bytes(wire.encode_prefix(length))
        yield rows, np.hstack([np.broadcast_to(prefix, (len(content), len(prefix))), content])


def _encode_strings(values: Array) -> tuple[Bytes, Indices]:
    """The concatenated fields of a bytes list, and the size of each."""
    pieces = [b""] * (2 * len(values))
    pieces[1::2] = strings = values.tolist()
    pieces[0::2] = map(wire.encode_prefix, map(len, strings))
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    return byte_ranges.as_bytes(b"".join(pieces)), sizes[0::2] + sizes[1::2]


@lru_cache(maxsize=1 << 14)
def _encode_entry_header(name: str, encoding: str, width: int) -> bytes:
    """The part of a map entry that precedes `width` bytes of values."""
    has_no_prefix = encoding == "bytes_list" or (not width and encoding != "raw")
    header = b"" if has_no_prefix else wire.encode_prefix(width)
    for tag in (wire.KINDS[encoding], wire.SECOND):
        header = wire.encode_prefix(len(header) + width, tag) + header
    key = name.encode()
    header = wire.encode_prefix(len(key)) + key + header
    return wire.encode_prefix(len(header) + width) + header


def _encode_record_header(size: int) -> bytes:
    """The part of a record that precedes `size` bytes of map entries."""
    start = wire.encode_prefix(size)
    if len(start) + size > framing.MAX_PAYLOAD:
        detail = f"A sample takes {size:,} bytes, and a record holds at most 2 GiB."
        raise Invalid(RejectionReason.SAMPLE_TOO_LARGE, f"{detail} Cut it into tiles.")
    return framing.encode_header(len(start) + size) + start


def _encode_equal_sizes(groups: list[_Group], count: int) -> Records:
    size = sum(len(group.header) + group.width for group in groups)
    template = bytearray(_encode_record_header(size))
    offset = len(template)
    step = offset + size + framing.FOOTER
    data = np.empty(count * step, np.uint8)
    copies = []
    for group in groups:
        template += group.header
        offset += len(group.header)
        copies.append((offset, group))
        if group.width > _MAX_TEMPLATE_GAP_BYTES or group is groups[-1]:
            target = np.ndarray(count, f"V{len(template)}", data, offset - len(template), (step,))
            target[...], template = np.void(bytes(template)), bytearray()
        else:
            template += bytes(group.width)
        offset += group.width
    for offset, (_, _, values, dtype, width) in copies:
        if width:
            target = byte_ranges.get_strided_view(data, offset, step, values.shape, dtype)
            byte_ranges.copy_samples(target, values)
    return framing.write_checksums(Records(data, np.arange(step, len(data) + 1, step)))


def _encode_each_size(entries: list[list[_Group]], varying: list[_Group], count: int) -> Records:
    """For one `varying` entry: encodes the samples of each group together, and interleaves them."""
    sizes, parts = np.empty(count, np.int64), []
    for group in varying:
        selected = [
            group if groups is varying else groups[0]._replace(values=groups[0].values[group.rows])
            for groups in entries
        ]
        parts.append(_encode_equal_sizes(selected, len(group.values)))
        sizes[group.rows] = parts[-1].ends[0]
    ends = np.cumsum(sizes)
    data = np.empty(ends[-1], np.uint8)
    for group, part in zip(varying, parts, strict=True):
        size = int(part.ends[0])
        windows = byte_ranges.get_window_view(data, size)
        windows[ends[group.rows] - size] = part.data.view(windows.dtype)
    return Records(data, ends)


def _encode_varying_sizes(entries: list[list[_Group]], count: int) -> Records:
    sizes = np.zeros(count, np.int64)
    for group in chain.from_iterable(entries):
        sizes[group.rows] += len(group.header) + group.width
    rows_by_size = byte_ranges.group_by_value(sizes)
    headers = [(rows, _encode_record_header(size)) for size, rows in rows_by_size]
    framed_sizes = sizes + framing.FOOTER
    for rows, header in headers:
        framed_sizes[rows] += len(header)
    ends = np.cumsum(framed_sizes)
    data = np.empty(ends[-1], np.uint8)
    offset = ends - framed_sizes

    def append_items(rows: Indices | slice, items: Array | np.void) -> None:
        byte_ranges.get_window_view(data, items.itemsize)[offset[rows]] = items
        offset[rows] += items.itemsize

    for rows, header in headers:
        append_items(rows, np.void(header))
    for rows, header, values, dtype, width in chain.from_iterable(entries):
        append_items(rows, np.void(header))
        if width >= _MIN_DIRECT_COPY_BYTES:
            for index, start in enumerate(offset[rows].tolist()):
                sample = values[index : index + 1]
                target = byte_ranges.get_strided_view(data, start, width, sample.shape, dtype)
                byte_ranges.copy_samples(target, sample)
            offset[rows] += width
        elif width:
            packed = np.ascontiguousarray(values, dtype).reshape(-1)
            append_items(rows, packed.view(f"V{width}"))
    return framing.write_checksums(Records(data, ends))
