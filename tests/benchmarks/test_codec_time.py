import gzip

import h5py
import numpy as np

from benchmarks import codec_time
from benchmarks.jobs.scripts import VIEWS, write_scenes


def run_codec(codec, directory):
    return [call() for calls in codec(directory, directory) for call in calls()]


def test_each_compressed_chunk_is_inflated_once(tmp_path):
    values = np.arange(4000, dtype="<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("chunked", data=values, chunks=(1000,), compression="gzip")
        file["contiguous"] = values
    assert (
        b"".join(run_codec(codec_time.create_chunk_inflate_codec("*.h5"), tmp_path))
        == values.tobytes()
    )


def test_all_of_the_output_is_deflated(tmp_path):
    content = np.arange(300_000).tobytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(content, 1))
    assert (
        gzip.decompress(b"".join(run_codec(codec_time.create_deflate_codec(), tmp_path))) == content
    )


def test_every_view_is_decoded(tmp_path):
    write_scenes(tmp_path / "a.tfrecord", 2, seed=0)
    views = run_codec(codec_time.create_jpeg_codec("*.tfrecord", VIEWS), tmp_path)
    assert np.shape(views) == (2 * VIEWS, 64, 64, 3)
