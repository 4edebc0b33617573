"""The external storage of an HDF5 dataset: byte ranges of raw files.

HDF5 pads a short file with zeros and searches the working directory, so it does not read them.
"""

import bisect
import os
from collections.abc import Iterator
from typing import Any

from shardmill import storage
from shardmill.core.errors import Invalid
from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import StorageReference, create_missing_data_error
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.hdf5.handle import FileHandle, list_base_directories


class ExternalStorage:
    """The first `nbytes` of the segments in the creation property list `properties`."""

    def __init__(self, file: FileHandle, properties: Any, name: str, nbytes: int) -> None:
        self._segments: list[tuple[FileInfo, int]] = []
        self._starts = [0]
        self.problem: Invalid | None = None
        for index in range(properties.get_external_count()):
            encoded_name, offset, size = properties.get_external(index)
            if not (size := min(size, nbytes - self._starts[-1])):
                continue
            file_name = os.fsdecode(encoded_name)
            info = _find_file(file, file_name)
            if not self.problem and (not info.exists or info.size < offset + size):
                detail = f"needs {offset + size:,} bytes of {file_name!r}, which has {info.size:,}."
                if not info.exists:
                    detail = f"keeps its values in {file_name!r}, which is not in or below its directory."
                self.problem = create_missing_data_error(f"'{name}' {detail}")
            self._segments.append((info, offset))
            self._starts.append(self._starts[-1] + size)
        self.content = ByteSource(self._read_at, self._starts[-1])

    def list_references(self, start: int, stop: int) -> list[StorageReference]:
        """The files and byte ranges that hold the dataset's bytes from `start` to `stop`."""
        ranges = (part for part in self._list_ranges(start, stop) if part[0].exists)
        return [StorageReference(info, "", 0, ((i, i + size, 1),)) for info, i, size in ranges]

    def _list_ranges(self, start: int, stop: int) -> Iterator[tuple[FileInfo, int, int]]:
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop and index < len(self._segments):
            info, offset = self._segments[index]
            size = min(stop, self._starts[index + 1]) - start
            yield info, offset + start - self._starts[index], size
            start, index = start + size, index + 1

    def _read_at(self, start: int, size: int) -> bytes:
        parts = []
        for info, offset, part_size in self._list_ranges(start, start + size):
            with storage.open_ranges(info.path) as reader:
                parts.append(reader.read_at(offset, part_size))
        return b"".join(parts)


def _find_file(file: FileHandle, name: str) -> FileInfo:
    """A dataset could copy any file into the output, so only its own directory is searched."""
    if storage.is_on_disk(file.info.path):
        for directory in list_base_directories(file.info.path):
            path = os.path.join(directory, name)
            prefix = os.path.join(os.path.realpath(directory), "")
            is_inside = os.path.realpath(path).startswith(prefix)
            if is_inside and (info := file.links.stat_file(path)).exists:
                return info
    return FileInfo(name, -1)
