"""Compares direct reads of HDF5 chunks with h5py, after corrupting chunks and their table."""

import contextlib
import io
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import h5py
import numpy as np

from shardmill import storage
from shardmill.core.errors import Invalid
from shardmill.core.tuning import TUNING
from shardmill.input_formats import open_array_tree
from tests.fuzzing.edits import EDIT, FLIP, edited

_SHAPE = (7, 5)
_NODE_HEADER_BYTES, _ENTRY_BYTES = 24, 40
"""Bytes in a version 1 B-tree node of chunks with two axes."""
_UNREPORTED_OFFSETS = range(24, 32)
"""An offset in each entry that is always 0, and that HDF5 does not report."""
_LAYOUTS = [
    {"dtype": "<i4", "chunks": (3, 5), "compression": "gzip"},
    {"dtype": ">f8", "chunks": (2, 2), "compression": "gzip", "shuffle": True, "fillvalue": 7},
    {"dtype": "<u2", "chunks": (2, 3), "shuffle": True},
    {"dtype": "u1", "chunks": (1, 5)},
]


class _ValidFile(NamedTuple):
    content: bytes
    values: Any
    offsets: list[int]
    """The offsets of the bytes that shardmill interprets. Corrupting others would only test HDF5."""


class Target:
    """Input: a mode, two rows at which to split the array into regions, and edits."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "chunks.h5"
        self._files = [_create_valid_file(layout) for layout in _LAYOUTS]
        self.seeds = [bytes([mode, 2, 5]) + EDIT.pack(mode * 13, FLIP, 0) for mode in range(72)]

    def __call__(self, data: bytes) -> None:
        mode, *split_rows = data[:3].ljust(3, b"\0")
        valid_file = self._files[mode % 4]
        self._path.write_bytes(edited(valid_file.content, data[3:], valid_file.offsets))
        rows = sorted([0, *(row % 8 for row in split_rows), 7])
        # Small limits select the code paths for large chunks.
        with (
            mock.patch.object(TUNING, "min_direct_read_bytes", 0),
            mock.patch.object(TUNING, "max_unvectorized_chunks", mode // 36 % 2 * 16),
            mock.patch.multiple(
                TUNING,
                inflate_buffer_bytes=20,
                chunk_cache_bytes=(0, 70, 1 << 20)[mode // 4 % 3],
                slab_bytes=mode // 12 % 3 * 250,
            ),
            contextlib.suppress(Invalid),
            contextlib.closing(open_array_tree(storage.stat_file(str(self._path)))) as tree,
        ):
            array = tree.get_node("x")
            for region in ((extent, slice(0, 5)) for extent in map(slice, rows, rows[1:])):
                with contextlib.suppress(Invalid):
                    actual = array.read_region(region).tobytes()
                    if actual != valid_file.values[region].tobytes():
                        with h5py.File(io.BytesIO(self._path.read_bytes())) as file:
                            assert actual == file["x"][region].tobytes(), "h5py reads other values"


def _create_valid_file(layout: dict[str, Any]) -> _ValidFile:
    buffer, chunks = io.BytesIO(), []
    with h5py.File(buffer, "w", libver="earliest") as file:
        dataset = file.create_dataset("x", _SHAPE, **layout)
        dataset[:2], dataset[4:] = np.split(np.arange(1, 26).reshape(5, 5), [2])
        values = dataset[...]
        dataset.id.chunk_iter(chunks.append)
    content = buffer.getvalue()
    table = content.index(b"TREE\1") + _NODE_HEADER_BYTES
    offsets = [
        table + offset
        for offset in range(len(chunks) * _ENTRY_BYTES)
        if offset % _ENTRY_BYTES not in _UNREPORTED_OFFSETS
    ]
    offsets += [chunk.byte_offset + offset for chunk in chunks for offset in range(chunk.size)]
    return _ValidFile(content, values, offsets)
