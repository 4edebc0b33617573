"""Determines which of a dataset's steps a `transform_fn` applies, and the inputs that they need.

A manifest describes features after the steps. Their dtypes and shapes before the steps come from
the headers of the source files or, if those are unavailable, from inverting the steps.
"""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from shardmill.core.errors import Invalid, ShardmillError, UsageError
from shardmill.core.features import Field, get_dtype_name
from shardmill.core.parallel import count_usable_cores, map_in_order
from shardmill.core.task_context import TaskContext
from shardmill.dataset.manifest import STATISTICS, Manifest, find_manifest
from shardmill.dataset.shard_index import read_sources
from shardmill.engine.match.files import resolve_key
from shardmill.engine.match.partitioning import partition_files
from shardmill.engine.migration import migrate_for_reading
from shardmill.engine.schema import find_schema_mismatch, infer_output_schema
from shardmill.export.directories import PREPROCESSED_FLAG
from shardmill.recipe import Recipe
from shardmill.recipe.compiler import compile_recipe
from shardmill.sources.base import Partition
from shardmill.sources.patterns import TILE_EXTENT
from shardmill.steps import Cast, Drop, Rename, Reshape, Slice, Step, Transpose
from shardmill.steps.notation import BUILT_IN_STEPS, parse_steps
from shardmill.verification.replay import SourceReplay

ValueStep = Cast | Reshape | Slice | Transpose
_EXPORTABLE_STEPS = BUILT_IN_STEPS.keys() - {"clip", "decode_image", "resize"}
_Conversion = tuple[str, Manifest]
_Fields = Mapping[str, Field]


@dataclass(frozen=True)
class FeatureChain:
    """The steps that turn one serving input into one feature of the dataset."""

    input_name: str
    input_field: Field
    output_field: Field
    """After `steps`, and before normalisation."""
    steps: tuple[ValueStep, ...] = ()
    fill_value: int | None = None
    """If the feature is normalised, the integer that becomes NaN."""
    extent_name: str | None = None
    """If the feature is normalised, the input beyond whose extent a tile's padding becomes zero."""


@dataclass(frozen=True)
class ServingSteps:
    chains: dict[str, FeatureChain]
    """By the name of the dataset's feature."""
    input_fields: dict[str, Field]
    skips_steps: bool
    """Whether some steps precede the inputs, which then differ from the features of the source files."""
    notes: list[str]
    """For the summary: what the `transform_fn` does not apply."""


def plan_serving_steps(
    directory: str, manifest: Manifest, context: TaskContext, *, preprocessed_inputs: bool
) -> ServingSteps:
    """Raises `UsageError` for steps that cannot be exported, unless `preprocessed_inputs`."""
    dtypes = manifest.normalized_from
    fields = {n: Field(dtypes.get(n, f.dtype), f.shape) for n, f in manifest.features.items()}
    conversions = list(_find_conversions(directory, manifest))
    entries, skipped = _split_exportable_steps(conversions)
    if skipped and not preprocessed_inputs:
        raise UsageError(
            f"A transform_fn for {directory} cannot apply {skipped}. Apply that to each request "
            f"yourself, and confirm it with {PREPROCESSED_FLAG}."
        )
    notes = [f"Apply {skipped} to each request first."] if skipped else []
    steps = parse_steps(entries, None)
    if checks := [step for step in steps if not isinstance(step, ValueStep | Drop)]:
        names = ", ".join(f"{type(step).__name__}({min(step.reads or ())})" for step in checks)
        notes.append(f"Every request gets a result, so filters and checks do not run: {names}.")

    chains = {name: _trace_chain(name, field, steps) for name, field in fields.items()}
    ambiguous = (c for c in chains.values() if not all(isinstance(s, Transpose) for s in c.steps))
    needs_headers = {chain.input_name for chain in ambiguous}
    headers: dict[str, Field] = {}
    if needs_headers and not skipped:
        try:
            headers = _read_source_fields(list(filter(None, conversions)), steps, fields, context)
        except (ShardmillError, OSError) as error:
            notes.append(
                f"The source files are unavailable ({error}), so the dtypes and shapes of "
                f"{', '.join(sorted(needs_headers))} are inferred from the steps."
            )
    for name, chain in chains.items():
        field = headers.get(chain.input_name) if chain.input_name in needs_headers else None
        chains[name] = replace(chain, input_field=field or _invert_steps(chain))
    input_fields = {chain.input_name: chain.input_field for chain in chains.values()}
    if not skipped:
        recorded = next(filter(None, conversions))[1].recipe
        for name in manifest.normalized_from:
            chain = chains[name] = _add_masking(chains[name], recorded, has_headers=bool(headers))
            if chain.extent_name:
                input_fields.setdefault(chain.extent_name, Field("int64", (len(recorded["tile"]),)))
    return ServingSteps(chains, input_fields, bool(skipped), notes)


def _add_masking(chain: FeatureChain, recorded: dict[str, Any], has_headers: bool) -> FeatureChain:
    """Sets `fill_value` and `extent_name` from the `recorded` recipe of the conversion."""
    origins = recorded.get("features", {})
    origin = origins.get(chain.input_name, {})
    if isinstance(origin.get("fill_value"), int):
        chain = replace(chain, fill_value=origin["fill_value"])
    extent_names = [name for name in origins if origins[name].get("part") == TILE_EXTENT]
    is_tiled = chain.input_field.shape and origin.keys().isdisjoint(["attr", "part"])
    if not (recorded.get("edge") == "pad" and extent_names and is_tiled):
        return chain
    if not has_headers and any(isinstance(step, Reshape) for step in chain.steps):
        raise UsageError(
            f"Cannot locate the padding of '{chain.input_name}', which is reshaped, without the "
            "source files."
        )
    return replace(chain, extent_name=extent_names[0])


def _list_source_keys(directory: str, manifest: Manifest) -> list[str]:
    """The keys of the source files that gave at least one record."""
    indexes = (read_sources(directory, shard) for shard in manifest.shards)
    return sorted({key for index in indexes for key, _ in index.locations})


def _find_conversions(
    directory: str, manifest: Manifest, visited: Sequence[str] = ()
) -> Iterator[_Conversion | None]:
    """The datasets whose recipes produced these records. None stands for one that is unavailable.

    A resharded dataset does not record the steps of its inputs. `visited` prevents a cycle.
    """
    if not manifest.copied:
        yield directory, manifest
        return
    keys, root = _list_source_keys(directory, manifest), manifest.inputs.root
    expected = manifest.features, manifest.side_files.get(STATISTICS)
    for parent in sorted({posixpath.dirname(resolve_key(root, key)) for key in keys}):
        try:
            origin = None if parent in (directory, *visited) else find_manifest(parent)
        except (ShardmillError, OSError):
            origin = None
        if origin and (origin.features, origin.side_files.get(STATISTICS)) == expected:
            yield from _find_conversions(parent, origin, (directory, *visited))
        else:
            yield None


def _split_exportable_steps(conversions: Sequence[_Conversion | None]) -> tuple[list[object], str]:
    """The recorded steps after the last that cannot be exported, and a description of the others."""
    manifests = [conversion[1] for conversion in conversions if conversion]
    step_lists = [manifest.recipe.get("steps", []) for manifest in manifests]
    if None in conversions or any(steps != step_lists[0] for steps in step_lists):
        return [], "the steps of the datasets that it was resharded from, which are gone or differ"
    if any(manifest.pipeline == "preprocess" for manifest in manifests):
        return [], "the transform_fn that shardmill preprocess wrote with it"
    entries = step_lists[0]
    code_indices = [
        index for index, step in enumerate(entries) if min(step) not in _EXPORTABLE_STEPS
    ]
    if not code_indices:
        return entries, ""
    count = code_indices[-1] + 1
    names = [step["python"]["name"] if "python" in step else min(step) for step in entries[:count]]
    last = "the last Python step"
    if min(entries[count - 1]) in BUILT_IN_STEPS:
        last = f"{names[-1]}, which it has no TensorFlow implementation of"
    return entries[count:], f"the steps up to {last} ({', '.join(names)})"


def _trace_chain(name: str, field: Field, steps: Sequence[Step]) -> FeatureChain:
    """Follows a feature back through `steps`. `input_field` is left equal to `output_field`."""
    applied: list[ValueStep] = []
    for step in reversed(steps):
        if isinstance(step, Rename) and step.to == name:
            name = step.feature
        elif isinstance(step, ValueStep) and step.feature == name:
            applied.insert(0, step)
    return FeatureChain(name, field, field, tuple(applied))


def _invert_steps(chain: FeatureChain) -> Field:
    """An input that covers all that the steps accept: a size that they do not determine varies.

    A cast changes no value except by rounding, so the input can have the dtype of its result.
    """
    shape, is_rank_known = chain.output_field.shape, True
    for step in reversed(chain.steps):
        if isinstance(step, Reshape):
            size = None if None in shape else math.prod(size or 0 for size in shape)
            shape, is_rank_known = (size,), False
        elif isinstance(step, Transpose):
            order = np.argsort([axis % len(step.axes) for axis in step.axes])
            shape = tuple(shape[axis] if is_rank_known else None for axis in order)
            is_rank_known = True
        elif isinstance(step, Slice):
            if not is_rank_known:
                raise UsageError(
                    f"Cannot infer the rank of '{chain.input_name}', which is sliced and then "
                    "reshaped. That needs the source files, and no earlier Python step."
                )
            items = step.index.split(",")
            removed_axes = sum(":" not in item and "..." not in item for item in items)
            shape = (None,) * (len(shape) + removed_axes)
    return Field(chain.output_field.dtype, shape)


def _read_source_fields(
    datasets: list[_Conversion], steps: Sequence[Step], outputs: _Fields, context: TaskContext
) -> dict[str, Field]:
    """Merges the fields in the source files' headers. Omits a feature whose rank is not constant."""
    job = compile_recipe(Recipe(steps=steps))

    def is_converted(partition: Partition) -> bool:
        try:
            fields = infer_output_schema(job, partition)
        except Invalid:
            return False
        return not find_schema_mismatch(fields, {n: outputs[n] for n in fields if n in outputs}, "")

    def read_headers(task: tuple[SourceReplay, str]) -> set[tuple[str, Field]]:
        replay, key = task
        items = partition_files(replay.source, [replay.stat_file(key)])
        partitions = [item for item in items if isinstance(item, Partition) and is_converted(item)]
        if not partitions:
            raise ShardmillError(f"{resolve_key(replay.root, key)} is missing or has changed")
        context.report_progress("export", 1)
        return {item for partition in partitions for item in partition.fields.items()}

    tasks: list[tuple[SourceReplay, str]] = []
    for directory, manifest in datasets:
        if "source" in manifest.recipe:
            raise ShardmillError("the recipe has a custom source")
        replay = SourceReplay(directory, migrate_for_reading(directory, manifest), job)
        tasks += [(replay, key) for key in _list_source_keys(directory, manifest)]
    context.report_progress("export", total=len(tasks))
    variants: dict[str, set[Field]] = {}
    for fields in map_in_order(read_headers, tasks, count_usable_cores()):
        for name, field in fields:
            variants.setdefault(name, set()).add(field)
    return {
        name: reduce(_merge_fields, fields)
        for name, fields in variants.items()
        if len({len(field.shape) for field in fields}) == 1
    }


def _merge_fields(first: Field, second: Field) -> Field:
    dtype = get_dtype_name(np.result_type(first.numpy_dtype, second.numpy_dtype))
    return Field(dtype, first.merge_shapes(second).shape)
