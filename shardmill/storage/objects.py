"""Files in an object store. `gcs.py` and `s3.py` supply the few requests that this takes."""

import contextlib
import errno
import functools
import hashlib
import io
import itertools
import os
import random
import re
import time
from collections.abc import Buffer, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, Protocol, cast, override

from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.core.tuning import TUNING
from shardmill.storage.base import ConflictError, DeniedError, IoProfile
from shardmill.storage.globs import compile_path_pattern, get_fixed_prefix
from shardmill.storage.ranges import HEAD_BYTES, RemoteRanges, Stream

MAX_CONNECTIONS = 64
NO_RESPONSE = 0
"""The status used when the connection failed or the transfer was damaged."""
NO_CREDENTIALS = 401

PART_BYTES = 32 << 20
"""A larger file is uploaded in parts of this size."""

_URL = re.compile(
    r"(\w+://((?:[\w.:-]+@)?[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?))(?:/(.*))?", re.DOTALL
)
_TRANSIENT_STATUSES = {NO_RESPONSE, 408, 410, 429, 500, 502, 503, 504}
"""With 410, GCS asks for an upload or a copy to be started over."""
_DIRECTORY_MARKERS = "/", "_$folder$"
"""The suffixes of the empty objects that consoles and Hadoop create for directories."""

Content = tuple[bytes, object]
"""Bytes of an object, and the version that they are from."""


class Entry(NamedTuple):
    key: str
    size: int
    tag: str
    """Changes with the content."""
    version: str = ""
    """The value for a precondition. Only `stat_object` provides it."""

    def to_file_info(self, bucket_url: str) -> FileInfo:
        # Not the time: the same bytes, uploaded again by a retried task, are the same file.
        version = int.from_bytes(hashlib.sha256(self.tag.encode()).digest()[:6])
        return FileInfo(f"{bucket_url}/{self.key}", self.size, version)


class Upload(Protocol):
    """An object that is uploaded in parts. A call that fails can be repeated."""

    def send_part(self, data: bytes, is_last: bool) -> None:
        """The last part creates the object."""

    def abort(self) -> None: ...


class Client(Protocol):
    """Makes requests with a vendor's library, and propagates its errors. Threads share it.

    A `bucket` is `NAME`, or `PAYER@NAME` for requester pays. A request with a `version` is
    conditional on it, and the empty version requires that there is no object.
    """

    advice: str
    """Appended to an access-denied error."""

    def get_status(self, error: Exception) -> int | None:
        """The HTTP status behind an error, or None if it is not the store's."""

    def stat_object(self, bucket: str, key: str) -> Entry: ...

    def list_page(
        self, bucket: str, prefix: str, recursive: bool, size: int, token: str | None
    ) -> tuple[list[Entry], str | None]:
        """Up to `size` objects of a listing, and the token for the next ones."""

    def read_object(self, bucket: str, key: str, start: int, stop: int | None) -> Content: ...

    def write_object(self, bucket: str, key: str, data: bytes, version: str | None) -> None: ...

    def start_upload(self, bucket: str, key: str) -> Upload: ...

    def move_object(self, bucket: str, key: str, target_key: str) -> bool:
        """Returns False if the bucket has no atomic move."""

    def copy_object(self, bucket: str, key: str, target_bucket: str, target_key: str) -> None: ...

    def delete_object(self, bucket: str, key: str, version: str | None) -> None: ...


def _split_url(path: str) -> tuple[str, str, str]:
    """The URL of the bucket, its name, and the key."""
    if not (match := _URL.fullmatch(path)):
        raise UsageError(f"{path}: expected a bucket's name after '://', with no wildcard.")
    return match[1], match[2], match[3] or ""


class _ObjectWriter(io.RawIOBase):
    """Holds at most two parts in memory: one is uploaded while the next is written."""

    def __init__(self, client: Client, send_request: Callable[..., Any], path: str) -> None:
        self._client, self._send_request, self._path = client, send_request, path
        self._buffer, self._size, self._executor = io.BytesIO(), 0, ThreadPoolExecutor(1)
        self._upload: Upload | None = None
        self._pending_part: Future[None] | None = None

    @override
    def writable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._size

    @override
    def write(self, data: Buffer) -> int:
        remaining = view = memoryview(data).cast("B")
        while remaining:
            if self._buffer.tell() == PART_BYTES:
                self._submit_part(is_last=False)
            remaining = remaining[
                self._buffer.write(remaining[: PART_BYTES - self._buffer.tell()]) :
            ]
        self._size += len(view)
        return len(view)

    def _submit_part(self, is_last: bool) -> Future[None]:
        if self._pending_part:
            self._pending_part.result()
        self._upload = upload = self._upload or self._send_request(
            "write", self._path, self._client.start_upload
        )
        data, self._buffer = self._buffer.getvalue(), io.BytesIO()
        self._pending_part = self._executor.submit(
            self._send_request, "upload", self._path, lambda *_: upload.send_part(data, is_last)
        )
        return self._pending_part

    def commit_object(self) -> None:
        if self._upload:
            self._submit_part(is_last=True).result()
            self._upload = None
        else:
            data = self._buffer.getvalue()
            self._send_request("write", self._path, self._client.write_object, data, None)

    @override
    def close(self) -> None:
        self._executor.shutdown()
        upload, self._upload = self._upload, None
        if upload:
            with contextlib.suppress(Exception):  # It must not mask the error that caused it.
                upload.abort()
        super().close()


class ObjectStore:
    io_profile = IoProfile(has_high_latency=True, thread_count=32, request_bytes=1 << 20)

    def __init__(self, client: Client) -> None:
        self._client = client
        self._existing_buckets: set[str] = set()

    def stat_file(self, path: str) -> FileInfo:
        bucket_url, _, key = _split_url(path)
        if key:
            with contextlib.suppress(FileNotFoundError):
                entry = self._send_request("read", path, self._client.stat_object)
                return entry.to_file_info(bucket_url)
        return FileInfo(path, -1)

    def is_directory(self, path: str) -> bool:
        return any(self._list_objects(path.rstrip("/") + "/", recursive=True, page_size=1))

    def match_below(self, directory: str, pattern: str, validate_links: bool) -> Iterator[FileInfo]:
        bucket_url, _, key = _split_url(prefix := directory.rstrip("/") + "/")
        start, matches = get_fixed_prefix(pattern), compile_path_pattern(pattern)
        # One flat listing takes a request for a thousand files, and a walk one for each directory.
        recursive = "/" in pattern[len(start) :] or pattern.endswith("**")
        for entry in self._list_objects(prefix + start, recursive):
            if not entry.key.endswith(_DIRECTORY_MARKERS) and matches(entry.key[len(key) :]):
                yield entry.to_file_info(bucket_url)

    def open_read(self, path: str) -> BinaryIO:
        ranges = self.open_ranges(path)
        size = len(ranges.read_at(0, HEAD_BYTES))
        if size == HEAD_BYTES:
            size = self._send_request("read", path, self._client.stat_object).size
        return io.BufferedReader(Stream(ranges.read_at, size))

    def open_ranges(self, path: str) -> RemoteRanges:
        return RemoteRanges(path, functools.partial(self._read_range, path))

    def read_bytes(self, path: str) -> bytes:
        return self._read_range(path, 0, None)[0]

    @contextlib.contextmanager
    def create_file(self, path: str, durable: bool) -> Iterator[BinaryIO]:
        with _ObjectWriter(self._client, self._send_request, path) as writer:
            yield cast(BinaryIO, writer)
            writer.commit_object()

    def rename_file(self, source: str, target: str) -> None:
        _, target_bucket, target_key = _split_url(target)
        attempt_counter = itertools.count()

        def move_object(bucket: str, key: str) -> bool:
            # The response to an earlier attempt may have been lost after the move.
            if next(attempt_counter) and self._is_moved(source, target):
                return True
            return bucket == target_bucket and self._client.move_object(bucket, key, target_key)

        if not self._send_request("move", source, move_object):
            self._send_request("move", source, self._client.copy_object, target_bucket, target_key)
            self.delete_file(source)

    def _is_moved(self, source: str, target: str) -> bool:
        return not self.stat_file(source).exists and self.stat_file(target).exists

    def delete_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._send_request("delete", path, self._client.delete_object, None)

    def get_version(self, path: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._send_request("read", path, self._client.stat_object).version
        return None

    def replace_file(
        self, path: str, version: str | None, data: bytes | None, durable: bool
    ) -> None:
        try:
            if data is None:
                self._send_request("delete", path, self._client.delete_object, version)
            else:
                self._send_request("replace", path, self._client.write_object, data, version or "")
        except FileNotFoundError:
            raise ConflictError(f"Another process has deleted {path}.") from None

    def delete_tree(self, directory: str) -> None:
        bucket_url, _, _ = _split_url(prefix := directory.rstrip("/") + "/")
        entries = self._list_objects(prefix, recursive=True)
        paths = [f"{bucket_url}/{entry.key}" for entry in entries]
        list(map_in_order(self.delete_file, paths, self.io_profile.thread_count))

    def sync_directory(self, directory: str) -> None:
        """An object store's changes are durable once it responds."""

    def _read_range(self, path: str, start: int, stop: int | None) -> Content:
        def read_range(bucket: str, key: str) -> Content:
            try:
                return self._client.read_object(bucket, key, start, stop)
            except Exception as error:
                if self._client.get_status(error) == 416:  # The range starts past the end.
                    return b"", None
                raise

        data, version = self._send_request("read", path, read_range)
        if stop is not None and len(data) > stop - start:  # The bytes are from another offset.
            raise ShardmillError(
                f"Asked for {stop - start:,} bytes of {path}, and got {len(data):,}. "
                "The store, or a proxy before it, ignores ranges. Copy the file to a disk."
            )
        return data, version

    def _list_objects(self, prefix: str, recursive: bool, page_size: int = 1000) -> Iterator[Entry]:
        token, request = None, self._client.list_page
        while True:
            page, token = self._send_request("list", prefix, request, recursive, page_size, token)
            self._existing_buckets.add(_split_url(prefix)[1])
            yield from page
            if not token:
                return

    def _send_request[T](self, verb: str, path: str, request: Callable[..., T], *args: Any) -> T:
        """Calls `request(bucket, key, *args)`, and retries transient failures.

        Only a missing object raises `OSError`, which readers attribute to the input file.
        """
        bucket_url, bucket, key = _split_url(path)
        for attempt in itertools.count():
            try:
                return request(bucket, key, *args)
            except Exception as error:
                status, detail = self._client.get_status(error), " ".join(str(error).split())[:400]
                if status is None:
                    raise
            if status not in _TRANSIENT_STATUSES or attempt == len(TUNING.retry_delays_seconds):
                break
            time.sleep(TUNING.retry_delays_seconds[attempt] * random.uniform(0.5, 1))
        if status == 404 and verb in ("list", "write"):
            raise ShardmillError(f"There is no bucket {bucket_url}. Check its name, or create it.")
        if status == 412:
            raise ConflictError(f"Another process has changed {path}.")
        if status == 404 and verb != "upload":
            if bucket not in self._existing_buckets:  # A missing bucket gives the same status.
                any(self._list_objects(f"{bucket_url}/{key}", recursive=True, page_size=1))
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if status in (NO_CREDENTIALS, 403):
            advice = self._client.advice
            raise DeniedError(f"Access denied: cannot {verb} {path} ({detail}). {advice}")
        if status in _TRANSIENT_STATUSES:
            problem = f"Could not {verb} {path} in {attempt + 1} attempts ({detail})."
            raise ShardmillError(f"{problem} Try again later: finished shards are kept.")
        raise ShardmillError(f"Could not {verb} {path} ({detail}).")
