"""Reads a directory input that may have too many files to list for each partition."""

from collections.abc import Sequence

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import Buffer, ByteSource
from shardmill.input_formats.discovery import list_members, stat_input, summarize_members

_MAX_CACHED_MEMBERS = 1 << 16

_listing_cache: BoundedCache[FileInfo, dict[str, tuple[int, int]]] = BoundedCache(
    _MAX_CACHED_MEMBERS, len
)


class DirectoryMembers:
    """The files of the version `info`. Each is compared with that version after it is read."""

    def __init__(self, info: FileInfo) -> None:
        self._info = info
        self.names = _listing_cache.get_or_compute(info, self._list_versions)

    def _list_versions(self) -> dict[str, tuple[int, int]]:
        members = list_members(self._info.path)
        if summarize_members(self._info.path, members) != self._info:
            raise create_changed_error(self._info.path)
        return {member.path: (member.size, member.modified) for member in members}

    def get_size(self, name: str) -> int:
        return self.names[name][0]

    def get_info(self, name: str) -> FileInfo:
        return FileInfo(f"{self._info.path}/{name}", *self.names[name])

    def read_member(self, name: str) -> bytes:
        info = self.get_info(name)
        try:
            return storage.read_bytes(info.path)
        finally:
            self._validate_member(info)

    def read_ranges(self, name: str, offsets: Sequence[int], sizes: Sequence[int]) -> list[Buffer]:
        """Like `ByteSource.read_ranges`."""
        info = self.get_info(name)
        try:
            with storage.open_ranges(info.path) as reader:
                return ByteSource(reader.read_at, info.size).read_ranges(offsets, sizes)
        finally:
            self._validate_member(info)

    def _validate_member(self, info: FileInfo) -> None:
        if storage.stat_file(info.path) != info:
            raise create_changed_error(self._info.path)


def create_changed_error(path: str) -> ShardmillError:
    return ShardmillError(
        f"{path} changed while it was being converted. Nothing was published. "
        "Run the command again once the file is complete."
    )


def has_input_changed(info: FileInfo) -> bool:
    """Whether bytes that were read from an input may be from another version than `info`."""
    return _listing_cache.get_value(info) is None and stat_input(info.path) != info
