"""`shardmill.stream`: a recipe's samples straight from the source files, with no Beam and no output."""

import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np

from shardmill.core import columns
from shardmill.core.batch import Batch, Rejected
from shardmill.core.columns import Columns, count_samples_in_columns, make_contiguous, slice_chunks
from shardmill.core.errors import UsageError
from shardmill.core.features import Indices, take_samples
from shardmill.core.image_encoding import IMAGE_ENCODINGS
from shardmill.core.parallel import map_in_order
from shardmill.engine import schema
from shardmill.engine.given_statistics import load_given_statistics
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.plan.sharding import LARGE_PARTITION_BYTES
from shardmill.engine.rejection_log import SampleCounts
from shardmill.loaders.base import BaseLoader, choose_split
from shardmill.loaders.rank_assignment import RankAssignment
from shardmill.loaders.source_stream.split_index import Part, SplitIndex
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.loading import RecipeLike, coerce_recipe
from shardmill.steps.base import Outcome, require_features, run_steps
from shardmill.steps.masking import track_masks
from shardmill.steps.normalization import build_scaling_steps

_SHUFFLE_WINDOW_BYTES = 128 << 20


def stream(recipe: RecipeLike, split: str | None = None) -> "Stream":
    """Streams one split of a recipe. `split` is optional if there is only one."""
    job = compile_recipe(coerce_recipe(recipe)).validate_inputs()
    split = choose_split(split, job.splitter.names, "The recipe")
    if job.normalizer.features and job.normalizer.statistics is None:
        raise UsageError(
            "A stream computes no statistics. Convert once, and set the recipe's 'statistics' to "
            "that dataset."
        )
    if job.needs_all_samples:
        raise UsageError(
            "stratify and deduplicate compare all samples before the first is used, which a stream "
            "does not. Convert the recipe, and open the dataset."
        )
    if not job.sink.uses_schema:
        pipeline = job.run_options.pipeline
        raise UsageError(f"{pipeline} writes files of its own kind, and cannot be streamed.")
    return Stream(job, split)


class Stream(BaseLoader):
    """Opening reads each file's metadata, so that bad files are named before training starts and
    ranks get equal shares. `tally` counts what this process has rejected in its latest pass.
    """

    def __init__(self, job: JobSpec, split: str) -> None:
        self.job, self.split = job, split
        self._index = SplitIndex(job, split)
        self.tally, fields = self._index.sample_counts, self._index.fields
        self.statistics = load_given_statistics(job) or {}
        require_features(job.normalizer.features, fields, "normalize")
        shapes = {name: statistics.mean.shape for name, statistics in self.statistics.items()}
        schema.select_majority_schema(job, Counter([schema.get_signature(job, fields)]), shapes)
        self._scalings = build_scaling_steps(job.normalizer.features, fields, self.statistics)
        # A stream encodes nothing, and may not know the channel count that an image encoding needs.
        encodings = {k: v for k, v in job.sink.encodings.items() if v not in IMAGE_ENCODINGS}
        sink = job.sink.model_copy(update={"encodings": encodings})
        self.features = schema.build_features(replace(job, sink=sink), fields)
        self._kept_counts: Indices | None = None

    def __getstate__(self) -> bytes:
        """Loader workers that are not forked get a pickle, and a recipe may hold a lambda."""
        try:
            return pickle.dumps(vars(self))
        except (pickle.PicklingError, AttributeError):
            from shardmill.core.pickling import pickle_by_value

            return pickle_by_value(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def describe_order(self) -> NoReturn:
        raise UsageError(
            "A stream has no loader state, since it cannot seek to a sample. "
            "Convert the recipe, and resume the dataset."
        )

    def count_total(self, assignment: RankAssignment) -> int | None:
        if self._index.has_filters and not assignment.requires_equal_counts:
            return None
        return int(self._count_part_samples(assignment).sum())

    def read_chunks(self, assignment: RankAssignment) -> Iterator[Columns]:
        if assignment.seed is None:
            assignment = replace(assignment, seed=self.job.sharding_policy.shuffle_seed)
        parts = self._assign_parts(assignment)
        generator = assignment.create_local_generator(assignment.rank, assignment.worker_index)
        if assignment.seed is not None:
            parts = [parts[index] for index in generator.permutation(len(parts))]
        chunks = self._read_parts(parts, assignment)
        if assignment.requires_equal_counts:
            chunks = self._fill_chunks(chunks, sum(part.stop - part.start for part in parts))
        yield from chunks if assignment.seed is None else _shuffle_chunks(chunks, generator)

    def _count_part_samples(self, assignment: RankAssignment) -> Indices:
        """Counting after the filters reads all inputs, so it is done only if required."""
        if not (assignment.requires_equal_counts and self._index.has_filters):
            return np.array([part.stop for part in self._index.parts], np.int64)
        if self._kept_counts is None:
            self._kept_counts = self._index.count_kept_samples(assignment.get_thread_count())
        return self._kept_counts

    def _assign_parts(self, assignment: RankAssignment) -> list[Part]:
        parts, counts = self._index.parts, self._count_part_samples(assignment)
        if assignment.seed is not None:
            order = assignment.create_shared_generator().permutation(len(parts))
            parts, counts = [parts[index] for index in order], counts[order]
        starts, stops = assignment.get_run_ranges(counts)
        ranges = zip(parts, starts.tolist(), stops.tolist(), strict=True)
        return [Part(part.entry, start, stop) for part, start, stop in ranges if start < stop]

    def _read_parts(self, parts: list[Part], assignment: RankAssignment) -> Iterator[Columns]:
        """If the ranges count samples after the filters, reads whole entries and slices the result."""
        self.tally = sample_counts = SampleCounts.sum_all([self._index.sample_counts])

        def count_rejections(outcomes: Iterable[Outcome]) -> Iterator[Columns]:
            for outcome in outcomes:
                if isinstance(outcome, Batch):
                    yield outcome.arrays
                else:
                    sample_counts.add_entry(outcome)
                    self._index.validate_invalid_count(sample_counts)

        after_filters = assignment.requires_equal_counts and self._index.has_filters
        to_read = [Part(part.entry, 0, sys.maxsize) for part in parts] if after_filters else parts
        loaded = map_in_order(self._prefetch_part, to_read, assignment.get_thread_count())
        for chunks, (_, start, stop) in zip(map(count_rejections, loaded), parts, strict=True):
            yield from slice_chunks(chunks, start, stop) if after_filters else chunks

    def _fill_chunks(self, chunks: Iterable[Columns], missing_count: int) -> Iterator[Columns]:
        """Replaces samples that proved invalid with the stream's first, to keep a rank's count."""
        for chunk in chunks:
            missing_count -= count_samples_in_columns(chunk)
            yield chunk
        while (previous_count := missing_count) > 0:
            for outcome in itertools.chain.from_iterable(map(self._read_part, self._index.parts)):
                if isinstance(outcome, Batch):
                    yield from slice_chunks([outcome.arrays], 0, missing_count)
                    if (missing_count := missing_count - len(outcome)) <= 0:
                        return
            if missing_count == previous_count:
                return

    def _prefetch_part(self, part: Part) -> Iterable[Outcome]:
        """A partition that is too large for memory is read lazily by the consumer."""
        partition = part.entry.partition
        is_large = len(partition) > 1 and partition.nbytes > LARGE_PARTITION_BYTES
        return self._read_part(part) if is_large else list(self._read_part(part))

    def _read_part(self, part: Part) -> Iterator[Outcome]:
        steps = track_masks(self.job.steps, normalized=bool(self.job.normalizer.features))
        for outcome in self._index.read_part(part, steps):
            if not isinstance(outcome, Batch):
                yield outcome
                continue
            for batch in schema.split_by_signature(self.job, outcome) if len(outcome) else ():
                actual, expected = schema.get_batch_schema(batch), self._index.fields
                if error := schema.find_schema_mismatch(actual, expected, "the first samples"):
                    yield Rejected(batch.keys, error.reason, error.detail)
                else:
                    yield from map(self._make_writable, run_steps(self._scalings, batch))

    def _make_writable(self, outcome: Outcome) -> Outcome:
        """Returns columns like those of a dataset: writable, and lists if the shape varies."""
        if not isinstance(outcome, Batch):
            return outcome
        arrays = {
            name: make_contiguous(list(column) if self.features[name].varies else column)
            for name, column in outcome.arrays.items()
        }
        return Batch(arrays, outcome.keys)


def _shuffle_chunks(chunks: Iterable[Columns], generator: np.random.Generator) -> Iterator[Columns]:
    def shuffle_window(window: list[Columns]) -> list[Columns]:
        order = generator.permutation(count := sum(map(count_samples_in_columns, window)))
        if count == len(window):  # Large samples come one by one, and need not be copied.
            return [window[index] for index in order]
        (merged,) = columns.rebatch_chunks(window, count)
        return [{name: take_samples(column, order) for name, column in merged.items()}]

    window: list[Columns] = []
    nbytes = 0
    for chunk in chunks:
        window.append(chunk)
        nbytes += sum(map(columns.get_column_size_bytes, chunk.values()))
        if nbytes >= _SHUFFLE_WINDOW_BYTES:
            yield from shuffle_window(window)
            window, nbytes = [], 0
    yield from shuffle_window(window)
