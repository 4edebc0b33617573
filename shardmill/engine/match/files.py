"""Expands globs into sorted input files, each with its key and companions."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, takewhile

from shardmill import storage
from shardmill.core.batch import InputFile, Note, NoteKind
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.core.units import format_count
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.aliases import Alias, find_aliases, list_alias_notes, validate_alias
from shardmill.input_formats.discovery import match_inputs, split_input_glob, stat_input
from shardmill.sources.base import Source
from shardmill.sources.concatenation import link_adjacent_files
from shardmill.sources.layout import Layout
from shardmill.sources.tfrecords.indexes import DatasetFinder

_DATASET_FILE_PATTERN = re.compile(r"/index/|/statistics\.npz$|\.(tfrecord|gz$|jsonl?$|html$)")
"""Only these paths are looked up in a manifest."""


@dataclass(frozen=True)
class MatchResult:
    root: str
    by_split: dict[int | None, list[InputFile]]
    """Under None if the split is not yet known, else under its index in `Recipe.splits`."""
    other_notes: list[Note]
    aliases: list[Alias] = field(default_factory=list)
    """Further names of files, which `by_split` omits."""

    @property
    def notes(self) -> list[Note]:
        return [*list_alias_notes(self.aliases), *self.other_notes]

    def omit_keys(self, keys: Container[str]) -> "MatchResult":
        by_split = {
            split: [file for file in files if file.key not in keys]
            for split, files in self.by_split.items()
        }
        return replace(self, by_split=by_split)

    @property
    def files(self) -> list[InputFile]:
        return [file for files in self.by_split.values() for file in files]


def groups_by_directory(job: JobSpec) -> bool:
    return isinstance(job.source, Layout) and job.source.sample == "directory"


def infer_root(globs: Iterable[str], by_directory: bool = False) -> str:
    """The deepest directory that the fixed parts of all the globs lie in."""
    directories = [split_input_glob(glob, by_directory)[0].split("/") for glob in globs]
    common_names = takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))
    names = [names[0] for names in common_names]
    if len(names) < 3 and any(storage.is_remote("/".join(directory)) for directory in directories):
        raise UsageError("The inputs must all be local, or all lie in one bucket.")
    return "/".join(names) or "/"


def resolve_key(root: str, key: str) -> str:
    """Resolves `..` in `key` lexically, even if `root` is a link."""
    return storage.make_absolute(storage.join_path(root, key))


def stat_input_file(source: Source, root: str, key: str) -> InputFile:
    path = resolve_key(root, key)
    companions = source.list_companions(path) or ()
    return InputFile(key, stat_input(path), tuple(map(stat_input, companions)))


def match_files(
    job: JobSpec,
    source: Source,
    *,
    earlier_root: str | None = None,
    is_output: Callable[[str], bool] = lambda path: False,
    appending: bool = False,
    converted_keys: Container[str] = (),
) -> MatchResult:
    """Expands the absolute globs of `job`. Each must match a file that `source` accepts.

    Files may lie beside an `earlier_root`, such as in the next daily directory. When `appending`,
    there may be none. Of several names for one file, one in `converted_keys` is kept.
    """
    by_directory = groups_by_directory(job)
    root = earlier_root or job.inputs.root or infer_root(job.inputs.all_globs, by_directory)
    if (
        appending
        and job.inputs.root
        and not (storage.is_remote(root) or storage.is_directory(root))
    ):
        raise ShardmillError(f"--root: there is no folder {root}. Check that it is mounted.")
    groups: dict[int | None, Sequence[str]] = {None: job.inputs.globs}
    if job.inputs.split_globs:
        groups = dict(enumerate(job.inputs.split_globs.values()))
    by_split: dict[int | None, list[InputFile]] = {}
    omitted_paths: set[str] = set()
    dataset_finder = DatasetFinder()

    def iterate_matches(glob: str) -> Iterator[tuple[FileInfo, Sequence[str]]]:
        input_count = omitted_count = 0
        for info in match_inputs(glob, by_directory):
            if f"{job.run_options.output}/".startswith(f"{info.path}/"):
                raise UsageError(
                    f"--output is inside the input {info.path}, which writing would change. "
                    "Choose a directory outside it."
                )
            if is_output(info.path):
                continue
            companions = source.list_companions(info.path)
            if companions is None or (
                isinstance(job.source, Layout) and _is_dataset_file(info.path, dataset_finder)
            ):
                omitted_paths.add(info.path)
                omitted_count += 1
            else:
                yield info, companions
                input_count += 1
        if not (input_count or appending):
            raise _create_no_match_error(glob, omitted_count)

    for split, globs in groups.items():
        matches = (entry for glob in globs for entry in iterate_matches(glob))
        by_split[split] = sort_unique_files(
            _create_input_files(root, matches, bool(earlier_root)), job
        )
    matched = MatchResult(root, by_split, [], find_aliases(job, root, by_split, converted_keys))
    omitted_paths.difference_update(
        companion.path for file in matched.files for companion in file.companions
    )
    if matched.aliases:
        matched = matched.omit_keys({alias.file.key for alias in matched.aliases})
        # Features such as the class may be inferred from paths. The caller reports a failure.
        with contextlib.suppress(ShardmillError):
            source = source if appending else source.resolve_layout(matched.files)
        for alias in matched.aliases:
            validate_alias(job, source, alias)
    if isinstance(job.source, Layout) and job.source.concat:
        matched.by_split[None] = link_adjacent_files(job.source, matched.files)
    if omitted_paths:
        text = (
            f"left out files that are no inputs, such as {posixpath.basename(min(omitted_paths))}"
        )
        matched.other_notes.append(Note(text, len(omitted_paths), NoteKind.OMITTED))
    return matched


def _is_dataset_file(path: str, finder: DatasetFinder) -> bool:
    """Whether an earlier run wrote this file, such as an index, which looks like an input."""
    return bool(_DATASET_FILE_PATTERN.search(path)) and path in finder.list_files(path)


def _create_no_match_error(glob: str, omitted_count: int) -> ShardmillError:
    if omitted_count:
        return ShardmillError(
            f"{glob} matches {format_count(omitted_count, 'file')}, and no fitting input."
        )
    return ShardmillError(f"No file matches {glob}. Check the path, and its letter case.")


def _create_input_files(
    root: str, matches: Iterator[tuple[FileInfo, Sequence[str]]], allow_outside_root: bool
) -> Iterator[InputFile]:
    prefix = root.rstrip("/") + "/"

    def create_input_file(entry: tuple[FileInfo, Sequence[str]]) -> InputFile:
        info, companions = entry
        if info.path.startswith(prefix):
            key = info.path[len(prefix) :]
        elif allow_outside_root and _get_bucket(info.path) == _get_bucket(root):
            key = posixpath.relpath(info.path, root)
        else:
            raise UsageError(
                f"{info.path} is not below the root, {root}. Keys are paths below the root: "
                "set --root to a directory that holds all the inputs."
            )
        return InputFile(key, info, tuple(map(stat_input, companions)))

    first = list(islice(matches, 1))
    has_companions = any(companions for _, companions in first)
    thread_count = storage.get_io_profile(root).thread_count if has_companions else 1
    return map_in_order(create_input_file, chain(first, matches), thread_count)


def _get_bucket(path: str) -> list[str]:
    return path.split("/")[:3] if storage.is_remote(path) else []


def sort_unique_files(files: Iterable[InputFile], job: JobSpec) -> list[InputFile]:
    """Drops the duplicates of a file that several globs match."""
    sort_key = str if job.inputs.order == "plain" else storage.get_natural_sort_key
    ordered = sorted(files, key=lambda file: sort_key(file.key))
    return [next(duplicates) for _, duplicates in groupby(ordered, lambda file: file.key)]
