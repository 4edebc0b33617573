"""Copies records with tf.data. Usage: copy_loop.py pyramid CONFIG OUTPUT | reshard FILE OUTPUT"""

import itertools
import sys
from collections.abc import Callable

import tensorflow as tf
import yaml

SHARD_BYTES = 32_000_000


def copy_records(
    source: str, get_part_path: Callable[[int], str], records_per_part: int, options: object = None
) -> None:
    """Batches avoid a call into TensorFlow's runtime for each record."""
    batches = tf.data.TFRecordDataset(source, buffer_size=1 << 20).batch(1024).prefetch(2)
    stream = itertools.chain.from_iterable(batches.as_numpy_iterator())
    for part, first in enumerate(stream):
        with tf.io.TFRecordWriter(get_part_path(part), options) as writer:
            writer.write(first)
            for record in itertools.islice(stream, records_per_part - 1):
                writer.write(record)


if __name__ == "__main__":
    job, path, output = sys.argv[1:]
    if job == "pyramid":
        with open(path) as file:
            config = yaml.safe_load(file)["DATASET"]
        for level in range(2, config["MAX_RESOLUTION_LEVEL"] + 1):
            copy_records(
                config["FFHQ_SOURCE"] % level,
                lambda part, level=level: f"{output}/{config['PATH'] % (level, part)}",
                config["SIZE"] // config["PART_COUNT"],
            )
    else:
        # An estimate from the first record avoids a pass to count them.
        record_size = len(next(tf.data.TFRecordDataset(path).as_numpy_iterator())) + 16
        copy_records(
            path,
            lambda part: f"{output}/train-{part:05d}.tfrecord.gz",
            SHARD_BYTES // record_size,
            tf.io.TFRecordOptions("GZIP", compression_level=1),
        )
