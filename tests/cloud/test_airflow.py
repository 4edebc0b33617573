"""The DAG, in a real Airflow on SQLite."""

import json
import sys

import h5py
import pytest

import shardmill
from shardmill import storage
from tests.cloud.cases import REPOSITORY, command, job_name, write_table
from tests.cloud.fake_dataflow import JOB_ID

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scheme", ["gs"])]

AIRFLOW = REPOSITORY / ".venv-airflow/bin"
DAG = REPOSITORY / "dataflow/shardmill_dag.py"
EXECUTE_TASK = """
import json, runpy, sys
from unittest import mock
from airflow.providers.apache.beam.operators import beam

task = runpy.run_path(sys.argv[1])["convert"]
task.pipeline_options |= json.loads(sys.argv[2])
build_name = beam.DataflowHook.build_dataflow_job_name
with mock.patch.object(beam, "DataflowHook") as hook, mock.patch.object(beam, "DataflowJobLink"):
    hook.build_dataflow_job_name = build_name
    # Another day's job is running under the name that every job on this output has.
    running = {task.pipeline_options.get("job_name"): "another-job"}
    hook().get_job_id_of_running_job = lambda job_name, **_: running.get(job_name)
    task.execute({"ti": mock.Mock()})
    print(hook().wait_for_done.call_args.kwargs["job_id"] if task.is_dataflow else "")
"""


@pytest.fixture
def settings(bucket, tmp_path):
    if not (AIRFLOW / "airflow").exists():
        pytest.skip("`make test` installs Airflow")
    # As it is, but for its retries, which would hold up a failing test for twenty minutes.
    dag = DAG.read_text().replace('"retries": 2', '"retries": 0')
    storage.write_bytes(f"{tmp_path}/dags/{DAG.name}", dag.encode())
    storage.write_bytes(f"{bucket}/recipe.yaml", b"sample: row\nnormalize: x")
    return {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": "true",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default asks DNS.
        "SHARDMILL_PYTHON": sys.executable,
        "SHARDMILL_ROOT": f"{bucket}/raw",
        "SHARDMILL_FILES": "{{ ds }}/*.h5",
        "SHARDMILL_START_DATE": "2026-03-01",
        "SHARDMILL_RECIPE": f"{bucket}/recipe.yaml",
        "SHARDMILL_OUTPUT": f"{bucket}/it's $out",
    }


def test_second_daily_run_appends(bucket, settings):
    def airflow(*argv):
        return command(*argv, program=[AIRFLOW / "airflow"], env=settings)

    airflow("db", "migrate")
    manifests = []
    for seed, day in enumerate(["2026-03-01", "2026-03-02"]):
        write_table(f"{bucket}/raw/{day}/a.h5", seed)
        log = airflow("dags", "test", "shardmill", day).stdout
        assert "Command exited with return code 0" in log  # That of `verify`.
        dataset = shardmill.open(settings["SHARDMILL_OUTPUT"])
        manifests.append(dataset.manifest)
    first, second = manifests
    assert (first.written, second.written) == (300, 600)
    assert second.shards[:1] == first.shards
    assert "2026-03-02/a.h5" in str(dataset.source(599))


def execute_task(settings, options, code=0):
    """Runs the real operator, with a mock for its client of Google's API."""
    program = [AIRFLOW / "python", "-c"]
    return command(EXECUTE_TASK, DAG, json.dumps(options), program=program, env=settings, code=code)


def test_task_follows_its_own_dataflow_job(bucket, settings, dataflow, tmp_path):
    write_table(f"{bucket}/raw/a.h5", 0)
    output = settings["SHARDMILL_OUTPUT"]
    shardmill.convert({"input": f"{bucket}/raw/*.h5", "output": output}, workers=1)
    # The operator looks for a job by name after 5 s without output.
    slow_python = tmp_path / "python"
    slow_python.write_text(
        f'#!/bin/sh\ncase "$2" in *convert) sleep 6;; esac\nexec "{sys.executable}" "$@"\n'
    )
    slow_python.chmod(0o755)
    settings |= {
        "SHARDMILL_PYTHON": str(slow_python),
        "SHARDMILL_FILES": "*.h5",
        "SHARDMILL_RUNNER": "DataflowRunner",
        "SHARDMILL_PROJECT": "test-project",
        "SHARDMILL_REGION": "us-central1",
        "SHARDMILL_TEMP_LOCATION": f"{bucket}/tmp",
    }
    flags = (flag.removeprefix("--").partition("=") for flag in dataflow.flags)
    result = execute_task(settings, {name: value or True for name, _, value in flags})
    assert result.stdout.splitlines()[-1] == JOB_ID
    assert [json.loads(job)["name"] for job in dataflow.submitted] == [job_name(output)]


def test_task_fails_while_a_matched_file_is_open_for_writing(settings, tmp_path):
    for seed, name in enumerate("ab"):
        write_table(f"{tmp_path}/raw/{name}.h5", seed)
    settings |= {"SHARDMILL_ROOT": f"{tmp_path}/raw", "SHARDMILL_FILES": "*.h5"}
    with h5py.File(tmp_path / "raw/b.h5", "a"):
        assert "RuntimeError: The conversion left 'b.h5'" in execute_task(settings, {}, 1).stderr
    execute_task(settings, {})
    assert shardmill.open(settings["SHARDMILL_OUTPUT"]).manifest.written == 600


def test_daily_glob_gets_a_run_for_each_missed_day(settings):
    script = (
        "import runpy, sys\n"
        "from airflow.serialization.encoders import coerce_to_core_timetable\n"
        "from airflow.timetables.base import TimeRestriction\n"
        "dag = runpy.run_path(sys.argv[1])['convert'].dag\n"
        "table = coerce_to_core_timetable(dag.timetable)\n"
        "since = TimeRestriction(dag.start_date, None, dag.catchup)\n"
        "run = table.next_dagrun_info(last_automated_data_interval=None, restriction=since)\n"
        "print(run.logical_date.date(), run.run_after.date())"
    )
    stdout = command(script, DAG, program=[AIRFLOW / "python", "-c"], env=settings).stdout
    assert stdout.splitlines()[-1] == "2026-03-01 2026-03-02"
