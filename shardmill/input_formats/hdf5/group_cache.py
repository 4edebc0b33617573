"""Reuses the layout of a template group for the groups that differ from it only in their values.

Comparing metadata is several times faster than describing each group's datasets.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from h5py import h5d, h5g, h5l, h5o

from shardmill import storage
from shardmill.core.errors import Invalid
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.conventions import DECODED_ATTRIBUTES
from shardmill.input_formats.hdf5 import objects
from shardmill.input_formats.hdf5.handle import FileHandle
from shardmill.input_formats.hdf5.objects import encode_name, list_attribute_names, list_links

_ADDRESS_BYTES = 8


class TemplateGroup:
    """The `arrays` of `group` are contiguous."""

    def __init__(self, file: FileHandle, group: Any, arrays: Sequence[str]) -> None:
        # Addresses in headers are relative to the end of the user block.
        has_user_block = file.id.get_create_plist().get_userblock()
        is_comparable = not (has_user_block or storage.is_remote(file.info.path))
        self._file, headers = file, file.handle.content if is_comparable else None
        self._names, self._attributes = list_links(group).keys(), list_attribute_names(group)
        self._arrays = [_TemplateArray(group, encode_name(name), headers) for name in arrays]

    def find_addresses(self, path: str) -> list[int] | None:
        """The address of each array's values, if the group at `path` matches the template."""
        parent_path, _, name = path.rpartition("/")
        with contextlib.suppress(Invalid), self._file.translate_errors(path):
            _, parent, _, is_aliased = self._file.locate_object(parent_path)
            is_plain, link = isinstance(parent, h5g.GroupID) and not is_aliased, encode_name(name)
            if is_plain and parent.links.get_info(link).type == h5l.TYPE_HARD:
                return self._match_group(h5g.open(parent, link))
        return None

    def _match_group(self, group: Any) -> list[int] | None:
        links = list_links(group)
        is_equal = links.keys() == self._names and list_attribute_names(group) == self._attributes
        if not is_equal or objects.has_several_names(group):
            return None
        addresses = []
        for array in self._arrays:
            link_type, header = links[array.name]
            is_hard = link_type == h5l.TYPE_HARD
            address = is_hard and (array.match_header(header) or array.match_dataset(group, header))
            if not address:
                return None
            addresses.append(address)
        return addresses


class _TemplateArray:
    def __init__(self, group: Any, name: bytes, file: ByteSource | None) -> None:
        self.name, self._file = name, file
        dataset = h5d.open(group, name)
        self._nbytes, self._type = dataset.get_storage_size(), _get_type(dataset)
        self._header_parts: tuple[bytes, bytes] | None = None
        """A matching header's bytes before and after the address of its values."""

    def match_header(self, header_address: int) -> int | None:
        """Opening a dataset costs ten times as much as comparing its header."""
        if not (self._file and self._header_parts):
            return None
        prefix, suffix = self._header_parts
        start, stop = len(prefix), len(prefix) + _ADDRESS_BYTES
        header_bytes = self._file.read_at(header_address, stop + len(suffix))
        address = int.from_bytes(header_bytes[start:stop], "little")
        is_match = (header_bytes[:start], header_bytes[stop:]) == self._header_parts
        return address if is_match and address + self._nbytes <= self._file.size else None

    def match_dataset(self, group: Any, header_address: int) -> int | None:
        dataset = h5d.open(group, self.name)
        address: int | None = dataset.get_offset()
        # The number of names is in the header, for `match_header`.
        if not address or objects.has_several_names(dataset) or _get_type(dataset) != self._type:
            return None
        if names := list_attribute_names(dataset):
            return address if DECODED_ATTRIBUTES.isdisjoint(names) else None
        if self._file:
            info = h5o.get_info(dataset)  # Its `hdr` points into it, and does not keep it alive.
            header_bytes = self._file.read_at(header_address, info.hdr.space.total)
            parts = header_bytes.split(address.to_bytes(_ADDRESS_BYTES, "little"))
            # Later versions end in a checksum, so their headers always differ.
            if info.hdr.version == 1 and info.hdr.nchunks == 1 and len(parts) == 2:
                self._header_parts = parts[0], parts[1]
            else:
                self._file = None
        return address


def _get_type(dataset: Any) -> object:
    """The element type, the shape and the stored size."""
    return dataset.get_type().encode(), dataset.shape, dataset.get_storage_size()
