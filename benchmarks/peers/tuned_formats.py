"""The tuned script on a format's own library. Usage: tuned_formats.py FORMAT GLOB OUTPUT"""

import glob
import importlib
import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before numpy starts its threads.

import numpy as np
from isal import igzip
from tuned_shards import CORES, split_evenly, write_shards

LIBRARIES = {
    "zarr": "zarr",
    "parquet": "pyarrow.parquet",
    "nifti": "nibabel",
    "tiff": "tifffile",
    "tar": "tarfile",
}


def read_zarr(path):
    array = library.open_array(path, mode="r")
    step = 4 * array.chunks[0]
    for start in range(0, array.shape[0], step):
        yield {"data": array[start : start + step]}


def read_parquet(path):
    for batch in library.ParquetFile(path).iter_batches(8192, use_threads=False):
        columns = zip(batch.column_names, batch.columns, strict=True)
        yield {name: np.from_dlpack(column) for name, column in columns}


def read_nifti(path):
    with open(path, "rb") as file:
        volume = library.Nifti1Image.from_bytes(igzip.decompress(file.read()))
    yield {"image": np.ascontiguousarray(volume.dataobj)[None]}


def read_tiff(path):
    yield {"image": library.imread(path, maxworkers=1)[None]}


def read_tar(path):
    """Like shardmill, it keeps a file's bytes only if they decode."""
    import simplejpeg

    with library.open(path) as archive:
        for member in archive:
            content = archive.extractfile(member).read()
            simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1)
            yield {"image": content}


def read_files(paths):
    for path in paths:
        yield from globals()[f"read_{name}"](path)


name, pattern, output = sys.argv[1:]
library = importlib.import_module(LIBRARIES[name])  # Once, before the workers are forked.
write_shards(read_files, split_evenly(sorted(glob.glob(pattern)), 4 * CORES), output)
