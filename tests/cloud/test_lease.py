"""An output has one writer, on a disk and in a bucket."""

import contextlib
import errno
import fcntl
import os
import re
import socket
import subprocess
import sys
import threading

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardmill
from shardmill import storage, transforms
from shardmill.engine import lease
from shardmill.engine.lease import Lease, attach_lease
from shardmill.engine.match.partitioning import partition_file_group
from shardmill.engine.startup import begin_run
from shardmill.recipe.compiler import compile_recipe
from shardmill.runners import tasks
from shardmill.runners.output_lock import supervise_lease
from shardmill.storage import conditional
from shardmill.storage.base import ConflictError
from tests.cloud.cases import write_table
from tests.cloud.races import run_race
from tests.cloud.test_attempts import run_stages

pytestmark = pytest.mark.slow


@pytest.fixture(params=["disk", "gs", "s3"])
def scheme(request):
    return request.param


@pytest.fixture
def output(scheme, request, tmp_path):
    return f"{tmp_path if scheme == 'disk' else request.getfixturevalue('bucket')}/out"


@pytest.fixture
def recipe(output, tmp_path):
    write_table(tmp_path / "in/a.h5", 0, rows=4)
    return shardmill.Recipe(input=str(tmp_path / "in"), output=output, sample="row", workers=1)


def run_own_pipeline(recipe):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | transforms.Convert(recipe)


def test_conditional_request_needs_the_current_version(output):
    path = f"{output}/a"
    conditional.replace_file(path, None, b"one")
    first = conditional.get_version(path)
    conditional.replace_file(path, first, b"three")
    for version, data in [(None, b"x"), (first, b"x"), (first, None)]:
        with pytest.raises(ConflictError):
            conditional.replace_file(path, version, data)
    assert storage.read_bytes(path) == b"three"
    conditional.replace_file(path, conditional.get_version(path), None)
    with pytest.raises(ConflictError):
        conditional.replace_file(path, first, b"x")
    assert conditional.get_version(path) is None


def test_held_lease_is_refused_until_it_expires(recipe, output):
    (other := Lease(output, host="elsewhere", pid=7)).acquire()
    message = "Another run is writing to .* process 7 on elsewhere"
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.convert(recipe, progress=False)
    with pytest.raises(Exception, match=message):
        run_own_pipeline(recipe)
    other.expire()
    run_own_pipeline(recipe)
    assert len(shardmill.open(output)) == 4
    assert not list(storage.match_glob(f"{output}/.shardmill"))


def test_lease_of_a_dead_process_is_taken_over(output):
    script = "import sys; from shardmill.engine.lease import Lease; Lease(sys.argv[1]).acquire()"
    subprocess.run([sys.executable, "-c", script, output], check=True)
    (successor := Lease(output)).acquire()
    assert successor.read_state().holder_id == successor.holder_id


def test_rerun_of_a_failed_pipeline_does_not_wait(recipe, tmp_path):
    (tmp_path / "in/b.h5").write_text("no HDF5")
    with pytest.raises(Exception, match="max_invalid"):
        run_own_pipeline(recipe)
    run_own_pipeline(recipe.updated(max_invalid=1))
    assert len(shardmill.open(recipe.output)) == 4


def test_job_that_lost_its_lease_cannot_commit(recipe, output):
    job = attach_lease(compile_recipe(recipe))
    stages = run_stages(job)
    while next(stages) != "publish":
        pass
    job.lease.expire()
    Lease(output).acquire()
    with pytest.raises(shardmill.ShardmillError, match="has taken over"):
        next(stages)
    assert not list(storage.match_glob(output))


@pytest.mark.parametrize("scheme", ["disk"])
def test_long_task_renews_the_lease(output, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.001)
    (holder := Lease(output)).acquire()
    with holder.guard_task():
        expires_at = holder.read_state().expires_at
        while holder.read_state().expires_at == expires_at:
            threading.Event().wait(0.001)
    assert holder.read_state().expires_at > expires_at


@pytest.mark.parametrize("scheme", ["disk"])
def test_killed_run_of_another_container_blocks_nothing(recipe, output):
    (dead := Lease(output, host=f"not-{socket.gethostname()}")).acquire()
    storage.write_bytes(dead.get_work_path("lock"), dead.holder_id.encode())
    assert shardmill.convert(recipe, progress=False).manifest.written == 4


@pytest.mark.parametrize("scheme", ["disk"])
def test_refused_run_keeps_partial_files_of_the_lease_holder(recipe, output):
    (holder := Lease(output, host="elsewhere")).acquire()
    with storage.create_file(path := holder.get_work_path("runs/shard")) as file:
        file.write(b"records")
        with pytest.raises(shardmill.ShardmillError, match="Another run is writing"):
            shardmill.convert(recipe, progress=False)
    assert storage.read_bytes(path) == b"records"


@pytest.mark.parametrize("scheme", ["disk"])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_launcher_exit_keeps_partial_files_of_its_remote_job(output, is_interrupted):
    holder = Lease(output, host="elsewhere")
    with (
        contextlib.ExitStack() as worker,
        contextlib.suppress(KeyboardInterrupt),
        supervise_lease(holder, is_local_job=False),
    ):
        holder.acquire()
        path = holder.get_work_path("runs/shard")
        worker.enter_context(storage.create_file(path)).write(b"records")
        if is_interrupted:
            raise KeyboardInterrupt
    assert storage.read_bytes(path) == b"records"


@pytest.mark.parametrize("scheme", ["disk"])
def test_second_run_is_refused_without_flock(recipe, output, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with supervise_lease(holder := Lease(output), is_local_job=True):
        holder.acquire()
        with pytest.raises(shardmill.ShardmillError, match="Another run is writing"):
            shardmill.convert(recipe, progress=False)
        assert holder.read_state().holder_id == holder.holder_id


@pytest.mark.parametrize("scheme", ["disk"])
def test_survey_task_renews_the_lease(recipe):
    run, groups = begin_run(compile_recipe(recipe))
    [task] = partition_file_group(run.source, groups[0])
    run.lease.expire()
    tasks.run_survey_task(task, None, [run], [])
    assert run.lease.read_state().is_active()


@pytest.mark.parametrize("scheme", ["disk"])
def test_pending_commit_names_its_missing_shard(recipe, output, tmp_path, monkeypatch):
    rename_file = storage.rename_file

    def rename_and_fail(source, target):
        rename_file(source, target)
        if ".tfrecord" in os.path.basename(target):
            raise shardmill.ShardmillError("injected")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "rename_file", rename_and_fail)
        with pytest.raises(shardmill.ShardmillError, match="injected"):
            shardmill.convert(recipe, progress=False)
    [shard] = storage.match_below(output, "*.tfrecord*")
    os.rename(shard.path, tmp_path / "moved")
    with pytest.raises(shardmill.ShardmillError, match=f"both {re.escape(shard.path)} .* Restore"):
        shardmill.convert(recipe, progress=False)
    os.rename(tmp_path / "moved", shard.path)
    assert shardmill.convert(recipe, progress=False).manifest.written == 4


@pytest.mark.parametrize("scheme", ["gs", "s3"])
@pytest.mark.parametrize("seed", range(3))
def test_race_loses_no_published_record(store, tmp_path, seed):
    assert run_race(store, tmp_path, seed) > 0
