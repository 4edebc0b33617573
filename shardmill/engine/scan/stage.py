"""The scan stage: runs filters, accumulates statistics, and returns sample selections."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from shardmill.core.batch import Batch, Note, Rejected
from shardmill.core.features import Array, Indices
from shardmill.core.hashing import compute_digest, find_sorted, hash_keys
from shardmill.core.masks import Tiling, get_tilings
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.statistics import Moments
from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.engine import schema
from shardmill.engine.inventory import Inventory
from shardmill.engine.match.partitioning import ScanTask
from shardmill.engine.reading import encode_unsplit_ids, get_sample_ids, read_partition
from shardmill.engine.rejection_log import RejectionLog, SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.scan.measuring import (
    Coverage,
    FeatureAccumulator,
    can_deduplicate,
    list_preceding_tiles,
)
from shardmill.engine.scan.selections import SampleSelection, SelectionTable
from shardmill.engine.scan.step_cache import StepCacheRecorder, has_python_steps
from shardmill.engine.scan.window_rows import WindowRowSelector
from shardmill.engine.schema import Fields, Signature
from shardmill.engine.splitters import (
    Boundary,
    InventoryEntry,
    Order,
    StratifiedSplitter,
)
from shardmill.engine.survey.stage import load_survey
from shardmill.sources.base import Partition
from shardmill.sources.windows import Series
from shardmill.steps.base import Outcome, get_output_names, get_required_names
from shardmill.steps.masking import track_masks

_DUPLICATE_SPLIT_INDEX = -3


@dataclass(frozen=True)
class ScanResult:
    order: Order
    selections: SelectionTable
    sample_counts: SampleCounts
    files: dict[str, int]


@dataclass
class _SelectionBuilder:
    ids: list[Indices] = field(default_factory=list)
    fields: list[Fields] = field(default_factory=list)
    nbytes: int = 0


@dataclass
class _TileRun:
    """Consecutive `tiles` of one array, which may span several partitions."""

    tiles: range
    coverages: dict[tuple[Signature, str], Coverage] = field(default_factory=dict)
    preceding_tiles: list[tuple[Signature, Indices]] | None = None


class Scanner:
    """Scans the partitions of one task."""

    def __init__(self, run: Run, task: ScanTask, boundaries: Sequence[Boundary] = ()) -> None:
        self._run, self._task, self._job = run, task, run.job
        self._inventory = Inventory(run.job, run.source, [task], boundaries)
        self._splitter, self._duplicates = run.job.splitter, np.empty(0, np.uint64)
        if run.job.needs_all_samples:
            survey = load_survey(run)
            self._duplicates = survey.duplicates
            if isinstance(self._splitter, StratifiedSplitter):
                self._splitter = replace(self._splitter, assignments=survey.assignments)
        names = enumerate(self._splitter.names)
        self._fit_splits = {index for index, name in names if name in self._splitter.fit_splits}
        self._computes_statistics = run.computes_statistics
        self._rejection_log = RejectionLog()
        self._accumulators: dict[tuple[Signature, str], FeatureAccumulator] = {}
        self._tile_run = _TileRun(range(0))
        self._window_groups = groups = run.job.normalizer.window_groups
        self._window_rows = WindowRowSelector(groups, self._select_training_tiles)
        self._group_names = {feature: name for name, group in groups.items() for feature in group}
        self._id_deltas: list[Array] = []
        self._cached_signature: tuple[Fields, Signature] = ({}, ())

    def scan_task(self, context: TaskContext = DEFAULT_CONTEXT) -> ScanResult:
        """Invalid samples do not raise. They are counted in the result."""
        task, checkpoints, inventory = self._task, self._run.checkpoints, self._inventory
        tile_runs = _list_tile_runs(task.partitions) if self._computes_statistics else {}
        selections: list[SampleSelection] = []
        for entry in inventory.iterate_entries(self._rejection_log):
            self._tile_run = tile_runs.pop(entry.order[-1], self._tile_run)
            selections += self._scan_partition(entry)
        context.report_progress("scan", sum(map(len, task.partitions)))
        sample_counts = self._rejection_log.close(checkpoints, f"scan-{task.name}")
        sample_counts.found += inventory.count_samples()
        deltas = self._id_deltas
        files = checkpoints.save_value(f"kept/{task.name}", deltas) if deltas else {}
        table = SelectionTable.from_selections(selections)
        return ScanResult(task.order, table, sample_counts, files)

    def list_moments(self) -> Iterator[tuple[str, Moments]]:
        """For each signature, since only the plan knows which one will be written."""
        for (signature, name), accumulator in self._accumulators.items():
            for feature in self._window_groups.get(name, [name]):
                yield get_statistics_key(signature, feature), accumulator.get_moments()

    def _scan_partition(self, entry: InventoryEntry) -> Iterator[SampleSelection]:
        partition, inferred, log = entry.partition, entry.fields, self._rejection_log
        builders = defaultdict[tuple[int, Signature], _SelectionBuilder](_SelectionBuilder)
        parents: list[Indices] = []
        recorder = None
        if has_python_steps(self._run):
            name = f"{self._task.name}-{entry.order[-1]}"
            recorder = StepCacheRecorder(self._run, partition, name)
        for outcome in recorder or self._read_required_features(entry):
            if isinstance(outcome, Note):  # The steps emit it again when the sample is written.
                continue
            if (is_derived := outcome.keys.part >= 0).any():
                parents.append(partition.get_indices_of_keys(outcome.keys)[is_derived])
            if isinstance(outcome, Rejected):
                log.add_entry(outcome)
                continue
            unread = {name: value for name, value in inferred.items() if name not in outcome.arrays}
            for split, batch in self._group_by_split(outcome, entry):
                if split < 0:
                    for rejected in self._reject_samples(batch, split):
                        log.add_entry(rejected)
                    continue
                fields, signature = self._get_schema(batch, inferred)
                builder = builders[split, signature]
                builder.ids.append(get_sample_ids(partition, batch.keys))
                builder.fields.append(fields)
                builder.nbytes += schema.estimate_record_bytes(self._job, batch, partition, unread)
                if self._computes_statistics and split in self._fit_splits:
                    self._accumulate_batch(batch, entry, signature)
        if parents:
            parent_indices = np.concatenate(parents)
            log.sample_counts.found += len(parent_indices) - len(np.unique(parent_indices))
        cache_entry = recorder.cache_entry if recorder else None
        for (split, signature), builder in builders.items():
            ids, fields = np.concatenate(builder.ids), reduce(schema.merge_schemas, builder.fields)
            location = self._store_ids(partition, ids)
            yield SampleSelection(
                partition, split, len(ids), builder.nbytes, fields, signature, location, cache_entry
            )

    def _read_required_features(self, entry: InventoryEntry) -> Iterator[Outcome]:
        steps, partition, features = self._job.steps, entry.partition, None
        names = get_output_names(steps, partition.fields)
        if names is not None and not self._computes_statistics:
            required = (names - entry.fields.keys()) | {*self._splitter.feature_names}
            features = get_required_names(steps, required) & partition.fields.keys()
            if isinstance(partition.detail, Series):  # Also a split feature that a step drops.
                features |= partition.opaque_features
        return self._read_samples(partition, partition.get_sample_indices(), features)

    def _read_samples(
        self, partition: Partition, sample_indices: Indices, features: Collection[str] | None = None
    ) -> Iterator[Outcome]:
        partial, normalized = features is not None, self._computes_statistics
        steps = track_masks(self._job.steps, partial=partial, normalized=normalized)
        return read_partition(self._run.source, partition, sample_indices, steps, features)

    def _group_by_split(self, batch: Batch, entry: InventoryEntry) -> Iterator[tuple[int, Batch]]:
        """Divides `batch` into parts that have one split and one signature."""
        if len(self._duplicates):
            is_duplicate = find_sorted(self._duplicates, hash_keys(batch.keys)) >= 0
            if is_duplicate.any():
                yield _DUPLICATE_SPLIT_INDEX, batch.take(np.flatnonzero(is_duplicate))
                if not len(batch := batch.take(np.flatnonzero(~is_duplicate))):
                    return
        for part in schema.split_by_signature(self._job, batch):
            if isinstance(splits := self._splitter.assign_samples(part, entry), int):
                yield splits, part
                continue
            for split in range(splits.min(), splits.max() + 1):
                if len(indices := (splits == split).nonzero()[0]):
                    yield split, part if len(indices) == len(part) else part.take(indices)

    def _reject_samples(self, batch: Batch, split: int) -> Iterator[Rejected]:
        if split == _DUPLICATE_SPLIT_INDEX:
            detail = f"an earlier sample is equal in {', '.join(self._job.deduplicate)}"
            yield Rejected(batch.keys, RejectionReason.DUPLICATE, detail, invalid=False)
        else:
            yield from self._splitter.reject_samples(batch)

    def _get_schema(self, batch: Batch, inferred: Fields) -> tuple[Fields, Signature]:
        """Equal results share their objects, which keeps the plan small."""
        fields = {**inferred, **schema.get_batch_schema(batch)} if batch.arrays else inferred
        if fields != self._cached_signature[0]:
            self._cached_signature = fields, schema.get_signature(self._job, fields)
        return self._cached_signature

    def _store_ids(self, partition: Partition, ids: Indices) -> tuple[str, int] | None:
        """Returns the `id_location` of `ids`, and overwrites them with their deltas."""
        if np.array_equal(ids, encode_unsplit_ids(partition.get_sample_indices())):
            return None
        ids.sort()
        ids[1:] -= ids[:-1].copy()
        self._id_deltas.append(ids)
        return f"kept/{self._task.name}", len(self._id_deltas) - 1

    def _accumulate_batch(self, batch: Batch, entry: InventoryEntry, signature: Signature) -> None:
        fields, coverages = dict(signature), self._tile_run.coverages
        for name, normalization in self._job.normalizer.features.items():
            if self._group_names.get(name, name) != name:
                continue
            if name in fields and fields[name].numpy_dtype.kind in "biuf":
                key, rank = (signature, name), len(fields[name].shape)
                tiling, duplicates = get_tilings(batch).get(name), None
                if tiling and can_deduplicate(tiling, normalization.get_kept_axes(rank)):
                    if key not in coverages:
                        coverages[key] = self._create_coverage(tiling, entry, signature)
                    duplicates = coverages[key].find_duplicates(batch.keys.row)
                if key not in self._accumulators:
                    accumulator = normalization.create_accumulator(rank)
                    self._accumulators[key] = FeatureAccumulator(name, accumulator)
                parts: Iterable[Batch] = [batch]
                if name in self._window_groups:
                    parts = self._window_rows.select_new_rows(name, batch, entry, signature)
                for part in parts:
                    self._accumulators[key].add_batch(part, duplicates)

    def _create_coverage(
        self, tiling: Tiling, entry: InventoryEntry, signature: Signature
    ) -> Coverage:
        """Returns the coverage by the training tiles of earlier tasks that have `signature`."""
        tile_run = self._tile_run
        if tile_run.preceding_tiles is None:
            tile_indices = list_preceding_tiles(tiling.geometry, tile_run.tiles)
            tile_run.preceding_tiles = list(self._select_training_tiles(entry, tile_indices))
        coverage = Coverage(tiling, tile_run.tiles)
        for tile_signature, tile_indices in tile_run.preceding_tiles:
            if tile_signature == signature:
                coverage.add_tiles(tile_indices)
        return coverage

    def _select_training_tiles(
        self, entry: InventoryEntry, tile_indices: Indices
    ) -> Iterator[tuple[Signature, Indices]]:
        """Repeats the steps and the split for tiles of the array of `entry`, without counting them."""
        outcomes = self._read_samples(entry.partition, tile_indices) if len(tile_indices) else ()
        for batch in (outcome for outcome in outcomes if isinstance(outcome, Batch)):
            for split, part in self._group_by_split(batch, entry):
                if split in self._fit_splits:
                    fields = schema.get_batch_schema(part)
                    yield schema.get_signature(self._job, fields), part.keys.row


def get_statistics_key(signature: Signature, feature: str) -> str:
    """Text, because Beam needs keys that always encode to the same bytes."""
    return compute_digest([feature, [(name, f.dtype, f.shape) for name, f in signature]])


def _list_tile_runs(partitions: Sequence[Partition]) -> dict[int, _TileRun]:
    """Returns the run of each partition of tiles, by its index."""
    tile_runs, tile_run, locations = {}, _TileRun(range(0)), None
    for index, partition in enumerate(partitions):
        if partition.windows and (rows := partition.rows):
            if partition.locations != locations or tile_run.tiles.stop != rows.start:
                tile_run, locations = _TileRun(rows), partition.locations
            tile_run.tiles = range(tile_run.tiles.start, rows.stop)
            tile_runs[index] = tile_run
    return tile_runs
