"""Reads record ranges of a compressed TFRecord file, which can only be inflated sequentially."""

import os
import threading
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from shardmill.core.file_info import FileInfo
from shardmill.core.tuning import TUNING
from shardmill.output_formats.tfrecord import files
from shardmill.output_formats.tfrecord.framing import Records


class RecordRange(NamedTuple):
    rows: range
    nbytes: int
    is_last: bool


# Consecutive partitions are read by separate tasks, so only the thread can keep the stream open.
# A stream is resumed only for the same file version and process: the records that it yields depend
# on nothing else, and a forked child never shares its parent's file offset.
_thread_state = threading.local()


def list_record_ranges(path: str) -> Iterator[RecordRange]:
    """Counts and validates the records of the file at `path`."""
    start = stop = nbytes = 0
    for records in files.read_records(path):
        if nbytes >= TUNING.stream_partition_bytes or stop - start >= TUNING.stream_partition_rows:
            yield RecordRange(range(start, stop), nbytes, is_last=False)
            start, nbytes = stop, 0
        stop += len(records)
        nbytes += len(records.data)
    yield RecordRange(range(start, stop), nbytes, is_last=True)


def read_stream(file: FileInfo, rows: range, keep_open: bool) -> Iterator[tuple[int, Records]]:
    """Yields runs of records that cover `rows`, each with its first row.

    With `keep_open`, this thread's next call can resume, so that `file` is inflated only once.
    """
    key = os.getpid(), file
    saved_key, row, stream = vars(_thread_state).pop("stream", (None, 0, ()))
    if saved_key != key or row > rows.start:
        row, stream = 0, (Records.concatenate_all([]), files.read_records(file.path))
    current, remaining = stream
    for records in chain([current], remaining):
        if row + len(records) > rows.start:
            yield row, records
        if row + len(records) >= rows.stop:
            if keep_open:
                _thread_state.stream = key, row, (records, remaining)
            return
        row += len(records)
