"""Transforms that read and filter samples in custom pipelines. The element is a `Batch` of samples."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import apache_beam as beam
from apache_beam.pvalue import AsList, TaggedOutput

from shardmill.core.batch import Batch, Note
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.pickling import ByValue
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import ScanTask
from shardmill.engine.reading import read_partition
from shardmill.engine.source_resolution import open_inputs
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.loading import coerce_recipe
from shardmill.runners.tasks import increment_counter
from shardmill.sources.base import Partition
from shardmill.sources.layout import Layout
from shardmill.steps.base import Outcome, Step, run_steps
from shardmill.steps.masking import track_masks
from shardmill.transforms.match import PartitionFiles
from shardmill.transforms.parallel_map import ReshuffleTasks


class Samples(NamedTuple):
    kept: beam.PCollection
    rejected: beam.PCollection
    """`Rejected` elements: sample keys with a reason."""


def drop_empty_batches(batches: beam.PCollection) -> beam.PCollection:
    """A user's own filter may leave a batch empty, and then it has no keys, dtypes or shapes."""
    return batches | "DropEmpty" >> beam.Filter(len)


class RejectingTransform(beam.PTransform):
    """An invalid sample fails the pipeline, unless `with_rejections` is used."""

    _emits_rejections = False

    def with_rejections(self) -> Self:
        """Makes the output `Samples`, so that you can account for what was not kept."""
        transform = copy.copy(self)
        transform._emits_rejections = True
        return transform

    def route_outcomes(self, elements: beam.PCollection, function: Any, *side_inputs: Any) -> Any:
        router = beam.ParDo(_RouteFn(ByValue(function), self._emits_rejections), *side_inputs)
        routed = elements | router.with_outputs("rejected", main="kept")
        return Samples(routed.kept, routed.rejected) if self._emits_rejections else routed.kept


class _RouteFn(beam.DoFn):
    def __init__(self, function: Any, emits_rejections: bool) -> None:
        self._function, self._emits_rejections = function, emits_rejections
        self._logged_notes: set[str] = set()

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        for outcome in self._function(element, *side_inputs):
            if isinstance(outcome, Batch):
                yield outcome
            elif isinstance(outcome, Note):
                if outcome.text not in self._logged_notes:
                    self._logged_notes.add(outcome.text)
                    logging.getLogger("shardmill").warning("%s", outcome.text)
            elif outcome.invalid and not self._emits_rejections:
                raise ShardmillError(
                    f"{outcome.keys[0]}: {outcome.detail.rstrip('.')}. "
                    "To set such samples aside, use the transform's with_rejections()."
                )
            else:
                increment_counter("invalid" if outcome.invalid else "filtered", len(outcome.keys))
                yield TaggedOutput("rejected", outcome)


class ReadSamples(RejectingTransform):
    """From the start of a pipeline to `Batch`es. `layout` takes a recipe's keys about inputs, such
    as `sample` and `features`. Globs expand on a worker, and a retry reads a few partitions again."""

    def __init__(self, input: str | Iterable[str], **layout: Any) -> None:
        super().__init__()
        if unknown := layout.keys() - {*Layout.model_fields, "root", "source", "limit"}:
            raise UsageError(f"ReadSamples does not take '{min(unknown)}'.")
        self._job = compile_recipe(coerce_recipe({"input": input, **layout})).validate_inputs()

    def expand(self, start: beam.pvalue.PBegin) -> Any:
        matcher = beam.FlatMap(_match_files, self._job).with_outputs("file_groups", main="opened")
        matched = start | beam.Impulse() | "Match" >> matcher
        tasks = matched.file_groups | PartitionFiles(matched.opened, self._job.source)
        return self.route_outcomes(tasks | ReshuffleTasks(), _read_task, AsList(matched.opened))


def _match_files(_: bytes, job: JobSpec) -> Iterator[Any]:
    source, groups = open_inputs(job)
    yield replace(job, source=source)
    yield from (TaggedOutput("file_groups", group) for group in groups)


def _read_task(task: ScanTask, jobs: list[JobSpec]) -> Iterator[Outcome]:
    for item in task.items:
        if isinstance(item, Partition):
            yield from read_partition(jobs[0].source, item, item.get_sample_indices(), ())
        else:
            yield item


class ApplySteps(RejectingTransform):
    """From `Batch`es to `Batch`es, through steps such as `MinNonzero`, `Cast` and `Map`."""

    def __init__(self, *steps: Step) -> None:
        super().__init__()
        self._steps = coerce_recipe({"steps": steps}).steps

    def expand(self, batches: beam.PCollection) -> Any:
        steps = track_masks(self._steps, normalized=True)
        return self.route_outcomes(drop_empty_batches(batches), partial(run_steps, steps))


class FilterSamples(ApplySteps):
    """An alias of `ApplySteps` for filters such as `MinNonzero` and `Finite`."""
