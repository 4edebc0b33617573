"""Detects corrupt HDF5 files. h5py raises `OSError` both for them and for storage failures."""

import errno
import io
import weakref
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, Self

from shardmill.core.errors import Invalid
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import HDF5_SIGNATURE, create_unreadable_error
from shardmill.input_formats.contiguous import ByteSource

_LIBRARY_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)
_BAD_ADDRESS_ERRNOS = (errno.EINVAL, errno.EOVERFLOW)
_SUPERBLOCK_PREFIX_BYTES = 128
_MAX_SEARCHED_BYTES = 1 << 20

_FIELD_OFFSETS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
"""By superblock version: the offsets of the size of an address, and of the base address."""


class ErrorTranslator(AbstractContextManager["ErrorTranslator", None]):
    """`with translator(subject):` raises HDF5's errors as `Invalid`, and propagates I/O errors."""

    def __init__(self, failures: list[Exception]) -> None:
        self.failures = failures
        self._subjects: list[tuple[str, str]] = []

    def wrap_stream(self, stream: io.RawIOBase) -> object:
        """Wraps a file for h5py, which would otherwise replace or suppress its errors."""
        # HDF5 holds the wrapper outside the garbage collector. A cycle through a failure's
        # traceback would outlive Python, and crash HDF5's exit handler.
        translator = weakref.proxy(self)

        def readinto(buffer: Any) -> int:
            try:
                return stream.readinto(buffer) or 0
            except Exception as error:
                translator.failures.append(error)
                raise

        methods = {name: getattr(stream, name) for name in ("read", "seek", "tell", "flush")}
        return SimpleNamespace(readinto=readinto, **methods)

    def __call__(self, subject: str, reason: str = RejectionReason.CORRUPT_DATA) -> Self:
        self._subjects.append((subject, reason))
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        subject, reason = self._subjects.pop()
        if self.failures:
            raise self.failures[0]
        if not isinstance(error, _LIBRARY_ERRORS):
            return
        message = str(error.args[-1] if error.args else error)
        error_number = error.errno if isinstance(error, OSError) else None
        if error_number is None and "errno = " in message:
            error_number = int(message.partition("errno = ")[2].partition(",")[0])
        if error_number and error_number not in _BAD_ADDRESS_ERRNOS:
            raise error if isinstance(error, OSError) else OSError(error_number, message)
        raise Invalid(reason, f"{subject} cannot be read: {message}.") from None


def validate_single_file(file: ByteSource) -> None:
    """Rejects a second HDF5 file after the first. Other trailing bytes are a writer's padding."""
    superblock_offset, superblock = 0, file.read_at(0, _SUPERBLOCK_PREFIX_BYTES)
    while not superblock.startswith(HDF5_SIGNATURE) and superblock_offset < file.size:
        superblock_offset = max(2 * superblock_offset, 512)  # It follows a user block.
        superblock = file.read_at(superblock_offset, _SUPERBLOCK_PREFIX_BYTES)
    if len(superblock) < _SUPERBLOCK_PREFIX_BYTES or superblock[8] not in _FIELD_OFFSETS:
        return
    size_offset, first_offset = _FIELD_OFFSETS[superblock[8]]
    width = superblock[size_offset]
    base_address = int.from_bytes(superblock[first_offset:][:width], "little")
    end_address = int.from_bytes(superblock[first_offset + 2 * width :][:width], "little")
    end = end_address - base_address + superblock_offset
    if superblock_offset < end < file.size:
        trailing_bytes = file.read_at(end, min(file.size - end, _MAX_SEARCHED_BYTES))
        if (index := trailing_bytes.find(HDF5_SIGNATURE)) >= 0:
            raise create_unreadable_error(
                f"it is several concatenated HDF5 files: another starts at byte {end + index:,}. "
                "Keep them as separate files."
            )
