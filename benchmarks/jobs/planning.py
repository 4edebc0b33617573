"""The cost to match, scan and plan very many files or rows, before any sample is read, and of a
very large shuffle."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.job import Study, scale_count
from benchmarks.measure import measure_command

_SPLIT = "split=train=0.8,test=0.2"
SHUFFLE_GIGABYTES = 10, 100, 1000, 10_000
CASES = [
    (10_000_000, 1000, []),
    (1_000_000, 1000, []),
    (1000, 1_000_000, []),
    (1000, 1_000_000, [_SPLIT, "shuffle=1"]),
]


def _measure_rows(temp_directory: Path, scale: float) -> Iterator[list[str]]:
    yield ["Files", "Samples", "Settings", "Time", "Peak memory", "Shuffled", "Work files"]
    for files, rows, keys in CASES:
        count, output = scale_count(files, scale), temp_directory / "output"
        arguments = [str(count), str(rows), str(output), *keys]
        run = measure_command([sys.executable, "-m", "benchmarks.simulation", *arguments], output)
        shuffled = json.loads((output / "figures.json").read_text())["shuffled"]
        shutil.rmtree(output)
        sizes = [f"{size / 1e6:,.0f} MB" for size in (run.peak_bytes, shuffled, run.output_bytes)]
        settings = ", ".join(key.partition("=")[0] for key in keys)
        yield [f"{count:,}", f"{count * rows:,}", settings, f"{run.seconds:.1f} s", *sizes]


def _measure_shuffles(temp_directory: Path, scale: float) -> Iterator[list[str]]:
    from benchmarks.shuffle_simulation import count_requests, create_mapping

    yield ["Input", "Merge rounds", "Reads", "Uploads", "All requests", "A GB", "Peak memory"]
    for gigabytes in (scale_count(size, scale) for size in SHUFFLE_GIGABYTES):
        size, output = gigabytes * 10**9, temp_directory / "output"
        command = [sys.executable, "-m", "benchmarks.shuffle_simulation", str(size), str(output)]
        peak_bytes, counts = measure_command(command, output).peak_bytes, count_requests(size)
        shutil.rmtree(output)
        totals = counts["reads"], counts["uploads"], counts.total(), counts.total() // gigabytes
        rounds, peak = len(create_mapping(size).strides) - 1, f"{peak_bytes / 1e6:,.0f} MB"
        yield [f"{gigabytes:,} GB", str(rounds), *(f"{total:,}" for total in totals), peak]


JOBS = [
    Study("planning", "a simulated ten million files, and a billion rows", _measure_rows),
    Study("shuffle-scale", "the requests and memory of a simulated shuffle", _measure_shuffles),
]
