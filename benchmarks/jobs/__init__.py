"""The registry of all jobs, with one module for each category."""

from collections.abc import Iterable
from fnmatch import filter as filter_names

from benchmarks.job import BenchmarkError, Job, Study
from benchmarks.jobs import (
    convert,
    copying,
    formats,
    parquet,
    planning,
    reading,
    remote,
    scaling,
    scenes,
    scripts,
    serial,
    start_up,
    wide,
)

_MODULES = (
    scenes,
    convert,
    formats,
    scripts,
    copying,
    reading,
    parquet,
    wide,
    start_up,
    scaling,
    serial,
    remote,
    planning,
)
JOBS: dict[str, Job | Study] = {job.name: job for module in _MODULES for job in module.JOBS}


def select_jobs(patterns: Iterable[str]) -> list[Job | Study]:
    """The jobs with these names, which may hold wildcards, once each."""
    names = []
    for pattern in patterns:
        if not (matches := filter_names(JOBS, pattern)):
            raise BenchmarkError(f"There is no job '{pattern}'. The jobs are: {', '.join(JOBS)}.")
        names += matches
    return [JOBS[name] for name in dict.fromkeys(names)]
