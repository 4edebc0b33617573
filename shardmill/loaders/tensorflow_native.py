"""`.tf(native=True)`: local TFRecord shards read by TensorFlow's ops, so a pipeline can be serialised."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill import storage
from shardmill.core.features import RECORD, Feature, get_shape_feature_name
from shardmill.core.image_encoding import IMAGE_ENCODINGS, get_stored_features
from shardmill.dataset.manifest import MANIFEST, Manifest
from shardmill.dataset.shard_reader import ShardReader, Snapshot, get_chunk_size
from shardmill.loaders.tensorflow import Tensors, decode_raw, get_chunk_shape
from shardmill.output_formats.tfrecord.parse_spec import LIST_TYPES

_READ_BUFFER_BYTES = 1 << 20
_CHECKSUM_KEY = '"crc32c"'
_CHECKSUM_VALUE_LENGTH = len(': "01234567"')
_HASH_BUCKET_COUNT = 1 << 62


def build_shard_chunks(
    ranges: Sequence[tuple[ShardReader, int, int]],
    manifest: Manifest,
    features: Mapping[str, Feature],
) -> Any:
    """Reads `(shard, start, stop)` record ranges of local shards as chunks, with TensorFlow ops."""
    raw_size = sum(reader.raw_size for reader, _, _ in ranges)
    record_count = sum(reader.shard.records for reader, _, _ in ranges)
    chunk_size = max(get_chunk_size(len(manifest.features)) * record_count // raw_size, 1)
    check_snapshot = _build_snapshot_check(ranges[0][0].snapshot, manifest)
    compression = "GZIP" if manifest.compression == "gzip" else ""
    if not compression:
        # Such shards often have the same size, so the size check would miss a swap.
        for reader, _, _ in ranges:
            reader.read_blocks(0, 1)

    def read_shard(path: Any, total: Any, start: Any, stop: Any) -> Any:
        # TensorFlow accepts a GZIP file that is truncated between two blocks, so count records.
        def slice_chunk(chunk_index: Any, records: Any) -> Any:
            # The file is open once it gives a chunk, and cannot be replaced from then on.
            is_first = chunk_index == start // chunk_size
            checked_path = tf.cond(is_first, lambda: check_snapshot(path), lambda: path)
            first = chunk_index * chunk_size
            end_index = first + tf.size(records, tf.int64)
            is_complete = end_index == tf.minimum(first + chunk_size, total)
            message = [checked_path, "ends before record", end_index]
            with tf.control_dependencies([tf.Assert(is_complete, message)]):
                return records[tf.maximum(start - first, 0) : stop - first]

        # This earlier check gives the right error if the replacement has no such file.
        records = tf.data.TFRecordDataset(check_snapshot(path), compression, _READ_BUFFER_BYTES)
        assert_count = tf.data.experimental.assert_cardinality(-(-total // chunk_size))
        chunks = records.batch(chunk_size).apply(assert_count).enumerate()
        return chunks.take(-(-stop // chunk_size)).skip(start // chunk_size).map(slice_chunk)

    counts = np.array([(reader.shard.records, *bounds) for reader, *bounds in ranges], np.int64)
    shards = tf.data.Dataset.from_tensor_slices(([reader.path for reader, *_ in ranges], *counts.T))
    chunks = shards.flat_map(read_shard).prefetch(1)
    if not features:
        return chunks.map(lambda records: {RECORD: records})
    return chunks.map(lambda records: _parse_records(records, features), tf.data.AUTOTUNE)


def _build_snapshot_check(snapshot: Snapshot, manifest: Manifest) -> Callable[[Any], Any]:
    """An identity function on a shard's path that fails if the dataset was replaced.

    It is `Snapshot.validate_manifest` as TensorFlow ops, so that a pipeline can be serialised.
    """
    with snapshot.validate_read():
        valid_text = storage.read_bytes(storage.join_path(snapshot.directory, MANIFEST))
    valid_hash = tf.strings.to_hash_bucket_fast(valid_text, _HASH_BUCKET_COUNT)
    expected_checksums = "".join(shard.crc32c for shard in manifest.shards)
    directory_length = len(os.fsencode(storage.join_path(snapshot.directory, "")))
    error_message = snapshot.error_message.encode(errors="backslashreplace")

    def has_expected_checksums(text: Any) -> Any:
        """After an append, the manifest lists the same shards in the same order, and then more."""
        suffixes = tf.strings.split(text, _CHECKSUM_KEY)[1:]
        values = tf.strings.reduce_join(tf.strings.substr(suffixes, 0, _CHECKSUM_VALUE_LENGTH))
        checksums = tf.strings.regex_replace(values, "[^0-9a-f]+", "")
        return tf.size(tf.strings.split(checksums, expected_checksums)) > 1

    def check_snapshot(shard_path: Any) -> Any:
        # Derived from `shard_path`, because the result for a constant could be folded.
        path = tf.strings.substr(shard_path, 0, directory_length) + MANIFEST
        matches = tf.io.matching_files(tf.strings.regex_replace(path, r"[*?\[\\]", r"\\\0"))
        text = tf.cond(tf.size(matches) > 0, lambda: tf.io.read_file(path), lambda: tf.constant(""))
        is_same = tf.strings.to_hash_bucket_fast(text, _HASH_BUCKET_COUNT) == valid_hash
        is_valid = tf.cond(is_same, lambda: tf.constant(True), lambda: has_expected_checksums(text))
        with tf.control_dependencies([tf.Assert(is_valid, [error_message])]):
            return tf.identity(shard_path)

    return check_snapshot


def _parse_records(records: Any, features: Mapping[str, Feature]) -> Tensors:
    parsed = _parse_stored(records, get_stored_features(features))
    for name, feature in features.items():
        if feature.encoding in IMAGE_ENCODINGS:
            parsed |= _decode_images(name, feature, parsed)
    return parsed


def _decode_images(name: str, feature: Feature, parsed: Tensors) -> Tensors:
    """Returns the chunk of `name`, and its shapes if they vary."""
    stored, shape_name = get_stored_features({name: feature})[name], get_shape_feature_name(name)
    files = tf.reshape(parsed[name], [-1])
    if stored.varies:
        frame_shapes = parsed[shape_name]
    else:
        frame_shape = tf.constant([stored.shape], tf.int64)
        frame_shapes = tf.tile(frame_shape, [tf.shape(parsed[name])[0], 1])

    def decode_file(file: Any) -> tuple[Any, Any]:
        if feature.encoding == "jpeg":  # Pillow's method, so that all loaders give equal pixels.
            image = tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE")
        else:
            image = tf.io.decode_png(file, dtype=feature.dtype)
        return tf.reshape(image, [-1]), tf.shape(image, tf.int64)

    signature = tf.RaggedTensorSpec([None], feature.dtype, 0), tf.TensorSpec([3], tf.int64)
    pixels, image_shapes = tf.map_fn(decode_file, files, fn_output_signature=signature)
    values = pixels.flat_values
    if not feature.varies:
        return {name: tf.reshape(values, (tf.shape(frame_shapes)[0], *feature.shape))}
    # The last row is the image shape of a sample that has no frame.
    sizes = [size or 0 for size in feature.shape[len(stored.shape) :]]
    image_shapes = tf.concat([image_shapes[:, : len(sizes)], tf.constant([sizes], tf.int64)], 0)
    counts = tf.reduce_prod(frame_shapes, 1)
    indices = tf.where(counts > 0, tf.cumsum(counts, exclusive=True), tf.size(files, tf.int64))
    return {
        name: values,
        shape_name: tf.concat([frame_shapes, tf.gather(image_shapes, indices)], 1),
    }


def _parse_stored(records: Any, features: Mapping[str, Feature]) -> Tensors:
    spec = {}
    for name, feature in features.items():
        dtype = tf.as_dtype(LIST_TYPES[feature.encoding])
        if feature.encoding == "raw":
            spec[name] = tf.io.FixedLenFeature((), dtype)
        elif feature.varies or 0 in feature.shape:
            spec[name] = tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
        else:
            spec[name] = tf.io.FixedLenFeature(feature.shape, dtype)
        if feature.varies:
            rank = len(feature.shape)
            spec[get_shape_feature_name(name)] = tf.io.FixedLenFeature((rank,), tf.int64)
    parsed: Tensors = tf.io.parse_example(records, spec)
    for name, feature in features.items():
        values = parsed[name]
        if feature.varies and feature.encoding == "raw":
            values = decode_raw(tf.strings.reduce_join(values), feature)
        elif feature.varies:
            values = values.flat_values
        elif 0 in feature.shape:
            values = tf.zeros((tf.size(records), *feature.shape), feature.dtype)
        elif feature.encoding == "raw":
            values = tf.reshape(decode_raw(values, feature), (-1, *feature.shape))
        parsed[name] = tf.ensure_shape(tf.cast(values, feature.dtype), get_chunk_shape(feature))
    return parsed
