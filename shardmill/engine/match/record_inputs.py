"""Classifies TFRecord inputs as foreign files or shards of shardmill datasets."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardmill import storage
from shardmill.core.errors import MAX_LISTED_FILES, ShardmillError, UsageError
from shardmill.core.units import format_count
from shardmill.dataset.manifest import MANIFEST, Manifest, load_manifest
from shardmill.engine.match.files import resolve_key
from shardmill.engine.match.listing import read_listing
from shardmill.engine.naming import TRAIN
from shardmill.sources.tfrecords.indexes import DatasetFiles, DatasetFinder
from shardmill.storage.globs import compile_path_pattern, expand_braces

_NUMBERED_SHARD_NAME = re.compile(r"(.*)-\d+-of-(\d+)([^/]*)")
_SELF_INPUT_MESSAGE = "{} cannot be its own input. Choose another --output."


@dataclass
class Inputs:
    by_split: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Globs. Dataset shards stay in their splits, because merging splits would leak samples."""
    foreign: set[str] = field(default_factory=set)
    shards: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By the directory of their dataset."""
    unlisted: set[str] = field(default_factory=set)
    """Files in a dataset's directory that its manifest does not list."""

    def list_notes(self) -> Iterator[str]:
        if unlisted_paths := self.unlisted.difference(self.foreign, *self.shards.values()):
            yield (
                f"left out {format_count(len(unlisted_paths), 'file')} in a dataset's folder that "
                f"its manifest does not list, such as {min(unlisted_paths)}"
            )
        # A name such as `-00003-of-00010` is the only sign that foreign files are missing.
        matches = filter(None, map(_NUMBERED_SHARD_NAME.fullmatch, self.foreign))
        series = Counter(match.groups() for match in matches)
        for (prefix, total, suffix), count in sorted(series.items()):
            if count < int(total):
                name = f"{os.path.basename(prefix)}-*-of-{total}{suffix}"
                yield f"the input has only {count:,} of the {int(total):,} files {name}"


def classify_inputs(globs: Sequence[str], output: str | None, overwrite: bool) -> Inputs:
    """Raises for inputs from which records would be lost."""
    output = output or os.devnull
    inputs, finder, globs = Inputs(), DatasetFinder(), list(map(storage.make_absolute, globs))
    matches_output = [_add_glob(inputs, finder, glob, output) for glob in globs]
    if any(matches_output) and overwrite and not _is_made_from(output, inputs):
        raise UsageError(_SELF_INPUT_MESSAGE.format(output))
    for directory, input_paths in inputs.shards.items():
        _validate_shards_exist(directory, input_paths, globs)
    return inputs


def validate_regrouping(manifests: Mapping[str, Manifest], remedy: str) -> None:
    """Raises if a split that assigns each sample separately could leak related samples."""
    for directory, manifest in manifests.items():
        recipe = manifest.recipe
        # A dataset that kept the splits of another does not record how those were grouped.
        has_kept_splits = "examples" in recipe.get("source", ()) and "split_inputs" in recipe
        if (
            recipe.get("group_by", "sample") != "sample"
            or recipe.get("split_by") == "order"
            or recipe.get("sample") in ("tile", "window")
            or (recipe.get("sample") == "row" and "within" in recipe)
            or (manifest.pipeline == "reshard" and manifest.features)
            or has_kept_splits
        ):
            raise UsageError(
                f"{directory} may hold related samples, which --split would deal to several splits. "
                f"{remedy}, or accept that leak with --group_by sample."
            )


def _add_glob(inputs: Inputs, finder: DatasetFinder, glob: str, output: str) -> bool:
    """Returns whether the glob also matches shards of `output`."""
    matched = sorted({info.path for info in storage.match_glob(glob)})
    # A directory selects the datasets in it, but no unlisted files inside those datasets.
    datasets = _find_datasets(finder, matched, output) if storage.is_directory(glob) else {}
    for directory in datasets:
        inputs.shards.setdefault(directory, set())
    by_split: dict[str, set[str]] = defaultdict(set)
    matches_output = has_side_files = False
    for path in matched:
        parent = next((name for name in datasets if path.startswith(f"{name}/")), "")
        enclosing_files = datasets.get(parent, {})
        listed = enclosing_files if path in enclosing_files else finder.list_files(path)
        indexed = listed.get(path)
        if indexed and _resolve_path(indexed.directory) == _resolve_path(output):
            matches_output = True
        elif enclosing_files and path not in enclosing_files:
            if indexed or path not in listed:  # Another dataset's side files get no note.
                inputs.unlisted.add(path)
        elif indexed:
            by_split[indexed.shard.split].add(path)
            inputs.shards[indexed.directory].add(path)
        elif path in listed:
            has_side_files = True
        else:
            by_split[TRAIN].add(path)
            inputs.foreign.add(path)
    if matches_output and not by_split:
        raise UsageError(_SELF_INPUT_MESSAGE.format(output))
    # The engine skips the output's files, but would read unlisted files and report side files.
    has_extra_files = datasets or (has_side_files and not matches_output)
    needs_narrowing = len(by_split) > 1 or (by_split and has_extra_files)
    for split in by_split or [TRAIN]:
        inputs.by_split[split] += _create_globs(by_split[split]) if needs_narrowing else [glob]
    return matches_output


def _find_datasets(finder: DatasetFinder, paths: list[str], output: str) -> dict[str, DatasetFiles]:
    """Returns the files of each outermost TFRecord dataset except `output`, by directory."""
    datasets: dict[str, DatasetFiles] = {}
    for path in sorted((path for path in paths if path.endswith(f"/{MANIFEST}")), key=len):
        directory, files = posixpath.dirname(path), finder.list_files(path)
        nested = any(directory.startswith(f"{outer}/") for outer in datasets)
        if any(files.values()) and not nested and _resolve_path(directory) != _resolve_path(output):
            datasets[directory] = files
    return datasets


def _resolve_path(path: str) -> str:
    return storage.make_absolute(path) if storage.is_remote(path) else os.path.realpath(path)


def _is_made_from(output: str, inputs: Inputs) -> bool:
    """Whether the other inputs hold all records of `output`, whose own shards are never read."""
    manifest = load_manifest(output := storage.make_absolute(output))
    sources = (resolve_key(manifest.inputs.root, key) for key in read_listing(output, manifest))
    input_paths = set(map(_resolve_path, inputs.foreign.union(*inputs.shards.values())))
    return manifest.copied and input_paths.issuperset(map(_resolve_path, sources))


def _validate_shards_exist(directory: str, input_paths: set[str], globs: Sequence[str]) -> None:
    """A shard is requested if a glob matches it, or all existing shards of its split are inputs."""
    shards = load_manifest(directory).shards
    splits = {storage.join_path(directory, shard.name): shard.split for shard in shards}
    if len(input_paths) == len(splits):
        return
    depth_globs = {"*/" * shard.name.count("/") + "*" for shard in shards}
    present = {info.path for glob in depth_globs for info in storage.match_below(directory, glob)}
    partial_splits = {splits[path] for path in present.intersection(splits).difference(input_paths)}
    complete_splits = {splits[path] for path in input_paths} - partial_splits
    patterns = [
        (base.rstrip("/") + "/", compile_path_pattern(choice))
        for base, relative_glob in map(storage.split_glob, globs)
        for choice in expand_braces(relative_glob)
    ]

    def is_requested(path: str) -> bool:
        return splits[path] in complete_splits or any(
            path.startswith(base) and matches(path[len(base) :]) for base, matches in patterns
        )

    if missing := [path for path in splits if path not in present and is_requested(path)]:
        names = "".join(f"  {path}\n" for path in missing[:MAX_LISTED_FILES])
        raise ShardmillError(
            f"{directory} lacks {len(missing):,} of the shards that its manifest lists:\n{names}"
            "Copy it again, or convert with --overwrite. Nothing was published."
        )


def _create_globs(paths: set[str]) -> list[str]:
    glob = storage.escape_glob(os.path.commonprefix(list(paths))) + "*"  # noqa: RUF071
    is_exact = {info.path for info in storage.match_glob(glob)} == paths
    return [glob] if is_exact else sorted(paths)
