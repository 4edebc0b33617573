"""Writes a large local file with direct I/O, bypassing the page cache.

A shard is not read again soon. In the cache it would only evict the inputs, cost a fresh page
for every 4 kB, and defer all writing to the final sync.
"""

import errno
import io
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

BUFFER_BYTES = 4 << 20
"""A multiple of any disk's block size."""

CACHED_BYTES = 4 * BUFFER_BYTES
"""The leading bytes that use the page cache, since small files are often read back."""

_O_DIRECT = getattr(os, "O_DIRECT", 0)


class DirectFile(io.FileIO):
    """Double-buffers writes on a thread. Call `write_remainder` before closing."""

    def __init__(self, path: str) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        # Mappings are aligned. They are shared, as a fork during a direct write can corrupt private ones.
        self._buffer, self._spare = (memoryview(mmap.mmap(-1, BUFFER_BYTES)) for _ in range(2))
        self._cached_bytes = self._buffered_bytes = 0
        super().__init__(path, "x")

    def write(self, data: Any) -> int:
        if self._cached_bytes < CACHED_BYTES:
            size = super().write(memoryview(data)[: CACHED_BYTES - self._cached_bytes])
            self._cached_bytes += size
            if self._cached_bytes == CACHED_BYTES:  # The final sync then has little to wait for.
                self._pending_write = self._executor.submit(os.fsync, self.fileno())
            return size
        part = memoryview(data)[: BUFFER_BYTES - self._buffered_bytes]
        self._buffer[self._buffered_bytes : self._buffered_bytes + len(part)] = part
        self._buffered_bytes += len(part)
        if self._buffered_bytes == BUFFER_BYTES:
            self._wait_for_write()
            self._pending_write = self._executor.submit(self._write_buffer, self._buffer)
            self._buffer, self._spare = self._spare, self._buffer
            self._buffered_bytes = 0
        return len(part)

    def write_remainder(self) -> None:
        self._wait_for_write()
        self._write_buffer(self._buffer[: self._buffered_bytes])

    def close(self) -> None:
        self._executor.shutdown()
        super().close()

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()

    def _write_buffer(self, data: memoryview) -> None:
        import fcntl  # Windows has none, and can still read datasets.

        flags = _O_DIRECT if len(data) == BUFFER_BYTES else 0
        while data:
            try:
                fcntl.fcntl(self, fcntl.F_SETFL, flags)
                data = data[os.write(self.fileno(), data) :]
            except OSError as error:
                if not flags or error.errno != errno.EINVAL:  # Some file systems always cache.
                    raise
            flags = 0
