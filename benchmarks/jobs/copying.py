"""Records that are copied without being parsed: pyramid, and reshard on tiny and on large ones."""

import gzip
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.codec_time import create_deflate_codec
from benchmarks.comparison import assert_same_files
from benchmarks.input_sizes import CONSTANT_MEMORY_BOUND, INPUT_FRACTIONS, create_sized_runs
from benchmarks.job import (
    BenchmarkError,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_peer_command,
    scale_count,
)
from shardmill.core.features import Feature
from shardmill.output_formats.tfrecord.encode import encode_examples

LEVELS = range(2, 7)
PARTS = 8
SHARD_SIZE = ("--shard_size", "32MB")
"""Small enough for a tenth of the input to fill several shards, so that memory can be compared."""
_BATCH_BYTES = 32 << 20


def write_level(path: Path, count: int, level: int) -> None:
    """As StyleGAN's dataset tool writes them. The pixels are a random walk, so they compress slightly."""
    rng, shape = np.random.default_rng(level), (3, 2**level, 2**level)
    features = {
        "data": Feature("uint8", shape, "raw"),
        "shape": Feature("int64", (3,), "int64_list"),
    }
    step = _BATCH_BYTES // (3 * 4**level + 50)
    with path.open("wb") as file:
        for size in np.diff([*range(0, count, step), count]):
            pixels = rng.integers(0, 4, (size, *shape), np.uint8).cumsum(axis=-1, dtype=np.uint8)
            arrays = {"data": pixels, "shape": np.tile(shape, (size, 1))}
            file.write(encode_examples(arrays, features).data)


def write_tiny_records(path: Path, count: int) -> None:
    """Clicks: an id, a count and a score, in records of about 70 bytes that differ in length."""
    rng = np.random.default_rng(0)
    features = {name: Feature("int64", (), "int64_list") for name in ("id", "count")}
    features["score"] = Feature("float32", (), "float_list")
    with path.open("wb") as file:
        for size in np.diff([*range(0, count, 500_000), count]):
            arrays = {name: rng.geometric(p, size) for name, p in (("id", 1e-5), ("count", 0.02))}
            arrays["score"] = rng.random(size, np.float32)
            file.write(encode_examples(arrays, features).data)


def _list_pyramid_tasks(directory: Path, scale: float) -> Tasks:
    for size, fraction in INPUT_FRACTIONS.items():
        count = scale_count(200_000 // PARTS, scale * fraction) * PARTS
        (directory / f"{size}.yaml").write_text(
            f"DATASET:\n  FFHQ_SOURCE: '{directory}/{size}-r%02d.tfrecords'\n"
            f"  PATH: set-r%02d.tfrecords.%03d\n  SIZE: {count}\n  PART_COUNT: {PARTS}\n"
            f"  MAX_RESOLUTION_LEVEL: {LEVELS[-1]}\n"
        )
        for level in reversed(LEVELS):
            yield partial(write_level, directory / f"{size}-r{level:02d}.tfrecords", count, level)


def _list_tiny_tasks(directory: Path, scale: float) -> Tasks:
    for size, fraction in INPUT_FRACTIONS.items():
        yield partial(
            write_tiny_records,
            directory / f"{size}.tfrecord",
            scale_count(10_000_000, scale * fraction),
        )


def _list_large_tasks(directory: Path, scale: float) -> Tasks:
    for size, fraction in INPUT_FRACTIONS.items():
        yield partial(
            write_level, directory / f"{size}.tfrecord", scale_count(10_000, scale * fraction), 8
        )


def assert_same_records(baseline: Path, candidate: Path) -> None:
    def compute_checksum(directory: Path) -> int:
        crc = 0
        for path in sorted(directory.glob("train*")):
            with gzip.open(path) as file:
                while piece := file.read(1 << 20):
                    crc = zlib.crc32(piece, crc)
        return crc

    if compute_checksum(baseline) != compute_checksum(candidate):
        raise BenchmarkError(f"The records differ: {baseline}, {candidate}.")


def _create_reshard_job(name: str, title: str, data: InputSpec) -> Job:
    paths = "--input", "{data}/{size}.tfrecord", "--output", "{output}"
    loop = build_peer_command("copy_loop.py", "reshard", "{data}/all.tfrecord", "{output}")
    runs = [
        *create_sized_runs("reshard", *paths, *SHARD_SIZE),
        Run("tf.data copy loop", loop, assert_same_records),
    ]
    return Job(name, title, data, runs, [CONSTANT_MEMORY_BOUND], [create_deflate_codec()])


JOBS = [
    Job(
        "pyramid",
        "200,000 images at five levels, into 8 parts each",
        InputSpec("pyramid", _list_pyramid_tasks),
        [
            *create_sized_runs(
                "pyramid", "--config_file", "{data}/{size}.yaml", "--output", "{output}"
            ),
            Run(
                "tf.data copy loop",
                build_peer_command("copy_loop.py", "pyramid", "{data}/all.yaml", "{output}"),
                partial(assert_same_files, "set-*"),
                goal=2,
            ),
        ],
        [CONSTANT_MEMORY_BOUND],
        codecs=[],
    ),
    _create_reshard_job(
        "reshard-tiny",
        "one file of 10 million tiny records, into GZIP shards",
        InputSpec("reshard-tiny", _list_tiny_tasks),
    ),
    _create_reshard_job(
        "reshard-large",
        "one file of 10,000 records of 197 kB, into GZIP shards",
        InputSpec("reshard-large", _list_large_tasks),
    ),
]
