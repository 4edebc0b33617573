"""Inflates deflated chunks and streams, and validates their sizes."""

from collections.abc import Iterable, Iterator

import deflate
from isal import isal_zlib

from shardmill.core.errors import Invalid
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import create_corruption_error
from shardmill.input_formats.contiguous import Buffer, ByteSource

MAX_EXPANSION = 1032
"""Deflate's maximum ratio. A chunk that declares a larger one is rejected before allocation."""


def inflate_chunk(data: Buffer, nbytes: int) -> Buffer:
    """Inflates a zlib stream to at most `nbytes`. The result is empty if `data` is corrupt."""
    try:
        result: Buffer = deflate.zlib_decompress(data, nbytes)
    except deflate.DeflateError:
        return b""
    return result


def read_in_pieces(file: ByteSource, offset: int, size: int) -> Iterator[bytes]:
    for start in range(0, size, TUNING.inflate_buffer_bytes):
        yield file.read_exactly(offset + start, min(TUNING.inflate_buffer_bytes, size - start))


def inflate_pieces(pieces: Iterable[bytes], nbytes: int, name: str, wbits: int) -> Iterator[bytes]:
    """Inflates a stream in bounded memory, and stops as soon as it exceeds `nbytes`."""
    inflater, buffer_bytes = isal_zlib.decompressobj(wbits), TUNING.inflate_buffer_bytes
    try:
        for piece in pieces:
            while not inflater.eof and (data := inflater.decompress(piece, buffer_bytes)):
                nbytes -= len(data)
                if nbytes < 0:
                    raise create_chunk_error(name)
                yield data
                piece = inflater.unconsumed_tail
    except isal_zlib.error:  # type: ignore[misc]
        raise create_chunk_error(name) from None
    if nbytes or not inflater.eof:
        raise create_chunk_error(name)


def create_chunk_error(name: str) -> Invalid:
    detail = f"a chunk of '{name}' is damaged: it does not decode to its stated size."
    return create_corruption_error(detail)
