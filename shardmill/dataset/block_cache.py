"""A bounded local copy of the blocks of remote shards, which processes share without locks.

Each shard has one sparse file: its block table, and then each block at a fixed offset. Every item
ends with its CRC32C, so one that is missing, partly written or damaged is a cache miss, and two
processes can only write the same bytes. Files are created and evicted only when a dataset is opened.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardmill.core.hashing import compute_digest, crc32c
from shardmill.dataset.manifest import Shard
from shardmill.output_formats.tfrecord.blocks import BlockTable

_SUFFIX = ".shardmill-cache"
_CRC_BYTES = 4
_COUNT_BYTES = 8
_TABLE_OFFSET = _COUNT_BYTES + _CRC_BYTES
_ROW_BYTES = 8 * len(BlockTable._fields)


class CacheEntry:
    """The cached parts of one shard. If its file was evicted or cannot be written, it has none."""

    def __init__(self, directory: str, shard_path: str, shard: Shard) -> None:
        self.path = Path(
            directory, compute_digest([shard_path, shard.size, shard.crc32c]) + _SUFFIX
        )

    def read_table(self) -> BlockTable | None:
        (count,) = self._read_items([(0, _COUNT_BYTES)])
        size = int.from_bytes(count or b"", "little") * _ROW_BYTES
        (rows,) = self._read_items([(_TABLE_OFFSET, size)]) if size else (None,)
        return (
            BlockTable(*np.frombuffer(rows, "<i8").reshape(-1, size // _ROW_BYTES))
            if rows
            else None
        )

    def write_table(self, table: BlockTable) -> None:
        count = len(table.size).to_bytes(_COUNT_BYTES, "little")
        self._write_items({0: count, _TABLE_OFFSET: np.array(table, "<i8").tobytes()})

    def read_blocks(self, table: BlockTable, blocks: Sequence[int]) -> list[bytes | None]:
        return self._read_items([(_get_offset(table, i), int(table.size[i])) for i in blocks])

    def write_blocks(self, table: BlockTable, blocks: Mapping[int, bytes]) -> None:
        complete = {i: data for i, data in blocks.items() if len(data) == table.size[i]}
        self._write_items({_get_offset(table, i): data for i, data in complete.items()})

    def _read_items(self, ranges: Sequence[tuple[int, int]]) -> list[bytes | None]:
        items: list[bytes | None] = [None] * len(ranges)
        with suppress(OSError), self.path.open("rb") as file:
            for index, (offset, size) in enumerate(ranges):
                file.seek(offset)
                if _compute_checksum(data := file.read(size), offset) == file.read(_CRC_BYTES):
                    items[index] = data
        return items

    def _write_items(self, items: Mapping[int, bytes]) -> None:
        with suppress(OSError), self.path.open("r+b") as file:
            for offset, data in items.items():
                file.seek(offset)
                file.writelines((data, _compute_checksum(data, offset)))


def _compute_checksum(data: bytes, offset: int) -> bytes:
    """Covers `offset`, and is never 0, which is the content of an unwritten range."""
    crc = crc32c(offset.to_bytes(8, "little"), crc32c(data))
    return (crc or 1).to_bytes(_CRC_BYTES, "little")


def _get_offset(table: BlockTable, block: int) -> int:
    first_offset = _TABLE_OFFSET + _ROW_BYTES * len(table.size) + _CRC_BYTES
    return first_offset + int(table.offset[block]) + _CRC_BYTES * block


def reserve_entries(directory: str, tables: Mapping[CacheEntry, BlockTable], max_size: int) -> None:
    """Creates the leading entries that fit in `max_size` bytes, and evicts the least recently opened.

    An epoch reads each block once, so replacing blocks during it would not add hits. Eviction
    comes last, so that of two concurrent calls at least one sees the files of both.
    """
    os.makedirs(directory, exist_ok=True)
    free_size, reserved = max_size, set()
    for entry, table in tables.items():
        size = _get_offset(table, len(table.size) - 1) + int(table.size[-1]) + _CRC_BYTES
        if size > free_size:
            break
        with entry.path.open("ab") as file:
            file.truncate(size)
        entry.write_table(table)  # Also updates the modification time.
        free_size -= size
        reserved.add(entry.path)
    others = []
    for path in set(Path(directory).glob(f"*{_SUFFIX}")) - reserved:
        with suppress(FileNotFoundError):
            status = path.stat()
            others.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(others, reverse=True):
        if (free_size := free_size - size) < 0:
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps an open file.
                path.unlink()
