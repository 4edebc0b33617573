"""Whole commands on a Flink cluster, compared with the same commands on the local runner."""

import contextlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

import shardmill
from benchmarks import stores
from clusters.flink import run_flink_cluster
from shardmill import storage
from tests.cloud import cases
from tests.cloud.cases import REPOSITORY, command, commands, contents, write_table
from tests.clusters.sockets import list_listening_hosts

pytestmark = pytest.mark.timeout(1200)

TFT_PYTHON = REPOSITORY / ".venv-tft/bin/python"
SHARD_UPLOAD = re.compile(rb"/shards/[^/.\"]+\"")
"""Matches the object name of an unpublished shard in the body of a request."""
APPEND_FLAGS = ["--sample=row", "--append", "--records_per_shard=75"]
LOST_WORKER_MESSAGE = "error: A worker was lost: "


@pytest.fixture(scope="module")
def store():
    with stores.run_store("gs") as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        storage._get_object_store.cache_clear()
        yield store
    storage._get_object_store.cache_clear()


@pytest.fixture
def bucket(store):
    return store.reset("test-bucket")


@pytest.fixture(scope="module")
def shared_cluster(store, tmp_path_factory):
    """Depends on `store`, whose endpoint the workers inherit."""
    with run_flink_cluster(tmp_path_factory.mktemp("flink")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.start_task_managers()
    return shared_cluster


@pytest.fixture(scope="module")
def local_outputs(tmp_path_factory):
    """Each case's dataset from the local runner, and under "append" that of `append_command`."""
    root = tmp_path_factory.mktemp("local")
    jobs = [
        [*case(f"{root}/in/{case.__name__}"), f"--output={root}/{case.__name__}", "--workers=1"]
        for case in cases.CASES
    ]
    commands([*jobs, [*prepare_append(f"{root}/in/append", f"{root}/append"), "--workers=1"]])
    return root


def prepare_append(input_directory, output):
    """Publishes one file, and returns the command that appends two more as eight shards."""
    recipe = shardmill.Recipe(input=f"{input_directory}/*.h5", output=output, sample="row")
    write_table(f"{input_directory}/0.h5", 0)
    shardmill.convert(recipe, records_per_shard=75, workers=1, progress=False)
    for seed in (1, 2):
        write_table(f"{input_directory}/{seed}.h5", seed)
    return ["convert", f"--input={input_directory}/*.h5", f"--output={output}", *APPEND_FLAGS]


def list_jobs(cluster):
    return sorted(cluster.fetch_json("/jobs/overview")["jobs"], key=lambda job: job["start-time"])


def list_active_task_managers(cluster, job, transform_name):
    """Returns the task managers on which a vertex that has `transform_name` received elements."""
    path = f"/jobs/{job['jid']}"
    return sorted(
        {
            subtask["taskmanager-id"]
            for vertex in cluster.fetch_json(path)["vertices"]
            if re.search(rf"MapPartition at [^>]*{transform_name}", vertex["name"])
            for subtask in cluster.fetch_json(f"{path}/vertices/{vertex['id']}")["subtasks"]
            if subtask["metrics"]["read-records"]
        }
    )


def assert_both_task_managers_wrote(cluster):
    writers = list_active_task_managers(cluster, list_jobs(cluster)[-1], "WriteBundles")
    assert len(writers) == 2
    assert writers == cluster.list_task_managers()


@contextlib.contextmanager
def watch_shard_uploads(store, interrupt=lambda: None):
    """Counts shard uploads. Calls `interrupt` at the third, and holds later ones until it returns.

    Each task manager writes four shards in turn, so then one shard is finished and neither of them is.
    """
    send_request, lock = store.send_request, threading.Lock()
    uploads = SimpleNamespace(count=0)

    def count_upload(method, path, body=b"", headers=None):
        if method == "POST" and SHARD_UPLOAD.search(body[:1000]):
            with lock:
                uploads.count += 1
                if uploads.count == 3:
                    uploads.interrupt_result = interrupt()
        return send_request(method, path, body, headers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "send_request", count_upload)
        yield uploads


@pytest.mark.parametrize("case", cases.CASES)
def test_pipeline_output_equals_local_output(cluster, bucket, local_outputs, case):
    command(*case(f"{bucket}/in"), f"--output={bucket}/out", *cluster.get_beam_flags())
    assert contents(f"{bucket}/out") == contents(local_outputs / case.__name__)
    assert_both_task_managers_wrote(cluster)


def test_all_processes_listen_on_loopback(cluster, store, bucket, local_outputs):
    argv = prepare_append(f"{bucket}/in", f"{bucket}/out")
    # The task managers' Fn API servers exist only during a job.
    with watch_shard_uploads(store, lambda: list_listening_hosts(os.getpid())) as uploads:
        command(*argv, *cluster.get_beam_flags())
    assert uploads.interrupt_result == {"127.0.0.1"}
    assert uploads.count == 8
    assert contents(f"{bucket}/out") == contents(local_outputs / "append")


def test_preprocess_output_equals_local_output(cluster, tmp_path):
    """On the shared disk, since TensorFlow cannot use the GCS emulator."""
    x = write_table(tmp_path / "in/a.h5", 0)
    recipe = shardmill.Recipe(input=tmp_path / "in", output=tmp_path / "raw", sample="row")
    shardmill.convert(recipe, num_shards=4, workers=1, progress=False)
    (tmp_path / "module.py").write_text(
        "import tensorflow_transform as tft\n"
        "def preprocessing_fn(inputs):\n"
        "    return {'x': inputs['x'] - tft.max(inputs['x']),\n"
        "            'y': tft.compute_and_apply_vocabulary(inputs['y'])}\n"
    )
    argv = ["preprocess", f"--input={tmp_path}/raw", f"--module_file={tmp_path}/module.py"]
    shards = {}
    for name, flags in {"local": [], "flink": cluster.get_beam_flags(TFT_PYTHON)}.items():
        output = tmp_path / name
        program = [TFT_PYTHON, "-m", "shardmill"]
        command(*argv, f"--output={output}", "--num_shards=2", *flags, program=program)
        shards[name] = {path.name: path.read_bytes() for path in output.glob("*.tfrecord*")}
    assert len(shards["flink"]) == 2
    assert shards["flink"] == shards["local"]
    actual = [sample["x"].tolist() for sample in shardmill.open(tmp_path / "flink")]
    assert actual == (x - x.max()).tolist()
    assert len(list_active_task_managers(cluster, list_jobs(cluster)[-2], "Read")) == 2
    assert_both_task_managers_wrote(cluster)


def test_workers_import_staged_wheel_and_report_step_error(cluster, tmp_path):
    write_table(tmp_path / "a.h5", 0)
    (tmp_path / "helper.py").write_text(
        "import shardmill\n"
        "def report_location(sample):\n"
        "    raise shardmill.ShardmillError(f'imported {shardmill.__file__} and {__file__}')\n"
    )
    (tmp_path / "recipe.py").write_text(
        "import helper, shardmill\n"
        "recipe = shardmill.Recipe(sample='row', steps=[shardmill.Map(helper.report_location)])\n"
    )
    paths = f"--recipe={tmp_path}/recipe.py", f"--input={tmp_path}/a.h5", f"--output={tmp_path}/out"
    stderr = command("convert", *paths, *cluster.get_beam_flags(), code=1).stderr
    staged = rf"{re.escape(str(cluster.directory))}/task-manager-\d+/staged-\w+"
    assert re.search(rf"imported {staged}/shardmill/__init__.py and {staged}/helper.py", stderr)
    assert "Traceback" not in stderr
    assert "ERROR:root" not in stderr


@pytest.mark.parametrize("lost_process", ["task manager", "SDK worker"])
def test_rerun_completes_job_after_worker_loss(cluster, store, bucket, local_outputs, lost_process):
    argv = [*prepare_append(f"{bucket}/in", f"{bucket}/out"), *cluster.get_beam_flags()]
    manifest = storage.read_bytes(f"{bucket}/out/manifest.json")
    name = cluster.list_task_managers()[0]

    def kill_worker():
        if lost_process == "task manager":
            cluster.kill_process(name)
            return
        for child in psutil.Process(cluster.processes[name].pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # The idle worker of an earlier job.
                if any(argument.endswith("sdk_worker.py") for argument in child.cmdline()):
                    child.kill()

    with watch_shard_uploads(store, kill_worker):
        stderr = command(*argv, code=1).stderr
    assert LOST_WORKER_MESSAGE in stderr
    assert "Traceback" not in stderr
    assert storage.read_bytes(f"{bucket}/out/manifest.json") == manifest
    assert sum(1 for _ in shardmill.open(f"{bucket}/out")) == 300

    cluster.start_task_managers()
    with watch_shard_uploads(store) as uploads:
        command(*argv)
    assert uploads.count < 8
    assert contents(f"{bucket}/out") == contents(local_outputs / "append")


def test_flink_restart_completes_job_after_task_manager_loss(
    store, bucket, local_outputs, tmp_path
):
    argv = prepare_append(f"{bucket}/in", f"{bucket}/out")
    # Restarts fail until the replacement has registered.
    with run_flink_cluster(tmp_path, restart_count=200) as cluster, ThreadPoolExecutor() as threads:

        def replace_task_manager():
            cluster.kill_process(cluster.list_task_managers()[0])
            return threads.submit(cluster.start_task_managers)

        with watch_shard_uploads(store, replace_task_manager) as uploads:
            command(*argv, *cluster.get_beam_flags())
        uploads.interrupt_result.result()
        assert_both_task_managers_wrote(cluster)
    assert contents(f"{bucket}/out") == contents(local_outputs / "append")


def test_unreachable_cluster_prints_one_error(bucket, tmp_path):
    argv = prepare_append(f"{bucket}/in", f"{bucket}/out")
    published = contents(f"{bucket}/out")
    with run_flink_cluster(tmp_path, task_manager_count=1) as cluster:
        argv += cluster.get_beam_flags()
        cluster.kill_process("task-manager-1")
        cluster.kill_process("job-manager")
        stderr = command(*argv, code=1).stderr
    assert "error: The job server could not submit the job to the cluster." in stderr
    assert "Traceback" not in stderr
    stderr = command(*argv, "--job_server_timeout=1", code=1).stderr
    assert stderr.startswith("error: No Beam job server responded at --job_endpoint 127.0.0.1:")
    assert contents(f"{bucket}/out") == published
