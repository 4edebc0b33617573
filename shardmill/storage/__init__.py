"""All file access. A path is local, or a URL such as `gs://bucket/name`."""

import atexit
import functools
import importlib
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING, BinaryIO

from shardmill.core.errors import UsageError, create_missing_extra_error
from shardmill.core.file_info import FileInfo
from shardmill.storage.base import DeniedError, IoProfile, RangeReader
from shardmill.storage.globs import escape_glob, expand_braces, get_natural_sort_key, has_magic
from shardmill.storage.local import LocalStore
from shardmill.storage.ranges import Stream

if TYPE_CHECKING:
    from shardmill.storage.archives import ArchiveStore
    from shardmill.storage.objects import ObjectStore

__all__ = ["DeniedError", "RangeReader", "Stream", "escape_glob", "get_natural_sort_key"]

_LOCAL = LocalStore()
_CLIENTS = {"gs": ("gcs", "GcsClient", "gcp"), "s3": ("s3", "S3Client", "aws")}
_ARCHIVE_SUFFIX = re.compile(r"\.(?i:tar|tar\.gz|tgz|(?<!\.zarr\.)zip)/")


def is_remote(path: str) -> bool:
    return "://" in path


def _get_store(path: str) -> "LocalStore | ObjectStore":
    if not is_remote(path):
        return _LOCAL
    if (scheme := path.partition("://")[0]) not in _CLIENTS:
        raise UsageError(f"{path}: expected a local path, or one that starts with gs:// or s3://.")
    return _get_object_store(scheme)


@functools.cache
def _get_object_store(scheme: str) -> "ObjectStore":
    from shardmill.storage.objects import ObjectStore

    module, client, extra = _CLIENTS[scheme]
    try:
        return ObjectStore(getattr(importlib.import_module(f"{__name__}.{module}"), client)())
    except ImportError as error:
        raise create_missing_extra_error(f"A path that starts with {scheme}://", extra) from error


def _release_spools() -> None:
    """Also runs where only workers had spools, since they are killed without any cleanup."""
    from shardmill.storage.spool import release_spools

    release_spools()


if hasattr(os, "register_at_fork"):
    atexit.register(_release_spools)
    # Two processes on one connection would read each other's responses.
    os.register_at_fork(after_in_child=_get_object_store.cache_clear)


def is_archive_path(path: str) -> bool:
    """Whether the last name in a path or glob is that of a tar or zip file."""
    return bool(_ARCHIVE_SUFFIX.search(f"{path[-16:].rpartition('/')[2]}/"))


def _open_archive(path: str, refresh: bool = False) -> "ArchiveStore | None":
    if _ARCHIVE_SUFFIX.search(path):
        from shardmill.storage.archives import open_archive

        for suffix in _ARCHIVE_SUFFIX.finditer(path):
            if archive := open_archive(_get_store(path), path[: suffix.end() - 1], refresh):
                return archive
    return None


def _get_read_store(path: str, refresh: bool = False) -> "LocalStore | ObjectStore | ArchiveStore":
    return _open_archive(path, refresh) or _get_store(path)


def find_archive(path: str) -> str | None:
    """The path of the archive that `path` is inside. Functions that read treat it as a directory."""
    archive = _open_archive(path)
    return archive.info.path if archive else None


def is_on_disk(path: str) -> bool:
    """Whether the operating system can open `path`."""
    return not (is_remote(path) or find_archive(path))


def get_io_profile(path: str) -> IoProfile:
    return _get_store(path).io_profile


def make_absolute(path: str | os.PathLike[str]) -> str:
    """The same path from any working directory, with no trailing slash."""
    path = os.fspath(path)
    if is_remote(path):
        return path.rstrip("/")
    scheme, separator, rest = path.partition(":/")
    if separator and scheme in _CLIENTS:  # It would silently be a local directory.
        raise UsageError(
            f"{path}: expected two slashes, as in {scheme}://{rest}. "
            "In Python, give a URL as a str, since pathlib drops one."
        )
    return os.path.abspath(os.path.expanduser(path))


def join_path(directory: str, *names: str) -> str:
    """Resolves `.` and `..` in a URL, as object stores do not. The result stays in its bucket."""
    if not is_remote(directory):
        return posixpath.join(directory, *names)
    scheme, _, location = directory.partition("://")
    bucket, *parts = location.rstrip("/").split("/")
    for part in (part for name in names for part in name.split("/")):
        if part == "..":
            del parts[-1:]
        elif part != ".":
            parts.append(part)
    return "/".join([f"{scheme}://{bucket}", *parts])


def stat_file(path: str) -> FileInfo:
    """A file's size and version. `exists` is false for a directory or a missing path."""
    return _get_read_store(path, refresh=True).stat_file(path)


def file_exists(path: str) -> bool:
    return stat_file(path).exists


def is_directory(path: str) -> bool:
    """In an object store, a directory exists if any object has its prefix."""
    return _get_read_store(f"{path}/", refresh=True).is_directory(path)


def split_glob(pattern: str) -> tuple[str, str]:
    """Splits an absolute glob into its fixed directory and the pattern below that.

    A file or directory that exists is taken literally, whatever is in its name. A directory on its own
    stands for all the files below it.
    """
    if file_exists(pattern):
        directory, name = posixpath.split(pattern)
        return directory, escape_glob(name)
    parts = pattern.split("/")
    for depth, part in enumerate(parts):
        if has_magic(part) and not is_directory("/".join(parts[: depth + 1])):
            return "/".join(parts[:depth]) or "/", "/".join(parts[depth:])
    return pattern, "**"


def match_glob(pattern: str) -> Iterator[FileInfo]:
    """The files that an absolute glob matches, in no order and perhaps more than once.

    `**` is any number of directories, and `{a,b}` either. Wildcards skip names that start with a dot.
    A dangling link is matched, as a file that does not exist. A directory or link on the way
    that cannot be entered raises `OSError`.
    """
    directory, relative_pattern = split_glob(pattern)
    for alternative in expand_braces(relative_pattern):
        yield from match_below(directory, alternative)


def match_below(
    directory: str, pattern: str, *, skip_dangling_links: bool = False
) -> Iterator[FileInfo]:
    """Like `match_glob`, for a pattern without braces below a directory that is taken literally."""
    store = _get_read_store(f"{directory}/", refresh=True)
    return store.match_below(directory, pattern, not skip_dangling_links)


def open_read(path: str) -> BinaryIO:
    """Opens a seekable file."""
    return _get_read_store(path).open_read(path)


def open_ranges(path: str) -> AbstractContextManager[RangeReader]:
    return closing(_get_read_store(path).open_ranges(path))


def read_bytes(path: str) -> bytes:
    return _get_read_store(path).read_bytes(path)


def create_file(path: str, *, durable: bool = True) -> AbstractContextManager[BinaryIO]:
    """Creates a file atomically: it appears when the block exits without an error.

    Creates missing directories. A `durable` file is synced to disk first.
    """
    return _get_store(path).create_file(path, durable)


def write_bytes(path: str, data: bytes, *, durable: bool = True) -> None:
    with create_file(path, durable=durable) as file:
        file.write(data)


def rename_file(source: str, target: str) -> None:
    """Moves a file within one store, replacing `target`."""
    _get_store(source).rename_file(source, target)


def delete_file(path: str) -> None:
    """Deletes a file, if it exists."""
    _get_store(path).delete_file(path)


def delete_tree(directory: str) -> None:
    """Deletes a directory recursively, if it exists."""
    _get_store(directory).delete_tree(directory)


def sync_directory(directory: str) -> None:
    """Makes the renames into `directory` durable."""
    _get_store(directory).sync_directory(directory)
