"""Resolves the source's layout, and records it in the manifest for later runs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import pydantic

from shardmill.core.batch import InputFile
from shardmill.core.errors import UsageError
from shardmill.core.registry import describe_model, get_recorded_name
from shardmill.dataset.manifest import Manifest, load_manifest
from shardmill.dataset.value_types import get_value_types
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.files import match_files
from shardmill.engine.match.partitioning import FileGroup, find_first_partition, group_files
from shardmill.engine.migration import migrate_for_reading
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import SOURCES, Source
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.layout_inference.value_types import FeatureRequirements
from shardmill.steps.base import get_output_names, require_features
from shardmill.steps.lineage import get_source_name, list_float_casts


def open_inputs(job: JobSpec) -> tuple[Source, list[FileGroup]]:
    """Returns the resolved source and all its files, without reading an output directory."""
    matched = match_files(job, job.source)
    return resolve_source(job, job.source, matched.files), group_files(job, matched)


def resolve_source(job: JobSpec, source: Source, files: Sequence[InputFile]) -> Source:
    """Resolves `source`, and validates the job's feature names against the first partition."""
    if isinstance(source, Layout):
        value_types = {}
        if isinstance(directory := job.normalizer.statistics, str):
            value_types = get_value_types(migrate_for_reading(directory, load_manifest(directory)))
        normalized = {get_source_name(job.steps, name) for name in job.normalizer.features}
        normalized |= {source.window[name].source for name in normalized & source.window.keys()}
        requirements = FeatureRequirements(
            frozenset(normalized),
            list_float_casts(job.steps),
            {get_source_name(job.steps, name): keys for name, keys in value_types.items()},
        )
        source = source.model_copy(update={"requirements": requirements})
    resolved = source.resolve_layout(files)
    has_names = job.steps or job.normalizer.features or job.sink.encodings or job.deduplicate
    if not (has_names or job.splitter.shares or job.splitter.feature_names):
        return resolved  # Finding the first partition can be slow.
    partition = find_first_partition(resolved, files)
    names = get_output_names(job.steps, partition.fields) if partition else None
    group = next((n for n in job.splitter.feature_names if names and n not in names), None)
    if group and isinstance(source, Layout) and isinstance(resolved, Layout):
        with contextlib.suppress(UsageError):  # `group` may name an attribute.
            if group not in (*source.attrs, *resolved.list_parts()):
                attrs = {"attrs": [*source.attrs, group]}
                return resolve_source(job, type(source).model_validate(dict(source) | attrs), files)
        if group in resolved.list_parts() and group not in resolved.origins:
            keys = {"features": resolved.origins | {group: Origin(part=group)}, "attrs": ()}
            return resolve_source(job, type(source).model_validate(dict(resolved) | keys), files)
    if names is not None:
        job.splitter.validate_features(names)
        require_features(job.normalizer.features, names, "normalize")
        require_features(job.deduplicate, names, "deduplicate")
        require_features(job.sink.encodings, names, "encodings")
    if isinstance(resolved, ArraySource):
        resolved.validate_split_feature()
    if partition:
        job.splitter.validate_layout(job.source, resolved, partition, len(files))
    return resolved


def describe_source(source: Source, job: JobSpec) -> dict[str, Any]:
    """The resolved source as keys of the manifest's recipe."""
    assert isinstance(source, pydantic.BaseModel)
    if isinstance(job.source, Layout):
        return source.model_dump(mode="json", exclude_defaults=True)
    return {"source": describe_model(SOURCES, source)}


def load_recorded_source(job: JobSpec, manifest: Manifest) -> Source:
    """The inverse of `describe_source`."""
    source_type: Any = type(job.source)
    if isinstance(job.source, Layout):
        record = {k: v for k, v in manifest.recipe.items() if k in source_type.model_fields}
        record["reader"] = job.source.reader
        if isinstance(job.source, ArraySource):
            names = ("join", "join_table", "split_feature", "splits_by_value")
            record |= {name: getattr(job.source, name) for name in names}
    else:
        record = manifest.recipe["source"][get_recorded_name(SOURCES, job.source)]
    source: Source = source_type.model_validate(record)
    return source
