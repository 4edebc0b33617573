"""Completes the listing once all files are partitioned, and checks it for duplicate samples."""

import io
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from shardmill import storage
from shardmill.core.batch import SourceLocation
from shardmill.core.file_info import FileInfo
from shardmill.engine.checkpoints import BASE_LISTING
from shardmill.engine.match.file_digests import MAX_FULL_DIGEST_BYTES
from shardmill.engine.match.files import resolve_key, stat_input_file
from shardmill.engine.match.listing import FileState, ListingEntry, get_link_path
from shardmill.engine.match.listing_collector import MergedListing
from shardmill.engine.plan.duplicate_storage import Claim, StorageIndex, validate_no_duplicates
from shardmill.engine.run import Run
from shardmill.engine.scan.selections import SelectionTable
from shardmill.engine.serialization import PagedSequence
from shardmill.input_formats.discovery import stat_input
from shardmill.sources.layout import Layout
from shardmill.sources.opened_input import resolve_feature_path
from shardmill.sources.sample_storage import read_sample_storage


@dataclass(frozen=True)
class InputSummary:
    file_count: int
    total_size: int
    linked_files: PagedSequence[FileInfo]
    """The link targets of this run's files, at the time of partitioning."""
    deferred_keys: frozenset[str]
    """The files that a writer had open."""


@dataclass
class _FileLocator:
    """Finds a file that an earlier run read, also if this run reached it under a new path."""

    root: str
    new_entries: MergedListing

    def find_path(self, path: str, state: FileState) -> str | None:
        """None if the file has been replaced or deleted."""
        if stat_input(path)[1:] == state[:2]:
            return path
        return self._new_paths.get(self._get_content_id(state))

    @cached_property
    def _new_paths(self) -> dict[FileState, str]:
        paths = {}
        for entry in self.new_entries:
            paths[self._get_content_id(entry.states[0])] = resolve_key(self.root, entry.location)
            for location, state in entry.links:
                paths[self._get_content_id(state)] = get_link_path(self.root, location)
        return paths

    @staticmethod
    def _get_content_id(state: FileState) -> FileState:
        is_exact = state.digest and state.size <= MAX_FULL_DIGEST_BYTES
        return state._replace(modified=0) if is_exact else state


def complete_listing(run: Run, selections: SelectionTable) -> tuple[bytes, InputSummary]:
    """The listing to publish. Raises if two of its samples are the same stored data."""
    root = run.inputs.root
    new_entries = MergedListing.from_checkpoints(
        run.checkpoints, run.listing_parts_name, run.file_group_count
    )
    replaced_keys = run.baseline.retried_keys - new_entries.deferred_keys

    def iterate_entries() -> Iterator[tuple[ListingEntry, bool]]:
        with storage.open_read(run.checkpoints.get_path(BASE_LISTING)) as file:
            entries = map(ListingEntry.from_line, file)
            yield from ((entry, False) for entry in entries if entry.key not in replaced_keys)
        yield from ((entry, True) for entry in new_entries)

    listing, file_count, total_size = io.BytesIO(), 0, 0
    linked_files: dict[FileInfo, None] = {}
    claims: list[Claim] = []
    locator = _FileLocator(root, new_entries)
    for entry, is_new in iterate_entries():
        listing.write(entry.to_line())
        file_count, total_size = file_count + 1, total_size + entry.total_size
        if entry.links and is_new:
            linked_files |= dict.fromkeys(_list_linked_files(root, entry))
        if entry.storage:
            claims += _list_claims(locator, entry, is_new)
    if claims and selections:
        index = StorageIndex(claims)
        targets = {
            entry.key: (entry._replace(moved_to=posixpath.relpath(path, root)), is_new)
            for entry, is_new in iterate_entries()
            if (path := locator.find_path(resolve_key(root, entry.location), entry.states[0]))
            and index.get_file_id(path) in index.addresses
        }
        claims += _list_direct_claims(run, selections, targets, index)
        validate_no_duplicates(claims, index)
    summary = InputSummary(
        file_count, total_size, PagedSequence.from_items(linked_files), new_entries.deferred_keys
    )
    return listing.getvalue(), summary


def _list_linked_files(root: str, entry: ListingEntry) -> list[FileInfo]:
    return [FileInfo(get_link_path(root, name), *state[:2]) for name, state in entry.links]


def _list_claims(locator: _FileLocator, entry: ListingEntry, is_new: bool) -> Iterator[Claim]:
    """Omits what an earlier run read from a file that has been replaced or deleted since."""
    root = locator.root
    states = {resolve_key(root, entry.location): entry.states[0]}
    states |= {get_link_path(root, location): state for location, state in entry.links}
    paths = {} if is_new else {path: locator.find_path(path, s) for path, s in states.items()}
    for recorded in entry.storage:
        sample = recorded.map_files(partial(get_link_path, root))
        features = {
            name: tuple(
                r._replace(file=path) for r in regions if (path := paths.get(r.file, r.file))
            )
            for name, regions in sample.features.items()
        }
        yield Claim(entry.location, sample._replace(features=features), is_new)


def _list_direct_claims(
    run: Run,
    selections: SelectionTable,
    targets: Mapping[str, tuple[ListingEntry, bool]],
    index: StorageIndex,
) -> Iterator[Claim]:
    """Samples that hold their own arrays have no recorded storage, so those linked to are opened."""
    source = run.source
    if not (targets and isinstance(source, Layout) and isinstance(source.features, dict)):
        return
    paths = [o.path for o in source.features.values() if o.is_array and not o.file]
    locations: Iterable[tuple[str, str]] = (
        (file.key, path) for selection in selections for file, path in selection.partition.locations
    )
    if not all(is_new for _, is_new in targets.values()):
        recorded = run.baseline.iterate_locations()
        locations = [*locations, *((key, path) for key, path in recorded if key in targets)]
    visited = {(key, s.path) for key, (entry, _) in targets.items() for s in entry.storage}
    for key, path in locations:
        if key not in targets or (key, path) in visited:
            continue
        visited.add((key, path))
        entry, is_new = targets[key]
        file_path = resolve_key(run.inputs.root, entry.location)
        arrays = (
            resolve_feature_path(path, name)
            for name in paths
            if not (path and name.startswith("/"))
        )
        if any(index.find_address(file_path, array) is not None for array in arrays):
            file = stat_input_file(source, run.inputs.root, entry.location)
            sample = read_sample_storage(source, SourceLocation(file, path))
            if sample and sample.features:
                yield Claim(entry.location, sample, is_new)
