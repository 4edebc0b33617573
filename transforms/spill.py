"""Beam wiring of the spill tasks and their merge rounds."""

from collections.abc import Iterator

import apache_beam as beam
from apache_beam.pvalue import AsList

from shardmill.engine.job_spec import JobSpec
from shardmill.engine.plan.sharding import MAX_MERGE_ROUNDS
from shardmill.engine.plan.stage import Plan
from shardmill.engine.write.spill import MergeTask, SpillResult, plan_merges
from shardmill.runners.tasks import run_merge_task, run_spill_task
from shardmill.transforms.parallel_map import (
    ParallelMap,
    define_transform,
)
from shardmill.transforms.plan import Plans


@define_transform
def SpillRecords(run: beam.PCollection, job: JobSpec, plans: Plans) -> beam.PCollection:
    """Outputs the `SpillResult`s of all rounds. A retry keeps the finished files."""
    side_inputs = AsList(run), AsList(plans.outline)
    rounds = [plans.spill_tasks | "Spill" >> ParallelMap(run_spill_task, *side_inputs)]
    if job.sharding_policy.shuffle_seed is None:
        return rounds[0]
    for index in range(MAX_MERGE_ROUNDS):
        planner = beam.FlatMap(_plan_merges, AsList(rounds[-1]), index)
        tasks = plans.outline | f"PlanMerge{index}" >> planner
        rounds.append(tasks | f"Merge{index}" >> ParallelMap(run_merge_task, *side_inputs))
    return rounds | beam.Flatten()


def _plan_merges(plan: Plan, results: list[SpillResult], round_index: int) -> Iterator[MergeTask]:
    if plan.write_spec:
        yield from plan_merges(plan.write_spec.slots, results, round_index)
