"""Compiles the public `Recipe` into the engine's `JobSpec`."""

from dataclasses import replace
from typing import Any

from shardmill import storage
from shardmill.core.errors import UsageError
from shardmill.core.registry import describe_model
from shardmill.engine import splitters
from shardmill.engine.job_spec import InputSpec, JobSpec, Normalizer, RunOptions, ShardingPolicy
from shardmill.engine.naming import DEFAULT_STEM, TRAIN, NameTemplate
from shardmill.output_formats.base import SINKS
from shardmill.output_formats.examples import ExampleSink
from shardmill.recipe.code_digest import compute_code_digest
from shardmill.recipe.local_code import is_library
from shardmill.recipe.model import GROUP_LEVELS, Recipe
from shardmill.recipe.reader import FunctionReader
from shardmill.recipe.record_inputs import resolve_record_inputs
from shardmill.recipe.windows import expand_normalizations, get_window_split_keys
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import SOURCES, Source
from shardmill.sources.layout import Layout
from shardmill.steps import Drop, Step
from shardmill.steps.lineage import list_float32_casts
from shardmill.steps.notation import format_step
from shardmill.steps.user_functions import FunctionStep

_CODE_KEYS = {"source", "steps", "statistics", "side_files", "format", "shard_format", "review"}
_SINK_KEYS = ("encodings", "compression", "compression_level")
_LAUNCH_KEYS = {"workers", "overwrite", "append"}


def compile_recipe(recipe: Recipe) -> JobSpec:
    """Makes paths absolute and fingerprints users' code, so it must run in the launcher."""
    recipe = resolve_record_inputs(_make_paths_absolute(recipe))
    recipe, window_groups = expand_normalizations(recipe)
    if recipe.join and recipe.source:
        raise UsageError("join needs array or table inputs, not TFRecords or a custom source.")
    if recipe.output and (archive := storage.find_archive(f"{recipe.output}/")):
        raise UsageError(f"--output is inside the archive {archive}, which is read-only.")
    sink_options = {name: getattr(recipe, name) for name in _SINK_KEYS}
    sink = (recipe.sink or ExampleSink()).model_copy(update=sink_options)
    template = NameTemplate(recipe.name_template or DEFAULT_STEM + sink.file_suffix)
    if sink.file_format == "parquet" and template.text.endswith(".tfrecord"):  # As for `scenes`.
        template = NameTemplate(template.text.removesuffix(".tfrecord") + sink.file_suffix)
    shard_choices = recipe.records_per_shard, recipe.num_shards, recipe.shard_size
    return JobSpec(
        InputSpec(recipe.input, recipe.split_inputs, recipe.root, recipe.order, recipe.limit),
        recipe.source or _create_array_source(recipe),
        recipe.steps,
        replace(_create_splitter(recipe), fit_splits=recipe.fit_splits or (TRAIN,)),
        Normalizer(recipe.normalize, recipe.statistics, window_groups),
        ShardingPolicy(template, *shard_choices, recipe.shuffle),
        sink,
        RunOptions(**{name: getattr(recipe, name) for name in RunOptions.__dataclass_fields__}),
        describe_recipe(recipe),
        recipe.deduplicate,
    )


def _make_paths_absolute(recipe: Recipe) -> Recipe:
    def resolve_globs(globs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(storage.make_absolute, globs))

    split_inputs = {split: resolve_globs(globs) for split, globs in recipe.split_inputs.items()}
    paths: dict[str, Any] = {"input": resolve_globs(recipe.input), "split_inputs": split_inputs}
    for name in ("output", "root", "statistics"):
        if isinstance(path := getattr(recipe, name), str):
            paths[name] = storage.make_absolute(path)
    if join := recipe.join:
        paths["join"] = join.model_copy(update={"table": storage.make_absolute(join.table)})
    return recipe.model_copy(update=paths)


def _create_array_source(recipe: Recipe) -> Source:
    layout = {name: getattr(recipe, name) for name in Layout.model_fields}
    layout["reader"] = recipe.reader and FunctionReader(recipe.reader)
    if recipe.join:
        layout |= {"join": recipe.join, "join_table": storage.stat_file(recipe.join.table)}
    layout |= get_window_split_keys(recipe)
    source = ArraySource(**layout, float32_features=list_float32_casts(recipe.steps))
    path_splits = () if recipe.split_values else recipe.keep_splits
    return source.with_split_globs(recipe.split_inputs or dict.fromkeys(path_splits, ()))


def _create_splitter(recipe: Recipe) -> splitters.Splitter:
    names, shares, group_by = tuple(recipe.splits), recipe.shares, recipe.group_by
    if values := dict(recipe.split_values):
        return splitters.ValueSplitter(names, feature=recipe.split_by, splits_by_value=values)
    if (group_by or recipe.split_by != "hash") and not shares:
        raise UsageError("--group_by and --split_by say how to split. Add --split.")
    if recipe.stratify:
        is_level = group_by in (None, *GROUP_LEVELS)
        grouping_type = splitters.KeySplitter if is_level else splitters.FeatureSplitter
        return splitters.StratifiedSplitter(
            names,
            shares,
            group_by,
            grouping=grouping_type(names, shares, group_by),
            stratify=recipe.stratify,
            has_folds=bool(recipe.folds),
        )
    if recipe.keep_splits:
        return splitters.NameSplitter(names)
    if group_by and group_by not in GROUP_LEVELS:
        for index, step in reversed(list(enumerate(recipe.steps))):
            if group_by in step.writes:
                break
            if step == Drop(group_by):
                steps = tuple(recipe.steps[:index])
                return splitters.DroppedFeatureSplitter(names, shares, group_by, steps)
        return splitters.FeatureSplitter(names, shares, group_by)
    if len(shares) < 2:
        return splitters.Splitter(names)
    if recipe.split_by == "hash":
        return splitters.KeySplitter(names, shares, group_by)
    if group_by == "file":
        return splitters.FileOrderSplitter(names, shares, group_by)
    return splitters.SampleOrderSplitter(names, shares, group_by)


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """The keys that differ from their defaults and bear on the records, as JSON for the manifest."""
    excluded = _CODE_KEYS | _LAUNCH_KEYS
    description = recipe.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
    if recipe.steps:
        description["steps"] = [_describe_step(step) for step in recipe.steps]
    if recipe.reader:
        name, digest = FunctionReader(recipe.reader).name, compute_code_digest(recipe.reader)
        description["reader"] = {"python": {"name": name, "digest": digest}}
    if recipe.source:
        description["source"] = describe_model(SOURCES, recipe.source)
    if recipe.sink not in (None, ExampleSink()):
        description["shard_format"] = describe_model(SINKS, recipe.sink)
    if isinstance(recipe.statistics, str):
        description["statistics"] = recipe.statistics
    return description


def _describe_step(step: Step) -> dict[str, Any]:
    """The user's own code is recorded by name and digest, even if it is registered."""
    name = type(step).__name__
    if isinstance(step, FunctionStep):
        name = step.name
    elif is_library(type(step).__module__) and (entry := format_step(step)):
        return entry
    return {"python": {"name": name, "digest": compute_code_digest(step)}}
