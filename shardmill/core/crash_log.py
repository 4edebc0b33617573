"""Records which input each thread of a worker process reads, in case a C library crashes on it.

A crash ends the whole process, so this state belongs to the process and not to a `TaskContext`.
Only a local worker enables it, and a worker serves one conversion.
"""

import os
import threading

_ENTRY_SIZE = 4096
_ENTRY_COUNT = 16

_descriptor: int | None = None


def reset_crash_log(descriptor: int) -> None:
    """Empties the file `descriptor`, and makes `record_input_path` write to it."""
    global _descriptor
    os.ftruncate(descriptor, 0)
    _descriptor = descriptor


def record_input_path(path: str) -> None:
    """Names the input that this thread is about to read. An empty `path` clears the entry."""
    if _descriptor is not None:
        offset = threading.get_native_id() % _ENTRY_COUNT * _ENTRY_SIZE
        os.pwrite(_descriptor, os.fsencode(path)[: _ENTRY_SIZE - 1] + b"\0", offset)


def read_input_paths(descriptor: int) -> list[str]:
    data = os.pread(descriptor, _ENTRY_COUNT * _ENTRY_SIZE, 0)
    offsets = range(0, len(data), _ENTRY_SIZE)
    entries = {data[offset : offset + _ENTRY_SIZE].partition(b"\0")[0] for offset in offsets}
    return sorted(os.fsdecode(entry) for entry in entries if entry)
