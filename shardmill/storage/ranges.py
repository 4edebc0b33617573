"""Ranged reads of a remote file, with read-ahead and a page cache."""

import functools
import io
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, override

from shardmill.core.errors import ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.storage.disk_cache import PAGE_BYTES, DiskPages

HEAD_BYTES = 16 << 10

_MAX_GAP_PAGES = 2
"""A read that skips at most this many pages counts as sequential."""
_MAX_READ_AHEAD_PAGES = 1024
_MAX_CACHED_PAGES = 2048
_MAX_GAP_REQUESTS = 8

_ReadAt = Callable[[int, int], bytes]


class RemoteRanges:
    """Fetches exact ranges. It caches the first `HEAD_BYTES`, which formats parse in small reads."""

    def __init__(self, path: str, fetch: Callable[[int, int], tuple[bytes, object]]) -> None:
        self._path, self._fetch = path, fetch
        self._head: bytes | None = None
        self._version: object = None

    def read_at(self, offset: int, size: int) -> bytes:
        if size <= 0:
            return b""
        if self._head is None and offset + size <= HEAD_BYTES:
            self._head = self._fetch_range(0, HEAD_BYTES)
        head = self._head
        if head is not None and (offset + size <= HEAD_BYTES or len(head) < HEAD_BYTES):
            return head[offset : offset + size]
        return self._fetch_range(offset, offset + size)

    def _fetch_range(self, start: int, stop: int) -> bytes:
        data, version = self._fetch(start, stop)
        self._version = self._version or version
        if version and version != self._version:
            raise ShardmillError(f"{self._path} was replaced while it was being read. Try again.")
        return data

    def close(self) -> None:
        self._head = None


class _Page(NamedTuple):
    run_start: int
    """The index of the first page of the sequential reads that reached this one."""
    data: bytes


class PageCache:
    """The latest bytes that streams have fetched from one version of a file. Threads may share it.

    What small reads fetch also goes to `disk`. That is metadata and, in a file of tiny groups, the
    values between it, which other stages and workers read again.
    """

    def __init__(self, disk: DiskPages | None = None) -> None:
        self._pages: OrderedDict[int, _Page] = OrderedDict()
        self._disk = disk

    def _find_page(self, page_index: int) -> bytes | None:
        if page := self._pages.get(page_index):
            return page.data
        return self._disk.load_page(page_index) if self._disk else None

    def read_through(self, read_at: _ReadAt, offset: int, size: int) -> bytes:
        """Fetches only the parts of the range that are not cached, and does not cache them."""
        stop = offset + size
        indices = range(offset // PAGE_BYTES, -(-stop // PAGE_BYTES))
        pages = ((index, self._find_page(index)) for index in indices)
        runs = [list(run) for _, run in itertools.groupby(pages, lambda page: page[1] is None)]
        if len(runs) > 2 * _MAX_GAP_REQUESTS:
            return read_at(offset, size)
        pieces = []
        for run in runs:
            start, end = (
                max(run[0][0] * PAGE_BYTES, offset),
                min((run[-1][0] + 1) * PAGE_BYTES, stop),
            )
            cached = b"".join(data for _, data in run if data)[start % PAGE_BYTES :][: end - start]
            pieces.append(read_at(start, end - start) if run[0][1] is None else cached)
        return b"".join(pieces)

    def read_range(self, read_at: _ReadAt, offset: int, size: int) -> memoryview:
        """Returns a prefix of the range, empty only at the end of the file.

        Read-ahead is a quarter of the sequential run so far, which bounds the unused bytes.
        """
        page_index, page_offset = divmod(offset, PAGE_BYTES)
        if cached := self._find_page(page_index):
            return memoryview(cached)[page_offset : page_offset + size]
        previous_pages = map(self._pages.get, range(page_index - 1 - _MAX_GAP_PAGES, page_index))
        run_start = min((page.run_start for page in previous_pages if page), default=page_index)
        read_ahead_count = min((page_index - run_start) // 4, _MAX_READ_AHEAD_PAGES)
        page_count = max(-(-(page_offset + size) // PAGE_BYTES), read_ahead_count)
        next_indices = range(page_index + 1, page_index + page_count)
        stop = next(filter(self._find_page, next_indices), next_indices.stop)
        data = read_at(page_index * PAGE_BYTES, (stop - page_index) * PAGE_BYTES)
        for start in range(0, len(data), PAGE_BYTES):
            page = _Page(run_start, data[start : start + PAGE_BYTES])
            self._pages[page_index + start // PAGE_BYTES] = page
            if self._disk and size <= PAGE_BYTES:
                self._disk.save_page(page_index + start // PAGE_BYTES, page.data)
            if len(self._pages) > _MAX_CACHED_PAGES:
                self._pages.popitem(last=False)
        return memoryview(data)[page_offset : page_offset + size]


@functools.lru_cache(maxsize=4)
def get_page_cache(file: FileInfo) -> PageCache:
    """Each stage and partition reopens a file, and HDF5 then reads the same metadata again."""
    return PageCache(DiskPages(file) if hasattr(os, "pread") else None)


class Stream(io.RawIOBase):
    """A seekable file over ranged reads."""

    def __init__(self, read_at: _ReadAt, size: int, pages: PageCache | None = None) -> None:
        self._read_at, self._size, self._pages = read_at, size, pages or PageCache()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    @override
    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        while self._position < stop:
            piece = self._pages.read_range(self._read_at, self._position, stop - self._position)
            if not piece:
                break
            target[self._position - start :][: len(piece)] = piece
            self._position += len(piece)
        return self._position - start
