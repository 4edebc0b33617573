"""The types that define a job. Each file in `jobs/` declares a list of them, named `JOBS`.

Functions in a job run in other processes, so they are module-level functions or partials of those.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

TUNED = "tuned script"
"""The name of the main baseline's run."""

LIBRARY_PYTHON = "{data}/../libraries-venv/bin/python"
"""The interpreter of the other libraries, which the harness installs on first use."""

Tasks = Iterable[Callable[[], object]]
Check = Callable[[Path, Path], None]
Codec = Callable[[Path, Path], Iterable[Callable[[], Tasks]]]
"""Given the input and output directories, a function for each file that gives the codec's calls on it."""


class BenchmarkError(Exception):
    """A run failed, or its output is wrong."""


@dataclass(frozen=True)
class InputSpec:
    """An input that is generated once for each scale. Jobs may share one."""

    name: str
    """Names the cached directory, so change it when the content changes."""
    tasks: Callable[[Path, float], Tasks]
    """Given the directory and the scale, the calls that fill it. They run on all cores."""
    finish: Callable[[Path], object] | None = None
    """Runs after the tasks, for files that derive from theirs."""


@dataclass(frozen=True)
class Run:
    """One timed process."""

    name: str
    command: Sequence[str]
    """`{data}` is replaced by the input directory, and `{output}` by an empty directory."""
    check: Check | None = None
    """Given the outputs of the job's first run and of this one, raises if they differ."""
    goal: float | None = None
    """How many times faster than this run the job's first run should be."""


@dataclass(frozen=True)
class Bound:
    """A further goal: `metric` of `run`, `divided_by` or `minus` another run's, is at most `limit`."""

    metric: Literal["seconds", "output_bytes", "peak_bytes"]
    run: str
    limit: float
    divided_by: str | None = None
    minus: str | None = None


SIZE_BOUND = Bound("output_bytes", "shardmill", 1.05, divided_by=TUNED)


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    """A description of the job at scale 1."""
    data: InputSpec
    runs: Sequence[Run]
    """shardmill's comes first; the others are compared with it."""
    bounds: Sequence[Bound] = ()
    codecs: Sequence[Codec] | None = None
    """The codecs that give the lower bound on time. None if the job converts almost no data."""
    excludes_imports: bool = False
    """Whether each run saves its own time, in the file `seconds` of its output directory."""


@dataclass(frozen=True)
class Study:
    """A job with no peers, which takes its own measurements."""

    name: str
    title: str
    measure_rows: Callable[[Path, float], Iterable[list[str]]]
    """Given an empty directory and the scale, a table's header and then its rows."""


def build_cli_command(*arguments: str) -> list[str]:
    """The command line of the shardmill that is installed beside this interpreter."""
    return [str(Path(sys.executable).with_name("shardmill")), *arguments]


def build_peer_command(script: str, *arguments: str) -> list[str]:
    """The command line of a script in `peers/`."""
    return [sys.executable, str(Path(__file__).with_name("peers") / script), *arguments]


def create_library_runs(kind: str, pattern: str, *goals: float) -> list[Run]:
    """`goals` are for Ray Data, LitData and Hugging Face datasets."""
    names = {"Ray Data": "ray", "LitData": "litdata", "Hugging Face datasets": "datasets"}
    _, script = build_peer_command("libraries.py")
    return [
        Run(name, [LIBRARY_PYTHON, script, module, kind, pattern, "{output}"], goal=goal)
        for (name, module), goal in zip(names.items(), goals, strict=True)
    ]


def scale_count(count: int, scale: float) -> int:
    return max(round(count * scale), 1)
