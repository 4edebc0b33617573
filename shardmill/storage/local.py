"""Files on a local or mounted disk."""

import contextlib
import errno
import io
import os
import shutil
import stat
import threading
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from shardmill.core.file_info import FileInfo
from shardmill.storage.base import ConflictError, IoProfile
from shardmill.storage.direct import DirectFile
from shardmill.storage.globs import compile_name_pattern

_LOST_AND_FOUND = "lost+found"
"""At the root of a file system, readable only by root. Wildcards skip it."""


class LocalRanges:
    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()

    def read_at(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            data = os.pread(self._file.fileno(), size, offset)
        else:  # Windows
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(size)
        if 0 < len(data) < size:  # One call reads at most 2 GiB.
            return data + self.read_at(offset + len(data), size - len(data))
        return data

    def close(self) -> None:
        self._file.close()


class LocalStore:
    io_profile = IoProfile(has_high_latency=False, thread_count=1, request_bytes=16 << 10)

    def stat_file(self, path: str) -> FileInfo:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return FileInfo(path, -1)
        is_file = stat.S_ISREG(status.st_mode)
        return FileInfo(path, status.st_size, status.st_mtime_ns) if is_file else FileInfo(path, -1)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def match_below(self, directory: str, pattern: str, validate_links: bool) -> Iterator[FileInfo]:
        paths = _walk_glob(directory, pattern.split("/"), frozenset(), validate_links)
        return map(self.stat_file, paths)

    def open_read(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def open_ranges(self, path: str) -> LocalRanges:
        return LocalRanges(path)

    def read_bytes(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    @contextlib.contextmanager
    def create_file(self, path: str, durable: bool) -> Iterator[BinaryIO]:
        directory = os.path.dirname(path) or "."
        os.makedirs(directory, exist_ok=True)
        temporary_path = os.path.join(directory, f".{uuid.uuid4().hex}.part")
        try:
            raw = DirectFile(temporary_path) if durable else io.FileIO(temporary_path, "x")
            with io.BufferedWriter(raw) as file:
                yield file
                if isinstance(raw, DirectFile):
                    file.flush()
                    raw.write_remainder()
                    os.fsync(raw.fileno())
            os.replace(temporary_path, path)
        except BaseException:
            self.delete_file(temporary_path)
            raise

    def rename_file(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        os.replace(source, target)

    def delete_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)

    def get_version(self, path: str) -> str | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"

    def replace_file(
        self, path: str, version: str | None, data: bytes | None, durable: bool
    ) -> None:
        os.makedirs(directory := os.path.dirname(path), exist_ok=True)
        with _lock_directory(directory):
            if self.get_version(path) != version:
                raise ConflictError(f"Another process has changed {path}.")
            if data is None:
                self.delete_file(path)
            else:
                with self.create_file(path, durable) as file:
                    file.write(data)

    def delete_tree(self, directory: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(directory)

    def sync_directory(self, directory: str) -> None:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    import fcntl  # Windows, which can read datasets, lacks it.

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        with contextlib.suppress(OSError):  # Network file systems may not lock a directory.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing is not enough if another thread has forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _walk_glob(
    directory: str, segments: list[str], ancestors: frozenset[str], validate_links: bool
) -> Iterator[str]:
    """Like `glob`, except that a directory or link that cannot be entered is an error."""
    head, *rest = segments
    file_glob = None
    if head == "**":
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # A link back to a directory that is being walked.
            return
        yield from _walk_glob(directory, rest or ["*"], ancestors, validate_links)
        file_glob = "/".join(rest or ["*"])
        rest, ancestors = segments, ancestors | {real_path}
    match_name = compile_name_pattern(head)
    for entry in _scan_directory(directory):
        if not match_name(name := entry.name) or (name == _LOST_AND_FOUND and head != name):
            continue
        if entry.is_dir():
            if rest:
                yield from _walk_glob(entry.path, rest, ancestors, validate_links)
        elif not rest:
            yield entry.path
        elif validate_links and entry.is_symlink():
            # A dangling link that is named like the files is reported as a missing input instead.
            is_input = file_glob and "." in name and compile_name_pattern(file_glob)(name)
            if not is_input:
                _validate_link(entry.path)


def _scan_directory(directory: str) -> Iterator[os.DirEntry[str]]:
    """Yields nothing if there is no such directory, unless a dangling link is the reason."""
    try:
        entries = os.scandir(directory)
    except NotADirectoryError:
        return
    except FileNotFoundError:
        existing_path = directory
        while existing_path and not os.path.lexists(existing_path):
            existing_path = os.path.dirname(existing_path)
        if os.path.islink(existing_path):
            _validate_link(existing_path)
        if existing_path != directory:
            return
        entries = os.scandir(directory)  # Fails again for a broken mount, but not after a race.
    with entries:
        yield from entries


def _validate_link(path: str) -> None:
    if not os.path.exists(path):
        message = f"Cannot enter the link to {os.readlink(path)!r}, whose target is missing"
        raise FileNotFoundError(errno.ENOENT, message, path)
