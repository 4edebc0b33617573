"""Shards made of blocks of whole records, each of which can be read on its own.

A compressed shard is one gzip member, with a full flush after every block.
"""

import struct
from typing import Any, BinaryIO, Literal, NamedTuple

import deflate
import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from shardmill.core.features import Indices
from shardmill.core.tuning import TUNING
from shardmill.output_formats.tfrecord.byte_ranges import Bytes, as_bytes
from shardmill.output_formats.tfrecord.framing import Records

Compression = Literal["gzip", "none"]

FAST_LEVEL = 1
LAST_ISAL_LEVEL = 2
"""Higher levels use zlib-ng."""

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
"""Has no modification time, file name or operating system."""
_LAST_BLOCK = b"\x03\x00"
_TRAILER = struct.Struct("<II")
_RAW_DEFLATE = -15
_FLUSHED_PREFIX_BYTES = 16
_MAX_RATIO = 1032
"""The maximum compression ratio of deflate."""


class Block(NamedTuple):
    data: bytes | memoryview
    """As stored in the file."""
    records: int
    raw_size: int
    crc32: int
    """Of the records, before compression."""
    metadata: Any = None
    """What the sink's writer needs for the footer, such as the statistics of a row group."""


class BlockTable(NamedTuple):
    """The blocks of one shard, as columns."""

    offset: Indices
    size: Indices
    records: Indices
    raw_size: Indices
    crc32: Indices


def compress_records(
    records: Records, compression: Compression, level: int | None = None
) -> list[Block]:
    """Divides `records` into blocks of at most `TUNING.block_bytes`, or of one record. Thread-safe."""
    blocks = []
    view = records.data.data
    first = start = 0
    while first < len(records):
        last = max(int(records.ends.searchsorted(start + TUNING.block_bytes, "right")), first + 1)
        stop = int(records.ends[last - 1])
        raw = view[start:stop]
        data = raw if compression == "none" else _deflate_block(raw, level or FAST_LEVEL)
        blocks.append(Block(data, last - first, len(raw), deflate.crc32(raw)))
        first, start = last, stop
    return blocks


def _deflate_block(raw: memoryview, level: int) -> bytes:
    if level > LAST_ISAL_LEVEL:
        zlib_compressor = zlib_ng.compressobj(level, wbits=_RAW_DEFLATE)
        return zlib_compressor.compress(raw) + zlib_compressor.flush(zlib_ng.Z_FULL_FLUSH)
    # ISA-L's first matches depend on its own address in memory, unless a few bytes are flushed first.
    compressor = isal_zlib.compressobj(level, wbits=_RAW_DEFLATE, memLevel=9)
    head, tail = raw[:_FLUSHED_PREFIX_BYTES], raw[_FLUSHED_PREFIX_BYTES:]
    prefix = compressor.compress(head) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    return b"".join((prefix, compressor.compress(tail), compressor.flush(isal_zlib.Z_FULL_FLUSH)))


def decompress_blocks(data: bytes, compression: Compression, raw_size: int) -> Bytes | None:
    """The content of one or more adjacent blocks, or None if that is not `raw_size` bytes."""
    raw: bytes | bytearray = data
    if compression == "gzip":
        if raw_size > len(data) * _MAX_RATIO:
            return None
        try:
            raw = deflate.deflate_decompress(data + _LAST_BLOCK, raw_size)
        except deflate.DeflateError:
            return None
    return as_bytes(raw) if len(raw) == raw_size else None


class ShardWriter:
    """Writes blocks, in order, to a file that the caller opens and closes."""

    def __init__(self, file: BinaryIO, compression: Compression) -> None:
        self._file = file
        self._is_gzip = compression == "gzip"
        self._rows: list[tuple[int, int, int, int, int]] = []
        self._size, self._crc32 = len(GZIP_HEADER) if self._is_gzip else 0, 0
        if self._is_gzip:
            file.write(GZIP_HEADER)

    def write_block(self, block: Block) -> None:
        self._rows.append((self._size, len(block.data), block.records, block.raw_size, block.crc32))
        self._crc32 = zlib_ng.crc32_combine(self._crc32, block.crc32, block.raw_size)
        self._file.write(block.data)
        self._size += len(block.data)

    def write_trailer(self) -> BlockTable:
        table = BlockTable(*np.array(self._rows, np.int64).reshape(-1, 5).T)
        if self._is_gzip:
            self._file.write(_LAST_BLOCK + _TRAILER.pack(self._crc32, table.raw_size.sum() % 2**32))
        return table
