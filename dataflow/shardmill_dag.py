"""Each day, appends the new files to a dataset and then verifies it.

It is set up by the environment variables below. SHARDMILL_RUNNER=DataflowRunner moves the conversion
from Airflow's worker to Dataflow.
"""

import hashlib
import json
import os
import subprocess
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.providers.apache.beam.operators.beam import BeamRunPythonPipelineOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, CronDataIntervalTimetable

RUNNER = os.environ.get("SHARDMILL_RUNNER", "DirectRunner")
PYTHON = os.environ["SHARDMILL_PYTHON"]  # Of a venv that has shardmill. It need not be Airflow's.
ROOT = os.environ["SHARDMILL_ROOT"].rstrip("/")  # The directory that all inputs arrive in.
FILES = os.environ.get("SHARDMILL_FILES", "**")  # A glob below it, which may use {{ ds }}.
OUTPUT = os.environ["SHARDMILL_OUTPUT"].rstrip("/")
# A templated glob matches one day's files, so every day needs its own run, also after an outage.
IS_DAILY_GLOB = "{{" in FILES
START_DATE = os.environ["SHARDMILL_START_DATE"] if IS_DAILY_GLOB else "2025-01-01"

options = {
    "input": f"{ROOT}/{FILES}",
    "root": ROOT,  # Keeps apart the files of one name in different days' directories.
    "output": OUTPUT,
    "recipe": os.environ.get("SHARDMILL_RECIPE"),
    "append": True,
}
dataflow = None
if RUNNER == "DataflowRunner":
    options["temp_location"] = os.environ["SHARDMILL_TEMP_LOCATION"]
    options["sdk_container_image"] = os.environ.get("SHARDMILL_IMAGE")
    options["no_wait_until_finish"] = True  # The operator follows the job, and drops the command.
    # The command's own name for the job. Dataflow then refuses a retry while the first job runs.
    options["job_name"] = f"shardmill-{hashlib.sha256(OUTPUT.encode()).hexdigest()[:12]}"
    dataflow = {
        # If the command logs no job ID within 5 s, the operator adopts any running job with this
        # name, which could be converting another day. No job has it, since `options` overrides it.
        "job_name": "unused-name",
        "append_job_name": True,
        "project_id": os.environ["SHARDMILL_PROJECT"],
        "location": os.environ["SHARDMILL_REGION"],
        "wait_until_finished": True,
    }


class ConvertOperator(BeamRunPythonPipelineOperator):
    """Succeeds only if its own job has converted every file that it matched."""

    def execute(self, context: Any) -> Any:
        result = super().execute(context)
        if dataflow and not self.dataflow_job_id:
            raise RuntimeError("The command logged no job ID, so the job's result is unknown.")
        command = [PYTHON, "-m", "shardmill", "inspect", "--json", OUTPUT]
        if deferred := json.loads(subprocess.check_output(command))["deferred"]:
            raise RuntimeError(f"The conversion {'; '.join(deferred)}.")
        return result


with DAG(
    "shardmill",
    doc_md=__doc__,
    # With a plain "@daily", {{ ds }} would be the day that has just begun, whose directory is empty.
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"),
    start_date=datetime.fromisoformat(START_DATE).replace(tzinfo=UTC),
    catchup=IS_DAILY_GLOB,
    max_active_runs=1,  # A dataset has one writer at a time.
    default_args={"retries": 2, "retry_delay": timedelta(minutes=10)},
):
    convert = ConvertOperator(
        task_id="convert",
        runner=RUNNER,
        py_interpreter=PYTHON,
        py_options=["-m"],
        py_file="shardmill.beam_pipelines.convert",
        pipeline_options=options,
        dataflow_config=dataflow,
        deferrable=False,  # Where Airflow defers by default, its triggerer would do the converting.
    )
    verify = BashOperator(
        task_id="verify",
        bash_command='"$PYTHON" -m shardmill verify "$DATASET"',
        env={"PYTHON": PYTHON, "DATASET": OUTPUT},
        append_env=True,
    )
    convert >> verify
