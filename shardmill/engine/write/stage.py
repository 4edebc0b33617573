"""Write, the fourth stage: one shard plan becomes one file in the checkpoint store."""

import io
import math
import uuid
from collections.abc import Buffer, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, cast, override

from shardmill import storage
from shardmill.core.batch import Keys, Note, Rejected
from shardmill.core.crash_log import record_input_path
from shardmill.core.hashing import crc32c
from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.core.tuning import TUNING
from shardmill.dataset.shard_index import Indexer
from shardmill.engine.plan.sharding import SelectionSlice, ShardPlan, SpillSegment
from shardmill.engine.plan.stage import WriteSpec
from shardmill.engine.rejection_log import RejectionLog, SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.scan.step_cache import has_python_steps, run_checkpointed
from shardmill.engine.serialization import batch_by_size
from shardmill.engine.write.encoding import Encoder, merge_small_batches
from shardmill.engine.write.spill import SpillResult
from shardmill.output_formats.base import Block, Records

_UNIT_BYTES = 2 << 20
"""The minimum size of a work unit."""

_MAX_THREADS = 2
"""One thread waits for the object store while the other encodes."""

_WorkUnit = list[SelectionSlice | SpillSegment]
"""Consecutive parts of a shard plan."""


@dataclass(frozen=True)
class WriteResult:
    """The checkpoint of a finished shard. `file` and `index` are names in the checkpoint store."""

    number: int
    split: str
    stem: str
    records: int
    size: int
    crc32c: str
    file: str
    index: str
    sample_counts: SampleCounts


@dataclass
class _EncodedUnit:
    sample_count: int
    blocks: list[Block] = field(default_factory=list)
    indexer: Indexer = field(default_factory=Indexer)
    log_entries: list[Rejected | Note] = field(default_factory=list)


class ChecksumWriter(io.RawIOBase):
    """Computes the size and the CRC32C of the bytes that it forwards to `file`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._crc = file, 0, 0

    @override
    def writable(self) -> bool:
        return True

    @override
    def write(self, data: Buffer) -> int:
        view = memoryview(data).cast("B")
        self._file.write(view)
        self._size += len(view)
        self._crc = crc32c(view, self._crc)
        return len(view)

    @override
    def tell(self) -> int:
        return self._size

    @property
    def checksum(self) -> str:
        return f"{self._crc:08x}"


@dataclass(frozen=True)
class ShardJob:
    """The arguments for writing one shard."""

    run: Run
    write_spec: WriteSpec
    plan: ShardPlan
    spill_results: Sequence[SpillResult]

    def write(self, context: TaskContext = DEFAULT_CONTEXT) -> tuple[str, WriteResult]:
        """Writes the shard unless an earlier attempt did. Returns its checkpoint's name and value."""
        name = f"written/{self.plan.number}"
        result, is_resumed = run_checkpointed(self.run, name, lambda: self._write_files(context))
        if is_resumed:
            context.report_progress("write", total=-self.plan.size)
            context.report_progress("resumed", 1)
        return name, result

    def _write_files(self, context: TaskContext) -> tuple[WriteResult, dict[str, int]]:
        run, checkpoints, plan = self.run, self.run.checkpoints, self.plan
        # Attempts can overlap, so each has its own files, and the checkpoint names one set.
        name = f"shards/{plan.number}-{uuid.uuid4().hex}"
        rejection_log, indexer = RejectionLog(), Indexer()
        thread_count = min(storage.get_io_profile(run.inputs.root).thread_count, _MAX_THREADS)
        create_encoder = partial(_create_unit_encoder, run, self.write_spec, self.spill_results)
        units = batch_by_size(plan.parts, lambda part: part.nbytes, _UNIT_BYTES)
        with storage.create_file(checkpoints.get_path(name)) as file:
            output = ChecksumWriter(file)
            writer = run.job.sink.open_writer(cast(BinaryIO, output), self.write_spec.features)
            for unit in context.map_ordered(create_encoder, units, thread_count):
                context.report_progress("write", unit.sample_count)
                for block in unit.blocks:
                    writer.write_block(block)
                for entry in unit.log_entries:
                    rejection_log.add_entry(entry)
                indexer.add_indexer(unit.indexer)
            blocks = writer.write_trailer()
        index = f"{name}.index"
        sizes = {name: output.tell()} | checkpoints.write(index, indexer.serialize_index(blocks))
        counts = rejection_log.close(checkpoints, f"write-{plan.number}")
        totals = int(blocks.records.sum()), output.tell(), output.checksum
        result = WriteResult(plan.number, plan.split, plan.stem, *totals, name, index, counts)
        return result, sizes | counts.parts


def _create_unit_encoder(
    run: Run, spec: WriteSpec, spill_results: Sequence[SpillResult]
) -> Callable[[_WorkUnit], _EncodedUnit]:
    """Returns a function that encodes and compresses work units of any shard, in any process."""
    encoder = Encoder(run, spec, spill_results)
    min_bytes: float = TUNING.min_encode_bytes
    if not run.job.sink.uses_schema:
        # The step cache batches differently from a second read, which must not move block bounds.
        min_bytes = math.inf if has_python_steps(run) else _UNIT_BYTES

    def encode_unit(parts: _WorkUnit) -> _EncodedUnit:
        unit = _EncodedUnit(sum(part.size for part in parts))
        keys: list[Keys] = []
        if run.job.sink.is_columnar and all(isinstance(part, SelectionSlice) for part in parts):
            for batch in merge_small_batches(encoder.read_slices(parts, unit.log_entries.append)):
                keys.append(batch.keys)
                unit.blocks += run.job.sink.compress_columns(dict(batch.arrays), spec.features)
            parts = []
        encoded = encoder.encode_parts(parts, unit.log_entries.append)
        for group in batch_by_size(encoded, lambda batch: batch.records.data.nbytes, min_bytes):
            keys += [batch.keys for batch in group]
            records = Records.concatenate_all([batch.records for batch in group])
            group.clear()
            unit.blocks += run.job.sink.compress_batch(records, spec.features)
        if keys:  # Concatenated, since one `Keys` for each small file wastes memory.
            unit.indexer.add_keys(Keys.concatenate_all(keys))
        record_input_path("")
        return unit

    return encode_unit
