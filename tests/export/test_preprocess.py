import subprocess
import sys

import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines import preprocess
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.verification.integrity import verify_dataset

pytestmark = [pytest.mark.slow, pytest.mark.tft]

MODULE = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return {
        "z": tft.scale_to_z_score(inputs["x"]),
        "half": tft.bucketize(inputs["x"], 2),
        "city": tft.compute_and_apply_vocabulary(inputs["city"]),
        "trace": inputs["trace"] * 2,
        "photo": inputs["photo"] + 1,
        "photo/shape": inputs["photo/shape"],
        "picture": inputs["photo"],
        "time": inputs["time"],
        "age": tft.scale_to_z_score(inputs["time"] + 0),
    }
"""


def make_sample(index):
    return {
        "x": np.float32(index if index < 20 else 1000),
        "city": np.array("Oslo" if index >= 20 else "Lima" if index % 4 else "Kyiv"),
        "trace": np.ones(index % 3, "f4"),
        "photo": np.full((index % 2 + 1, 2), index, "u1"),
        "time": np.float64(1e12 + index),
    }


@pytest.fixture(scope="module")
def dataset(convert_samples):
    split = {"split": "train=0.8,test=0.2", "split_by": "order", "records_per_shard": 8}
    # The features are not in the order of their names.
    return convert_samples(
        list(map(make_sample, range(25))), features=list(make_sample(0)), **split
    )


def build_arguments(dataset, directory, module):
    (directory / "module.py").write_text(module)
    paths = {"input": dataset, "module_file": directory / "module.py", "output": directory / "out"}
    return [f"--{flag}={path}" for flag, path in paths.items()]


def test_only_training_split_is_analysed(dataset, tmp_path, capsys):
    import tensorflow as tf
    import tensorflow_transform as tft

    flags = build_arguments(dataset, tmp_path, MODULE)
    command = [sys.executable, "-m", "shardmill.beam_pipelines.preprocess", *flags, "--workers=2"]
    subprocess.run(command, check=True)
    out = tmp_path / "out"
    assert verify_dataset(out).manifest.splits == {"train": 20, "test": 5}
    assert not list(out.glob(".*"))
    samples = [*shardmill.open(out, "train"), *shardmill.open(out, "test")]
    for index, actual in enumerate(samples):
        source_sample = make_sample(index)
        assert actual["z"] == pytest.approx(
            (source_sample["x"] - 9.5) / np.arange(20).std(), rel=1e-5
        )
        assert actual["age"] == pytest.approx((index - 9.5) / np.arange(20).std(), abs=1e-4)
        assert actual["half"] == (index >= 10)
        assert actual["city"] == {"Lima": 0, "Kyiv": 1, "Oslo": -1}[str(source_sample["city"])]
        np.testing.assert_array_equal(actual["trace"], source_sample["trace"] * 2, strict=True)
        np.testing.assert_array_equal(actual["photo"], source_sample["photo"] + 1)
        np.testing.assert_array_equal(actual["picture"], source_sample["photo"], strict=True)
        np.testing.assert_array_equal(actual["time"], source_sample["time"], strict=True)
    request = {
        "city": tf.constant(["Kyiv"]),
        "time": tf.constant([make_sample(3)["time"].tobytes()]),
    }
    served = tft.TFTransformOutput(str(out)).transform_raw_features(request)
    assert served["age"].numpy().tolist() == [samples[3]["age"]]
    assert served["city"].numpy().tolist() == [1]

    assert preprocess.main([*flags, "--workers=1"]) == 0
    assert "up to date" in capsys.readouterr().out
    with pytest.raises(ShardmillError, match="--overwrite"):
        preprocess.main(build_arguments(dataset, tmp_path, MODULE.replace(", 2)", ", 3)")))


def test_small_dataset_uses_one_worker(dataset, monkeypatch):
    opened = shardmill.open(dataset, "train")
    assert preprocess._build_recipe(opened).workers == 1
    monkeypatch.setattr(TUNING, "min_parallel_preprocess_bytes", 100)
    assert preprocess._build_recipe(opened).workers is None


def test_detached_run_is_rejected(dataset, tmp_path):
    with pytest.raises(UsageError, match="two jobs"):
        preprocess.main([*build_arguments(dataset, tmp_path, MODULE), "--no_wait_until_finish"])


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("x = 1", "must define a function"),
        (
            "def preprocessing_fn(inputs):\n  return {'y': inputs['y']}",
            r"(?s)line 2: KeyError.*'city'",
        ),
        ("def preprocessing_fn(inputs):\n  return inputs['x']", "must return a dict"),
        ("import no_such_module", "line 1: ModuleNotFoundError"),
    ],
)
def test_invalid_module_reports_error(dataset, tmp_path, module, message):
    with pytest.raises(UsageError, match=message):
        preprocess.main(build_arguments(dataset, tmp_path, module))
    assert not (tmp_path / "out").exists()


def test_failed_run_reports_cause_and_keeps_analysis(dataset, tmp_path):
    module = MODULE.replace('inputs["time"],', 'tf.strings.to_number(inputs["city"]),')
    flags = [*build_arguments(dataset, tmp_path, module), "--workers=1"]
    mtimes = []
    for _ in range(2):
        with pytest.raises(ShardmillError, match=r"tfrecord.*failed: .*convert string: \w+$"):
            preprocess.main(flags)
        mtimes.append([path.stat().st_mtime_ns for path in tmp_path.rglob("saved_model.pb")])
    assert mtimes[0] == mtimes[1] != []
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("'x': tf.boolean_mask(i['x'], i['x'] > 5)", r"\d rows of 'x' for \d samples"),
        ("'p': i['photo'][:, :2], 'p/shape': i['photo/shape']", "'p/shape' that does not fit"),
    ],
)
def test_outputs_with_wrong_shape_are_rejected(dataset, tmp_path, outputs, message):
    module = f"import tensorflow as tf\npreprocessing_fn = lambda i: {{'t': i['time'], {outputs}}}"
    with pytest.raises(UsageError, match=message):
        preprocess.main([*build_arguments(dataset, tmp_path, module), "--workers=1"])
    assert not (tmp_path / "out/manifest.json").exists()


def test_features_that_need_float64_are_listed(convert_samples):
    from shardmill.export.raw_features import list_float64_features

    samples = [
        {
            "plain": np.random.default_rng(n).normal(5, 1, 3),
            "constant": np.float64(0.1),
            "none": np.full(n % 2, np.nan),
            "column": np.array([n * 1e6, 1.7e9 + n if n else np.nan]),
            "list": 1.7e9 + np.arange(n),
        }
        for n in range(7)
    ]
    assert list_float64_features(shardmill.open(convert_samples(samples))) == ["column", "list"]


def test_changed_imported_module_is_detected(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    module = "from my_factor import K\npreprocessing_fn = lambda inputs: {'x': inputs['x'] * K}"
    flags = [*build_arguments(dataset, tmp_path, module), "--workers=1"]
    (tmp_path / "my_factor.py").write_text("K = 2")
    assert preprocess.main(flags) == preprocess.main(flags) == 0
    (tmp_path / "my_factor.py").write_text("K = 3")
    with pytest.raises(ShardmillError, match="--overwrite"):
        preprocess.main(flags)
