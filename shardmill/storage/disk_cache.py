"""A direct-mapped cache of pages of remote files, in one sparse temporary file with no name.

Processes that are forked after `open_cache_file` share it. A slot's checksum covers its key, so a
collision or a torn write is a miss, and no lock is needed.
"""

import contextlib
import functools
import hashlib
import os
import struct
import tempfile
import zlib
from typing import IO

from shardmill.core.file_info import FileInfo

PAGE_BYTES = 8 << 10

_HEADER = struct.Struct("<16sQII")
"""The file's digest, the page index, and the size and the checksum of the page."""
_SLOT_BYTES = _HEADER.size + PAGE_BYTES
_SLOT_COUNT = (2 << 30) // _SLOT_BYTES


@functools.cache
def open_cache_file() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


class DiskPages:
    """The cached pages of one version of a file."""

    def __init__(self, file: FileInfo) -> None:
        self._digest = hashlib.blake2b(ascii(file).encode(), digest_size=16).digest()

    def _get_offset(self, page_index: int) -> int:
        return (int.from_bytes(self._digest) + page_index) % _SLOT_COUNT * _SLOT_BYTES

    def _pack_slot(self, page_index: int, data: bytes) -> bytes:
        checksum = zlib.crc32(data, zlib.crc32(self._digest + page_index.to_bytes(8)))
        return _HEADER.pack(self._digest, page_index, len(data), checksum) + data

    def load_page(self, page_index: int) -> bytes | None:
        with contextlib.suppress(OSError):
            slot = os.pread(open_cache_file().fileno(), _SLOT_BYTES, self._get_offset(page_index))
            if slot.startswith(self._digest) and len(slot) > _HEADER.size:
                data = slot[_HEADER.size :][: _HEADER.unpack_from(slot)[2]]
                return data if slot.startswith(self._pack_slot(page_index, data)) else None
        return None

    def save_page(self, page_index: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # With a full disk, the page is fetched again.
            slot = self._pack_slot(page_index, data)
            os.pwrite(open_cache_file().fileno(), slot, self._get_offset(page_index))
