"""Detects whether a dataset of format version 1 holds records that this release would not write.

The headers of all its input files are read. Its records are compared with the files only if those
are of a kind whose values can differ: images, netCDF, times, code tables or links.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from shardmill.core.batch import Batch, InputFile, Keys, Note, Rejected, SourceLocation
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.features import Field
from shardmill.core.hashing import hash_mixed_values, hash_values
from shardmill.dataset.manifest import Manifest
from shardmill.engine.append.recorded_records import iterate_recorded_locations
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.migration import (
    OutdatedDatasetError,
    get_version_1_source,
    list_recorded_files,
    migrate_manifest,
)
from shardmill.engine.plan.duplicate_storage import Claim, StorageIndex, validate_no_duplicates
from shardmill.engine.splitters import DroppedFeatureSplitter, FeatureSplitter
from shardmill.input_formats import cf
from shardmill.input_formats.base import ValueType
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import LinkReport, Partition, interleave_log, list_file_partitions
from shardmill.sources.grids import get_tile_strides
from shardmill.sources.layout_inference.class_directories import find_split_directories
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.sample_storage import read_sample_storage
from shardmill.sources.value_types import get_value_type
from shardmill.sources.walking import sample_evenly
from shardmill.steps import InRange, MinNonzero
from shardmill.verification.source_comparison import Comparison

_PROBED_LOCATION_COUNT = 64
_STORAGE_CHANGE = "all of an array's storage is now read, and missing storage is invalid"
_GROUP_CHANGE = "equal values of group_by now share a split, whatever their dtype"


def validate_version_1(directory: str, manifest: Manifest, job: JobSpec, root: str) -> Manifest:
    """Returns the migrated manifest. Raises `OutdatedDatasetError` if any record would differ."""
    if get_version_1_source(manifest) is None:
        return manifest
    manifest = migrate_manifest(directory, manifest, root)
    if change := next(_ChangeFinder(directory, manifest, job, root).find_changes(), None):
        raise OutdatedDatasetError.from_change(directory, change)
    return manifest


class _ChangeFinder:
    def __init__(self, directory: str, manifest: Manifest, job: JobSpec, root: str) -> None:
        source = get_version_1_source(manifest)
        assert source is not None and isinstance(source.features, dict)
        self._directory, self._manifest, self._job, self._root = directory, manifest, job, root
        self._source, self._origins = source, source.features
        self._files = list_recorded_files(directory, manifest, source, root)
        self._recorded_paths: dict[str, set[str]] = defaultdict(set)
        for _, key, path in iterate_recorded_locations(directory, manifest):
            self._recorded_paths[key].add(path)
        self._has_links = self._has_notes = False
        self._group_feature: str | None = None
        splitter = job.splitter
        if isinstance(splitter, FeatureSplitter | DroppedFeatureSplitter) and splitter.names[1:]:
            self._group_feature = splitter.group_by

    def find_changes(self) -> Iterator[str]:
        yield from self._find_setting_changes()
        locations: list[SourceLocation] = []
        for file in self._files:
            yield from self._find_header_changes(file)
            locations += (SourceLocation(file, path) for path in self._recorded_paths[file.key])
        if self._has_links:
            yield from self._find_duplicates(locations)
        changes = map(self._find_possible_change, sample_evenly(locations, _PROBED_LOCATION_COUNT))
        change = next(filter(None, changes), None)
        if change or self._has_links or self._has_notes:
            comparison = Comparison(self._directory, self._manifest, self._job, self._root)
            keys = {file.key for file in self._files}
            for problem in comparison.find_problems(self._manifest.written, keys):
                yield f"{change or _STORAGE_CHANGE}. {problem.removesuffix(' Convert again.')}"

    def _find_setting_changes(self) -> Iterator[str]:
        job, source, manifest = self._job, self._source, self._manifest
        if source.edge == "pad" and job.normalizer.features:
            yield "the padding of tiles is now left out of statistics, and is zero once normalised"
        has_filter = any(isinstance(step, MinNonzero | InRange) for step in job.steps)
        if source.edge == "pad" and has_filter and manifest.filtered:
            yield "filters now leave out the padding of tiles"
        strides = zip(get_tile_strides(source), source.tile or (), strict=True)
        overlapping_axes = {axis for axis, (stride, size) in enumerate(strides) if stride < size}
        for name, normalization in job.normalizer.features.items():
            if overlapping_axes and not job.normalizer.statistics:
                rank = len(manifest.features[name].shape)
                if overlapping_axes.isdisjoint(normalization.get_kept_axes(rank)):
                    yield "statistics now count an element of overlapping tiles once"
        label = self._origins.get("label")
        if label and label.part == "folder" and "class_name" in self._origins:
            split_globs = job.source.split_globs if isinstance(job.source, ArraySource) else {}
            if paths := find_split_directories(self._files, split_globs):
                yield f"a split's directory, such as {min(paths)}, is no longer a class"
        if _hashes_differently(manifest.features.get(self._group_feature or "")):
            yield _GROUP_CHANGE

    def _find_header_changes(self, file: InputFile) -> Iterator[str]:
        recorded_paths, sample_paths = self._recorded_paths[file.key], set[str]()
        for item in _list_file_items(self._source, file) if recorded_paths else ():
            if isinstance(item, Rejected) and item.keys[0].path in {"", *recorded_paths}:
                yield f"{item.keys[0]} is now invalid ({item.reason}): {item.detail}"
            elif isinstance(item, Partition):
                sample_paths.update(location.path for location in item.locations)
                if self._has_regrouped_samples(item):
                    yield _GROUP_CHANGE
            self._has_links |= isinstance(item, LinkReport)
            self._has_notes |= isinstance(item, Note) and not item.kind.is_omission
        if repeated_paths := recorded_paths - sample_paths:
            yield f"{file.key}:{min(repeated_paths)} is a link to another sample, and now left out"

    def _has_regrouped_samples(self, partition: Partition) -> bool:
        """Checks a `group_by` feature that the records do not hold."""
        name = self._group_feature
        if name is None or name in self._manifest.features or name not in partition.fields:
            return False
        if partition.fields[name].dtype != "string":
            return _hashes_differently(partition.fields[name])
        batches = self._source.read(partition, partition.get_sample_indices(), [name])
        columns = (batch.arrays[name] for batch in batches if isinstance(batch, Batch))
        return not all(np.array_equal(hash_values(c), hash_mixed_values(c)) for c in columns)

    def _find_duplicates(self, locations: Sequence[SourceLocation]) -> Iterator[str]:
        claims = [
            Claim(location.file.key, sample, True)
            for location in locations
            if (sample := read_sample_storage(self._source, location)) and sample.features
        ]
        try:
            validate_no_duplicates(claims, StorageIndex(claims))
        except ShardmillError as error:
            yield str(error).partition(" Nothing was published.")[0]

    def _find_possible_change(self, location: SourceLocation) -> str | None:
        """Returns the format change that can affect files of the same kind as `location`."""
        with OpenedInput(self._source, location.file) as opened, contextlib.suppress(Invalid):
            for origin in (origin for origin in self._origins.values() if origin.is_array):
                tree = opened.get_tree(origin.file)
                path = resolve_feature_path(location.path, origin.path)
                if opened.get_format(origin.file).is_image:
                    return "images are now checked in full, and decoded upright and to one mode"
                names = set(tree.list_attribute_names(""))
                with contextlib.suppress(Invalid):  # A field of a compound array has no attributes.
                    names.update(tree.list_attribute_names(path))
                value_type = get_value_type(opened.open_array(origin, location.path).stored)
                is_cf = names & {"_NCProperties", "DIMENSION_LIST", *cf.ATTRIBUTES}
                if is_cf or value_type != ValueType():
                    return "fill values, valid ranges, time units and code tables are now applied"
        return None


def _hashes_differently(field: Field | None) -> bool:
    """Version 1 hashed floats by their bits, and arrays by their bytes."""
    if field is None or field.dtype == "string":
        return False
    is_single = all(size == 1 for size in field.shape)
    return field.numpy_dtype.kind not in "biu" or not (is_single or field.numpy_dtype.itemsize == 8)


def _list_file_items(source: ArraySource, file: InputFile) -> Iterator[object]:
    try:
        yield from interleave_log(partial(list_file_partitions, source, file))
    except Invalid as error:
        yield Rejected(Keys.from_location(SourceLocation(file)), error.reason, error.detail)
