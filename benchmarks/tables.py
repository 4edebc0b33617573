"""Results as Markdown, for the terminal and for the docs."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks import goals
from benchmarks.goals import format_megabytes, format_ratio, format_seconds
from benchmarks.input_sizes import SMALL_INPUT_RUN
from benchmarks.job import Job
from benchmarks.results import JobResult

MeasuredJobs = Iterable[tuple[Job, JobResult]]


def format_job_table(job: Job, result: JobResult) -> str:
    """A row for each run, and then the further goals. A ratio is a run's time over the first's."""
    baseline_name, speeds = job.runs[0].name, goals.evaluate_speed_goals(job, result)
    baseline = result.get_median(baseline_name).seconds if baseline_name in result.repeats else None

    def format_timing(seconds: float) -> list[str]:
        return [format_seconds(seconds), format_ratio(seconds / baseline) if baseline else ""]

    rows = [["Run", "Time", "Ratio", "Goal", "Output", "Peak memory", "Values"]]
    for name in result.repeats:
        median = result.get_median(name)
        goal = speeds[name].summary if name in speeds else ""
        sizes = [format_megabytes(median.output_bytes), format_megabytes(median.peak_bytes)]
        values = "agree" if name in result.checked else ""
        rows.append([name, *format_timing(median.seconds), goal, *sizes, values])
    if result.floor_seconds is not None:
        rows.append(["codecs alone", *format_timing(result.floor_seconds), "", "", "", ""])
    bounds = (
        f"{goal.subject}: {goal.measured}; goal {goal.summary}."
        for goal in goals.evaluate_bounds(job, result)
    )
    return "\n\n".join([format_aligned_table(rows), *bounds])


def format_comparisons(measured: MeasuredJobs) -> str:
    """Each job's first run, and a row for each of its peers."""
    header = ["Job", "What", "shardmill", "Codecs", "Memory", "Baseline", "Time", "Ratio", "Size"]
    return _format_table(
        [header, *(row for job in measured for row in _list_comparison_rows(*job))]
    )


def _list_comparison_rows(job: Job, result: JobResult) -> Iterator[list[str]]:
    baseline = result.get_median(job.runs[0].name)
    floor = "" if result.floor_seconds is None else format_seconds(result.floor_seconds)
    job_cells = [
        f"`{job.name}`",
        job.title,
        format_seconds(baseline.seconds),
        floor,
        format_megabytes(baseline.peak_bytes),
    ]
    for run in (run for run in job.runs[1:] if run.name != SMALL_INPUT_RUN):
        peer = result.get_median(run.name)
        # Readers write only their totals.
        comparable = run.name in result.checked and peer.output_bytes > 1e6
        size = format_ratio(baseline.output_bytes / peer.output_bytes) if comparable else ""
        ratio = format_ratio(peer.seconds / baseline.seconds)
        yield [*job_cells, run.name, format_seconds(peer.seconds), ratio, size]
        job_cells = [""] * len(job_cells)


def format_memory_growth(measured: MeasuredJobs) -> str:
    """The jobs that also ran on a tenth of their input."""
    rows = [["Job", "What", "Peak memory", "On a tenth", "Ratio"]]
    for job, result in measured:
        if SMALL_INPUT_RUN in result.repeats:
            peaks = [result.get_median(r).peak_bytes for r in (job.runs[0].name, SMALL_INPUT_RUN)]
            ratio = format_ratio(peaks[0] / peaks[1])
            rows.append([f"`{job.name}`", job.title, *map(format_megabytes, peaks), ratio])
    return _format_table(rows)


def format_aligned_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return _format_table([list(map(str.ljust, row, widths)) for row in rows])


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["-" * len(cell) for cell in rows[0]], *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)
