"""Real-sized scenes: 24 MB of HDF5 datasets in, a record of 14.8 MB out."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.codec_time import create_deflate_codec, list_chunk_calls
from benchmarks.comparison import assert_same_examples, read_examples
from benchmarks.input_sizes import CONSTANT_MEMORY_BOUND, create_sized_runs
from benchmarks.job import (
    SIZE_BOUND,
    TUNED,
    BenchmarkError,
    Bound,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_cli_command,
    build_peer_command,
    create_library_runs,
    scale_count,
)
from shardmill.synthetic import write_scene

CAMERAS = 4


def list_scene_tasks(directory: Path, scale: float) -> Tasks:
    for index in range(scale_count(256, scale)):
        house, camera = divmod(index, CAMERAS)
        scene = (directory / "all", f"house{house:04d}", camera)
        yield partial(write_scene, *scene, seed=index, dark=_is_dark(house, camera))


def write_derived_inputs(directory: Path) -> None:
    """Writes the mean images, outside the root so that no run finds them, and links a tenth."""
    renders = [path for path, name in list_required_datasets(directory) if name == "normals"]
    with h5py.File(directory / "mean.hdf5", "w") as means:
        for mean, name in (("color", "colors"), ("normal", "normals")):
            total = np.float64(0)
            for path in renders:
                with h5py.File(path) as render:
                    total = total + render[name][()]
            means[mean] = total / len(renders)

    houses = sorted((directory / "all").iterdir())
    for house in houses[: scale_count(len(houses), 0.1)]:
        shutil.copytree(house, directory / "tenth" / house.name, copy_function=os.link)


def list_required_datasets(directory: Path) -> Iterator[tuple[Path, str]]:
    for render in sorted(directory.glob("all/*/blenderproc/*.hdf5")):
        house, camera = render.parents[1], int(render.stem)
        yield render, "colors"
        if not _is_dark(int(house.name.removeprefix("house")), camera):
            yield render, "normals"
            yield house / f"voxelgrid/output_{camera}.hdf5", "encoded_voxelgrid"
            yield house / f"voxelgrid/output_{camera}_loss_avg.hdf5", "lossmap"


def _is_dark(house: int, camera: int) -> bool:
    return (house * CAMERAS + camera) % 10 == 9


def assert_close_examples(given: Path, computed: Path) -> None:
    """The given mean is exact, but a computed one may differ from it in its last bits."""
    assert_same_examples(given, computed, ignore=("normal",))
    for left, right in zip(read_examples(given), read_examples(computed), strict=True):
        if not np.abs(left["normal"] - right["normal"]).max() < 1e-6:
            raise BenchmarkError(f"'normal' differs by more than rounding: {given}, {computed}.")


SCENES = InputSpec("scenes", list_scene_tasks, write_derived_inputs)
GIVEN_MEAN = ("--mean", "{data}/mean.hdf5")
TUNED_SCENES = build_peer_command("tuned_convert.py", "scenes", "{data}", "{output}")
ALL_SCENES = ("scenes", "--input", "{data}/all", "--output", "{output}")
SIZED_SCENES = ("scenes", "--input", "{data}/{size}", "--output", "{output}")
CODECS = [
    lambda data, _: [
        partial(list_chunk_calls, *dataset) for dataset in list_required_datasets(data)
    ],
    create_deflate_codec("train*"),
]

JOBS = [
    Job(
        "scenes",
        "256 scenes, a tenth of them dark, with the mean given",
        SCENES,
        [
            Run("shardmill", build_cli_command(*ALL_SCENES, *GIVEN_MEAN)),
            Run(TUNED, TUNED_SCENES, assert_same_examples, goal=1.25),
            *create_library_runs("scenes", "{data}", 3, 2, 1.3),
        ],
        bounds=[SIZE_BOUND],
        codecs=CODECS,
    ),
    Job(
        "scenes-mean",
        "the same, against computing the mean",
        SCENES,
        [
            Run("shardmill", build_cli_command(*ALL_SCENES, *GIVEN_MEAN)),
            Run("computing the mean", build_cli_command(*ALL_SCENES), assert_close_examples),
        ],
    ),
    Job(
        "scenes-memory",
        "the 256 scenes",
        SCENES,
        create_sized_runs(*SIZED_SCENES, *GIVEN_MEAN, "--workers", "2"),
        [Bound("peak_bytes", "shardmill", 1e9), CONSTANT_MEMORY_BOUND],
    ),
]
