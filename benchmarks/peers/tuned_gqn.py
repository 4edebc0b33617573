"""The tuned script for GQN, with TensorFlow's JPEG decoder. Usage: tuned_gqn.py DIRECTORY OUTPUT"""

import multiprocessing
import sys
from pathlib import Path

import tensorflow as tf
import torch
from isal import igzip
from tuned_shards import CORES

VIEWS = 15


def convert_file(path: Path, output: str) -> None:
    spec = {
        "frames": tf.io.FixedLenFeature([VIEWS], tf.string),
        "cameras": tf.io.FixedLenFeature([VIEWS, 5], tf.float32),
    }

    def parse_scene(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, spec)
        views = [tf.io.decode_jpeg(jpeg) for jpeg in tf.unstack(example["frames"])]
        return tf.stack(views), example["cameras"]

    batches = tf.data.TFRecordDataset(str(path)).map(parse_scene).batch(64).as_numpy_iterator()
    scenes = [scene for batch in batches for scene in zip(*batch, strict=True)]
    with igzip.open(f"{output}/{path.stem}.pt.gz", "wb", compresslevel=1) as file:
        # The default protocol, 2, would encode each array as Latin-1 text.
        torch.save(scenes, file, pickle_protocol=4)


if __name__ == "__main__":
    directory, output = sys.argv[1:]
    arguments = [(path, output) for path in sorted(Path(directory).glob("*.tfrecord"))]
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(convert_file, arguments, chunksize=1)
