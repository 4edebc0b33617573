"""Reads a dataset's files and validates them against its manifest."""

import json
from collections.abc import Iterator

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.core.hashing import crc32c
from shardmill.core.statistics import Statistics, load_statistics
from shardmill.core.tuning import TUNING
from shardmill.dataset.manifest import REJECTED, STATISTICS, Manifest, Shard
from shardmill.dataset.rejection_log import count_samples
from shardmill.output_formats.base import SINKS, parse_sink


def read_statistics(directory: str, manifest: Manifest) -> dict[str, Statistics]:
    if STATISTICS not in manifest.side_files:
        return {}
    path = storage.join_path(directory, STATISTICS)
    if problem := _find_problem(path, manifest.side_files[STATISTICS]):
        raise ShardmillError(f"{problem} Copy the dataset again, or convert with --overwrite.")
    return load_statistics(storage.read_bytes(path))


def list_side_file_problems(directory: str, manifest: Manifest) -> Iterator[str]:
    listing_path = storage.join_path(directory, manifest.inputs.listing)
    if problem := _find_problem(listing_path, None, manifest.inputs.files):
        yield problem
    for name, checksum in manifest.side_files.items():
        path = storage.join_path(directory, name)
        if problem := _find_problem(path, checksum):
            yield problem
        elif name == REJECTED and (count := _count_rejected_samples(path)) != manifest.rejected:
            yield f"{path} lists {count:,} samples, and the manifest counts {manifest.rejected:,}."


def list_shard_problems(directory: str, manifest: Manifest, shard: Shard) -> Iterator[str]:
    """Checks a shard of any format by its checksum, and by reading it if its sink is installed."""
    path, entry = storage.join_path(directory, shard.name), manifest.recipe.get("shard_format", {})
    if problem := _find_problem(path, shard.crc32c):
        yield problem
    elif any(name in SINKS for name in entry):
        try:
            sink = parse_sink(entry).model_copy(update={"compression": manifest.compression})
            if (batches := sink.open_reader(path, manifest.features)) is None:
                return
            count = sum(len(next(iter(columns.values()))) for columns in batches)
        except Exception as error:  # A sink of another package may raise any type.
            yield f"{path} cannot be read as {manifest.file_format} ({error})."
        else:
            if count != shard.records:
                yield f"{path} has {count:,} records, and the manifest counts {shard.records:,}."


def _count_rejected_samples(path: str) -> int:
    # A format version 1 dataset can have millions of lines, so only shared lines are parsed.
    with storage.open_read(path) as file:
        return sum(count_samples(json.loads(line)) if b'"count": ' in line else 1 for line in file)


def _find_problem(path: str, checksum: str | None, expected_lines: int | None = None) -> str | None:
    if not storage.file_exists(path):
        return f"{path} is missing."
    crc = count = 0
    with storage.open_read(path) as file:
        while chunk := file.read(TUNING.read_chunk_bytes):
            crc = crc32c(chunk, crc)
            count += 0 if expected_lines is None else chunk.count(b"\n")
    if checksum not in (None, f"{crc:08x}"):
        return f"{path} has changed: it does not match its checksum in the manifest."
    if expected_lines not in (None, count):
        return f"{path} has {count:,} lines, and the manifest counts {expected_lines:,}."
    return None
