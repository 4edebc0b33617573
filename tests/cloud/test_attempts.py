"""Dataflow may run a bundle twice, and an attempt that it has given up on may go on running."""

import contextlib
import itertools
import shutil

import pytest

import shardmill
from shardmill import storage
from shardmill.engine.lease import attach_lease
from shardmill.engine.match.partitioning import partition_file_group
from shardmill.engine.plan.stage import make_plan
from shardmill.engine.publish.stage import publish_dataset
from shardmill.engine.scan.stage import Scanner
from shardmill.engine.startup import begin_run
from shardmill.engine.write.encoding import spill_records
from shardmill.engine.write.stage import ShardJob
from shardmill.recipe.compiler import compile_recipe
from tests.cloud import cases
from tests.cloud.cases import commands, contents, write_table

pytestmark = pytest.mark.slow


def read_files(directory):
    return {
        i.path[len(str(directory)) :]: storage.read_bytes(i.path)
        for i in storage.match_glob(str(directory))
    }


def test_repeated_bundles_give_the_same_dataset(tmp_path, on_disk):
    directories = {case: tmp_path / case.__name__ for case in cases.CASES}
    repeat_flags = ["--workers=2", "--direct_runner_bundle_repeat=1"]
    commands(
        [
            [*case(f"{directory}/in"), f"--output={directory}/out", *repeat_flags]
            for case, directory in directories.items()
        ]
    )
    for case, directory in directories.items():
        assert contents(directory / "out") == contents(on_disk(case)), case.__name__


def run_stages(job):
    """Runs the engine's stages without Beam. Yields the name of each step before running it."""
    yield "begin"
    if not (begun := begin_run(job)):
        return
    run, file_groups = begun
    scanned = []
    for task in (task for group in file_groups for task in partition_file_group(run.source, group)):
        yield "scan"
        scanned.append(Scanner(run, task, []).scan_task())
    yield "plan"
    plan, spill_results, checkpoint_names = make_plan(run, scanned, []), [], []
    for task in plan.spill_tasks:
        yield "stage"
        spill_results.append(spill_records(run, plan.write_spec, task))
    for shard in plan.shards:
        yield "write"
        checkpoint_names.append(ShardJob(run, plan.write_spec, shard, spill_results).write()[0])
    yield "publish"
    publish_dataset(run, plan.sample_counts, plan.write_spec, spill_results, checkpoint_names)


@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_stalled_attempt_does_not_corrupt_finished_job(tmp_path, monkeypatch, mode):
    """One attempt stalls before each of its file operations in turn, and later takes its step to the end."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    output, start = tmp_path / "out", tmp_path / "start"
    recipe = shardmill.Recipe(
        input=str(tmp_path / "in"), output=str(output), sample="row", shuffle=1, max_invalid="100%"
    )
    output.mkdir()
    for day in ("a", "b"):
        if day == "b" and mode != "new":
            list(
                run_stages(
                    compile_recipe(recipe.updated(num_shards=2) if mode == "overwrite" else recipe)
                )
            )
        write_table(tmp_path / f"in/{day}.h5", ord(day), rows=4)
        (tmp_path / f"in/{day}-bad.h5").write_text("no HDF5")
    job = attach_lease(compile_recipe(recipe if mode == "new" else recipe.updated(**{mode: True})))
    shutil.copytree(output, start)
    list(run_stages(job))
    expected, stalled_in, store = read_files(output), set(), storage._get_store

    for stall_at in itertools.count():
        shutil.rmtree(output)
        shutil.copytree(start, output)
        operations, overtaken = itertools.count(), []

        def get_store_or_stall(path, stall_at=stall_at, operations=operations, overtaken=overtaken):
            if not overtaken and path.startswith(str(output)) and next(operations) == stall_at:
                overtaken.append(True)
                list(run_stages(job))
            return store(path)

        monkeypatch.setattr(storage, "_get_store", get_store_or_stall)
        with contextlib.suppress(
            shardmill.ShardmillError, OSError
        ):  # The runner ignores an abandoned attempt.
            for name in run_stages(job):
                if overtaken:
                    break
                step = name
        monkeypatch.setattr(storage, "_get_store", store)
        if not overtaken:
            break
        stalled_in.add(step)
        assert read_files(output) == expected, f"{step}, operation {stall_at}"
        assert list(run_stages(job))[-1] == ("publish" if mode == "overwrite" else "begin")
        assert read_files(output) == expected, f"a retry after {step}, operation {stall_at}"
    assert stalled_in >= {"begin", "plan", "stage", "write", "publish"}
