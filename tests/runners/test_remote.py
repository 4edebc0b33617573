"""Validation before a job is submitted. `tests/cloud` has the submissions."""

import socket
import sys

import pytest

import shardmill

PATHS = {"input": "gs://bucket/*.h5", "output": "gs://bucket/out"}
OPTIONS = {
    "runner": "DataflowRunner",
    "project": "test-project",
    "region": "us-central1",
    "temp_location": "gs://bucket/tmp",
    "dry_run": "true",
    "experiments": "disable_logging_submission_environment",
}

pytestmark = pytest.mark.slow


def dry_run(options=(), **keys):
    items = (OPTIONS | dict(options)).items()
    flags = [f"--{name}={value}".removesuffix("=True") for name, value in items if value]
    return shardmill.convert(shardmill.Recipe(**PATHS | keys), beam_options=flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"project": None, "region": None}, "Add --project=ID --region=us-central1"),
        ({"temp_location": None}, "Add --temp_location=gs://"),
        ({"temp_location": "/tmp"}, "--temp_location: expected gs://"),
        ({"temp_location": "gs://bucket"}, "--temp_location: expected gs://"),
        ({"staging_location": "s3://bucket/a"}, "--staging_location: expected gs://"),
        ({"streaming": True}, "Leave out --streaming"),
        ({"job_name": "Not Valid"}, "Invalid job_name"),
        ({"runner": "DataflwRunner"}, "Did you mean 'DataflowRunner'"),
        ({"runner": "DaskRunner"}, "Dask"),
        ({"runner": "FlinkRunner"}, "FlinkRunner has no dry run"),
        ({"runner": None}, "use --preflight"),
        ({"s3_endpoint_url": "http://127.0.0.1:9"}, "AWS_ENDPOINT_URL"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(shardmill.UsageError, match=message):
        dry_run(options)


@pytest.mark.parametrize("options", [{}, {"runner": "SparkRunner", "dry_run": None}])
@pytest.mark.parametrize("key", ["input", "output", "root", "statistics", "split_inputs"])
def test_local_paths_raise(tmp_path, key, options):
    path = tmp_path / "here"
    keys = {"input": (), key: {"train": path}} if key == "split_inputs" else {key: path}
    with pytest.raises(shardmill.UsageError, match=rf"(?s)cannot see.*--{key[:6]}\w* {path}"):
        dry_run(options, **keys)
    assert not path.exists()


def test_error_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.dataflow_v1beta3", None)
    with pytest.raises(shardmill.ShardmillError, match=r"needs the \[gcp\] extra"):
        dry_run()


def test_undeclared_library_prints_note(capsys):
    def step(sample):
        import numpy
        import psutil

        return {"x": numpy.array(psutil.cpu_count())}

    step.__module__ = "__main__"
    assert dry_run(steps=[shardmill.Map(step)]) is None
    assert "the recipe imports psutil." in capsys.readouterr().err


def test_unpicklable_recipe_raises():
    generator = (True for _ in range(9))
    with pytest.raises(shardmill.UsageError, match="cannot be sent to a worker"):
        dry_run(steps=[shardmill.Filter(lambda sample: next(generator))])


def test_shared_filesystem_does_not_apply_to_dataflow(tmp_path):
    with pytest.raises(shardmill.UsageError, match=r"(?s)cannot see.*gs:// or s3://\."):
        dry_run({"shared_filesystem": True}, input=tmp_path)


def test_unreachable_job_server_raises(tmp_path):
    with socket.socket() as reserved:  # Bound but not listening, so it refuses connections.
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{reserved.getsockname()[1]}"
        flags = f"--runner=FlinkRunner --job_endpoint={endpoint} --job_server_timeout=1"
        recipe = shardmill.Recipe(input=tmp_path / "a.h5", output=tmp_path / "out")
        with pytest.raises(shardmill.ShardmillError, match=f"No Beam job server .* {endpoint} "):
            shardmill.convert(recipe, beam_options=f"{flags} --shared_filesystem")
    assert not (tmp_path / "out").exists()
