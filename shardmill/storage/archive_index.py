"""Lists the members of a tar or zip file, and validates that the archive is complete."""

import posixpath
import stat
import tarfile
import zipfile
from array import array
from collections.abc import Iterator
from typing import IO, NamedTuple

from shardmill.core.errors import Invalid
from shardmill.core.rejection_reason import RejectionReason
from shardmill.storage.spool import BUFFER_BYTES

MAX_MEMBERS = 5_000_000
MAX_NAME_LENGTH = 4096
UNREADABLE_METHOD = -1
"""The `method` of a sparse or encrypted member."""

_MAX_LINK_DEPTH = 8


class Member(NamedTuple):
    offset: int
    """Of the content in a tar file, and of the local header in a zip file."""
    size: int
    """Negative for a link whose target is not a file in the archive."""
    stored_size: int = 0
    method: int = zipfile.ZIP_STORED
    checksum: int = 0


def build_index(stream: IO[bytes], is_zip: bool) -> tuple[list[str], bytes]:
    """The sorted names, and the fields of their `Member`s as 64-bit integers."""
    members: dict[str, Member | str] = {}
    try:
        for stored_name, member in (_list_zip_members if is_zip else _list_tar_members)(stream):
            name = _normalize_name(stored_name)
            if name.partition("/")[0] in ("..", ".") or len(name) > MAX_NAME_LENGTH:
                raise ValueError(f"the member name {stored_name[:200]!r} is not a path inside it")
            # tar stores a file that is listed twice as a link to itself.
            if member != name and members.setdefault(name, member) is not member:
                raise ValueError(f"it has several members named '{name}'")
            if len(members) > MAX_MEMBERS:
                detail = f"the archive has more than {MAX_MEMBERS:,} members. Unpack it."
                raise Invalid(RejectionReason.TOO_LARGE, detail)
        names = sorted(members)
        fields = array("q", (field for name in names for field in _resolve_link(members, name)))
    except (tarfile.TarError, zipfile.BadZipFile, ValueError, OverflowError, RuntimeError) as error:
        detail = f"the archive is truncated or damaged: {error}."
        raise Invalid(RejectionReason.CORRUPT_DATA, detail) from None
    return names, fields.tobytes()


def _normalize_name(name: str) -> str:
    """Removes a leading slash, as tar does."""
    return posixpath.normpath(name.lstrip("/"))


def _resolve_link(members: dict[str, Member | str], name: str) -> Member:
    for _ in range(_MAX_LINK_DEPTH):
        if isinstance(target := members.get(name, ""), Member):
            return target
        name = target
    return Member(0, -1)


def _get_link_target(name: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(_normalize_name(name)), target))


def _list_tar_members(stream: IO[bytes]) -> Iterator[tuple[str, Member | str]]:
    """A link is the name of its target."""
    with tarfile.TarFile(fileobj=stream, encoding="utf-8", stream=True) as archive:
        while entry := archive.next():
            if entry.isreg():
                method = UNREADABLE_METHOD if entry.issparse() else zipfile.ZIP_STORED
                yield entry.name, Member(entry.offset_data, entry.size, entry.size, method)
            elif entry.issym():
                yield entry.name, _get_link_target(entry.name, entry.linkname)
            elif entry.islnk():
                yield entry.name, _normalize_name(entry.linkname)
    # `tarfile` takes a missing or damaged header for the end of the archive.
    stream.seek(archive.offset)
    while padding := stream.read(BUFFER_BYTES):
        if padding.strip(b"\0"):
            raise ValueError(f"there is no member at byte {archive.offset:,}, but data follows")
    if stream.tell() < archive.offset + tarfile.BLOCKSIZE:
        raise ValueError("it has no end-of-archive marker")


def _list_zip_members(stream: IO[bytes]) -> Iterator[tuple[str, Member | str]]:
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
        # `zipfile` reads the last archive in a file, and ignores the bytes before it.
        if start := min((entry.header_offset for entry in entries), default=0):
            raise ValueError(f"its first member is at byte {start:,}")
        for entry in entries:
            name = entry.filename.replace("\\", "/")  # Some Windows programs write backslashes.
            if name.endswith("/"):
                continue
            method = UNREADABLE_METHOD if entry.flag_bits & 1 else entry.compress_type
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            if is_link and method == zipfile.ZIP_STORED and entry.file_size <= MAX_NAME_LENGTH:
                yield name, _get_link_target(name, archive.read(entry).decode())
            else:
                sizes = entry.file_size, entry.compress_size
                yield name, Member(entry.header_offset, *sizes, method, entry.CRC)
