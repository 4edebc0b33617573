"""The interface between the engine and a source."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import pydantic

from shardmill.core.batch import Batch, InputFile, Keys, Note, Rejected, SourceLocation
from shardmill.core.errors import Invalid
from shardmill.core.features import Field, Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.registry import Registry

PARTITION_ROWS = 1 << 17
"""The maximum sample count of a partition, unless one chunk holds more rows."""

MAX_SAMPLE_BYTES = 2**31 - 2**20
"""Protobuf cannot parse a message of 2 GiB. Larger samples are rejected before they are read."""


class Windows(NamedTuple):
    """The tile positions along the first tiled axis, where split boundaries are placed."""

    size: int
    stride: int
    position_count: int
    tiles_per_position: int
    """Tiles are indexed position by position."""


@dataclass(frozen=True)
class Partition:
    """Samples that are read together: a row range of one location, or one sample per location.

    A sample index is a row or an index into `locations`. The engine merges adjacent partitions of
    locations with equal `fields` and `detail`, also across files, and may read any subset of them.
    """

    locations: tuple[SourceLocation, ...]
    rows: range | None
    fields: Mapping[str, Field]
    """The features of each sample, from the file's metadata."""
    nbytes: int
    """The decoded size of all the samples. It may be an estimate."""
    rows_per_chunk: int = 1
    """The row count that must be decoded to read any one row."""
    opaque_features: frozenset[str] = frozenset()
    """Features whose shape or size is not in the metadata. The scan reads these."""
    detail: Any = None
    """Source-specific data for `Source.read`: plain values, tuples or dataclasses."""
    windows: Windows | None = None
    """Set when the rows are tiles."""

    def __len__(self) -> int:
        return len(self.locations if self.rows is None else self.rows)

    @property
    def is_continuation(self) -> bool:
        """Whether all preceding rows of the location must be decoded first, as in a GZIP stream."""
        rows = self.rows
        return rows is not None and rows.start > 0 and self.rows_per_chunk >= rows.stop

    def take_first(self, count: int) -> "Partition":
        nbytes = self.nbytes * count // len(self)
        if self.rows is None:
            return replace(self, locations=self.locations[:count], nbytes=nbytes)
        return replace(self, rows=self.rows[:count], nbytes=nbytes)

    def with_location(self, location: SourceLocation) -> "Partition":
        """Returns a copy for another location, faster than `replace`."""
        return Partition((location,), *_get_other_fields(self))

    def get_sample_indices(self) -> Indices:
        rows = range(len(self.locations)) if self.rows is None else self.rows
        return np.arange(rows.start, rows.stop)

    def get_keys(self, sample_indices: Indices) -> Keys:
        unset = _repeat_value(-1, len(sample_indices))
        if self.rows is None:
            return Keys(self.locations, sample_indices, unset, unset)
        return Keys(self.locations, _repeat_value(0, len(sample_indices)), sample_indices, unset)

    def get_locations(self, sample_indices: Indices) -> Sequence[SourceLocation]:
        """Returns the distinct locations of `sample_indices`."""
        if self.rows is None:
            return [self.locations[index] for index in sample_indices.tolist()]
        return self.locations

    def get_indices_of_keys(self, keys: Keys) -> Indices:
        """The inverse of `get_keys`."""
        return keys.location if self.rows is None else keys.row


_get_other_fields = attrgetter(*Partition.__match_args__[1:])


@lru_cache(maxsize=1024)
def _repeat_value(value: int, count: int) -> Indices:
    """The result is a read-only view of one element."""
    return np.broadcast_to(np.int64(value), count)


@dataclass(frozen=True, slots=True)
class FileRange:
    """A part of a file that one task partitions, such as 1,000 of its 100,000 groups."""

    detail: Any = None
    is_whole_file: bool = False
    """If set, the range is partitioned before `list_file_ranges` resumes, on the same thread, so
    `detail` may hold the open file. Any other range is pickled and sent to some worker."""


WHOLE_FILE = FileRange(is_whole_file=True)

Bounds = tuple[tuple[int, int, int], ...]
"""The start, stop and step of a selection on each axis."""


class StorageRegion(NamedTuple):
    file: str
    path: str
    address: int | None
    """Equal for all names of an array in `file`. None if it was not reached through a link."""
    bounds: Bounds | None
    """None for the whole array."""


class SampleStorage(NamedTuple):
    """The physical storage of the arrays of the file, group or dataset at `path`."""

    path: str
    features: Mapping[str, tuple[StorageRegion, ...]]
    is_divided: bool
    """Whether the arrays are divided into rows or tiles."""

    def map_files(self, rename_file: Callable[[str], str]) -> "SampleStorage":
        features = {
            name: tuple(region._replace(file=rename_file(region.file)) for region in regions)
            for name, regions in self.features.items()
        }
        return self._replace(features=features)


@dataclass(frozen=True, slots=True)
class LinkReport:
    """The targets of the links that were followed. It precedes the partitions that depend on it."""

    files: tuple[FileInfo, ...]
    """Linked, virtual and external sources that no earlier report had. They may be missing."""
    storage: SampleStorage | None = None
    """Set for samples without an array of their own, which may duplicate other samples."""


class SourceLog(Protocol):
    """Receives the rejections and notes of partitioning. `RejectionLog` implements it."""

    def add_entry(self, entry: Rejected | Note) -> None: ...


class BufferedLog(list[Rejected | Note | LinkReport]):
    """A `SourceLog` that keeps its entries in order, and also receives link reports."""

    def add_entry(self, entry: Rejected | Note) -> None:
        self.append(entry)


def add_log_entry(log: SourceLog, entry: Rejected | Note | LinkReport) -> None:
    """Discards a `LinkReport` unless `log` is a `BufferedLog`."""
    if not isinstance(entry, LinkReport):
        log.add_entry(entry)
    elif isinstance(log, BufferedLog):
        log.append(entry)


def interleave_log[T](
    run_phase: Callable[[SourceLog], Iterable[T]],
) -> Iterator[T | Rejected | Note | LinkReport]:
    """Yields the results and the log entries of `run_phase(log)` in the order of their creation."""
    log = BufferedLog()
    try:
        for result in run_phase(log):
            yield from log
            log.clear()
            yield result
    except Invalid:
        yield from log
        raise
    yield from log


SOURCES: Registry[type["Source"]] = Registry(
    "shardmill.sources",
    {
        "examples": "shardmill.sources.tfrecords.examples:ExampleSource",
        "pose_frames": "shardmill.sources.pose_frames:FrameSource",
        "tfrecords": "shardmill.sources.tfrecords.source:TFRecordSource",
    },
)


@runtime_checkable
class Source(Protocol):
    """Divides files into partitions in two phases, and reads selected features of a partition.

    A source is a frozen pydantic model: the manifest records it, and workers receive it pickled.
    Its methods are thread-safe and deterministic. In either phase, raising `Invalid` rejects the
    file as one sample; samples that can be counted go to `log` as `Rejected` instead.
    """

    def list_companions(self, path: str) -> Sequence[str] | None:
        """Returns the other files that hold the samples of `path`, or None if it is no input."""

    def resolve_layout(self, files: Sequence[InputFile]) -> Self:
        """Infers unset options from a few of `files`, or raises `UsageError`."""

    def list_file_ranges(self, file: InputFile, log: SourceLog) -> Iterable[FileRange]:
        """Divides `file` into ranges that can be partitioned in parallel."""

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterable[Partition]:
        """Describes the samples of `file_range` in order. Empty partitions are ignored."""

    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterable[Batch | Rejected]:
        """Yields each of the ascending `sample_indices` exactly once, in order.

        Keys come from `partition.get_keys`, and batches stay near `TUNING.partition_bytes`.
        Raising `Invalid` rejects all samples that have not been yielded yet.
        """


class BaseSource(pydantic.BaseModel, frozen=True):
    """Defaults for a `Source` with no companion files, no inferred options and one range per file."""

    def list_companions(self, path: str) -> Sequence[str] | None:
        return ()

    def resolve_layout(self, files: Sequence[InputFile]) -> Self:
        return self

    def list_file_ranges(self, file: InputFile, log: SourceLog) -> Iterable[FileRange]:
        return (WHOLE_FILE,)


def list_file_partitions(source: Source, file: InputFile, log: SourceLog) -> Iterator[Partition]:
    """Runs both phases on the calling thread, and omits empty partitions."""
    for file_range in source.list_file_ranges(file, log):
        yield from filter(len, source.list_partitions(file, file_range, log))
