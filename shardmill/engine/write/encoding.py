"""Reads the selected samples a second time, normalises them and encodes them.

Data that is too slow to read in the order of the plan is read once, in source order, and its records
are spilled sorted by slot.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import numpy as np

from shardmill.core.batch import Batch, Keys, Note, Rejected
from shardmill.core.columns import concatenate_columns, get_column_size_bytes
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Indices
from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.core.tuning import TUNING
from shardmill.engine import schema
from shardmill.engine.plan.sharding import SelectionSlice, SpillTask
from shardmill.engine.plan.stage import WriteSpec
from shardmill.engine.reading import decode_sample_indices, get_sample_ids, read_partition
from shardmill.engine.rejection_log import RejectionLog
from shardmill.engine.run import Run
from shardmill.engine.scan.selections import SampleSelection
from shardmill.engine.scan.step_cache import run_checkpointed
from shardmill.engine.serialization import batch_by_size
from shardmill.engine.write import spill
from shardmill.engine.write.spill import EncodedBatch, PositionedBatch, SpillResult
from shardmill.sources.base import Partition
from shardmill.steps.base import Outcome, run_steps
from shardmill.steps.masking import track_masks

_RECORD_OVERHEAD_BYTES = 64
"""The memory for the key and the slot of a record, and for sorting them."""
_FEATURE_BATCH_BYTES = 16 << 10
"""Wide tables get larger batches, because encoding has a fixed cost for each feature."""

LogWriter = Callable[[Rejected | Note], None]


class Encoder:
    def __init__(self, run: Run, spec: WriteSpec, spills: Sequence[SpillResult] = ()) -> None:
        self._spills = spills
        self._source, self._features = run.source, spec.features
        self._steps = track_masks(run.job.steps, normalized=bool(run.job.normalizer.features))
        self._scaling_steps = spec.build_scaling_steps(run)
        self._sink, self._checkpoints = run.job.sink, run.checkpoints
        self._valid_fields: schema.Fields | None = None
        self._load_checkpoint = lru_cache(maxsize=1)(run.checkpoints.require_value)

    def encode_parts(self, parts: list[Any], add_entry: LogWriter) -> Iterator[EncodedBatch]:
        """Yields the records of consecutive `parts` of a shard plan."""
        for part_type, group in groupby(parts, type):
            if part_type is SelectionSlice:
                yield from self.encode_batches(self.read_slices(group, add_entry))
            else:
                for segment in group:
                    yield from spill.read_segment(self._checkpoints, self._spills, segment.number)

    def read_slices(self, parts: Iterable[Any], add_entry: LogWriter) -> Iterator[Batch]:
        for part in parts:
            yield from self.read_batches(part.selection, self.load_ids(part), add_entry)

    def load_ids(self, part: SelectionSlice) -> Indices:
        return part.selection.load_sample_ids(self._load_checkpoint)[part.skip :][: part.size]

    def read_batches(
        self, selection: SampleSelection, ids: Indices, add_entry: LogWriter
    ) -> Iterator[Batch]:
        """Yields each sample of the ascending `ids` ready to encode, or passes it to `add_entry`.

        The bytes of a record may depend on its batch. So the plan alone determines the batches, and
        not the step cache or the way that a source was read.
        """
        batches = self._read_selected(selection, ids, add_entry)
        if not self._sink.uses_schema:
            return batches
        target_bytes = max(TUNING.encode_bytes, _FEATURE_BATCH_BYTES * len(self._features))
        batch_count = max(selection.nbytes * len(ids) // selection.count // target_bytes, 1)
        return _rebatch_samples(map(self._validate_schema, batches), -(-len(ids) // batch_count))

    def _read_selected(
        self, selection: SampleSelection, ids: Indices, add_entry: LogWriter
    ) -> Iterator[Batch]:
        partition, sample_count = selection.partition, 0
        for outcome in self._read_rows(selection, ids):
            if isinstance(outcome, Note):
                add_entry(outcome)
                continue
            if outcome.keys.part.max() >= 0:  # Other parts of its row may be in other shards.
                outcome = outcome.take(_find_selected(partition, outcome.keys, ids))
                if not len(outcome.keys):
                    continue
            sample_count += len(outcome.keys)
            if isinstance(outcome, Batch):
                yield outcome
            elif outcome.invalid:
                add_entry(outcome)
            else:
                difference = f"a different filter result ({outcome.detail})"
                raise _create_nondeterminism_error(outcome.keys[0], difference)
        if sample_count != len(ids):
            raise _create_nondeterminism_error(partition.locations[0].file.key, "different samples")

    def _read_rows(self, selection: SampleSelection, ids: Indices) -> Iterator[Outcome]:
        partition, cache_entry = selection.partition, selection.cache_entry
        sample_indices, cached_outcomes = decode_sample_indices(ids), None
        if cache_entry and len(sample_indices) >= cache_entry.min_sample_count:
            cached_outcomes = cache_entry.load_outcomes(self._checkpoints)
        if cached_outcomes is None:
            steps = [*self._steps, *self._scaling_steps]
            yield from read_partition(self._source, partition, sample_indices, steps)
        for outcome in cached_outcomes or ():
            if isinstance(outcome, Note):
                yield outcome
            elif len(selected := _find_selected(partition, outcome.keys, ids)):
                yield from run_steps(self._scaling_steps, outcome.take(selected))

    def encode_batches(self, batches: Iterable[Batch]) -> Iterator[EncodedBatch]:
        for batch in merge_small_batches(batches) if self._sink.uses_schema else batches:
            records = self._sink.encode_batch(batch, self._features)
            if len(records) != len(batch):
                raise ShardmillError(
                    f"{type(self._sink).__name__}.encode_batch returned {len(records)} records "
                    f"for {len(batch)} samples."
                )
            yield EncodedBatch(records, batch.keys)

    def _validate_schema(self, batch: Batch) -> Batch:
        fields = schema.get_batch_schema(batch)
        if fields != self._valid_fields:
            if mismatch := schema.find_schema_mismatch(fields, self._features, "the scan"):
                difference = f"a different schema ({mismatch.detail})"
                raise _create_nondeterminism_error(batch.keys[0], difference)
            self._valid_fields = fields
        return batch


def merge_small_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Each call to the sink has a fixed cost."""
    groups = batch_by_size(batches, _get_batch_bytes, TUNING.min_encode_bytes)
    return map(_concatenate_batches, groups)


def _rebatch_samples(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yields batches of `size` samples, and then the remainder."""
    pending, missing_count = [], size
    for batch in batches:
        start = 0
        while start < len(batch):
            is_whole = not start and len(batch) <= missing_count
            pending.append(batch if is_whole else batch.take(slice(start, start + missing_count)))
            start, missing_count = start + missing_count, missing_count - len(pending[-1])
            if not missing_count:
                yield _concatenate_batches(pending)
                pending, missing_count = [], size
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return Batch(batches[0].arrays, batches[0].keys)
    keys = Keys.concatenate_all([batch.keys for batch in batches])
    return Batch(concatenate_columns([batch.arrays for batch in batches]), keys)


def _get_batch_bytes(batch: Batch) -> int:
    """Counts no further than `min_encode_bytes`, and strings last, since they take a loop."""
    size, columns = 0, batch.arrays.values()
    for column in sorted(columns, key=lambda c: isinstance(c, list) or c.dtype.hasobject):
        if (size := size + get_column_size_bytes(column)) >= TUNING.min_encode_bytes:
            break
    return size


def _find_selected(partition: Partition, keys: Keys, ids: Indices) -> Indices:
    """The indices of the `keys` that are among the ascending `ids`."""
    sample_ids = get_sample_ids(partition, keys)
    return np.flatnonzero(ids.take(ids.searchsorted(sample_ids), mode="clip") == sample_ids)


def _create_nondeterminism_error(key: object, difference: str) -> ShardmillError:
    return ShardmillError(
        f"{key}: the steps gave {difference} the second time they ran. Steps may run in both "
        "passes, so they must be deterministic: seed anything random from the sample."
    )


def spill_records(
    run: Run, write_spec: WriteSpec, task: SpillTask, context: TaskContext = DEFAULT_CONTEXT
) -> SpillResult:
    def write_files() -> tuple[SpillResult, dict[str, int]]:
        rejection_log, files, slots = RejectionLog(), [], write_spec.slots
        encoded = _encode_with_positions(Encoder(run, write_spec), task, rejection_log)
        for group in batch_by_size(encoded, _estimate_memory, 2 * slots.file_bytes):
            files.append(spill.write_file(run.checkpoints, slots, group))
        sizes = {file.name: file.size for file in files}
        sample_counts = rejection_log.close(run.checkpoints, f"stage-{task.number}")
        return SpillResult(task.number, files, sample_counts), sizes | sample_counts.parts

    result, _ = run_checkpointed(run, f"staged/{task.number}", write_files)
    context.report_progress("stage", task.size)
    return result


def _encode_with_positions(
    encoder: Encoder, task: SpillTask, rejection_log: RejectionLog
) -> Iterator[PositionedBatch]:
    pending: deque[Indices] = deque()  # The positions of each batch that is not yet encoded.

    def read_batches(slices: list[SelectionSlice]) -> Iterator[Batch]:
        selection = slices[0].selection
        ids = np.concatenate([encoder.load_ids(part) for part in slices])
        positions = np.concatenate([part.position + np.arange(part.size) for part in slices])
        order = np.argsort(ids, kind="stable")
        ids, positions = ids[order], positions[order]
        for batch in encoder.read_batches(selection, ids, rejection_log.add_entry):
            batch_ids = get_sample_ids(selection.partition, batch.keys)
            pending.append(positions[np.searchsorted(ids, batch_ids)])
            yield batch

    for encoded in encoder.encode_batches(chain.from_iterable(map(read_batches, task.partitions))):
        batch_positions, count = [], 0
        while count < len(encoded.keys):
            batch_positions.append(pending.popleft())
            count += len(batch_positions[-1])
        yield encoded, np.concatenate(batch_positions)


def _estimate_memory(batch: PositionedBatch) -> int:
    return batch[0].records.data.nbytes + _RECORD_OVERHEAD_BYTES * len(batch[1])
