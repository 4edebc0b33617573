"""Prism, which runs a `beam.Pipeline()` that names no runner."""

import contextlib
import os

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability import portable_runner
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from clusters.flink import INSTALL_DIRECTORY
from shardmill import transforms
from tests import reference
from tests.beam_pipelines.reference import Example
from tests.cloud import cases
from tests.clusters.sockets import list_listening_hosts

PRISM = INSTALL_DIRECTORY / "prism"
PRISM_FLAG = f"--prism_location={PRISM}"


@pytest.fixture(autouse=True)
def require_prism():
    assert PRISM.exists(), "Run `make install-runners`."


@contextlib.contextmanager
def run_default_pipeline():
    with beam.Pipeline(argv=[PRISM_FLAG]) as pipeline:
        yield pipeline
    # Beam silently falls back to another engine if Prism does not accept the graph.
    assert isinstance(pipeline.result, portable_runner.PipelineResult)


def test_convert_command_output_equals_local_output(tmp_path):
    argv = cases.convert(f"{tmp_path}/in")
    local = [*argv, f"--output={tmp_path}/local", "--workers=1"]
    cases.commands(
        [local, [*argv, f"--output={tmp_path}/prism", "--runner=PrismRunner", PRISM_FLAG]]
    )
    assert cases.contents(tmp_path / "prism") == cases.contents(tmp_path / "local")


def test_convert_transform_output_equals_local_output(tmp_path):
    inputs = reference.write_numbered_rows(tmp_path, 50, 30, 20)
    settings = {"sample": "row", "normalize": "x", "shuffle": 1, "num_shards": 3}
    reference.convert(tmp_path / "local", inputs, **settings)
    recipe = shardmill.Recipe(input=inputs, output=tmp_path / "prism", **settings)
    pid = os.getpid()
    with run_default_pipeline() as pipeline:
        manifests = pipeline | transforms.Convert(recipe)
        assert_that(manifests | beam.Map(lambda manifest: manifest.written), equal_to([100]))
        hosts = manifests | beam.FlatMap(lambda _: list_listening_hosts(pid) - {"::1"})
        assert_that(hosts | beam.Distinct(), equal_to(["127.0.0.1"]), label="CheckHosts")
    assert cases.contents(tmp_path / "prism") == cases.contents(tmp_path / "local")


def test_public_transforms_match_numpy(tmp_path):
    values = np.random.default_rng(0).normal(5, 2, (60, 3))
    values[[7, 41], 1] = np.nan
    for index in range(3):
        rows = slice(20 * index, 20 * index + 20)
        reference.write_h5(tmp_path / f"{index}.h5", id=np.arange(60)[rows], x=values[rows])
    with run_default_pipeline() as pipeline:
        kept, rejected = (
            pipeline
            | transforms.ReadSamples(f"{tmp_path}/*.h5", sample="row")
            | transforms.ApplySteps(shardmill.Cast("x", "float32"))
            | transforms.FilterSamples(shardmill.Finite("x")).with_rejections()
        )
        assert_that(rejected | beam.Map(lambda group: len(group.keys)), equal_to([1, 1]))
        _ = (
            kept
            | transforms.Normalize("x", kept | transforms.ComputeStatistics("x"))
            | transforms.EncodeExamples({"x": "float_list", "id": "int64_list"})
            | transforms.WriteToTFRecord(f"{tmp_path}/out/a", file_name_suffix=".gz", num_shards=2)
        )
    records = [
        record for path in tmp_path.glob("out/*") for record in reference.read_payloads(path)
    ]
    features = [Example.FromString(record).features.feature for record in records]
    actual = sorted((f["id"].int64_list.value[0], *f["x"].float_list.value) for f in features)
    ids = np.delete(np.arange(60), [7, 41])
    normalized = (values[ids] - values[ids].mean()) / values[ids].std()
    np.testing.assert_allclose(actual, np.column_stack([ids, normalized]), atol=1e-5)
