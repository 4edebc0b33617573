"""Assigns samples to splits. Each strategy is one subclass of `Splitter`."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from shardmill.core.batch import Batch, InputFile, Keys, Rejected, SourceLocation
from shardmill.core.errors import UsageError
from shardmill.core.features import Array, Field, Indices, format_values
from shardmill.core.hashing import (
    find_sorted,
    hash_bytes,
    hash_mixed_values,
    hash_numbers,
    hash_values,
)
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.units import parse_fraction
from shardmill.engine.naming import TRAIN
from shardmill.engine.reading import read_partition
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import Partition, Source
from shardmill.sources.layout import Layout
from shardmill.sources.windows import find_segment_start
from shardmill.steps import Filter, Step
from shardmill.steps.base import require_features

CROSSING_SPLIT_INDEX = -1
"""The split of a window that lies on both sides of a boundary."""
UNKNOWN_SPLIT_INDEX = -2
"""The split of a sample whose value of `split_by` is listed for no split."""

Order = tuple[int, ...]
"""Sorts tasks and partitions in input order."""
FilesBySplit = Mapping[int | None, Sequence[InputFile]]
"""By split index, or under None where each sample gets its own split."""


class PartitionExtent(NamedTuple):
    """What `Splitter.find_boundaries` needs to know of a partition."""

    order: Order
    sample_count: int
    location: SourceLocation | None
    rows: range | None


class Boundary(NamedTuple):
    """The first sample of a split."""

    order: Order
    sample_index: int
    location: SourceLocation | None


class InventoryEntry(NamedTuple):
    """A partition, with all that decides the splits of its samples."""

    partition: Partition
    order: Order
    file_split_index: int | None
    fields: Mapping[str, Field]
    """The output fields that metadata determines. A Python step makes all of them unknown."""
    source: Source
    boundaries: Sequence[Boundary]


@dataclass(frozen=True)
class Splitter:
    """Keeps each sample in the split that its file was matched for, or in the only one."""

    names: tuple[str, ...]
    shares: tuple[float, ...] = ()
    group_by: str | None = None
    """A level (`sample`, `file` or `group`) or a feature, if the recipe names one."""

    fit_splits: tuple[str, ...] = field(default=(TRAIN,), kw_only=True)
    """The splits that statistics come from."""

    needs_boundaries: ClassVar[bool] = False
    """Whether `assign_samples` must wait until all samples are counted."""

    @property
    def output_feature(self) -> str | None:
        """The feature that `assign_samples` needs in each batch."""
        return None

    @property
    def feature_names(self) -> list[str]:
        """All output features that the splits depend on."""
        return [self.output_feature] if self.output_feature else []

    def validate_features(self, feature_names: Collection[str]) -> None:
        """Checks `group_by` against the names that the steps give."""
        if (level := self.group_by) in feature_names:
            raise UsageError(
                f"group_by '{level}' could mean each {level}, or the feature of that name. "
                f"Give the feature another name, as with the step 'rename: {{{level}: {level}_id}}'."
            )

    def validate_layout(
        self, given: Source, resolved: Source, partition: Partition, file_count: int
    ) -> None:
        """Raises if samples like those of `partition` could leak between splits."""

    def assign_files(self, files_by_split: FilesBySplit) -> FilesBySplit:
        return files_by_split

    def find_path_split(self, file_key: str, path: str = "") -> str | None:
        """The split that the names in a sample's key select, if any do."""
        return None

    def find_boundaries(self, extents: Iterable[PartitionExtent]) -> list[Boundary]:
        return []

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices | int:
        """The split index of each sample, or one for all."""
        return entry.file_split_index or 0

    def reject_samples(self, batch: Batch) -> Iterator[Rejected]:
        """Rejects samples for which `assign_samples` gave a negative index."""
        detail = "the window lies on both sides of a cut between splits"
        yield Rejected(batch.keys, RejectionReason.CROSSES_SPLIT, detail, invalid=False)

    def _divide_count(self, count: int) -> list[int]:
        """The start of each split but the first, if `count` items are divided by `shares`."""
        return [int(count * total) for total in accumulate(map(parse_fraction, self.shares[:-1]))]

    @cached_property
    def _hash_thresholds(self) -> Array:
        return np.array(self._divide_count(2**53), np.uint64)

    def _assign_hashes(self, hashes: Array) -> Indices:
        return self._hash_thresholds.searchsorted(hashes >> 11, side="right")


class FileOrderSplitter(Splitter):
    """Divides the list of files into contiguous ranges."""

    def assign_files(self, files_by_split: FilesBySplit) -> FilesBySplit:
        files = [file for files in files_by_split.values() for file in files]
        offsets = [0, *self._divide_count(len(files)), len(files)]
        return dict(enumerate(files[start:stop] for start, stop in pairwise(offsets)))


class NameSplitter(Splitter):
    """Follows the directory, file, group or array whose name is a split's, or else contains one."""

    def find_path_split(self, file_key: str, path: str = "") -> str | None:
        # The outermost name counts, since `test/train/1.png` may show a train.
        components = f"{posixpath.splitext(file_key)[0]}/{path}".split("/")
        whole_name = next((name for name in components if name in self.names), None)
        return whole_name or next(filter(None, map(self._find_name_part, components)), None)

    def _find_name_part(self, component: str) -> str | None:
        """The only split that is a word of `component`, as in `x_train` or `val2017`."""
        names = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        matches = set(re.findall(rf"(?<![A-Za-z])(?:{names})(?![A-Za-z]|(?<=\d)\d)", component))
        return matches.pop() if len(matches) == 1 else None

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        used, inverse = np.unique(batch.keys.location, return_inverse=True)
        locations = (batch.keys.locations[index] for index in used.tolist())
        return np.array(list(map(self._get_split_index, locations)), np.int64)[inverse]

    def _get_split_index(self, location: SourceLocation) -> int:
        name = self.find_path_split(location.file.key, location.path)
        if name is None:
            raise UsageError(
                f"{Keys.from_location(location)[0]} is in no folder, file or group called "
                f"{' or '.join(self.names)}. Add its split to keep_splits, pick groups with "
                "--within, or set --root above the folders."
            )
        return self.names.index(name)


class SampleOrderSplitter(Splitter):
    """Divides the samples into contiguous ranges."""

    needs_boundaries = True

    def validate_layout(
        self, given: Source, resolved: Source, partition: Partition, file_count: int
    ) -> None:
        if self.group_by == "group" and _has_dataset_samples(resolved):
            raise UsageError(
                "A split by order cannot keep groups of datasets whole. Split by hash."
            )

    def find_boundaries(self, extents: Iterable[PartitionExtent]) -> list[Boundary]:
        ordered = sorted(extents, key=lambda extent: extent.order)
        starts = np.cumsum([0] + [extent.sample_count for extent in ordered])
        boundaries = []
        for position in self._divide_count(int(starts[-1])):
            if position < starts[-1]:
                index = int(np.searchsorted(starts, position, side="right")) - 1
                order, _, location, rows = ordered[index]
                sample_index = position - int(starts[index]) + (rows.start if rows else 0)
                is_whole_group = rows and self.group_by == "group"
                boundaries.append(Boundary(order, 0 if is_whole_group else sample_index, location))
        return boundaries

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        partition, order = entry.partition, entry.order
        sample_indices = partition.get_indices_of_keys(batch.keys)
        splits, is_crossing = np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
        for boundary in entry.boundaries:
            first_row = find_segment_start(partition, boundary.location)
            if order != boundary.order and first_row is None:
                splits += order > boundary.order
            elif partition.windows is None:
                splits += sample_indices >= boundary.sample_index
            else:
                size, stride, _, per_step = partition.windows
                starts = sample_indices // per_step * stride
                edge = boundary.sample_index // per_step * stride + (first_row or 0)
                splits += starts >= edge
                is_crossing |= (starts < edge) & (starts + size > edge)
        return np.where(is_crossing, CROSSING_SPLIT_INDEX, splits)


class KeySplitter(Splitter):
    """Hashes the key of each sample, or that of its file or group."""

    def validate_layout(
        self, given: Source, resolved: Source, partition: Partition, file_count: int
    ) -> None:
        if self.group_by or partition.rows is None:
            return
        if partition.windows or (isinstance(resolved, Layout) and resolved.within):
            samples = "Tiles of one array" if partition.windows else "Rows of one group"
            if isinstance(resolved, Layout) and resolved.window:
                raise UsageError(
                    "Windows that share rows would leak between splits. Keep episodes whole with "
                    "--group_by file, group or a feature, or cut ranges with --split_by order."
                )
            raise UsageError(
                f"{samples} would leak between splits. Say what stays together with --group_by "
                "file, group, sample or a feature, or cut ranges with --split_by order."
            )
        if isinstance(given, Layout) and not (given.sample or given.axis) and file_count > 1:
            raise UsageError(
                f"The samples are the rows of {file_count:,} files, and rows of one file may be "
                "related, as the steps of an episode are. Pass --group_by file to keep each file in "
                "one split, --group_by FEATURE, or --group_by sample if the rows are independent."
            )

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        return self._assign_hashes(self.hash_groups(batch, entry))

    def hash_groups(self, batch: Batch, entry: InventoryEntry) -> Array:
        self.validate_features(batch.arrays)
        keys, level = batch.keys, self.group_by or "sample"
        is_dataset = _has_dataset_samples(entry.source)
        names = (f"{f.key}\0{get_group_path(p, level, is_dataset)}" for f, p in keys.locations)
        hashes = hash_bytes([name.encode(errors="surrogateescape") for name in names])
        if level == "sample" and entry.partition.rows:
            return hash_numbers(keys.row, hashes[keys.location])
        return np.asarray(hashes[keys.location])


class FeatureSplitter(Splitter):
    """Hashes the value of a feature of the output."""

    @property
    def output_feature(self) -> str:
        return self.group_by or ""

    def validate_features(self, feature_names: Collection[str]) -> None:
        require_features([self.output_feature], feature_names, "group_by")

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        return self._assign_hashes(self.hash_groups(batch, entry))

    def hash_groups(self, batch: Batch, entry: InventoryEntry) -> Array:
        self.validate_features(batch.arrays)
        _validate_window_feature(self.output_feature, batch, entry)
        return hash_values(batch.arrays[self.output_feature])


@dataclass(frozen=True, kw_only=True)
class ValueSplitter(Splitter):
    """Maps the value of a feature of the output, as text, to a split."""

    feature: str
    splits_by_value: Mapping[str, str]

    @property
    def output_feature(self) -> str:
        return self.feature

    def validate_features(self, feature_names: Collection[str]) -> None:
        require_features([self.feature], feature_names, "split_by")

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        values = self._get_values(batch)
        _validate_window_feature(self.feature, batch, entry)
        indices = {v.encode(): self.names.index(s) for v, s in self.splits_by_value.items()}
        return np.array([indices.get(v, UNKNOWN_SPLIT_INDEX) for v in values], int)

    def reject_samples(self, batch: Batch) -> Iterator[Rejected]:
        values = np.array(self._get_values(batch), object)
        for value in dict.fromkeys(values):
            detail = f"'{self.feature}' is '{value.decode(errors='replace')}', which belongs to no "
            detail += "split. List it in split or keep_splits."
            keys = batch.keys.take(np.flatnonzero(values == np.array(value, object)))
            yield Rejected(keys, RejectionReason.UNKNOWN_SPLIT, detail)

    def _get_values(self, batch: Batch) -> list[bytes]:
        self.validate_features(batch.arrays)
        return format_values(batch.arrays[self.feature], f"split_by '{self.feature}'")


@dataclass(frozen=True, kw_only=True)
class StratifiedSplitter(Splitter):
    """Looks up the split that the survey chose for each group of `grouping`."""

    grouping: KeySplitter | FeatureSplitter
    stratify: str
    has_folds: bool
    assignments: tuple[Array, Indices] | None = None
    """The ascending group hashes and their splits. The scan sets it."""

    @property
    def output_feature(self) -> str:
        return self.stratify

    @property
    def feature_names(self) -> list[str]:
        return [self.stratify, *self.grouping.feature_names]

    def validate_features(self, feature_names: Collection[str]) -> None:
        require_features([self.stratify], feature_names, "stratify")
        self.grouping.validate_features(feature_names)

    def validate_layout(
        self, given: Source, resolved: Source, partition: Partition, file_count: int
    ) -> None:
        self.grouping.validate_layout(given, resolved, partition, file_count)

    def hash_groups(self, batch: Batch, entry: InventoryEntry) -> Array:
        self.validate_features(batch.arrays)
        return self.grouping.hash_groups(batch, entry)

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        assert self.assignments is not None
        (groups, splits), hashes = self.assignments, self.hash_groups(batch, entry)
        indices = find_sorted(groups, hashes)
        # The survey omits a group if all its samples are invalid, which the scan may not yet know.
        return np.where(indices < 0, 0, splits[indices]) if len(splits) else np.zeros_like(indices)


@dataclass(frozen=True)
class DroppedFeatureSplitter(Splitter):
    """Hashes the value of a feature that a step drops, and therefore reads it separately."""

    preceding_steps: tuple[Step, ...] = ()

    def validate_features(self, feature_names: Collection[str]) -> None:
        pass

    def assign_samples(self, batch: Batch, entry: InventoryEntry) -> Indices:
        name, partition = self.group_by or "", entry.partition
        steps = [step for step in self.preceding_steps if name in step.writes]
        functions = (step for step in self.preceding_steps if step.reads is None)
        is_rewritten = not all(isinstance(step, Filter) for step in functions)
        if is_rewritten or any(step.reads != step.writes for step in steps):
            raise UsageError(
                f"To group by '{name}' and drop it, it must come from the files under that name, "
                "and be dropped before any Map, FlatMap or MapBatch."
            )
        require_features([name], partition.fields, "group_by")
        return self._assign_hashes(_hash_source_feature(name, batch.keys, entry, steps))


def _hash_source_feature(
    name: str, keys: Keys, entry: InventoryEntry, steps: Sequence[Step] = ()
) -> Array:
    """Reads the feature `name` of the samples in `keys`, applies `steps`, and hashes each value."""
    partition = entry.partition
    distinct, inverse = np.unique(partition.get_indices_of_keys(keys), return_inverse=True)
    hashes = np.zeros(len(distinct), np.uint64)
    # A sample that is rejected here is rejected again when it is written.
    for outcome in read_partition(entry.source, partition, distinct, steps, [name]):
        if isinstance(outcome, Batch):
            indices = distinct.searchsorted(partition.get_indices_of_keys(outcome.keys))
            hashes[indices] = hash_mixed_values(outcome.arrays[name])
    return hashes[inverse]


def _validate_window_feature(name: str, batch: Batch, entry: InventoryEntry) -> None:
    """Raises if a Python step changed `name`, since the source finds crossing windows before it."""
    source = entry.source
    if entry.fields or not (isinstance(source, ArraySource) and source.split_feature):
        return
    source_hashes = _hash_source_feature(source.split_feature, batch.keys, entry)
    if len(changed := np.flatnonzero(source_hashes != hash_mixed_values(batch.arrays[name]))):
        raise UsageError(
            f"Windows could cross splits, since the steps change '{name}' in "
            f"{batch.keys[int(changed[0])]}. Store the result under another name, or split by order."
        )


def list_extents(task_order: Order, partitions: Iterable[Partition]) -> list[PartitionExtent]:
    return [
        PartitionExtent((*task_order, index), len(p), p.locations[0] if p.rows else None, p.rows)
        for index, p in enumerate(partitions)
    ]


def get_group_path(path: str, level: str, is_dataset: bool) -> str:
    """The part of a sample's `path` that all samples of its group at `level` share."""
    if level == "group" and is_dataset:
        return posixpath.dirname(path)
    return "" if level == "file" else path


def _has_dataset_samples(source: Source) -> bool:
    return isinstance(source, Layout) and source.sample == "dataset"
