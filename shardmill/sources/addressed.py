"""Reads small samples from the byte addresses that partitioning recorded.

Opening a file or group in HDF5 costs many times more than reading a few kilobytes from it, so it
is done once, while partitioning, and not again in every pass.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, SourceLocation
from shardmill.core.crash_log import record_input_path
from shardmill.core.features import Column, Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import Address, Deflated
from shardmill.input_formats.contiguous import Buffer, ByteSource, unshuffle_bytes
from shardmill.input_formats.inflating import inflate_chunk
from shardmill.sources.base import Partition

MAX_ADDRESSED_BYTES = 256 << 10
"""The maximum size of a location that is read by address."""


class AddressedLocation(SourceLocation):
    """A location with the byte addresses of its features. It equals the plain `SourceLocation`."""

    addresses: tuple[Address | None, ...]
    """In the order of the source's features. Rows are contiguous."""


def create_location(
    file: InputFile, path: str, addresses: Sequence[Address | None]
) -> SourceLocation:
    if addresses.count(None) == len(addresses):
        return SourceLocation(file, path)
    location = AddressedLocation(file, path)
    location.addresses = tuple(addresses)
    return location


def get_offsets(location: SourceLocation) -> list[int]:
    """The address of each feature, or an empty list unless all are uncompressed."""
    addresses = location.addresses if isinstance(location, AddressedLocation) else ()
    offsets = [address for address in addresses if isinstance(address, int)]
    return offsets if len(offsets) == len(addresses) else []


def read_by_address(
    partition: Partition, sample_indices: Indices, columns: Mapping[str, int]
) -> Batch | None:
    """Reads the features in `columns`, which maps their names to their indices in the source.

    None if an address is unknown or its data is corrupt. The caller then opens the file.
    """
    locations = partition.get_locations(sample_indices)
    addressed = [item.addresses for item in locations if isinstance(item, AddressedLocation)]
    addresses = [a for item in addressed for i in columns.values() if (a := item[i]) is not None]
    if not (TUNING.read_by_address and 0 < len(addresses) == len(locations) * len(columns)):
        return None
    row_count = 1 if partition.rows is None else int(sample_indices[-1]) + 1
    fields = {name: partition.fields[name] for name in columns}
    sizes = [row_count * field.nbytes for field in fields.values()]
    parts: list[Buffer] = []
    for info, file_group in itertools.groupby(location.file.info for location in locations):
        file_sizes = sizes * len(list(file_group))
        stop = len(parts) + len(file_sizes)
        parts += _read_values(info, addresses[len(parts) : stop], file_sizes)
    if list(map(len, parts)) != sizes * len(locations):
        return None
    arrays: dict[str, Column] = {}
    for column, (name, field) in enumerate(fields.items()):
        values = np.frombuffer(b"".join(parts[column :: len(fields)]), field.numpy_dtype)
        values = values.reshape(row_count * len(locations), *(size or 0 for size in field.shape))
        arrays[name] = values if len(values) == len(sample_indices) else values[sample_indices]
    return Batch(arrays, partition.get_keys(sample_indices))


def _read_values(info: FileInfo, addresses: list[Address], sizes: list[int]) -> list[Buffer]:
    """Reads `sizes` bytes of values from `addresses`. A corrupt or missing range is shorter."""
    pairs = list(zip(addresses, sizes, strict=True))
    offsets = [address if isinstance(address, int) else address.offset for address in addresses]
    stored_sizes = [size if isinstance(address, int) else address.size for address, size in pairs]
    record_input_path(info.path)
    with storage.open_ranges(info.path) as reader:
        parts = ByteSource.from_reader(reader, info).read_ranges(offsets, stored_sizes)
    return [
        data if isinstance(address, int) else _decode_chunk(address, data)[:size]
        for (address, size), data in zip(pairs, parts, strict=True)
    ]


def _decode_chunk(chunk: Deflated, data: Buffer) -> Buffer:
    values = inflate_chunk(data, chunk.nbytes)
    if len(values) != chunk.nbytes:
        return b""
    if chunk.shuffled > 1:
        element = np.dtype((np.void, chunk.shuffled))
        return unshuffle_bytes(np.frombuffer(values, np.uint8), element).tobytes()
    return values
