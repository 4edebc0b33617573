"""Recognises a recorded file by its content, under another path or modification time."""

import contextlib
import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import ShardmillError
from shardmill.engine.append.recorded_records import AppendTarget
from shardmill.engine.match.file_digests import (
    MAX_FULL_DIGEST_BYTES,
    OpenForWritingError,
    compute_digest,
)
from shardmill.engine.match.files import resolve_key
from shardmill.engine.match.listing import FileState, ListingEntry
from shardmill.engine.match.listing_collector import ListingCollector, ListingSpec
from shardmill.engine.match.partitioning import partition_files
from shardmill.input_formats.discovery import stat_input

_NANOSECONDS_PER_SECOND = 10**9


class MoveDetector:
    """Pairs `files`, which are new or have changed, with `entries` that no unchanged file matches.

    A sampled digest only rules files out. Unless the name and an exact modification time agree as
    well, a large file is converted in memory and compared with the records of the entry.
    """

    def __init__(
        self, target: AppendTarget, files: Sequence[InputFile], entries: Collection[ListingEntry]
    ) -> None:
        self._target, self._is_remote = target, storage.is_remote(target.root)
        sizes = {entry.states[0].size for entry in entries}
        self._files = {f.key: f for f in files if f.info.exists and f.info.size in sizes}
        self._collector = ListingCollector(ListingSpec(target.root))
        self._current: dict[str, ListingEntry] = {}
        for file in self._files.values():
            with contextlib.suppress(OpenForWritingError):
                self._collector.add_file(file)
                self._current[file.key] = self._collector.get_entry(file)
        contents = {self._get_content_id(entry.states[0]) for entry in self._current.values()}
        sizes = {size for size, _ in contents}
        self._entries = {
            entry.key: entry
            for entry in entries
            if (content := self._get_content_id(entry.states[0])) in contents
            or (content[1] is None and content[0] in sizes)
        }
        self._partitioned_keys: set[str] = set()
        self._compute_checksum = functools.cache(target.compute_file_checksum)
        self._moves: dict[str, ListingEntry] = {}

    def find_moves(self) -> dict[str, ListingEntry]:
        """The updated entry for the key of each file that is a recorded one."""
        self._entries = {k: entry for k, entry in self._entries.items() if self._is_gone(entry)}
        self._pair_files(self._has_equal_bytes)
        self._pair_files(self._has_equal_records)
        for file_key, entries in self._group_entries(lambda location: None):
            for entry in entries:
                self._validate_companions(self._files[file_key], entry)
        self._validate_entries_without_digest()
        return self._moves

    def _get_content_id(self, state: FileState) -> tuple[int, Hashable]:
        return state.size, state.modified if self._is_remote else state.digest

    def _is_gone(self, entry: ListingEntry) -> bool:
        """An entry whose own path is among the files counts too, since it may be that file."""
        state = entry.states[0]
        info = stat_input(resolve_key(self._target.root, entry.location))
        if entry.location in self._files or info.size != state.size:
            return True
        if info.modified == state.modified:
            return False
        try:
            return state.digest is None or compute_digest(info) != state.digest
        except OpenForWritingError:
            return False

    def _group_entries(
        self, get_name: Callable[[str], Hashable]
    ) -> Iterable[tuple[str, Iterable[ListingEntry]]]:
        """Each unpaired file, with the unpaired entries of equal digest and equal `get_name`."""
        groups: dict[Hashable, dict[str, ListingEntry]] = defaultdict(dict)
        for entry in self._entries.values():
            content = self._get_content_id(entry.states[0])
            groups[content, get_name(entry.location)][entry.key] = entry
        for key, current in self._current.items():
            group = groups.get((self._get_content_id(current.states[0]), get_name(key)))
            if group and key not in self._moves:
                yield key, group.values()
                if key in self._moves:
                    del group[self._moves[key].key]

    def _pair_files(self, is_equal: Callable[[InputFile, ListingEntry], bool]) -> None:
        """Among files of equal content, the same path has priority, and then the same name."""
        for get_name in (str, posixpath.basename, lambda location: None):
            for key, entries in self._group_entries(get_name):
                file = self._files[key]
                candidates = (entry for entry in entries if self._may_have_moved(entry, file))
                if entry := next((entry for entry in candidates if is_equal(file, entry)), None):
                    current = self._describe_file(file, self._entries.pop(entry.key))
                    states = zip(entry.states, current.states, strict=True)
                    self._moves[key] = current._replace(
                        key=entry.key,
                        states=tuple(new if new.size >= 0 else old for old, new in states),
                        moved_to=None if key == entry.key else key,
                    )

    def _may_have_moved(self, entry: ListingEntry, file: InputFile) -> bool:
        """False if its file is still at another path, and only a companion or link changed."""
        at_path = self._files.get(entry.location)
        return not at_path or at_path.key == file.key or entry.states[0].differs_from(at_path.info)

    def _describe_file(self, file: InputFile, entry: ListingEntry) -> ListingEntry:
        """The entry that `file` would get. It is only partitioned if `entry` has links to compare."""
        if (entry.links or entry.storage) and file.key not in self._partitioned_keys:
            self._partitioned_keys.add(file.key)
            for _ in partition_files(self._target.source, [file], self._collector):
                pass
        return self._collector.get_entry(file)

    def _list_equal_states(
        self, file: InputFile, entry: ListingEntry
    ) -> list[tuple[FileState, FileState]] | None:
        """Recorded and current states of all files behind the samples. None if a digest differs."""
        try:
            current = self._describe_file(file, entry)
        except OpenForWritingError:
            return None
        links = [[state for _, state in e.links if state.size >= 0] for e in (entry, current)]
        if len(links[0]) != len(links[1]):
            return None
        pairs = [*zip(entry.states, current.states, strict=True), *zip(*links, strict=True)]
        pairs = [(old, new) for old, new in pairs if new.size >= 0]
        is_equal = all(self._get_content_id(old) == self._get_content_id(new) for old, new in pairs)
        return pairs if is_equal else None

    def _has_equal_bytes(self, file: InputFile, entry: ListingEntry) -> bool:
        pairs = self._list_equal_states(file, entry)
        has_same_name = posixpath.basename(file.key) == posixpath.basename(entry.location)
        return pairs is not None and all(
            self._is_remote
            or old.size <= MAX_FULL_DIGEST_BYTES
            or (has_same_name and _have_same_exact_time(old, new))
            for old, new in pairs
        )

    def _has_equal_records(self, file: InputFile, entry: ListingEntry) -> bool:
        pairs = self._list_equal_states(file, entry)
        if pairs is None or entry.key not in self._target.splits_by_key:
            return False
        if self._target.manifest.is_readable:
            return self._compute_checksum(file) == self._recorded_checksums[entry.key]
        if all(_have_same_exact_time(old, new) for old, new in pairs):
            return True
        if entry.location != file.key:
            raise self._create_candidate_error(file, entry, "its shards cannot be compared")
        return False

    @functools.cached_property
    def _recorded_checksums(self) -> Mapping[str, int]:
        return self._target.read_file_checksums(self._entries)

    def _validate_companions(self, file: InputFile, entry: ListingEntry) -> None:
        """A moved file with another companion is neither the recorded sample nor a new one."""
        if entry.location == file.key or entry.key not in self._target.splits_by_key:
            return
        states = zip(entry.states[1:], self._current[file.key].states[1:], strict=True)
        for info, (old, new) in zip(file.companions, states, strict=True):
            if info.exists and self._get_content_id(old) != self._get_content_id(new):
                raise ShardmillError(
                    f"{file.path} has the content of '{entry.location}', which is converted "
                    f"already, but its companion {info.path} has changed. --append only adds. "
                    "Restore the companion, or convert all again with --overwrite."
                )

    def _validate_entries_without_digest(self) -> None:
        """Format version 1 has no digests, so a file that may have moved stops the run."""
        by_size: dict[int, list[ListingEntry]] = defaultdict(list)
        for entry in self._entries.values():
            is_unknown = self._get_content_id(entry.states[0])[1] is None
            if is_unknown and entry.key in self._target.splits_by_key:
                by_size[entry.states[0].size].append(entry)
        is_comparable = self._target.manifest.is_readable
        for file in (self._files[key] for key in self._current if key not in self._moves):
            for entry in by_size[file.info.size]:
                if entry.location != file.key and (
                    entry.states[0].modified == file.info.modified
                    or not is_comparable
                    or self._compute_checksum(file) == self._recorded_checksums[entry.key]
                ):
                    reason = "format version 1 recorded no digest"
                    raise self._create_candidate_error(file, entry, reason)

    def _create_candidate_error(
        self, file: InputFile, entry: ListingEntry, reason: str
    ) -> ShardmillError:
        return ShardmillError(
            f"{file.path} may be '{entry.location}', which is converted already and is gone, but "
            f"{reason}. Move it back, exclude it from --input, or convert all again with "
            "--overwrite. If the data has moved, set --root to the directory that was "
            f"{self._target.manifest.inputs.root}."
        )


def _have_same_exact_time(old: FileState, new: FileState) -> bool:
    """Archives and some file systems give many files the same whole second."""
    return old.modified == new.modified and old.modified % _NANOSECONDS_PER_SECOND != 0
