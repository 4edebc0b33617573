"""What text tables share: their bytes as UTF-8, and blocks that end where a row does.

One pass over a file finds its blocks and the type of each column. After it, any block can be parsed
on its own.
"""

import codecs
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from shardmill.core.errors import Invalid
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.options import TableOptions
from shardmill.input_formats.trees import InputHandle
from shardmill.storage import spool

MAX_ROW_BYTES = 64 << 20

_PARSED_CACHE_BYTES = 128 << 20
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_indexes: BoundedCache[str, Any] = BoundedCache(16)


def open_inflated(handle: InputHandle) -> ByteSource:
    if not (handle.header or b"").startswith(spool.GZIP_SIGNATURE):
        return handle.content
    inflated = spool.inflate_file(handle.info, handle.content.read_at)
    return ByteSource(inflated.read_at, inflated.size)


def open_text(handle: InputHandle) -> ByteSource:
    """The file's text in UTF-8, with no byte-order mark. Other forms go to a temporary file."""
    file, encoding = open_inflated(handle), handle.options.text_encoding
    if encoding := "utf-16" if file.read_at(0, 2) in _UTF16_MARKS else encoding:
        transcoded = spool.load_spool(
            handle.info, encoding, functools.partial(_transcode, file, encoding)
        )
        file = ByteSource(transcoded.read_at, transcoded.size)
    start = len(codecs.BOM_UTF8) * (file.read_at(0, 3) == codecs.BOM_UTF8)
    return ByteSource(lambda offset, size: file.read_at(start + offset, size), file.size - start)


def _transcode(file: ByteSource, encoding: str, target: IO[bytes]) -> None:
    stream = io.BufferedReader(spool.RangeStream(file.read_at, file.size), spool.BUFFER_BYTES)
    with io.TextIOWrapper(stream, encoding, newline="") as source:
        try:
            while text := source.read(spool.BUFFER_BYTES):
                target.write(text.encode())
        except UnicodeError as error:
            raise _create_encoding_error(encoding, error) from None


def _create_encoding_error(encoding: str, error: UnicodeError) -> Invalid:
    return create_unreadable_error(
        f"it is not {encoding} text ({error}). Set `text_encoding`, such as to cp1252 for Excel."
    )


def load_index[T](handle: InputHandle, build_index: Callable[[], T]) -> T:
    """Runs the pass over a file once on each machine. The result consists of built-in types."""
    purpose = [getattr(handle.options, k) for k in TableOptions.model_fields if k != "column_types"]
    load = functools.partial(spool.load_index, handle.info, purpose, build_index)
    index: T = _indexes.get_or_compute(f"{handle.info!a}{purpose}", load)
    return index


def find_last_line_end(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def iterate_blocks(
    file: ByteSource, start: int, block_bytes: int, find_row_end: Callable[[bytes], int]
) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and bytes of each block.

    `find_row_end` returns the end of the last complete row, or 0.
    """
    size = block_bytes
    while start < file.size:
        data = file.read_exactly(start, min(size, file.size - start))
        is_last = start + len(data) == file.size
        if block := data[: find_row_end(data + b"\n" if is_last else data)]:
            try:
                block.isascii() or block.decode()
            except UnicodeError as error:
                raise _create_encoding_error("UTF-8", error) from None
            yield start, block
            start, size = start + len(block), block_bytes
        elif is_last or size >= MAX_ROW_BYTES:
            row = data[:80].splitlines()[0].decode(errors="replace")
            problem = f"has a misplaced or unclosed quote, or more than {MAX_ROW_BYTES >> 20} MiB"
            raise create_unreadable_error(f"the row that starts {row!r} {problem}.")
        else:
            size *= 2


def cache_blocks(
    file: ByteSource, offsets: list[int], parse_block: Callable[[bytes], pa.Table]
) -> Callable[[int], pa.Table]:
    """Columns are read one after the other, and share the parsed blocks."""
    cache = BoundedCache[int, pa.Table](_PARSED_CACHE_BYTES, pa.Table.get_total_buffer_size)

    def read_block(index: int) -> pa.Table:
        start, stop = offsets[index : index + 2]
        return parse_block(file.read_exactly(start, stop - start))

    return lambda index: cache.get_or_compute(index, lambda: read_block(index))


def has_inexact_integer(literals: Iterable[str | bytes]) -> bool:
    """Whether float64 would lose digits of one of these integers."""
    return any(len(text) > 300 or float(text) != int(text) for text in literals)
