"""Times shardmill and its peers as whole processes, and checks that their outputs are equal."""

import argparse
import compileall
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import cache, tables
from benchmarks.harness import run_job
from benchmarks.job import BenchmarkError, Job, Study
from benchmarks.jobs import JOBS, select_jobs
from benchmarks.results import BenchmarkResults, describe_hardware
from shardmill import storage

# Without these, Google's and Amazon's libraries probe the cloud metadata address.
_OFFLINE_ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GOOGLE_CLOUD_PROJECT": "test-project",
    "GOOGLE_APPLICATION_CREDENTIALS": f"{Path(__file__).parents[1]}/tests/dummy_credentials.json",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def main() -> int:
    os.environ.update(_OFFLINE_ENVIRONMENT, TF_CPP_MIN_LOG_LEVEL="3")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each run would compile its libraries again.
    flags = _parse_flags()
    _compile_checkout()
    results, failed_jobs = BenchmarkResults(hardware=describe_hardware(), scale=flags.scale), []
    print(f"{results.hardware}. Scale {flags.scale:g}, median of {flags.repeat}.", flush=True)
    for job in flags.jobs:
        start = time.monotonic()
        try:
            table = _run_benchmark(job, flags, results)
        except Exception as error:  # A failed job must not discard the results of the others.
            is_expected = isinstance(error, BenchmarkError)
            print(
                f"{job.name}: {error if is_expected else traceback.format_exc()}", file=sys.stderr
            )
            failed_jobs.append(job.name)
            continue
        print(f"{job.name}: done in {time.monotonic() - start:.0f} s", file=sys.stderr)
        if table:
            print(f"\n### {job.name}: {job.title}\n\n{table}\n", flush=True)
        if table and flags.json:
            storage.write_bytes(flags.json, results.model_dump_json(indent=2).encode())
    if failed_jobs:
        print(f"These jobs failed: {' '.join(failed_jobs)}", file=sys.stderr)
    return int(bool(failed_jobs))


def _compile_checkout() -> None:
    """pip compiles what it installs, such as the peers' libraries, but not an editable checkout."""
    for name in ("shardmill", "beam_pipelines", "transforms", "benchmarks"):
        compileall.compile_dir(Path(__file__).parents[1] / name, quiet=1)


def _run_benchmark(
    job: Job | Study, flags: argparse.Namespace, results: BenchmarkResults
) -> str | None:
    """Adds to `results`, and returns the table, if there was anything to measure."""
    if isinstance(job, Study):
        if flags.generate:
            return None
        with tempfile.TemporaryDirectory(prefix=f"{job.name}-") as temp_directory:
            results.studies[job.name] = list(job.measure_rows(Path(temp_directory), flags.scale))
        return tables.format_aligned_table(results.studies[job.name])
    runs = [run for run in job.runs if run.name.startswith(flags.only)]
    if not runs:
        print(f"{job.name}: no run's name starts with '{flags.only}'", file=sys.stderr)
        return None
    data = cache.generate_input(job.data, flags.scale, flags.data.absolute())
    print(f"{job.name}: the input is in {data}", file=sys.stderr)
    if flags.generate:
        return None
    results.jobs[job.name] = run_job(job, runs, data, flags.repeat)
    return tables.format_job_table(job, results.jobs[job.name])


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="jobs:\n" + "\n".join(f"  {job.name:22}{job.title}" for job in JOBS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "jobs",
        nargs="*",
        metavar="JOB",
        default=["*"],
        help="such as rows or 'wide-*'; by default, all",
    )
    add("--scale", type=float, default=1.0, metavar="F", help="multiplies the number of samples")
    add(
        "--data",
        type=Path,
        default=Path(tempfile.gettempdir(), "shardmill-benchmarks"),
        metavar="DIR",
        help="where generated inputs are kept (%(default)s)",
    )
    add("--repeat", type=int, default=1, metavar="N", help="reports the median of N runs")
    add("--json", type=os.path.abspath, metavar="FILE", help="saves every measurement, job by job")
    add(
        "--only",
        default="",
        metavar="NAME",
        help="only runs whose name has this prefix, such as shardmill",
    )
    add("--generate", action="store_true", help="generates the inputs without timing")
    flags = parser.parse_args()
    try:
        flags.jobs = select_jobs(flags.jobs)
    except BenchmarkError as error:
        parser.error(str(error))
    if flags.scale <= 0 or flags.repeat <= 0:
        parser.error("--scale and --repeat must be above zero.")
    return flags


if __name__ == "__main__":
    sys.exit(main())
