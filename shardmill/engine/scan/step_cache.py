"""Caches the results of slow Python steps in the scan, so that the write stage can skip them.

The cache only saves time. Without an entry, the steps run again and give the same samples.
"""

import contextlib
import errno
import shutil
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardmill import storage
from shardmill.core.batch import Batch, Note, Rejected
from shardmill.core.columns import get_column_size_bytes
from shardmill.core.hashing import crc32c
from shardmill.core.tuning import TUNING
from shardmill.engine.checkpoints import CheckpointStore
from shardmill.engine.reading import read_partition
from shardmill.engine.run import Run
from shardmill.engine.serialization import deserialize_data, serialize_data
from shardmill.sources.base import Partition
from shardmill.steps.base import Outcome, run_steps
from shardmill.steps.masking import track_masks

_BYTES_PER_SECOND = 100 << 20
"""With `TUNING.step_cache_overhead_seconds`, estimates the cost of saving and loading an entry."""

_DIRECTORY = "memos"
_CRC_BYTES = 4
_MAX_ENTRY_BYTES = 128 << 20
_MIN_FREE_FRACTION = 0.1


class StepCacheEntry(NamedTuple):
    name: str
    """The file in the checkpoint store that holds a CRC32C, then a list of `Batch`es and `Note`s."""
    min_sample_count: float
    """For fewer samples than this, running the steps again is quicker than loading it all."""

    def save_outcomes(self, checkpoints: CheckpointStore, outcomes: list[Batch | Note]) -> None:
        """Neither compresses nor syncs, since a lost entry only costs time."""
        data = serialize_data(outcomes)
        with storage.create_file(checkpoints.get_path(self.name), durable=False) as file:
            file.writelines([crc32c(data).to_bytes(_CRC_BYTES), data])

    def load_outcomes(self, checkpoints: CheckpointStore) -> list[Batch | Note] | None:
        """Returns None if the file is missing or damaged."""
        try:
            content = storage.read_bytes(checkpoints.get_path(self.name))
        except FileNotFoundError:
            return None
        crc, data = int.from_bytes(content[:_CRC_BYTES]), content[_CRC_BYTES:]
        return deserialize_data(data) if data and crc32c(data) == crc else None


def has_python_steps(run: Run) -> bool:
    return any(step.reads is None for step in run.job.steps)


class StepCacheRecorder:
    """The outcomes of a whole partition. After iteration, `cache_entry` may be set."""

    def __init__(self, run: Run, partition: Partition, name: str) -> None:
        self._run, self._partition, self._name = run, partition, f"{_DIRECTORY}/{name}"
        self._steps = track_masks(run.job.steps, normalized=bool(run.job.normalizer.features))
        self._seconds = 0.0
        self.cache_entry: StepCacheEntry | None = None

    def __iter__(self) -> Iterator[Outcome]:
        results: list[Batch | Note] = []
        nbytes = 0
        indices = self._partition.get_sample_indices()
        for item in read_partition(self._run.source, self._partition, indices, ()):
            for outcome in self._run_timed_steps(item) if isinstance(item, Batch) else [item]:
                if isinstance(outcome, Batch):
                    nbytes += sum(map(get_column_size_bytes, outcome.arrays.values()))
                if not isinstance(outcome, Rejected) and nbytes <= _MAX_ENTRY_BYTES:
                    results.append(outcome)
                yield outcome
        cost = TUNING.step_cache_overhead_seconds + nbytes / _BYTES_PER_SECOND
        is_worthwhile = results and self._seconds > cost and nbytes <= _MAX_ENTRY_BYTES
        if is_worthwhile and self._has_disk_space(nbytes):
            with contextlib.suppress(OSError):
                min_count = len(self._partition) * (cost / 4) / self._seconds
                entry = StepCacheEntry(self._name, min_count)
                entry.save_outcomes(self._run.checkpoints, results)
                self.cache_entry = entry

    def _run_timed_steps(self, batch: Batch) -> Iterator[Outcome]:
        start_time = time.monotonic()
        for outcome in run_steps(self._steps, batch):
            self._seconds += time.monotonic() - start_time
            yield outcome
            start_time = time.monotonic()

    def _has_disk_space(self, nbytes: int) -> bool:
        directory = self._run.checkpoints.directory
        if storage.is_remote(directory):
            return True
        disk = shutil.disk_usage(directory)
        return disk.free - nbytes > _MIN_FREE_FRACTION * disk.total


def run_checkpointed[T](
    run: Run, name: str, compute: Callable[[], tuple[T, dict[str, int]]]
) -> tuple[T, bool]:
    """Returns the saved or newly computed result of `compute`, and whether it was saved."""
    if (value := run.checkpoints.load_value(name)) is not None:
        return value, True
    try:
        value, files = compute()
        run.checkpoints.save_value(name, value, files)
        return value, False
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not has_python_steps(run):
            raise
    # The disk is full, so the step cache is deleted. Another worker may be deleting it too.
    shutil.rmtree(run.checkpoints.get_path(_DIRECTORY), ignore_errors=True)
    value, files = compute()
    run.checkpoints.save_value(name, value, files)
    return value, False
