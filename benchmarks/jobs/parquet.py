"""Writing Parquet, and reading it shuffled. shardmill and the script each read what they wrote."""

import subprocess
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import cache
from benchmarks.comparison import assert_same_totals
from benchmarks.job import (
    BenchmarkError,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_cli_command,
    build_peer_command,
)
from benchmarks.jobs import convert, scenes

_SCRIPT = "pyarrow script"
_DIRECTORIES = {"shardmill": "dataset", _SCRIPT: "script"}


def _assert_same_row_count(*directories: Path) -> None:
    """The column types differ, so the read jobs compare the values."""
    counts = [sum(pq.read_metadata(p).num_rows for p in d.glob("*.parquet")) for d in directories]
    if len(set(counts)) > 1:
        raise BenchmarkError(f"{directories} have different row counts: {counts}.")


def _list_conversion_tasks(job: Job, directory: Path, scale: float) -> Tasks:
    data = cache.generate_input(job.data, scale, directory.parent)
    for run in job.runs:
        (output := directory / _DIRECTORIES[run.name]).mkdir()
        command = [argument.format(data=data, output=output) for argument in run.command]
        yield partial(subprocess.run, command, check=True)


def _create_jobs(
    kind: str, data: InputSpec, command: list[str], pattern: str, batch_size: int
) -> list[Job]:
    script = build_peer_command("plain_parquet.py", kind, pattern, "{output}")
    runs = [
        Run("shardmill", [*command, "--format", "parquet"]),
        Run(_SCRIPT, script, _assert_same_row_count, 0.9),
    ]
    conversion = Job(f"parquet-{kind}", f"the {kind}, as Parquet", data, runs)

    def build_read_command(reader: str, run_name: str) -> list[str]:
        directory = f"{{data}}/{_DIRECTORIES[run_name]}"
        return build_peer_command("readers.py", reader, directory, str(batch_size), "{output}")

    runs = [
        Run("shardmill", build_read_command("read_shuffled_batches", "shardmill")),
        Run(
            _SCRIPT,
            build_read_command("read_shuffled_with_pyarrow", _SCRIPT),
            assert_same_totals,
            1,
        ),
    ]
    converted = InputSpec(f"parquet-{kind}", partial(_list_conversion_tasks, conversion))
    title = f"the {kind} from Parquet in batches of {batch_size:,}, shuffled"
    return [conversion, Job(f"parquet-read-{kind}", title, converted, runs)]


_ROW_GLOB = "{data}/*.h5"
_ROW_COMMAND = convert.build_convert_command("row", _ROW_GLOB)
_SCENE_COMMAND = build_cli_command(*scenes.ALL_SCENES, *scenes.GIVEN_MEAN)

JOBS = [
    *_create_jobs("rows", convert.ROWS, _ROW_COMMAND, _ROW_GLOB, 1024),
    *_create_jobs("scenes", scenes.SCENES, _SCENE_COMMAND, "{data}", 1),
]
