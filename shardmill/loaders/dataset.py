"""`shardmill.open`: splits of a dataset, by index, in order or shuffled."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, SupportsIndex

import numpy as np
import pydantic

from shardmill import storage
from shardmill.core.batch import Key
from shardmill.core.columns import Columns, Sample, iterate_samples, map_arrays
from shardmill.core.errors import UsageError
from shardmill.core.features import RECORD, STRING, Feature
from shardmill.core.hashing import compute_digest
from shardmill.core.statistics import Statistics
from shardmill.core.tuning import TUNING
from shardmill.dataset.block_cache import reserve_entries
from shardmill.dataset.column_reader import COLUMN_READERS, BlockSelection, open_shard
from shardmill.dataset.manifest import Manifest, load_readable_manifest
from shardmill.dataset.shard_reader import ShardReader, Snapshot, get_chunk_size, load_block_tables
from shardmill.dataset.side_files import read_statistics
from shardmill.loaders.base import SeekableLoader, choose_split, validate_names
from shardmill.loaders.epoch_order import Blocks, compute_algorithm_digest, list_windows
from shardmill.loaders.rank_assignment import EpochRange, RankAssignment
from shardmill.loaders.window_reader import read_windows

_RECORD_FEATURE = Feature(STRING, (), "bytes_list")
_MAX_REQUESTS = 64
_ORDERED_CHUNK_SCALE = 4
_ROW_GROUP_CHUNK_DIVISOR = 4
"""Gives each task of a shuffle one row group, so that no columns are concatenated."""


def open(
    path: str | os.PathLike[str],
    split: str | Sequence[str] | None = None,
    *,
    features: str | Sequence[str] | None = None,
    cache_directory: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> "Dataset":
    """Opens one or more splits of the dataset in a directory. `split` is optional if there is one.

    Only `features` are parsed. Up to `cache_size` bytes of a dataset in a bucket are kept in
    `cache_directory`, which the processes of one machine can share.
    """
    directory = storage.make_absolute(path)
    cache = _parse_cache_options(cache_directory, cache_size)
    manifest = load_readable_manifest(directory)
    names = [None] if split is None else _parse_names("split", split)
    splits = [choose_split(name, list(manifest.splits), directory) for name in names]
    selected = None if features is None else _parse_names("features", features)
    if not (cache and storage.is_remote(directory)):
        return Dataset(directory, manifest, splits, selected)
    dataset = Dataset(directory, manifest, splits, selected, cache[0])
    ends = accumulate(reader.shard.size for reader in dataset.shards)
    readers = [reader for reader, end in zip(dataset.shards, ends, strict=True) if end <= cache[1]]
    tables = zip(readers, load_block_tables(readers), strict=True)
    reserve_entries(cache[0], {r.cache: table for r, table in tables if r.cache}, cache[1])
    return dataset


def _parse_names(parameter: str, value: object) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not (names and all(isinstance(n, str) for n in names) and len(set(names)) == len(names)):
        raise UsageError(
            f"{parameter} is {value!r}, and must be a name or a list of distinct names."
        )
    return list(map(str, names))


def _parse_cache_options(
    directory: str | os.PathLike[str] | None, size: int | str | None
) -> tuple[str, int] | None:
    if directory is None and size is None:
        return None
    from shardmill.core.units import Size

    if directory is None or size is None:
        raise UsageError("Give both cache_directory and cache_size, such as '50GB', or neither.")
    if storage.is_remote(directory := storage.make_absolute(directory)):
        raise UsageError(f"cache_directory is {directory}, and must be a local directory.")
    try:
        return directory, pydantic.TypeAdapter(Size).validate_python(size)
    except pydantic.ValidationError:
        raise UsageError(f"cache_size is {size!r}, and must be a size such as '50GB'.") from None


class Dataset(SeekableLoader):
    """A sequence of samples, each a dict of arrays. It can be pickled, and shared by threads."""

    def __init__(
        self,
        directory: str,
        manifest: Manifest,
        split: str | Sequence[str],
        features: Sequence[str] | None = None,
        cache_directory: str | None = None,
    ) -> None:
        self.directory, self.manifest, self._cache_directory = directory, manifest, cache_directory
        self.splits = [split] if isinstance(split, str) else list(split)
        self.split = "+".join(self.splits)
        stored = manifest.features or {RECORD: _RECORD_FEATURE}
        if features:
            validate_names(features, stored)
        self.features: Mapping[str, Feature] = {name: stored[name] for name in features or stored}
        self._snapshot = snapshot = Snapshot(directory, manifest.checksums)
        self.shards = [
            open_shard(directory, shard, manifest, snapshot, cache_directory)
            for name in self.splits
            for shard in manifest.shards
            if shard.split == name and shard.records
        ]
        self._statistics: dict[str, Statistics] | None = None
        self._first_indices = np.cumsum([0, *(reader.shard.records for reader in self.shards)])
        self._is_remote = storage.is_remote(directory)
        self._last_block: tuple[range, Columns] = range(0), {}

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.splits, list(self.features), self._cache_directory
        return Dataset, (self.directory, self.manifest, *options)

    def __repr__(self) -> str:
        # Grain compares this between runs to see that a checkpoint is of the same data. So it has
        # a digest of the split's content, and not the directory, which may be mounted elsewhere.
        features = [(name, f.dtype, f.shape) for name, f in sorted(self.features.items())]
        content_digest = compute_digest([features, self._list_checksums()])
        return f"<shardmill.Dataset {self.split!r}: {len(self)} records, digest {content_digest}>"

    def __len__(self) -> int:
        return int(self._first_indices[-1])

    def __getitem__(self, index: SupportsIndex) -> Sample:
        """One sample. It costs one block, or nothing if that block was the last one read."""
        index = self._normalize_index(index)
        self._validate_if_local()
        indices, columns = self._last_block
        if index not in indices:
            reader, record = self._locate_record(index)
            block = reader.find_block(record)
            indices = range(*(index - record + reader.firsts[block : block + 2]).tolist())
            columns = self._read_columns([(reader, [block])])
            self._last_block = indices, columns
        row = slice(index - indices.start, index - indices.start + 1)
        # Copies, since a view would keep the whole block alive.
        copies = {
            name: map_arrays(np.ndarray.copy, column[row]) for name, column in columns.items()
        }
        return next(iterate_samples(copies))

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Sample]:
        """Called by torch's `DataLoader` for a batch. The samples suit `default_collate`."""
        return [{name: _make_collatable(value) for name, value in self[i].items()} for i in indices]

    @property
    def statistics(self) -> dict[str, Statistics]:
        """The statistics that the conversion computed, by feature. All splits have the same."""
        self._validate_if_local()
        if self._statistics is None:
            with self._snapshot.validate_read():
                self._statistics = read_statistics(self.directory, self.manifest)
        return self._statistics

    def source(self, index: SupportsIndex) -> Key:
        """Where a record came from. The file is relative to `manifest.inputs.root`."""
        reader, record = self._locate_record(self._normalize_index(index))
        self._validate_if_local()
        return reader.sources[record]

    def describe_order(self) -> dict[str, Any]:
        return {
            "format": self.manifest.file_format,
            "split": self.split,
            "records": len(self),
            "digest of the shards": compute_digest(self._list_checksums()),
            "shuffle algorithm": compute_algorithm_digest(),
        }

    def read_ranges(
        self, assignment: RankAssignment, ranges: Sequence[EpochRange]
    ) -> Iterator[Columns]:
        if not self._cache_directory:  # Cached blocks stay valid, and must cost no request.
            self._snapshot.validate_manifest()
        chunk_size = get_chunk_size(len(self.manifest.features))
        if assignment.seed is None:  # A chunk has a fixed cost for the consumer too.
            chunk_size = max(chunk_size, _ORDERED_CHUNK_SCALE * TUNING.read_chunk_bytes)
        elif self.manifest.file_format == "parquet":
            chunk_size //= _ROW_GROUP_CHUNK_DIVISOR
        windows = chain.from_iterable(
            list_windows(self.shards, assignment, item, chunk_size, self.manifest.features)
            for item in ranges
        )
        # Remote reads are I/O-bound, so cores do not limit them. A shuffle makes many small ones.
        request_count = TUNING.max_reader_threads if assignment.seed is None else _MAX_REQUESTS
        thread_count = assignment.get_thread_count(request_count if self._is_remote else None)
        # A task sends its requests in turn, so each remote block of a shuffle gets its own.
        task_bytes = 1 if self._is_remote and not self._cache_directory else chunk_size
        return read_windows(windows, self._read_blocks, self.features, task_bytes, thread_count)

    def validate_files(self, assignment: RankAssignment) -> None:
        self._validate_if_local()
        if not self._is_remote and assignment.remaining is None:
            load_block_tables(self.shards)  # Checks each file's size.

    def build_native_tf_chunks(self, assignment: RankAssignment) -> Any:
        from shardmill.loaders import tensorflow, tensorflow_native

        needs_seek = assignment.seed is not None or assignment.remaining is not None
        if needs_seek or self._is_remote or self.manifest.file_format != "tfrecord":
            return super().build_native_tf_chunks(assignment)
        starts, stops = assignment.get_run_ranges(np.diff(self._first_indices))
        bounds = zip(self.shards, starts.tolist(), stops.tolist(), strict=True)
        if not (ranges := [(reader, i, j) for reader, i, j in bounds if i < j]):
            return tensorflow.build_generator_chunks(self, assignment)
        return tensorflow_native.build_shard_chunks(
            ranges, self.manifest, self._get_parsed_features()
        )

    def _list_checksums(self) -> list[tuple[int, str]]:
        return [(reader.shard.size, reader.shard.crc32c) for reader in self.shards]

    def _validate_if_local(self) -> None:
        """Makes even cached values fail once the dataset is replaced, where that needs no request."""
        if not self._is_remote:
            self._snapshot.validate_manifest()

    def _read_blocks(self, blocks: Blocks) -> Columns:
        pairs = zip(blocks.shard.tolist(), blocks.block.tolist(), strict=True)
        by_shard = groupby(pairs, operator.itemgetter(0))
        return self._read_columns([(self.shards[i], [b for _, b in run]) for i, run in by_shard])

    def _read_columns(self, selection: BlockSelection) -> Columns:
        return COLUMN_READERS[self.manifest.file_format](selection, self._get_parsed_features())

    def _get_parsed_features(self) -> Mapping[str, Feature]:
        return self.features if self.manifest.features else {}

    def _normalize_index(self, index: SupportsIndex) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A dataset takes the number of one record, as in ds[0]['x'], not {index!r}. "
                "For many records, use ds.batches(size)."
            ) from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no record {position}: '{self.split}' has {len(self):,}.")
        return position % len(self)

    def _locate_record(self, position: int) -> tuple[ShardReader, int]:
        shard = int(self._first_indices.searchsorted(position, "right")) - 1
        return self.shards[shard], position - int(self._first_indices[shard])


def _make_collatable(value: Any) -> Any:
    """`default_collate` rejects uint64 scalars and arrays of strings."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return np.asarray(value) if isinstance(value, np.uint64) else value
