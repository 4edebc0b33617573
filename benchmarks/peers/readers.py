"""Reads a dataset or its source files with one reader, and saves totals of the values.

Usage: readers.py READER DATASET BATCH OUTPUT. Each reader imports only its own framework.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np


def read_batches(directory, size, shuffle=None):
    import shardmill

    return shardmill.open(directory).batches(size, shuffle=shuffle)


def read_shuffled_batches(directory, size):
    return read_batches(directory, size, shuffle=1)


def read_with_shardmill_tf(directory, size, shuffle=None):
    import shardmill

    return shardmill.open(directory).tf(size, shuffle=shuffle).as_numpy_iterator()


def read_shuffled_with_shardmill_tf(directory, size):
    return read_with_shardmill_tf(directory, size, shuffle=1)


def read_with_shardmill_torch(directory, size):
    from torch.utils.data import DataLoader

    import shardmill

    return DataLoader(shardmill.open(directory).torch(size), batch_size=None)


def read_with_tuned_script(directory, size, shuffle=False):
    import tuned_reader

    return tuned_reader.read_batches(directory, size, shuffle)


def read_shuffled_with_tuned_script(directory, size):
    return read_with_tuned_script(directory, size, shuffle=True)


def read_shuffled_with_pyarrow(directory, size):
    import plain_parquet

    return plain_parquet.read_shuffled_batches(directory, size)


def sample_with_shardmill(directory, count):
    import shardmill

    dataset = shardmill.open(directory)
    samples = (dataset[index] for index in _choose_indices(directory, count))
    return ({name: value[None] for name, value in sample.items()} for sample in samples)


def stream_with_shardmill(directory, size):
    import shardmill

    return shardmill.stream(shardmill.Recipe(input=f"{directory}/*.h5", sample="row")).batches(size)


def stream_with_h5py(directory, size):
    """Slabs aligned to the chunks of the largest dataset, sliced into batches."""
    import h5py

    for path in sorted(Path(directory).glob("*.h5")):
        with h5py.File(path) as file:
            largest = max(file.values(), key=lambda dataset: dataset.nbytes)
            for start in range(0, len(largest), step := largest.chunks[0]):
                slab = {name: dataset[start : start + step] for name, dataset in file.items()}
                for offset in range(0, min(step, len(largest) - start), size):
                    yield {name: values[offset : offset + size] for name, values in slab.items()}


def read_with_tf_data(directory, size, indices=None):
    """Shards read in parallel, and records parsed a batch at a time."""
    import tensorflow as tf

    kinds = {"float_list": tf.float32, "int64_list": tf.int64}
    spec = {
        name: tf.io.FixedLenFeature(feature["shape"], kinds[feature["encoding"]])
        for name, feature in _load_manifest(directory)["features"].items()
    }
    if indices is None:
        # Batched inside, since passing on single small records costs more than reading them.
        records = tf.data.Dataset.from_tensor_slices(_list_shard_paths(directory)).interleave(
            lambda path: tf.data.TFRecordDataset(path, "GZIP").batch(size),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=False,
        )
    else:
        is_selected = np.isin(np.arange(_count_records(directory)), indices)
        masks = tf.data.Dataset.from_tensors(is_selected).rebatch(1 << 14)
        records = tf.data.TFRecordDataset(_list_shard_paths(directory), "GZIP").batch(1 << 14)
        records = tf.data.Dataset.zip(records, masks).map(tf.boolean_mask).unbatch().batch(size)
    parsed = records.map(lambda batch: tf.io.parse_example(batch, spec), tf.data.AUTOTUNE)
    return parsed.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def sample_with_tf_data(directory, count):
    """`tf.data` cannot seek, so it reads all records and parses the chosen ones."""
    return read_with_tf_data(directory, count, _choose_indices(directory, count))


def _load_manifest(directory):
    return json.loads(Path(directory, "manifest.json").read_text())


def _list_shard_paths(directory):
    return [f"{directory}/{shard['name']}" for shard in _load_manifest(directory)["shards"]]


def _count_records(directory):
    return sum(shard["records"] for shard in _load_manifest(directory)["shards"])


def _choose_indices(directory, count):
    total = _count_records(directory)
    return np.random.default_rng(0).choice(total, min(count, total), replace=False).tolist()


def main():
    reader, directory, size, output = sys.argv[1:]
    totals = Counter()
    loader = globals()[reader](directory, int(size))
    start = time.perf_counter()
    for batch in loader:
        for name, values in batch.items():
            values = np.asarray(values).reshape(values.shape[0], -1)
            totals[f"{name} samples"] += len(values)
            # Bit patterns have the same sum in any order. A stride makes the cost negligible.
            bits = values[:, ::1009].astype(np.float32).view(np.int32)
            totals[f"{name} bits"] += int(bits.sum(dtype=np.int64))
    Path(output, "seconds").write_text(str(time.perf_counter() - start))
    Path(output, "totals.json").write_text(json.dumps(totals))


if __name__ == "__main__":
    main()
