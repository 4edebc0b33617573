"""Finds samples, files or groups that are in more than one split."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations
from typing import IO

import numpy as np

from shardmill.core.columns import Columns
from shardmill.core.features import Array, format_values
from shardmill.core.hashing import hash_bytes, hash_numbers, hash_values
from shardmill.core.tuning import TUNING
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.shard_reader import ShardReader
from shardmill.dataset.side_files import read_statistics
from shardmill.engine.splitters import get_group_path
from shardmill.loaders.dataset import Dataset

_ENTRY = np.dtype([("hash", "u8"), ("record", "i8"), ("split", "u2")])
_LOCATION_LEVELS = ("sample", "file", "group")


class LeakFinder:
    """Keeps a hash of each group in each split, and one record of it, in `spill_file`.

    The file holds sorted runs, and is read back one hash range at a time, which bounds memory.
    """

    def __init__(self, manifest: Manifest, spill_file: IO[bytes]) -> None:
        self._manifest, self._splits, self._file = manifest, list(manifest.splits), spill_file
        level = manifest.recipe.get("group_by")
        self.level = str(level) if level in (*_LOCATION_LEVELS, *manifest.features) else "sample"
        range_count = manifest.written // TUNING.leak_buffer_entries + 1
        self._edges = np.arange(1, range_count, dtype=np.uint64) * ((2**64 - 1) // range_count)
        self._buffer, self._buffered_count = list[Array](), 0
        self._run_offsets: list[Array] = []
        """For each sorted run in the file, where its ranges begin, and where it ends."""
        self._get_location_hashes = lru_cache(maxsize=1)(self._hash_locations)
        self._shard_offsets, counts = dict[str, int](), Counter[str]()
        for shard in manifest.shards:
            self._shard_offsets[shard.name] = counts[shard.split]
            counts[shard.split] += shard.records
        self._misassigned: dict[str, str] = {}
        """By split, the first record whose value of `split_by` is not one of that split."""

    def add_records(self, reader: ShardReader, first: int, count: int, columns: Columns) -> None:
        self._check_split_values(reader, first, columns)
        if self.level in _LOCATION_LEVELS:
            location, row, _ = reader.sources.get_key_columns(np.arange(first, first + count))
            hashes = self._get_location_hashes(reader)[location]
            hashes = hash_numbers(row, hashes) if self.level == "sample" else hashes
        else:
            hashes = hash_values(columns[self.level])
        distinct, indices = np.unique(hashes, return_index=True)
        entries = np.empty(len(distinct), _ENTRY)
        entries["hash"], entries["split"] = distinct, self._splits.index(reader.shard.split)
        entries["record"] = indices + first + self._shard_offsets[reader.shard.name]
        self._buffer.append(entries)
        self._buffered_count += len(entries)
        if self._buffered_count >= TUNING.leak_buffer_entries:
            self._flush_buffer()

    def _check_split_values(self, reader: ShardReader, first: int, columns: Columns) -> None:
        recipe, split = self._manifest.recipe, reader.shard.split
        name = recipe.get("split_by", "hash")
        if name in ("hash", "order", *self._manifest.normalized_from) or name not in columns:
            return
        listed = recipe["split"].get(split, ()) if "split" in recipe else [split]
        values = format_values(columns[name], name)
        if unlisted := set(values).difference(value.encode() for value in listed):
            key = reader.sources[first + values.index(min(unlisted))]
            value = min(unlisted).decode(errors="replace")
            self._misassigned.setdefault(split, f"{key}, whose '{name}' is '{value}'")

    def _find_statistics_leaks(self, directory: str) -> Iterator[str]:
        """Statistics must not count more values than the records of `fit_splits` hold."""
        manifest, fit_splits = self._manifest, self._manifest.recipe.get("fit_splits")
        if not (fit_splits and manifest.normalized_from) or "statistics" in manifest.recipe:
            return
        record_count = sum(manifest.splits.get(split, 0) for split in set(fit_splits))
        # Windows of one array share statistics, which count the rows of all of them.
        record_count *= (
            sum(len(w["offsets"]) for w in manifest.recipe.get("window", {}).values()) or 1
        )
        for name, statistics in read_statistics(directory, manifest).items():
            if not (feature := manifest.features[name]).varies:
                limit = record_count * math.prod(size or 0 for size in feature.shape)
                if (count := int(statistics.count.sum())) > limit:
                    yield (
                        f"The statistics of '{name}' leak: they count {count:,} values, and "
                        f"{', '.join(fit_splits)} hold {limit:,}. Convert again with --overwrite."
                    )

    def _hash_locations(self, reader: ShardReader) -> Array:
        is_dataset = self._manifest.recipe.get("sample") == "dataset"
        names = [
            f"{file}\0{get_group_path(path, self.level, is_dataset)}"
            for file, path in reader.sources.locations
        ]
        return hash_bytes([ascii(name).encode() for name in names])

    def _flush_buffer(self) -> None:
        run = np.concatenate([np.empty(0, _ENTRY), *self._buffer])
        run, self._buffer, self._buffered_count = run[np.argsort(run["hash"], kind="stable")], [], 0
        bounds = np.array([0, *run["hash"].searchsorted(self._edges), len(run)])
        self._run_offsets.append(self._file.tell() + bounds * _ENTRY.itemsize)
        self._file.write(run.tobytes())

    def find_leaks(self, directory: str) -> Iterator[str]:
        for split, example in self._misassigned.items():
            yield f"'{split}' leaks: it holds {example}. Convert again with --overwrite."
        yield from self._find_statistics_leaks(directory)
        self._flush_buffer()
        counts: Counter[tuple[str, str]] = Counter()
        examples: dict[tuple[str, str], tuple[int, int]] = {}
        for index in range(len(self._edges) + 1):
            chunks = []
            for offsets in self._run_offsets:
                self._file.seek(offsets[index])
                chunks.append(self._file.read(offsets[index + 1] - offsets[index]))
            entries = np.frombuffer(b"".join(chunks), _ENTRY)
            by_split = {name: entries[entries["split"] == n] for n, name in enumerate(self._splits)}
            for pair in combinations(by_split, 2):
                left, right = (by_split[split] for split in pair)
                shared, i, j = np.intersect1d(left["hash"], right["hash"], return_indices=True)
                if len(shared):
                    counts[pair] += len(shared)
                    examples.setdefault(pair, (left["record"][i[0]], right["record"][j[0]]))
        for pair, records in examples.items():
            keys = [
                Dataset(directory, self._manifest, split).source(record)
                for split, record in zip(pair, records, strict=True)
            ]
            yield (
                f"'{pair[0]}' and '{pair[1]}' leak: grouped by {self.level}, they share "
                f"{counts[pair]:,}, such as {keys[0]} and {keys[1]}. Convert again with --overwrite."
            )
