"""Reads blocks of one shard, and detects that they are damaged or that the dataset was replaced.

An overwrite deletes the manifest before it moves any file, and writes the new manifest last. So a
file belongs to the opened dataset if the manifest still lists that dataset's shards *after* the
file was read. Only indexes and side files need that check: blocks are checked against their index.
"""

import math
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.core.tuning import TUNING
from shardmill.dataset import shard_index
from shardmill.dataset.block_cache import CacheEntry
from shardmill.dataset.manifest import MANIFEST, Manifest, Shard, read_manifest
from shardmill.output_formats.tfrecord import byte_ranges, framing, wire
from shardmill.output_formats.tfrecord.blocks import BlockTable, Compression, decompress_blocks
from shardmill.output_formats.tfrecord.framing import RecordError, Records

_FEATURES_PER_CHUNK = 256
_MAX_SEARCHED_RECORD_BYTES = 512
"""Up to this mean size, searching all bytes for headers is faster than a loop over the records."""
_REMEDY = "Copy it again, or convert with --overwrite."


class DatasetReplacedError(ShardmillError):
    """The files that a reader opened are no longer those in its directory."""


class Snapshot:
    """The files that a reader depends on. An append keeps all of them. Threads may share it."""

    def __init__(self, directory: str, checksums: Set[tuple[str, str]]) -> None:
        self.directory = directory
        self.error_message = (
            f"The dataset in {directory} was replaced or deleted after it was opened. "
            "Open it again to read the new one."
        )
        self._checksums = checksums
        self._validated: tuple[FileInfo, Manifest] | None = None

    def validate_manifest(self) -> Manifest:
        """Returns the current manifest, or raises `DatasetReplacedError`. Usually one `stat`."""
        info = storage.stat_file(storage.join_path(self.directory, MANIFEST))
        if (validated := self._validated) and validated[0] == info:
            return validated[1]
        with suppress(FileNotFoundError, NotADirectoryError):
            manifest, checksums = _load_manifest(info)
            if self._checksums <= checksums:
                self._validated = info, manifest
                return manifest
        raise DatasetReplacedError(self.error_message) from None

    @contextmanager
    def validate_read(self, *, has_index: bool = False) -> Iterator[None]:
        """Wraps the read of a file. One that `has_index` is validated only if the read fails."""
        try:
            yield
        except (ShardmillError, OSError):
            self.validate_manifest()
            raise
        if not has_index:
            self.validate_manifest()


@lru_cache(maxsize=4)
def _load_manifest(info: FileInfo) -> tuple[Manifest, Set[tuple[str, str]]]:
    """Cached, so that the readers of N shards do not parse a manifest of N entries each."""
    manifest = read_manifest(info.path)
    return manifest, manifest.checksums


def get_chunk_size(feature_count: int) -> int:
    """`TUNING.read_chunk_bytes`, or proportionally more for a wide table.

    Parsing has a fixed cost for each feature of each chunk. If the number of chunks grew with
    `feature_count`, the total would be quadratic in it.
    """
    return TUNING.read_chunk_bytes * max(feature_count, _FEATURES_PER_CHUNK) // _FEATURES_PER_CHUNK


class ShardReader:
    """Holds no open file, so it can be shared by threads, pickled and forked."""

    def __init__(
        self,
        directory: str,
        shard: Shard,
        compression: Compression,
        snapshot: Snapshot | None = None,
        cache_directory: str | None = None,
    ) -> None:
        self.directory = directory
        self.shard = shard
        self.compression = compression
        self.path = storage.join_path(directory, shard.name)
        self.snapshot = snapshot or Snapshot(directory, {(shard.name, shard.crc32c)})
        self.cache = CacheEntry(cache_directory, self.path, shard) if cache_directory else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardReader, (self.directory, self.shard, self.compression)

    @cached_property
    def blocks(self) -> BlockTable:
        """The block table, after validating that the shard exists and has the expected size."""
        if self.cache and (table := self.cache.read_table()):
            return table
        with self.snapshot.validate_read():
            if (size := storage.stat_file(self.path).size) < 0:
                problem = f"and all others are missing: there is no such file. {_REMEDY}"
                raise RecordError(0, problem, self.path)
            table = shard_index.read_blocks(self.directory, self.shard)
            if size != self.shard.size:
                complete_count = int(table.records[table.offset + table.size <= size].sum())
                sizes = f"it has {size:,} bytes, and the manifest says {self.shard.size:,}"
                record = min(complete_count, max(self.shard.records - 1, 0))
                problem = f"is where the file goes wrong: {sizes}. {_REMEDY}"
                raise RecordError(record, problem, self.path)
        if self.cache:
            self.cache.write_table(table)
        return table

    @property
    def raw_size(self) -> int:
        """The bytes of the records, before compression."""
        return int(self.blocks.raw_size.sum())

    @cached_property
    def firsts(self) -> Indices:
        """The index of each block's first record, followed by the record count."""
        return np.concatenate(([0], np.cumsum(self.blocks.records)))

    @cached_property
    def sources(self) -> shard_index.RecordSources:
        with self.snapshot.validate_read():
            return shard_index.read_sources(self.directory, self.shard)

    def find_block(self, record: int) -> int:
        return int(self.firsts.searchsorted(record, "right")) - 1

    def read(self, start: int, stop: int) -> Records:
        """The records from `start` up to `stop`, with one read of the blocks that hold them."""
        first = self.find_block(start)
        offset = int(self.firsts[first])
        records = self.read_blocks(first, self.find_block(stop - 1) + 1)
        return records.take(slice(start - offset, stop - offset))

    def list_block_ranges(self) -> list[tuple[int, int]]:
        """All blocks, as ranges of about `get_chunk_size` bytes."""
        sizes = self.blocks.raw_size
        chunk_size = get_chunk_size(len(self.snapshot.validate_manifest().features))
        bounds = [0, *find_split_points(sizes, chunk_size), len(sizes)] if len(sizes) else []
        return list(pairwise(bounds))

    def read_stored(self, blocks: list[int], *, refresh_cache: bool = False) -> list[bytes]:
        """The unverified bytes of `blocks`, in pieces. Adjacent blocks take one read."""
        if not self.cache:
            return self._fetch_runs(blocks)
        cached = [] if refresh_cache else self.cache.read_blocks(self.blocks, blocks)
        found = {block: data for block, data in zip(blocks, cached, strict=False) if data}
        if missing := [block for block in blocks if block not in found]:
            data = b"".join(self._fetch_runs(missing))
            bounds = pairwise(accumulate(self.blocks.size[missing].tolist(), initial=0))
            fetched = {block: data[i:j] for block, (i, j) in zip(missing, bounds, strict=True)}
            self.cache.write_blocks(self.blocks, fetched)
            found |= fetched
        return [found[block] for block in blocks]

    def _fetch_runs(self, blocks: list[int]) -> list[bytes]:
        runs: list[list[int]] = []
        offsets, sizes = self.blocks.offset[blocks].tolist(), self.blocks.size[blocks].tolist()
        for offset, size in zip(offsets, sizes, strict=True):
            if runs and sum(runs[-1]) == offset:
                runs[-1][1] += size
            else:
                runs.append([offset, size])
        with self.snapshot.validate_read(has_index=True), storage.open_ranges(self.path) as file:
            return [file.read_at(offset, size) for offset, size in runs]

    def read_blocks(self, start: int, stop: int) -> Records:
        pieces = self.read_stored(list(range(start, stop)), refresh_cache=True)
        return self.decode_blocks(b"".join(pieces), start, stop)

    def decode_blocks(self, data: bytes, start: int, stop: int) -> Records:
        """The records in `data`, which was read from the blocks from `start` up to `stop`."""
        table = BlockTable(*(column[start:stop] for column in self.blocks))
        if (records := decode_records(data, self.compression, table)) is not None:
            return records
        self.snapshot.validate_manifest()
        if stop - start > 1:
            blocks = [self.read_blocks(block, block + 1) for block in range(start, stop)]
            return Records.concatenate_all(blocks)
        first = int(self.firsts[start])
        raw = decompress_blocks(data, self.compression, int(table.raw_size[0]))
        try:
            if raw is not None:
                framing.unframe_records(raw)
        except RecordError as error:
            raise error.with_origin(self.path, first) from None
        raise self._create_damage_error(start)

    def _create_damage_error(self, block: int) -> RecordError:
        count = self.blocks.records[block]
        others = f"or one of the next {count - 1:,} " if count > 1 else ""
        problem = f"{others}is damaged: its block does not match the index. {_REMEDY}"
        return RecordError(int(self.firsts[block]), problem, self.path)


def load_block_tables(readers: Sequence[ShardReader]) -> list[BlockTable]:
    """Loads them concurrently from an object store, to hide its latency."""
    thread_count = storage.get_io_profile(readers[0].path).thread_count if readers else 1
    return list(map_in_order(attrgetter("blocks"), readers, min(thread_count, len(readers))))


def decode_records(data: bytes, compression: Compression, table: BlockTable) -> Records | None:
    """The records of concatenated blocks of any shards, or None if they do not match `table`."""
    raw_sizes, expected_crc = table.raw_size.tolist(), 0
    for crc, size in zip(table.crc32.tolist(), raw_sizes, strict=True):
        expected_crc = zlib_ng.crc32_combine(expected_crc, crc, size)
    raw = decompress_blocks(data, compression, sum(raw_sizes))
    if raw is None or isal_zlib.crc32(raw.data) != expected_crc:
        return None
    count = int(table.records.sum())
    has_one_size = (table.raw_size == table.records * (len(raw) // max(count, 1))).all()
    is_searched = not has_one_size and len(raw) <= _MAX_SEARCHED_RECORD_BYTES * count
    records = (is_searched and _search_examples(raw)) or framing.split_records(raw)
    return records if len(records) == count else None


def _search_examples(data: byte_ranges.Bytes) -> Records | None:
    """Splits small records of unequal size without a loop. Returns None unless the result is exact.

    A candidate has zeros in the high bytes of its length, and then the first tag of an Example.
    """
    is_start, is_zero = data[framing.HEADER :] == wire.FIRST, data == 0
    for byte_index in (3, 7):
        is_start &= is_zero[byte_index : byte_index - framing.HEADER]
    starts = np.flatnonzero(is_start)
    lengths = byte_ranges.get_window_view(data, 8)[starts].view("<i8")
    ends, is_kept = starts + lengths + framing.OVERHEAD, (lengths > 0) & (lengths < len(data))
    for _ in range(3):
        starts, ends = starts[is_kept], ends[is_kept]
        if np.array_equal(np.append(starts, len(data)), np.append(0, ends)):
            return Records(data, ends)
        is_kept = np.isin(starts, np.append(0, ends), kind="table")  # A record follows another.
    return None


def find_split_points(sizes: Indices, target: int) -> list[int]:
    """The indices that split the non-empty `sizes` into even groups of about `target`."""
    total = int(sizes.sum())
    groups = (np.cumsum(sizes) - sizes) // math.ceil(total / math.ceil(total / target))
    return list(map(int, np.flatnonzero(np.diff(groups)) + 1))
