"""Assigns samples to shards and to spill tasks.

A sample's *position* is its index among the selected samples, sorted by split and input order. Its
*slot* is its index among the records of all shards. The two differ only in a shuffle.
"""

import itertools
import math
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from shardmill import storage
from shardmill.core.errors import UsageError
from shardmill.core.features import Array, Indices
from shardmill.core.hashing import hash_numbers
from shardmill.core.tuning import TUNING
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.scan.selections import SampleSelection, SelectionTable
from shardmill.engine.serialization import PagedSequence

LARGE_PARTITION_BYTES = 128 << 20
"""A partition of many samples above this size is spilled, as one thread cannot hold all its records."""

DEFAULT_SHARD_SIZE = 256_000_000
MAX_SHARDS = 1_000_000
MAX_MERGE_ROUNDS = 2

_LOCATION_BYTES = 3 << 10
"""The estimated memory overhead of each open file or group."""
_FEISTEL_ROUNDS = 6
_MAX_SORTED_SIZE = 1024
"""Up to this size, a Feistel network has too few states to be uniform, and sorting is cheap."""


class SelectionSlice(NamedTuple):
    """`size` of the kept samples of a partition, from the one at `skip`, whose position is `position`."""

    selection: SampleSelection
    skip: int
    size: int
    position: int

    @property
    def nbytes(self) -> int:
        """The estimated memory to encode its records."""
        kept = self.selection
        return kept.nbytes * self.size // kept.count + _LOCATION_BYTES * min(kept.weight, self.size)


class SpillSegment(NamedTuple):
    """The spilled records whose slots lie between two neighbouring `SlotMapping.edges`."""

    number: int
    size: int
    nbytes: int


@dataclass(frozen=True)
class ShardPlan:
    number: int
    split: str
    size: int
    parts: PagedSequence[SelectionSlice | SpillSegment]
    stem: str = ""
    """The stem of its input file, if the name template uses it."""


@dataclass(frozen=True)
class SpillTask:
    number: int
    size: int
    partitions: PagedSequence[list[SelectionSlice]]
    """The slices of each partition, which is read once for all its splits."""


@dataclass(frozen=True)
class SlotMapping:
    split_starts: Indices
    seed: int | None
    edges: Indices
    """Of the spill segments. No segment crosses a shard boundary."""
    file_bytes: int
    """The target size of a spill file."""
    strides: tuple[int, ...]
    """The segments in each bucket of the first spill files, then of those of each merge round."""

    def get_slots(self, positions: Indices) -> Indices:
        if self.seed is None:
            return positions
        slots = np.empty_like(positions)
        for start, stop in pairwise(self.split_starts.tolist()):
            inside = (positions >= start) & (positions < stop)
            offsets = positions[inside] - start
            slots[inside] = start + permute_positions(offsets, stop - start, self.seed)
        return slots


def permute_positions(positions: Indices, size: int, seed: int) -> Indices:
    """A bijection on `range(size)` that needs no table: a Feistel network, with cycle walking."""
    round_seeds = hash_numbers(np.arange(_FEISTEL_ROUNDS), hash_numbers(np.array([seed])))
    if size <= _MAX_SORTED_SIZE:
        return np.argsort(hash_numbers(np.arange(size), round_seeds[:1]), kind="stable")[positions]
    side = math.isqrt(size - 1) + 1
    tables = (hash_numbers(np.arange(side), round_seeds[:, np.newaxis]) % side).astype(np.int64)

    def apply_rounds(values: Indices) -> Indices:
        left, right = np.divmod(values, side)
        for table in tables:
            left += table[right]
            left -= side * (left >= side)
            left, right = right, left
        return np.asarray(left * side + right)

    result = apply_rounds(positions)
    while len(outside := np.flatnonzero(result >= size)):
        result[outside] = apply_rounds(result[outside])
    return result


def plan_shuffle(size: int, segment_count: int, is_remote: bool) -> tuple[int, tuple[int, ...]]:
    """The size of a spill file, and the strides with which a task reads about `fan_in` of them.

    An object store bills each request, so it gets larger files and a smaller fan-in.
    """
    max_file_bytes, fan_in = TUNING.remote_spill_limits if is_remote else TUNING.local_spill_limits
    file_bytes = min(max(size // fan_in, 16 << 20), max_file_bytes)
    rounds = range(MAX_MERGE_ROUNDS)
    round_count = sum(size > max_file_bytes * fan_in ** (index + 1) for index in rounds)
    branching = max(math.ceil(segment_count ** (1 / (round_count + 1))), 2)
    return file_bytes, tuple(branching**exponent for exponent in range(round_count, -1, -1))


class ShardPlanner:
    """Plans the shards for `selections`, which are in input order."""

    def __init__(self, job: JobSpec, selections: SelectionTable) -> None:
        self._policy, self._split_names = job.sharding_policy, job.splitter.names
        self._seed = job.sharding_policy.shuffle_seed
        order = np.argsort(selections.table["split"], kind="stable")
        self._selections: SelectionTable = selections[order]
        table = self._table = self._selections.table
        self._input_order = np.argsort(order)
        self._starts = np.append(0, table["count"].cumsum())
        self._byte_offsets = np.append(0, table["nbytes"].cumsum())
        first_indices = np.searchsorted(table["split"], range(len(job.splitter.names) + 1))
        self._split_starts = self._starts[first_indices]
        self._series = list(self._list_series())
        all_edges = np.unique(np.concatenate([edges for _, _, edges in self._series]))
        self._is_spilled = self._select_spilled(all_edges)
        # Each spill file holds all segments, so both sizes grow with the data, up to a limit.
        memory_bytes = _estimate_memory(table).sum()
        segment_bytes = int(np.clip(memory_bytes // 256, 16 << 20, 128 << 20))
        record_bytes = max(int(self._byte_offsets[-1] / memory_bytes * segment_bytes), 1)
        edges = self._get_segment_edges(all_edges, record_bytes)
        file_bytes = segment_bytes
        strides: tuple[int, ...] = (1,)
        if self._seed is not None:
            is_remote = storage.is_remote(job.run_options.output or "")
            file_bytes, strides = plan_shuffle(int(memory_bytes), len(edges), is_remote)
        self.slots = SlotMapping(self._split_starts, self._seed, edges, file_bytes, strides)

    def _list_series(self) -> Iterator[tuple[int, str, Indices]]:
        """The split index, stem and shard edges of each series that is sharded separately."""
        if "stem" not in self._policy.name_template.fields:
            for split, (start, stop) in enumerate(pairwise(self._split_starts.tolist())):
                if start < stop:
                    yield split, "", self._get_shard_edges(start, stop)
            return
        stop = 0
        files = groupby(self._selections, lambda s: (s.split, s.partition.locations[0].file.key))
        for (split, key), group in files:
            start, stop = stop, stop + sum(selection.count for selection in group)
            yield split, posixpath.splitext(key)[0], self._get_shard_edges(start, stop)

    def _estimate_bytes(self, start: int, stop: int) -> int:
        """Estimates the size of the records in the slots from `start` to `stop`."""
        positions, offsets = self._starts, self._byte_offsets
        if self._seed is not None:  # Record sizes are then uniform within a split.
            positions = self._split_starts
            offsets = offsets[np.searchsorted(self._starts, positions)]
        low, high = np.interp([start, stop], positions, offsets)
        return int(high - low)

    def _get_shard_edges(self, start: int, stop: int) -> Indices:
        """Returns the shard boundaries of the slots from `start` to `stop`."""
        policy, count = self._policy, stop - start
        if "index" not in policy.name_template.fields:
            return np.array([start, stop])
        if policy.records_per_shard:
            shards = -(-count // policy.records_per_shard)
        else:
            nbytes = self._estimate_bytes(start, stop)
            by_size = -(-nbytes // (policy.shard_size or DEFAULT_SHARD_SIZE))
            shards = min(policy.num_shards or by_size, count)
        if shards > MAX_SHARDS:
            raise UsageError(
                f"That makes {shards:,} shards, and the limit is {MAX_SHARDS:,}. Make them larger."
            )
        if policy.records_per_shard:
            return np.append(np.arange(start, stop, policy.records_per_shard), stop)
        if policy.num_shards or self._seed is not None or not count:
            return np.array([start + i * count // max(shards, 1) for i in range(shards + 1)])
        low, high = np.interp([start, stop], self._starts, self._byte_offsets)
        edges = np.interp(np.linspace(low, high, shards + 1), self._byte_offsets, self._starts)
        return np.unique(np.rint(edges).astype(np.int64))

    def _select_spilled(self, edges: Indices) -> Indices:
        table = self._table
        if self._seed is not None:
            large = self._byte_offsets[-1] >= TUNING.large_sample_bytes * self._starts[-1]
            is_seekable = (table["rows_per_chunk"] == 1) & (table["count"] <= table["length"])
            return np.full(len(table), not (large and is_seekable.all()))
        first_edges = np.searchsorted(edges, self._starts[:-1], "right")
        edge_counts = np.searchsorted(edges, self._starts[1:]) - first_edges
        # Each shard boundary inside a chunk row decodes that row once more.
        repeated = edge_counts * table["rows_per_chunk"].astype(np.float64) > table["length"]
        large = (table["count"] > 1) & (table["nbytes"] > LARGE_PARTITION_BYTES)
        return np.asarray(repeated | table["continues"] | large | self._reopens_small_files())

    def _reopens_small_files(self) -> bool:
        """If so, all partitions are spilled, because otherwise each gap would need a segment."""
        single_files = self._table["partition"][self._table["location_count"] == 1]
        reopen_count = len(single_files) - len(np.unique(single_files))
        partition_count = len(np.unique(self._table["partition"]))
        is_small = self._byte_offsets[-1] < TUNING.small_partition_bytes * partition_count
        return bool(is_small and 4 * reopen_count > partition_count)

    def _get_segment_edges(self, edges: Indices, segment_bytes: int) -> Indices:
        """Refines the `edges` of the shards, or returns none if nothing is spilled."""
        if not self._is_spilled.any():
            return edges[:0]
        if self._seed is None:
            # Only small partitions share a segment, since a whole segment is held in memory.
            small = self._is_spilled & (self._table["nbytes"] < TUNING.large_sample_bytes)
            is_first = (self._is_spilled[1:] | self._is_spilled[:-1]) & ~(small[1:] & small[:-1])
            edges = np.union1d(edges, self._starts[1:-1][is_first])
        finer = []
        for start, stop in pairwise(edges.tolist()):
            segment_count = -(-self._estimate_bytes(start, stop) // segment_bytes)
            finer.append(np.linspace(start, stop, segment_count + 1).astype(np.int64))
        return np.union1d(edges, np.concatenate(finer))

    def plan_shards(self) -> Iterator[ShardPlan]:
        positions = None
        if self._seed is not None and not self._is_spilled.any():
            positions = np.argsort(self.slots.get_slots(np.arange(self._starts[-1])))
        numbers = itertools.count()
        for split, stem, edges in self._series:
            for start, stop in pairwise(edges.tolist()):
                ranges = [(start, stop)]
                if positions is not None:
                    ranges = [(index, index + 1) for index in positions[start:stop].tolist()]
                parts = (part for slots in ranges for part in self._list_parts(*slots))
                pages = PagedSequence.from_items(parts, _get_part_weight)
                yield ShardPlan(next(numbers), self._split_names[split], stop - start, pages, stem)

    def _list_parts(self, start: int, stop: int) -> Iterator[SelectionSlice | SpillSegment]:
        while start < stop:
            index = int(self._starts.searchsorted(start, side="right")) - 1
            if self._is_spilled[index]:
                number = int(np.searchsorted(self.slots.edges, start))
                end = int(self.slots.edges[number + 1])
                yield SpillSegment(number, end - start, self._estimate_bytes(start, end))
            else:
                end = min(stop, int(self._starts[index + 1]))
                skip = start - int(self._starts[index])
                yield SelectionSlice(self._selections[index], skip, end - start, start)
            start = end

    def plan_spill_tasks(self) -> Iterator[SpillTask]:
        indices = self._input_order[self._is_spilled[self._input_order]]
        table = self._table[indices]
        is_first = (np.diff(table["partition"], prepend=-1) != 0) & ~table["continues"]
        before = np.append(0, _estimate_memory(table).cumsum())
        first_indices = [0]
        for index in np.flatnonzero(is_first):
            if before[index] - before[first_indices[-1]] >= self.slots.file_bytes:
                first_indices.append(int(index))
        tasks = np.split(indices, first_indices[1:]) if len(indices) else []
        for number, selected in enumerate(tasks):
            groups = groupby(selected, self._table["partition"].__getitem__)
            slices = (list(map(self._slice_selection, group)) for _, group in groups)
            pages = PagedSequence.from_items(slices, lambda parts: _get_part_weight(parts[0]))
            yield SpillTask(number, int(self._table["count"][selected].sum()), pages)

    def _slice_selection(self, index: int) -> SelectionSlice:
        selection = self._selections[index]
        return SelectionSlice(selection, 0, selection.count, int(self._starts[index]))


def _estimate_memory(table: Array) -> Indices:
    return np.asarray(table["nbytes"] + _LOCATION_BYTES * table["location_count"].astype(np.int64))


def _get_part_weight(part: SelectionSlice | SpillSegment) -> int:
    return part.selection.weight if isinstance(part, SelectionSlice) else 1
