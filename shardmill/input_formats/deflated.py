"""An array inside one GZIP or zlib stream, as in a `.nii.gz` file or a MATLAB variable."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import LazyArray, Shape, create_corruption_error
from shardmill.input_formats.chunks import ChunkedArray
from shardmill.input_formats.contiguous import Buffer, ByteSource
from shardmill.input_formats.inflating import MAX_EXPANSION, read_in_pieces

GZIP_SIGNATURE = b"\x1f\x8b"

_MAX_BLOCK_HEADER_BYTES = 2 << 10
"""Bounds the code tables, file name and other bytes that precede a stream's first output."""


class DeflatedStream(NamedTuple):
    """The `size` bytes at `offset`: a zlib stream, or any number of GZIP members."""

    file: ByteSource
    offset: int
    size: int
    is_gzip: bool

    def read_prefix(self, size: int) -> bytes:
        """Up to `size` inflated bytes from the start. Their checksum is not verified."""
        fetched_bytes = min(self.size, 2 * size + _MAX_BLOCK_HEADER_BYTES)
        data = self.file.read_exactly(self.offset, fetched_bytes)
        return next(self._inflate_pieces([data], size), b"")

    def iterate_bytes(self) -> Iterator[bytes]:
        """All inflated bytes in bounded pieces. Corruption may only show after the last one."""
        pieces = read_in_pieces(self.file, self.offset, self.size)
        return self._inflate_pieces(pieces, TUNING.inflate_buffer_bytes)

    def _inflate_pieces(self, pieces: Iterable[bytes], max_piece_bytes: int) -> Iterator[bytes]:
        wbits = isal_zlib.MAX_WBITS + 16 * self.is_gzip
        inflater = isal_zlib.decompressobj(wbits)
        for piece in pieces:
            while True:
                if inflater.eof:
                    if not self.is_gzip or not (piece := piece.lstrip(b"\0")):
                        break  # The rest is padding.
                    inflater = isal_zlib.decompressobj(wbits)
                try:
                    data = inflater.decompress(piece, max_piece_bytes)
                except isal_zlib.error as error:  # type: ignore[misc]
                    detail = f"the compressed data is damaged: {error}."
                    raise create_corruption_error(detail) from None
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if data:
                    yield data
                elif not piece:
                    break
        if not inflater.eof:
            raise create_corruption_error("the compressed data is truncated.")


class _StreamDecoder(NamedTuple):
    """The `ChunkDecoder` of the `nbytes` at `start` in the inflated stream: one chunk."""

    stream: DeflatedStream
    start: int
    nbytes: int

    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        for _ in chunk_indices:
            result, position = np.empty(self.nbytes, np.uint8).data, 0
            for piece in self._iterate_values():
                result[position : position + len(piece)] = piece
                position += len(piece)
            yield result

    def stream_chunk(self, chunk_index: int) -> tuple[Iterable[Buffer], bool]:
        return self._iterate_values(), False

    def _iterate_values(self) -> Iterator[Buffer]:
        position, stop = 0, self.start + self.nbytes
        for piece in self.stream.iterate_bytes():
            yield memoryview(piece)[max(self.start - position, 0) : max(stop - position, 0)]
            position += len(piece)
        if position < stop:
            detail = f"the data inflates to {position:,} bytes, but its header needs {stop:,}."
            raise create_corruption_error(detail)


def describe_deflated_array(
    stream: DeflatedStream, start: int, shape: Shape, dtype: np.dtype[Any], cleanup: ExitStack
) -> LazyArray:
    """The C-order array at `start`. As one chunk, it is inflated once for all of its rows."""
    nbytes = math.prod(shape) * dtype.itemsize
    chunk_shape = tuple(max(size, 1) for size in shape)
    decoder = _StreamDecoder(stream, start, nbytes)
    read_region = ChunkedArray(shape, dtype, chunk_shape, decoder, cleanup).read
    array = LazyArray(shape, dtype, read_region, chunk_shape, filters=("deflate",))
    if nbytes > stream.size * MAX_EXPANSION:
        detail = f"{stream.size:,} compressed bytes cannot hold an array of {nbytes:,}."
        array.problem = create_corruption_error(detail)
    return array
