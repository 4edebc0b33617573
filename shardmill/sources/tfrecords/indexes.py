"""Detects input files that belong to a shardmill dataset, whose shards have an index."""

import contextlib
import posixpath
from functools import lru_cache
from typing import Any, NamedTuple

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.manifest import MANIFEST, REPORT, Manifest, Shard, read_manifest
from shardmill.dataset.shard_reader import ShardReader


class IndexedShard(NamedTuple):
    directory: str
    shard: Shard
    manifest: Manifest


type DatasetFiles = dict[str, IndexedShard | None]
"""The files of a dataset by path. Side files map to None."""


class DatasetFinder:
    """Finds the dataset around a path. It caches remote lookups, so use one per conversion."""

    def __init__(self) -> None:
        self._remote_manifests: dict[str, FileInfo | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetFinder, ()  # A pickled copy starts with an empty cache.

    def list_files(self, path: str) -> DatasetFiles:
        """Returns the files of the nearest dataset in or above the directory of `path`."""
        manifest_info = self._find_manifest(path)
        return _read_file_list(manifest_info) if manifest_info else {}

    def open_reader(self, file: InputFile) -> ShardReader | None:
        """Returns None unless `file` is a shard with an index."""
        manifest_info = self._find_manifest(file.path)
        return _open_reader(file.info, manifest_info) if manifest_info else None

    def _find_manifest(self, path: str) -> FileInfo | None:
        directory = posixpath.dirname(path)
        if not storage.get_io_profile(path).has_high_latency:
            return _stat_nearest_manifest(directory)
        if directory not in self._remote_manifests:
            self._remote_manifests[directory] = _stat_nearest_manifest(directory)
        return self._remote_manifests[directory]


def _stat_nearest_manifest(directory: str) -> FileInfo | None:
    with contextlib.suppress(storage.DeniedError, PermissionError):  # Treated as no dataset.
        while not directory.endswith(":"):
            if (info := storage.stat_file(storage.join_path(directory, MANIFEST))).exists:
                return info
            if directory == (directory := posixpath.dirname(directory)):
                break
    return None


# The keys of these caches include the size and modification stamp of the files.
@lru_cache(maxsize=8)
def _read_file_list(manifest_info: FileInfo) -> DatasetFiles:
    directory = posixpath.dirname(manifest_info.path)
    files: DatasetFiles = {}
    with contextlib.suppress(ShardmillError):  # The manifest may be another program's.
        manifest = read_manifest(manifest_info.path)
        files = dict.fromkeys([MANIFEST, REPORT, *manifest.files])
        for shard in manifest.shards if manifest.is_readable else ():
            files[shard.name] = IndexedShard(directory, shard, manifest)
    return {storage.join_path(directory, name): shard for name, shard in files.items()}


@lru_cache(maxsize=16)
def _open_reader(shard_info: FileInfo, manifest_info: FileInfo) -> ShardReader | None:
    indexed = _read_file_list(manifest_info).get(shard_info.path)
    if indexed and storage.file_exists(storage.join_path(indexed.directory, indexed.shard.index)):
        return open_shard(indexed.directory, indexed.shard, indexed.manifest)
    return None
