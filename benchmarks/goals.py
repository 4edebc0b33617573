"""Evaluates a job's result against its goals."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.job import Bound, Job
from benchmarks.results import JobResult

_METRIC_TITLES = {"seconds": "Time", "output_bytes": "Output size", "peak_bytes": "Peak memory"}


class GoalResult(NamedTuple):
    subject: str
    measured: str
    goal: str
    is_met: bool

    @property
    def summary(self) -> str:
        return f"{self.goal}, {'met' if self.is_met else '**missed**'}"


def evaluate_speed_goals(job: Job, result: JobResult) -> dict[str, GoalResult]:
    """Keyed by the name of each run that has a speed `goal`."""
    baseline_name, goal_results = job.runs[0].name, {}
    for run in job.runs:
        if run.goal and {baseline_name, run.name} <= result.repeats.keys():
            ratio = result.get_median(run.name).seconds / result.get_median(baseline_name).seconds
            subject = f"Speed over that of '{run.name}'"
            goal_results[run.name] = GoalResult(
                subject, format_ratio(ratio), f"{run.goal:g}x", ratio >= run.goal
            )
    return goal_results


def evaluate_bounds(job: Job, result: JobResult) -> Iterator[GoalResult]:
    for bound in job.bounds:
        if not {bound.run, bound.divided_by, bound.minus} <= {None, *result.repeats}:
            continue
        value = _get_metric(bound, bound.run, result)
        subject = f"{_METRIC_TITLES[bound.metric]} of '{bound.run}'"
        format_value = format_seconds if bound.metric == "seconds" else format_megabytes
        if other := bound.divided_by or bound.minus:
            base = _get_metric(bound, other, result)
            relation = "over" if bound.divided_by else "less"
            subject += (
                f", {format_value(value)}, {relation} that of '{other}', {format_value(base)}"
            )
            if bound.divided_by:
                value, format_value = value / base, format_ratio
            else:
                value -= base
        yield GoalResult(
            subject,
            format_value(value),
            f"at most {format_value(bound.limit)}",
            value <= bound.limit,
        )


def _get_metric(bound: Bound, run: str, result: JobResult) -> float:
    return float(getattr(result.get_median(run), bound.metric))


def format_seconds(value: float) -> str:
    return f"{value:.2f} s"


def format_megabytes(value: float) -> str:
    return f"{value / 1e6:,.0f} MB"


def format_ratio(value: float) -> str:
    return f"{value:.2f}x"
