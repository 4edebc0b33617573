"""A tar or zip file on another store, as a read-only directory."""

import bisect
import contextlib
import errno
import functools
import io
import os
import posixpath
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple

from shardmill.core.errors import Invalid
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.storage import spool
from shardmill.storage.archive_index import Member, build_index
from shardmill.storage.base import RangeReader
from shardmill.storage.globs import compile_path_pattern, get_fixed_prefix
from shardmill.storage.spool import RangeStream

if TYPE_CHECKING:
    from shardmill.storage.local import LocalStore
    from shardmill.storage.objects import ObjectStore

_MAX_BUFFERED_BYTES = 1 << 20
"""A member of up to this size is read whole, in one request."""
_MEMBER_FORMAT = struct.Struct(f"{len(Member._fields)}q")
_ZIP_HEADER = struct.Struct("<26xHH")
"""The lengths of the name and of the extra field, which precede a member's content."""


class _MemberReader(NamedTuple):
    read_at: Callable[[int, int], bytes]
    close: Callable[[], None] = lambda: None


class ArchiveStore:
    """One version of an archive. Its methods raise `Invalid` if that is damaged."""

    def __init__(self, store: "LocalStore | ObjectStore", info: FileInfo) -> None:
        self._store, self.info = store, info
        self._is_zip = info.path.lower().endswith(".zip")

    @functools.cached_property
    def _is_gzipped(self) -> bool:
        with contextlib.closing(self._store.open_ranges(self.info.path)) as file:
            return not self._is_zip and file.read_at(0, 2) == spool.GZIP_SIGNATURE

    def _open_content(self) -> tuple[RangeReader, int]:
        """The tar or zip file, and its size."""
        if not self._is_gzipped:
            return self._store.open_ranges(self.info.path), self.info.size
        with contextlib.closing(self._store.open_ranges(self.info.path)) as file:
            content = spool.inflate_file(self.info, file.read_at)
        return content, content.size

    def _build_index(self) -> tuple[list[str], bytes]:
        file, size = self._open_content()
        with contextlib.closing(file):
            is_local = self._is_gzipped or not self._store.io_profile.has_high_latency
            buffer_bytes = 2 << 10 if is_local else 4 * self._store.io_profile.request_bytes
            stream = io.BufferedReader(RangeStream(file.read_at, size), buffer_bytes)
            names, fields = build_index(stream, self._is_zip)
        if self._is_zip:  # Members may overlap, so their own ratios prove nothing.
            members = set(map(Member._make, _MEMBER_FORMAT.iter_unpack(fields)))
            spool.validate_expansion(sum(member.size for member in members), size)
        return names, fields

    def _get_name(self, path: str) -> str:
        """A path that leaves the archive gets a name that no member has."""
        return posixpath.normpath(path[len(self.info.path) :].lstrip("/"))

    def _find_member(self, path: str) -> Member | None:
        (names, fields), name = _load_index(self), self._get_name(path)
        index = bisect.bisect_left(names, name)
        return _get_member(fields, index) if names[index : index + 1] == [name] else None

    def _describe_member(self, path: str, member: Member | None) -> FileInfo:
        """The version changes with the archive, and is equal for the links to one member."""
        if member is None or member.size < 0:
            return FileInfo(path, -1)
        return FileInfo(path, member.size, self.info.modified + self.info.size + member.offset)

    def _iterate_members(self, directory: str, start: str) -> Iterator[tuple[str, Member]]:
        """The members whose path relative to `directory` begins with `start`, with that path."""
        (names, fields), prefix = _load_index(self), f"{self._get_name(directory)}/"
        prefix = prefix.removeprefix("./")
        for index in range(bisect.bisect_left(names, prefix + start), len(names)):
            if not names[index].startswith(prefix + start):
                return
            yield names[index][len(prefix) :], _get_member(fields, index)

    def stat_file(self, path: str) -> FileInfo:
        return self._describe_member(path, self._find_member(path))

    def is_directory(self, path: str) -> bool:
        return any(self._iterate_members(path, ""))

    def match_below(self, directory: str, pattern: str, validate_links: bool) -> Iterator[FileInfo]:
        matches = compile_path_pattern(pattern)
        for name, member in self._iterate_members(directory, get_fixed_prefix(pattern)):
            if matches(name):
                yield self._describe_member(f"{directory}/{name}", member)

    def open_ranges(self, path: str) -> RangeReader:
        member = self._find_member(path)
        if member is None or member.size < 0:
            code = errno.EISDIR if self.is_directory(path) else errno.ENOENT
            raise OSError(code, os.strerror(code), path)
        if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            detail = "the member is sparse, encrypted or not compressed with deflate. Unpack it."
            raise Invalid(RejectionReason.UNAVAILABLE_FILTER, detail)
        if member.size <= _MAX_BUFFERED_BYTES:
            data = _read_member(self, member)
            return _MemberReader(lambda offset, size: data[offset : offset + size])
        if member.method == zipfile.ZIP_STORED:
            return self._open_stored_bytes(member)
        write_content = functools.partial(self._copy_member, member)
        return spool.load_spool(self._describe_member(path, member), "member", write_content)

    def _open_stored_bytes(self, member: Member) -> RangeReader:
        (file, _), start = self._open_content(), member.offset
        if self._is_zip:
            header = file.read_at(start, _ZIP_HEADER.size).ljust(_ZIP_HEADER.size, b"\0")
            start += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header))

        def read_at(offset: int, size: int) -> bytes:
            return file.read_at(start + offset, max(min(size, member.stored_size - offset), 0))

        return _MemberReader(read_at, file.close)

    def _copy_member(self, member: Member, target: IO[bytes]) -> None:
        """Inflates a member of a zip file, and verifies its checksum."""
        entry = zipfile.ZipInfo("the member")
        _, entry.file_size, entry.compress_size, entry.compress_type, entry.CRC = member
        with contextlib.closing(self._open_stored_bytes(member)) as file:
            source = zipfile.ZipExtFile(RangeStream(file.read_at, member.stored_size), "r", entry)
            try:
                shutil.copyfileobj(source, target, spool.BUFFER_BYTES)
                if target.tell() != member.size:
                    raise EOFError
            except (zipfile.BadZipFile, zlib.error, EOFError):
                detail = "the member does not match its checksum or size in the zip archive."
                raise Invalid(RejectionReason.CORRUPT_DATA, detail) from None

    def open_read(self, path: str) -> BinaryIO:
        file = self.open_ranges(path)
        return io.BufferedReader(RangeStream(file.read_at, self.stat_file(path).size, file.close))

    def read_bytes(self, path: str) -> bytes:
        with self.open_read(path) as file:
            return file.read()


def _get_member(fields: bytes, index: int) -> Member:
    return Member._make(_MEMBER_FORMAT.unpack_from(fields, index * _MEMBER_FORMAT.size))


@functools.lru_cache(maxsize=32)
def _load_index(archive: ArchiveStore) -> tuple[list[str], bytes]:
    return spool.load_index(archive.info, "members", archive._build_index)


@functools.lru_cache(maxsize=4)
def _read_member(archive: ArchiveStore, member: Member) -> bytes:
    """Cached, since the digest and the header of a file are read one after the other."""
    if archive._is_zip:
        archive._copy_member(member, content := io.BytesIO())
        return content.getvalue()
    with contextlib.closing(archive._open_stored_bytes(member)) as file:
        return file.read_at(0, member.size)


_archives: dict[str, ArchiveStore] = {}
# A worker that is forked before the listing must not keep the versions of an earlier run.
os.register_at_fork(after_in_child=_archives.clear)


def open_archive(
    store: "LocalStore | ObjectStore", path: str, refresh: bool
) -> ArchiveStore | None:
    """None unless `path` is a file. Without `refresh`, it may be the version that was last seen."""
    archive = _archives.get(path)
    if archive is None or refresh:
        if not (info := store.stat_file(path)).exists:
            _archives.pop(path, None)
            return None
        if archive is None or archive.info != info:
            archive = _archives[path] = ArchiveStore(store, info)
    return archive
