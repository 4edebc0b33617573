"""Beam wiring of the plan stage."""

from collections.abc import Iterable
from typing import NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsIter

from shardmill.runners.tasks import run_plan_task
from shardmill.transforms.parallel_map import ParallelMap, define_transform


class Plans(NamedTuple):
    outline: beam.PCollection
    """One `Plan`, without its shards and spill tasks."""
    shards: beam.PCollection
    spill_tasks: beam.PCollection


@define_transform
def PlanShards(run: beam.PCollection, scans: Iterable[beam.PCollection]) -> Plans:
    """Plans the outputs of `ScanPartitions` on one worker. A retry loads the plan that was saved."""
    planner = ParallelMap(run_plan_task, *map(AsIter, scans), tags=Plans._fields, reshuffle=False)
    return Plans(*(run | "Plan" >> planner))
