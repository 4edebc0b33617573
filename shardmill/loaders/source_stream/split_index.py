"""Selects and counts the samples of a stream's split, before the first one is read."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Field, Indices
from shardmill.core.parallel import map_in_order
from shardmill.core.units import format_count
from shardmill.engine import schema
from shardmill.engine.inventory import InventoryEntry, build_inventory
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.reading import read_partition
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.schema import Fields
from shardmill.sources.base import Partition
from shardmill.steps.base import Outcome, Step, get_output_names
from shardmill.steps.masking import track_masks
from shardmill.steps.user_functions import Map, MapBatch

_PROBED_SAMPLES = 16


class Part(NamedTuple):
    """The range from `start` to `stop` of those samples of `entry` that may belong to the split."""

    entry: InventoryEntry
    start: int
    stop: int


class SplitIndex:
    """The `parts` of one split, their `fields`, and the `sample_counts` of the rejected samples."""

    def __init__(self, job: JobSpec, split: str) -> None:
        self.job, self._split_index = job, job.splitter.names.index(split)
        # The steps up to the last that may drop valid samples or add samples.
        self._counting_steps = steps = list(job.steps)
        if not job.splitter.output_feature:
            while steps and (not steps[-1].can_filter or type(steps[-1]) in (Map, MapBatch)):
                steps.pop()
        self.has_filters = bool(job.splitter.output_feature or steps)
        """Whether the number of valid samples in the split depends on their values."""
        self._inventory = build_inventory(job, split_index=self._split_index)
        self.sample_counts = SampleCounts(found=self._inventory.count_samples())
        entries = self._inventory.iterate_entries(self.sample_counts)
        parts = [Part(e, 0, count) for e in entries if (count := len(self._list_sample_indices(e)))]
        self.fields = self._select_schema(parts, split)
        self.parts = []
        for part in parts:
            fields = self._get_complete_fields(part)
            if fields and (error := schema.find_schema_mismatch(fields, self.fields, "most files")):
                keys = part.entry.partition.get_keys(self._list_sample_indices(part.entry))
                self.sample_counts.add_entry(Rejected(keys, error.reason, error.detail))
            else:
                self.parts.append(part)
        self.validate_invalid_count(self.sample_counts)

    def read_part(
        self, part: Part, steps: Sequence[Step], features: Collection[str] | None = None
    ) -> Iterator[Outcome]:
        """Yields the outcomes of `steps`. Batches hold only samples of the split."""
        entry, source = part.entry, self._inventory.source
        indices = self._list_sample_indices(entry)[part.start : part.stop]
        for outcome in read_partition(source, entry.partition, indices, steps, features):
            if not (isinstance(outcome, Batch) and self.job.splitter.output_feature):
                yield outcome
                continue
            splits = self._inventory.assign_splits(entry, outcome)
            if len(unassigned := np.flatnonzero(splits < 0)):
                yield from self.job.splitter.reject_samples(outcome.take(unassigned))
            if len(selected := np.flatnonzero(splits == self._split_index)):
                yield outcome.take(selected)

    def count_kept_samples(self, thread_count: int) -> Indices:
        """Returns the sample count of each part after the filters. Reads only what those need."""
        steps = self._counting_steps
        reads_all = any(step.reads is None for step in steps)
        names = {self.job.splitter.output_feature, *(n for step in steps for n in step.reads or ())}

        def count_part(part: Part) -> tuple[int, SampleCounts]:
            features = None if reads_all else [n for n in part.entry.partition.fields if n in names]
            kept_count, rejections = 0, SampleCounts()
            for outcome in self.read_part(part, steps, features):
                if isinstance(outcome, Batch):
                    kept_count += len(outcome)
                else:
                    rejections.add_entry(outcome)
            return kept_count, rejections

        # A part with no valid sample is never read again, so `max_invalid` is checked here too.
        counts, total = [], self.sample_counts
        for kept_count, rejections in map_in_order(count_part, self.parts, thread_count):
            counts.append(kept_count)
            self.validate_invalid_count(total := SampleCounts.sum_all([total, rejections]))
        return np.array(counts, np.int64)

    def validate_invalid_count(self, counts: SampleCounts) -> None:
        invalid_count = counts.invalid.total()
        if invalid_count > (limit := self.job.run_options.get_max_invalid_count(counts.found)):
            problems = "".join(f"  {line}\n" for line in counts.format_problems())
            raise ShardmillError(
                f"Of {format_count(counts.found, 'sample')}, {invalid_count:,} so far cannot be "
                f"used, and the recipe's max_invalid allows {limit:,}.\n{problems}"
                "Repair or remove the files, or raise it."
            )

    def _list_sample_indices(self, entry: InventoryEntry) -> Indices:
        """If keys determine the split, omits the samples of other splits, which are then not read."""
        indices = entry.partition.get_sample_indices()
        if self.job.splitter.output_feature:
            return indices
        batch = Batch({}, entry.partition.get_keys(indices))
        return indices.compress(self._inventory.assign_splits(entry, batch) == self._split_index)

    def _get_complete_fields(self, part: Part) -> Fields | None:
        """Returns None if a field is known only after reading."""
        names = get_output_names(self.job.steps, part.entry.partition.fields)
        return part.entry.fields if set(part.entry.fields) == names else None

    def _select_schema(self, parts: Sequence[Part], split: str) -> Fields:
        known = list(map(self._get_complete_fields, parts))
        unknown = [p.entry.partition for p, fields in zip(parts, known, strict=True) if not fields]
        schemas = [*filter(None, known), *self._probe_schemas(unknown)]
        if not schemas:
            self.validate_invalid_count(self.sample_counts)
            raise ShardmillError(f"The split '{split}' has no sample to stream.")
        signatures = [schema.get_signature(self.job, fields) for fields in schemas]
        majority = schema.select_majority_schema(self.job, Counter(signatures), None)
        return reduce(schema.merge_schemas, compress(schemas, map(majority.__eq__, signatures)))

    def _probe_schemas(self, partitions: Sequence[Partition]) -> Iterator[Fields]:
        """Reads the first samples of each source schema. Axes vary if those of the source do."""
        probed_keys: list[object] = []
        source, count = self._inventory.source, 0
        for partition in partitions:
            key, fields = (partition.fields, partition.opaque_features), None
            if count >= _PROBED_SAMPLES and key in probed_keys:
                continue
            steps = track_masks(self.job.steps, normalized=False)
            for outcome in read_partition(source, partition, partition.get_sample_indices(), steps):
                if isinstance(outcome, Batch):
                    fields, count = schema.get_batch_schema(outcome), count + len(outcome)
                    for name in fields.keys() & partition.fields.keys():
                        if partition.fields[name].varies and not self.job.run_options.fixed_shapes:
                            dtype, rank = fields[name].dtype, len(fields[name].shape)
                            fields[name] = Field(dtype, (None,) * rank)
                    yield fields
                    if count >= _PROBED_SAMPLES:
                        break
            if fields:
                probed_keys.append(key)
