"""Runs the real graph up to the shard plans, over a bucket and files that are simulated.

usage: python -m benchmarks.simulation FILES ROWS_PER_FILE OUTPUT [RECIPE_KEY=VALUE]...
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from shardmill import storage
from shardmill.core.batch import InputFile, SourceLocation
from shardmill.core.features import Field
from shardmill.core.tuning import TUNING
from shardmill.recipe import Recipe
from shardmill.sources.base import BaseSource, FileRange, Partition, SourceLog
from shardmill.storage.objects import Entry, ObjectStore

FIELDS = {"x": Field("float32", (28,)), "label": Field("int64", ())}
ROW_BYTES = 28 * 4 + 8


class SimulatedBucket:
    """An object store client that supports only listing."""

    def __init__(self, files: int) -> None:
        self._files = files

    def get_status(self, error: Exception) -> int | None:
        return 404 if isinstance(error, KeyError) else None

    def stat_object(self, bucket: str, key: str) -> NoReturn:
        raise KeyError(key)

    def list_page(
        self, bucket: str, prefix: str, deep: bool, size: int, token: str | None
    ) -> tuple[list[Entry], str | None]:
        indices = range(int(token or 0), self._files)[: size if prefix == "raw/" else 0]
        entries = [Entry(f"raw/day{n // 1000:04d}/run{n:07d}.h5", 1 << 20, str(n)) for n in indices]
        return entries, str(indices.stop) if indices and indices.stop < self._files else None


class TableSource(BaseSource, frozen=True):
    """Each file is a table of `rows` rows, or one sample if that is 1."""

    rows: int

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        locations, step = (SourceLocation(file),), TUNING.partition_bytes // ROW_BYTES
        for start in range(0, self.rows, step):
            rows = range(self.rows)[start : start + step]
            yield Partition(
                locations, rows if self.rows > 1 else None, FIELDS, len(rows) * ROW_BYTES
            )

    def read(
        self, partition: Partition, sample_indices: Any, features: Collection[str]
    ) -> NoReturn:
        raise AssertionError("Planning reads no sample.")


def main(files: str, rows: str, output: str, *keys: str) -> None:
    from shardmill.runners.runner import Runner  # isort: skip
    from shardmill.console.progress import ProgressDisplay
    from shardmill.recipe.compiler import compile_recipe
    from shardmill.runners import worker_process
    from shardmill.transforms.match import MatchFiles
    from shardmill.transforms.plan import PlanShards
    from shardmill.transforms.scan import ScanPartitions

    store = ObjectStore(SimulatedBucket(int(files)))
    storage._get_object_store = lambda scheme: store
    settings = dict(key.split("=", 1) for key in keys)
    source = TableSource(rows=int(rows))
    job = compile_recipe(
        Recipe(input="gs://simulated/raw", output=output, source=source, **settings)
    )
    metrics, read_value = Counter[str](), worker_process.read_value

    def count_result_bytes(buffer: Any, offset: int) -> Any:
        """On a remote runner, each task's result goes into a GroupByKey or a side input."""
        result = read_value(buffer, offset)
        metrics["shuffled"] += os.lseek(buffer.fileno(), 0, os.SEEK_CUR) - offset
        return result

    def build_graph(pipeline: Any) -> None:
        run, tasks = pipeline | MatchFiles(job)
        run | PlanShards(tasks | ScanPartitions(job, run))

    worker_process.read_value = count_result_bytes
    progress = ProgressDisplay(silent=True)
    Runner([], workers=2).run_pipeline(build_graph, progress)
    assert progress._total["write"] == int(files) * int(rows)
    Path(output, "figures.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    from benchmarks import simulation  # Under its own name, so that its classes pickle by name.

    simulation.main(*sys.argv[1:])
