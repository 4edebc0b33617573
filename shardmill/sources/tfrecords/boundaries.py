"""Finds the record boundaries of an uncompressed TFRecord file.

A payload can contain bytes that look like records, so a search from the middle of a file is
speculative. `list_extents` follows the length fields from the start of the file, and uses a
search result only if it arrives exactly at that result's first offset.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.core.features import Indices
from shardmill.output_formats.tfrecord import framing
from shardmill.output_formats.tfrecord.byte_ranges import as_bytes
from shardmill.output_formats.tfrecord.framing import HEADER, MAX_PAYLOAD, OVERHEAD, RecordError
from shardmill.sources.base import PARTITION_ROWS
from shardmill.storage import RangeReader

_OFFSETS_PER_EXTENT = 32
_MAX_FOLLOWED_HEADERS = 1024
_SEARCH_BYTES = 256 << 10


class RecordExtent(NamedTuple):
    """Adjacent records. Record `rows[i]` of the extent starts at byte `offsets[i]` of the file.

    The first and last entries are the two ends. If `is_uniform`, all records have the same size.
    """

    rows: Indices
    offsets: Indices
    is_uniform: bool

    @classmethod
    def from_record_ends(cls, start: int, ends: Indices) -> "RecordExtent":
        boundaries = np.concatenate(([0], ends))
        is_uniform = bool((np.diff(boundaries) == ends[0]).all())
        offset_count = 2 if is_uniform else _OFFSETS_PER_EXTENT + 1
        rows = np.unique(boundaries.searchsorted(np.linspace(0, ends[-1], offset_count)))
        return cls(rows, start + boundaries[rows], is_uniform)

    def locate_rows(self, start: int, stop: int) -> tuple[int, int, int]:
        """Returns the first row, offset and size of the smallest byte range with these rows."""
        if self.is_uniform:
            step = int((self.offsets[-1] - self.offsets[0]) // self.rows[-1])
            return start, int(self.offsets[0]) + start * step, (stop - start) * step
        low, high = self.rows.searchsorted(start, "right") - 1, self.rows.searchsorted(stop)
        offset = int(self.offsets[low])
        return int(self.rows[low]), offset, int(self.offsets[high]) - offset


@dataclass(frozen=True)
class RecordBoundaries:
    file: RangeReader
    size: int
    extent_bytes: int
    min_seek_bytes: int
    """The record size from which reading only the headers is cheaper than reading all bytes."""

    def list_extents(self, search_results: Iterable[RecordExtent] = ()) -> Iterator[RecordExtent]:
        """Covers all records. A `RecordError` refers to the record after the last extent."""
        known_extents = {int(extent.offsets[0]): extent for extent in search_results}
        stops = [*sorted(known_extents), self.size]
        offset = 0
        while offset < self.size:
            stop = stops[bisect_right(stops, offset)]
            extent = known_extents.get(offset) or self._measure_extent(offset, stop)
            yield extent
            offset = int(extent.offsets[-1])

    def search_extents(self, start: int, stop: int) -> Iterator[RecordExtent]:
        """Yields the candidate records that start between bytes `start` and `stop`."""
        offset = self._find_header(start, stop)
        while offset < stop:
            try:
                extent = self._measure_extent(offset, stop)
            except RecordError:
                offset = self._find_header(offset + 1, stop)
            else:
                yield extent
                offset = int(extent.offsets[-1])

    def _find_header(self, start: int, stop: int) -> int:
        """Returns the first offset with a checksummed length, or `stop`."""
        for offset in range(start, stop, _SEARCH_BYTES):
            data = self.file.read_at(offset, min(_SEARCH_BYTES, stop - offset) + HEADER - 1)
            count = max(len(data) - HEADER + 1, 0)
            is_nonzero = (as_bytes(data) != 0).view(np.uint8)
            high, checksum = (
                sum(is_nonzero[i : i + count] for i in range(field, field + 4)) for field in (4, 8)
            )
            # The upper half of a length is zero, and a checksum hardly ever has two zero bytes.
            for index in np.flatnonzero((high == 0) & (checksum >= 3)).tolist():
                if framing.is_header(data[index : index + HEADER]):
                    return offset + int(index)
        return stop

    def _read_framed_size(self, offset: int) -> int:
        """Returns the framed size of the record at `offset`, and validates its length field."""
        header = self.file.read_at(offset, HEADER)
        length = int.from_bytes(header[:8], "little")
        if length <= min(self.size - offset - OVERHEAD, MAX_PAYLOAD) and framing.is_header(header):
            return length + OVERHEAD
        framing.unframe_start(as_bytes(header))  # Raises if the length field is invalid.
        raise framing.create_truncation_error(0)

    def _measure_extent(self, start: int, stop: int) -> RecordExtent:
        """Returns one or more records that start at or after `start` and before `stop`."""
        first_size, max_bytes = self._read_framed_size(start), min(self.extent_bytes, stop - start)
        if first_size >= self.min_seek_bytes:
            ends = self._follow_headers(start, first_size, max_bytes)
            return RecordExtent.from_record_ends(start, ends)
        # Reads a multiple of the first size, because equal sizes are split in one vectorized step.
        record_count = min(-(-max_bytes // first_size), PARTITION_ROWS)
        data = as_bytes(self.file.read_at(start, record_count * first_size))
        ends = framing.split_records(data).ends[:PARTITION_ROWS]
        if not len(ends):  # The file has shrunk.
            raise framing.create_truncation_error(0)
        try:
            if start + ends[-1] < self.size:
                self._read_framed_size(start + int(ends[-1]))
        except RecordError:  # An earlier length field may be the damaged one.
            try:
                framing.unframe_start(data)
            except RecordError as error:
                if not error.record:
                    raise
                ends = ends[: error.record]
        return RecordExtent.from_record_ends(start, ends[: ends.searchsorted(max_bytes) + 1])

    def _follow_headers(self, start: int, first_size: int, max_bytes: int) -> Indices:
        ends = [first_size]
        while ends[-1] < max_bytes and len(ends) < _MAX_FOLLOWED_HEADERS:
            try:
                ends.append(ends[-1] + self._read_framed_size(start + ends[-1]))
            except RecordError:  # The next extent starts there, and raises the error.
                break
        return np.array(ends)
