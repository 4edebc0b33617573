"""Selects the source and the splits of a recipe whose inputs are TFRecord files or datasets."""

import contextlib
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.dataset.manifest import find_manifest, load_manifest
from shardmill.engine.naming import TRAIN
from shardmill.input_formats.registry import has_known_suffix, is_documentation_file
from shardmill.output_formats.tfrecord.files import is_tfrecord_file
from shardmill.recipe.model import Recipe
from shardmill.sources.base import SOURCES
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.tfrecords.indexes import DatasetFinder

_MAX_OTHER_FILES = 16


def resolve_record_inputs(recipe: Recipe) -> Recipe:
    """Returns `recipe` itself, whose paths must be absolute, unless its inputs are records.

    The splits of a job must be known before its graph is built, so this runs in the launcher.
    It accesses no file if a layout key or the suffix of the globs indicates another format.
    """
    globs = [*recipe.input, *chain.from_iterable(recipe.split_inputs.values())]
    keys = recipe.model_dump(include={*Layout.model_fields} - {"features"}, exclude_defaults=True)
    if recipe.source or keys not in ({}, {"sample": "row"}) or all(map(_has_array_suffix, globs)):
        return recipe
    recorded: Mapping[str, Any] = {}
    has_records = False
    with contextlib.suppress(ShardmillError, OSError):  # Workers have their own credentials.
        # An append follows its dataset, since today's glob may match nothing.
        if recipe.append and recipe.output and (baseline := find_manifest(recipe.output)):
            recorded = baseline.recipe
            has_records = "examples" in recorded.get("source", ())
        else:
            has_records = _matches_records(globs, recipe.output)
    if not has_records:
        return recipe
    features = recipe.features
    origins = dict.fromkeys(features, Origin()) if isinstance(features, tuple) else features
    source = SOURCES["examples"](features=origins)  # type: ignore[call-arg]
    inputs = _select_shards(recipe, recorded.get("split_inputs", ())) if recipe.input else {}
    return recipe.updated(source=source, **inputs)


def _has_array_suffix(path: str) -> bool:
    """An archive counts too, since listing it can mean inflating it."""
    return has_known_suffix(path) or storage.is_archive_path(path)


def _matches_records(globs: Iterable[str], output: str | None) -> bool:
    """Whether the first files are TFRecords, or else all files lie in datasets."""
    finder, other_count, has_shards, has_outside_files = DatasetFinder(), 0, False, False
    for path in (info.path for glob in globs for info in storage.match_glob(glob)):
        dataset_files = finder.list_files(path)
        if path in dataset_files:
            indexed = dataset_files[path]
            has_shards |= indexed is not None and indexed.directory != output
        elif not is_documentation_file(path) and _has_array_suffix(path):
            return False
        elif not is_documentation_file(path) and is_tfrecord_file(path):
            return True
        else:
            has_outside_files |= not dataset_files
            if (other_count := other_count + 1) >= _MAX_OTHER_FILES and has_outside_files:
                break
    return has_shards and not has_outside_files


def _select_shards(recipe: Recipe, recorded_splits: Iterable[str]) -> dict[str, Any]:
    """The recipe key for the input's files, which keeps their splits unless `recipe` has its own."""
    from shardmill.engine.match.record_inputs import classify_inputs, validate_regrouping

    inputs = classify_inputs(recipe.input, recipe.output, recipe.overwrite)
    if recipe.shares and not recipe.group_by and recipe.split_by == "hash":
        remedy = "Name what stays together with --group_by FEATURE"
        validate_regrouping({path: load_manifest(path) for path in inputs.shards}, remedy)
    by_split: dict[str, Any] = {**dict.fromkeys(recorded_splits, ()), **inputs.by_split}
    if recipe.split or recipe.folds or recipe.keep_splits or list(by_split) == [TRAIN]:
        return {"input": list(chain.from_iterable(inputs.by_split.values()))}
    if recorded_splits and not (inputs.shards or inputs.foreign):
        by_split = dict.fromkeys(recorded_splits, recipe.input)
    return {"split_inputs": by_split}
