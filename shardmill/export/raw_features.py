"""Features as tf.Transform takes them: float32, int64 or bytes. Imports TensorFlow."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardmill.core.columns import concatenate_columns, flatten_values, get_column_size_bytes
from shardmill.core.features import STRING, Array, Column, Field, Indices, get_shape_feature_name
from shardmill.loaders.dataset import Dataset
from shardmill.loaders.rank_assignment import RankAssignment
from shardmill.loaders.tensorflow import Tensors, decode_raw

_TENSOR_DTYPES = {"O": STRING, "f": "float32"}
_MAX_ROUNDING_ERROR = 1e-3
"""The maximum error from rounding to float32, in standard deviations."""
_MAX_FLOAT32_INTEGER = 2**20
"""float32 holds integers up to 2**24. The margin is for the records that are not sampled."""
_SAMPLE_RECORD_COUNT = 100
_MAX_SAMPLE_BYTES = 256 << 20

PreprocessingFn = Callable[[Tensors], Tensors]
_Columns = Mapping[str, Column]


@np.errstate(all="ignore")
def list_float64_features(dataset: Dataset) -> list[str]:
    """The float64 features, such as timestamps, that need that precision in random records."""
    names = [name for name, field in dataset.features.items() if field.dtype == "float64"]
    inexact = []
    for name, column in _sample_records(dataset, names).items() if names else ():
        values = flatten_values(column) if isinstance(column, list) else column
        finite = np.isfinite(values)
        mean = values.sum(0, where=finite) / finite.sum(0)
        std = np.sqrt(np.square(values - mean).sum(0, where=finite) / finite.sum(0))
        varies = values.min(0, where=finite, initial=np.inf) < values
        error = np.abs(values - values.astype(np.float32))
        if np.any(varies & (error > _MAX_ROUNDING_ERROR * std)):
            inexact.append(name)
    return inexact


def list_large_integers(dataset: Dataset, names: Collection[str]) -> list[str]:
    """Those of `names` that are integers too large for float32 in random records."""
    names = [name for name in names if dataset.features[name].numpy_dtype.kind in "iu"]
    columns = _sample_records(dataset, names) if names else {}
    magnitudes = {name: np.abs(flatten_values(columns[name]).astype(float)) for name in names}
    return [name for name in names if magnitudes[name].max(initial=0) > _MAX_FLOAT32_INTEGER]


def _sample_records(dataset: Dataset, names: list[str]) -> _Columns:
    """Reads enough random records for a variance, even if each chunk is one large record."""
    chunks, count, size_bytes = [], 0, 0
    for chunk in dataset.read_chunks(RankAssignment(seed=0)):
        chunks.append({name: chunk[name].copy() for name in names})
        count += len(chunk[names[0]])
        size_bytes += sum(map(get_column_size_bytes, chunks[-1].values()))
        if count >= _SAMPLE_RECORD_COUNT or (count > 1 and size_bytes >= _MAX_SAMPLE_BYTES):
            break
    return concatenate_columns(chunks)


def _encode_bytes(values: Any) -> Any:
    """The little-endian bytes of each sample of a dense or ragged batch."""
    byte_strings = tf.constant([bytes([value]) for value in range(256)])

    def encode_elements(elements: Any) -> Any:
        octets = tf.cast(tf.bitcast(elements, tf.uint8), tf.int32)
        return tf.strings.reduce_join(tf.gather(byte_strings, octets), -1)

    elements = tf.ragged.map_flat_values(encode_elements, values)
    return tf.strings.reduce_join(elements, list(range(1, values.shape.rank)))


@dataclass(frozen=True)
class RawFeatures:
    """A shape that varies comes as a ragged list of flat values, with `NAME/shape` above rank 1."""

    fields: Mapping[str, Field]
    as_bytes: frozenset[str]
    """The features that neither float32 nor int64 can hold, encoded as little-endian bytes."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Field], exact: Collection[str] = ()) -> "RawFeatures":
        wide = {name for name, f in fields.items() if f.dtype.startswith(("uint64", "complex"))}
        return cls(fields, frozenset({*wide, *exact}))

    @cached_property
    def tensor_fields(self) -> dict[str, Field]:
        """The inputs of a `transform_fn`."""
        fields = {}
        for name, field in self.fields.items():
            dtype = _TENSOR_DTYPES.get(field.numpy_dtype.kind, "int64")
            shape = (None,) if field.varies else field.shape
            fields[name] = Field(STRING, ()) if name in self.as_bytes else Field(dtype, shape)
            if field.varies and fields[name].shape != field.shape:
                fields[get_shape_feature_name(name)] = Field("int64", (len(field.shape),))
        return fields

    @property
    def spec(self) -> dict[str, Any]:
        return {
            name: tf.io.RaggedFeature(tf.as_dtype(field.dtype), name, row_splits_dtype=tf.int64)
            if field.varies
            else tf.io.FixedLenFeature(field.shape, tf.as_dtype(field.dtype))
            for name, field in self.tensor_fields.items()
        }

    @property
    def type_specs(self) -> dict[str, Any]:
        return {
            name: tf.RaggedTensorSpec((None, None), field.dtype, row_splits_dtype=tf.int64)
            if field.varies
            else tf.TensorSpec((None, *field.shape), field.dtype)
            for name, field in self.tensor_fields.items()
        }

    @property
    def doubles(self) -> list[str]:
        """The features that are encoded as bytes, and reach a `preprocessing_fn` as float64."""
        return sorted(name for name in self.as_bytes if self.fields[name].dtype == "float64")

    def _decode_bytes(self, inputs: Tensors, name: str) -> Any:
        field = self.fields[name]
        values = decode_raw(tf.strings.reduce_join(inputs[name]), field)
        if field.varies:
            sizes = tf.reduce_prod(inputs[get_shape_feature_name(name)], 1)
            return tf.RaggedTensor.from_row_lengths(values, sizes)
        return tf.reshape(values, (-1, *field.shape))

    def decode_input(self, inputs: Tensors, name: str) -> tuple[Any, Any]:
        """The values of an input and, if its shape varies, the shape of each sample, else None."""
        values = inputs[name]
        if name in self.as_bytes and values.dtype == tf.string:
            values = self._decode_bytes(inputs, name)
        if not self.fields[name].varies:
            return values, None
        if get_shape_feature_name(name) not in inputs:
            return values, values.row_lengths()[:, None]
        # For an input that a request omits, tf.Transform passes one value for each sample and
        # shapes of zeros. That becomes a batch of no samples.
        shapes = inputs[get_shape_feature_name(name)]
        is_omitted = tf.reduce_all(tf.equal(shapes, 0)) & (tf.size(values.flat_values) > 0)
        count = tf.where(is_omitted, tf.zeros([], tf.int64), values.nrows())
        return values[:count], shapes[:count]

    def encode_output(self, name: str, values: Any, shapes: Any) -> Tensors:
        """The inverse of `decode_input`."""
        fields, is_bytes = self.tensor_fields, name in self.as_bytes
        values = tf.cast(values, (self.fields if is_bytes else fields)[name].dtype)
        tensors = {name: _encode_bytes(values) if is_bytes else values}
        if shapes is not None and get_shape_feature_name(name) in fields:
            tensors[get_shape_feature_name(name)] = shapes
        return tensors

    def with_doubles(self, function: PreprocessingFn) -> PreprocessingFn:
        """Lets `function` take and give float64, which tf.Transform's schemas lack.

        An input that it returns unmodified keeps its byte encoding.
        """

        def call_with_float64(inputs: Tensors) -> Tensors:
            decoded = {name: self._decode_bytes(inputs, name) for name in self.doubles}
            encoded = {id(values): inputs[name] for name, values in decoded.items()}
            outputs: Tensors = {}
            for name, values in function(inputs | decoded).items():
                is_float64 = id(values) not in encoded and values.dtype == tf.float64
                result = tf.cast(values, tf.float32) if is_float64 else values
                outputs[name] = encoded.get(id(values), result)
            return outputs

        return call_with_float64

    def to_tensors(self, columns: _Columns) -> dict[str, Any]:
        return {
            name: tf.RaggedTensor.from_row_splits(tf.constant(flat, field.dtype), splits)
            if field.varies
            else tf.constant(flat.reshape(len(splits) - 1, *field.shape), field.dtype)
            for name, field, flat, splits in self._flatten_columns(columns)
        }

    def to_record_batch(self, columns: _Columns) -> Any:
        arrays = {}
        for name, field, flat, splits in self._flatten_columns(columns):
            values = pa.array(flat, pa.large_binary() if field.dtype == STRING else None)
            arrays[name] = pa.LargeListArray.from_arrays(splits, values)
        return pa.RecordBatch.from_pydict(arrays)

    def _flatten_columns(self, columns: _Columns) -> Iterator[tuple[str, Field, Array, Indices]]:
        """Yields each input's name, field, flat values and row splits."""
        for name, field in self.tensor_fields.items():
            if name not in self.fields:
                column: Column = np.array([s.shape for s in columns[name.rpartition("/")[0]]])
            elif name in self.as_bytes:
                column = np.array([sample.tobytes() for sample in columns[name]], object)
            else:
                column = columns[name]
            if isinstance(column, list):
                splits = np.cumsum([0, *(sample.size for sample in column)])
            else:
                splits = np.arange(len(column) + 1) * column[:1].size
            yield name, field, flatten_values(column).astype(field.numpy_dtype), splits
