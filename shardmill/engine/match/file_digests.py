"""Computes the content digest of an input file, and detects a writer that still has it open."""

import contextlib
import os

import fastcrc

from shardmill import storage
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import HDF5_SIGNATURE
from shardmill.input_formats.discovery import list_members
from shardmill.sources.walking import sample_evenly

MAX_FULL_DIGEST_BYTES = 256 << 10
"""A larger file is sampled, so equal digests do not prove that its content is equal."""

_MAX_READ_MEMBERS = 64
_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 4 << 10

_OTHER_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\x1f\x8b")
_MAX_USER_BLOCK_BYTES = 1 << 24
_SUPERBLOCK_BYTES = 12
_VERSION_OFFSET, _FLAGS_OFFSET = 8, 11
_WRITE_FLAGS = (0b001, 0b101)
"""In a version 3 superblock: open for writing, without and with SWMR."""


class OpenForWritingError(ShardmillError):
    """Not an `Invalid`, since `max_invalid` would then drop samples that are about to exist."""

    def __init__(self, path: str, is_locked: bool) -> None:
        super().__init__(path, is_locked)
        self.path, self.is_locked = path, is_locked

    def __str__(self) -> str:
        repair = "" if self.is_locked else " If its writer crashed, run `h5clear -s` on it."
        return (
            f"{self.path} is still open for writing, so its values may be incomplete. Run the "
            "command again once the writer has closed it, or use --append, which leaves open "
            f"files for the next run.{repair}"
        )


def validate_closed(*infos: FileInfo) -> None:
    """Raises `OpenForWritingError` for an HDF5 file that a writer has open."""
    for info in infos:
        _read_closed_file(info, [(_SUPERBLOCK_BYTES, 0)])


def compute_digest(info: FileInfo) -> str | None:
    """Includes `validate_closed`. None for an object in a bucket, whose version is a checksum."""
    ranges = [(info.size, 0)]
    if info.size > MAX_FULL_DIGEST_BYTES:
        last_offset = info.size - _SAMPLE_BYTES
        offsets = (index * last_offset // (_SAMPLE_COUNT - 1) for index in range(_SAMPLE_COUNT))
        ranges = [(_SAMPLE_BYTES, offset) for offset in offsets]
    if not info.exists or storage.is_remote(info.path):
        return None
    read_ranges = _read_member if storage.find_archive(info.path) else _read_closed_file
    if (content := read_ranges(info, ranges)) is not None:
        return f"{fastcrc.crc64.xz(content):016x}"
    is_directory = not storage.file_exists(info.path) and storage.is_directory(info.path)
    return _compute_directory_digest(info) if is_directory else None


def _read_member(info: FileInfo, ranges: list[tuple[int, int]]) -> bytes | None:
    """Like `_read_closed_file`, in an archive."""
    with contextlib.suppress(Invalid, IsADirectoryError), storage.open_ranges(info.path) as file:
        return b"".join([file.read_at(offset, size) for size, offset in ranges])
    return None


def _compute_directory_digest(info: FileInfo) -> str:
    """Of a large directory, it covers all names and sizes, and the content of some members."""
    members = read_members = list_members(info.path)
    if info.size > MAX_FULL_DIGEST_BYTES:
        read_members = list(sample_evenly(members, _MAX_READ_MEMBERS))
    digests: list[tuple[str, object]] = [
        (member.path, compute_digest(member._replace(path=f"{info.path}/{member.path}")))
        for member in read_members
    ]
    if len(read_members) < len(members):
        digests += [(member.path, member.size) for member in members]
    return f"{fastcrc.crc64.xz(ascii(digests).encode()):016x}"


def _read_closed_file(info: FileInfo, ranges: list[tuple[int, int]]) -> bytes | None:
    """Joins `ranges` of (size, offset). None for a directory, a remote file or an unreadable one."""
    if not (info.exists and storage.is_on_disk(info.path)):
        return None
    try:
        descriptor = os.open(info.path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return None
    try:
        content = b"".join([os.pread(descriptor, size, offset) for size, offset in ranges])
        superblock = _read_superblock(descriptor, content[:_SUPERBLOCK_BYTES], info.size)
        if superblock is not None:
            if _is_locked(descriptor):
                raise OpenForWritingError(info.path, True)
            # A SWMR writer releases its lock, and a writer may have locking turned off.
            is_version_3 = len(superblock) == _SUPERBLOCK_BYTES and superblock[_VERSION_OFFSET] == 3
            if is_version_3 and superblock[_FLAGS_OFFSET] in _WRITE_FLAGS:
                raise OpenForWritingError(info.path, False)
        return content
    except IsADirectoryError:
        return None
    finally:
        os.close(descriptor)


def _read_superblock(descriptor: int, head: bytes, size: int) -> bytes | None:
    """The start of the HDF5 superblock: empty if none is written yet, None for other formats."""
    if head.startswith(_OTHER_SIGNATURES):
        return None
    data, offset = head, 512  # A user block may come first. Its size is a power of two.
    while not data.startswith(HDF5_SIGNATURE):
        if offset >= size or offset > _MAX_USER_BLOCK_BYTES:
            return None if any(head) else b""
        data = os.pread(descriptor, _SUPERBLOCK_BYTES, offset)
        offset *= 2
    return data


def _is_locked(descriptor: int) -> bool:
    """HDF5 holds an exclusive lock for a writer, and a shared one for a reader."""
    import fcntl  # Windows has none, and imports this module to read datasets.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:  # Some cluster file systems have no locks.
        return isinstance(error, BlockingIOError)
    return False
