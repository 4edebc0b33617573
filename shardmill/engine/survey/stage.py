"""Finds duplicates, stratified splits and joined rows. Only hashes leave a task.

It precedes the scan, since the statistics depend on its result.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from shardmill import storage
from shardmill.core.batch import Batch
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, format_values
from shardmill.core.hashing import compute_digest, digest_samples, hash_keys, hash_mixed_values
from shardmill.core.units import format_count
from shardmill.engine import schema
from shardmill.engine.inventory import Inventory
from shardmill.engine.match.partitioning import ScanTask
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.splitters import Boundary, InventoryEntry, Order, StratifiedSplitter
from shardmill.engine.survey.stratification import UNASSIGNED, assign_strata, merge_strata
from shardmill.engine.survey_record import (
    STRATUM_DTYPE,
    SURVEY,
    Survey,
    compute_table_hash,
)
from shardmill.sources.array_source import ArraySource
from shardmill.steps.base import require_features


@dataclass
class TaskSurvey:
    """`digests`, `key_hashes` and `strata` have an element for each sample, or none at all."""

    order: Order
    digests: list[Array] = field(default_factory=list)
    key_hashes: list[Array] = field(default_factory=list)
    strata: list[Array] = field(default_factory=list)
    class_examples: dict[int, str] = field(default_factory=dict)
    """By the hash of a class, its value and one of its samples."""
    join_keys: list[Array] = field(default_factory=list)


def survey_task(run: Run, task: ScanTask, boundaries: Sequence[Boundary]) -> TaskSurvey:
    """Skips rejected samples, which the scan counts."""
    job, source, result = run.job, run.source, TaskSurvey(task.order)
    inventory = Inventory(job, source, [task], boundaries)
    for entry in inventory.iterate_entries(SampleCounts()):
        if isinstance(source, ArraySource) and source.join:
            result.join_keys += source.hash_join_keys(entry.partition)
        if job.needs_all_samples:
            # The first of equal samples must be valid in all its features, or both would be lost.
            names = None if job.deduplicate else job.splitter.feature_names
            for batch in inventory.read_batches(entry, names):
                for part in _select_by_schema(run, batch) if job.deduplicate else [batch]:
                    _add_batch(result, inventory, entry, part)
    return result


def _select_by_schema(run: Run, batch: Batch) -> Iterator[Batch]:
    """Yields parts of one signature, without the samples that do not fit the baseline's schema."""
    required = run.baseline.get_required_fields(run.job)
    if not (required and schema.find_schema_mismatch(schema.get_batch_schema(batch), required, "")):
        yield from schema.split_by_signature(run.job, batch)
    elif len(batch) > 1 and any(isinstance(column, list) for column in batch.arrays.values()):
        for index in range(len(batch)):
            yield from _select_by_schema(run, batch.take(slice(index, index + 1)))


def _add_batch(
    result: TaskSurvey, inventory: Inventory, entry: InventoryEntry, batch: Batch
) -> None:
    job, splitter = inventory.job, inventory.job.splitter
    if isinstance(splitter, StratifiedSplitter):
        strata = np.empty(len(batch), STRATUM_DTYPE)
        strata["group"] = splitter.hash_groups(batch, entry)
        column, subject = batch.arrays[splitter.stratify], f"stratify '{splitter.stratify}'"
        strata["class"], strata["count"], strata["split"] = hash_mixed_values(column), 1, UNASSIGNED
        result.strata.append(strata)
        hashes, indices = np.unique(strata["class"], return_index=True)
        examples = batch.take(indices)
        for index, text in enumerate(format_values(examples.arrays[splitter.stratify], subject)):
            example = f"{text.decode(errors='replace')}, as in {examples.keys[index]}"
            result.class_examples.setdefault(int(hashes[index]), example)
    else:
        batch = batch.take(np.flatnonzero(inventory.assign_splits(entry, batch) >= 0))
    if job.deduplicate and len(batch):
        require_features(job.deduplicate, batch.arrays, "deduplicate")
        # A sample that the plan will reject for its signature must not equal a valid one.
        signature = schema.get_signature(job, schema.get_batch_schema(batch))
        salt = compute_digest([(name, f.dtype, f.shape) for name, f in signature]).encode()
        columns = [batch.arrays[name] for name in job.deduplicate]
        result.digests.append(digest_samples(columns, salt))
        result.key_hashes.append(hash_keys(batch.keys))


def save_survey(run: Run, task_surveys: Iterable[TaskSurvey]) -> None:
    """Merges the results of all tasks with the survey of the dataset that `run` appends to."""
    if run.is_scanned:
        return
    tasks = sorted(task_surveys, key=lambda task: task.order)
    survey = Survey.from_dataset(run.baseline.directory, run.baseline.manifest)
    strata = np.concatenate([survey.strata[:0], *(a for task in tasks for a in task.strata)])
    if run.job.deduplicate:
        is_duplicate = _find_duplicates(survey, tasks)
        strata = strata[~is_duplicate] if len(strata) else strata
    if isinstance(splitter := run.job.splitter, StratifiedSplitter):
        survey.strata = merge_strata([survey.strata, strata])
        if splitter.has_folds and run.baseline.is_empty:
            _validate_class_sizes(splitter, survey.strata, tasks)
        assign_strata(survey.strata, splitter.shares)
    if isinstance(source := run.source, ArraySource) and source.join:
        index = source.load_join_index()
        keys = np.unique(
            np.concatenate([survey.join_keys, *(a for t in tasks for a in t.join_keys)])
        )
        values = index.hash_rows(keys, source.joined_features)
        survey.join_keys, survey.join_values = keys[values != 0], values[values != 0]
        survey.table_hash = compute_table_hash(source)
        joined_count = len(index.find_rows(survey.join_keys)[0])
        survey.unjoined_row_count = np.array([len(index.key_hashes) - joined_count])
    run.checkpoints.write(SURVEY, survey.to_bytes())


def _find_duplicates(survey: Survey, tasks: Sequence[TaskSurvey]) -> Array:
    """Updates `survey`, and returns for each new sample whether an earlier one equals it."""
    old_count = len(survey.digests)
    digests = np.concatenate([survey.digests, *(a for task in tasks for a in task.digests)])
    survey.digests, first_indices = np.unique(digests, return_index=True)
    is_duplicate = np.ones(len(digests), bool)
    is_duplicate[first_indices] = False
    hashes = np.concatenate([survey.duplicates[:0], *(a for t in tasks for a in t.key_hashes)])
    survey.duplicates = np.sort(hashes[is_duplicate[old_count:]])
    return is_duplicate[old_count:]


def _validate_class_sizes(
    splitter: StratifiedSplitter, strata: Array, tasks: Sequence[TaskSurvey]
) -> None:
    classes, group_counts = np.unique(strata["class"], return_counts=True)
    if len(classes) and group_counts.min() < len(splitter.names):
        smallest = int(classes[group_counts.argmin()])
        example = next(filter(None, (task.class_examples.get(smallest) for task in tasks)))
        unit = "sample" if splitter.group_by in (None, "sample") else "group"
        raise ShardmillError(
            f"stratify: the class where '{splitter.stratify}' is {example}, has "
            f"{format_count(int(group_counts.min()), unit)}, too few for {len(splitter.names)} "
            "folds. Use fewer folds, or merge the class with another or filter it out."
        )


def load_survey(run: Run) -> Survey:
    return _read_survey(run.checkpoints.get_path(SURVEY), run.attempt_id)


@lru_cache(maxsize=1)
def _read_survey(path: str, attempt_id: str) -> Survey:
    """The tasks of a process share the result. `attempt_id` only serves as a cache key."""
    return Survey.from_bytes(storage.read_bytes(path))
