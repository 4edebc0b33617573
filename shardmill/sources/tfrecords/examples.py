"""The source for TFRecord files of `tf.train.Example`s, and for the shards of a dataset."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self, override

import numpy as np
import pydantic

from shardmill.core.batch import Batch, InputFile, Rejected
from shardmill.core.columns import Columns
from shardmill.core.errors import Invalid, UsageError, format_suggestion
from shardmill.core.features import STRING, Column, Feature, Field, Indices
from shardmill.core.rejection_reason import RejectionReason
from shardmill.dataset import value_types
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.value_types import ValueTypes
from shardmill.input_formats import is_documentation_file
from shardmill.output_formats.tfrecord.framing import RecordError, Records
from shardmill.output_formats.tfrecord.parse import locate_features, parse_examples, read_values
from shardmill.output_formats.tfrecord.summary import FeatureSummary, probe_features
from shardmill.sources.base import FileRange, Partition, SourceLog
from shardmill.sources.layout import Origin
from shardmill.sources.reading import mask_fill_values
from shardmill.sources.tfrecords.source import FramedBatch, TFRecordSource
from shardmill.sources.walking import sample_evenly

_PROBED_FILES = 5
_MAX_EXACT_INTEGER = 2**53
_ORIGIN_KEYS = {"path", "dtype", "shape", "fill_value"}


class ExampleSource(TFRecordSource, frozen=True):
    """Parses records by the manifest of their dataset or, if they have none, by `stored`."""

    features: dict[str, Origin] | None = None
    """As the recipe gives them. With None, a record that has a further feature is invalid."""
    stored: dict[str, Feature] = {}
    """How the records hold each feature of the samples. `resolve_layout` infers it."""
    value_types: ValueTypes = {}
    """The fill values, and the classes and units that the input datasets record."""

    @pydantic.field_serializer("features")
    def _omit_defaults(self, features: dict[str, Origin] | None) -> object:
        """A new key of `Origin` must not change the settings of existing datasets."""
        return features and {n: o.model_dump(exclude_defaults=True) for n, o in features.items()}

    @override
    def list_companions(self, path: str) -> Sequence[str] | None:
        is_omitted = is_documentation_file(path) and not self._datasets.list_files(path).get(path)
        return None if is_omitted else super().list_companions(path)

    @override
    def resolve_layout(self, files: Sequence[InputFile]) -> Self:
        manifests = {file.path: self._find_manifest(file) for file in files}
        datasets = list({id(item): item for item in manifests.values() if item}.values())
        if datasets:
            summaries, available = {}, datasets[0].features
        else:
            summaries = probe_features(sample_evenly(list(manifests), _PROBED_FILES))
            available = {n: f for n, item in summaries.items() if (f := item.infer_feature())}
        stored, types = {}, {}
        for name, origin in (self.features or dict.fromkeys(available, Origin())).items():
            path = origin.path or name
            _validate_origin(name, origin, available, is_described=bool(datasets))
            stored[name] = _override_feature(name, available.get(path), origin)
            types[name] = _infer_value_type(stored[name], origin, summaries.get(path))
        for manifest in datasets:
            for name, keys in self._get_value_types(manifest).items():
                if not value_types.find_value_type_conflict(types[name], keys):
                    types[name] = value_types.merge_value_types(types[name], keys)
        types = {name: keys for name, keys in types.items() if keys}
        return self.model_copy(update={"stored": stored, "value_types": types})

    def _find_manifest(self, file: InputFile) -> Manifest | None:
        """Returns None unless `file` is a shard of a dataset that describes its features."""
        indexed = self._datasets.list_files(file.path).get(file.path)
        return indexed.manifest if indexed and indexed.manifest.features else None

    def _get_path(self, name: str) -> str:
        return (self.features[name].path if self.features else "") or name

    def _get_value_types(self, manifest: Manifest) -> ValueTypes:
        by_path = value_types.get_value_types(manifest)
        names = self.features or self.stored or manifest.features
        return {name: keys for name in names if (keys := by_path.get(self._get_path(name)))}

    def _get_fill_value(self, name: str) -> object:
        return self.value_types.get(name, {}).get("fill_value")

    @override
    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        if manifest := self._find_manifest(file):
            fields = self._get_dataset_fields(manifest)
        else:
            fields = {
                name: Field("float64" if self._get_fill_value(name) == "nan" else f.dtype, f.shape)
                for name, f in self.stored.items()
            }
        opaque_features = frozenset(name for name, field in fields.items() if field.varies)
        for partition in super().list_partitions(file, file_range, log):
            yield replace(partition, fields=fields, opaque_features=opaque_features)

    def _get_dataset_fields(self, manifest: Manifest) -> dict[str, Field]:
        """Raises `Invalid` unless the dataset's features mean the same as those of the others."""
        paths = {name: self._get_path(name) for name in self.stored}
        if missing := set(paths.values()) - manifest.features.keys():
            raise Invalid(RejectionReason.MISSING_KEY, f"its dataset has no '{min(missing)}'.")
        self._validate_no_extra_features(manifest.features)
        for name, keys in self._get_value_types(manifest).items():
            expected = self.value_types.get(name, {})
            merged = value_types.merge_value_types(expected, keys)
            key = value_types.find_value_type_conflict(expected, keys)
            if key := key or next((k for k in merged if merged[k] != expected.get(k)), None):
                detail = f"'{name}' has {key} {keys.get(key)}, but {expected.get(key)} elsewhere."
                raise Invalid(RejectionReason.WRONG_UNITS, detail)
        features = {name: manifest.features[path] for name, path in paths.items()}
        return {name: Field(feature.dtype, feature.shape) for name, feature in features.items()}

    def _validate_no_extra_features(self, names: Collection[str]) -> None:
        if self.features is None and (extra := set(names) - self.stored.keys()):
            detail = (
                f"it has '{min(extra)}', unlike the first records. List the 'features' to keep."
            )
            raise Invalid(RejectionReason.EXTRA_KEY, detail)

    @override
    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        manifest = self._find_manifest(partition.locations[0].file)
        paths = {name: self._get_path(name) for name in self.stored if name in features}
        for outcome in super().read(partition, sample_indices, features):
            if isinstance(outcome, FramedBatch):
                yield from self._parse_batch(outcome, paths, manifest)
            else:
                yield outcome

    def _parse_batch(
        self, batch: FramedBatch, paths: Mapping[str, str], manifest: Manifest | None
    ) -> Iterator[Batch | Rejected]:
        """Bisects `batch` after an error, so that only the invalid records are rejected."""
        try:
            columns = self._parse_records(batch.records, paths, manifest)
        except (Invalid, RecordError) as error:
            if middle := len(batch) // 2:
                for half in (slice(middle), slice(middle, None)):
                    yield from self._parse_batch(batch.take(half), paths, manifest)
            elif isinstance(error, Invalid):
                yield Rejected(batch.keys, error.reason, error.detail)
            else:
                yield Rejected(batch.keys, RejectionReason.UNSUPPORTED_DATA, f"it {error.problem}")
            return
        yield mask_fill_values(Batch(dict(columns), batch.keys), self._masked_origins)

    @cached_property
    def _masked_origins(self) -> dict[str, Origin]:
        """A dataset also records the fill value of an integer that a step made a float."""
        integers = {name for name, field in self.stored.items() if field.numpy_dtype.kind in "iu"}
        return {
            name: Origin.model_construct(
                fill_value=self._get_fill_value(name) if name in integers else None
            )
            for name in self.stored
        }

    def _parse_records(
        self, records: Records, paths: Mapping[str, str], manifest: Manifest | None
    ) -> Columns:
        if manifest:
            columns = parse_examples(records, {p: manifest.features[p] for p in paths.values()})
            return {name: columns[path] for name, path in paths.items()}
        locations = locate_features(records)
        self._validate_no_extra_features(
            [n for n in locations if (locations[n][2] > locations[n][1]).any()]
        )
        absent = np.zeros((3, len(records)), np.int64)
        return {
            name: _parse_column(
                records, locations.get(p, absent), p, self.stored[name], self._get_fill_value(name)
            )
            for name, p in paths.items()
        }


def _parse_column(
    records: Records, ranges: Indices, path: str, feature: Feature, fill_value: object
) -> Column:
    """An absent feature, one with no kind and an empty list of any kind are all missing."""
    ranges = ranges * (ranges[2] > ranges[1])
    values, counts = read_values(records.data, {path: ranges}, path, feature)
    values = values.reshape(-1)
    if fill_value == "nan":
        if ((values > _MAX_EXACT_INTEGER) | (values < -_MAX_EXACT_INTEGER)).any():
            detail = f"'{path}' is too large for float64. Give it an integer 'fill_value'."
            raise Invalid(RejectionReason.WRONG_DTYPE, detail)
        values = values.astype(np.float64)
    shape = [-1 if size is None else size for size in feature.shape]
    size, is_present = abs(math.prod(shape)), counts > 0
    if (
        is_invalid := counts % size != 0 if feature.varies else is_present & (counts != size)
    ).any():
        problem = f"'{path}' has {counts[is_invalid][0]:,} values, which does not fit {feature}."
        raise Invalid(
            RejectionReason.WRONG_SHAPE, f"{problem} If that varies, set 'shape: [null]'."
        )
    if feature.varies:
        return [sample.reshape(shape) for sample in np.split(values, np.cumsum(counts)[:-1])]
    if is_present.all():
        return values.reshape(len(counts), *shape)
    default = {"O": b"", "f": np.nan}.get(values.dtype.kind, fill_value)
    if default is None:
        detail = f"'{path}' is missing. Give it a 'fill_value': an integer, or nan."
        raise Invalid(RejectionReason.MISSING_VALUES, detail)
    column = np.full((len(counts), *shape), default, values.dtype)
    column[is_present] = values.reshape(-1, *shape)
    return column


def _validate_origin(
    name: str, origin: Origin, available: Collection[str], is_described: bool
) -> None:
    keys = origin.model_dump(exclude_defaults=True).keys()
    if unsupported := keys - ({"path"} if is_described else _ORIGIN_KEYS):
        source = "a dataset, whose manifest describes it" if is_described else "TFRecords"
        raise UsageError(f"Feature '{name}' takes no '{min(unsupported)}': it comes from {source}.")
    if (path := origin.path or name) not in available and not origin.dtype:
        listing = ", ".join(sorted(available)[:20])
        hint = format_suggestion(path, available)
        raise UsageError(f"The records have no feature '{path}'.{hint} They have: {listing}.")


def _override_feature(name: str, inferred: Feature | None, origin: Origin) -> Feature:
    """Applies the `dtype` and `shape` of `origin`, which must give a dtype if `inferred` is None."""
    feature = inferred or Feature.from_field(Field(origin.dtype or STRING, ()))
    if origin.dtype not in (None, feature.dtype):
        if feature.dtype != STRING:
            raise UsageError(f"Feature '{name}' is stored as {feature.dtype}. Use a cast step.")
        feature = Feature(origin.dtype or STRING, (None,), "raw")
    return feature if origin.shape is None else replace(feature, shape=origin.shape)


def _infer_value_type(
    feature: Feature, origin: Origin, summary: FeatureSummary | None
) -> dict[str, object]:
    """Integers become floats if the probed records lack some."""
    if feature.numpy_dtype.kind not in "biu":
        return {}
    if origin.fill_value is not None:
        return {"fill_value": origin.fill_value}
    return {"fill_value": "nan"} if summary and summary.has_missing and not feature.varies else {}
