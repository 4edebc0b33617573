"""Lists a job's partitions, with their schemas and splits, from file metadata alone.

A conversion runs the same functions as distributed stages.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import Invalid
from shardmill.core.features import Indices
from shardmill.engine import schema
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import (
    FileGroup,
    ScanTask,
    count_item_samples,
    limit_samples,
    merge_small_partitions,
    partition_files,
)
from shardmill.engine.reading import read_partition
from shardmill.engine.rejection_log import RejectionLog, SampleCounts
from shardmill.engine.schema import Fields
from shardmill.engine.source_resolution import open_inputs
from shardmill.engine.splitters import Boundary
from shardmill.engine.splitters import InventoryEntry as InventoryEntry
from shardmill.sources.base import Partition, Source
from shardmill.steps.base import get_output_names, get_required_names
from shardmill.steps.masking import track_masks


@dataclass(frozen=True)
class Inventory:
    job: JobSpec
    source: Source
    tasks: Sequence[ScanTask]
    boundaries: Sequence[Boundary]

    def iterate_entries(self, log: RejectionLog | SampleCounts) -> Iterator[InventoryEntry]:
        """Yields the partitions whose schema the steps accept, and adds all other items to `log`."""
        source, boundaries = self.source, self.boundaries
        cached_key: object = None
        fields: Fields = {}
        for task in self.tasks:
            for item in task.items:
                if not isinstance(item, Partition):
                    log.add_entry(item)
            for index, partition in enumerate(task.partitions):
                try:
                    if (key := (partition.fields, partition.opaque_features)) != cached_key:
                        is_known = get_output_names(self.job.steps, partition.fields) is not None
                        fields = schema.infer_output_schema(self.job, partition) if is_known else {}
                        cached_key = key
                except Invalid as error:
                    keys = partition.get_keys(partition.get_sample_indices())
                    log.add_entry(Rejected(keys, error.reason, error.detail))
                else:
                    order, split = (*task.order, index), task.split
                    yield InventoryEntry(partition, order, split, fields, source, boundaries)

    def read_batches(self, entry: InventoryEntry, names: Collection[str] | None) -> Iterator[Batch]:
        """Yields the samples that pass the steps, with at least the output features in `names`."""
        steps, partition, features = self.job.steps, entry.partition, None
        if names is not None and get_output_names(steps, partition.fields) is not None:
            required = get_required_names(steps, names) | partition.opaque_features
            features = required & partition.fields.keys()
        steps = track_masks(steps, partial=features is not None, normalized=False)
        indices = partition.get_sample_indices()
        outcomes = read_partition(self.source, partition, indices, steps, features)
        return (outcome for outcome in outcomes if isinstance(outcome, Batch))

    def count_samples(self) -> int:
        """Includes the rejected samples."""
        return sum(count_item_samples(item) for task in self.tasks for item in task.items)

    def assign_splits(self, entry: InventoryEntry, batch: Batch) -> Indices:
        """Returns the split index of each sample of `batch`, which comes from `entry`."""
        return np.broadcast_to(self.job.splitter.assign_samples(batch, entry), len(batch))


def _partition_serially(source: Source, file_groups: Sequence[FileGroup]) -> Iterator[ScanTask]:
    for group in file_groups:
        items = partition_files(source, group.files)
        merged = merge_small_partitions(limit_samples(items, group.limit) if group.limit else items)
        scan_items = [item for item in merged if not isinstance(item, FileGroup)]
        yield ScanTask(group.order, group.split, scan_items)


def build_inventory(
    job: JobSpec,
    inputs: tuple[Source, Sequence[FileGroup]] | None = None,
    *,
    split_index: int | None = None,
    partitioner: Callable[[Source, Sequence[FileGroup]], Iterable[ScanTask]] = _partition_serially,
) -> Inventory:
    """Partitions `inputs`, a resolved source and its files, which default to those of `job`.

    With `split_index`, files that belong to another split as a whole are not opened.
    """
    source, file_groups = inputs or open_inputs(job)
    if split_index is not None:
        file_groups = [group for group in file_groups if group.split in (None, split_index)]
    tasks = sorted(partitioner(source, file_groups), key=lambda task: task.order)
    extents = (extent for task in tasks for extent in task.list_extents())
    return Inventory(job, source, tasks, job.splitter.find_boundaries(extents))
