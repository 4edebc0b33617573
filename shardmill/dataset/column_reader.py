"""The one interface between the loaders and a shard's format: blocks in, columns out."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from shardmill.core.columns import Columns, concatenate_columns
from shardmill.core.features import RECORD, Feature
from shardmill.core.image_encoding import decode_images, get_stored_features
from shardmill.dataset.manifest import Manifest, Shard
from shardmill.dataset.row_group_reader import RowGroupReader
from shardmill.dataset.shard_reader import ShardReader, Snapshot, decode_records
from shardmill.output_formats.tfrecord.blocks import BlockTable, Compression
from shardmill.output_formats.tfrecord.framing import RecordError, Records
from shardmill.output_formats.tfrecord.parse import parse_examples

BlockSelection = Sequence[tuple[ShardReader, list[int]]]
"""Shards, each with the indices of some of its blocks. A block is a row of the shard's index."""

ColumnReader = Callable[[BlockSelection, Mapping[str, Feature]], Columns]
"""Returns the given features of all records of the blocks, in order, or raises for any damage.

It runs on many threads. The arrays may be read-only or unaligned views.
"""


def read_tfrecord_columns(selection: BlockSelection, features: Mapping[str, Feature]) -> Columns:
    """Inflates, checks and parses all blocks at once, since each call contends for the GIL.

    With no `features`, the only column holds the unparsed records.
    """
    data = b"".join(piece for reader, blocks in selection for piece in reader.read_stored(blocks))
    tables = [[column[blocks] for column in reader.blocks] for reader, blocks in selection]
    table = BlockTable(*np.concatenate(tables, axis=1))
    origins = [(reader, block) for reader, blocks in selection for block in blocks]
    if (records := decode_records(data, selection[0][0].compression, table)) is None:
        records = Records.concatenate_all([reader.read_blocks(i, i + 1) for reader, i in origins])
    if not features:
        return {RECORD: np.array(records.get_payloads(), object)}
    try:
        return parse_examples(records, features)
    except RecordError as error:
        ends = np.cumsum(table.records)
        reader, block = origins[index := int(ends.searchsorted(error.record, "right"))]
        raise error.with_origin(reader.path, int(reader.firsts[block + 1] - ends[index])) from None


def read_parquet_columns(selection: BlockSelection, features: Mapping[str, Feature]) -> Columns:
    chunks = []
    for reader, blocks in selection:
        assert isinstance(reader, RowGroupReader)
        chunks += reader.read_columns(blocks, features)
    return decode_images(concatenate_columns(chunks), features)


COLUMN_READERS: dict[str, ColumnReader] = {
    "tfrecord": read_tfrecord_columns,
    "parquet": read_parquet_columns,
}
"""By the manifest's `file_format`."""


def open_shard(
    directory: str,
    shard: Shard,
    manifest: Manifest,
    snapshot: Snapshot | None = None,
    cache_directory: str | None = None,
) -> ShardReader:
    """The reader for the `file_format` of `manifest`."""
    if manifest.file_format == "parquet":
        is_compressed = manifest.compression != "none"
        features = dict(get_stored_features(manifest.features))
        return RowGroupReader(directory, shard, features, is_compressed, snapshot, cache_directory)
    compression = cast(Compression, manifest.compression)
    return ShardReader(directory, shard, compression, snapshot, cache_directory)
