"""The requests and the memory of a shuffle of small rows that is too large to run.

usage: python -m benchmarks.shuffle_simulation INPUT_BYTES DIRECTORY

The engine plans the rounds, for a uniform permutation. Requests are counted from that plan. The
command runs the real code of one spill task and one merge task of that plan, for its peak memory.
"""

import math
import sys
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.simulation import ROW_BYTES
from shardmill.core.batch import Keys, SourceLocation
from shardmill.engine.checkpoints import CheckpointStore
from shardmill.engine.plan.sharding import DEFAULT_SHARD_SIZE, SlotMapping, plan_shuffle
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.write import spill
from shardmill.output_formats.base import Records
from shardmill.storage.objects import PART_BYTES

RECORD_BYTES = 176
"""A row as a framed `Example`."""
SPILLED_BYTES = RECORD_BYTES + 5 * 8
"""With its key, offset and slot."""
_SEGMENT_BYTES = 128 << 20
_BATCH_ROWS = 1 << 13


def create_mapping(input_bytes: int) -> SlotMapping:
    row_count, segment_count = input_bytes // ROW_BYTES, max(input_bytes // _SEGMENT_BYTES, 256)
    edges = np.linspace(0, row_count, segment_count + 1).astype(np.int64)
    file_bytes, strides = plan_shuffle(input_bytes, len(edges), is_remote=True)
    return SlotMapping(edges[[0, -1]], 0, edges, file_bytes, strides)


def count_requests(input_bytes: int) -> Counter[str]:
    """Counts as for S3, where an upload in parts and a rename each take more than on GCS."""
    mapping, counts = create_mapping(input_bytes), Counter[str]()
    segment_count, total = len(mapping.edges) - 1, input_bytes * SPILLED_BYTES // ROW_BYTES

    def count_task(file_bytes: float) -> None:
        counts["uploads"] += math.ceil(file_bytes / PART_BYTES) + 2
        counts["other"] += 5  # Loads statistics, looks up and saves a checkpoint, deletes both.

    def simulate_file(number: int, segments: range, stride: int, size: int) -> spill.SpillResult:
        buckets = range(segments.start // stride, -(-segments.stop // stride))
        rows = [(bucket, 0, size // len(buckets), size // len(buckets), 0) for bucket in buckets]
        count_task(size)
        file = spill.SpillFile(str(number), stride, np.array(rows))
        return spill.SpillResult(number, [file], SampleCounts())

    task_count, segments = -(-input_bytes // mapping.file_bytes), range(segment_count)
    first_stride, size = mapping.strides[0], total // task_count
    results = [simulate_file(number, segments, first_stride, size) for number in range(task_count)]
    for round_index, stride in enumerate(mapping.strides[:-1]):
        tasks, results = spill.plan_merges(mapping, results, round_index), []
        for task in tasks:
            counts["reads"] += len(task.pieces)
            covered = segments[task.pieces[0].bucket * stride :][:stride]
            size = sum(piece.size for piece in task.pieces)
            results.append(simulate_file(task.number, covered, task.stride, size))
    counts["reads"] += sum(len(result.files[0].table) for result in results)
    for _ in range(shard_count := -(-input_bytes // DEFAULT_SHARD_SIZE)):
        count_task(input_bytes * RECORD_BYTES / ROW_BYTES / shard_count)
        counts["other"] += 10  # Its index, the checks before publishing, and two renames.
    return counts


def run_largest_tasks(input_bytes: int, directory: str) -> None:
    mapping, checkpoints = create_mapping(input_bytes), CheckpointStore(directory)
    data = np.random.default_rng(0).integers(0, 256, _BATCH_ROWS * RECORD_BYTES, np.uint8)
    locations, batches = (SourceLocation.from_key("a.h5", ""),), []
    for start in range(0, mapping.file_bytes // ROW_BYTES, _BATCH_ROWS):
        rows = np.arange(start, start + _BATCH_ROWS)
        records = Records(data.copy(), np.arange(1, _BATCH_ROWS + 1) * RECORD_BYTES)
        keys = Keys(locations, np.zeros_like(rows), rows.copy(), np.full_like(rows, -1))
        batches.append((spill.EncodedBatch(records, keys), rows))
    name, _, table = spill.write_file(checkpoints, mapping, batches)
    pieces = [spill.Piece(name, *row) for row in table.tolist()]
    pieces = [piece for piece in pieces if piece.offset < mapping.file_bytes]
    identity = replace(mapping, seed=None, strides=(1,))
    spill.write_file(checkpoints, identity, spill._read_pieces(checkpoints, pieces))


if __name__ == "__main__":
    run_largest_tasks(int(sys.argv[1]), sys.argv[2])
