"""The keys and values of a Zarr store: the files of a directory, or the members of a zip file."""

import posixpath
import struct
import zipfile
from collections.abc import Collection, Sequence
from typing import Protocol

import deflate

from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import create_corruption_error, create_unreadable_error
from shardmill.input_formats.built_in import ZARR_MARKERS
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import Buffer
from shardmill.input_formats.inflating import MAX_EXPANSION
from shardmill.input_formats.libraries import open_library_stream, translate_errors, wrap_bytes
from shardmill.input_formats.trees import InputHandle

_LOCAL_HEADER_BYTES = 30
_MAX_CACHED_ENTRIES = 1 << 16

_entry_cache: BoundedCache[FileInfo, dict[str, zipfile.ZipInfo]] = BoundedCache(
    _MAX_CACHED_ENTRIES, len
)


class Store(Protocol):
    """Threads may share it."""

    @property
    def names(self) -> Collection[str]: ...

    def get_size(self, name: str, /) -> int: ...

    def read_member(self, name: str, /) -> Buffer: ...

    def read_ranges(
        self, name: str, offsets: Sequence[int], sizes: Sequence[int], /
    ) -> list[Buffer]:
        """Like `ByteSource.read_ranges`."""


class ZipStore:
    def __init__(self, handle: InputHandle) -> None:
        self._file = handle.content
        self.names = _entry_cache.get_or_compute(handle.info, self._list_entries)

    def _list_entries(self) -> dict[str, zipfile.ZipInfo]:
        """The store's root may be a directory in the archive. Of equal names, the last counts."""
        with open_library_stream(self._file, "the zip archive") as stream:
            entries = [entry for entry in zipfile.ZipFile(stream).infolist() if not entry.is_dir()]
        paths = (posixpath.split(entry.filename.lstrip("/")) for entry in entries)
        if not (nodes := [directory for directory, name in paths if name in ZARR_MARKERS]):
            raise create_unreadable_error("it is a zip archive with no Zarr metadata in it.")
        prefix = posixpath.join(posixpath.commonpath(nodes), "")
        return {
            name.removeprefix(prefix): entry
            for entry in entries
            if (name := entry.filename.lstrip("/")).startswith(prefix)
        }

    def get_size(self, name: str) -> int:
        return self.names[name].file_size

    def _get_data_offset(self, entry: zipfile.ZipInfo) -> int:
        header = self._file.read_exactly(entry.header_offset, _LOCAL_HEADER_BYTES)
        name_bytes, extra_bytes = struct.unpack("<HH", header[-4:])
        return int(entry.header_offset + _LOCAL_HEADER_BYTES + name_bytes + extra_bytes)

    def read_member(self, name: str) -> Buffer:
        entry = self.names[name]
        data: Buffer = self._file.read_exactly(self._get_data_offset(entry), entry.compress_size)
        with translate_errors(f"the member '{name}'"):
            if entry.compress_type == zipfile.ZIP_DEFLATED:
                max_bytes = min(entry.file_size, len(data) * MAX_EXPANSION)
                data = deflate.deflate_decompress(data, max_bytes)
            elif entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"the zip compression method {entry.compress_type} is unsupported")
        if deflate.crc32(data) != entry.CRC:
            raise create_corruption_error(f"the member '{name}' does not match its checksum.")
        return data

    def read_ranges(self, name: str, offsets: Sequence[int], sizes: Sequence[int]) -> list[Buffer]:
        entry, file = self.names[name], self._file
        if entry.compress_type == zipfile.ZIP_STORED:
            start = self._get_data_offset(entry)
            member = file._replace(
                read_at=lambda offset, size: file.read_at(start + offset, size),
                size=entry.file_size,
            )
        else:
            member = wrap_bytes(bytes(self.read_member(name)))
        return member.read_ranges(offsets, sizes)
