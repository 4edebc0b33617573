"""Runs one job: each of its runs in turn, then the output checks and the codec time."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.cache import install_libraries, warm_page_cache
from benchmarks.codec_time import measure_codec_seconds
from benchmarks.job import LIBRARY_PYTHON, Job, Run
from benchmarks.measure import Measurement, measure_command
from benchmarks.processes import run_in_processes
from benchmarks.results import JobResult


def run_job(job: Job, runs: Sequence[Run], data: Path, repeat: int) -> JobResult:
    """Times `runs`, which are some or all of the job's, on the generated directory `data`."""
    if any(LIBRARY_PYTHON in run.command for run in runs):
        install_libraries(data)
    with tempfile.TemporaryDirectory(prefix="output-", dir=data.parent) as temp_directory:
        outputs = {run.name: Path(temp_directory, run.name.replace(" ", "-")) for run in runs}
        repeats: dict[str, list[Measurement]] = {run.name: [] for run in runs}
        # Alternating the runs spreads variation in machine load over all of them.
        for run in [*runs] * repeat:
            measurement = _time_run(run, data, outputs[run.name])
            if job.excludes_imports:
                seconds = float((outputs[run.name] / "seconds").read_text())
                measurement = replace(measurement, seconds=seconds)
            repeats[run.name].append(measurement)
            print(f"{job.name}: {run.name} took {measurement.seconds:.2f} s", file=sys.stderr)

        baseline = outputs.get(job.runs[0].name)
        if baseline is None:
            return JobResult(repeats=repeats)
        checks = {
            run.name: partial(run.check, baseline, outputs[run.name]) for run in runs if run.check
        }
        # One process, so that TensorFlow is imported and the baseline is read only once.
        run_in_processes(checks.values(), processes=1)
        floor = None if job.codecs is None else measure_codec_seconds(job.codecs, data, baseline)
        return JobResult(repeats=repeats, checked=list(checks), floor_seconds=floor)


def _time_run(run: Run, data: Path, output: Path) -> Measurement:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    warm_page_cache(data)
    return measure_command(
        [argument.format(data=data, output=output) for argument in run.command], output
    )
