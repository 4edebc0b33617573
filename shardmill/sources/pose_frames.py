"""The source for raw files of labelled depth frames.

Little-endian: int32 frame count, width and height; then for each frame a uint8 label for every
pixel, followed by a float32 depth for every pixel.
"""

import struct
from collections.abc import Collection, Iterator

import numpy as np

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, SourceLocation
from shardmill.core.errors import Invalid
from shardmill.core.features import Field, Indices
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.units import format_count
from shardmill.sources import base
from shardmill.sources.base import BaseSource, FileRange, Partition, SourceLog

_HEADER = struct.Struct("<iii")
_PIXEL_BYTES = 5
_PARTITION_BYTES = 5 << 20
"""Below the default, so that a batch stays in the CPU cache from reading to compressing."""


class FrameSource(BaseSource, frozen=True):
    """Implements `Source`. Frames have fixed offsets, so workers read a file in parallel."""

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        count, width, height = _read_header(file)
        shape = (height, width)
        fields = {"depth": Field("float32", shape), "label": Field("uint8", shape)}
        frame_bytes = _PIXEL_BYTES * width * height
        step = min(max(_PARTITION_BYTES // frame_bytes, 1), base.PARTITION_ROWS)
        for first in range(0, count, step):
            rows = range(first, min(first + step, count))
            yield Partition((SourceLocation(file),), rows, fields, len(rows) * frame_bytes)

    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch]:
        fields = partition.fields
        shape = tuple(size or 0 for size in fields["label"].shape)
        frame = np.dtype([("label", "u1", shape), ("depth", "<f4", shape)])
        runs = np.split(sample_indices, np.flatnonzero(np.diff(sample_indices) > 1) + 1)
        offsets = (_HEADER.size + int(run[0]) * frame.itemsize for run in runs)
        with storage.open_ranges(partition.locations[0].file.path) as file:
            data = b"".join(map(file.read_at, offsets, (len(run) * frame.itemsize for run in runs)))
        frames = np.frombuffer(data, frame, len(sample_indices))
        arrays = ((name, frames[name].astype(fields[name].dtype, copy=False)) for name in features)
        yield Batch(dict(arrays), partition.get_keys(sample_indices))


def _read_header(file: InputFile) -> tuple[int, int, int]:
    size = file.info.size
    if size < _HEADER.size:
        detail = f"it has {size} bytes, and the header alone takes 12"
        raise Invalid(RejectionReason.UNREADABLE_FILE, detail)
    with storage.open_ranges(file.path) as ranges:
        count, width, height = _HEADER.unpack(ranges.read_at(0, _HEADER.size))
    declared = f"its header says {format_count(count, 'frame')} of {width:,} x {height:,} pixels"
    frame_bytes = _PIXEL_BYTES * width * height
    if count < 0 or min(width, height) < 1 or frame_bytes > base.MAX_SAMPLE_BYTES:
        detail = f"{declared}, so it is no file of raw frames"
        raise Invalid(RejectionReason.UNREADABLE_FILE, detail)
    if (expected := _HEADER.size + count * frame_bytes) != size:
        actual_count, remainder = divmod(size - _HEADER.size, frame_bytes)
        actual = f"it {'ends inside frame' if remainder else 'holds'} {actual_count:,}"
        detail = f"{declared}, or {expected:,} bytes, but it has {size:,}: {actual}"
        raise Invalid(RejectionReason.WRONG_FRAME_COUNT, detail)
    return count, width, height
