"""Datasets and streams as `tf.data` pipelines. Importing this imports TensorFlow.

Elements are chunks of many samples, because `tf.data` costs microseconds per element. In a chunk,
a feature whose shape varies is flattened and concatenated, and `NAME/shape` holds the shapes.
"""

import ctypes
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.core.columns import Columns, flatten_values
from shardmill.core.features import Field, Indices, get_shape_feature_name
from shardmill.loaders.chunk_source import ChunkSource
from shardmill.loaders.rank_assignment import BatchPlan, RankAssignment
from shardmill.output_formats.tfrecord.parse_spec import SIGNED

Tensors = dict[str, Any]

_MAX_WORKERS = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def build_pipeline(
    source: ChunkSource, assignment: RankAssignment, chunks: Any, is_batched: bool
) -> Any:
    """Turns `chunks`, which hold `assignment` of `source`, into samples or batches."""
    plan, features = source.plan_batches(assignment), source.features
    shape_names = _get_shape_names(features)

    def split_chunk(chunk: Tensors) -> Any:
        def restore_shapes(sample: Tensors) -> Tensors:
            sample = dict(sample)
            for name, shape_name in shape_names.items():
                shape = sample[shape_name] if is_batched else sample.pop(shape_name)
                values = tf.slice(chunk[name], [sample[name]], [tf.reduce_prod(shape)])
                sample[name] = tf.ensure_shape(tf.reshape(values, shape), features[name].shape)
            return sample

        starts = {
            name: tf.cumsum(tf.reduce_prod(chunk[shape_name], 1), exclusive=True)
            for name, shape_name in shape_names.items()
        }
        # Not `unbatch`, which crashes on samples that have no values.
        samples = tf.data.Dataset.from_tensor_slices(chunk | starts)
        return samples.map(restore_shapes) if shape_names else samples

    result = chunks if is_batched and not shape_names else chunks.flat_map(split_chunk)
    if plan and len(plan.last_sizes) > 1:  # Not only full batches and the remainder.
        result = _resize_batches(result, plan, pad=bool(shape_names))
    elif is_batched:
        create_batches = result.padded_batch if shape_names else result.rebatch
        result = create_batches(assignment.batch_size, drop_remainder=assignment.drop_last)
    if plan and isinstance(source, Sized):  # Keras needs the length of an epoch.
        result = result.apply(tf.data.experimental.assert_cardinality(plan.batch_count))
    if assignment.world_size > 1:  # `tf.distribute` would divide this rank's samples again.
        result = _set_shard_policy(result, tf.data.experimental.AutoShardPolicy.OFF)
    return result


def _get_shape_names(features: Mapping[str, Field]) -> dict[str, str]:
    return {name: get_shape_feature_name(name) for name, field in features.items() if field.varies}


def _resize_batches(samples: Any, plan: BatchPlan, pad: bool) -> Any:
    """`padded_batch` takes only one size, so each size is a window that is padded on its own."""
    if not pad:
        return samples.rebatch(np.fromiter(plan.iterate_sizes(), np.int64))
    sizes = tf.constant([plan.batch_size, *plan.last_sizes], tf.int64)
    starts = plan.full_count * plan.batch_size + np.cumsum([0, *plan.last_sizes[:-1]])

    def get_size_index(sample_index: Any, _: Tensors) -> Any:
        return tf.math.count_nonzero(sample_index >= starts)

    def pad_window(_: Any, window: Any) -> Any:
        return window.map(lambda _, sample: sample).padded_batch(plan.batch_size)

    return samples.enumerate().group_by_window(
        get_size_index, pad_window, window_size_func=lambda size_index: sizes[size_index]
    )


def _set_shard_policy(dataset: Any, policy: Any) -> Any:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def _build_worker_probe() -> Any:
    """A dataset of one element, `[index, index + count]` of this worker of `tf.distribute`.

    Auto-sharding divides the input of a `flat_map` that reads files among the workers, so this
    reads an empty list of files for each number of a range. Undistributed, it gives `[0, 1]`.
    """

    def read_no_files(number: Any) -> Any:
        records = tf.data.TFRecordDataset(tf.constant([], tf.string))
        return tf.data.Dataset.from_tensors(number).concatenate(records.map(lambda _: number))

    return tf.data.Dataset.range(2 * _MAX_WORKERS).flat_map(read_no_files).take(2).batch(2)


def build_generator_chunks(source: ChunkSource, assignment: RankAssignment) -> Any:
    """Wraps `source.read_chunks`. Each pass increments `pass_index`, which changes a shuffled order.

    Under `tf.distribute`, each worker reads as a rank. Otherwise each would keep every n-th batch
    of a whole pass, which repeats and omits samples unless all workers are in the same pass.
    """
    pass_indices = itertools.count(assignment.pass_index)
    shape_names = _get_shape_names(source.features)

    def generate_chunks(probe: Indices) -> Iterator[Columns]:
        _restore_malloc_thresholds()
        worker_index, worker_count = int(probe[0]), int(probe[1] - probe[0])
        rank = assignment.rank * worker_count + worker_index
        nested = replace(assignment, rank=rank, world_size=assignment.world_size * worker_count)
        if assignment.remaining is None:  # A resumed pass has one order.
            nested = replace(nested, pass_index=next(pass_indices))
        for chunk in source.read_chunks(nested):
            for name, shape_name in shape_names.items():
                chunk[shape_name] = np.array([sample.shape for sample in chunk[name]], np.int64)
                chunk[name] = flatten_values(chunk[name])
            yield chunk

    signature = {}
    for name, field in source.features.items():
        signature[name] = tf.TensorSpec(get_chunk_shape(field), field.dtype)
        if field.varies:
            signature[shape_names[name]] = tf.TensorSpec((None, len(field.shape)), tf.int64)
    generate = partial(tf.data.Dataset.from_generator, generate_chunks, output_signature=signature)
    result = _build_worker_probe().flat_map(lambda probe: generate(args=(probe,))).prefetch(1)
    if assignment.world_size > 1:  # `build_pipeline` turns auto-sharding off.
        return result
    # Where sharding by file fails, the default policy would silently fall back to every n-th batch.
    return _set_shard_policy(result, tf.data.experimental.AutoShardPolicy.FILE)


def _restore_malloc_thresholds() -> None:
    """Sets the values that glibc's dynamic thresholds would reach, unless the user has set one.

    `from_generator` fixes the mmap threshold at 128 KiB for the whole process. Every buffer would
    then be mapped anew, and the page faults cost almost as much as inflating it.
    """
    is_tuned = {"MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys()
    if sys.platform == "linux" and not is_tuned and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def decode_raw(strings: Any, feature: Field) -> Any:
    if feature.dtype in SIGNED:
        return tf.bitcast(tf.io.decode_raw(strings, SIGNED[feature.dtype]), feature.dtype)
    return tf.io.decode_raw(strings, feature.dtype)


def get_chunk_shape(field: Field) -> tuple[int | None, ...]:
    return (None,) if field.varies else (None, *field.shape)
