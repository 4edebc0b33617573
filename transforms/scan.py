"""Beam wiring of the scan stage."""

from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList

from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import ScanTask
from shardmill.runners.tasks import merge_surveys, run_scan_task, run_survey_task
from shardmill.transforms.normalize import StatisticsFn
from shardmill.transforms.parallel_map import (
    ParallelMap,
    define_transform,
)


@define_transform
def ScanPartitions(tasks: beam.PCollection, job: JobSpec, run: beam.PCollection) -> Any:
    """From `ScanTask`s to `ScanResult`s and keyed `Statistics`. No sample data leaves.

    A retry rewrites the task's checkpoints with the same content.
    """
    boundaries: Any = []
    if job.splitter.needs_boundaries:
        extents = AsList(tasks | "Measure" >> beam.FlatMap(ScanTask.list_extents))
        finder = beam.FlatMap(lambda run, items: run.job.splitter.find_boundaries(items), extents)
        boundaries = AsList(run | "FindBorders" >> finder)
    if job.needs_survey:
        surveys = tasks | "Survey" >> ParallelMap(run_survey_task, AsList(run), boundaries)
        run = run | "MergeSurveys" >> ParallelMap(merge_surveys, AsList(surveys), reshuffle=False)
    scanner = ParallelMap(run_scan_task, AsList(run), boundaries, tags=("scanned", "moments"))
    outputs = tasks | "Read" >> scanner
    return outputs.scanned, outputs.moments | "Statistics" >> beam.CombinePerKey(StatisticsFn())
