"""Detects a file that is matched under several names: by symlink, hard link or linked directory."""

import contextlib
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from shardmill import storage
from shardmill.core.batch import ALIAS_NOTE_PREFIX, InputFile, Note, NoteKind
from shardmill.core.errors import UsageError
from shardmill.engine.job_spec import JobSpec
from shardmill.sources import patterns
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import Source
from shardmill.sources.layout import Layout

FileId = tuple[int, int] | str


class Alias(NamedTuple):
    """A second name of the file `original`."""

    file: InputFile
    original: InputFile


def get_file_id(path: str) -> FileId:
    """A value that is equal for all names of one file."""
    if (archive := storage.find_archive(path)) and (info := storage.stat_file(path)).exists:
        return f"{get_file_id(archive)} {info.modified}"
    if storage.is_remote(path):
        return path
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if status.st_ino:  # Some network file systems report 0 for every file.
            return status.st_dev, status.st_ino
    return os.path.realpath(path)


def find_aliases(
    job: JobSpec,
    root: str,
    files_by_split: Mapping[int | None, Sequence[InputFile]],
    converted_keys: Container[str],
) -> list[Alias]:
    """The original is a name in `converted_keys`, else the real name, else the first in order."""
    is_remote = storage.is_remote(root)
    real_root = root if is_remote else os.path.realpath(root)

    def iterate_files() -> Iterator[tuple[int | None, InputFile]]:
        return ((split, file) for split, files in files_by_split.items() for file in files)

    def get_rank(file: InputFile) -> tuple[bool, ...]:
        is_real = os.path.realpath(file.path) == os.path.normpath(f"{real_root}/{file.key}")
        return file.key not in converted_keys, not is_real, os.path.islink(file.path)

    # All names of a file share its size and modification time, so most files need no system call.
    hashes = np.fromiter(
        (hash(file.path if is_remote else file.info[1:]) for _, file in iterate_files()), np.int64
    )
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    first_names: dict[FileId, tuple[int | None, InputFile]] = {}
    groups: dict[FileId, list[InputFile]] = {}
    for split, file in compress(iterate_files(), counts[inverse] > 1):
        file_id = get_file_id(file.path)
        first_split, first = first_names.setdefault(file_id, (split, file))
        if first_split is not None and split is not None and first_split != split:
            raise create_leak_error(
                first, job.splitter.names[first_split], file, job.splitter.names[split]
            )
        if first is not file:
            groups.setdefault(file_id, [first]).append(file)
    ranked_groups = (sorted(group, key=get_rank) for group in groups.values())
    return [Alias(file, original) for original, *others in ranked_groups for file in others]


def create_leak_error(
    first: InputFile, first_split: str, second: InputFile, second_split: str
) -> UsageError:
    names = first.path
    if second.path != first.path:
        names = f"One file, as {first.path} and as {second.path},"
    return UsageError(
        f"{names} is matched for both '{first_split}' and '{second_split}', which would leak. "
        "Narrow one of the globs."
    )


def validate_alias(job: JobSpec, source: Source, alias: Alias) -> None:
    """Raises if it matters to the records under which of the two names the file is converted."""
    file, original = alias
    difference = find_path_difference(job, source, original, file)
    for first, second in zip(original.companions, file.companions, strict=True):
        if (first.exists or second.exists) and get_file_id(first.path) != get_file_id(second.path):
            difference = difference or f"the companions {first.path} and {second.path}"
    if difference:
        raise UsageError(
            f"{original.path} and {file.path} are the same file, but these names give it "
            f"{difference}. Remove one of them, or narrow the glob."
        )


def find_path_difference(
    job: JobSpec, source: Source, first: InputFile, second: InputFile
) -> str | None:
    """Describes a split or a feature that comes from the path and differs between two paths."""
    first_values, second_values = (_get_path_values(job, source, f) for f in (first, second))
    for name, value in first_values.items():
        if value != second_values.get(name):
            return f"the {name} {value!r} and {second_values.get(name)!r}"
    return None


def _get_path_values(job: JobSpec, source: Source, file: InputFile) -> dict[str, str | None]:
    values = {"splits": job.splitter.find_path_split(file.key)}
    if isinstance(source, Layout) and isinstance(source.features, dict):
        match = patterns.match_pattern(source.pattern, file.path)
        for name, origin in source.features.items():
            if match and origin.part in match.parts:
                values[f"'{name}' values"] = match.parts[origin.part or ""]
        if match and isinstance(source, ArraySource) and source.join:
            for part in source.join.list_key_parts(source):
                values[f"'{part}' values"] = match.parts.get(part)
    return values


def list_alias_notes(aliases: Iterable[Alias]) -> list[Note]:
    keys = sorted((alias.file.key, alias.original.key) for alias in aliases)
    if not keys:
        return []
    return [
        Note(
            f"{ALIAS_NOTE_PREFIX}, such as {keys[0][0]} to {keys[0][1]}", len(keys), NoteKind.ALIAS
        )
    ]
