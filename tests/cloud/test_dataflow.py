import json
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import storage
from tests.cloud import cases
from tests.cloud.cases import command, commands, contents, write_table
from tests.cloud.fake_dataflow import DATAFLOW, JOB_ID, staged

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scheme", ["gs"])]

RECIPE = """
import shardmill
import scaling

def late(sample):
    from tools.offsets import OFFSET
    return {"x": sample["x"] + OFFSET}

recipe = shardmill.Recipe(
    sample="row", features="x", steps=[shardmill.Map(scaling.double), shardmill.Map(late)]
)
"""
PROJECT = {
    "recipe.py": RECIPE,
    "scaling.py": "from factors import TWO\ndef double(sample): return {'x': sample['x'] * TWO}",
    "factors.py": "TWO = 2",
    "tools/__init__.py": "",
    "tools/offsets.py": "OFFSET = 1",
    "secrets_of_mine.py": "TOKEN = 'not for the bucket'",
}


class Worker:
    """A new venv, in which shardmill can only come from a staged wheel. It borrows our libraries."""

    def __init__(self, directory):
        venv.create(directory, symlinks=True)
        self.directory, self.python = directory, str(directory / "bin/python")
        (site,) = directory.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        command("import shardmill", program=[self.python, "-c"], code=1, cwd=directory)

    def install(self, job):
        url = staged(job, ".whl")
        self.wheel = self.directory / url.rpartition("/")[2]
        self.wheel.write_bytes(storage.read_bytes(url))
        # The two steps of Beam's container. The second holds the requirements against the libraries.
        for flags in (["--force-reinstall", "--no-deps"], []):
            pip = [self.python, "-m", "pip", "install", "--no-index", "--no-compile", "--isolated"]
            command(*flags, self.wheel, program=pip, cwd=self.directory)

    def run(self, job):
        script = Path(__file__).with_name("run_staged.py").read_text()
        graph = storage.read_bytes(staged(job, "pipeline.pb"))
        result = subprocess.run(
            [self.python, "-E", "-c", script], input=graph, capture_output=True, cwd=self.directory
        )
        self.counters = json.loads(result.stdout or "{}")
        return result.stderr.decode() if result.returncode else None

    def install_and_run(self, job):
        self.install(job)
        return self.run(job)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    return Worker(tmp_path_factory.mktemp("worker"))


def test_every_dry_run_passes_offline_and_writes_nothing(bucket, store):
    flags = [f"--output={bucket}/out", *DATAFLOW, "--dry_run=true"]
    jobs = [[*case(f"{bucket}/{case.__name__}"), *flags] for case in cases.CASES]
    store.requests.clear()
    lines = commands(jobs).stderr.splitlines()
    assert [line.endswith("nothing was submitted.") for line in lines] == [True] * len(jobs)
    assert {request.method for request in store.requests} <= {"GET"}


def test_job_runs_from_staged_files_only(bucket, dataflow, worker, tmp_path):
    for name, text in PROJECT.items():
        storage.write_bytes(f"{tmp_path}/{name}", text.encode())
    x = write_table(f"{bucket}/in/a.h5", 0)
    dataflow.work = worker.install_and_run
    argv = ["--input", f"{bucket}/in", "--output", f"{bucket}/out", *dataflow.flags]
    result = command("convert", "--recipe", tmp_path / "recipe.py", *argv)
    assert f"Created job with id: [{JOB_ID}]\n" in result.stderr
    assert f"Wrote {bucket}/out" in result.stdout
    assert np.array_equal([sample["x"] for sample in shardmill.open(f"{bucket}/out")], x * 2 + 1)
    assert worker.counters == {"found": 300, "written": 300, "shards": 1}
    user_files = {
        name for name in zipfile.ZipFile(worker.wheel).namelist() if "shardmill" not in name
    }
    assert user_files == PROJECT.keys() - {"recipe.py", "secrets_of_mine.py"}


def test_wheel_install_can_submit(bucket, dataflow, worker, on_disk, tmp_path):
    dataflow.work = worker.install
    argv = [*cases.scenes(f"{bucket}/in"), "--output", f"{bucket}/out"]
    result = command(*argv, *dataflow.flags, "--no_wait_until_finish")
    assert (result.stdout, dataflow.polls) == ("", 0)
    dataflow.work = Worker(tmp_path / "second").install_and_run
    command(*argv, *dataflow.flags, program=[worker.python, "-m", "shardmill"], cwd=tmp_path)
    assert contents(f"{bucket}/out") == contents(on_disk(cases.scenes))


def test_failed_job_reports_worker_error(bucket, dataflow, worker, monkeypatch, capfd):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Beam asks every five seconds.
    write_table(f"{bucket}/in/a.h5", 0)
    storage.write_bytes(f"{bucket}/in/b.h5", b"no HDF5")
    dataflow.work = worker.install_and_run
    message = r"(?s)^DataflowRunner reports that the job failed: .*b\.h5.*--max_invalid"
    with pytest.raises(shardmill.ShardmillError, match=message) as failed:
        submit(dataflow, bucket, sample="row")
    assert "Traceback" not in str(failed.value) + capfd.readouterr().err
    assert not storage.file_exists(f"{bucket}/out/manifest.json")


def submit(dataflow, bucket, *beam_flags, **keys):
    recipe = shardmill.Recipe(input=f"{bucket}/in/*.h5", output=f"{bucket}/out", **keys)
    return shardmill.convert(recipe, beam_options=[*dataflow.flags, *beam_flags])


def test_request_size_is_independent_of_file_count(bucket, store, dataflow):
    sizes, names = [], set()
    for count in (1, 200):
        for index in range(count):
            store.send_request("PUT", f"/test-bucket/in/{index}.h5", b"x")
        store.requests.clear()
        assert submit(dataflow, bucket, "--no_wait_until_finish") is None
        assert not any("prefix=in" in request.path for request in store.requests)
        job = json.loads(dataflow.submitted[-1])
        sizes.append(
            [len(dataflow.submitted[-1]), storage.stat_file(staged(job, "pipeline.pb")).size]
        )
        names.add(job["name"])
    np.testing.assert_allclose(sizes[0], sizes[1], atol=100)  # Time stamps vary in length.
    assert len(names) == 1


def test_a_missing_bucket_stops_the_submission(bucket, dataflow):
    with pytest.raises(shardmill.ShardmillError, match="There is no bucket gs://other"):
        submit(dataflow, bucket, "--temp_location=gs://other/tmp")
    with pytest.raises(shardmill.ShardmillError, match="There is no bucket gs://other"):
        submit(dataflow, "gs://other")
    assert not dataflow.submitted


def test_denied_submission_reports_api_error(bucket, dataflow, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Beam tries four times.
    dataflow.refusal = "The Dataflow API is disabled."
    with pytest.raises(shardmill.ShardmillError, match=r"did not take the job.*API is disabled"):
        submit(dataflow, bucket)


def test_duplicate_job_name_reports_running_job(bucket, dataflow):
    dataflow.overrides = {"clientRequestId": "that of the first job"}
    with pytest.raises(shardmill.ShardmillError, match=r"The job shardmill-\w+ is still running"):
        submit(dataflow, bucket)


@pytest.mark.filterwarnings("ignore:Exception in thread")  # The one on which Beam polls.
def test_polling_error_is_not_reported_as_job_failure(bucket, dataflow, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    dataflow.overrides = {"currentState": "JOB_STATE_RUNNING"}
    dataflow.work = lambda job: setattr(dataflow, "refusal", "The session has expired.")
    with pytest.raises(shardmill.ShardmillError, match=r"^Lost touch.*may still be running"):
        submit(dataflow, bucket)


def test_a_dry_run_can_be_turned_off(bucket, dataflow):
    submit(dataflow, bucket, "--dry_run=False", "--no_wait_until_finish")
    (job,) = map(json.loads, dataflow.submitted)
    assert job["name"] == cases.job_name(f"{bucket}/out")


def test_local_mean_file_is_rejected(bucket, dataflow, on_disk):
    mean = on_disk(cases.scenes) / "color_normal_mean.hdf5"
    argv = ["--input", f"{bucket}/in", "--output", f"{bucket}/out", *dataflow.flags]
    failed = command("scenes", *argv, "--mean", mean, code=2)
    assert f"--mean {mean}" in failed.stderr


def test_another_runner_passes_through(bucket):
    write_table(f"{bucket}/in/a.h5", 0)
    recipe = shardmill.Recipe(input=f"{bucket}/in", output=f"{bucket}/out", sample="row")
    runner = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
    assert shardmill.convert(recipe, beam_options=[runner]).manifest.written == 300
