"""Injects kills and I/O errors into every pipeline, and compares the output with a clean run."""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from shardmill.runners.beam_import import import_beam

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
import_beam(lean=True)

from tests.fault_injection.jobs import JOBS, PREPROCESS, Job  # noqa: E402
from tests.fault_injection.long_runs import LONG_RUNS  # noqa: E402
from tests.fault_injection.sandbox import JobSandbox  # noqa: E402
from tests.fault_injection.trials import TRIALS, Trial, kill_preprocess  # noqa: E402

_LONG_RUNS_NAME = "long-runs"
_QUICK_TRIALS = {
    "convert-append": ["kills", "read"],
    "convert-parquet-append": ["kills"],
    "scenes-overwrite": ["kills", "source"],
    "calorimeter": ["full"],
    "pose": ["worker"],
    "gqn": ["write"],
    "reshard": ["state"],
    "pyramid-overwrite": ["rename"],
}


class Campaign:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.fault_counts: Counter[str] = Counter()
        self.failure_count = 0

    @contextmanager
    def report_failures(self, label: str) -> Iterator[None]:
        try:
            yield
        except AssertionError as error:
            self.failure_count += 1
            print(f"FAILED {label}: {error}", flush=True)

    def run_trials(self, job: Job, trials: dict[str, tuple[Trial, int]]) -> None:
        with tempfile.TemporaryDirectory() as root, self.report_failures(job.name):
            sandbox = JobSandbox(Path(root).resolve(), job)
            for name, (trial, repeat_count) in trials.items():
                for trial_index in range(repeat_count):
                    sandbox.reset_output()
                    with self.report_failures(
                        label := f"{job.name}, {name} {trial_index}, seed {self.seed}"
                    ):
                        self.fault_counts.update(trial(sandbox, Random(label)))


def main() -> int:
    names = [*(job.name for job in JOBS), PREPROCESS.name, _LONG_RUNS_NAME]
    parser = argparse.ArgumentParser("python -m tests.fault_injection", description=__doc__)
    has_tft = importlib.util.find_spec("tensorflow_transform") is not None
    parser.add_argument(
        "jobs",
        nargs="*",
        default=[name for name in names if has_tft or name != PREPROCESS.name],
        help=f"of {', '.join(names)}; by default all, but preprocess only with tf.Transform",
    )
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--quick", action="store_true", help="one trial of each kind, and a few kills"
    )
    flags = parser.parse_args()
    if unknown := set(flags.jobs) - set(names):
        parser.error(f"there is no job '{min(unknown)}'")
    if PREPROCESS.name in flags.jobs and not has_tft:
        parser.error("preprocess needs tf.Transform: run it with .venv-tft/bin/python")
    pipelines = {f"beam_pipelines.{job.name.partition('-')[0]}" for job in JOBS}
    # Every attempt is a fork, and inherits these imports.
    for module in (*pipelines, "launcher.conversion", "transforms.convert", "input_formats.hdf5"):
        importlib.import_module(f"shardmill.{module}")

    campaign = Campaign(flags.seed)
    for job in JOBS:
        trials = {name: TRIALS[name] for name in flags.trials}
        if flags.quick:
            trials = {n: (trials[n][0], 1) for n in _QUICK_TRIALS.get(job.name, ()) if n in trials}
        if trials and job.name in flags.jobs:
            campaign.run_trials(job, trials)
    if PREPROCESS.name in flags.jobs and not flags.quick:
        campaign.run_trials(PREPROCESS, {"kills": (kill_preprocess, 1)})
    for case in LONG_RUNS if _LONG_RUNS_NAME in flags.jobs else ():
        with tempfile.TemporaryDirectory() as root, campaign.report_failures(case.__name__):
            case(Path(root).resolve())
    for fault, count in sorted(campaign.fault_counts.items()):
        print(f"{count:5} {fault}")
    print(f"{campaign.failure_count:5} failures")
    return bool(campaign.failure_count)


if __name__ == "__main__":
    sys.exit(main())
