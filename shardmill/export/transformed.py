"""A source whose samples are the records of a dataset, after a tf.Transform `transform_fn`."""

import functools
import posixpath
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pydantic

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, SourceLocation
from shardmill.core.columns import Columns
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import Column, Field, Indices, get_shape_feature_name, take_samples
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.manifest import Manifest, load_manifest
from shardmill.dataset.shard_reader import ShardReader
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.sources.base import SOURCES, BaseSource, FileRange, Partition, SourceLog

TRANSFORM_DIRECTORIES = ("transform_fn", "transformed_metadata", "metadata")
DATASET_TRANSFORM = "dataset_transform"
"""If serving starts with the steps and normalisation of the input dataset, this subdirectory holds
the `transform_fn` without those, which applies to that dataset's records."""

_LOAD_LOCK = threading.Lock()


def read_transform_files(directory: str) -> dict[str, bytes]:
    """Reads each `transform_fn` in `directory` and its schemas, by relative path."""
    return {
        info.path[len(directory) :].lstrip("/"): storage.read_bytes(info.path)
        for name in (*TRANSFORM_DIRECTORIES, DATASET_TRANSFORM)
        for info in sorted(storage.match_below(directory, f"{name}/**"))
    }


@contextmanager
def write_local_copy(files: Mapping[str, bytes]) -> Iterator[str]:
    """A temporary directory that holds `files`, because TensorFlow cannot read every store."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as directory:
        for name, content in files.items():
            storage.write_bytes(storage.join_path(directory, name), content, durable=False)
        yield directory


@SOURCES.register("transformed_dataset")
class TransformedSource(BaseSource, frozen=True):
    dataset: str
    digest: str
    """The digest of the user's module and of the dataset."""
    transform: str = pydantic.Field(exclude=True)
    """The directory that holds the `transform_fn`."""
    unchanged: dict[str, str]
    """The input of each pass-through output, which is copied to preserve its dtype."""
    doubles: list[str] = []
    """The float64 inputs that the `transform_fn` takes as bytes."""

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        reader, fields = _open_reader(self.dataset, self.digest, file.path), self._get_fields()
        opaque = frozenset(name for name, field in fields.items() if field.varies)
        for start, stop in reader.list_block_ranges():
            rows = range(int(reader.firsts[start]), int(reader.firsts[stop]))
            nbytes = int(reader.blocks.raw_size[start:stop].sum())
            rows_per_chunk = int(reader.blocks.records[start])
            yield Partition((SourceLocation(file),), rows, fields, nbytes, rows_per_chunk, opaque)

    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch]:
        first, path = int(sample_indices[0]), partition.locations[0].file.path
        reader = _open_reader(self.dataset, self.digest, path)
        records = reader.read(first, int(sample_indices[-1]) + 1)
        stored = _load_cached_manifest(self.dataset, self.digest).features
        parsed = parse_examples(records, stored)
        columns = {name: take_samples(parsed[name], sample_indices - first) for name in parsed}
        needs_transform = set(features) - set(self.unchanged)
        outputs = self._apply_transform(columns, stored, path) if needs_transform else {}
        arrays = {
            name: columns[self.unchanged[name]]
            if name in self.unchanged
            else _convert_output(outputs, name, len(sample_indices))
            for name in features
        }
        yield Batch(arrays, partition.get_keys(sample_indices))

    def _apply_transform(self, columns: Columns, stored: Mapping[str, Field], path: str) -> Any:
        import tensorflow as tf

        from shardmill.export.raw_features import RawFeatures

        raw = RawFeatures.from_fields(stored, self.doubles)
        with _LOAD_LOCK:
            _, layer = _load_transform(self.transform, self.digest)
        try:
            return layer(raw.to_tensors(columns))
        except tf.errors.OpError as error:
            message = f"{path}: preprocessing_fn failed: {format_op_error(error)}"
            raise ShardmillError(message) from None

    def _get_fields(self) -> dict[str, Field]:
        import tensorflow as tf

        with _LOAD_LOCK:
            specs, _ = _load_transform(self.transform, self.digest)
        fields, stored = {}, _load_cached_manifest(self.dataset, self.digest).features
        for name, spec in sorted(specs.items()):
            if name in self.unchanged:
                feature = stored[self.unchanged[name]]
                fields[name] = Field(feature.dtype, feature.shape)
            elif isinstance(spec, tf.io.FixedLenFeature):
                fields[name] = Field(spec.dtype.name, tuple(spec.shape))
            elif isinstance(spec, tf.io.SparseFeature) or getattr(spec, "partitions", None):
                raise UsageError(
                    f"preprocessing_fn gives '{name}' as a sparse or nested ragged tensor, which "
                    "a dataset cannot hold. Make it dense, or one ragged list for each sample."
                )
            else:
                shape_spec = specs.get(get_shape_feature_name(name))
                rank = shape_spec.shape[0] if shape_spec else 1
                fields[name] = Field(spec.dtype.name, (None,) * rank)
        shapes = {get_shape_feature_name(name) for name, field in fields.items() if field.varies}
        return {name: field for name, field in fields.items() if name not in shapes}


def format_op_error(error: Exception) -> str:
    """Returns the message of a TensorFlow op error without its call stack and arguments."""
    text = str(error).partition("[[{{node")[0].partition("Call arguments received")[0]
    return text.strip().rpartition("\n")[2] or type(error).__name__


def _convert_output(outputs: Mapping[str, Any], name: str, count: int) -> Column:
    import tensorflow as tf

    values = outputs[name]
    rows = tf.RaggedTensor.from_sparse(values) if isinstance(values, tf.SparseTensor) else values
    if rows.shape[0] != count:
        raise UsageError(
            f"preprocessing_fn gives {rows.shape[0]:,} rows of '{name}' for {count:,} samples. "
            "Every output needs one row a sample. To drop samples, use a filter in the conversion."
        )
    if isinstance(rows, tf.Tensor):
        return np.asarray(rows)
    samples = np.split(rows.flat_values.numpy(), rows.row_splits.numpy()[1:-1])
    if (shape_name := get_shape_feature_name(name)) not in outputs:
        return samples
    shapes = np.asarray(_convert_output(outputs, shape_name, count))
    try:
        return list(map(np.reshape, samples, shapes.tolist()))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"preprocessing_fn gives a '{shape_name}' that does not fit '{name}' ({error}). "
            "Give the new shapes, or leave them out for a flat list."
        ) from None


# A source is unpickled for every task, so slow loads are cached per process, by `digest`.
@functools.lru_cache(maxsize=1)
def _load_cached_manifest(directory: str, digest: str) -> Manifest:
    return load_manifest(directory)


@functools.lru_cache(maxsize=8)
def _open_reader(directory: str, digest: str, path: str) -> ShardReader:
    manifest, name = _load_cached_manifest(directory, digest), posixpath.relpath(path, directory)
    shard = next(shard for shard in manifest.shards if shard.name == name)
    return open_shard(directory, shard, manifest)


@functools.lru_cache(maxsize=1)
def _load_transform(directory: str, digest: str) -> tuple[dict[str, Any], Any]:
    """Returns the feature spec of the outputs, and the layer that computes them."""
    import tensorflow_transform as tft

    dataset_files = read_transform_files(storage.join_path(directory, DATASET_TRANSFORM))
    with write_local_copy(dataset_files or read_transform_files(directory)) as copy:
        output = tft.TFTransformOutput(copy)
        return output.transformed_feature_spec(), output.transform_features_layer()
