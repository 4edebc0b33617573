"""Collects listing entries on the workers that partition the files, and merges them into the listing."""

import functools
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill import storage
from shardmill.core.batch import DEFERRAL_NOTE_SUFFIX, InputFile, Note, NoteKind
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.engine.checkpoints import CheckpointStore
from shardmill.engine.match.file_digests import OpenForWritingError, compute_digest, validate_closed
from shardmill.engine.match.files import MatchResult
from shardmill.engine.match.listing import FileState, ListingEntry, get_link_location
from shardmill.engine.serialization import PagedSequence, deserialize_data, serialize_data
from shardmill.sources.base import LinkReport, SampleStorage

_PROBED_FILE_COUNT = 32
"""At each end of the matched files, where a file that is being written usually sorts."""


class ListingSpec(NamedTuple):
    root: str
    defers_open_files: bool = False
    """Whether a file with a writer is left for the next append, instead of failing the run."""
    directory: str | None = None
    """Where the entries are saved, if anywhere."""


def create_deferral_note(file: InputFile) -> Note:
    return Note(f"left '{file.key}' {DEFERRAL_NOTE_SUFFIX}", kind=NoteKind.DEFERRED)


def defer_open_files(matched: MatchResult, *, is_append: bool, allow_empty: bool) -> MatchResult:
    """Excludes partly written files from layout inference. The workers check all other files."""
    files, notes = matched.files, {}
    for file in files[:_PROBED_FILE_COUNT] + files[_PROBED_FILE_COUNT:][-_PROBED_FILE_COUNT:]:
        try:
            validate_closed(file.info, *file.companions)
        except OpenForWritingError:
            notes[file.key] = create_deferral_note(file)
            if not is_append or (len(notes) == len(files) and not allow_empty):
                raise
    if not notes:
        return matched
    return replace(matched.omit_keys(notes), other_notes=[*matched.other_notes, *notes.values()])


class ListingCollector:
    """The entries of one file group. Its `add_` methods raise `OpenForWritingError`."""

    def __init__(self, spec: ListingSpec) -> None:
        self.spec = spec
        self._states: dict[str, tuple[FileState, ...]] = {}
        self._links: dict[str, dict[str, FileState]] = {}
        self._storage: dict[str, list[SampleStorage]] = {}
        self._deferred_keys: set[str] = set()
        self._get_shared_state = functools.cache(_get_state)

    def add_file(self, file: InputFile) -> None:
        companions = map(self._get_shared_state, file.companions)
        self._states[file.key] = (_get_state(file.info), *companions)

    def add_links(self, file: InputFile, report: LinkReport) -> None:
        get_location = functools.partial(get_link_location, self.spec.root)
        links = self._links.setdefault(file.key, {})
        for info in report.files:
            links[get_location(info.path)] = self._get_shared_state(info)
        if report.storage:
            self._storage.setdefault(file.key, []).append(report.storage.map_files(get_location))

    def defer_file(self, file: InputFile) -> None:
        self._deferred_keys.add(file.key)

    def get_entry(self, file: InputFile) -> ListingEntry:
        """A file that `--limit` kept from being partitioned has no digests."""
        key, root = file.key, self.spec.root
        states = self._states.get(key) or tuple(
            FileState(info.size, info.modified) for info in (file.info, *file.companions)
        )
        location = key if file.path == f"{root}/{key}" else posixpath.relpath(file.path, root)
        links, samples = self._links.get(key, {}), self._storage.get(key, ())
        moved_to = None if location == key else location
        return ListingEntry(key, states, tuple(links.items()), tuple(samples), moved_to)

    def save_entries(self, order: tuple[int, ...], files: Iterable[InputFile]) -> None:
        """A file range, whose `order` has several elements, is only saved if it has links."""
        if self.spec.directory and (len(order) == 1 or self._links):
            entries = PagedSequence.from_items(
                self.get_entry(f) for f in files if f.key not in self._deferred_keys
            )
            path = storage.join_path(self.spec.directory, "-".join(map(str, order)))
            storage.write_bytes(
                path, serialize_data((entries, sorted(self._deferred_keys))), durable=False
            )


def _get_state(info: FileInfo) -> FileState:
    return FileState(info.size, info.modified, compute_digest(info))


@dataclass(frozen=True)
class MergedListing:
    """What all workers saved in one attempt."""

    file_groups: list[PagedSequence[ListingEntry]]
    file_ranges: dict[str, list[ListingEntry]]
    deferred_keys: frozenset[str]

    @classmethod
    def from_checkpoints(
        cls, checkpoints: CheckpointStore, name: str, group_count: int
    ) -> "MergedListing":
        paths = {
            tuple(map(int, posixpath.basename(info.path).split("-"))): info.path
            for info in storage.match_below(checkpoints.get_path(name), "*")
        }
        orders = sorted(paths)
        file_groups, deferred_keys = [], set()
        file_ranges: dict[str, list[ListingEntry]] = {}
        thread_count = storage.get_io_profile(checkpoints.directory).thread_count
        contents = map_in_order(storage.read_bytes, map(paths.__getitem__, orders), thread_count)
        for order, (entries, keys) in zip(orders, map(deserialize_data, contents), strict=True):
            deferred_keys.update(keys)
            if len(order) == 1:
                file_groups.append(entries)
            else:
                file_ranges.setdefault(entries[0].key, []).append(entries[0])
        if len(file_groups) != group_count:
            raise checkpoints.create_damage_error(name)
        return cls(file_groups, file_ranges, frozenset(deferred_keys))

    def __iter__(self) -> Iterator[ListingEntry]:
        for entry in (entry for group in self.file_groups for entry in group):
            if file_ranges := self.file_ranges.get(entry.key):
                parts = [entry, *file_ranges]
                links = {name: state for part in parts for name, state in part.links}
                samples = tuple(sample for part in parts for sample in part.storage)
                yield entry._replace(links=tuple(links.items()), storage=samples)
            else:
                yield entry
