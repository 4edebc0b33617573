"""`--preflight`: checks every file's header, converts a small sample, and forecasts the run."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import apache_beam as beam

from shardmill.console.progress import ProgressDisplay
from shardmill.console.summary import format_forecast
from shardmill.console.terminal import print_stdout
from shardmill.core.errors import ShardmillError
from shardmill.core.parallel import get_default_worker_count
from shardmill.core.task_context import Progress, TaskContext
from shardmill.engine.forecast import compute_forecast
from shardmill.engine.inventory import build_inventory
from shardmill.engine.match.partitioning import FileGroup, ScanTask
from shardmill.engine.run import Run
from shardmill.engine.startup import match_inputs
from shardmill.recipe import Recipe
from shardmill.recipe.compiler import compile_recipe
from shardmill.runners.runner import Runner
from shardmill.sources.base import Source
from shardmill.transforms.match import PartitionFiles
from shardmill.transforms.parallel_map import ParallelMap


def run_preflight(recipe: Recipe) -> None:
    """Runs on this machine, in a temporary directory. Raises if the real run is sure to fail."""
    worker_count, start_time = recipe.workers or get_default_worker_count(), time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        job = compile_recipe(recipe.updated(output=recipe.output or directory)).validate_inputs()
        outcome = match_inputs(job)
        if outcome is None:
            print_stdout(f"{recipe.output} is up to date: there would be nothing to do.")
            return
        run = replace(outcome.run, job=job.replace_options(output=directory))
        for name, content in outcome.initial_checkpoints.items():
            run.checkpoints.write(name, content)
        partitioner = partial(_partition_on_workers, run, worker_count)
        inventory = build_inventory(job, (run.source, outcome.file_groups), partitioner=partitioner)
        result = compute_forecast(run, inventory, worker_count, time.monotonic() - start_time)
    print_stdout("\n".join(format_forecast(result)))
    invalid_count, found_count = result.sample_counts.invalid.total(), result.sample_counts.found
    if invalid_count > job.run_options.get_max_invalid_count(found_count):
        raise ShardmillError(
            f"The run would fail: at least {invalid_count:,} of its samples cannot be used. "
            "Repair or remove those files, or raise --max_invalid."
        )
    if result.tried_all and not any(result.splits.values()) and run.baseline.is_empty:
        raise ShardmillError("The run would fail: there is no sample to write.")


def _partition_on_workers(
    run: Run, worker_count: int, source: Source, file_groups: Sequence[FileGroup]
) -> list[ScanTask]:
    def build_graph(pipeline: beam.Pipeline) -> None:
        runs = pipeline | "Run" >> beam.Create([run])
        tasks = pipeline | "FileGroups" >> beam.Create(file_groups) | PartitionFiles(runs, source)
        _ = tasks | "Save" >> ParallelMap(_save_task, beam.pvalue.AsSingleton(runs))

    progress = ProgressDisplay()
    progress.update_stage(Progress("match", total=sum(len(group.files) for group in file_groups)))
    os.makedirs(directory := run.checkpoints.get_path("tasks"))
    Runner([], worker_count).run_pipeline(build_graph, progress)
    return [run.checkpoints.load_value(f"tasks/{name}") for name in os.listdir(directory)]


def _save_task(task: ScanTask, context: TaskContext, run: Run) -> tuple[()]:
    run.checkpoints.save_value(f"tasks/{task.name}", task)
    context.report_progress("scan", sum(map(len, task.partitions)))
    return ()
