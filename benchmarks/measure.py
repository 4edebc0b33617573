"""Times one command, and monitors the memory of all its processes."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from benchmarks.job import BenchmarkError

_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    seconds: float
    output_bytes: int
    peak_bytes: int


def measure_command(command: Sequence[str], output: Path) -> Measurement:
    """Runs `command`, which writes into `output`, from start-up until its output is on the disk."""
    exit_event = threading.Event()
    with tempfile.TemporaryFile("w+", errors="replace") as log, ThreadPoolExecutor(1) as executor:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            peak = executor.submit(_monitor_peak_memory, psutil.Process(process.pid), exit_event)
            exit_code = process.wait()
            os.sync()
            seconds = time.perf_counter() - start
        finally:
            exit_event.set()
        if exit_code:
            log.seek(0)
            raise BenchmarkError(
                f"{' '.join(command)} exited with {exit_code}:\n{log.read()[-3000:]}"
            )
    size_bytes = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return Measurement(seconds, size_bytes, peak.result())


def _monitor_peak_memory(root: psutil.Process, exit_event: threading.Event) -> int:
    """The highest PSS of a process tree, which counts a page that processes share once.

    Reading PSS walks the page tables, which takes milliseconds and stalls the process. So it is
    read only when RSS, which is a counter, reaches a new maximum, and every three seconds for the
    copied pages that RSS does not show.
    """
    tree, highest_rss, peak = [root], 0, 0
    for poll_index in count():
        if exit_event.wait(_POLL_INTERVAL_SECONDS):
            break
        if poll_index % 5 == 0:
            with suppress(psutil.NoSuchProcess):
                tree = [root, *root.children(recursive=True)]
        rss = _sum_memory(tree, lambda process: process.memory_info().rss)
        if rss > 1.05 * highest_rss or poll_index % 30 == 0:
            highest_rss = max(highest_rss, rss)
            peak = max(peak, _sum_memory(tree, lambda process: process.memory_full_info().pss))
    return peak


def _sum_memory(tree: list[psutil.Process], get_size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in tree:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            total += get_size(process)
    return total
