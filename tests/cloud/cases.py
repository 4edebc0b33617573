"""A small job for each pipeline, which can be run on disk or in a bucket."""

import gzip
import hashlib
import io
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from shardmill import storage, synthetic
from tests.beam_pipelines import test_gqn
from tests.beam_pipelines.reference import framed

REPOSITORY = Path(__file__).parents[2]
OFFLINE = Path(__file__).with_name("offline")


def job_name(output):
    """The command, the DAG and the template must agree on it, or it is no lock."""
    return f"shardmill-{hashlib.sha256(output.encode()).hexdigest()[:12]}"


def write_table(path, seed, rows=300):
    rng = np.random.default_rng(seed)
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        x = rng.normal(seed, 2, (rows, 40)).astype("f4")
        file.create_dataset("x", data=x, chunks=(min(rows, 50), 40), compression="gzip")
        file.create_dataset("y", data=rng.integers(0, 9, rows), compression="lzf")
    storage.write_bytes(str(path), content.getvalue())
    return x


def convert(root):
    for seed in range(3):
        write_table(f"{root}/day {seed}/a.h5", seed)
    flags = "--sample row --normalize x:0 --split train=0.8,test=0.2 --shuffle 1 --num_shards 2"
    return ["convert", "--input", f"{root}/**/*.h5", *flags.split()]


def scenes(root):
    for camera in range(4):
        synthetic.write_scene(
            root, "house", camera, seed=camera, side=32, grid=4, channels=4, dark=camera == 1
        )
    storage.delete_file(f"{root}/house/blenderproc/3.hdf5")
    return ["scenes", "--input", root, "--records_per_shard", "1"]


def reshard(root):
    data = framed([b"record %d" % index * index for index in range(200)])
    storage.write_bytes(f"{root}/a.tfrecord", data)
    storage.write_bytes(f"{root}/b.tfrecord.gz", gzip.compress(data, mtime=0))
    return ["reshard", "--input", f"{root}/*", "--num_shards", "3"]


def pyramid(root):
    for level in (2, 3):
        records = [bytes([index]) * 4**level for index in range(6)]
        storage.write_bytes(f"{root}/r{level:02d}.tfrecords", framed(records))
    config = {
        "FFHQ_SOURCE": f"{root}/r%02d.tfrecords",
        "PATH": "unused/r%02d.tfrecords.%03d",
        "SIZE": 6,
        "PART_COUNT": 2,
        "MAX_RESOLUTION_LEVEL": 3,
    }
    storage.write_bytes(f"{root}/config.yaml", json.dumps({"DATASET": config}).encode())
    return ["pyramid", "--config_file", f"{root}/config.yaml"]


def calorimeter(root):
    rng = np.random.default_rng(0)
    for index in range(2):
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            file.create_dataset("raw", data=rng.random((3, 2, 64, 65)), compression="gzip")
            file["truth"] = np.tile([1, 20, 20, 8, 8, 1] + [0] * 8, (3, 1, 1)).astype(float)
        storage.write_bytes(f"{root}/{index}.h5", content.getvalue())
    config = {"data_handling": {"input_file_glob": f"{root}/*.h5", "image_shape": [2, 64, 64]}}
    storage.write_bytes(f"{root}/config.json", json.dumps(config).encode())
    return ["calorimeter", "--config_file", f"{root}/config.json"]


def pose(root):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        frames = [bytes(64 * 48) + rng.random(64 * 48, "f4").tobytes() for _ in range(5)]
        storage.write_bytes(f"{root}/{split}/a", struct.pack("<iii", 5, 64, 48) + b"".join(frames))
    return ["pose", "--input", root, "--records_per_shard", "3"]


def gqn(root):
    scenes = framed(map(test_gqn.encode_scene, range(3)))
    storage.write_bytes(f"{root}/{test_gqn.NAME}/train/001-of-900.tfrecord", scenes)
    return ["gqn", "--base_dir", root, "--dataset", test_gqn.NAME, "--batch_size", "2"]


CASES = [convert, scenes, calorimeter, pose, gqn, reshard, pyramid]
"""Each writes its input below a directory, and returns its command without `--output`."""


def command(*arguments, program=(sys.executable, "-m", "shardmill"), code=0, **options):
    """Runs a process that dies if it looks up or connects to anything but loopback."""
    environment = os.environ | {"PYTHONPATH": str(OFFLINE)} | options.pop("env", {})
    result = subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )
    assert result.returncode == code, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def commands(jobs):
    """Runs several pipelines' commands in one such process, which so imports Beam only once."""
    script = (
        "import importlib, json, sys\n"
        "for name, *flags in json.loads(sys.argv[1]):\n"
        "    assert importlib.import_module(f'shardmill.beam_pipelines.{name}').main(flags) == 0"
    )
    return command(script, json.dumps(jobs), program=[sys.executable, "-c"])


def contents(directory):
    """A dataset's files, without what records the location and modification time of its inputs."""
    directory = str(directory)
    paths = [info.path for glob in ("**", ".*/**") for info in storage.match_below(directory, glob)]
    files = {path[len(directory) + 1 :]: storage.read_bytes(path) for path in paths}
    manifest = json.loads(files.pop("manifest.json"))
    del files[manifest["inputs"]["listing"]]
    summary = {key: manifest[key] for key in ("features", "shards", "found", "filtered", "invalid")}
    return files | summary
