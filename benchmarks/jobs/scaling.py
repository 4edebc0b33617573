"""The speedup from a second worker, and the cost of a tenfold input."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import cache
from benchmarks.codec_time import create_chunk_inflate_codec, create_deflate_codec
from benchmarks.comparison import SHARDS, assert_same_files
from benchmarks.input_sizes import CONSTANT_MEMORY_BOUND, SMALL_INPUT_RUN, create_sized_runs
from benchmarks.job import (
    Bound,
    Codec,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_cli_command,
    build_peer_command,
)
from benchmarks.jobs import scenes
from benchmarks.jobs.convert import ROWS, TINY_FILES, list_file_tasks, write_rows


def _list_copy_tasks(data: InputSpec, stride: int, directory: Path, scale: float) -> Tasks:
    """Some parts of another job's input, once below `tenth` and ten times below `all`, as copies.

    Hard links would be converted once.
    """
    parts = sorted(cache.generate_input(data, scale, directory.parent).iterdir())
    for copy in ["tenth/0", *(f"all/{index}" for index in range(10))]:
        (directory / copy).mkdir(parents=True)
        for part in parts[::stride]:
            copy_part = shutil.copytree if part.is_dir() else shutil.copy
            yield partial(copy_part, part, directory / copy / part.name)


def _create_tenfold_input(data: InputSpec, stride: int) -> InputSpec:
    return InputSpec(f"{data.name}-copies", partial(_list_copy_tasks, data, stride))


def _create_scaling_job(name: str, title: str, data: InputSpec, *arguments: str) -> Job:
    paths = "--input", "{data}/{size}", "--output", "{output}"
    linear_time = Bound("seconds", "shardmill", 11, divided_by=SMALL_INPUT_RUN)
    runs = create_sized_runs(*arguments, *paths, "--workers", "2")
    return Job(name, title, data, runs, [linear_time, CONSTANT_MEMORY_BOUND])


def _create_worker_job(
    name: str, title: str, data: InputSpec, codecs: Sequence[Codec], *arguments: str
) -> Job:
    two, one = (build_cli_command(*arguments, "--workers", count) for count in "21")
    runs = [
        Run("shardmill", two),
        Run("shardmill on one", one, partial(assert_same_files, SHARDS), 1.7),
    ]
    return Job(name, title, data, runs, codecs=codecs)


def _create_flink_job() -> Job:
    """Needs `make install-runners`."""
    command = build_cli_command(*scenes.ALL_SCENES, *scenes.GIVEN_MEAN, "--num_shards", "4")
    local, flink = (
        build_peer_command("runner_timer.py", runner, "{output}", *command)
        for runner in ("local", "flink")
    )
    runs = [Run("shardmill", local), Run("on Flink", flink, partial(assert_same_files, SHARDS))]
    title = "the 256 scenes, locally and on two task managers"
    return Job("workers-flink", title, scenes.SCENES, runs, excludes_imports=True)


_SCENES = (scenes.SCENES, scenes.CODECS, *scenes.ALL_SCENES, *scenes.GIVEN_MEAN)

JOBS = [
    _create_worker_job("workers", "the 256 scenes, on two workers", *_SCENES),
    _create_worker_job(
        "workers-one-shard", "the same into one shard", *_SCENES, "--num_shards", "1"
    ),
    _create_worker_job(
        "workers-one-file",
        "one file of 12 million rows, on two workers",
        InputSpec("one-file", partial(list_file_tasks, write_rows, 12_000_000, 1)),
        [create_chunk_inflate_codec("*.h5"), create_deflate_codec()],
        *("convert", "--input", "{data}", "--output", "{output}", "--sample", "row"),
    ),
    _create_flink_job(),
    _create_scaling_job(
        "scaling-scenes", "256 scenes, with their mean computed", scenes.SCENES, "scenes"
    ),
    _create_scaling_job(
        "scaling-rows",
        "20 million rows",
        _create_tenfold_input(ROWS, 6),
        "convert",
        "--sample",
        "row",
    ),
    _create_scaling_job(
        "scaling-files",
        "100,000 tiny files",
        _create_tenfold_input(TINY_FILES, 2),
        "convert",
        "--sample",
        "file",
    ),
]
