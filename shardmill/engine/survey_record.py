"""The result of the survey: a checkpoint for the scan, and then a side file for `--append`."""

import io
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

import numpy as np

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, Indices
from shardmill.core.hashing import crc32c
from shardmill.dataset.manifest import Manifest
from shardmill.sources.array_source import ArraySource

SURVEY = "index/survey.npz"

DIGEST_DTYPE = np.dtype("V16")
STRATUM_DTYPE = np.dtype([("group", "<u8"), ("class", "<u8"), ("count", "<i8"), ("split", "<i8")])
"""The samples of one class in one group. `group` and `class` are hashes."""


@dataclass
class Survey:
    """All arrays but `duplicates` cover the earlier runs too."""

    digests: Array = field(default_factory=lambda: np.empty(0, DIGEST_DTYPE))
    """Of the samples that `deduplicate` kept."""
    duplicates: Array = field(default_factory=lambda: np.empty(0, "<u8"))
    """The ascending key hashes of the samples that `deduplicate` filters in this run."""
    strata: Array = field(default_factory=lambda: np.empty(0, STRATUM_DTYPE))
    """Sorted by group."""
    join_keys: Array = field(default_factory=lambda: np.empty(0, "<u8"))
    """The ascending hashes of the table's keys that have a sample."""
    join_values: Array = field(default_factory=lambda: np.empty(0, "<u8"))
    """For each of `join_keys`, a hash of its rows."""
    table_hash: Array = field(default_factory=lambda: np.empty(0, "<u8"))
    """One element, which changes with the keys of the table."""
    unjoined_row_count: Array = field(default_factory=lambda: np.empty(0, "<i8"))
    """One element."""

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**arrays)

    @classmethod
    def from_dataset(cls, directory: str, manifest: Manifest | None) -> Self:
        if manifest is None or SURVEY not in manifest.side_files:
            return cls()
        path = storage.join_path(directory, SURVEY)
        content = storage.read_bytes(path) if storage.file_exists(path) else b""
        if f"{crc32c(content):08x}" != manifest.side_files[SURVEY]:
            raise ShardmillError(f"{path} is missing or damaged. Convert again with --overwrite.")
        return cls.from_bytes(content)

    @cached_property
    def assignments(self) -> tuple[Array, Indices]:
        """The group hashes and the splits of `strata`, contiguous for a binary search."""
        return self.strata["group"].copy(), self.strata["split"].copy()

    def to_bytes(self) -> bytes:
        np.savez(buffer := io.BytesIO(), **{f.name: getattr(self, f.name) for f in fields(self)})
        return buffer.getvalue()

    def validate_joined_rows(self, source: ArraySource) -> None:
        """Raises if a row that is in a record has changed or is gone."""
        index = source.load_join_index()
        is_changed = index.hash_rows(self.join_keys, source.joined_features) != self.join_values
        if is_changed.any():
            assert source.join is not None
            key = index.find_key(self.join_keys[is_changed][:1])
            example = "one that is no longer in it" if key is None else f"'{key}'"
            raise ShardmillError(
                f"{source.join.table}: the rows of converted samples have changed for "
                f"{is_changed.sum():,} of the keys, such as {example}. With --append the table may "
                "only grow. Restore the rows, or convert all again with --overwrite."
            )


def compute_table_hash(source: ArraySource) -> Array:
    """Covers the keys, which decide the samples that have a row."""
    return np.asarray(source.load_join_index().key_hashes.sum(keepdims=True))
