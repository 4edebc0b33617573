"""Reads the row groups of a Parquet shard, which are the blocks of its index."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, override

from shardmill import storage
from shardmill.core.columns import Columns, concatenate_columns
from shardmill.core.features import Feature
from shardmill.dataset.manifest import Shard
from shardmill.dataset.shard_reader import ShardReader, Snapshot
from shardmill.output_formats.parquet.row_groups import DamagedRowGroupError, RowGroupDecoder
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.framing import Records


class RowGroupReader(ShardReader):
    """Its records are the rows as `Example`s, so code that compares records takes both formats."""

    def __init__(
        self,
        directory: str,
        shard: Shard,
        features: dict[str, Feature],
        is_compressed: bool,
        snapshot: Snapshot | None = None,
        cache_directory: str | None = None,
    ) -> None:
        super().__init__(directory, shard, "none", snapshot, cache_directory)
        self._features, self._is_compressed = features, is_compressed
        self._decoder = RowGroupDecoder(features, is_compressed)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroupReader, (self.directory, self.shard, self._features, self._is_compressed)

    def read_columns(self, blocks: list[int], names: Collection[str]) -> list[Columns]:
        """One item for each block. The cache holds whole blocks, so it needs all their columns."""
        if self.cache or len(names) == len(self._features):
            return list(self._decode_stored(b"".join(self.read_stored(blocks)), blocks, names))
        offsets = self.blocks.offset
        with self.snapshot.validate_read(has_index=True), storage.open_ranges(self.path) as file:
            return [self._decode_row_group(file.read_at, int(offsets[i]), i, names) for i in blocks]

    @override
    def decode_blocks(self, data: bytes, start: int, stop: int) -> Records:
        chunks = self._decode_stored(data, list(range(start, stop)), self._features)
        return encode_examples(concatenate_columns(list(chunks)), self._features)

    def _decode_stored(
        self, data: bytes, blocks: list[int], names: Collection[str]
    ) -> Iterator[Columns]:
        view, start = memoryview(data), 0
        for block in blocks:
            yield self._decode_row_group(lambda i, size: view[i : i + size], start, block, names)
            start += int(self.blocks.size[block])

    def _decode_row_group(
        self, read_at: Callable[[int, int], Any], start: int, block: int, names: Collection[str]
    ) -> Columns:
        count, crc32 = int(self.blocks.records[block]), int(self.blocks.crc32[block])
        try:
            return self._decoder.decode_columns(read_at, start, count, crc32, names)
        except DamagedRowGroupError:
            self.snapshot.validate_manifest()
            if self.cache:  # Replaces the copy, so that a read succeeds once the shard is restored.
                self.read_stored([block], refresh_cache=True)
            raise self._create_damage_error(block) from None
