"""Writes the tables of docs/benchmarks.md, and the README's chart, from saved results.

A table is between `<!-- measured: KIND JOB... -->` and `<!-- end -->`. KIND is `hardware`,
`comparisons` or `memory`, and a JOB may hold wildcards.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.job import BenchmarkError, Job
from benchmarks.jobs import JOBS, select_jobs
from benchmarks.results import BenchmarkResults, JobResult

_BLOCK = re.compile(r"(<!-- measured: (\w+) (.+?) -->\n)(?s:.*?)(<!-- end -->)")
_TABLES = {"comparisons": tables.format_comparisons, "memory": tables.format_memory_growth}


def merge_results(paths: Sequence[Path]) -> BenchmarkResults:
    """Of several results for a job, the last one is used."""
    saved = [BenchmarkResults.model_validate_json(path.read_bytes()) for path in paths]
    merged = BenchmarkResults(hardware=saved[0].hardware, scale=1)
    for path, results in zip(paths, saved, strict=True):
        if results.scale != 1:
            raise BenchmarkError(f"{path} is of --scale {results.scale:g}. The page states 1.")
        if results.hardware != merged.hardware:
            raise BenchmarkError(f"{path} is of {results.hardware}, not {merged.hardware}.")
        merged.jobs |= {
            name: result for name, result in results.jobs.items() if _has_all_runs(name, result)
        }
    return merged


def _has_all_runs(name: str, result: JobResult) -> bool:
    """A result of --only, or of an older definition of the job, lacks runs."""
    job = JOBS.get(name)
    return isinstance(job, Job) and {run.name for run in job.runs} <= result.repeats.keys()


def render_page(page: str, results: BenchmarkResults) -> str:
    def render_block(match: re.Match[str]) -> str:
        start, kind, patterns, end = match.groups()
        jobs = [job for job in select_jobs(patterns.split()) if isinstance(job, Job)]
        if kind == "hardware":
            text = _format_hardware(results.hardware, jobs, results.jobs)
        else:
            text = _TABLES[kind]((j, results.jobs[j.name]) for j in jobs if j.name in results.jobs)
        return f"{start}\n{text}\n\n{end}"

    return _BLOCK.sub(render_block, page)


def _format_hardware(hardware: str, jobs: Sequence[Job], results: Mapping[str, JobResult]) -> str:
    by_repeats: dict[int, list[str]] = {}
    for job in jobs:
        repeats = results[job.name].repeats[job.runs[0].name] if job.name in results else []
        by_repeats.setdefault(len(repeats), []).append(f"`{job.name}`")
    unmeasured = by_repeats.pop(0, [])
    lines = [f"Measured on {hardware}."]
    for position, count in enumerate(sorted(by_repeats, key=lambda n: -len(by_repeats[n]))):
        subject = f"Of {', '.join(by_repeats[count])}, it" if position else "A figure"
        lines.append(f"{subject} is {f'the median of {count} runs' if count > 1 else 'one run'}.")
    return "\n".join(
        [*lines, f"**Not measured:** {', '.join(unmeasured)}."] if unmeasured else lines
    )


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="from --json; a later one overrides")
    add("--docs", type=Path, default=Path(__file__).parents[1] / "docs", metavar="DIR")
    flags = parser.parse_args(argv)
    try:
        results = merge_results(flags.files)
        page = flags.docs / "benchmarks.md"
        text, svg = render_page(page.read_text(), results), chart.draw_chart(results.jobs)
    except (BenchmarkError, OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1
    page.write_text(text)
    (flags.docs / "images/benchmarks.svg").write_text(svg)
    print(render_page("<!-- measured: hardware * -->\n<!-- end -->", results).split("\n\n")[1])
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
