"""The TFRecord frame: a length, its checksum, the payload, and the payload's checksum."""

import array
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from shardmill.core.errors import ShardmillError
from shardmill.core.features import Indices
from shardmill.core.hashing import crc32c
from shardmill.output_formats.tfrecord import byte_ranges
from shardmill.output_formats.tfrecord.byte_ranges import Bytes

HEADER = 12
FOOTER = 4
OVERHEAD = HEADER + FOOTER
MAX_PAYLOAD = 2**31 - 1
"""Protocol buffers cannot be larger."""

_LENGTH = struct.Struct("<Q")
_SMALL_RECORD_BYTES = 1024
_UNPACKED_RECORD_COUNT = 64


class RecordError(ShardmillError):
    """The record at the zero-based index `record` cannot be read."""

    def __init__(self, record: int, problem: str, path: str = "") -> None:
        super().__init__(record, problem, path)
        self.record = record
        self.problem = problem
        self.path = path

    def with_origin(self, path: str, first: int = 0) -> "RecordError":
        """The same error, for records that start at index `first` of the file at `path`."""
        return RecordError(first + self.record, self.problem, path)

    def __str__(self) -> str:
        return f"{self.path}{': ' if self.path else ''}record {self.record} {self.problem}"


@dataclass(frozen=True, slots=True)
class Records:
    """Concatenated records and their end offsets. The checksum and payload methods need frames."""

    data: Bytes
    ends: Indices

    @classmethod
    def from_bytes(cls, records: Sequence[bytes]) -> "Records":
        ends = np.cumsum(list(map(len, records)), dtype=np.int64)
        return cls(byte_ranges.as_bytes(bytearray().join(records)), ends)

    @classmethod
    def concatenate_all(cls, parts: Sequence["Records"]) -> "Records":
        if len(parts) < 2:
            return parts[0] if parts else cls.from_bytes([])
        offsets = np.cumsum([0, *(len(records.data) for records in parts[:-1])])
        ends = [records.ends + offset for records, offset in zip(parts, offsets, strict=True)]
        return cls(np.concatenate([records.data for records in parts]), np.concatenate(ends))

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def starts(self) -> Indices:
        starts = np.zeros_like(self.ends)
        starts[1:] = self.ends[:-1]
        return starts

    def take(self, indices: Indices | slice) -> "Records":
        """The records at `indices`. A contiguous slice is not copied."""
        if isinstance(indices, slice) and indices.step in (None, 1):
            first, ends = indices.indices(len(self))[0], self.ends[indices]
            start = self.ends[first - 1] if first else 0
            return Records(self.data[start : ends[-1] if len(ends) else start], ends - start)
        starts, ends = self.starts[indices], self.ends[indices]
        data = byte_ranges.concatenate_ranges(self.data, starts, ends)
        return Records(data, np.cumsum(ends - starts))

    def get_checksums(self) -> Indices:
        """One integer for each record, made of its length and its payload's checksum."""
        return (self.ends - self.starts) << 32 | _get_uint32_view(self)[self.ends - FOOTER]

    def get_payloads(self) -> list[bytes]:
        payloads = byte_ranges.slice_ranges(self.data, self.starts + HEADER, self.ends - FOOTER)
        return list(map(bytes, payloads))


def _mask_crc[Crc: (int, NDArray[np.uint32])](crc: Crc) -> Crc:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # type: ignore[return-value]


@lru_cache(maxsize=4096)
def encode_header(length: int) -> bytes:
    """What precedes a payload of `length` bytes."""
    packed = _LENGTH.pack(length)
    return packed + _mask_crc(crc32c(packed)).to_bytes(4, "little")


def is_header(start: bytes) -> bool:
    return len(start) >= HEADER and encode_header(_LENGTH.unpack_from(start)[0]) == start[:HEADER]


def _compute_checksums(records: Records) -> NDArray[np.uint32]:
    data, starts, ends = records.data, records.starts, records.ends
    crcs = np.empty(len(records), np.uint32)
    if len(records) < _UNPACKED_RECORD_COUNT or len(data) > _SMALL_RECORD_BYTES * len(records):
        crcs[:] = list(map(crc32c, byte_ranges.slice_ranges(data, starts + HEADER, ends - FOOTER)))
        return _mask_crc(crcs)
    for size, rows in byte_ranges.group_by_value(ends - starts):
        group = data
        if not isinstance(rows, slice):
            group = byte_ranges.get_window_view(data, size)[starts[rows]].view(np.uint8)
        # `struct` makes the payloads' `bytes` faster than Python makes views, and a few at a time.
        layout = f"{HEADER}x{size - OVERHEAD}s{FOOTER}x"
        remainder = len(group) % (size * _UNPACKED_RECORD_COUNT)
        payloads = chain(
            struct.iter_unpack(layout, group[:remainder]),
            struct.iter_unpack(layout * _UNPACKED_RECORD_COUNT, group[remainder:]),
        )
        crcs[rows] = array.array("I", list(map(crc32c, chain.from_iterable(payloads))))
    return _mask_crc(crcs)


def _get_uint32_view(records: Records) -> NDArray[np.uint32]:
    return byte_ranges.get_window_view(records.data, FOOTER).view("<u4")


def write_checksums(records: Records) -> Records:
    """Fills in the payloads' checksums."""
    _get_uint32_view(records)[records.ends - FOOTER] = _compute_checksums(records)
    return records


def frame_payloads(payloads: Sequence[bytes]) -> Records:
    lengths = list(map(len, payloads))
    pieces = [bytes(FOOTER)] * (3 * len(payloads))
    pieces[0::3] = map(encode_header, lengths)
    pieces[1::3] = payloads
    ends = np.cumsum(np.array(lengths, np.int64) + OVERHEAD)
    return write_checksums(Records(byte_ranges.as_bytes(bytearray().join(pieces)), ends))


def split_records(data: Bytes) -> Records:
    """The complete records at the start of `data`, from their unverified lengths."""
    if (size := len(data)) < OVERHEAD:
        return Records(data[:0], np.empty(0, np.int64))
    view, unpack = data.data, _LENGTH.unpack_from
    length = unpack(view)[0]
    step, equal_count = length + OVERHEAD, 0
    if step <= size:  # Records are often of one size, and those need no loop.
        lengths = byte_ranges.get_strided_view(data, 0, step, (size // step,), np.dtype("<u8"))
        differs = lengths != length
        equal_count = int(differs.argmax()) or len(differs)
    ends = []
    end, last = equal_count * step, size - OVERHEAD
    while end <= last and (end := end + unpack(view, end)[0] + OVERHEAD) <= size:
        ends.append(end)
    equal_ends = np.arange(1, equal_count + 1) * min(step, size)
    all_ends = np.concatenate((equal_ends, np.array(ends, np.int64)))
    return Records(data[: all_ends[-1] if len(all_ends) else 0], all_ends)


def unframe_start(data: Bytes) -> tuple[Records, int]:
    """Verifies the complete records at the start of `data`.

    Also returns the framed size of the next record, or its minimum if the header is truncated.
    """
    records = split_records(data)
    starts, words = records.starts, _get_uint32_view(records)
    bad_length = np.zeros(len(records), bool)
    for size, rows in byte_ranges.group_by_value(records.ends - starts):
        expected = int.from_bytes(encode_header(size - OVERHEAD)[8:], "little")
        bad_length[rows] = words[starts[rows] + 8] != expected
    is_damaged = bad_length | (words[records.ends - FOOTER] != _compute_checksums(records))
    if is_damaged.any():
        first = int(is_damaged.argmax())
        raise _create_damage_error(first, "length" if bad_length[first] else "data")
    next_header = data[len(records.data) :][:HEADER].tobytes()
    if len(next_header) < HEADER:
        return records, OVERHEAD
    if not is_header(next_header):
        raise _create_damage_error(len(records), "length")
    length = _LENGTH.unpack_from(next_header)[0]
    if length > MAX_PAYLOAD:
        raise RecordError(len(records), f"claims {length:,} bytes, and the limit is 2 GiB.")
    return records, length + OVERHEAD


def unframe_records(buffer: bytes | bytearray | memoryview | Bytes) -> Records:
    """The records that fill `buffer`, with both checksums of each one verified."""
    data = byte_ranges.as_bytes(buffer)
    records, _ = unframe_start(data)
    if len(records.data) < len(data):
        raise create_truncation_error(len(records))
    return records


def create_truncation_error(record: int) -> RecordError:
    return RecordError(record, "is cut off: the file ends too early. Copy or write it again.")


def _create_damage_error(record: int, part: str) -> RecordError:
    problem = f"is damaged: its {part} does not match its checksum. Copy or write the file again."
    return RecordError(record, problem)
