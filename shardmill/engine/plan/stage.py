"""The plan stage: selects the schema and statistics, and assigns samples to shards."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np

from shardmill.core.batch import Key, Note, Rejected
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Feature
from shardmill.core.statistics import Statistics, serialize_statistics
from shardmill.dataset.manifest import STATISTICS
from shardmill.engine import schema
from shardmill.engine.checkpoints import INPUT_SUMMARY, LISTING
from shardmill.engine.plan.listing_completion import complete_listing
from shardmill.engine.plan.resuming import PlanCheckpoint, load_or_create_plan
from shardmill.engine.plan.sharding import ShardPlan, ShardPlanner, SlotMapping, SpillTask
from shardmill.engine.reading import decode_sample_keys
from shardmill.engine.rejection_log import RejectionLog, SampleCounts
from shardmill.engine.run import Run, validate_sample_counts
from shardmill.engine.scan.selections import SelectionTable
from shardmill.engine.scan.stage import ScanResult, get_statistics_key
from shardmill.engine.schema import Fields, Signature
from shardmill.engine.splitters import KeySplitter
from shardmill.steps.normalization import Scaling, build_scaling_steps

KeyedStatistics = Iterable[tuple[str, Statistics]]


@dataclass(frozen=True)
class WriteSpec:
    """The parameters that all writers share."""

    fields: Fields
    """After the steps, and before normalisation."""
    features: dict[str, Feature]
    slots: SlotMapping

    def build_scaling_steps(self, run: Run) -> list[Scaling]:
        return build_scaling_steps(run.job.normalizer.features, self.fields, run.load_statistics())


@dataclass(frozen=True)
class Plan:
    sample_counts: SampleCounts
    write_spec: WriteSpec | None
    """None if no sample is left."""
    shards: list[ShardPlan]
    spill_tasks: list[SpillTask]


def make_plan(run: Run, scan_results: Iterable[ScanResult], statistics: KeyedStatistics) -> Plan:
    """Creates the plan, or loads that of an earlier attempt. Raises if the run cannot succeed."""
    plan: Plan = load_or_create_plan(run, lambda: _create_checkpoint(run, scan_results, statistics))
    validate_sample_counts(run, plan.sample_counts, has_records=plan.write_spec is not None)
    return plan


def _create_checkpoint(
    run: Run, scan_results: Iterable[ScanResult], statistics: KeyedStatistics
) -> PlanCheckpoint:
    results = sorted(scan_results, key=lambda result: result.order)
    selections = SelectionTable.concatenate_all([result.selections for result in results])
    listing, summary = complete_listing(run, selections)
    plan, files = _create_plan(run, results, selections, statistics)
    files |= run.checkpoints.write(LISTING, listing)
    files |= run.checkpoints.save_value(INPUT_SUMMARY, summary)
    fingerprint, counts = hashlib.sha256(listing), plan.sample_counts
    for lines in counts.read_lines(run.checkpoints) if counts.invalid else ():
        fingerprint.update(lines)
    is_complete = bool(plan.write_spec) and not (counts.invalid or summary.deferred_keys)
    return PlanCheckpoint(plan, files, fingerprint.hexdigest(), is_complete)


def _create_plan(
    run: Run, results: list[ScanResult], selections: SelectionTable, statistics: KeyedStatistics
) -> tuple[Plan, dict[str, int]]:
    rejection_log = RejectionLog()
    selections, signature = select_matching_schema(run, selections, rejection_log)
    scan_counts = [result.sample_counts for result in results]
    if not any(counts.invalid for counts in scan_counts):
        review_split_counts(run, selections, rejection_log)
    splitter = run.job.splitter
    if run.inputs.files > 1 and isinstance(splitter, KeySplitter) and not splitter.group_by:
        with_rows = (selection for selection in selections if selection.partition.rows is not None)
        by_file = groupby(with_rows, lambda selection: selection.partition.locations[0].file.key)
        if file_count := sum(len({part.split for part in parts}) > 1 for _, parts in by_file):
            text = "a file has rows in several splits; if its rows are related, use --group_by file"
            rejection_log.add_entry(Note(text, file_count))
    plan_counts = rejection_log.close(run.checkpoints, "plan")
    counts = SampleCounts.sum_all([run.sample_counts, *scan_counts, plan_counts])
    files = {name: size for result in results for name, size in result.files.items()} | counts.parts
    if not selections:
        return Plan(counts, None, [], []), files

    fields = run.baseline.get_required_fields(run.job) or selections.fields[signature]
    features = run.baseline.manifest.features if run.baseline.manifest else {}
    features = features or schema.build_features(run.job, fields)
    if run.computes_statistics:
        keys = {name: get_statistics_key(signature, name) for name in run.job.normalizer.features}
        by_key = dict(statistics)
        if not by_key.keys() >= set(keys.values()):
            raise create_empty_train_error(splitter.fit_splits)
        content = serialize_statistics({name: by_key[key] for name, key in keys.items()})
        files |= run.checkpoints.write(STATISTICS, content)
    planner = ShardPlanner(run.job, selections)
    shards = list(planner.plan_shards())
    write_spec = WriteSpec(fields, features, planner.slots)
    write_spec.build_scaling_steps(run)  # Validates the statistics before any shard is written.
    return Plan(counts, write_spec, shards, list(planner.plan_spill_tasks())), files


def review_split_counts(run: Run, selections: SelectionTable, rejection_log: RejectionLog) -> None:
    """Passes the sample count of each split to the recipe's `review` callback, if it has one."""
    if run.job.run_options.review:
        splits = run.job.splitter.names
        counts = dict(zip(splits, selections.count_samples_by("split", len(splits)), strict=True))
        for note in run.job.run_options.review(counts):
            rejection_log.add_entry(note)


def create_empty_train_error(fit_splits: Iterable[str]) -> ShardmillError:
    names = " and ".join(f"'{name}'" for name in fit_splits)
    return ShardmillError(
        f"The split {names} got no sample, so there are no statistics to normalise with. "
        "Give it a larger share, or take --statistics from an earlier dataset."
    )


def select_matching_schema(
    run: Run, selections: SelectionTable, rejection_log: RejectionLog
) -> tuple[SelectionTable, Signature]:
    """Keeps the samples that have the schema of `run.baseline`, or else the most common one."""
    if not selections:
        return selections, ()
    signature: Signature = ()
    reference: Key | str = "the dataset"
    schemas, signature_indices = selections.fields, selections.table["signature"]
    if (expected := run.baseline.get_required_fields(run.job)) is None:
        sample_counts = selections.count_samples_by("signature", len(schemas))
        counts = Counter(dict(zip(schemas, sample_counts, strict=True)))
        signature = schema.select_majority_schema(run.job, counts, run.given_shapes)
        expected = dict(signature)
        is_match = signature_indices == list(schemas).index(signature)
        file, path = selections[is_match.argmax()].partition.locations[0]
        reference = Key(file.key, path)
    else:
        mismatches = (schema.find_schema_mismatch(f, expected, reference) for f in schemas.values())
        is_match = np.array([not mismatch for mismatch in mismatches])[signature_indices]
    load_ids = lru_cache(maxsize=1)(run.checkpoints.require_value)
    for index in np.flatnonzero(~is_match):
        selection = selections[index]
        if mismatch := schema.find_schema_mismatch(selection.fields, expected, reference):
            keys = decode_sample_keys(selection.partition, selection.load_sample_ids(load_ids))
            rejection_log.add_entry(Rejected(keys, mismatch.reason, mismatch.detail))
        else:
            is_match[index] = True
    return selections[is_match], signature
