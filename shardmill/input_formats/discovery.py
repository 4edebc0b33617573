"""Globbing and stat for inputs, where a directory such as a Zarr store counts as one file."""

import contextlib
import functools
import hashlib
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator

from shardmill import storage
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.input_formats.built_in import ZARR_MARKERS
from shardmill.input_formats.registry import (
    get_directory_markers,
    identify_directory,
    is_documentation_file,
    load_formats,
)
from shardmill.input_formats.trees import has_documentation_name
from shardmill.storage.globs import expand_braces
from shardmill.storage.tree_listing import list_tree

_EXTENSION = re.compile(r"\.[A-Za-z]\w*\Z")

_Matcher = Callable[[str, str], Iterator[FileInfo]]


def list_members(directory: str) -> list[FileInfo]:
    """The files of a directory input, sorted, with paths relative to `directory`.

    Subdirectories belong to it only if it has a marker file.
    """
    if identify_directory(directory):
        infos = list_tree(directory)
    else:
        infos = storage.match_below(directory, "*", skip_dangling_links=True)
    start = len(directory) + 1
    return sorted(
        FileInfo(path[start:], size, version) for path, size, version in infos if size >= 0
    )


def summarize_members(directory: str, members: list[FileInfo]) -> FileInfo:
    digest = hashlib.sha256(ascii([tuple(member) for member in members]).encode()).digest()
    return FileInfo(directory, sum(member.size for member in members), int.from_bytes(digest[:6]))


def stat_input(path: str) -> FileInfo:
    """Like `storage.stat_file`. The size and version of a directory cover its members."""
    info = storage.stat_file(path)
    if info.exists or not storage.is_directory(path):
        return info
    members = list_members(path)
    return summarize_members(path, members) if members else info


def is_series_member(path: str) -> bool:
    """False for the documentation and the index that accompany the slices of a DICOM series."""
    return not has_documentation_name(path) and posixpath.basename(path).upper() != "DICOMDIR"


def split_input_glob(glob: str, by_directory: bool = False) -> tuple[str, str]:
    """Like `storage.split_glob`. A directory input is a name in its parent directory."""
    try:
        directory, pattern = storage.split_glob(glob)
        if storage.is_archive_path(glob) and storage.file_exists(glob):
            directory, pattern = glob, "**"
        if storage.find_archive(f"{directory}/"):
            storage.is_directory(directory)
    except Invalid as error:  # The one archive that `glob` names is damaged.
        raise ShardmillError(f"{storage.find_archive(f'{glob}/')}: {error.detail}") from None
    parent, name = posixpath.split(directory)
    if pattern == "**" and identify_directory(directory):
        return parent, storage.escape_glob(name)
    if by_directory and "/" not in (name_pattern := pattern.removeprefix("**/")):
        for alternative in expand_braces("*" if name_pattern == "**" else name_pattern):
            if any(is_series_member(i.path) for i in storage.match_below(directory, alternative)):
                return parent, f"{storage.escape_glob(name)}/{pattern}"
    return directory, pattern


def match_inputs(glob: str, by_directory: bool = False) -> Iterator[FileInfo]:
    """Like `storage.match_glob`, including directory inputs and excluding their members.

    With `by_directory`, each file stands for its directory.
    """
    root, patterns = split_input_glob(glob)
    match_pattern = _match_directories if by_directory else _match_pattern
    for pattern in expand_braces(patterns):
        if storage.find_archive(f"{root}/"):
            yield from match_pattern(root, pattern)
        else:
            yield from _match_with_archives(root, pattern, match_pattern)


def _match_with_archives(root: str, pattern: str, match_pattern: _Matcher) -> Iterator[FileInfo]:
    """A wildcard enters archives only if it matches no other input, such as their unpacked copy."""
    names, archives, has_inputs = pattern.split("/"), [], False
    for depth, name in enumerate(names, 1):
        if storage.is_archive_path(name):
            for info in storage.match_below(root, "/".join(names[:depth])):
                yield from _match_members(info, "/".join(names[depth:]) or "**", match_pattern)
    for info in () if storage.is_archive_path(pattern) else match_pattern(root, pattern):
        if storage.is_archive_path(info.path):
            archives.append(info)
        else:
            has_inputs = has_inputs or not is_documentation_file(info.path)
            yield info
    for info in archives:
        yield from [info] if has_inputs else _match_members(info, "**", match_pattern)


def _match_members(archive: FileInfo, pattern: str, match_pattern: _Matcher) -> Iterable[FileInfo]:
    """A zipped Zarr store is one input. So is a damaged archive, which is then rejected."""
    with contextlib.suppress(Invalid):
        if archive.exists and not identify_directory(archive.path):
            return match_pattern(archive.path, pattern)
    return [archive]


def _match_directories(root: str, pattern: str) -> Iterator[FileInfo]:
    """The directories that match `pattern`, or that hold a file that does."""
    patterns = [pattern] if pattern.endswith("**") else [pattern, f"{pattern}/*"]
    paths = (info.path for pattern in patterns for info in storage.match_below(root, pattern))
    directories = dict.fromkeys(map(posixpath.dirname, filter(is_series_member, paths)))
    return map_in_order(stat_input, directories, storage.get_io_profile(root).thread_count)


def _match_pattern(root: str, pattern: str) -> Iterator[FileInfo]:
    """Plain files take one listing, unless the last part of `pattern` has no extension."""
    markers, profile = get_directory_markers(), storage.get_io_profile(root)
    # Probing a directory of a bucket takes requests, and no chunk of a Zarr store has an extension.
    skips_probes = profile.has_high_latency and tuple(markers) == ZARR_MARKERS

    @functools.cache
    def find_enclosing_input(directory: str) -> str | None:
        if len(directory) <= len(root):
            return None
        outer = find_enclosing_input(posixpath.dirname(directory))
        return outer or (identify_directory(directory) and directory)

    directories: dict[str, None] = {}
    has_files = False
    for info in storage.match_below(root, pattern):
        directory, _, name = info.path.rpartition("/")
        is_plain = skips_probes and name not in markers and _EXTENSION.search(name)
        if is_plain or not (enclosing := find_enclosing_input(directory)):
            has_files = True
            yield info
        elif pattern.endswith("**"):
            directories[enclosing] = None

    def match_marker(marker: str) -> list[str]:
        marker_pattern = f"{pattern}/{storage.escape_glob(marker)}"
        matches = storage.match_below(root, marker_pattern, skip_dangling_links=True)
        return [posixpath.dirname(info.path) for info in matches]

    names_files = has_files and _EXTENSION.search(pattern) and not _has_directory_suffix(pattern)
    if not (names_files or pattern.endswith("**")):
        for paths in map_in_order(match_marker, markers, profile.thread_count):
            outermost = (p for p in paths if not find_enclosing_input(posixpath.dirname(p)))
            directories.update(dict.fromkeys(outermost))
    yield from map_in_order(stat_input, directories, profile.thread_count)


def _has_directory_suffix(path: str) -> bool:
    return any(spec.directory_markers and spec.has_suffix(path) for spec in load_formats().values())
