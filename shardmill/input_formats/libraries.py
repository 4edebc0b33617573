"""Calls a format's own library, and separates corrupt data from failures of the storage."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.input_formats.base import create_corruption_error
from shardmill.input_formats.contiguous import ByteSource

MAX_CHUNK_BYTES = 2 << 30
"""The largest chunk that a library may decode, which it does in one buffer."""

_MAX_PRELOADED_BYTES = 128 << 10
_BUFFER_BYTES = 8 << 10


class _NamedStream(storage.Stream):
    name = ""
    """pydicom requires one. No file has it, so no library opens the input by its path."""


def wrap_bytes(data: bytes) -> ByteSource:
    return ByteSource(lambda offset, size: data[offset : offset + size], len(data))


@contextlib.contextmanager
def translate_errors(subject: str) -> Iterator[None]:
    """Raises a library's exceptions as `Invalid`. The block must not access the storage.

    Parsers raise nearly every built-in exception type for corrupt data, `OSError` included.
    """
    try:
        yield
    except (ShardmillError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise create_corruption_error(f"{subject} cannot be read: {cause}.") from None


@contextlib.contextmanager
def open_library_stream(file: ByteSource, subject: str) -> Iterator[BinaryIO]:
    """`translate_errors` with a seekable stream, whose I/O errors a library cannot suppress."""
    failures: list[Exception] = []

    def read_at(offset: int, size: int) -> bytes:
        try:
            return file.read_at(offset, size)
        except Exception as error:
            failures.append(error)
            raise

    stream: BinaryIO
    if file.size <= _MAX_PRELOADED_BYTES:
        stream = io.BytesIO(file.read_exactly(0, file.size))
    else:
        stream = io.BufferedReader(_NamedStream(read_at, file.size), _BUFFER_BYTES)
    try:
        with translate_errors(subject):
            yield stream
    finally:
        if failures:
            raise failures[0]
