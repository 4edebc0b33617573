"""The Flex Template, as far as it can run without Docker and gcloud."""

import json
import os
import re
import sys
from importlib.metadata import version

import pytest

from shardmill import storage
from tests.cloud.cases import REPOSITORY, command, job_name

pytestmark = pytest.mark.slow

DIRECTORY = REPOSITORY / "dataflow"
GCLOUD = f"""#!{sys.executable}
import json, pathlib, shutil, sys
here, words = pathlib.Path(__file__).parent, sys.argv[1:]
with open(here / "calls", "a") as calls:
    print(json.dumps(words), file=calls)
if words[0] == "builds":
    shutil.copytree(words[2], here / "source")
for word in words:
    if word.startswith("--flags-file="):
        shutil.copy(word.partition("=")[2], here / "flags.json")
sys.exit(words[0] == "storage" and not (here / "source").exists())
"""


@pytest.mark.parametrize("scheme", ["gs"])
def test_the_script_builds_once_and_its_parameters_start_the_launcher(bucket, dataflow, tmp_path):
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)
    locations = ["--project=p", "--region=r", "--repository=images", f"--folder={bucket}/beam"]
    flags = ["--input", f"{bucket}/it's $in/*", "--output", f"{bucket}/out", "--split=a=0.5,b=0.5"]
    for _ in range(2):
        script = [sys.executable, DIRECTORY / "run_template.py"]
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        command(*locations, "convert", *flags, program=script, env={"PATH": path})
    calls = [json.loads(line)[:4] for line in (tmp_path / "calls").read_text().splitlines()]
    assert [argv[0] for argv in calls].count("builds") == 1
    assert calls.count(["dataflow", "flex-template", "run", job_name(f"{bucket}/out")]) == 2

    source = tmp_path / "source"
    dockerfile = (source / "Dockerfile").read_text()
    copied = [
        n for line in re.findall(r"^COPY (\w.*) \S+$", dockerfile, re.M) for n in line.split()
    ]
    assert "dataflow/launcher.py" in copied
    assert all((source / name).exists() for name in copied)
    assert set(re.findall(r"(?:_sdk:|beam==)([\d.]+)", dockerfile)) == {version("apache-beam")}

    parameters = json.loads((tmp_path / "flags.json").read_text())["--parameters"]
    declared = TemplateMetadata.from_json((DIRECTORY / "metadata.json").read_text()).parameters
    assert parameters.keys() <= {item.name for item in declared}
    for item in (item for item in declared if item.name in parameters or not item.is_optional):
        assert all(re.search(regex, parameters[item.name]) for regex in item.regexes)

    parameter_flags = [f"--{name}={value}" for name, value in parameters.items()]
    service_flags = [
        f"--template_location={bucket}/job.json",
        "--job_name=a",
        '--labels={"a": "b"}',
    ]
    command(
        *parameter_flags,
        *service_flags,
        *dataflow.flags,
        program=[sys.executable, DIRECTORY / "launcher.py"],
    )
    assert not dataflow.submitted
    assert parameters["sdk_container_image"] in storage.read_bytes(f"{bucket}/job.json").decode()


def test_template_name_depends_on_repository(tmp_path):
    (tmp_path / "gcloud").write_text("#!/bin/sh\n")
    (tmp_path / "gcloud").chmod(0o755)
    script = [sys.executable, DIRECTORY / "run_template.py", "--project=p", "--region=r"]
    outputs = [
        command("--folder=gs://b/beam", flag, program=script, env={"PATH": str(tmp_path)}).stdout
        for flag in ("--repository=one", "--repository=two")
    ]
    assert len({re.search(r"gs://\S+json", item)[0] for item in outputs}) == 2


def run_script(directory, *arguments, code=0):
    (directory / "gcloud").write_text(GCLOUD)
    (directory / "gcloud").chmod(0o755)
    locations = ["--project=p", "--region=r", "--repository=images", "--folder=gs://b/beam"]
    script = [sys.executable, DIRECTORY / "run_template.py"]
    return command(*locations, *arguments, program=script, env={"PATH": str(directory)}, code=code)


def test_launch_options_reach_gcloud_from_either_position(tmp_path):
    before = ["--service_account_email=a@p.test", "--no_use_public_ips"]
    after = ["--subnetwork", "regions/r/subnetworks/s", "--append", "--temp-location=gs://c/tmp"]
    run_script(tmp_path, *before, "convert", *after, "--sdk_container_image=mine", "--job_name=j")
    launch = json.loads((tmp_path / "calls").read_text().splitlines()[-1])
    assert launch[3] == "j"
    assert set(launch) >= {
        "--service-account-email=a@p.test",
        "--disable-public-ips",
        "--subnetwork=regions/r/subnetworks/s",
        "--temp-location=gs://c/tmp",
        "--staging-location=gs://b/beam/staging",
        "--region=r",
    }
    parameters = json.loads((tmp_path / "flags.json").read_text())["--parameters"]
    assert parameters == {"pipeline": "convert", "sdk_container_image": "mine", "flags": "--append"}


def test_script_rejects_two_values_for_one_option(tmp_path):
    result = run_script(tmp_path, "convert", "--region=other", code=2)
    assert "--region takes one value, and got 'r' and 'other'" in result.stderr
    assert not (tmp_path / "calls").exists()


def test_launcher_rejects_a_flag_that_the_launch_request_overrides():
    user_flags = "--flags=--labels=a=b --region=r --temp-location=gs://mine/tmp"
    launch_flags = ["--labels=c=d", "--region=r", "--temp_location=gs://theirs/tmp"]
    launcher = [sys.executable, DIRECTORY / "launcher.py", "--pipeline=convert"]
    result = command(user_flags, *launch_flags, program=launcher, code=2)
    assert "sets temp_location to 'gs://mine/tmp', but the launch request" in result.stderr
