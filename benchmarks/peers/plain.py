"""Plain one-process scripts, as most users write them: plain.py KIND GLOB OUTPUT LEVEL."""

import glob
import sys
from itertools import compress
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

kind, pattern, output, level = *sys.argv[1:4], int(sys.argv[4])
paths = sorted(glob.glob(pattern))


def write_samples(samples, split="train"):
    options = tf.io.TFRecordOptions("GZIP" if level else "", compression_level=level)
    with tf.io.TFRecordWriter(f"{output}/{split}.tfrecord", options) as writer:
        for sample in samples:
            example = tf.train.Example()
            features = example.features.feature
            for name, value in sample.items():
                if isinstance(value, int):
                    features[name].int64_list.value.append(value)
                else:
                    features[name].bytes_list.value.append(value)
            writer.write(example.SerializeToString())


def load_arrays(*names):
    files = [h5py.File(path) for path in paths]
    return [np.concatenate([file[name][()] for file in files]) for name in names]


def iterate_rows(x, labels):
    return ({"x": row.tobytes(), "label": n} for row, n in zip(x, labels.tolist(), strict=True))


def iterate_file_rows():
    for path in paths:
        with h5py.File(path) as file:
            yield from iterate_rows(file["x"][()], file["label"][()])


if kind == "rows":
    write_samples(iterate_rows(*load_arrays("x", "label")))
elif kind == "files":
    write_samples(iterate_file_rows())
elif kind == "split":
    samples = list(iterate_file_rows())
    in_test = np.random.default_rng(1).random(len(samples)) < 0.2
    write_samples(compress(samples, ~in_test))
    write_samples(compress(samples, in_test), "test")
elif kind == "step":
    x, labels = load_arrays("x", "label")
    write_samples(iterate_rows((np.sort(row) for row in x), labels))
elif kind == "everything":
    x, labels = load_arrays("x", "label")
    selected = np.random.default_rng(1).permutation(np.flatnonzero((x != 0).mean(axis=1) >= 0.9))
    train, test = np.split(selected, [len(selected) * 4 // 5])
    x = ((x - x[train].mean(0, np.float64)) / x[train].std(0, np.float64)).astype(np.float32)
    write_samples(iterate_rows(x[train], labels[train]))
    write_samples(iterate_rows(x[test], labels[test]), "test")
elif kind == "ragged":
    pairs = zip(*load_arrays("tokens", "text"), strict=True)
    write_samples(
        {"tokens": t.tobytes(), "tokens/shape": len(t), "text": text} for t, text in pairs
    )
elif kind == "photos":
    classes = sorted({Path(path).parent.name for path in paths})
    write_samples(
        {
            "image": p.read_bytes(),
            "label": classes.index(p.parent.name),
            "class_name": p.parent.name.encode(),
        }
        for p in map(Path, paths)
    )
