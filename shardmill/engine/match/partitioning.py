"""Divides files into partitions, and groups partitions into scan tasks.

Task boundaries depend only on the data, never on the worker count.
"""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from shardmill import storage
from shardmill.core.batch import InputFile, Keys, Note, NoteKind, Rejected, SourceLocation
from shardmill.core.errors import Invalid
from shardmill.core.features import Field
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.core.units import format_count
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.file_digests import OpenForWritingError, validate_closed
from shardmill.engine.match.files import MatchResult
from shardmill.engine.match.listing_collector import (
    ListingCollector,
    ListingSpec,
    create_deferral_note,
)
from shardmill.engine.reading import validate_unchanged
from shardmill.engine.serialization import PagedSequence
from shardmill.engine.splitters import Order, PartitionExtent, list_extents
from shardmill.sources.base import BufferedLog, FileRange, LinkReport, Partition, Source

ScanItem = Partition | Rejected | Note

_MAX_GROUP_FILES = 1000
_MIN_FILE_GROUPS = 16
_MAX_PARTITION_LOCATIONS = 1000
_TASK_BYTES = 64 << 20
_TASK_SAMPLES = range(16, 1 << 20)
_PYTHON_TASK_SAMPLES = range(16, 1 << 15)
"""A Python step takes microseconds for each sample, however small."""
_PROBED_FILES = 8


@dataclass(frozen=True)
class FileGroup:
    """The files that one task partitions, or one `file_range` of one file."""

    order: Order
    split: int | None
    files: Sequence[InputFile]
    file_range: FileRange | None = None
    limit: int | None = None
    separates_files: bool = False
    """Whether a partition is limited to one file, as when shards are named after input files."""
    listing_spec: ListingSpec | None = None
    task_samples: range = _TASK_SAMPLES
    """The bounds on the sample count of a scan task, which otherwise depends on their size."""


@dataclass(frozen=True)
class ScanTask:
    """Partitions to scan, in order with the rejections and notes of partitioning."""

    order: Order
    split: int | None
    items: Sequence[ScanItem]

    @property
    def name(self) -> str:
        return "-".join(map(str, self.order))

    @property
    def partitions(self) -> list[Partition]:
        return [item for item in self.items if isinstance(item, Partition)]

    def list_extents(self) -> list[PartitionExtent]:
        return list_extents(self.order, self.partitions)


def count_item_samples(item: ScanItem) -> int:
    return 0 if isinstance(item, Note) else len(item if isinstance(item, Partition) else item.keys)


def group_files(job: JobSpec, matched: MatchResult) -> list[FileGroup]:
    groups: list[FileGroup] = []
    limit, separates_files = job.inputs.limit, "stem" in job.sharding_policy.name_template.fields
    samples = _PYTHON_TASK_SAMPLES if any(s.reads is None for s in job.steps) else _TASK_SAMPLES
    for split, files in job.splitter.assign_files(matched.by_split).items():
        size = len(files) if limit else min(len(files) // _MIN_FILE_GROUPS, _MAX_GROUP_FILES)
        size = max(size, 1)
        for start in range(0, len(files), size):
            members = PagedSequence.from_items(files[start : start + size])
            groups.append(
                FileGroup(
                    (len(groups),), split, members, None, limit, separates_files, None, samples
                )
            )
    return groups


def partition_file_group(source: Source, group: FileGroup) -> Iterator[ScanTask | FileGroup]:
    """Yields the scan tasks of `group`, and a new group for each range of a large file.

    A group with a `file_range` or a `limit` yields only scan tasks.
    """
    listing = ListingCollector(group.listing_spec) if group.listing_spec else None
    items: Iterable[ScanItem | FileGroup]
    if group.limit:
        items = limit_samples(partition_files(source, group.files, listing), group.limit)
    else:
        items = (
            replace(group, files=[file], file_range=item) if isinstance(item, FileRange) else item
            for file in group.files
            for item in _partition_or_defer_file(source, file, listing, group.file_range)
        )
    merged = _intern_fields(merge_small_partitions(items, group.separates_files))
    for index, task in enumerate(_group_into_tasks(merged, group.task_samples)):
        order = (*group.order, index)
        if isinstance(task, FileGroup):
            yield replace(task, order=order)
        else:
            yield ScanTask(order, group.split, PagedSequence.from_items(task, _count_locations))
    if listing:
        listing.save_entries(group.order, group.files)


def _count_locations(item: ScanItem) -> int:
    return len(item.locations) if isinstance(item, Partition) else 1


def partition_files(
    source: Source, files: Iterable[InputFile], listing: ListingCollector | None = None
) -> Iterator[ScanItem]:
    """Runs both phases lazily on the calling thread."""
    for file in files:
        for item in _partition_file(source, file, listing):
            if isinstance(item, FileRange):
                yield from cast(Iterator[ScanItem], _partition_file(source, file, listing, item))
            else:
                yield item


def find_first_partition(source: Source, files: Sequence[InputFile]) -> Partition | None:
    for file in files[:_PROBED_FILES]:
        with contextlib.suppress(OpenForWritingError):  # The match stage reports it.
            for item in partition_files(source, [file]):
                if isinstance(item, Partition):
                    return item
    return None


def _partition_or_defer_file(
    source: Source, file: InputFile, listing: ListingCollector | None, file_range: FileRange | None
) -> Iterable[ScanItem | FileRange]:
    items = _partition_file(source, file, listing, file_range)
    if file_range or not (listing and listing.spec.defers_open_files):
        return items
    try:
        return list(items)  # A linked file's writer may be detected after the first partitions.
    except OpenForWritingError:
        listing.defer_file(file)
        return [create_deferral_note(file)]


def _partition_file(
    source: Source,
    file: InputFile,
    listing: ListingCollector | None,
    file_range: FileRange | None = None,
) -> Iterator[ScanItem | FileRange]:
    """Partitions `file_range`, or else a file with a single range. Of others it yields the ranges."""
    log, has_partitions, has_rejections = BufferedLog(), False, False
    results = _list_results(source, file, file_range, log)
    if listing and not file_range:
        listing.add_file(file)
    elif not file_range:
        validate_closed(file.info, *file.companions)
    try:
        for result in results:
            for item in (*log, result):
                if isinstance(item, LinkReport):
                    if listing:
                        listing.add_links(file, item)
                    else:
                        validate_closed(*item.files)
                elif isinstance(item, Note | FileRange) or (
                    item is not None and count_item_samples(item)
                ):
                    has_partitions |= isinstance(item, Partition)
                    has_rejections |= isinstance(item, Rejected)
                    yield item
            log.clear()
    finally:
        results.close()  # A traceback would otherwise keep the file open.
    # What was read of a changed file must not reach a checkpoint, which a rerun would trust once
    # the file is restored. An object store would bill a request, so there reading checks it.
    if has_rejections or not has_partitions or not storage.is_remote(file.path):
        validate_unchanged([file])


def _list_results(
    source: Source, file: InputFile, file_range: FileRange | None, log: BufferedLog
) -> Generator[Partition | FileRange | Rejected | None]:
    """Ends with None, or with the rejection of `file`, so that the caller takes the rest of `log`."""
    try:
        if not file.info.exists:
            detail = "it is a link to nothing, or no regular file"
            raise Invalid(RejectionReason.UNREADABLE_FILE, detail)
        for listed in [file_range] if file_range else source.list_file_ranges(file, log):
            if file_range or listed.is_whole_file:
                yield from source.list_partitions(file, listed, log)
            else:
                yield listed
        yield None
    except Invalid as error:
        yield Rejected(Keys.from_location(SourceLocation(file)), error.reason, error.detail)


def limit_samples(items: Iterable[ScanItem], limit: int) -> Iterator[ScanItem]:
    """Stops consuming `items` after `limit` samples."""
    remaining = limit
    for item in items:
        if isinstance(item, Partition) and len(item) > remaining:
            item = item.take_first(remaining)
        elif isinstance(item, Rejected) and len(item.keys) > remaining:
            item = item.take(slice(remaining))
        yield item
        remaining -= count_item_samples(item)
        if not remaining:
            text = f"left out all after the first {format_count(limit, 'sample')}, by --limit"
            yield Note(text, kind=NoteKind.OMITTED)
            return


def merge_small_partitions(
    items: Iterable[ScanItem | FileGroup], separates_files: bool = False
) -> Iterator[ScanItem | FileGroup]:
    """Merges adjacent partitions whose samples are whole locations, so that they form one batch."""
    first: Partition | None = None
    locations: list[SourceLocation] = []
    nbytes = 0
    for item in items:
        if first is not None and isinstance(item, Partition | FileGroup):
            is_mergeable = (
                isinstance(item, Partition)
                and item.rows is None
                and (first.fields, first.opaque_features, first.detail)
                == (item.fields, item.opaque_features, item.detail)
                and not (separates_files and first.locations[0].file != item.locations[0].file)
                and len(locations) + len(item) <= _MAX_PARTITION_LOCATIONS
                and nbytes + item.nbytes <= TUNING.partition_bytes
            )
            if not is_mergeable:
                yield replace(first, locations=tuple(locations), nbytes=nbytes)
                first, locations, nbytes = None, [], 0
        if isinstance(item, Partition) and item.rows is None:
            first = item if first is None else first
            locations += item.locations
            nbytes += item.nbytes
        else:
            yield item
    if first is not None:
        yield replace(first, locations=tuple(locations), nbytes=nbytes)


def _intern_fields(items: Iterable[ScanItem | FileGroup]) -> Iterator[ScanItem | FileGroup]:
    """Makes adjacent partitions with equal `fields` share one object, which is pickled once."""
    fields: Mapping[str, Field] = {}
    for item in items:
        if isinstance(item, Partition) and item.fields is not fields:
            item = replace(item, fields=fields) if item.fields == fields else item
            fields = item.fields
        yield item


def _group_into_tasks(
    items: Iterable[ScanItem | FileGroup], task_samples: range
) -> Iterator[list[ScanItem] | FileGroup]:
    task: list[ScanItem] = []
    nbytes = sample_count = 0
    for item in items:
        is_full = sample_count >= task_samples.stop or (
            nbytes >= _TASK_BYTES and sample_count in task_samples
        )
        if task and (is_full or isinstance(item, FileGroup)):
            yield task
            task, nbytes, sample_count = [], 0, 0
        if isinstance(item, FileGroup):
            yield item
        else:
            task.append(item)
            nbytes += item.nbytes if isinstance(item, Partition) else 0
            sample_count += count_item_samples(item)
    if task:
        yield task
