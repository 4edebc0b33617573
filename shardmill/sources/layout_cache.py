"""Reuses the layout of a small file for the files that differ from it only in their values.

Equal metadata implies equal layouts, so the format's library does not open those files. They are
compared byte by byte or, since compressed sizes vary and move what follows, by a `Fingerprint`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardmill import storage
from shardmill.core.batch import InputFile, Note
from shardmill.core.crash_log import record_input_path
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import Address, Deflated
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.hdf5.fingerprint import Fingerprint, compute_fingerprint
from shardmill.sources.addressed import (
    MAX_ADDRESSED_BYTES,
    AddressedLocation,
    create_location,
    get_offsets,
)
from shardmill.sources.base import Partition, SourceLog, add_log_entry, interleave_log

_MAX_METADATA_BYTES = 32 << 10
_MAX_ENTRY_COUNT = 256


class _Template(NamedTuple):
    source: object
    """Referenced so that its `id`, which is in the key, is not reused."""
    partition: Partition
    addresses: Sequence[Address | None]
    notes: list[Note]

    def apply_to(
        self, file: InputFile, addresses: Sequence[Address | None], log: SourceLog
    ) -> Partition:
        for note in self.notes:
            log.add_entry(note)
        return self.partition.with_location(create_location(file, "", addresses))


_BY_SIZE = BoundedCache[object, tuple[_Template, list[tuple[int, int]], list[bytes]]](
    _MAX_ENTRY_COUNT
)
"""With the bounds of all bytes that are not feature values, and those bytes."""
_BY_FINGERPRINT = BoundedCache[object, tuple[_Template, list[int]]](_MAX_ENTRY_COUNT)
"""With each feature's index in `Fingerprint.extents`."""


def is_cacheable(file: InputFile) -> bool:
    is_small = file.info.size <= MAX_ADDRESSED_BYTES + _MAX_METADATA_BYTES
    return TUNING.cache_file_layouts and is_small and not storage.is_remote(file.path)


def partition_with_cache(
    source: object, file: InputFile, log: SourceLog, run: Callable[[SourceLog], Iterable[Partition]]
) -> Iterator[Partition]:
    """The result of `run(log)`. The latest file of each size is the template for the next."""
    content = _read_file(file)
    if entry := _BY_SIZE.get_value((id(source), len(content))):
        template, ranges, metadata = entry
        if [content[start:stop] for start, stop in ranges] == metadata:
            yield template.apply_to(file, template.addresses, log)
            return
    fingerprint = compute_fingerprint(content)
    if fingerprint and (match := _BY_FINGERPRINT.get_value((id(source), fingerprint.metadata))):
        template, indices = match
        extents = map(fingerprint.extents.__getitem__, indices)
        yield template.apply_to(file, list(map(_move_address, template.addresses, extents)), log)
        return
    notes, result_count, partition = [], 0, None
    for item in interleave_log(run):
        if isinstance(item, Note):
            notes.append(item)
        else:
            result_count += 1
        if isinstance(item, Partition):
            yield (partition := item)
        else:
            add_log_entry(log, item)
    if partition is None or result_count > 1 or not content:
        return
    location = partition.locations[0]
    # A sibling of a group may be a link to another file, which these bytes do not describe.
    if isinstance(location, AddressedLocation) and not location.path:
        template = _Template(source, partition, location.addresses, notes)
        _add_by_size(template, content)
        if fingerprint:
            _add_by_fingerprint(template, fingerprint)


def _add_by_size(template: _Template, content: bytes) -> None:
    partition = template.partition
    if not (offsets := get_offsets(partition.locations[0])):
        return
    sizes = (len(partition) * field.nbytes for field in partition.fields.values())
    ranges, end = [], 0
    for start, size in [*sorted(zip(offsets, sizes, strict=True)), (len(content), 0)]:
        if start > end:
            ranges.append((end, start))
        end = max(end, start + size)
    metadata = [content[start:stop] for start, stop in ranges]
    if sum(map(len, metadata)) <= _MAX_METADATA_BYTES:
        _BY_SIZE.put_value((id(template.source), len(content)), (template, ranges, metadata))


def _add_by_fingerprint(template: _Template, fingerprint: Fingerprint) -> None:
    """Adds nothing unless the library has found each feature where `fingerprint` has a dataset."""
    indices = []
    for address in template.addresses:
        extents = enumerate(fingerprint.extents)
        matches = [index for index, extent in extents if _move_address(address, extent) == address]
        if len(matches) != 1:
            return
        indices += matches
    _BY_FINGERPRINT.put_value((id(template.source), fingerprint.metadata), (template, indices))


def _move_address(address: Address | None, extent: tuple[int, int]) -> Address:
    return Deflated(*extent, *address[2:]) if isinstance(address, Deflated) else extent[0]


def _read_file(file: InputFile) -> bytes:
    """Empty for a directory input, or a file whose error the format reports."""
    record_input_path(file.path)
    with contextlib.suppress(OSError), storage.open_ranges(file.path) as reader:
        return reader.read_at(0, file.info.size)
    return b""
