"""A shard's index file: the offset of each block, and the source of each record."""

import errno
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.core.batch import Key, Keys, SourceLocation
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, Indices
from shardmill.dataset.manifest import Shard
from shardmill.output_formats.tfrecord.blocks import BlockTable
from shardmill.output_formats.tfrecord.framing import OVERHEAD

_REMEDY = "Copy the dataset again, or convert with --overwrite."


@dataclass(frozen=True, slots=True)
class RecordSources:
    """The keys of a shard's records, as runs of consecutive rows. -1 stands for no row or part."""

    locations: list[tuple[str, str]]
    """The key of a file, and a path inside it."""
    first: Indices
    """The index of each run's first record."""
    location: Indices
    row: Indices
    part: Indices

    def get_key_columns(self, records: Indices) -> tuple[Indices, Indices, Indices]:
        """The location, row and part of the records at the indices `records`."""
        run = np.searchsorted(self.first, records, "right") - 1
        return self.location[run], self.row[run] + records - self.first[run], self.part[run]

    def get_keys(self, records: Indices) -> Keys:
        """Only the `key` of each input file is set."""
        locations = (SourceLocation.from_key(file, path) for file, path in self.locations)
        return Keys(tuple(locations), *self.get_key_columns(records))

    def __getitem__(self, record: int) -> Key:
        location, row, part = np.ravel(self.get_key_columns(np.array([record]))).tolist()
        file, path = self.locations[location]
        return Key(file, path, row if row >= 0 else None, part if part >= 0 else None)


class Indexer:
    """Collects the keys of a shard's records, in their order, as runs of consecutive rows."""

    def __init__(self) -> None:
        self._locations: dict[str, int] = {}
        self._runs: list[tuple[Array, ...]] = [(np.empty(0, np.int8),) * 4]
        """In narrow integers, since after a shuffle each record is a run."""

    def add_keys(self, keys: Keys) -> None:
        ones = np.ones(len(keys), np.int8)
        count, location, row, part = _merge_runs(ones, keys.location, keys.row, keys.part)
        used, inverse = np.unique(location, return_inverse=True)
        used_locations = map(keys.locations.__getitem__, used.tolist())
        names = (f"{file.key}\0{path}" for file, path in used_locations)
        indices = [self._locations.setdefault(name, len(self._locations)) for name in names]
        self._runs.append((count, _narrow_dtype(np.array(indices, np.int64))[inverse], row, part))

    def add_indexer(self, other: "Indexer") -> None:
        """Appends the records of `other`."""
        indices = [self._locations.setdefault(n, len(self._locations)) for n in other._locations]
        mapping = _narrow_dtype(np.array(indices, np.int64))
        self._runs += [
            (count, mapping[location], *rest) for count, location, *rest in other._runs[1:]
        ]

    def serialize_index(self, blocks: BlockTable) -> bytes:
        columns = map(np.concatenate, zip(*self._runs, strict=True))
        count, location, row, part = _merge_runs(*columns)
        # Sorted, so that the bytes do not depend on how the keys were batched.
        names = sorted(self._locations)
        sorted_indices = np.argsort(np.fromiter(map(self._locations.__getitem__, names), np.int64))
        locations = bytearray(b"[")  # Incremental, as a list of pairs would double the memory.
        for position, name in enumerate(names):
            file, path = map(json.dumps, name.split("\0", 1))
            locations += f"{',' * bool(position)}[{file},{path}]".encode()
        locations += b"]"
        table, places = np.stack(blocks, axis=1).astype("<i8"), np.frombuffer(locations, np.uint8)
        place, index = _narrow_dtype(sorted_indices)[location], io.BytesIO()
        np.savez(index, blocks=table, places=places, count=count, place=place, row=row, part=part)
        return index.getvalue()


def _merge_runs(count: Array, location: Array, row: Array, part: Array) -> tuple[Array, ...]:
    """Merges each run that continues the previous one into it."""
    starts_run = np.ones(len(count), bool)
    starts_run[1:] = (np.diff(location) != 0) | (np.diff(part) != 0) | (np.diff(row) != count[:-1])
    starts_run[1:] |= row[:-1] < 0
    first = np.flatnonzero(starts_run)
    counts = _narrow_dtype(np.add.reduceat(count, first, dtype=np.int64))
    return counts, location[first], _narrow_dtype(row[first]), _narrow_dtype(part[first])


def _narrow_dtype(values: Indices) -> Array:
    return values.astype(np.min_scalar_type(-1 - int(values.max(initial=0))).newbyteorder("<"))


@contextmanager
def _open_index(directory: str, shard: Shard) -> Iterator[Any]:
    path = storage.join_path(directory, shard.index)
    try:
        with storage.open_read(path) as file, np.lib.npyio.NpzFile(file) as arrays:
            yield arrays
    except FileNotFoundError:
        raise ShardmillError(f"{path}, the index of {shard.name}, is missing. {_REMEDY}") from None
    except ShardmillError:
        raise
    except Exception as error:  # zipfile and numpy raise many types for damaged bytes.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # A storage error. None is an invalid bzip2 stream, and EINVAL an invalid offset.
        problem = f"{path} is damaged, or is not the index of {shard.name} ({error})."
        raise ShardmillError(f"{problem} {_REMEDY}") from None


def read_blocks(directory: str, shard: Shard) -> BlockTable:
    """The block table of a shard, checked against the manifest."""
    with _open_index(directory, shard) as arrays:
        table = BlockTable(*np.ascontiguousarray(arrays["blocks"].reshape(-1, 5).T, np.int64))
        ends = table.offset + table.size
        if table.records.sum() != shard.records:
            raise ValueError(f"it lists {table.records.sum():,} records, not {shard.records:,}")
        if (
            np.min(table, initial=0) < 0
            or np.max(table[:2], initial=0) > shard.size
            or (ends > shard.size).any()
            or (ends[:-1] != table.offset[1:]).any()
            or (table.raw_size // OVERHEAD < np.maximum(table.records, 1)).any()
        ):
            raise ValueError("its blocks do not fit the shard")
        return table


def read_sources(directory: str, shard: Shard) -> RecordSources:
    with _open_index(directory, shard) as arrays:
        pairs = json.loads(arrays["places"].tobytes())
        locations = [(str(file), str(path)) for file, path in pairs]
        columns = [arrays[name].ravel() for name in ("count", "place", "row", "part")]
        count, location, row, part = np.stack(columns, dtype=np.int64)
        if count.sum() != shard.records or ((location < 0) | (location >= len(locations))).any():
            raise ValueError("its sources do not fit the shard")
        return RecordSources(locations, np.cumsum(count) - count, location, row, part)
