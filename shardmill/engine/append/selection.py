"""Selects the matched files that an append must convert."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

from shardmill import storage
from shardmill.core.batch import InputFile, classify_note
from shardmill.core.errors import MAX_LISTED_FILES, ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.core.hashing import compute_digest
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.statistics import Statistics
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.side_files import read_statistics
from shardmill.engine.append.moves import MoveDetector
from shardmill.engine.append.recorded_records import TRANSIENT_NOTE_KINDS, AppendTarget, Baseline
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.aliases import (
    Alias,
    create_leak_error,
    find_path_difference,
    get_file_id,
    validate_alias,
)
from shardmill.engine.match.files import MatchResult, match_files, resolve_key, stat_input_file
from shardmill.engine.match.listing import (
    ListingEntry,
    find_changed_links,
    hash_stamps,
    read_entries,
)
from shardmill.engine.match.listing_collector import defer_open_files
from shardmill.engine.migration import extend_origins, migrate_manifest
from shardmill.engine.source_resolution import load_recorded_source
from shardmill.engine.survey_record import Survey, compute_table_hash
from shardmill.input_formats.discovery import stat_input
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import Source


class SelectedInputs(NamedTuple):
    """The files that a run converts. The defaults describe a run that does not append."""

    matched: MatchResult
    inputs_hash: str
    statistics: Mapping[str, Statistics] | None
    is_up_to_date: bool
    """Whether the published dataset already has these inputs."""
    resolved_source: Source | None = None
    baseline: Baseline = Baseline()
    baseline_listing: bytes = b""
    retained_file_count: int = 0


def hash_inputs(job: JobSpec, matched: MatchResult, *baseline_hashes: str) -> str:
    table_stamps = job.join_table[1:] if job.join_table else ()
    split_sizes = [len(files) for files in matched.by_split.values()]
    return compute_digest(
        [hash_stamps(matched.files), split_sizes, *baseline_hashes, *table_stamps]
    )


def select_append_inputs(
    job: JobSpec,
    manifest: Manifest,
    earlier_root: str | None,
    is_output: Callable[[str], bool],
    extends_features: bool,
) -> SelectedInputs:
    """Matches the files of `job` that the dataset of `manifest` lacks."""
    directory, source = job.output, load_recorded_source(job, manifest)
    entries = {entry.key: entry for entry in read_entries(directory, manifest)}
    converted_keys = _index_by_location(earlier_root or job.inputs.root or "", entries.values())
    matched = match_files(
        job,
        source,
        earlier_root=earlier_root,
        is_output=is_output,
        appending=True,
        converted_keys=converted_keys,
    )
    manifest = migrate_manifest(directory, manifest, matched.root, matched.files)
    reconsidered_keys: set[str] = set()
    if extends_features:
        manifest = extend_origins(job, manifest) or manifest
        reconsidered_keys = Baseline(directory, manifest).list_reconsidered_files()
    source = load_recorded_source(job, manifest)
    if isinstance(source, ArraySource) and source.join:
        survey = Survey.from_dataset(directory, manifest)
        survey.validate_joined_rows(source)
        if survey.table_hash != compute_table_hash(source):
            reasons = {RejectionReason.MISSING_ROW}
            reconsidered_keys |= Baseline(directory, manifest).list_reconsidered_files(reasons)
    selector = _FileSelector(AppendTarget(manifest, job, source, matched.root), matched, entries)
    matched, moved_entries = selector.select_new_files(reconsidered_keys), selector.moved_entries
    statistics = read_statistics(directory, manifest)
    matched = defer_open_files(matched, is_append=True, allow_empty=True)
    listing = b"".join(entry.to_line() for entry in (entries | moved_entries).values())
    retried_keys = frozenset(file.key for file in matched.files if file.key in entries)
    new_notes = (note.text for note in matched.notes if note.text not in manifest.notes)
    has_new_notes = any(classify_note(text) in TRANSIENT_NOTE_KINDS for text in new_notes)
    return SelectedInputs(
        matched,
        hash_inputs(job, matched, manifest.inputs_hash, hashlib.sha256(listing).hexdigest()),
        statistics,
        not (matched.files or moved_entries or has_new_notes),
        source,
        Baseline(directory, manifest, retried_keys),
        listing,
        len(entries) - len(retried_keys),
    )


def _index_by_location(root: str, entries: Iterable[ListingEntry]) -> dict[str, ListingEntry]:
    """A file that has moved to a path hides the deleted file that had that path before."""
    by_location = {}
    for entry in sorted(entries, key=lambda entry: entry.moved_to is not None):
        location = entry.location
        if location.startswith("../"):  # A new --root may contain it.
            location = posixpath.relpath(resolve_key(root, location), root)
        by_location[location] = entry
    return by_location


class _FileSelector:
    """Compares the `matched` files with the `entries` of the dataset's listing, by key."""

    def __init__(
        self, target: AppendTarget, matched: MatchResult, entries: Mapping[str, ListingEntry]
    ) -> None:
        self._target, self._root, self._matched = target, target.root, matched
        self._entries, self._by_location = entries, _index_by_location(self._root, entries.values())
        self._splits = {f.key: split for split, files in matched.by_split.items() for f in files}
        self.moved_entries: dict[str, ListingEntry] = {}
        """The entries whose path or stamps are outdated, by key, with the current ones."""

    def select_new_files(self, reconsidered_keys: Container[str]) -> MatchResult:
        """Selects the new files, and those without records that changed or are reconsidered."""
        target, matched = self._target, self._matched
        self._validate_converted_once()
        candidates, reconsidered_files, unmatched_entries = [], [], dict(self._entries)
        for file in matched.files:
            entry = self._by_location.get(file.key)
            if entry is None or self._has_changed(entry, file):
                candidates.append(file)
            else:
                del unmatched_entries[entry.key]
                if entry.key in reconsidered_keys and entry.key not in target.splits_by_key:
                    reconsidered_files.append(file)

        aliases = self._find_links_to_entries(candidates)
        alias_keys = {alias.file.key for alias in aliases}
        candidates = [file for file in candidates if file.key not in alias_keys]
        moves = MoveDetector(target, candidates, unmatched_entries.values()).find_moves()
        for alias in aliases:
            validate_alias(target.job, target.source, alias)
            self._validate_split(self._by_location[alias.original.key], alias.file)
        for file in candidates:
            if file.key in moves:
                self._validate_move(self._entries[moves[file.key].key], file)

        self.moved_entries = {entry.key: entry for entry in moves.values()}
        new_files = [file for file in candidates if file.key not in moves] + reconsidered_files
        self._validate_not_copied([f for f in new_files if f.key not in self._by_location])
        record_keys = self._assign_keys(new_files)
        by_split = {
            split: [f._replace(key=record_keys[f.key]) for f in files if f.key in record_keys]
            for split, files in matched.by_split.items()
        }
        return replace(matched, by_split=by_split, aliases=matched.aliases + aliases)

    def _has_changed(self, entry: ListingEntry, file: InputFile) -> bool:
        states = zip(entry.states, (file.info, *file.companions), strict=True)
        has_changed = any(state.differs_from(info) for state, info in states)
        return has_changed or any(find_changed_links(self._root, entry))

    def _validate_converted_once(self) -> None:
        """Format version 1 converted a file once for each of its names."""
        for file, original in self._matched.aliases:
            first, second = self._by_location.get(original.key), self._by_location.get(file.key)
            if first and second and first.states == second.states and not first.states[0].digest:
                raise ShardmillError(
                    f"{original.path} and {file.path} are the same file, and the dataset holds its "
                    "samples twice. Convert all again with --overwrite."
                )

    def _find_links_to_entries(self, files: Sequence[InputFile]) -> list[Alias]:
        """The `files` that are another name of a recorded file, which no glob need match any more."""
        if storage.is_remote(self._root):
            return []
        stamps, real_root = {file.info[1:] for file in files}, os.path.realpath(self._root)
        locations = {
            get_file_id(resolve_key(self._root, location)): location
            for location, entry in self._by_location.items()
            if entry.states[0][:2] in stamps
        }
        aliases = []
        for file in files:
            location = locations.get(get_file_id(file.path)) if locations else None
            if location is None and file.key not in self._by_location:
                location = posixpath.relpath(os.path.realpath(file.path), real_root)
            if location and location != file.key and (entry := self._by_location.get(location)):
                original = stat_input_file(self._target.source, self._root, location)
                if not self._has_changed(entry, original):
                    aliases.append(Alias(file, original))
                elif entry.key in self._target.splits_by_key and not os.path.islink(original.path):
                    raise _create_changed_error([location])
        return aliases

    def _validate_split(self, entry: ListingEntry, file: InputFile) -> None:
        if (split_index := self._splits[file.key]) is not None:
            split = self._target.job.splitter.names[split_index]
            if (recorded_split := self._target.splits_by_key.get(entry.key, split)) != split:
                original = stat_input_file(self._target.source, self._root, entry.location)
                raise create_leak_error(original, recorded_split, file, split)

    def _validate_move(self, entry: ListingEntry, file: InputFile) -> None:
        if entry.location == file.key:
            return
        self._validate_split(entry, file)
        original = InputFile(entry.location, FileInfo(resolve_key(self._root, entry.location), -1))
        difference = find_path_difference(self._target.job, self._target.source, original, file)
        if difference and entry.key in self._target.splits_by_key:
            raise ShardmillError(
                f"{original.path} is converted already and has moved to {file.path}, but these names "
                f"give it {difference}. Move it back, or convert all again with --overwrite."
            )

    def _validate_not_copied(self, files: Sequence[InputFile]) -> None:
        """A copy of the whole root, with its modification times, most likely lacks only --root."""
        recorded_root = self._target.manifest.inputs.root
        files = [f for f in files if self._root != recorded_root or f.key.startswith("../")]
        locations = {
            (posixpath.basename(entry.location), *entry.states[0][:2]): entry.location
            for entry in (self._entries.values() if files else ())
        }
        copies = [
            (file, location)
            for file in files
            if (location := locations.get((posixpath.basename(file.key), *file.info[1:])))
            and stat_input(resolve_key(recorded_root, location)).exists
        ]
        # In a bucket the stamp is a checksum, which distinct files of equal content also share.
        if copies and (2 * len(copies) > len(files) or not storage.is_remote(recorded_root)):
            file, location = copies[0]
            raise ShardmillError(
                f"{file.path} has the name, size and stamp of '{location}', which is converted "
                f"already. If the data has moved, set --root to the directory that was {recorded_root}."
            )

    def _assign_keys(self, files: Sequence[InputFile]) -> dict[str, str]:
        """Raises for a converted file that has changed, since its records cannot be removed."""
        keys, changed_locations = {}, []
        for file in files:
            entry = self._by_location.get(file.key)
            if entry is None or entry.key in self.moved_entries:
                # Records still use the key of a file that has moved away, so this one gets a suffix.
                names = chain([file.key], (f"{file.key}~{number}" for number in count(2)))
                keys[file.key] = next(key for key in names if key not in self._entries)
            elif entry.key in self._target.splits_by_key:
                changed_locations.append(file.key)
            else:  # It gave no record, as a truncated copy does.
                keys[file.key] = entry.key
        if changed_locations:
            raise _create_changed_error(changed_locations)
        return keys


def _create_changed_error(locations: Iterable[str]) -> ShardmillError:
    listed = sorted(locations, key=storage.get_natural_sort_key)[:MAX_LISTED_FILES]
    names = "".join(f"  {name}\n" for name in listed)
    return ShardmillError(
        "These files, or their companions or linked files, have changed since they were "
        f"converted:\n{names}"
        "--append only adds. Restore or remove them, or convert all again with --overwrite."
    )
