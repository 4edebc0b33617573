"""Spill files hold encoded records, divided by slot into one piece for each bucket.

A bucket is `stride` consecutive segments. In a large shuffle, a piece for each segment in each file
would take quadratically many reads. The first stride is then large, and merge tasks refine it to 1.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill import storage
from shardmill.core.batch import Keys, SourceLocation
from shardmill.core.features import Array, Indices
from shardmill.core.hashing import compute_digest, crc32c
from shardmill.core.parallel import map_in_order
from shardmill.engine.checkpoints import CheckpointStore
from shardmill.engine.plan.sharding import SlotMapping
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.scan.step_cache import run_checkpointed
from shardmill.engine.serialization import batch_by_size, deserialize_data, serialize_data
from shardmill.output_formats.base import Records

_PROBE_BYTES = 64 << 10
_SPARSE_RATIO = 8


class EncodedBatch(NamedTuple):
    records: Records
    keys: Keys


PositionedBatch = tuple[EncodedBatch, Indices]
"""Records, with the position in the plan or the slot of each."""


class Piece(NamedTuple):
    """The records of one bucket in the spill file `name`."""

    name: str
    bucket: int
    offset: int
    size: int
    raw_size: int
    """Above `size` if the piece is deflated."""
    crc: int


class SpillFile(NamedTuple):
    name: str
    stride: int
    table: Array
    """A row for each piece, in the order of the buckets, with the integer fields of `Piece`."""

    @property
    def size(self) -> int:
        last = Piece(self.name, *self.table[-1].tolist())
        return last.offset + last.size


@dataclass(frozen=True)
class SpillResult:
    number: int
    files: list[SpillFile]
    sample_counts: SampleCounts


@dataclass(frozen=True)
class MergeTask:
    number: int
    pieces: list[Piece]
    stride: int
    """Of the file that it writes."""


def _list_files(results: Iterable[SpillResult], stride: int) -> list[SpillFile]:
    ordered = sorted(results, key=lambda result: result.number)
    return [file for result in ordered for file in result.files if file.stride == stride]


def read_segment(
    checkpoints: CheckpointStore, results: Iterable[SpillResult], number: int
) -> Iterator[EncodedBatch]:
    """The records of the segment `number`, in slot order."""
    files = _list_files(results, stride=1)
    pieces = [
        Piece(name, *row)
        for name, _, table in files
        if table[0, 0] <= number <= table[-1, 0]
        for row in table[table[:, 0] == number].tolist()
    ]
    if pieces:
        records, keys, slots = _drain_batches(_read_pieces(checkpoints, pieces))
        order = np.argsort(slots)
        yield EncodedBatch(_take_records(records, order), keys.take(order))


def _read_pieces(checkpoints: CheckpointStore, pieces: Sequence[Piece]) -> list[PositionedBatch]:
    thread_count = storage.get_io_profile(checkpoints.directory).thread_count
    return list(map_in_order(partial(_read_piece, checkpoints), pieces, thread_count))


def _read_piece(checkpoints: CheckpointStore, piece: Piece) -> PositionedBatch:
    with storage.open_ranges(path := checkpoints.get_path(piece.name)) as file:
        data = file.read_at(piece.offset, piece.size)
    if crc32c(data) != piece.crc:
        storage.delete_file(path)
        raise checkpoints.create_damage_error(piece.name)
    batch: PositionedBatch = deserialize_data(
        isal_zlib.decompress(data) if piece.size < piece.raw_size else data
    )
    return batch


def plan_merges(
    mapping: SlotMapping, results: Iterable[SpillResult], round_index: int
) -> Iterator[MergeTask]:
    """The tasks that refine the files of `mapping.strides[round_index]`, if those need it."""
    if round_index + 1 >= len(mapping.strides):
        return
    pieces_by_bucket = defaultdict[int, list[Piece]](list)
    for name, _, table in _list_files(results, mapping.strides[round_index]):
        for row in table.tolist():
            pieces_by_bucket[row[0]].append(Piece(name, *row))
    groups = (
        group
        for _, pieces in sorted(pieces_by_bucket.items())
        for group in batch_by_size(pieces, lambda piece: piece.raw_size, mapping.file_bytes)
    )
    for number, group in enumerate(groups):
        yield MergeTask(number, group, mapping.strides[round_index + 1])


def merge_pieces(run: Run, mapping: SlotMapping, task: MergeTask) -> SpillResult:
    def write_merged() -> tuple[SpillResult, dict[str, int]]:
        batches = _read_pieces(run.checkpoints, task.pieces)
        # The records have their slots, so they are not permuted again.
        identity = replace(mapping, seed=None, strides=(task.stride,))
        file = write_file(run.checkpoints, identity, batches)
        return SpillResult(task.number, [file], SampleCounts()), {file.name: file.size}

    # Named after its inputs, so that it is not reused once one of them was spilled again.
    return run_checkpointed(run, f"merged/{compute_digest(task.pieces)}", write_merged)[0]


def write_file(
    checkpoints: CheckpointStore, mapping: SlotMapping, batches: list[PositionedBatch]
) -> SpillFile:
    """Writes and clears `batches`. The name is unique, because attempts can overlap."""
    records, keys, positions = _drain_batches(batches)
    slots, stride = mapping.get_slots(positions), mapping.strides[0]
    locations = tuple(SourceLocation.from_key(file.key, path) for file, path in keys.locations)
    keys, order = replace(keys, locations=locations), np.argsort(slots)
    bounds = np.append(np.searchsorted(slots[order], mapping.edges[::stride]), len(slots))
    name, is_sparse, rows, offset = f"staged/{uuid.uuid4().hex}.spill", _is_sparse(records), [], 0
    with storage.create_file(checkpoints.get_path(name), durable=False) as file:
        for bucket, (start, stop) in enumerate(pairwise(bounds.tolist())):
            if start < stop:
                indices = order[start:stop]
                piece_keys = Keys.concatenate_all([keys.take(indices)])
                batch = EncodedBatch(_take_records(records, indices), piece_keys)
                raw = serialize_data((batch, slots[indices]))
                data = min(raw, isal_zlib.compress(raw, 1), key=len) if is_sparse else raw
                file.write(data)
                rows.append((bucket, offset, len(data), len(raw), crc32c(data)))
                offset += len(data)
    return SpillFile(name, stride, np.array(rows, np.int64))


def _drain_batches(batches: list[PositionedBatch]) -> tuple[Records, Keys, Indices]:
    """Concatenates `batches`, and clears the list to free their memory."""
    records = Records.concatenate_all([encoded.records for encoded, _ in batches])
    keys = Keys.concatenate_all([encoded.keys for encoded, _ in batches])
    slots = np.concatenate([slots for _, slots in batches])
    batches.clear()
    return records, keys, slots


def _take_records(records: Records, indices: Indices) -> Records:
    """Without a shuffle, `indices` are consecutive and the records need no copy."""
    is_consecutive = (np.diff(indices) == 1).all()
    return records.take(slice(indices[0], indices[-1] + 1) if is_consecutive else indices)


def _is_sparse(records: Records) -> bool:
    """Sparse records are spilled compressed, or they would take many times the input's size."""
    probe = records.data[len(records.data) // 2 :][:_PROBE_BYTES].data
    return len(isal_zlib.compress(probe, 1)) * _SPARSE_RATIO < len(probe)
