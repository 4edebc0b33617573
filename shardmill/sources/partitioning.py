"""Divides one file of arrays into file ranges and partitions, using only its metadata."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from shardmill.core.batch import Keys, Note, Rejected, SourceLocation, classify_note
from shardmill.core.errors import Invalid
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.input_formats import conventions
from shardmill.input_formats.base import NO_DATA
from shardmill.sources import addressed, base
from shardmill.sources.base import PARTITION_ROWS, FileRange, Partition, SampleStorage, SourceLog
from shardmill.sources.grids import Grid, Tiles, get_partition_bytes
from shardmill.sources.layout import Origins
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.sample_arrays import SampleArrays
from shardmill.sources.sample_storage import get_sample_storage, has_own_array
from shardmill.sources.walking import OmissionCounts, TreeWalker, join_path

MAX_LOCATION_SAMPLES = 1 << 34
"""The maximum row or tile count of one array. A file of a few bytes can declare any count."""

_MAX_COUNTED_REJECTIONS = 1 << 24
_MAX_EXPANDED_LEVELS = 3
"""Enough to distribute the datasets of most files among workers."""

_MAX_ALIGNED_BYTES = 64 << 20
"""The size to which a partition may grow to align with the chunks of all its arrays."""

type _Subtree = tuple[str, str]
"""The path of a location or of a group of locations, and its ancestor that `within` matched."""


class Partitioner:
    """Runs one phase on one open file. `left_out` is that of `ArraySource`."""

    def __init__(
        self, opened: OpenedInput, origins: Origins, left_out: Mapping[str, str], log: SourceLog
    ) -> None:
        self._opened, self._layout, self._tree = opened, opened.layout, opened.get_tree()
        self._origins, self._left_out, self._log = origins, left_out, log
        self._walker = TreeWalker(self._tree)
        self._omitted = self._walker.omitted
        self._has_results = False
        self._reported_paths: set[str] = set()
        self._first_paths: dict[object, str] = {}
        in_file = [origin for origin in origins.values() if not origin.file and not origin.part]
        self._used_attributes = {origin.attr for origin in in_file if not origin.path}
        # For each ancestor group of a feature, the names of the children that lead to features.
        self._used_names: dict[str, set[str]] = {}
        for origin in in_file:
            names = origin.path.split("/") if origin.path[:1] not in ("", "/") else []
            for depth, name in enumerate(names):
                self._used_names.setdefault("/".join(names[:depth]), set()).add(name)

    def list_file_ranges(self) -> Iterator[FileRange]:
        """The `detail` of a range is its subtrees, and the open file if it is the only range."""
        with self._report_links_on_error():
            subtrees = self._list_subtrees()
        if len(subtrees) <= TUNING.file_range_location_count:
            self._log_skipped_nodes()
            yield FileRange((subtrees, self._opened), is_whole_file=True)
            return
        for batch in itertools.batched(subtrees, TUNING.file_range_location_count, strict=False):
            yield FileRange((batch, None))
        self._log_skipped_nodes()
        self._report_links()

    def list_partitions(self, subtrees: Iterable[_Subtree]) -> Iterator[Partition]:
        iterate_locations, sample = self._walker.iterate_locations, self._layout.sample
        with self._report_links_on_error():
            copy_template = None
            for path in (p for subtree in subtrees for p in iterate_locations(*subtree, sample)):
                if copy_template and (copy := copy_template(path)):
                    yield copy
                    continue
                copy_template = None
                for partition in self._partition_location(path):
                    self._log_result()
                    yield partition
                    if path and len(partition):
                        copy_template = self._create_copier(partition)
        self._log_skipped_nodes()
        self._report_links()

    @contextlib.contextmanager
    def _report_links_on_error(self) -> Iterator[None]:
        try:
            yield
        except Invalid:  # The missing or damaged file may be a linked one.
            self._report_links()
            raise

    def _report_links(self, storage: SampleStorage | None = None) -> None:
        files = []
        for template in (None, *self._layout.list_companion_templates()):
            with contextlib.suppress(Invalid):
                files += self._opened.get_tree(template).get_linked_files()
        new_files = tuple(info for info in files if info.path not in self._reported_paths)
        self._reported_paths.update(info.path for info in new_files)
        if new_files or storage:
            base.add_log_entry(self._log, base.LinkReport(new_files, storage))

    def _log_skipped_nodes(self) -> None:
        for description, count in self._omitted.items():
            text = f"left out {description}"
            self._log.add_entry(Note(text, count, classify_note(text)))
        self._omitted.clear()

    def _log_result(self, entry: Rejected | Note | None = None) -> None:
        """Logs the skipped nodes before the first result, at which `--limit` may stop the run."""
        if not self._has_results:
            self._has_results = True
            self._log_skipped_nodes()
        if entry:
            self._log.add_entry(entry)

    def _list_subtrees(self) -> Sequence[_Subtree]:
        within = self._layout.within
        subtrees = [(path, path) for path in self._walker.match_paths(within)]
        if not subtrees:
            raise Invalid(RejectionReason.MISSING_KEY, f"nothing in the file matches '{within}'.")
        for template in (o.path for o in self._origins.values() if "{split}" in o.path):
            for path, _ in subtrees:  # `within` does not match these arrays, but they are read.
                self._omitted.pop(f"'{resolve_feature_path(path, template)}'", None)
        for _ in range(_MAX_EXPANDED_LEVELS if self._layout.sample == "dataset" else 0):
            if len(subtrees) <= TUNING.file_range_location_count:
                subtrees = [child for parent in subtrees for child in self._expand_group(*parent)]
        return subtrees

    def _expand_group(self, path: str, root: str) -> list[_Subtree]:
        if self._walker.get_node_or_error(path) is not None:
            return [(path, root)]
        return [(child, root) for child, _ in self._walker.list_children(path, root)]

    def _create_copier(self, template: Partition) -> Callable[[str], Partition | None] | None:
        """Returns a fast path for groups that differ from `template` only in their values."""
        file, group = location = template.locations[0]
        names = [origin.path for origin in self._origins.values()]
        if not addressed.get_offsets(location) or any(not name or "/" in name for name in names):
            return None
        if not (find_addresses := self._tree.create_address_lookup(group, names)):
            return None
        count_unused = functools.cache(lambda: self._count_unused(group))

        def copy_template(path: str) -> Partition | None:
            if (addresses := find_addresses(path)) is None:
                return None
            self._omitted.update(count_unused())
            return template.with_location(addressed.create_location(file, path, addresses))

        return copy_template

    def _partition_location(self, path: str) -> Iterator[Partition]:
        try:
            arrays = SampleArrays(self._opened, path, self._origins)
            arrays.divide_into_samples()
            stored_arrays = [array.stored for array in arrays.feature_arrays.values()]
            if any(stored.references for stored in stored_arrays):
                may_be_alias = not (any(s.problem for s in stored_arrays) or has_own_array(arrays))
                storage = get_sample_storage(arrays) if may_be_alias else None
                if storage and (first_path := self._find_first_path(storage, arrays)) != path:
                    self._omitted.add_path(path, f"another name for '/{first_path}'.")
                    return
                self._report_links(storage)
            self._omitted.update(self._count_unused(path))
            # The fields of a compound array repeat its notes.
            for note in dict.fromkeys(note for stored in stored_arrays for note in stored.notes):
                self._log_result(note)
            yield from self._partition_arrays(arrays)
        except Invalid as error:
            if error.reason == RejectionReason.MISSING_KEY and self._is_unrelated_match(path):
                self._omitted.add_path(path, "it holds none of the features.")
            elif self._layout.sample == "dataset" and path and error.reason in NO_DATA:
                self._omitted.add_path(path, error.detail)
            elif not path:
                raise
            else:
                keys = Keys.from_location(SourceLocation(self._opened.file, path))
                self._log_result(Rejected(keys, error.reason, error.detail))

    def _find_first_path(self, storage: SampleStorage, arrays: SampleArrays) -> str:
        """Returns the first path in this file range whose records must equal those of `storage`.

        The plan stage fails the run for samples that overlap in any other way.
        """
        if storage.features.keys() != arrays.feature_arrays.keys():
            return storage.path
        regions_key = tuple(
            (name, arrays.feature_arrays[name].shape, *(r._replace(path="") for r in regions))
            for name, regions in storage.features.items()
        )
        constants_key = repr([value.tolist() for value in arrays.constants.values()])
        return self._first_paths.setdefault((regions_key, constants_key), storage.path)

    def _partition_arrays(self, arrays: SampleArrays) -> Iterator[Partition]:
        grid, sample_bytes = arrays.grid, sum(arrays.sizes.values())
        if (count := grid.count if grid else 1) > MAX_LOCATION_SAMPLES:
            detail = f"it claims {count:,} samples, and the limit is {MAX_LOCATION_SAMPLES:,}."
            raise Invalid(RejectionReason.TOO_LARGE, detail)
        array_problem = arrays.find_problem()
        if array_problem and (grid is None or count > _MAX_COUNTED_REJECTIONS):
            raise array_problem
        is_small = count <= PARTITION_ROWS and count * sample_bytes <= addressed.MAX_ADDRESSED_BYTES
        addresses = list(map(arrays.get_address, self._origins)) if is_small else []
        location = addressed.create_location(self._opened.file, arrays.location, addresses)
        fields = {name: arrays.get_field(name) for name in self._origins}
        opaque = frozenset(name for name, array in arrays.feature_arrays.items() if array.is_opaque)
        create_partition = functools.partial(Partition, (location,), opaque_features=opaque)
        if grid is None:
            yield create_partition(None, fields, math.ceil(sample_bytes))
            return
        if isinstance(grid, Tiles) and grid.drops_edge:
            self._omitted["the uneven edge of a tiled array"] += 1
        step, rows_per_chunk = _choose_partition_rows(grid, arrays)
        for rows, nbytes in _list_row_ranges(arrays, count, step):
            chunk_rows = min(rows_per_chunk, len(rows)) if opaque else rows_per_chunk
            partition = create_partition(rows, fields, nbytes, chunk_rows, windows=grid.windows)
            problem = array_problem
            if not problem and len(rows) == 1 and nbytes > base.MAX_SAMPLE_BYTES:
                detail = f"it has {nbytes:,} bytes, but a record holds at most 2 GiB."
                problem = Invalid(RejectionReason.TOO_LARGE, detail)
            if problem:
                keys = partition.get_keys(partition.get_sample_indices())
                self._log_result(Rejected(keys, problem.reason, problem.detail))
                partition = partition.take_first(0)  # Lets the caller drain the log.
            yield partition

    def _is_unrelated_match(self, path: str) -> bool:
        """Whether a bare `*` in `within` matched a node that has none of the features."""
        if not (f"/{self._layout.within}".endswith("/*") and self._used_names):
            return False
        paths = (resolve_feature_path(path, name) for name in self._used_names[""])
        return all(self._walker.fails_with(RejectionReason.MISSING_KEY, path) for path in paths)

    def _count_unused(self, location_path: str) -> OmissionCounts:
        """Counts the nodes and attributes of a location that are not features."""
        unused = OmissionCounts()
        for group, used_names in self._used_names.items():
            group_path = resolve_feature_path(location_path, group)
            if len(names := self._opened.list_names(group_path)) <= len(used_names):
                continue
            paths = {name: join_path(group, name) for name in sorted({*names} - used_names)}
            if explained := [name for name, path in paths.items() if path in self._left_out]:
                self._follow_dangling_links(group_path, explained)
            for path in map(paths.pop, explained):
                unused.add_path(path, self._left_out[path])
            unused.add_all(group, list(paths))
        attributes = {*self._tree.list_attribute_names(location_path)}
        if not all(map(conventions.is_internal_attribute, attributes - self._used_attributes)):
            owner = "group or dataset" if location_path else "file"
            unused[f"attributes of a {owner} (see --attrs)"] += 1
        return unused

    def _follow_dangling_links(self, group: str, names: Sequence[str]) -> None:
        """Adds the targets of dangling links to the linked files, so that a restore is detected.

        Following any link adds its target, so a second handle first tests which links dangle.
        """
        with contextlib.suppress(Invalid), OpenedInput(self._layout, self._opened.file) as probe:
            links = (e.name for e in self._tree.list_entries(group) if e.identity is None)
            for path in (join_path(group, name) for name in links if name in names):
                if TreeWalker(probe.get_tree()).fails_with(RejectionReason.DANGLING_LINK, path):
                    self._walker.get_node_or_error(path)


def _choose_partition_rows(grid: Grid, arrays: SampleArrays) -> tuple[int, int]:
    """Returns a partition row count that inflates few chunks twice, and its rows per chunk."""
    chunks = []  # For each array, the count of samples that share chunks, and their byte size.
    for name, array in arrays.divided_arrays.items():
        if (rows := grid.get_rows_per_chunk(array)) > 1:
            inline_bytes = arrays.sizes[name]
            if array.stored.heap_sizes is not None:  # Heap values are stored outside the chunks.
                inline_bytes = grid.count_elements(array) * array.stored.dtype.itemsize
            chunks.append((rows, rows * inline_bytes))
    sample_bytes = max(sum(arrays.sizes.values()), 1)
    target_bytes = get_partition_bytes(len(arrays.sizes))
    target_rows = max(1, min(PARTITION_ROWS, int(target_bytes // sample_bytes)))
    step = rows_per_chunk = 1
    for rows, nbytes in sorted(chunks, key=lambda chunk: -chunk[1]):
        partition_bytes = max(target_rows, step) * sample_bytes
        is_small = nbytes < partition_bytes / 8
        if is_small and (step > 1 or rows > target_rows):
            continue  # Splitting a small chunk is cheaper than enlarging the partition.
        if not is_small or rows_per_chunk == 1:
            rows_per_chunk = max(rows_per_chunk, rows)
        common_multiple = math.lcm(step, rows)
        if step == 1 or common_multiple * sample_bytes <= max(_MAX_ALIGNED_BYTES, partition_bytes):
            step = common_multiple
        else:
            max_rows = int(_MAX_ALIGNED_BYTES // sample_bytes)
            target_rows = max(target_rows, min(4 * rows, max_rows), rows)
    return max(1, target_rows // step) * step, rows_per_chunk


def _list_row_ranges(arrays: SampleArrays, count: int, step: int) -> Iterator[tuple[range, int]]:
    """Yields ranges of `step` rows with their byte sizes. Subdivides ranges with long values."""
    max_bytes = 1.5 * get_partition_bytes(len(arrays.sizes))
    for first_row in range(0, count, step):
        rows = range(first_row, min(first_row + step, count))
        if (row_bytes := arrays.measure_samples(rows)) is None:
            yield rows, math.ceil(len(rows) * sum(arrays.sizes.values()))
            continue
        offsets, start = np.append(0, row_bytes.cumsum()), 0
        while start < len(rows):
            last_fitting = int(offsets.searchsorted(offsets[start] + max_bytes, "right")) - 1
            stop = max(last_fitting, start + 1)
            yield rows[start:stop], math.ceil(offsets[stop] - offsets[start])
            start = stop
