"""Counts the bytes that a conversion fetches, with a proxy in front of the GCS emulator."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from benchmarks import stores
from benchmarks.job import Study, build_cli_command, scale_count
from benchmarks.jobs.convert import write_groups, write_images
from benchmarks.measure import measure_command
from shardmill.synthetic import write_scene

MAX_FETCH_RATIO = 1.3


class Case(NamedTuple):
    title: str
    write: Callable[[Path, float], object]
    command: str
    dataset_names: tuple[str, ...]
    """The datasets that the command keeps. With none, it needs the whole file."""
    passes: int = 1


def _write_table(directory: Path, scale: float, **storage: Any) -> None:
    """Two arrays that were appended to alternately, so that their chunks interleave."""
    rng, count = np.random.default_rng(0), scale_count(400_000, scale)
    with h5py.File(directory / "table.h5", "w") as file:
        arrays = [file.create_dataset(n, (count, 28), "f4", **storage) for n in ("x", "unused")]
        for start in range(0, count, 20_000):
            for array in arrays:
                array[start : start + 20_000] = rng.normal(size=(min(20_000, count - start), 28))
            file.flush()


def _write_scenes(directory: Path, scale: float) -> None:
    for camera in range(scale_count(8, scale)):
        write_scene(directory, "house", camera, seed=camera)


def _write_images(directory: Path, scale: float) -> None:
    write_images(directory / "images.h5", scale_count(20_000, scale), 0)


def _write_groups(directory: Path, scale: float, count: int = 4000) -> None:
    write_groups(directory / "groups.h5", scale_count(count, scale), 0)


def _write_tiny_files(directory: Path, scale: float) -> None:
    for index in range(scale_count(200, scale)):
        with h5py.File(directory / f"{index}.h5", "w") as file:
            file["x"] = np.full((8, 28), index, "f4")


_ROWS = "convert --sample row --features x"
_SCENE = ("colors", "normals", "encoded_voxelgrid", "lossmap")
CASES = [
    Case("Rows, one of two arrays, gzip", partial(_write_table, compression="gzip"), _ROWS, ("x",)),
    Case("The same, LZF", partial(_write_table, compression="lzf"), _ROWS, ("x",)),
    Case("The same, contiguous", _write_table, _ROWS, ("x",)),
    Case(
        "The same, gzip, split and shuffled",
        partial(_write_table, compression="gzip"),
        f"{_ROWS} --split train=0.8,test=0.2 --shuffle 1",
        ("x",),
    ),
    Case(
        "The same, gzip, in two splits",
        partial(_write_table, compression="gzip"),
        f"{_ROWS} --split train=0.8,test=0.2",
        ("x",),
        passes=2,
    ),
    Case("Images, gzip", _write_images, "convert --sample row", ()),
    Case("Scenes, mean computed", _write_scenes, "scenes", _SCENE, passes=2),
    Case("200 files of 3 kB", _write_tiny_files, _ROWS, ()),
    Case("Groups of 1 kB", _write_groups, "convert --sample group", ()),
    Case("The same, larger", partial(_write_groups, count=16_000), "convert --sample group", ()),
]


def _get_stored_bytes(path: Path, names: tuple[str, ...]) -> int:
    if not names:
        return path.stat().st_size
    with h5py.File(path) as file:
        paths: list[str] = []
        file.visit(paths.append)
        return sum(file[p].id.get_storage_size() for p in paths if p.rpartition("/")[2] in names)


def _measure_rows(temp_directory: Path, scale: float) -> Iterator[list[str]]:
    yield [
        "Input",
        "Files",
        "Needed",
        "Passes",
        "Fetched",
        "A pass",
        f"{MAX_FETCH_RATIO}x",
        "Requests",
    ]
    with stores.run_store("gs") as store:
        for index, case in enumerate(CASES):
            directory, bucket = temp_directory / str(index), store.reset("inputs")
            directory.mkdir()
            case.write(directory, scale)
            files = list(directory.rglob("*.h*5"))
            for file in files:
                store.send_request(
                    "PUT", f"/inputs/{file.relative_to(directory)}", file.read_bytes()
                )
            output = temp_directory / f"{index}-output"
            arguments = [
                *case.command.split(),
                "--workers=2",
                f"--input={bucket}",
                f"--output={output}",
            ]
            variables = [f"{name}={value}" for name, value in store.environment.items()]
            measure_command(["env", *variables, *build_cli_command(*arguments)], output)
            needed_bytes = sum(_get_stored_bytes(file, case.dataset_names) for file in files)
            fetched = sum(request.response_bytes for request in store.requests)
            ratio = fetched / needed_bytes / case.passes
            yield [
                case.title,
                f"{sum(map(os.path.getsize, files)) / 1e6:.1f} MB",
                f"{needed_bytes / 1e6:.1f} MB",
                str(case.passes),
                f"{fetched / 1e6:.1f} MB",
                f"{ratio:.2f}x",
                "met" if ratio <= MAX_FETCH_RATIO else "MISSED",
                f"{len(store.requests):,}",
            ]


JOBS = [Study("remote", "bytes and requests for HDF5 in a bucket", _measure_rows)]
