"""A shard's index, damaged as a file or rewritten with other numbers, against the samples."""

import contextlib
import io
import struct
from pathlib import Path

import numpy as np

import shardmill
from shardmill.core.errors import ShardmillError
from tests.fuzzing.edits import EDIT, FLIP, edited
from tests.fuzzing.small_dataset import read_sources, to_lists, write_dataset

_NUMBER = struct.Struct("<BBq")
_DTYPES = ["i8", "i1", "u8", "f8", ">i4", "?", "U2", "c8", "M8[s]"]


class Target:
    """Input: a mode, then edits to the file's bytes or to its arrays."""

    def __init__(self, scratch: Path) -> None:
        self._directory = write_dataset(scratch)
        self._path = self._directory / "index" / "00000.npz"
        self._original, self._arrays = self._path.read_bytes(), dict(np.load(self._path))
        self._samples, self._sources = (
            to_lists(shardmill.open(self._directory)),
            read_sources(self._directory),
        )
        self.seeds = [
            b"\0" + EDIT.pack(offset, FLIP, 0) for offset in range(0, len(self._original), 97)
        ]
        self.seeds += [b"\1" + _NUMBER.pack(selector, 2, 1) for selector in range(24)]

    def __call__(self, data: bytes) -> None:
        is_rewritten = data[:1] > b"\0"
        self._path.write_bytes(
            self._rewrite_arrays(data[1:]) if is_rewritten else edited(self._original, data[1:])
        )
        with contextlib.suppress(ShardmillError):
            assert to_lists(shardmill.open(self._directory)) == self._samples
        # Whoever rewrites an index, checksums included, can make it name other records.
        with contextlib.suppress(ShardmillError):
            assert (
                to_lists([shardmill.open(self._directory)[5]]) == self._samples[5:6] or is_rewritten
            )
        assert read_sources(self._directory) in (None, self._sources) or is_rewritten

    def _rewrite_arrays(self, script: bytes) -> bytes:
        arrays = {name: array.copy() for name, array in self._arrays.items()}
        for selector, position, value in _NUMBER.iter_unpack(script[: len(script) // 10 * 10]):
            action, array_index = divmod(selector, len(arrays))
            name = list(arrays)[array_index]
            array = arrays[name]
            with contextlib.suppress(Exception):  # Not every edit suits every array.
                if action % 4 == 0:
                    array.flat[position % array.size] = value
                elif action % 4 == 1:
                    array.flat[position % array.size] = array.item(position % array.size) + value
                elif action % 4 == 2:
                    arrays[name] = np.resize(array, (position % 8, *array.shape[1:])[value % 2 :])
                else:
                    arrays[name] = array.astype(_DTYPES[position % len(_DTYPES)])
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()
