"""Streams any TFRecord file: plain, GZIP or ZLIB, detected from its first bytes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, Literal

from isal import igzip_lib

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.output_formats.tfrecord import framing
from shardmill.output_formats.tfrecord.byte_ranges import as_bytes
from shardmill.output_formats.tfrecord.framing import RecordError, Records

FileCompression = Literal["none", "gzip", "zlib"]

CHUNK_BYTES = 4 << 20
_COMPRESSED_CHUNK_BYTES = 256 << 10
_FLAGS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB}


class NotTFRecordError(ShardmillError):
    """A file does not start as a TFRecord file does."""


def detect_compression(header: bytes) -> FileCompression | None:
    """How a file with these first 12 bytes is compressed, or None if it is no TFRecord file."""
    # First, because a plain file starts with a length, which can look like either magic number.
    if framing.is_header(header):
        return "none"
    if header.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if len(header) > 1 and header[0] & 0x8F == 8 and int.from_bytes(header[:2]) % 31 == 0:
        return "zlib"
    return None


def read_compression(path: str) -> FileCompression:
    with storage.open_read(path) as file:
        return _read_header_compression(file, path)


def is_tfrecord_file(path: str) -> bool:
    """Whether the file starts with a checksummed length, also after inflating it."""
    with storage.open_read(path) as file:
        compression = detect_compression(file.read(framing.HEADER))
        if compression in (None, "none"):
            return compression is not None
        return not _holds_other_data(file, compression)


def _read_header_compression(file: BinaryIO, path: str) -> FileCompression:
    if not (header := file.read(framing.HEADER)):
        raise RecordError(0, "is missing: the file is empty. Copy or write it again.", path)
    if compression := detect_compression(header):
        return compression
    raise NotTFRecordError(
        f"{path} is not a TFRecord file, or record 0 is damaged: it starts with neither a "
        "checksummed length nor a GZIP or ZLIB header."
    )


def read_records(path: str, chunk_size: int = CHUNK_BYTES) -> Iterator[Records]:
    """All records of a file, about `chunk_size` bytes at a time, with every checksum verified.

    A damaged, truncated or empty file raises `RecordError`, which names the file and the record.
    """
    with storage.open_read(path) as file:
        compression = _read_header_compression(file, path)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        is_plain = compression == "none"
        chunks = iter(lambda: file.read(chunk_size), b"")
        if not is_plain:
            chunks = _inflate_chunks(file, compression, chunk_size)
        count = 0
        try:
            for records in _unframe_chunks(chunks, chunk_size, size if is_plain else None):
                yield records
                count += len(records)
        except RecordError as error:
            if not (is_plain or count) and _holds_other_data(file, compression):
                raise NotTFRecordError(
                    f"{path} is compressed with {compression.upper()}, and what it holds is not a "
                    "TFRecord file, or record 0 is damaged."
                ) from None
            raise error.with_origin(path, count) from None


def _holds_other_data(file: BinaryIO, compression: FileCompression) -> bool:
    file.seek(0)
    with suppress(RecordError):
        header = next(_inflate_chunks(file, compression, framing.HEADER))
        return len(header) == framing.HEADER and not framing.is_header(header)
    return False


def _unframe_chunks(
    chunks: Iterator[bytes], chunk_size: int, remaining_bytes: int | None
) -> Iterator[Records]:
    """Buffers only the bytes that were read, so a corrupt length causes no large allocation.

    An error counts records from the first that has not been yielded.
    """
    buffered: list[bytes] = []
    size, next_record_size, is_at_end, failure = 0, 0, False, None
    while not is_at_end:
        try:
            buffered.append(next(chunks))
            size += len(buffered[-1])
        except StopIteration:
            is_at_end = True
        except RecordError as error:  # The preceding records give its index.
            is_at_end, failure = True, error
        if size < max(next_record_size, chunk_size) and not is_at_end:
            continue
        data = as_bytes(b"".join(buffered))
        records, next_record_size = framing.unframe_start(data)
        if len(records):
            yield records
        buffered = [data[len(records.data) :].tobytes()]
        size = len(buffered[0])
        if remaining_bytes is not None:
            remaining_bytes -= len(records.data)
            is_at_end = is_at_end or remaining_bytes < next_record_size
            size = remaining_bytes if is_at_end else size
    if failure or size:
        raise failure or framing.create_truncation_error(0)


def _inflate_chunks(file: BinaryIO, compression: FileCompression, size: int) -> Iterator[bytes]:
    """Yields at most `size` bytes at a time, from all members of a multi-member gzip file."""
    data = file.read(_COMPRESSED_CHUNK_BYTES)
    while data:
        member = igzip_lib.IgzipDecompressor(_FLAGS[compression])
        while not member.eof:
            if member.needs_input and not (data := data or file.read(_COMPRESSED_CHUNK_BYTES)):
                raise framing.create_truncation_error(0)
            try:
                yield member.decompress(data, size)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                detail = f"or one near it is damaged: the {compression.upper()} stream is invalid"
                raise RecordError(0, f"{detail} ({error}). Copy or write the file again.") from None
            data = b""
        data = member.unused_data + file.read(_COMPRESSED_CHUNK_BYTES)
