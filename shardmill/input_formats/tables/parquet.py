"""Parquet files. A block is a row group, whose columns are streamed in batches."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.tables import base, leaves
from shardmill.input_formats.tables.base import Profile, Table, translate_arrow_errors
from shardmill.input_formats.tables.text import open_inflated
from shardmill.input_formats.tables.tree import TableTree
from shardmill.input_formats.trees import InputHandle
from shardmill.storage import spool

_BATCH_BYTES = 2 << 20
_MAX_BATCH_ROWS = 1 << 16

_footers: BoundedCache[FileInfo, tuple[pq.FileMetaData, dict[str, Profile]]] = BoundedCache(8)


def open_parquet(handle: InputHandle) -> TableTree:
    content = open_inflated(handle)
    metadata, profiles = _footers.get_value(handle.info) or (None, {})
    with translate_arrow_errors("the Parquet file"):
        file = pq.ParquetFile(
            spool.RangeStream(content.read_at, content.size),
            metadata=metadata,
            buffer_size=max(4 * content.request_bytes, 256 << 10),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        schema = file.schema_arrow
        base.validate_names(schema.names, create_unreadable_error)

    def read_block(index: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        row_count = groups[index].num_rows * _BATCH_BYTES // max(groups[index].total_byte_size, 1)
        batch_rows = min(max(row_count, 1), _MAX_BATCH_ROWS)
        with translate_arrow_errors(f"row group {index}"):
            yield from file.iter_batches(batch_rows, [index], names, use_threads=False)

    row_counts = [group.num_rows for group in groups]
    if min(row_counts, default=0) < 0 or sum(row_counts) != file.metadata.num_rows:
        raise create_unreadable_error("the row counts in the Parquet footer disagree.")
    table = Table(schema, row_counts, read_block, profiles, max(row_counts, default=None))
    if metadata is None:
        with translate_arrow_errors("the Parquet file"):
            profiles |= _profile_columns(handle.info, table, groups)
        _footers.put_value(handle.info, (file.metadata, profiles))
    return TableTree(handle, table)


def _profile_columns(info: FileInfo, table: Table, groups: list[Any]) -> dict[str, Profile]:
    """Scans only the integer columns that may hold nulls, according to the footer."""
    profiles, stop = {}, 0
    for field in table.schema:
        start, stop = stop, stop + leaves.count_stored_leaves(field)
        chunks = [group.column(index) for group in groups for index in range(start, stop)]
        all_statistics = (chunk.statistics for chunk in chunks)
        is_dense = all(s and s.has_null_count and not s.null_count for s in all_statistics)
        field_leaves = leaves.list_leaves([field])
        nbytes = sum(chunk.total_uncompressed_size for chunk in chunks) // len(field_leaves)
        for leaf in field_leaves:
            profiles[leaf.name] = Profile(nbytes=nbytes)
            if leaf.is_integral and not is_dense:
                scan = functools.partial(_scan_leaf, table, leaf)
                profiles[leaf.name] = Profile(*spool.load_index(info, leaf.name, scan))
    return profiles


def _scan_leaf(table: Table, leaf: leaves.Leaf) -> tuple[Any, ...]:
    profile = Profile()
    for index in range(len(table.row_counts)):
        for batch in table.read_block(index, [leaf.column]):
            values, _ = leaf.extract_values(batch.column(leaf.column))
            profile = leaves.update_profile(profile, values)
    return tuple(profile)
