"""The match stage: expands globs to files, and divides the files into partitions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList

from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import FileGroup
from shardmill.runners.tasks import (
    BoundarySearcher,
    SearchTask,
    run_begin_task,
    run_partition_task,
    run_search_task,
)
from shardmill.sources.base import FileRange, Source
from shardmill.transforms.parallel_map import GroupByOrder, ParallelMap, define_transform


@define_transform
def MatchFiles(start: beam.pvalue.PBegin, job: JobSpec) -> tuple[beam.PCollection, ...]:
    """Outputs one `Run`, or none if the dataset is finished already, and its `ScanTask`s.

    Globs expand on a worker, so the graph is small. A retry lists the files again.
    """
    begin = ParallelMap(run_begin_task, job, tags=("run", "file_groups"), reshuffle=False)
    started = start | beam.Impulse() | "Begin" >> begin
    return started.run, started.file_groups | PartitionFiles(started.run, job.source)


@define_transform
def PartitionFiles(groups: beam.PCollection, run: beam.PCollection, source: Source) -> Any:
    """From `FileGroup`s to `ScanTask`s, in two rounds that read only metadata and can be retried.

    The first lists file ranges, and partitions each file that has only one. The second partitions
    the other ranges. If `source` is a `BoundarySearcher`, its search runs between the two.
    """
    first_round = ParallelMap(run_partition_task, AsList(run), tags=("tasks", "file_ranges"))
    files = groups | "ListFileRanges" >> first_round
    file_ranges, reshuffle = files.file_ranges, True
    if isinstance(source, BoundarySearcher):
        file_ranges, reshuffle = file_ranges | SearchBoundaries(source), False
    second_round = ParallelMap(run_partition_task, AsList(run), reshuffle=reshuffle)
    return (files.tasks, file_ranges | "ListPartitions" >> second_round) | beam.Flatten()


@define_transform
def SearchBoundaries(groups: beam.PCollection, source: BoundarySearcher) -> beam.PCollection:
    """From `FileGroup`s to copies whose `file_range.detail` is the search results of their file.

    A retry searches one byte range again.
    """
    tasks = groups | "ListRanges" >> beam.FlatMap(_list_search_tasks, source)
    results = tasks | "Search" >> ParallelMap(partial(run_search_task, source))
    return results | GroupByOrder() | "Merge" >> beam.Map(_merge_search_results)


def _list_search_tasks(group: FileGroup, source: BoundarySearcher) -> Iterator[SearchTask]:
    for byte_range in source.list_search_ranges(group.files[0]):
        yield SearchTask((*group.order, byte_range.start), group, byte_range)


def _merge_search_results(copies: Any) -> FileGroup:
    groups: list[FileGroup] = list(copies)
    results = [result for group in groups if group.file_range for result in group.file_range.detail]
    return replace(groups[0], file_range=FileRange(results))
