"""Writes encoded row groups and the footer of a Parquet file. pyarrow serializes the schema."""

import io
from collections.abc import Mapping
from typing import BinaryIO, override

from shardmill.core.features import Field
from shardmill.output_formats.parquet import pages
from shardmill.output_formats.parquet.row_groups import (
    PLAIN,
    RLE,
    RLE_DICTIONARY,
    ChunkMetadata,
    list_columns,
)
from shardmill.output_formats.parquet.thrift import (
    Value,
    encode_i32,
    encode_i64,
    encode_list,
    encode_string,
    encode_struct,
)
from shardmill.output_formats.tfrecord.blocks import Block, BlockTable, Compression, ShardWriter

_MAGIC = b"PAR1"
_UNCOMPRESSED, _ZSTD = 0, 6
_PHYSICAL_TYPES = "BOOLEAN INT32 INT64 INT96 FLOAT DOUBLE BYTE_ARRAY FIXED_LEN_BYTE_ARRAY"


class ParquetWriter(ShardWriter):
    def __init__(
        self, file: BinaryIO, features: Mapping[str, Field], compression: Compression
    ) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        super().__init__(file, "none")
        self._size = file.write(_MAGIC)
        self._row_groups: list[Value] = []
        self._columns: list[list[Value]] = []
        """The fields of each `ColumnMetaData` that all row groups share."""
        columns, schema = list_columns(features), []
        for name, field in columns.items():
            element, last_axis = pages.get_element_type(field.dtype)
            column_type = pa.binary() if element.kind == "O" else pa.from_numpy_dtype(element)
            for size in reversed(field.shape + last_axis):
                column_type = pa.list_(pa.field("element", column_type, False), size or -1)
            schema.append(pa.field(name, column_type, False))
        pq.ParquetWriter(empty_file := io.BytesIO(), pa.schema(schema)).close()
        self._empty_footer = empty_file.getvalue()[len(_MAGIC) : -4 - len(_MAGIC)]
        codec = encode_i32(_UNCOMPRESSED if compression == "none" else _ZSTD)
        for name, leaf in zip(columns, pq.read_metadata(empty_file).schema, strict=True):
            encodings = [PLAIN, RLE]
            if pages.has_dictionary(pages.get_element_type(columns[name].dtype)[0]):
                encodings.append(RLE_DICTIONARY)
            path = [name, *["list", "element"] * leaf.max_repetition_level]
            lists = list(map(encode_i32, encodings)), list(map(encode_string, path))
            physical_type = encode_i32(_PHYSICAL_TYPES.split().index(leaf.physical_type))
            self._columns.append([physical_type, *map(encode_list, lists), codec])

    @override
    def write_block(self, block: Block) -> None:
        chunks = encode_list(list(map(self._encode_chunk, self._columns, block.metadata)))
        raw_size = encode_i64(sum(chunk.raw_size for chunk in block.metadata))
        self._row_groups.append(encode_struct(chunks, raw_size, encode_i64(block.records)))
        super().write_block(block)

    def _encode_chunk(self, shared_fields: list[Value], chunk: ChunkMetadata) -> Value:
        """A `ColumnChunk` of the block that starts at the current end of the file."""
        sizes = map(encode_i64, (chunk.entry_count, chunk.raw_size, chunk.size))
        data_offset = encode_i64(self._size + chunk.data_page_offset)
        has_dictionary = chunk.offset < chunk.data_page_offset
        dictionary_offset = encode_i64(self._size + chunk.offset) if has_dictionary else None
        metadata = encode_struct(*shared_fields, *sizes, None, data_offset, None, dictionary_offset)
        return encode_struct(None, encode_i64(0), metadata)

    @override
    def write_trailer(self) -> BlockTable:
        table = super().write_trailer()
        before, after = self._empty_footer.rsplit(_encode_row_fields(0, []), 1)
        footer = before + _encode_row_fields(int(table.records.sum()), self._row_groups) + after
        self._file.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)
        return table


def _encode_row_fields(row_count: int, row_groups: list[Value]) -> bytes:
    """`num_rows` and `row_groups` of `FileMetaData`. A field's ID is relative to the previous one."""
    return encode_struct(encode_i64(row_count), encode_list(row_groups)).data[:-1]
