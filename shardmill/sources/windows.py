"""Builds window samples from rows. The sample index of a window is its row at offset 0."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardmill.core.batch import Batch, Note, NoteKind, Rejected, SourceLocation
from shardmill.core.columns import Columns, concatenate_columns
from shardmill.core.errors import UsageError
from shardmill.core.features import Array, Field, Indices, format_values, take_samples
from shardmill.core.hashing import hash_mixed_values
from shardmill.core.rejection_reason import RejectionReason
from shardmill.sources.base import PARTITION_ROWS, Partition, SourceLog, Windows
from shardmill.sources.grids import get_partition_bytes
from shardmill.sources.layout import Layout
from shardmill.sources.reading import mask_fill_values

_MAX_ROW_BYTES = 64 << 20
"""The size to which the rows of a partition may grow, so that few are also read by another."""

type ReadRows = Callable[[Partition, Indices, Collection[str]], Iterable[Batch | Rejected]]


class Segment(NamedTuple):
    """All rows of one location, as one partition."""

    start: int
    """The index of its first row, relative to the location that holds the windows."""
    partition: Partition

    @property
    def stop(self) -> int:
        return self.start + len(self.partition)


@dataclass(frozen=True)
class Series:
    """The `detail` of a partition of windows: its location and, with `concat`, adjacent files."""

    segments: tuple[Segment, ...]
    span: range
    """From the lowest offset to the highest, including 0."""
    is_padded: bool

    @property
    def window_rows(self) -> range:
        """The rows that have a window."""
        start, stop = self.segments[0].start, self.segments[-1].stop
        if self.is_padded:
            return range(start, stop)
        return range(start - self.span[0], stop - self.span[-1])

    def get_rows(self, sample_indices: Indices, offsets: Iterable[int]) -> Indices:
        """Returns the rows of each window. Padding has the index of the edge row."""
        rows: Indices = np.add.outer(sample_indices, list(offsets))
        return rows.clip(self.segments[0].start, self.segments[-1].stop - 1)


def find_segment_start(partition: Partition, location: SourceLocation | None) -> int | None:
    """Returns the first row of `location` relative to `partition`, if they are in one series."""
    if location is None or partition.rows is None:
        return None
    for start, rows in partition.detail.segments if isinstance(partition.detail, Series) else ():
        file, path = rows.locations[0]
        if (file.key, path) == (location.file.key, location.path):
            return start
    return 0 if location == partition.locations[0] else None


def list_preceding_windows(partition: Partition) -> Iterator[tuple[int, Partition]]:
    """Yields the earlier windows that may share rows with `partition`, with their segment start."""
    series, stop = partition.detail, (partition.rows or range(0)).start
    first = max(stop - len(series.span) + 1, series.window_rows.start)
    for start, segment in series.segments:
        if rows := range(max(first - start, 0), min(stop - start, len(segment))):
            segments = tuple(Segment(s.start - start, s.partition) for s in series.segments)
            detail = replace(series, segments=segments)
            yield start, replace(partition, locations=segment.locations, rows=rows, detail=detail)


def merge_row_partitions(partitions: Iterable[Partition]) -> Iterator[Partition]:
    """Yields one partition for each location."""
    for _, group in itertools.groupby(filter(len, partitions), lambda p: p.locations):
        parts = list(group)
        rows = range((parts[-1].rows or range(0)).stop)
        yield replace(parts[0], rows=rows, nbytes=sum(part.nbytes for part in parts))


def partition_windows(
    layout: Layout, segments: Iterable[Segment], split_feature: str | None, log: SourceLog
) -> Iterator[Partition]:
    """Partitions the windows of the segment that starts at 0."""
    series = Series(tuple(segments), layout.window_span, layout.edge == "pad")
    own = next(segment.partition for segment in series.segments if segment.start == 0)
    first, stop = max(series.window_rows.start, 0), min(series.window_rows.stop, len(own))
    if dropped_count := len(own) - max(stop - first, 0):
        text = "left out rows whose window reaches past an edge (see --edge pad)"
        log.add_entry(Note(text, dropped_count, NoteKind.OMITTED))
    fields, opaque = _get_window_fields(layout, own.fields), set(own.opaque_features)
    opaque |= {name for name, window in layout.window.items() if window.source in opaque}
    if split_feature:  # Only its values show whether a window is kept.
        opaque.add(split_feature)
    row_bytes, chunk_rows = own.nbytes / len(own) + 1, own.rows_per_chunk
    offset_count = max(len(window.offsets) for window in layout.window.values())
    sample_bytes = sum(field.nbytes for field in fields.values())
    if own.opaque_features:
        sample_bytes = max(sample_bytes, int(row_bytes * offset_count))
    target_rows = get_partition_bytes(len(fields)) / max(sample_bytes, 1)
    overlap_rows = min(8 * max(offset_count, chunk_rows), _MAX_ROW_BYTES / row_bytes)
    step = min(max(target_rows, overlap_rows, offset_count), PARTITION_ROWS)
    step = math.ceil(step / chunk_rows) * chunk_rows
    for start in range(0, stop, step):
        if rows := range(max(start, first), min(start + step, stop)):
            yield Partition(
                own.locations,
                rows,
                fields,
                len(rows) * sample_bytes,
                min(chunk_rows, len(rows)),
                frozenset(opaque & fields.keys()),
                series,
                Windows(len(series.span), 1, len(own), 1),
            )


def _get_window_fields(layout: Layout, row_fields: Mapping[str, Field]) -> dict[str, Field]:
    sources = {window.source for window in layout.window.values()}
    fields = {name: field for name, field in row_fields.items() if name not in sources}
    for name, window in layout.window.items():
        if (field := row_fields[window.source]).varies:
            raise UsageError(f"window: the rows of '{window.source}' are ragged, and cannot stack.")
        fields[name] = Field(field.dtype, (len(window.offsets), *field.shape))
        if layout.edge == "pad":
            fields[f"{name}/mask"] = Field("bool", (len(window.offsets),))
    return fields


class _Rows(NamedTuple):
    indices: Indices
    """Ascending, and without the rejected rows."""
    columns: Columns


@dataclass(frozen=True)
class WindowReader:
    layout: Layout
    partition: Partition
    read_rows: ReadRows
    split_feature: str | None
    """A feature of the rows whose value decides their split."""
    splits_by_value: Mapping[str, str]
    """If empty, any two values of `split_feature` may be in different splits."""

    def read_windows(
        self, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        """Reads each required row once, and stacks the windows in batches of limited size."""
        layout, series, get_keys = self.layout, self.partition.detail, self.partition.get_keys
        offsets_by_array = defaultdict[str, set[int]](set)
        for name in features:
            if window := layout.window.get(name):
                offsets_by_array[window.source].update(window.offsets)
            elif name in layout.origins:
                offsets_by_array[name].add(0)
        all_offsets = sorted({0}.union(*(window.offsets for window in layout.window.values())))
        if self.split_feature:
            offsets_by_array[self.split_feature].update(all_offsets)
        arrays_by_offsets = defaultdict[frozenset[int], list[str]](list)
        for name, offsets in offsets_by_array.items():
            arrays_by_offsets[frozenset(offsets)].append(name)

        rows_by_array: dict[str, _Rows] = {}
        for shared_offsets, names in arrays_by_offsets.items():
            required_rows = np.unique(series.get_rows(sample_indices, shared_offsets))
            rows, rejections = self._read_series(required_rows, names)
            rows_by_array |= dict.fromkeys(names, rows)
            for rejected_rows, rejected in rejections:
                window_rows = series.get_rows(sample_indices, shared_offsets)
                is_rejected = np.isin(window_rows, rejected_rows).any(axis=1)
                detail = f"it needs a row like {rejected.keys[0]}: {rejected.detail}"
                yield Rejected(get_keys(sample_indices[is_rejected]), rejected.reason, detail)
                if not len(sample_indices := sample_indices[~is_rejected]):
                    return
        if name := self.split_feature or "":
            rows = rows_by_array[name]
            positions = rows.indices.searchsorted(series.get_rows(sample_indices, all_offsets))
            splits = self._get_split_codes(name, rows)[positions]
            is_crossing = (splits != splits[:, :1]).any(axis=1)
            detail = f"the rows of the window differ in '{name}', which decides their split"
            keys = get_keys(sample_indices[is_crossing])
            yield Rejected(keys, RejectionReason.CROSSES_SPLIT, detail, invalid=False)
            sample_indices = sample_indices[~is_crossing]
        sample_bytes = self.partition.nbytes // len(self.partition) + 1
        step = get_partition_bytes(len(features)) // sample_bytes + 1
        for start in range(0, len(sample_indices), step):
            yield self._stack_windows(sample_indices[start : start + step], features, rows_by_array)

    def _read_series(
        self, rows: Indices, names: Collection[str]
    ) -> tuple[_Rows, list[tuple[Indices, Rejected]]]:
        batches, rejections = [], []
        for start, segment in self.partition.detail.segments:
            segment_rows = rows[(rows >= start) & (rows < start + len(segment))] - start
            for outcome in self.read_rows(segment, segment_rows, names):
                if isinstance(outcome, Batch):
                    batches.append((outcome.keys.row + start, outcome.arrays))
                else:
                    rejections.append((outcome.keys.row + start, outcome))
        indices = np.concatenate([rows[:0], *(indices for indices, _ in batches)])
        columns = concatenate_columns([arrays for _, arrays in batches] or [{}])
        return _Rows(indices, columns), rejections

    def _get_split_codes(self, name: str, rows: _Rows) -> Array:
        if not self.splits_by_value:
            return hash_mixed_values(rows.columns[name])
        values = format_values(rows.columns[name], f"split_by '{name}'")
        splits = {value.encode(): split for value, split in self.splits_by_value.items()}
        # Each unlisted value has its own code, since a step may map it to a value of any split.
        codes: dict[str | bytes, int] = {}
        return np.array([codes.setdefault(splits.get(v, v), len(codes)) for v in values], np.int64)

    def _stack_windows(
        self, sample_indices: Indices, features: Collection[str], rows_by_array: Mapping[str, _Rows]
    ) -> Batch:
        layout, series = self.layout, self.partition.detail
        columns: Columns = {}
        origins = dict(layout.origins)
        for name in (name for name in self.partition.fields if name in features):
            if window := layout.window.get(name):
                indices, row_columns = rows_by_array[window.source]
                positions = indices.searchsorted(series.get_rows(sample_indices, window.offsets))
                columns[name] = np.asarray(row_columns[window.source])[positions]
                origins[name] = layout.origins[window.source]
            elif name in layout.origins:
                indices, row_columns = rows_by_array[name]
                columns[name] = take_samples(
                    row_columns[name], indices.searchsorted(sample_indices)
                )
            else:
                offsets = layout.window[name.removesuffix("/mask")].offsets
                unclipped = np.add.outer(sample_indices, offsets)
                columns[name] = series.get_rows(sample_indices, offsets) == unclipped
        return mask_fill_values(Batch(columns, self.partition.get_keys(sample_indices)), origins)
