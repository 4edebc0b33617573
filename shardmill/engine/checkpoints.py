"""Stores a run's intermediate results in a hidden directory, so that a rerun can resume."""

import dataclasses
import pickle
from collections.abc import Mapping
from typing import Any

from isal import isal_zlib

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.engine.serialization import deserialize_data, serialize_data

WORK_DIRECTORY = ".shardmill"
LISTING, PLAN = "listing", "plan"
BASE_LISTING = "base-listing"
"""The entries of the dataset that the run appends to. The plan adds this run's for `LISTING`."""
INPUT_SUMMARY = "input-summary"


@dataclasses.dataclass(frozen=True)
class CheckpointStore:
    """Its name comes from the settings and the inputs, so other runs' work is never found."""

    directory: str

    def get_path(self, name: str) -> str:
        return storage.join_path(self.directory, name)

    def write(self, name: str, data: bytes) -> dict[str, int]:
        """Writes a file, and returns its entry for the `files` of `save_value`."""
        storage.write_bytes(self.get_path(name), data)
        return {name: len(data)}

    def save_value(
        self, name: str, value: Any, files: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Saves `value`, which stays valid while `files` have these sizes."""
        return self.write(name, isal_zlib.compress(serialize_data((value, dict(files or {}))), 1))

    def load_value(self, name: str) -> Any:
        """Returns the saved value, or None if it or one of its files is missing or damaged."""
        try:
            data = isal_zlib.decompress(storage.read_bytes(self.get_path(name)))
            value, files = deserialize_data(data)
        except (FileNotFoundError, isal_zlib.error, pickle.UnpicklingError):  # type: ignore[misc]
            return None
        is_intact = all(storage.stat_file(self.get_path(f)).size == n for f, n in files.items())
        return value if is_intact else None

    def require_value(self, name: str) -> Any:
        if (value := self.load_value(name)) is None:
            raise self.create_damage_error(name)
        return value

    def create_damage_error(self, name: str) -> ShardmillError:
        return ShardmillError(f"{self.get_path(name)} is gone or damaged. Run the command again.")
