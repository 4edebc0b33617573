"""The listing: one JSON line for each input file of a dataset.

A line is `[key, size, modified, [[size, modified] of each companion], details]`. Format version 1
has no `details`. They hold `digests`, and where they apply `links`, `storage` and `moved_to`.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.file_info import FileInfo
from shardmill.dataset.manifest import Manifest
from shardmill.input_formats.discovery import stat_input
from shardmill.sources.base import SampleStorage, StorageRegion

Stamps = tuple[tuple[int, int], ...]
"""The size and modification stamp of a file, then of each of its companions."""


class FileState(NamedTuple):
    size: int
    """Negative if the file was missing."""
    modified: int
    digest: str | None = None

    def differs_from(self, info: FileInfo) -> bool:
        """A file that has been deleted since is no difference: its records stay valid."""
        return info.exists and (self.size, self.modified) != (info.size, info.modified)


class ListingEntry(NamedTuple):
    key: str
    """What the indexes and `rejected.jsonl` call the file. A move does not change it."""
    states: tuple[FileState, ...]
    """Of the file, then of each of its companions."""
    links: tuple[tuple[str, FileState], ...] = ()
    """The linked, virtual and external sources, by `get_link_location`."""
    storage: tuple[SampleStorage, ...] = ()
    """The samples that have no array of their own. Files are named by `get_link_location`."""
    moved_to: str | None = None

    @property
    def location(self) -> str:
        """The file's last known path, relative to the root."""
        return self.moved_to or self.key

    @property
    def total_size(self) -> int:
        return sum(state.size for state in self.states if state.size > 0)

    def to_line(self) -> bytes:
        digests = [state.digest for state in self.states]
        details: dict[str, Any] = {"digests": digests} if any(digests) else {}
        if self.links:
            details["links"] = dict(self.links)
        if self.storage:
            details["storage"] = self.storage
        if self.moved_to:
            details["moved_to"] = self.moved_to
        own, *companions = (state[:2] for state in self.states)
        return f"{json.dumps([self.key, *own, companions, details])}\n".encode()

    @classmethod
    def from_line(cls, line: bytes) -> "ListingEntry":
        key, size, modified, companions, *rest = json.loads(line)
        details = rest[0] if rest else {}
        stamps = [(size, modified), *companions]
        digests = details.get("digests") or [None] * len(stamps)
        return cls(
            key,
            tuple(FileState(s[0], s[1], digest) for s, digest in zip(stamps, digests, strict=True)),
            tuple((name, FileState(*state)) for name, state in details.get("links", {}).items()),
            tuple(_parse_storage(*sample) for sample in details.get("storage", ())),
            details.get("moved_to"),
        )


def _parse_storage(path: str, features: Mapping[str, Any], is_divided: bool) -> SampleStorage:
    regions = {
        name: tuple(
            StorageRegion(file, array, address, bounds and tuple(map(tuple, bounds)))
            for file, array, address, bounds in rows
        )
        for name, rows in features.items()
    }
    return SampleStorage(path, regions, is_divided)


def get_link_location(root: str, path: str) -> str:
    """Relative if `path` is below `root`, so that it survives moving the root."""
    return path.removeprefix(root.rstrip("/") + "/")


def get_link_path(root: str, location: str) -> str:
    """The inverse of `get_link_location`."""
    return location if storage.is_remote(location) else storage.join_path(root, location)


def get_file_stamps(file: InputFile) -> Stamps:
    return tuple((info.size, info.modified) for info in (file.info, *file.companions))


def hash_stamps(files: Iterable[InputFile]) -> str:
    """The hash of the lines without `details`, so that it is equal in every format version."""
    hasher = hashlib.sha256()
    for file in files:
        stamps = get_file_stamps(file)
        hasher.update(f"{json.dumps([file.key, *stamps[0], stamps[1:]])}\n".encode())
    return hasher.hexdigest()


def read_entries(
    directory: str, manifest: Manifest, *, only_linked: bool = False
) -> Iterator[ListingEntry]:
    """`only_linked` skips most entries without `links` before they are parsed."""
    with storage.open_read(storage.join_path(directory, manifest.inputs.listing)) as file:
        for line in file:
            if not only_linked or b'"links"' in line:
                yield ListingEntry.from_line(line)


def read_listing(directory: str, manifest: Manifest) -> dict[str, Stamps]:
    return {
        entry.key: tuple(state[:2] for state in entry.states)
        for entry in read_entries(directory, manifest)
    }


def find_changed_links(root: str, entry: ListingEntry) -> Iterator[tuple[FileState, FileInfo]]:
    """The recorded and the current state of each linked file that changed or has appeared."""
    for location, state in entry.links:
        if state.differs_from(info := stat_input(get_link_path(root, location))):
            yield state, info
