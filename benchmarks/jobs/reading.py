"""Reading datasets back. shardmill and the tuned script each read what they wrote."""

import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import cache
from benchmarks.codec_time import create_shard_inflate_codec
from benchmarks.comparison import assert_same_totals
from benchmarks.job import TUNED, Bound, InputSpec, Job, Run, Tasks, build_peer_command
from benchmarks.jobs import convert, scenes

_CONVERSIONS = {job.name: job for job in (*scenes.JOBS, *convert.JOBS)}
_BATCH_SIZES = {"scenes": 1, "rows": 1024, "images": 256}


def _list_conversion_tasks(name: str, directory: Path, scale: float) -> Tasks:
    job = _CONVERSIONS[name]
    data = cache.generate_input(job.data, scale, directory.parent)
    outputs = {"shardmill": directory / "dataset", TUNED: directory / name}
    for run in job.runs:
        if output := outputs.get(run.name):
            output.mkdir()
            command = [argument.format(data=data, output=output) for argument in run.command]
            yield partial(subprocess.run, command, check=True)


def _create_input(name: str) -> InputSpec:
    return InputSpec(f"converted-{name}", partial(_list_conversion_tasks, name))


def _create_run(name: str, reader: str, conversion: str, goal: float | None = None) -> Run:
    directory = f"{{data}}/{conversion if name == TUNED else 'dataset'}"
    size = _BATCH_SIZES[conversion]
    command = build_peer_command("readers.py", reader, directory, str(size), "{output}")
    return Run(name, command, None if name == "shardmill" else assert_same_totals, goal)


def _create_read_job(conversion: str, goal: float, shuffle: bool = False) -> Job:
    prefix, suffix = ("read_shuffled", "-shuffled") if shuffle else ("read", "")
    runs = [
        _create_run("shardmill", f"{prefix}_batches", conversion),
        _create_run(TUNED, f"{prefix}_with_tuned_script", conversion, goal),
    ]
    title = f"the {conversion} in batches of {_BATCH_SIZES[conversion]:,}{', shuffled' * shuffle}"
    codecs = [create_shard_inflate_codec("dataset")]
    return Job(f"read-{conversion}{suffix}", title, _create_input(conversion), runs, (), codecs)


def _create_loader_job(conversion: str) -> Job:
    readers = {
        "shardmill": "read_batches",
        "shardmill .tf()": "read_with_shardmill_tf",
        "shardmill .torch()": "read_with_shardmill_torch",
        "tf.data": "read_with_tf_data",
    }
    runs = [_create_run(name, reader, conversion) for name, reader in readers.items()]
    bounds: Sequence[Bound] = [
        Bound("seconds", name, 1.25, divided_by="shardmill") for name in readers if "()" in name
    ]
    title, data = f"the {conversion} in each framework, imports aside", _create_input(conversion)
    return Job(f"loaders-{conversion}", title, data, runs, bounds, excludes_imports=True)


JOBS = [
    _create_read_job("scenes", 1.5),
    _create_read_job("rows", 1.1),
    _create_read_job("rows", 1, shuffle=True),
    _create_read_job("images", 1.25, shuffle=True),
    _create_loader_job("scenes"),
    _create_loader_job("rows"),
    Job(
        "read-random",
        "1,024 of the rows, by their indices",
        _create_input("rows"),
        [
            _create_run("shardmill", "sample_with_shardmill", "rows"),
            _create_run("tf.data in one pass", "sample_with_tf_data", "rows"),
        ],
    ),
]
