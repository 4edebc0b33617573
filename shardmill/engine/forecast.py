"""Estimates the result of a run from every file's header and a trial on a few samples."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from shardmill.core.batch import Batch
from shardmill.core.features import Feature
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.engine import schema
from shardmill.engine.append.recorded_records import Baseline
from shardmill.engine.inventory import Inventory
from shardmill.engine.match.partitioning import ScanTask
from shardmill.engine.naming import TRAIN
from shardmill.engine.plan.sharding import permute_positions
from shardmill.engine.plan.stage import (
    create_empty_train_error,
    make_plan,
    review_split_counts,
    select_matching_schema,
)
from shardmill.engine.rejection_log import RejectionLog, SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.scan.selections import SampleSelection, SelectionTable
from shardmill.engine.scan.stage import Scanner
from shardmill.engine.splitters import CROSSING_SPLIT_INDEX, UNKNOWN_SPLIT_INDEX, Splitter
from shardmill.engine.write.encoding import spill_records
from shardmill.engine.write.spill import SpillResult
from shardmill.engine.write.stage import ShardJob, WriteResult
from shardmill.sources.base import Partition
from shardmill.steps.base import get_output_names

_TRIAL_BYTES = 400 << 20
_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Forecast:
    files: int
    sample_counts: SampleCounts
    """Exact counts: the samples found, and those that the headers or the trial showed invalid."""
    tried: int
    tried_all: bool
    """Whether the trial converted every sample that passed the header check."""
    features: dict[str, Feature]
    splits: dict[str, int]
    filtered: dict[str, int]
    size: float
    seconds: float
    file_format: str


def _iterate_selections(inventory: Inventory, log: RejectionLog) -> Iterator[SampleSelection]:
    """Selects every partition whole. A feature that no step reads keeps its source field."""
    job = inventory.job
    read_names = {name for step in job.steps for name in step.reads or ()}
    for partition, _, split_index, fields, *_ in inventory.iterate_entries(log):
        if get_output_names(job.steps, partition.fields) is not None:
            fields = {n: f for n, f in partition.fields.items() if n not in read_names} | {**fields}
        signature = schema.get_signature(job, fields)
        split, count = split_index or 0, len(partition)
        yield SampleSelection(partition, split, count, partition.nbytes, fields, signature)


def compute_forecast(run: Run, inventory: Inventory, cores: int, header_seconds: float) -> Forecast:
    rejection_log = RejectionLog()
    rejection_log.sample_counts.found = inventory.count_samples()
    pages = batched(_iterate_selections(inventory, rejection_log), _PAGE_SIZE, strict=False)
    selections = SelectionTable.concatenate_all(list(map(SelectionTable.from_selections, pages)))
    has_invalid_headers = bool(rejection_log.sample_counts.invalid)
    new_run = replace(run, baseline=Baseline())
    selections, _ = select_matching_schema(new_run, selections, rejection_log)
    partitions, started = _select_trial_partitions(selections), time.monotonic()
    sample_counts, features, shards = _run_trial(run, partitions)
    seconds, tried = time.monotonic() - started, sum(map(len, partitions))

    scale = int(selections.table["count"].sum()) / max(tried, 1)
    trial_bytes = sum(partition.nbytes for partition in partitions)
    byte_scale = int(selections.table["nbytes"].sum()) / max(trial_bytes, 1)
    records = scale * sum(shard.records for shard in shards)
    shares = _compute_split_shares(inventory, selections)
    filtered = {reason: round(count * scale) for reason, count in sample_counts.filtered.items()}
    if crossing := round(records * shares.pop(CROSSING_SPLIT_INDEX, 0)):
        filtered[RejectionReason.CROSSES_SPLIT] = crossing
    if unknown_count := round(records * shares.pop(UNKNOWN_SPLIT_INDEX, 0)):
        sample_counts.invalid[RejectionReason.UNKNOWN_SPLIT] = unknown_count
    splits = {name: shares.get(index, 0) for index, name in enumerate(run.job.splitter.names)}
    fit_splits = run.job.splitter.fit_splits
    if selections and run.computes_statistics and not any(map(splits.get, fit_splits)):
        raise create_empty_train_error(fit_splits)
    if not has_invalid_headers:
        review_split_counts(run, selections, rejection_log)
    trial_errors = SampleCounts(invalid=sample_counts.invalid, problems=sample_counts.problems)
    return Forecast(
        run.inputs.files,
        SampleCounts.sum_all([run.sample_counts, rejection_log.sample_counts, trial_errors]),
        tried,
        scale <= 1,
        features,
        {name: round(records * share) for name, share in splits.items()},
        filtered,
        byte_scale * sum(shard.size for shard in shards),
        header_seconds + byte_scale * seconds / cores,
        run.job.sink.file_format,
    )


def _compute_split_shares(inventory: Inventory, selections: SelectionTable) -> dict[int, float]:
    """The share of the samples in each split. Exact, unless the shares apply to a feature."""
    names, shares = inventory.job.splitter.feature_names, inventory.job.splitter.shares
    if names and shares:
        return dict(enumerate(shares))
    selected_indices, counts = set(selections.table["index"].tolist()), Counter[int]()
    for index, entry in enumerate(inventory.iterate_entries(SampleCounts())):
        if index in selected_indices:
            keys = entry.partition.get_keys(entry.partition.get_sample_indices())
            for batch in inventory.read_batches(entry, names) if names else [Batch({}, keys)]:
                splits, sizes = np.unique(inventory.assign_splits(entry, batch), return_counts=True)
                counts.update(dict(zip(splits.tolist(), sizes.tolist(), strict=True)))
    return {split: count / counts.total() for split, count in counts.items()}


def _select_trial_partitions(selections: Sequence[SampleSelection]) -> list[Partition]:
    """A random sample of the partitions, with large ones truncated."""
    partitions: list[Partition] = []
    count = min(len(selections), TUNING.trial_partition_count)
    max_bytes = 4 * TUNING.partition_bytes
    for index in permute_positions(np.arange(count), len(selections), 0).tolist():
        if sum(partition.nbytes for partition in partitions) < _TRIAL_BYTES:
            partition = selections[index].partition
            sample_count = len(partition) * max_bytes // max(partition.nbytes, max_bytes)
            partitions.append(partition.take_first(max(sample_count, 1)))
    return partitions


def _run_trial(
    run: Run, partitions: list[Partition]
) -> tuple[SampleCounts, dict[str, Feature], list[WriteResult]]:
    """Scans, plans and writes `partitions` as one split, with no limit on invalid samples."""
    job = run.job.replace_options(max_invalid="100%", never_skip=False, review=None)
    run = replace(run, job=replace(job, splitter=Splitter((TRAIN,)), deduplicate=()))
    scanner = Scanner(run, ScanTask((0,), None, partitions))
    scanned = scanner.scan_task()
    if not scanned.selections:
        return scanned.sample_counts, {}, []
    statistics = [(key, moments.compute_statistics()) for key, moments in scanner.list_moments()]
    plan = make_plan(run, [scanned], statistics)
    if plan.write_spec is None:
        return plan.sample_counts, {}, []
    spills = [spill_records(run, plan.write_spec, task) for task in plan.spill_tasks]
    shards = [ShardJob(run, plan.write_spec, shard, spills).write()[1] for shard in plan.shards]
    results: list[SpillResult | WriteResult] = [*spills, *shards]
    sample_counts = SampleCounts.sum_all([plan.sample_counts, *(r.sample_counts for r in results)])
    return sample_counts, plan.write_spec.features if job.sink.uses_schema else {}, shards
