"""The schema of a saved results file."""

import platform
from importlib.metadata import version
from pathlib import Path

import psutil
import pydantic

from benchmarks.measure import Measurement
from shardmill.core.parallel import count_usable_cores


class JobResult(pydantic.BaseModel, frozen=True):
    repeats: dict[str, list[Measurement]]
    """By the name of the run."""
    checked: list[str] = []
    """The runs whose output was compared with that of the first, and was equal."""
    floor_seconds: float | None = None

    def get_median(self, run: str) -> Measurement:
        """The repeat with the middle time; of two, the slower."""
        by_time = sorted(self.repeats[run], key=lambda measurement: measurement.seconds)
        return by_time[len(by_time) // 2]


class BenchmarkResults(pydantic.BaseModel):
    hardware: str
    scale: float
    jobs: dict[str, JobResult] = {}
    studies: dict[str, list[list[str]]] = {}


def describe_hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{count_usable_cores()} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, Beam {version('apache-beam')}, "
        f"TensorFlow {version('tensorflow')}"
    )
