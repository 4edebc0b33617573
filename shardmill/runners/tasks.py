"""The functions that the graph of a conversion runs on workers.

Local workers start before Beam is imported, and never import it. So this module must not either.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from shardmill.core.batch import InputFile
from shardmill.core.task_context import TaskContext
from shardmill.dataset.manifest import Manifest, find_manifest
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.lease import LeasedJob
from shardmill.engine.match.partitioning import FileGroup, ScanTask, partition_file_group
from shardmill.engine.plan.sharding import ShardPlan, SpillTask
from shardmill.engine.plan.stage import KeyedStatistics, Plan, make_plan
from shardmill.engine.publish.stage import publish_dataset
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.scan.stage import Scanner, ScanResult
from shardmill.engine.splitters import Boundary
from shardmill.engine.startup import begin_run, get_root
from shardmill.engine.survey.stage import TaskSurvey, save_survey, survey_task
from shardmill.engine.write.encoding import spill_records
from shardmill.engine.write.spill import MergeTask, SpillResult, merge_pieces
from shardmill.engine.write.stage import ShardJob
from shardmill.runners.executors import ProcessExecutor
from shardmill.sources.base import FileRange
from shardmill.verification.version_1 import validate_version_1


@dataclass(frozen=True)
class Tagged:
    """An element for an output of `ParallelMap` other than the main one."""

    tag: str
    value: Any


def prefetch_tasks(job: JobSpec, executor: ProcessExecutor) -> None:
    """Starts the match and scan tasks of `job`, until the graph runs and takes them over."""

    def run_stage(function: Any, elements: list[Any], *side_inputs: Any) -> list[Any]:
        futures = executor.prefetch_elements(function, elements, side_inputs)
        return [output for future in futures for output in future.result()]

    with suppress(CancelledError):
        if not (outputs := run_stage(run_begin_task, [b""], job)):
            return
        run, *outputs = outputs
        tasks = []
        while groups := [output.value for output in outputs if isinstance(output, Tagged)]:
            if isinstance(job.source, BoundarySearcher) and groups[0].file_range:
                return
            outputs = run_stage(run_partition_task, groups, [run])
            tasks += [output for output in outputs if isinstance(output, ScanTask)]
        if not (job.splitter.needs_boundaries or job.needs_survey):
            executor.prefetch_elements(run_scan_task, tasks, ([run], []))


def run_begin_task(_: bytes, context: TaskContext, job: JobSpec) -> Iterator[Any]:
    started = begin_run(job)
    if not job.run_options.overwrite and (manifest := find_manifest(job.output)):
        validate_version_1(job.output, manifest, job, get_root(job, manifest))
    if started:
        run, groups = started
        context.report_progress("match", total=sum(len(group.files) for group in groups))
        yield run
        yield from (Tagged("file_groups", group) for group in groups)


def run_partition_task(group: FileGroup, context: TaskContext, runs: list[Run]) -> Iterator[Any]:
    with _guard_task(runs[0]):
        results = list(partition_file_group(runs[0].source, group))
    for result in results:
        if isinstance(result, ScanTask):
            context.report_progress("scan", total=sum(map(len, result.partitions)))
            yield result
        else:
            yield Tagged("file_ranges", result)
    context.report_progress("match", 0 if group.file_range else len(group.files))


@runtime_checkable
class BoundarySearcher(Protocol):
    """Finds the record boundaries of large files in parallel. The results are only hints."""

    def list_search_ranges(self, file: InputFile) -> Iterable[range]: ...

    def search_boundaries(self, file: InputFile, byte_range: range) -> Sequence[Any]: ...


@dataclass(frozen=True)
class SearchTask:
    order: tuple[int, ...]
    group: FileGroup
    byte_range: range


def run_search_task(source: BoundarySearcher, task: SearchTask, _: TaskContext) -> list[FileGroup]:
    results = source.search_boundaries(task.group.files[0], task.byte_range)
    return [replace(task.group, file_range=FileRange(results))]


def run_survey_task(
    task: ScanTask, _: TaskContext, runs: list[Run], boundaries: list[Boundary]
) -> list[TaskSurvey]:
    with _guard_task(runs[0]):
        return [survey_task(runs[0], task, boundaries)]


def merge_surveys(run: Run, _: TaskContext, surveys: list[TaskSurvey]) -> list[Run]:
    """Outputs `run` once the survey is saved, so that the scan waits for it."""
    with run.lease.guard_task():
        save_survey(run, surveys)
    return [run]


def run_scan_task(
    task: ScanTask, context: TaskContext, runs: list[Run], boundaries: list[Boundary]
) -> Iterator[Any]:
    scanner = Scanner(runs[0], task, boundaries)
    with _guard_task(runs[0]):
        scanned = scanner.scan_task(context)
    increment_sample_counters(scanned.sample_counts)
    yield scanned
    yield from (Tagged("moments", keyed) for keyed in scanner.list_moments())


def run_plan_task(
    run: Run, context: TaskContext, scan_results: Iterable[ScanResult], statistics: KeyedStatistics
) -> Iterator[Any]:
    with _guard_task(run):
        plan = make_plan(run, scan_results, statistics)
    context.report_progress("stage", total=sum(task.size for task in plan.spill_tasks))
    context.report_progress("write", total=sum(shard.size for shard in plan.shards))
    yield replace(plan, shards=[], spill_tasks=[])
    yield from (Tagged("shards", shard) for shard in plan.shards)
    yield from (Tagged("spill_tasks", task) for task in plan.spill_tasks)


def run_spill_task(
    task: SpillTask, context: TaskContext, runs: list[Run], plans: list[Plan]
) -> list[SpillResult]:
    assert plans[0].write_spec is not None
    with _guard_task(runs[0]):
        result = spill_records(runs[0], plans[0].write_spec, task, context)
    increment_sample_counters(result.sample_counts)
    return [result]


def run_merge_task(
    task: MergeTask, _: TaskContext, runs: list[Run], plans: list[Plan]
) -> list[SpillResult]:
    assert plans[0].write_spec is not None
    with _guard_task(runs[0]):
        return [merge_pieces(runs[0], plans[0].write_spec.slots, task)]


def run_shard_task(template: ShardJob, plan: ShardPlan, context: TaskContext) -> str:
    return run_write_task(replace(template, plan=plan), context)


def run_write_task(job: ShardJob, context: TaskContext) -> str:
    with _guard_task(job.run):
        checkpoint, result = job.write(context)
    increment_counter("written", result.records)
    increment_counter("shards", 1)
    increment_sample_counters(result.sample_counts)
    return checkpoint


def run_publish_task(run: Run, _: TaskContext, plans: list[Plan], *writes: Any) -> list[Manifest]:
    with _guard_task(run):
        return [publish_dataset(run, plans[0].sample_counts, plans[0].write_spec, *writes)]


def _guard_task(run: Run | JobSpec) -> AbstractContextManager[None]:
    """`ReadSamples` and `--preflight` partition files without a lease."""
    job = run.job if isinstance(run, Run) else run
    return job.lease.guard_task() if isinstance(job, LeasedJob) else nullcontext()


def increment_counter(name: str, amount: int) -> None:
    """Does nothing in a local worker, since only a process that Beam runs in has counters."""
    if amount and (metrics := sys.modules.get("apache_beam.metrics")):
        metrics.Metrics.counter("shardmill", name).inc(amount)


def increment_sample_counters(sample_counts: SampleCounts) -> None:
    increment_counter("found", sample_counts.found)
    increment_counter("filtered", sample_counts.filtered.total())
    increment_counter("invalid", sample_counts.invalid.total())
