"""Independent readers, and small inputs, for tests of whole conversions."""

import gzip
import json
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

import shardmill


def convert(output, input=(), **keys):
    """Converts in this process, and returns the manifest."""
    recipe = shardmill.Recipe(input=input, output=output, **{"workers": 1, **keys})
    return shardmill.convert(recipe, progress=False).manifest


def run_command(*cli_arguments, **options):
    arguments = [sys.executable, "-m", "shardmill", *map(str, cli_arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def write_h5(path, chunks=None, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            options = (
                {"chunks": (chunks, *np.shape(array)[1:]), "compression": "gzip"} if chunks else {}
            )
            file.create_dataset(name, data=array, **options)
    return path


def write_numbered_rows(directory, *counts, chunks=None):
    """A file for each count, in which `id` numbers all rows and `x` is four floats made from it."""
    start = 0
    for index, count in enumerate(counts):
        ids = np.arange(start, start + count)
        write_h5(directory / f"run{index}.h5", chunks, id=ids, x=compute_x(ids))
        start += count
    return str(directory / "*.h5")


def compute_x(ids):
    return (np.asarray(ids)[:, None] * [1, 2, 3, 4]).astype(np.float32)


def read_column(output, name, split=None):
    return np.concatenate([batch[name] for batch in shardmill.open(output, split).batches(4096)])


def read_payloads(path):
    """The records of a shard, read with the standard library only."""
    data = Path(path).read_bytes()
    data = gzip.decompress(data) if data[:3] == b"\x1f\x8b\x08" else data
    records, offset = [], 0
    while offset < len(data):
        (size,) = struct.unpack_from("<Q", data, offset)
        records.append(data[offset + 12 : offset + 12 + size])
        offset += size + 16
    return records


def read_rejections(output):
    return [json.loads(line) for line in Path(output, "rejected.jsonl").read_text().splitlines()]


def read_directory_contents(directory):
    """Reads every file except the manifest, which contains the directory path."""
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in files if p.name != "manifest.json"
    }
