"""Commands whose time is dominated by start-up."""

import sys

from benchmarks.job import Bound, Job, Run, build_cli_command
from benchmarks.jobs.wide import CONVERTED


def _build_python_command(code: str) -> list[str]:
    return [sys.executable, "-c", code]


_TABLE = "{data}/auto-chunked.h5"
_TEN_ROWS = "--input", _TABLE, "--output", "{output}", "--sample", "row", "--limit", "10"
_WITHOUT_BEAM = [
    Run("shardmill convert --help", build_cli_command("convert", "--help")),
    Run("shardmill inspect", build_cli_command("inspect", _TABLE)),
    Run(
        "shardmill.open",
        _build_python_command("import shardmill; shardmill.open('{data}/dataset')[0]"),
    ),
]

JOBS = [
    Job(
        "start-up",
        "a job of ten rows",
        CONVERTED,
        [
            Run("shardmill", build_cli_command("convert", *_TEN_ROWS)),
            Run("importing Beam", _build_python_command("import apache_beam")),
            Run("importing TensorFlow", _build_python_command("import tensorflow")),
            *_WITHOUT_BEAM,
        ],
        [
            Bound("seconds", "shardmill", 1, minus="importing Beam"),
            *(Bound("seconds", run.name, 0.5) for run in _WITHOUT_BEAM),
        ],
    )
]
