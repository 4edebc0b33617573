"""`preprocess` is two jobs. TensorFlow knows no emulator, so it must never get a gs:// path here."""

import json
import zipfile

import numpy as np
import pytest

import shardmill
from shardmill import storage
from tests.cloud.cases import write_table
from tests.cloud.fake_dataflow import DATAFLOW, staged

pytestmark = [pytest.mark.slow, pytest.mark.tft, pytest.mark.parametrize("scheme", ["gs"])]

MODULE = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return {"x": inputs["x"] - tft.max(inputs["x"])}
"""


@pytest.fixture
def raw(bucket):
    x = write_table(f"{bucket}/in/a.h5", 0)
    recipe = shardmill.Recipe(input=f"{bucket}/in", output=f"{bucket}/raw", sample="row", workers=1)
    shardmill.convert(recipe, progress=False)
    return x


def test_preprocess_runs_on_bucket_and_submits_second_job(
    bucket, raw, dataflow, tmp_path, monkeypatch
):
    from shardmill.beam_pipelines import preprocess

    (tmp_path / "module.py").write_text(MODULE)
    argv = [
        f"--input={bucket}/raw",
        f"--output={bucket}/out",
        f"--module_file={tmp_path}/module.py",
    ]
    preprocess.main([*argv, "--workers=1"])
    actual = [sample["x"] for sample in shardmill.open(f"{bucket}/out")]
    assert np.array_equal(actual, raw - raw.max())

    # The analysis is finished. A second one would pass a gs:// directory to TensorFlow.
    monkeypatch.delattr(preprocess, "_run_analysis")
    preprocess.main([*argv, *dataflow.flags])
    wheel = staged(json.loads(dataflow.submitted[0]), ".whl")
    with storage.open_read(wheel) as file, zipfile.ZipFile(file) as files:
        (name,) = [name for name in files.namelist() if name.endswith("METADATA")]
        assert b"Requires-Dist: tensorflow-transform==" in files.read(name)


def test_the_analysis_passes_a_dry_run(bucket, raw, tmp_path, capsys):
    from shardmill.beam_pipelines.preprocess.analysis import analyze_dataset
    from shardmill.export.raw_features import RawFeatures
    from shardmill.runners.runner import Runner

    dataset, module = shardmill.open(f"{bucket}/raw"), {}
    exec(MODULE, module)
    analyze_dataset(
        module["preprocessing_fn"],
        RawFeatures.from_fields(dataset.features),
        Runner([*DATAFLOW, "--dry_run=true"], workers=1),
        shards=dataset.shards,
        features=dataset.features,
        shared_directory=str(tmp_path),
    )
    assert "The options and the graph are valid." in capsys.readouterr().err
