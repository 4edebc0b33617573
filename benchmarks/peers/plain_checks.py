"""Plain scripts that verify or summarise a dataset of rows: plain_checks.py KIND DATASET SOURCE OUTPUT."""

import glob
import sys
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

kind, directory, source, output = sys.argv[1:]
spec = {"x": tf.io.FixedLenFeature([40], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}
# TensorFlow checks each record against its checksums as it reads.
records = tf.data.TFRecordDataset(sorted(glob.glob(f"{directory}/*.tfrecord.gz")), "GZIP")
parsed = records.batch(4096).map(lambda batch: tf.io.parse_example(batch, spec)).prefetch(2)
batches = list(parsed.as_numpy_iterator())
columns = {name: np.concatenate([batch[name] for batch in batches]) for name in spec}

if kind == "verify":
    with h5py.File(source) as file:
        assert all(np.array_equal(file[name][()], columns[name]) for name in spec)
elif kind == "report":
    lines = (
        f"<p>{name}: {values.min()} to {values.max()}, mean {values.mean(dtype=np.float64)}, "
        f"deviation {values.std(dtype=np.float64)}, histogram {np.histogram(values, 40)[0]}"
        for name, values in columns.items()
    )
    Path(output, "report.html").write_text("\n".join(lines))
