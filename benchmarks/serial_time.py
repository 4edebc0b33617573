"""Runs a shardmill command, and saves the CPU time of the launcher and of each kind of task.

usage: python -m benchmarks.serial_time LOG COMMAND [FLAG]...
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from shardmill.launcher.command import run_module
from shardmill.runners import worker_process

_run_task = worker_process.run_task
_log_path: str


def run_timed_task(*arguments: Any) -> None:
    start = time.process_time()
    _run_task(*arguments)
    function = getattr(worker_process._state.function, "args", [None])[0]
    _append_entry(getattr(function, "__name__", "other"), time.process_time() - start)


def _append_entry(name: str, seconds: float) -> None:
    with open(_log_path, "a") as file:
        file.write(f"{name} {seconds}\n")


def load_cpu_seconds(path: Path) -> Counter[str]:
    """By task function, and under `launcher` and `total`."""
    seconds: Any = Counter()
    for name, value in map(str.split, path.read_text().splitlines()):
        seconds[name] += float(value)
    return Counter(seconds)


if __name__ == "__main__":
    _log_path, command, *flags = sys.argv[1:]
    worker_process.run_task = run_timed_task  # Forked workers inherit it.
    try:
        run_module(f"shardmill.beam_pipelines.{command}", flags)
    finally:
        _append_entry("launcher", time.process_time())
        _append_entry("total", sum(os.times()[:4]))
