"""Checks that a directory holds exactly the dataset that its manifest describes."""

import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple, SupportsInt

from shardmill import storage
from shardmill.core.columns import Columns
from shardmill.core.errors import MAX_LISTED_FILES, ShardmillError
from shardmill.core.hashing import crc32c
from shardmill.core.parallel import count_usable_cores, map_in_order
from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.core.units import format_count
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.manifest import Manifest, load_manifest
from shardmill.dataset.shard_reader import ShardReader
from shardmill.dataset.side_files import list_shard_problems, list_side_file_problems
from shardmill.engine.lease import Lease
from shardmill.output_formats.tfrecord.framing import RecordError, unframe_records
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.verification.leaks import LeakFinder

_SPOOL_BYTES = 16 << 20


class VerificationResult(NamedTuple):
    manifest: Manifest
    grouped_by: str | None
    """The level or feature that does not leak between splits. None if there is one split."""


def verify_dataset(
    path: str | os.PathLike[str], context: TaskContext = DEFAULT_CONTEXT
) -> VerificationResult:
    """Reads all of a dataset. Raises one error that lists whatever is wrong."""
    directory = storage.make_absolute(path)
    manifest = load_manifest(directory)
    problems = list(_list_manifest_problems(directory, manifest))
    if problems and Lease(directory).read_state().journal:
        raise ShardmillError(
            f"{directory} is being published, or its publication was interrupted. Change none of "
            "its files: wait for that conversion, or run its command again."
        )
    context.report_progress("verify", total=manifest.written)
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as file:
        finder = (
            LeakFinder(manifest, file)
            if manifest.is_readable and len(manifest.splits) > 1
            else None
        )
        for shard in manifest.shards:
            if not manifest.is_readable:
                problems += list_shard_problems(directory, manifest, shard)
                context.report_progress("verify", shard.records)
                continue
            reader = open_shard(directory, shard, manifest)
            try:
                for first_record, count, columns in _read_shard(reader, manifest):
                    if finder:
                        finder.add_records(reader, first_record, count, columns)
                    context.report_progress("verify", count)
                reader.sources  # noqa: B018 (Loading checks them.)
            except ShardmillError as error:
                problems.append(str(error))
        problems += finder.find_leaks(directory) if finder else ()
    raise_problems(directory, problems)
    return VerificationResult(manifest, finder.level if finder else None)


def raise_problems(directory: str, problems: Sequence[str]) -> None:
    """Raises one error that lists the problems, if there are any."""
    if problems:
        lines = "".join(f"\n  {line}" for line in problems[:MAX_LISTED_FILES])
        if len(problems) > MAX_LISTED_FILES:
            lines += f"\n  ... and {len(problems) - MAX_LISTED_FILES:,} more."
        raise ShardmillError(f"{directory} has {format_count(len(problems), 'problem')}:{lines}")


def _list_manifest_problems(directory: str, manifest: Manifest) -> Iterator[str]:
    if manifest.found != manifest.written + manifest.rejected:
        yield (
            f"The manifest does not add up: {manifest.found:,} samples were found, but "
            f"{manifest.written:,} are in its shards and {manifest.rejected:,} were rejected."
        )
    if len({shard.name for shard in manifest.shards}) < len(manifest.shards):
        yield "The manifest lists a shard twice."
    yield from list_side_file_problems(directory, manifest)
    # Files that a loader's glob could take for shards. Inputs may lie beside their outputs.
    owned_files = set(manifest.files)
    suffix = ".parquet" if manifest.file_format == "parquet" else ".tfrecord"
    name_patterns = {re.sub(r"\d+", "0", shard.name) for shard in manifest.shards}
    for subdirectory in sorted({posixpath.dirname(shard.name) for shard in manifest.shards}):
        parent = storage.join_path(directory, subdirectory).rstrip("/")
        for info in sorted(storage.match_below(parent, "*")):
            name = posixpath.join(subdirectory, posixpath.basename(info.path))
            has_suffix = suffix in name and parent != manifest.inputs.root
            has_shard_name = re.sub(r"\d+", "0", name) in name_patterns
            if (has_suffix or has_shard_name) and name not in owned_files:
                yield f"{info.path} looks like a shard, but is not in the manifest. Move it away."


def _read_shard(reader: ShardReader, manifest: Manifest) -> Iterator[tuple[int, int, Columns]]:
    """Reads every byte once. Yields the first record, the count and the columns of each chunk."""
    table, crc = reader.blocks, 0

    def parse_chunk(task: tuple[bytes, int, int]) -> tuple[int, int, Columns]:
        records, first_record = reader.decode_blocks(*task), int(reader.firsts[task[1]])
        try:
            unframe_records(records.data)
            columns = parse_examples(records, manifest.features) if manifest.features else {}
        except RecordError as error:
            raise error.with_origin(reader.path, first_record) from None
        return first_record, len(records), columns

    def read_bytes(size: SupportsInt) -> bytes:
        nonlocal crc
        data = file.read(int(size))
        crc = crc32c(data, crc)
        return data

    with storage.open_read(reader.path) as file:
        read_bytes(table.offset[:1].sum())
        ranges = reader.list_block_ranges()
        tasks = ((read_bytes(table.size[start:stop].sum()), start, stop) for start, stop in ranges)
        yield from map_in_order(parse_chunk, tasks, count_usable_cores())
        read_bytes(-1)
    if f"{crc:08x}" != reader.shard.crc32c:
        raise ShardmillError(
            f"{reader.path} has the checksum {crc:08x}, and the manifest says {reader.shard.crc32c}. "
            "Its records are whole, but other readers may refuse it. "
            "Copy it again, or convert with --overwrite."
        )
