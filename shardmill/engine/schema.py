"""Infers and compares the schemas of samples after the steps, and estimates record sizes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardmill.core.batch import Batch, Key, Rejected
from shardmill.core.columns import get_column_size_bytes
from shardmill.core.errors import Invalid, UsageError
from shardmill.core.features import STRING, Feature, Field
from shardmill.core.image_encoding import IMAGE_ENCODINGS, can_encode_images
from shardmill.core.rejection_reason import RejectionReason
from shardmill.engine.job_spec import JobSpec
from shardmill.sources.base import Partition
from shardmill.steps.base import require_features, run_steps

Fields = Mapping[str, Field]
Shapes = Mapping[str, tuple[int, ...]]
Signature = tuple[tuple[str, Field], ...]
"""What all samples must share: names, dtypes, ranks, and the sizes of the axes that are fixed."""

_RECORD_OVERHEAD = 20
_FEATURE_OVERHEAD = 12


def infer_output_schema(job: JobSpec, partition: Partition) -> dict[str, Field]:
    """The fields that follow from the partition's metadata, by running the steps on an empty batch.

    Raises `Invalid` if a step would reject any sample of those dtypes and shapes.
    """
    arrays = {
        name: np.empty((0, *(size or 0 for size in field.shape)), field.numpy_dtype)
        for name, field in partition.fields.items()
        if name not in partition.opaque_features and not field.varies
    }
    empty = Batch(dict(arrays), partition.get_keys(np.arange(0)))
    for outcome in run_steps(job.steps, empty, partial=True):
        if isinstance(outcome, Rejected):
            raise Invalid(outcome.reason, outcome.detail)
        if isinstance(outcome, Batch):
            return get_batch_schema(outcome)
    return {}


def get_batch_schema(batch: Batch) -> dict[str, Field]:
    return {name: Field.from_column(column) for name, column in batch.arrays.items()}


def merge_schemas(first: Fields, second: Fields) -> Fields:
    if first is second:
        return first
    return {name: field.merge_shapes(second[name]) for name, field in first.items()}


def get_signature(job: JobSpec, fields: Fields) -> Signature:
    def mask_free_axes(name: str, field: Field) -> Field:
        axes = _get_fixed_axes(job, name, len(field.shape))
        shape = tuple(size if axis in axes else None for axis, size in enumerate(field.shape))
        return Field(field.dtype, shape)

    return tuple((name, mask_free_axes(name, fields[name])) for name in sorted(fields))


def _get_fixed_axes(job: JobSpec, name: str, rank: int) -> Iterable[int]:
    if job.run_options.fixed_shapes:
        return range(rank)
    normalization = job.normalizer.features.get(name)
    return normalization.get_kept_axes(rank) if normalization else ()


def split_by_signature(job: JobSpec, batch: Batch) -> Iterator[Batch]:
    """The batch, or its single samples if they differ on a fixed axis."""
    for name, column in batch.arrays.items():
        if isinstance(column, list):
            shape = Field.from_column(column).shape
            if any(shape[axis] is None for axis in _get_fixed_axes(job, name, len(shape))):
                yield from (batch.take(slice(i, i + 1)) for i in range(len(batch)))
                return
    yield batch


def select_majority_schema(
    job: JobSpec, sample_counts: Counter[Signature], statistics_shapes: Shapes | None
) -> Signature:
    """The signature of most samples, among those that fit the given statistics. The first wins ties."""
    ranked = [signature for signature, _ in sample_counts.most_common()]
    mismatches = [_find_shape_mismatch(job, dict(s), statistics_shapes or {}) for s in ranked]
    if all(mismatches):
        raise UsageError(str(mismatches[0]))
    return ranked[mismatches.index(None)]


def _find_shape_mismatch(job: JobSpec, fields: Fields, statistics_shapes: Shapes) -> str | None:
    for name in sorted(statistics_shapes.keys() & fields.keys()):
        shape, normalization = fields[name].shape, job.normalizer.features[name]
        expected_shape = tuple(shape[axis] for axis in normalization.get_kept_axes(len(shape)))
        if expected_shape != statistics_shapes[name]:
            return (
                f"The given statistics of '{name}' have shape {statistics_shapes[name]}, and these "
                f"samples need {expected_shape}. Give statistics of data like this, over the same axes."
            )
    return None


def find_schema_mismatch(fields: Fields, expected: Fields, reference: Key | str) -> Invalid | None:
    """Why `fields` does not match `expected`, the schema of `reference`, or None if it does."""
    if missing := expected.keys() - fields.keys():
        detail = f"there is no '{min(missing)}', but there is in {reference}"
        return Invalid(RejectionReason.MISSING_KEY, detail)
    if extra := fields.keys() - expected.keys():
        detail = f"there is a '{min(extra)}', but none in {reference}"
        return Invalid(RejectionReason.EXTRA_KEY, detail)
    for name, required in expected.items():
        actual = fields[name]
        if actual.dtype != required.dtype:
            detail = f"'{name}' is {actual.dtype}, but {required.dtype} in {reference}"
            if STRING not in (actual.dtype, required.dtype):
                detail += ". Add a cast step"
            elif name != "data":
                detail += ". If it is an attribute, give it `read_as: number` or `text` in a recipe"
            return Invalid(RejectionReason.WRONG_DTYPE, detail + _format_hint(fields, reference))
        if len(actual.shape) != len(required.shape) or any(
            size not in (None, actual_size)
            for actual_size, size in zip(actual.shape, required.shape, strict=True)
        ):
            detail = f"'{name}' is {actual}, but {required} in {reference}"
            return Invalid(RejectionReason.WRONG_SHAPE, detail + _format_hint(fields, reference))
    return None


def _format_hint(fields: Fields, reference: Key | str) -> str:
    """A hint: single arrays that differ, such as X.npy and Y.npy, may be features of the same samples."""
    if fields.keys() != {"data"} or isinstance(reference, str):
        return ""
    if reference.file.endswith(".npy"):
        return ". If the two files belong together, name one as a companion"
    return ". To take only some arrays, use --within" if reference.path else ""


def build_features(job: JobSpec, fields: Fields) -> dict[str, Feature]:
    """How samples with `fields` are stored, once normalised."""
    require_features(job.normalizer.features, fields, "normalize")
    require_features(job.sink.encodings, fields, "encodings")
    features = {}
    for name, field in fields.items():
        if normalization := job.normalizer.features.get(name):
            normalization.validate_field(name, field)
            field = normalization.get_output_field(field)
        features[name] = Feature.from_field(field, job.sink.encodings.get(name))
        _validate_encoding(name, features[name])
        if field.varies and f"{name}/shape" in fields:
            raise UsageError(
                f"Rename '{name}/shape': records need that name for the shape of '{name}'."
            )
    if not features:
        raise UsageError("The steps leave no feature to write.")
    return features


def _validate_encoding(name: str, feature: Feature) -> None:
    if feature.encoding in IMAGE_ENCODINGS and not can_encode_images(feature):
        hint = " Image files are stored as they are, unless you add --decode." * (
            feature.dtype == STRING
        )
        raise UsageError(
            f"'{name}' is {feature}, and {feature.encoding} holds (height, width) or "
            f"(..., height, width, channels) of {IMAGE_ENCODINGS[feature.encoding]}.{hint}"
        )
    list_dtype = {"float_list": np.float32, "int64_list": np.int64}.get(feature.encoding)
    fits = (feature.dtype == STRING) == (feature.encoding == "bytes_list")
    if not fits or (list_dtype and not np.can_cast(feature.numpy_dtype, list_dtype)):
        raise UsageError(
            f"'{name}' is {feature.dtype}, which {feature.encoding} cannot hold without loss. "
            "Add a cast step, or choose another encoding."
        )


def estimate_record_bytes(job: JobSpec, batch: Batch, partition: Partition, unread: Fields) -> int:
    """About how large the batch's records will be, with the `unread` features of the partition."""
    if not job.sink.uses_schema:
        return partition.nbytes * len(batch) // len(partition)
    count, size = len(batch), len(batch) * _RECORD_OVERHEAD
    features = [(n, f, 0 if f.dtype == STRING else count * f.nbytes) for n, f in unread.items()]
    for name, column in batch.arrays.items():
        features.append((name, Field.from_column(column[:1]), get_column_size_bytes(column)))
    for name, field, nbytes in features:
        if field.dtype != STRING:
            normalization = job.normalizer.features.get(name)
            stored = (normalization.get_output_field(field) if normalization else field).numpy_dtype
            item_size = 4 if job.sink.encodings.get(name) == "float_list" else stored.itemsize
            nbytes = nbytes // field.numpy_dtype.itemsize * item_size
        size += nbytes + count * (len(name) + _FEATURE_OVERHEAD)
    if any(field.dtype == STRING for field in unread.values()):
        numeric_bytes = sum(f.nbytes for f in partition.fields.values() if f.dtype != STRING)
        size += count * max(partition.nbytes // len(partition) - numeric_bytes, 0)
    return size
