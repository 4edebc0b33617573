"""Temporary files that are derived from an input once, and shared by the processes of a machine.

A process holds a shared lock on each file that it uses, and any process deletes the unlocked ones.
So the files of a killed run are deleted by the next.
"""

import contextlib
import fcntl
import hashlib
import io
import marshal
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason

GZIP_SIGNATURE = b"\x1f\x8b"
BUFFER_BYTES = 1 << 20

_MIN_SHARED_BYTES = 256 << 10
"""Each process derives its own copy from a smaller input."""
_MIN_KEPT_SPOOLS, _MAX_KEPT_SPOOLS = 4, 128
_MAX_EXPANSION, _MIN_EXPANSION_LIMIT = 200, 1 << 30

_spools: dict[object, "Spool"] = {}
"""In the order of their last use."""


class RangeStream(io.RawIOBase):
    """An unbuffered, seekable file over ranged reads."""

    def __init__(
        self,
        read_at: Callable[[int, int], bytes],
        size: int,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._read_at, self._size, self._position, self._on_close = read_at, size, 0, on_close

    def close(self) -> None:
        self._on_close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = min(self._size if size < 0 else size, self._size - self._position)
        data = self._read_at(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Spool:
    """A `RangeReader` that keeps `file` open for as long as it is referenced."""

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._descriptor = os.dup(file.fileno())
        self.size = os.fstat(self._descriptor).st_size
        self.release = weakref.finalize(self, os.close, self._descriptor)

    def read_at(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if 0 < len(data) < size:  # One call reads at most 2 GiB.
            return data + self.read_at(offset + len(data), size - len(data))
        return data

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Other readers may share it."""


def load_spool(info: FileInfo, purpose: object, write: Callable[[IO[bytes]], object]) -> Spool:
    """The bytes that `write` derives from the input `info`. The `repr` of `purpose` names them."""
    key = ascii((info, purpose))
    if (spool := _spools.pop(key, None)) is None:
        _evict_spools()
        if info.size >= _MIN_SHARED_BYTES:
            spool = _open_shared_spool(hashlib.sha256(key.encode()).hexdigest(), write)
        else:
            with tempfile.TemporaryFile() as file:
                write(file)
                spool = Spool(file)
    _spools[key] = spool
    return spool


def load_index[T](info: FileInfo, purpose: object, build_index: Callable[[], T]) -> T:
    """Like `load_spool`, for a value of built-in types."""
    if info.size < _MIN_SHARED_BYTES:
        return build_index()
    spool = load_spool(info, purpose, lambda file: marshal.dump(build_index(), file))  # type: ignore[arg-type]
    index: T = marshal.loads(spool.read_at(0, spool.size))
    return index


def inflate_file(info: FileInfo, read_at: Callable[[int, int], bytes]) -> Spool:
    """The content of a GZIP file. Raises `Invalid` if it is corrupt or expands too much."""
    from isal import igzip, isal_zlib

    def write_content(target: IO[bytes]) -> None:
        stream = io.BufferedReader(RangeStream(read_at, info.size), 4 * BUFFER_BYTES)
        try:
            with igzip.open(stream) as source:  # type: ignore[no-untyped-call]
                while data := source.read(BUFFER_BYTES):
                    validate_expansion(target.tell() + len(data), info.size)
                    target.write(data)
        except (igzip.BadGzipFile, isal_zlib.error, EOFError) as error:  # type: ignore[misc]
            detail = f"the GZIP stream is truncated or damaged: {error}."
            raise Invalid(RejectionReason.CORRUPT_DATA, detail) from None

    return load_spool(info, "inflated", write_content)


def validate_expansion(inflated_bytes: int, compressed_bytes: int) -> None:
    if inflated_bytes > (limit := max(_MAX_EXPANSION * compressed_bytes, _MIN_EXPANSION_LIMIT)):
        raise Invalid(
            RejectionReason.TOO_LARGE,
            f"its {compressed_bytes:,} bytes expand beyond the limit of {limit:,}. "
            "If you trust the file, unpack it.",
        )


def _open_shared_spool(name: str, write: Callable[[IO[bytes]], object]) -> Spool:
    """A race with `_delete_unlocked_files` can only make two processes call `write`."""
    directory = _get_directory()
    os.makedirs(directory, 0o700, exist_ok=True)
    if os.lstat(directory).st_uid != os.getuid():
        raise ShardmillError(f"{directory} belongs to another user. Set TMPDIR to your own.")
    _delete_unlocked_files()
    path = os.path.join(directory, name)
    with _open_locked(f"{path}.lock", "wb", fcntl.LOCK_EX):
        with contextlib.suppress(FileNotFoundError), _open_locked(path, "rb") as file:
            return Spool(file)
        partial_path = f"{path}.{os.getpid()}.{threading.get_ident()}"
        with _open_locked(partial_path, "w+b") as file:
            write(file)
            spool = Spool(file)
            with contextlib.suppress(FileNotFoundError):
                os.replace(partial_path, path)
            return spool


@contextlib.contextmanager
def _open_locked(path: str, mode: str, operation: int = fcntl.LOCK_SH) -> Iterator[IO[bytes]]:
    with open(path, mode) as file:
        fcntl.flock(file, operation)
        yield file


def _get_directory() -> str:
    return os.path.join(tempfile.gettempdir(), f"shardmill-spool-{os.getuid()}")


def _evict_spools() -> None:
    """Keeps a process's files within a quarter of the free disk space."""
    if len(keys := list(_spools)) >= _MIN_KEPT_SPOOLS:
        surplus = sum(spool.size for spool in list(_spools.values()))
        surplus -= shutil.disk_usage(tempfile.gettempdir()).free // 4
        for key in keys[: 1 - _MIN_KEPT_SPOOLS]:
            is_full = surplus > 0 or len(_spools) >= _MAX_KEPT_SPOOLS
            if is_full and (spool := _spools.pop(key, None)):
                surplus -= spool.size


def _delete_unlocked_files() -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        directory = _get_directory()
        for name in os.listdir(directory) if os.lstat(directory).st_uid == os.getuid() else ():
            path, operation = os.path.join(directory, name), fcntl.LOCK_EX | fcntl.LOCK_NB
            with contextlib.suppress(OSError), _open_locked(path, "rb", operation):
                os.remove(path)


def release_spools() -> None:
    """Invalidates the spools of this process, and deletes all that no other process uses."""
    while _spools:
        _spools.popitem()[1].release()
    _delete_unlocked_files()
