"""The source for TFRecord files, whose records are validated but not parsed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, override

import numpy as np
import pydantic

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, Keys, Rejected, SourceLocation
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.features import RECORD, STRING, Field, Indices
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.dataset.shard_reader import find_split_points
from shardmill.output_formats.tfrecord import files, framing
from shardmill.output_formats.tfrecord.byte_ranges import as_bytes
from shardmill.output_formats.tfrecord.framing import RecordError, Records
from shardmill.sources.base import WHOLE_FILE, BaseSource, FileRange, Partition, SourceLog
from shardmill.sources.tfrecords.boundaries import RecordBoundaries, RecordExtent
from shardmill.sources.tfrecords.indexes import DatasetFinder
from shardmill.sources.tfrecords.streams import RecordRange, list_record_ranges, read_stream

_FIELDS = {RECORD: Field(STRING, ())}
_LOCAL_SEEK_BYTES, _REMOTE_SEEK_BYTES = 32 << 10, 4 << 20

type _Run = tuple[int, Records | RecordError]
"""The first row of valid records or of a single damaged one, and those records."""


@dataclass(frozen=True, slots=True)
class FramedBatch(Batch):
    """Samples that are still framed records. It has no arrays, so no step can run on it."""

    records: Records

    @override
    def take(self, indices: Indices | slice) -> "FramedBatch":
        return FramedBatch({}, self.keys.take(indices), self.records.take(indices))


class TFRecordSource(BaseSource, frozen=True):
    """Implements `Source` and `BoundarySearcher`. A sample's row is the index of its record."""

    scout_bytes: pydantic.PositiveInt = 256 << 20
    """The size of the byte ranges in which workers search a large uncompressed file."""
    partition_bytes: ClassVar[int] = TUNING.partition_bytes

    @cached_property
    def _datasets(self) -> DatasetFinder:
        return DatasetFinder()

    @override
    def list_companions(self, path: str) -> Sequence[str] | None:
        dataset_files = self._datasets.list_files(path)
        return None if path in dataset_files and dataset_files[path] is None else ()

    @override
    def list_file_ranges(self, file: InputFile, log: SourceLog) -> Sequence[FileRange]:
        """A large uncompressed file gets one range, whose `detail` a boundary search may fill."""
        if file.info.size > self.scout_bytes and not self._datasets.open_reader(file):
            with suppress(files.NotTFRecordError, RecordError):  # `list_partitions` reports these.
                if files.read_compression(file.path) == "none":
                    return [FileRange()]
        return [WHOLE_FILE]

    def list_search_ranges(self, file: InputFile) -> list[range]:
        size, step = file.info.size, self.scout_bytes
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def search_boundaries(self, file: InputFile, byte_range: range) -> list[RecordExtent]:
        with self._open_boundaries(file) as boundaries:
            return list(boundaries.search_extents(byte_range.start, byte_range.stop))

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        row = 0
        try:
            for partition in self._partition_file(file, file_range):
                row += len(partition)
                yield partition
        except files.NotTFRecordError as error:
            detail = f"it{str(error).removeprefix(file.path)}"
            raise Invalid(RejectionReason.UNREADABLE_FILE, detail) from None
        except RecordError as error:
            # Records after a damaged frame cannot be counted, so they are rejected as one sample.
            rows = np.array([error.record if error.path else row])
            keys = _create_partition(file, range(0), 0, 1).get_keys(rows)
            log.add_entry(reject_damaged_record(keys, error))

    def _partition_file(self, file: InputFile, file_range: FileRange) -> Iterator[Partition]:
        if reader := self._datasets.open_reader(file):
            sizes, first_rows = reader.blocks.raw_size, reader.firsts.tolist()
            split_points = find_split_points(sizes, self.partition_bytes)
            for start, stop in pairwise([0, *split_points, len(sizes)]):
                rows = range(first_rows[start], first_rows[stop])
                rows_per_chunk = int(reader.blocks.records[start:stop].max())
                yield _create_partition(file, rows, int(sizes[start:stop].sum()), rows_per_chunk)
            return
        size, indexed = file.info.size, self._datasets.list_files(file.path).get(file.path)
        if indexed and indexed.shard.size != size:
            detail = f"it has {size:,} bytes, and the manifest says {indexed.shard.size:,}"
            raise Invalid(RejectionReason.UNREADABLE_FILE, detail)
        if not size:
            detail = "record 0 is missing: the file is empty. Copy it again, or remove it if it never had one"
            raise Invalid(RejectionReason.UNREADABLE_FILE, detail)
        if files.read_compression(file.path) != "none":
            for records in list_record_ranges(file.path):
                rows = records.rows
                yield _create_partition(file, rows, records.nbytes, rows.stop, records)
            return
        with self._open_boundaries(file) as boundaries:
            rows = range(0)
            for extent in boundaries.list_extents(file_range.detail or ()):
                rows = range(rows.stop, rows.stop + int(extent.rows[-1]))
                rows_per_chunk = 1 if extent.is_uniform else int(np.diff(extent.rows).max())
                nbytes = int(extent.offsets[-1] - extent.offsets[0])
                yield _create_partition(file, rows, nbytes, rows_per_chunk, extent)

    @contextmanager
    def _open_boundaries(self, file: InputFile) -> Iterator[RecordBoundaries]:
        has_high_latency = storage.get_io_profile(file.path).has_high_latency
        seek_bytes = _REMOTE_SEEK_BYTES if has_high_latency else _LOCAL_SEEK_BYTES
        with storage.open_ranges(file.path) as reader:
            yield RecordBoundaries(reader, file.info.size, self.partition_bytes, seek_bytes)

    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        rows = range(sample_indices[0], sample_indices[-1] + 1)
        try:
            for row, run in self._read_runs(partition, rows):
                count = 1 if isinstance(run, RecordError) else len(run)
                selected = sample_indices[slice(*sample_indices.searchsorted([row, row + count]))]
                if not len(selected):
                    continue
                if isinstance(run, RecordError):
                    yield reject_damaged_record(partition.get_keys(selected), run)
                    continue
                first, last = (selected[[0, -1]] - row).tolist()
                is_contiguous = last - first + 1 == len(selected)
                records = run.take(slice(first, last + 1) if is_contiguous else selected - row)
                yield FramedBatch({}, partition.get_keys(selected), records)
        except RecordError as error:
            raise Invalid(RejectionReason.DAMAGED_RECORD, str(error.with_origin(""))) from None

    def _read_runs(self, partition: Partition, rows: range) -> Iterator[_Run]:
        file, start = partition.locations[0].file, (partition.rows or rows).start
        if isinstance(partition.detail, RecordRange):
            yield from read_stream(file.info, rows, keep_open=not partition.detail.is_last)
        elif isinstance(partition.detail, RecordExtent):
            row, offset, size = partition.detail.locate_rows(rows.start - start, rows.stop - start)
            with storage.open_ranges(file.path) as ranges:
                data = as_bytes(ranges.read_at(offset, size))
            row += start
            while row < rows.stop:
                try:
                    yield row, framing.unframe_records(data)
                    return
                except RecordError as error:
                    records = framing.split_records(data)
                    if error.record >= len(records):
                        raise error.with_origin("", row) from None
                    yield row, records.take(slice(error.record))
                    yield row + error.record, error
                    row, data = row + error.record + 1, data[records.ends[error.record] :]
        elif reader := self._datasets.open_reader(file):
            yield rows.start, reader.read(rows.start, rows.stop)
        else:
            raise ShardmillError(f"The dataset around {file.path} changed while it was being read.")


def _create_partition(
    file: InputFile, rows: range, nbytes: int, rows_per_chunk: int, detail: object = None
) -> Partition:
    return Partition((SourceLocation(file),), rows, _FIELDS, nbytes, rows_per_chunk, detail=detail)


def reject_damaged_record(
    keys: Keys, error: RecordError, reason: str = RejectionReason.DAMAGED_RECORD
) -> Rejected:
    """`keys` holds the key of one record."""
    return Rejected(keys, reason, f"record {keys.row[0]} {error.problem}")
