"""`.npy` and `.npz` files. They are read by ranges, and a pickle in them is never loaded."""

import bisect
import io
import itertools
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import base, trees
from shardmill.input_formats.base import LazyArray, Region, Shape, create_corruption_error
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.chunks import ChunkedArray
from shardmill.input_formats.contiguous import Buffer, ByteSource, ContiguousArray
from shardmill.input_formats.inflating import MAX_EXPANSION, inflate_pieces, read_in_pieces

_MAX_HEADER_BYTES = 1 << 18
_ZIP_END_SIGNATURE, _ZIP_END_BYTES = b"PK\x05\x06", 22
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error)
_JOIN_NOTE = Note("joined the arrays of a .npy file that holds several on their first axis")


class _Header(NamedTuple):
    shape: Shape
    is_fortran_order: bool
    dtype: np.dtype[Any]
    length: int
    total_bytes: int
    """Of the header and the values."""

    def locate_values(self, file: ByteSource, header_offset: int) -> ContiguousArray:
        stored_shape = self.shape[::-1] if self.is_fortran_order else self.shape
        return ContiguousArray(file, header_offset + self.length, stored_shape, self.dtype)

    def validate_array(self, array: LazyArray, name: str, size: int) -> LazyArray:
        """Sets `array.problem` unless `size` matches this header, and undoes Fortran order."""
        if self.dtype.hasobject:
            array.dtype, array.problem = np.dtype(object), base.create_pickle_error(name)
        elif size < self.total_bytes:
            detail = f"is cut short: it needs {self.total_bytes:,} bytes, and has {size:,}."
            array.problem = create_corruption_error(f"'{name}' {detail}")
        elif size > self.total_bytes:
            array.problem = create_corruption_error(
                f"'{name}' has {size - self.total_bytes:,} bytes after the array of shape "
                f"{self.shape} that its header describes."
            )
        return array.reverse_axes() if self.is_fortran_order else array


@lru_cache(maxsize=64)
def _parse_header(text: str, length: int) -> _Header:
    escaped = text.encode("latin-1", "backslashreplace")
    stream = io.BytesIO(struct.pack("<I", len(escaped)) + escaped)
    shape, is_fortran_order, dtype = npy.read_array_header_2_0(stream, len(escaped))
    if min(shape, default=0) < 0 or dtype.subdtype:
        raise ValueError(f"it gives the shape {shape} and the dtype {dtype}")
    total_bytes = length + math.prod(shape) * dtype.itemsize
    return _Header(shape, is_fortran_order, dtype, length, total_bytes)


def _read_header(file: IO[bytes], name: str) -> _Header:
    try:
        major, _ = npy.read_magic(file)
        size = int.from_bytes(file.read(2 if major == 1 else 4), "little")
        if size > _MAX_HEADER_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}")
        # Versions differ only in these two respects, and numpy has no reader for the third.
        text = file.read(size).decode("utf-8" if major == 3 else "latin-1")
        return _parse_header(text, file.tell())
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise create_corruption_error(f"the header of '{name}' cannot be read: {error}.") from None


def _read_header_at(file: ByteSource, offset: int) -> _Header:
    start = file.read_at(offset, 4096)
    if b"\n" not in start[12:]:
        start = file.read_at(offset, _MAX_HEADER_BYTES + 12)
    return _read_header(io.BytesIO(start), "data")


def _describe_array(file: ByteSource, header: _Header, start: int, stop: int) -> LazyArray:
    """The array whose header and values are the bytes from `start` to `stop`."""
    values = header.locate_values(file, start)
    array = LazyArray(values.shape, values.dtype, values.read, address=values.offset)
    return header.validate_array(array, "data", stop - start)


_SequenceIndex = tuple[list[_Header], list[int], list[int]]
"""The headers of the arrays in a file, and the boundaries of the arrays in bytes and in rows."""

_sequence_indexes: BoundedCache[FileInfo, _SequenceIndex] = BoundedCache(16)


def _index_sequence(file: ByteSource, first: _Header) -> _SequenceIndex:
    headers, offsets = [first], [0, first.total_bytes]
    row_type = first.dtype, len(first.shape), first.shape[1:]
    while offsets[-1] < file.size and file.read_at(offsets[-1], 6) == npy.MAGIC_PREFIX:
        header = _read_header_at(file, offsets[-1])
        if (header.dtype, len(header.shape), header.shape[1:]) != row_type:
            raise base.create_unreadable_error(
                f"it holds several arrays that differ in dtype or row shape: array 0 is "
                f"{first.dtype} {first.shape}, and array {len(headers)} is "
                f"{header.dtype} {header.shape}. Save them by name with np.savez."
            )
        headers.append(header)
        offsets.append(offsets[-1] + header.total_bytes)
    offsets[-1] = file.size  # So the last array reports missing or trailing bytes.
    return headers, offsets, [0, *itertools.accumulate(math.prod(h.shape[:1]) for h in headers)]


def _describe_sequence(file: ByteSource, sequence: _SequenceIndex) -> LazyArray:
    """The arrays that repeated `np.save` calls wrote to one file, joined on their first axis."""
    headers, offsets, first_rows = sequence
    last = _describe_array(file, headers[-1], *offsets[-2:])

    def read_region(region: Region) -> Array:
        result, rows = np.empty(base.get_region_shape(region), last.dtype), region[0]
        first_index = bisect.bisect_right(first_rows, rows.start) - 1
        for index in range(first_index, bisect.bisect_left(first_rows, rows.stop)):
            part = _describe_array(file, headers[index], *offsets[index : index + 2])
            first_row, end_row = first_rows[index : index + 2]
            start, stop = max(rows.start, first_row), min(rows.stop, end_row)
            extents = (slice(start - first_row, stop - first_row), *region[1:])[: len(part.shape)]
            result[start - rows.start : stop - rows.start] = part.read_region(extents)
        return result

    shape = (first_rows[-1], *last.shape[1:])
    joined = LazyArray(shape, last.dtype, read_region, problem=last.problem, notes=(_JOIN_NOTE,))
    return joined if len(headers) > 1 else last


def open_npy(handle: trees.InputHandle) -> trees.SingleArrayTree:
    file = handle.content
    header = _read_header_at(file, 0)
    if header.dtype.hasobject or header.total_bytes >= file.size:
        return trees.SingleArrayTree(handle, _describe_array(file, header, 0, file.size))
    sequence = _sequence_indexes.get_or_compute(handle.info, lambda: _index_sequence(file, header))
    return trees.SingleArrayTree(handle, _describe_sequence(file, sequence))


class _ZipMember(NamedTuple):
    """The `ChunkDecoder` of an array in a zip file: one chunk with one checksum."""

    file: ByteSource
    offset: int
    entry: zipfile.ZipInfo
    header: _Header

    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        return (b"".join(self._iterate_bytes()) for _ in chunk_indices)

    def stream_chunk(self, chunk_index: int) -> tuple[Iterable[Buffer], bool]:
        return self._iterate_bytes(), False

    def _iterate_bytes(self) -> Iterator[Buffer]:
        entry, checksum = self.entry, 0
        pieces = read_in_pieces(self.file, self.offset, entry.compress_size)
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            pieces = inflate_pieces(pieces, entry.file_size, entry.filename, -isal_zlib.MAX_WBITS)
        start, stop = self.header.length, self.header.total_bytes
        for piece in pieces:
            checksum = isal_zlib.crc32(piece, checksum)
            yield memoryview(piece)[max(start, 0) : max(stop, 0)]
            start, stop = start - len(piece), stop - len(piece)
        if checksum != entry.CRC or stop > 0:
            raise create_corruption_error(f"'{entry.filename}' does not match its checksum.")


class NpzFile(trees.BaseTree):
    def __init__(self, handle: trees.InputHandle) -> None:
        super().__init__(handle)
        self._file, self._cleanup = handle.content, handle.cleanup
        try:
            self._zip = zipfile.ZipFile(handle.open_stream())
        except _ZIP_ERRORS as error:
            raise base.create_unreadable_error(f"the zip archive is damaged: {error}.") from None
        self._validate_archive()
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._duplicates: set[str] = set()
        for entry in self._zip.infolist():
            filename, name = entry.filename, entry.filename.removesuffix(".npy").strip("/")
            is_metadata = filename.endswith(("/", ".DS_Store")) or filename.startswith("__MACOSX/")
            if not is_metadata and self._members.setdefault(name, entry) is not entry:
                self._duplicates.add(name)
        self._groups = trees.index_groups(self._members)
        # An array would hide the group of the same name.
        self._duplicates |= self._groups.keys() & self._members.keys()

    def _validate_archive(self) -> None:
        """`zipfile` reads the last archive in a file, and ignores the bytes around it."""
        if not any(name.endswith(".npy") for name in self._zip.namelist()):
            raise base.create_unreadable_error("it is a zip archive with no .npy arrays in it.")
        if start := min(entry.header_offset for entry in self._zip.infolist()):
            raise base.create_unreadable_error(
                f"its last zip archive starts at byte {start:,}, so it holds several or is "
                "damaged. Write each np.savez call to its own file."
            )
        end_offset = self._file.size - _ZIP_END_BYTES - len(self._zip.comment)
        if self._file.read_at(end_offset, len(_ZIP_END_SIGNATURE)) != _ZIP_END_SIGNATURE:
            detail = "it has trailing bytes after the end of its zip archive."
            raise base.create_unreadable_error(detail)

    def _open_member(self, path: str, entry: zipfile.ZipInfo) -> _ZipMember:
        has_suffix = entry.filename.endswith(".npy")
        if path in self._duplicates:
            raise create_corruption_error(f"the archive has several members named '{path}'.")
        if not has_suffix and trees.has_documentation_name(entry.filename):
            raise base.create_unsupported_error(f"'{path}' is not a .npy array.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            detail = f"'{path}' is not compressed the way numpy does."
            raise Invalid(RejectionReason.UNAVAILABLE_FILTER, detail)
        lengths = struct.unpack("<HH", self._file.read_exactly(entry.header_offset, 30)[26:])
        offset = entry.header_offset + 30 + sum(lengths)
        try:
            with self._zip.open(entry) as file:
                if not has_suffix and file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                    detail = "is not a .npy array. Select the arrays with --features."
                    raise Invalid(RejectionReason.WRONG_DTYPE, f"the member '{path}' {detail}")
                if not has_suffix:
                    file.seek(0)
                return _ZipMember(self._file, offset, entry, _read_header(file, path))
        except _ZIP_ERRORS as error:
            raise create_corruption_error(f"'{path}' cannot be read: {error}.") from None

    def get_node(self, path: str) -> LazyArray | None:
        if (entry := self._members.get(path)) is None:
            if path in self._groups:
                return None
            raise base.create_missing_key_error(path)
        member = self._open_member(path, entry)
        values = member.header.locate_values(self._file, member.offset)
        shape, dtype, read_part = values.shape, values.dtype, values.read

        def read_region(region: Region) -> Array:
            if base.get_region_shape(region) == shape and dtype.itemsize:  # Verifies the checksum.
                return np.frombuffer(next(member.decode_chunks([0])), dtype).reshape(shape)
            return read_part(region)

        is_deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        array = LazyArray(shape, dtype, read_region, filters=("deflate",) * is_deflated)
        if is_deflated and array.size and dtype.itemsize:
            array.chunk_shape = shape
            read_part = ChunkedArray(shape, dtype, shape, member, self._cleanup).read
        max_size = entry.compress_size * (MAX_EXPANSION if is_deflated else 1)
        return member.header.validate_array(array, path, min(entry.file_size, max_size))
