"""Write: each shard plan becomes a file, through Beam's own write path."""

import heapq
from collections.abc import Iterable
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.io import iobase
from apache_beam.pvalue import AsList

from shardmill.engine.plan.sharding import ShardPlan
from shardmill.engine.plan.stage import Plan
from shardmill.engine.run import Run
from shardmill.engine.write.spill import SpillResult
from shardmill.engine.write.stage import ShardJob
from shardmill.runners.executors import LocalExecutor, ProcessExecutor
from shardmill.runners.tasks import run_shard_task, run_write_task
from shardmill.transforms.parallel_map import (
    ReshuffleTasks,
    define_transform,
    get_context,
    get_executor,
)
from shardmill.transforms.plan import Plans

_MAX_IMBALANCE = 1.03
"""How far the bytes of one worker's whole shards may exceed an equal share."""


@define_transform
def WriteShards(run: beam.PCollection, plans: Plans, spills: beam.PCollection) -> beam.PCollection:
    """Outputs the shards' checkpoint names. A retry keeps the finished files."""
    side_inputs = AsList(run), AsList(plans.outline), AsList(spills)
    executor = get_executor(run.pipeline)
    shards = plans.shards if executor else plans.shards | ReshuffleTasks()
    jobs = shards | "CreateJobs" >> beam.Map(_create_job, *side_inputs)
    return jobs | WritePlannedTFRecords(executor)


class WritePlannedTFRecords(beam.io.WriteToTFRecord):
    """From `ShardJob`s to the names of their checkpoints. One element is one whole file, so the order
    of its records depends on nothing that a runner does."""

    def __init__(self, executor: LocalExecutor | None = None) -> None:
        beam.PTransform.__init__(self)
        self._sink = _PlannedSink(executor)


class _PlannedSink(iobase.Sink):
    """The shards get their names when the dataset is published, so there is nothing to finalise."""

    skip_if_empty = True

    def __init__(self, executor: LocalExecutor | None) -> None:
        self._executor = executor

    def initialize_write(self) -> None:
        pass

    def open_writer(self, init_result: None, uid: str) -> iobase.Writer:
        return _PlannedWriter(self._executor)

    def pre_finalize(self, init_result: None, writer_results: Iterable[list[str]]) -> None:
        pass

    def finalize_write(self, _: None, writer_results: Iterable[list[str]], __: Any) -> list[str]:
        return [name for checkpoint_names in writer_results for name in checkpoint_names]


class _PlannedWriter(iobase.Writer):
    """Writes one shard or, for local worker processes, collects all until their sizes are known."""

    def __init__(self, executor: LocalExecutor | None) -> None:
        self._executor = executor
        self._jobs: list[ShardJob] = []

    def write(self, job: ShardJob) -> None:
        self._jobs.append(job)

    def at_capacity(self) -> bool:
        return not isinstance(self._executor, ProcessExecutor)

    def close(self) -> list[str]:
        if isinstance(self._executor, ProcessExecutor):
            return _submit_jobs(self._executor, self._jobs)
        return [run_write_task(job, get_context(self._executor)) for job in self._jobs]


def _submit_jobs(executor: ProcessExecutor, jobs: list[ShardJob]) -> list[str]:
    """A worker writes a whole shard, largest first. A shard that would leave other workers idle is
    written by a thread of the launcher, which submits its blocks."""
    submit = executor.create_submitter(partial(run_shard_task, jobs[0]))
    sizes = [sum(part.nbytes for part in job.plan.parts) for job in jobs]
    loads, futures, split_jobs = [0] * executor.worker_count, [], []
    max_load = _MAX_IMBALANCE * sum(sizes) / len(loads)
    for size, job in sorted(zip(sizes, jobs, strict=True), key=lambda entry: -entry[0]):
        if loads[0] + size <= max_load:
            heapq.heapreplace(loads, loads[0] + size)
            futures.append(submit(job.plan))
        else:
            split_jobs.append(job)
    futures += [executor.submit_in_launcher(run_write_task, job) for job in split_jobs]
    return [future.result() for future in futures]


def _create_job(
    shard: ShardPlan, runs: list[Run], plans: list[Plan], spill_results: list[SpillResult]
) -> ShardJob:
    assert plans[0].write_spec is not None
    return ShardJob(runs[0], plans[0].write_spec, shard, spill_results)
