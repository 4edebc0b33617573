"""The CPU time that more cores cannot share: that of the launcher and of the one-task stages."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.job import Study, scale_count
from benchmarks.jobs.convert import write_rows, write_tiny_files
from benchmarks.measure import measure_command
from benchmarks.serial_time import load_cpu_seconds

_COPY_COUNTS = 4, 24
_PARTS = {
    "launcher": "launcher",
    "listing": "run_begin_task",
    "plan": "run_plan_task",
    "publish": "run_publish_task",
}
_CASES = [
    ("rows, 4 shards", "rows", "--sample row --num_shards 4"),
    ("rows, 1 shard", "rows", "--sample row --num_shards 1"),
    ("tiny files, 4 shards", "files", "--sample file --num_shards 4"),
]


def measure_serial_time(directory: Path, scale: float) -> Iterator[list[str]]:
    """Fits a line through two input sizes. Its slope gives the share of an infinitely long job."""
    for kind in "rows", "files":
        (directory / kind / "0").mkdir(parents=True)
    write_rows(directory / "rows/0/part.h5", scale_count(500_000, scale), 0)
    write_tiny_files(directory / "files/0/part", scale_count(1000, scale), 0)
    yield ["Job", "Part", "Fixed CPU time", "Share of the CPU time that grows with the input"]
    (small_count, large_count), parts = _COPY_COUNTS, [*_PARTS, "all serial parts"]
    for title, kind, flags in _CASES:
        small, large = (_measure_copies(directory / kind, n, flags) for n in _COPY_COUNTS)
        for part in parts:
            growth = large[part] - small[part]
            fixed = small[part] - growth * small_count / (large_count - small_count)
            share = growth / (large["total"] - small["total"])
            yield [title, part, f"{fixed:.2f} s", f"{share:.1%}"]


def _measure_copies(directory: Path, count: int, flags: str) -> Counter[str]:
    """Converts `count` copies of the subdirectory `0`."""
    inputs = [directory / str(index) for index in range(count)]
    for path in inputs:
        if not path.exists():
            shutil.copytree(inputs[0], path)
    output, log = directory / "output", directory / "seconds"
    command = [sys.executable, "-m", "benchmarks.serial_time", str(log), "convert", *flags.split()]
    paths = "--output", str(output), "--input", *map(str, inputs)
    measure_command([*command, "--workers", "2", *paths], output)
    seconds = load_cpu_seconds(log)
    shutil.rmtree(output)
    log.unlink()
    parts = {part: seconds[name] for part, name in _PARTS.items()}
    return Counter(parts | {"all serial parts": sum(parts.values()), "total": seconds["total"]})


JOBS = [
    Study("serial-time", "12 million rows, and 24,000 tiny files", measure_serial_time),
]
