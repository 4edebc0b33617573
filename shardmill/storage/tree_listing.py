"""Lists a directory tree with its hidden files, as a store of chunks needs."""

import os
from collections.abc import Iterator

from shardmill import storage
from shardmill.core.file_info import FileInfo


def list_tree(directory: str) -> Iterator[FileInfo]:
    """The files below `directory`, but not those in hidden subdirectories, in no order."""
    if os.path.isdir(directory):  # One pass, where two globs would scan each directory four times.
        return _walk_directory(directory, frozenset())
    matches = (storage.match_below(directory, p, skip_dangling_links=True) for p in ("**", "**/.*"))
    return (info for infos in matches for info in infos if info.exists)


def _walk_directory(directory: str, followed_links: frozenset[str]) -> Iterator[FileInfo]:
    with os.scandir(directory) as scan:
        entries = list(scan)
    for entry in entries:
        if entry.is_file():
            status = entry.stat()
            yield FileInfo(entry.path, status.st_size, status.st_mtime_ns)
        elif entry.name.startswith(".") or not entry.is_dir():
            continue
        elif not entry.is_symlink():
            yield from _walk_directory(entry.path, followed_links)
        elif (target := os.path.realpath(entry.path)) not in followed_links:  # It is no cycle.
            yield from _walk_directory(entry.path, followed_links | {target})
