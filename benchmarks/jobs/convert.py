"""Small samples, where the cost per record dominates the cost per byte."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from benchmarks.codec_time import create_chunk_inflate_codec, create_deflate_codec
from benchmarks.comparison import assert_same_examples
from benchmarks.job import (
    SIZE_BOUND,
    TUNED,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_cli_command,
    build_peer_command,
    create_library_runs,
    scale_count,
)


def generate_labels(count: int, seed: int, class_count: int) -> NDArray[np.int64]:
    """Log-uniform, so that varints of each width are common and records differ in size."""
    return (class_count ** np.random.default_rng([seed, 1]).random(count)).astype(np.int64)


def write_events(path: Path, count: int, seed: int) -> None:
    """Five features: floats, a label, signed offsets, timestamps and short strings."""
    rng = np.random.default_rng(seed)
    codes = np.array([f"st{int(1.02**index)}" for index in range(500)], "S")
    columns = {
        "position": rng.normal(0, 50, (count, 3)).round(2).astype(np.float32),
        "label": generate_labels(count, seed, 100_000),
        "offset": rng.integers(-500, 500, count),
        "time": 1_700_000_000 + rng.integers(0, 20, count).cumsum(),
        "station": rng.choice(codes, count),
    }
    _write_columns(path, columns)


def write_columns(path: Path, count: int, seed: int) -> None:
    """A wide table: 400 float columns and 100 columns of counts."""
    rng = np.random.default_rng(seed)
    floats = rng.normal(0, 1, (400, count)).round(2).astype(np.float32)
    counts = generate_labels(100 * count, seed, 1000).reshape(100, count)
    _write_columns(path, {f"c{index:03d}": c for index, c in enumerate([*floats, *counts])})


def _write_columns(path: Path, columns: Mapping[str, NDArray[Any]]) -> None:
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, compression="gzip")


def write_rows(path: Path, count: int, seed: int) -> None:
    """A table like HIGGS: momenta, angles at a detector's resolution, and a few discrete tags."""
    rng = np.random.default_rng(seed)
    columns = [
        rng.lognormal(0, 0.5, (count, 12)),
        rng.normal(0, 1, (count, 12)).round(3),
        rng.choice([0, 1.087, 2.173], (count, 4), p=[0.55, 0.1, 0.35]),
    ]
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.hstack(columns, dtype=np.float32), compression="gzip")
        file.create_dataset("y", data=generate_labels(count, seed, 100_000), compression="gzip")


def write_images(path: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=_generate_images(rng, count), compression="gzip")
        file.create_dataset("y", data=generate_labels(count, seed, 1000), compression="gzip")


def write_tiny_files(path: Path, count: int, seed: int) -> None:
    """A directory with an image and a label in each file."""
    rng = np.random.default_rng(seed)
    directory = path.with_suffix("")
    directory.mkdir()
    for index, image in enumerate(_generate_images(rng, count)):
        with h5py.File(directory / f"{index:06d}.h5", "w") as file:
            file.update(image=image, label=rng.integers(10))


def write_groups(path: Path, count: int, seed: int) -> None:
    """A short, noisy oscillation and a label in each group."""
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        for index in range(count):
            wave = np.sin(np.arange(256) * rng.uniform(0.05, 0.5)) + rng.normal(0, 0.1, 256)
            group = file.create_group(f"trace{index:07d}")
            group.update(signal=wave.round(3).astype(np.float32), label=rng.integers(10))


def _generate_images(rng: np.random.Generator, count: int) -> NDArray[np.uint8]:
    """Smooth 32x32 images with noise, upsampled from random 4x4 ones."""
    interpolation = np.maximum(1 - np.abs(np.linspace(0, 3, 32)[:, None] - np.arange(4)), 0)
    weights = np.kron(np.kron(interpolation, interpolation), np.eye(3)).T.astype(np.float32)
    images = np.empty((count, 32 * 32 * 3), np.uint8)
    for part in np.array_split(images, count // 1000 + 1):
        coarse = rng.uniform(0, 190, (len(part), 16, 1)) + rng.uniform(0, 60, (len(part), 1, 3))
        part[:] = coarse.reshape(len(part), -1).astype(np.float32) @ weights
        part += rng.integers(0, 4, part.shape, np.uint8)
    return images.reshape(count, 32, 32, 3)


def list_file_tasks(
    write: Callable[[Path, int, int], None], samples: int, parts: int, directory: Path, scale: float
) -> Tasks:
    count = scale_count(samples // parts, scale)
    return [partial(write, directory / f"part{part:02d}.h5", count, part) for part in range(parts)]


def build_convert_command(sample: str, glob: str) -> list[str]:
    return build_cli_command("convert", "--input", glob, "--output", "{output}", "--sample", sample)


def _create_job(
    name: str, title: str, data: InputSpec, sample: str, goal: float = 1, files: str = "*.h5"
) -> Job:
    glob = f"{{data}}/{files}"
    script = build_peer_command("tuned_convert.py", f"{sample}s", glob, "{output}")
    # The script groups the records of a batch by the length of their strings.
    check = partial(assert_same_examples, ordered=name != "events")
    runs = [Run("shardmill", build_convert_command(sample, glob)), Run(TUNED, script, check, goal)]
    inflate = [create_chunk_inflate_codec(files)] if sample == "row" else []
    return Job(name, title, data, runs, [SIZE_BOUND], [*inflate, create_deflate_codec()])


def _create_library_job(glob: str) -> Job:
    shardmill_run = Run("shardmill", build_convert_command("row", glob))
    runs = [shardmill_run, *create_library_runs("rows", glob, 3, 2, 1.3)]
    return Job("rows-libraries", "4 million of those rows", ROWS, runs)


ROWS = InputSpec("labelled-rows", partial(list_file_tasks, write_rows, 12_000_000, 12))
IMAGES = InputSpec("labelled-images", partial(list_file_tasks, write_images, 480_000, 8))
EVENTS = InputSpec("events", partial(list_file_tasks, write_events, 8_000_000, 8))
COLUMNS = InputSpec("columns", partial(list_file_tasks, write_columns, 120_000, 4))
TINY_FILES = InputSpec("tiny-files", partial(list_file_tasks, write_tiny_files, 20_000, 20))
GROUPS = InputSpec("groups", partial(list_file_tasks, write_groups, 100_000, 1))

JOBS = [
    _create_job("rows", "12 million rows of 28 floats and a label", ROWS, "row", 1.1),
    _create_library_job("{data}/part0[0-3].h5"),
    _create_job("images", "480,000 images of 32x32x3 with labels", IMAGES, "row", 1.1),
    _create_job("events", "8 million rows of 5 features, with signs and strings", EVENTS, "row"),
    _create_job("columns", "120,000 rows of 500 features", COLUMNS, "row"),
    _create_job("tiny-files", "20,000 files of one small image", TINY_FILES, "file", 1, "*/*.h5"),
    _create_job("groups", "one file of 100,000 groups", GROUPS, "group"),
]
