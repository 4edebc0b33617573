"""A row group as a block: a chunk table, then one column chunk of one data page for each column.

Other readers locate chunks by the footer, and skip the chunk table. Ours need no footer: the shard's
index has the CRC-32 of the chunk table, which has the size and the CRC-32 of each chunk.
"""

import math
from collections.abc import Buffer, Callable, Iterable, Mapping
from typing import Any, NamedTuple

import deflate
import numpy as np

from shardmill.core.columns import Columns, count_samples_in_columns
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, Column, Field, get_shape_feature_name
from shardmill.output_formats.parquet import pages
from shardmill.output_formats.parquet.thrift import encode_i32, encode_struct
from shardmill.output_formats.tfrecord.blocks import FAST_LEVEL, Block, Compression
from shardmill.output_formats.tfrecord.framing import OVERHEAD

PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_MAX_PAGE_SIZE = 2**31 - 1
_TABLE_ROW = np.dtype(("<u4", 4))
"""A chunk's bytes before its data page's content; that content's size as stored and raw; a CRC-32."""


class DamagedRowGroupError(Exception):
    """A row group does not match its checksums."""


class ChunkMetadata(NamedTuple):
    """What the footer records of a column chunk. Offsets are relative to the block."""

    offset: int
    data_page_offset: int
    size: int
    raw_size: int
    entry_count: int


def list_columns(features: Mapping[str, Field]) -> dict[str, Field]:
    """The columns of a shard, in order. Nested lists cannot give the shape of an empty array."""
    shapes = {
        get_shape_feature_name(name): Field("int64", (len(field.shape),))
        for name, field in features.items()
        if field.varies
    }
    return dict(sorted({**features, **shapes}.items()))


def _create_codec(level: int | None = None) -> Any:
    import pyarrow as pa

    return pa.Codec("zstd", level or FAST_LEVEL)


def encode_row_group(
    columns: Columns, features: Mapping[str, Field], compression: Compression, level: int | None
) -> Block:
    """The block's `metadata` is a `ChunkMetadata` for each column."""
    compress = memoryview if compression == "none" else _create_codec(level).compress
    fields, count = list_columns(features), count_samples_in_columns(columns)
    columns = columns | {
        get_shape_feature_name(name): np.array([sample.shape for sample in columns[name]], np.int64)
        for name, field in features.items()
        if field.varies
    }
    table, parts, chunks = np.empty(len(fields), _TABLE_ROW), list[Buffer](), []
    offset = table.nbytes
    for index, (name, field) in enumerate(fields.items()):
        page, entry_count = pages.encode_page(columns[name], field)
        data = np.frombuffer(compress(page), np.uint8).data  # pyarrow exports a stale shape.
        if (size := max(len(page), len(data), entry_count)) > _MAX_PAGE_SIZE:
            raise ShardmillError(
                f"'{name}' needs a page of {size:,} bytes or values. Parquet's limit is 2**31 - 1."
            )
        element, _ = pages.get_element_type(field.dtype)
        dictionary, encoding, raw_size = b"", PLAIN, len(page)
        if pages.has_dictionary(element):
            entries, encoding = pages.build_dictionary(element), RLE_DICTIONARY
            stored = np.frombuffer(compress(entries), np.uint8).tobytes()
            sizes = len(entries), len(stored), deflate.crc32(stored)
            dictionary = _encode_page_header(_DICTIONARY_PAGE, sizes, (256, PLAIN)) + stored
            raw_size += len(entries) - len(stored)
        crc = deflate.crc32(data)
        details = entry_count, encoding, RLE, RLE
        prefix = dictionary + _encode_page_header(_DATA_PAGE, (len(page), len(data), crc), details)
        table[index] = len(prefix), len(data), len(page), deflate.crc32(prefix, crc)
        size, raw_size = len(prefix) + len(data), len(prefix) + raw_size
        chunks.append(ChunkMetadata(offset, offset + len(dictionary), size, raw_size, entry_count))
        parts += [prefix, data]
        offset += size
    # As for TFRecords, a row counts as at least `OVERHEAD` bytes, which bounds a shuffle's window.
    raw_size = max(sum(chunk.raw_size for chunk in chunks), OVERHEAD * count)
    return Block(b"".join([table.data, *parts]), count, raw_size, deflate.crc32(table.data), chunks)


def _encode_page_header(page_type: int, sizes: Iterable[int], details: Iterable[int]) -> bytes:
    """`sizes` ends with the CRC-32. `details` are the fields of the header of that `page_type`."""
    omitted = [None, None] if page_type == _DICTIONARY_PAGE else []
    nested = encode_struct(*map(encode_i32, details))
    return encode_struct(*map(encode_i32, (page_type, *sizes)), *omitted, nested).data


class RowGroupDecoder:
    """Decodes the row groups of shards that store `features`. Threads may share it."""

    def __init__(self, features: Mapping[str, Field], is_compressed: bool) -> None:
        self._fields, self._is_compressed = list_columns(features), is_compressed
        self._indices = {name: index for index, name in enumerate(self._fields)}

    def decode_columns(
        self,
        read_at: Callable[[int, int], Any],
        start: int,
        count: int,
        crc32: int,
        names: Iterable[str],
    ) -> Columns:
        """Reads only the chunk table at `start` and the chunks of `names`, by offset and size."""
        table_size = len(self._fields) * _TABLE_ROW.itemsize
        if len(data := read_at(start, table_size)) != table_size or deflate.crc32(data) != crc32:
            raise DamagedRowGroupError
        table = np.frombuffer(data, _TABLE_ROW).astype(np.int64)
        stops = start + table_size + table[:, :2].sum(axis=1).cumsum()
        codec = _create_codec() if self._is_compressed else None

        def read_values(name: str, value_count: int) -> Array:
            prefix_size, size, raw_size, crc = table[index := self._indices[name]].tolist()
            chunk = memoryview(read_at(int(stops[index]) - prefix_size - size, prefix_size + size))
            content = chunk[prefix_size:]
            if deflate.crc32(chunk[:prefix_size], deflate.crc32(content)) != crc:
                raise DamagedRowGroupError
            page = np.frombuffer(
                codec.decompress(content, raw_size) if codec else content, np.uint8
            )
            return pages.decode_page(page, self._fields[name], value_count)

        def read_column(name: str) -> Column:
            if not (field := self._fields[name]).varies:
                shape = count, *(size or 0 for size in field.shape)
                return read_values(name, math.prod(shape)).reshape(shape)
            shapes = np.asarray(read_column(get_shape_feature_name(name)))
            ends = shapes.prod(axis=1).cumsum().tolist()
            samples = np.split(read_values(name, ends[-1]), ends[:-1])
            return list(map(np.ndarray.reshape, samples, shapes.tolist()))

        return {name: read_column(name) for name in names}
