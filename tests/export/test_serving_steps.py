"""Serving a source sample gives the values that the dataset holds for it."""

import shutil
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines import preprocess, reshard
from shardmill.cli.commands import export
from shardmill.core.errors import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.tft]

STEPS = [
    {"finite": "quality"},
    {"drop": "quality"},
    {"transpose": {"square": (1, 0), "photo": (-1, 0, 1), "wave": (1, 0)}},
    {"slice": {"image": "::-1, 1, :3", "crop": ":2, -2:", "times": "1:", "words": "::-1"}},
    {"slice": {"trace": ":2"}},
    {"reshape": {"grid": (-1, 2), "wave": (-1,)}},
    {"cast": {"image": "float32", "label": "uint8", "half": "float16", "stamp": "float64"}},
    {"cast": {"id": "int64", "trace": "float32"}},
    {"rename": {"image": "pixels", "square": "image"}},
]
NORMALIZE = {"image": {"per_element": True}, "photo": {"axis": 0}, "pixels": {}}


def make_sample(index):
    random = np.random.default_rng(index)
    return {
        "quality": np.float32(1),
        "square": random.normal(size=(3, 3)).astype("f4"),
        "image": random.integers(0, 256, (2, 3, 4), "u1"),
        "photo": random.integers(0, 256, (2, index % 3 + 1, 3), "u1"),
        "crop": random.integers(0, 9, (index % 2 + 2, index % 3 + 2)),
        "grid": random.integers(0, 9, (2, 3)),
        "wave": random.normal(size=(2, 3)).astype("c8"),
        "times": 1.7e9 + index + np.arange(index % 2 + 2),
        "words": np.array(["a", "b" * (index + 1)]),
        "label": np.int32(index),
        "half": random.normal(size=2).astype("f4"),
        "stamp": np.int64(1_700_000_001 + index),
        "id": np.float64(2**30 + index),
        "trace": np.arange(index % 3 + 2, dtype="i2"),
    }


def load_transform(directory):
    import tensorflow_transform as tft

    return tft.TFTransformOutput(str(directory))


def serve_samples(transform, samples):
    """Encodes `samples` as the raw schema asks, and omits the inputs that they lack."""
    import tensorflow as tf

    spec, requests = transform.raw_feature_spec(), []
    for sample in samples:
        features = tf.train.Features()
        values = sample | {f"{name}/shape": np.array(v.shape) for name, v in sample.items()}
        spec = {name: spec[name] for name in spec if name in values}
        for name, kind in spec.items():
            value, feature = values[name], features.feature[name]
            if value.dtype.kind == "U":
                feature.bytes_list.value.extend(text.encode() for text in value.ravel())
            elif kind.dtype == tf.string:
                feature.bytes_list.value.append(value.tobytes())
            elif kind.dtype == tf.float32:
                feature.float_list.value.extend(value.ravel().tolist())
            else:
                feature.int64_list.value.extend(map(int, value.ravel()))
        requests.append(tf.train.Example(features=features).SerializeToString())
    return transform.transform_raw_features(tf.io.parse_example(requests, spec))


def assert_equals_dataset(served, directory, tolerance=0):
    for index, record in enumerate(shardmill.open(directory)):
        assert {name.removesuffix("/shape") for name in served} == record.keys()
        for name, expected in record.items():
            expected, actual = np.asarray(expected), served[name][index].numpy()
            if isinstance(actual, bytes) and expected.dtype.kind in "fciu":
                actual = np.frombuffer(actual, expected.dtype).reshape(expected.shape)
            if f"{name}/shape" in served:
                actual = actual.reshape(served[f"{name}/shape"][index])
            assert np.shape(actual) == expected.shape, name
            if tolerance:
                np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected, name)


def export_transform(dataset, output, *flags):
    assert export.main(["tft", str(dataset), "--output", str(output), *flags]) == 0
    return load_transform(output)


def test_built_in_steps_are_applied(convert_samples, tmp_path, capsys):
    import tensorflow as tf

    samples = list(map(make_sample, range(6)))
    dataset = convert_samples(samples, steps=STEPS, normalize=NORMALIZE)
    transform = export_transform(dataset, tmp_path)
    assert "filters and checks do not run: Finite(quality)" in capsys.readouterr().out
    spec = transform.raw_feature_spec()
    assert "quality" not in spec
    assert spec["image"] == tf.io.FixedLenFeature([2, 3, 4], tf.int64)
    assert_equals_dataset(serve_samples(transform, samples), dataset)

    for count in (1, 3):
        partial = serve_samples(transform, [{"grid": s["grid"]} for s in samples[:count]])
        assert {name: values.shape for name, values in partial.items()} == {"grid": (count, 3, 2)}
    with pytest.raises(tf.errors.InvalidArgumentError, match="label has a value that uint8"):
        serve_samples(transform, [samples[0] | {"label": np.int32(300)}])


def test_inputs_are_inferred_without_the_source_files(convert_samples, tmp_path, capsys):
    samples = list(map(make_sample, range(6)))
    dataset = convert_samples(samples, steps=STEPS, normalize=NORMALIZE)
    (dataset.parent / "3.npz").unlink()
    transform = export_transform(dataset, tmp_path)
    assert "source files are unavailable" in capsys.readouterr().out
    requests = [sample | {"stamp": np.float64(sample["stamp"])} for sample in samples]
    assert_equals_dataset(serve_samples(transform, requests), dataset)


@pytest.mark.parametrize("has_source", [True, False])
def test_padding_is_zero_after_normalisation(tmp_path, has_source):
    field = np.random.default_rng(0).normal(290, 1, (5, 6, 2)).astype("f4")
    np.savez(tmp_path / "field.npz", x=field)
    steps = [{"transpose": {"x": (2, 1, 0)}}, {"slice": {"x": ":, ::-1"}}, {"drop": "tile_extent"}]
    recipe = shardmill.Recipe(
        input=tmp_path / "field.npz", tile=(4, 4), edge="pad", steps=steps, normalize="x"
    )
    shardmill.convert(recipe, output=tmp_path / "dataset", workers=1, progress=False)
    if not has_source:
        (tmp_path / "field.npz").unlink()
    padded = np.pad(field, ((0, 3), (0, 2), (0, 0)))
    tiles = [
        {"x": padded[y : y + 4, x : x + 4], "tile_extent": np.minimum(4, [5 - y, 6 - x])}
        for y in (0, 4)
        for x in (0, 4)
    ]
    transform = export_transform(tmp_path / "dataset", tmp_path / "serving")
    assert_equals_dataset(serve_samples(transform, tiles), tmp_path / "dataset")


def test_integer_fill_values_are_nan_after_normalisation(tmp_path):
    counts = np.array([[1, 2, -99], [4, -99, 6]], "i8")
    with netCDF4.Dataset(tmp_path / "counts.nc", "w") as file:
        file.createDimension("row", 2)
        file.createDimension("column", 3)
        file.createVariable("x", "i8", ("row", "column"), fill_value=-99)[:] = counts
    steps = [{"slice": {"x": "::-1"}}]
    recipe = shardmill.Recipe(
        input=tmp_path / "counts.nc", sample="row", features=["x"], steps=steps, normalize="x"
    )
    shardmill.convert(recipe, output=tmp_path / "dataset", workers=1, progress=False)
    transform = export_transform(tmp_path / "dataset", tmp_path / "serving")
    served = serve_samples(transform, [{"x": row} for row in counts])
    np.testing.assert_array_equal(np.isnan(served["x"]), counts[:, ::-1] == -99)
    assert_equals_dataset(served, tmp_path / "dataset")


def double_values(sample):
    return {"x": sample["x"] * 2}


def test_python_step_requires_preprocessed_inputs(convert_samples, tmp_path):
    samples = [{"x": np.arange(6, dtype="f4").reshape(2, 3) + index} for index in range(3)]
    steps = [{"slice": {"x": "::-1"}}, shardmill.Map(double_values), {"transpose": {"x": (1, 0)}}]
    dataset = convert_samples(samples, steps=steps)
    with pytest.raises(UsageError, match=r"\(slice, double_values\).*--preprocessed_inputs"):
        export_transform(dataset, tmp_path / "out")
    (tmp_path / "module.py").write_text("preprocessing_fn = dict")
    flags = [f"--input={dataset}", f"--module_file={tmp_path}/module.py"]
    with pytest.raises(UsageError, match="--preprocessed_inputs"):
        preprocess.main([*flags, f"--output={tmp_path}/out"])
    assert not (tmp_path / "out").exists()

    transform = export_transform(dataset, tmp_path / "out", "--preprocessed_inputs")
    requests = [{"x": sample["x"][::-1] * 2} for sample in samples]
    assert_equals_dataset(serve_samples(transform, requests), dataset)


def test_resharded_dataset_keeps_steps(convert_samples, tmp_path):
    samples = [{"x": make_sample(index)["square"]} for index in range(4)]
    dataset = convert_samples(samples, steps=[{"transpose": {"x": (1, 0)}}], normalize="x")
    copy = tmp_path / "copy"
    assert reshard.main([f"--input={dataset}", f"--output={copy}", "--workers=1"]) == 0
    transform = export_transform(copy, tmp_path / "serving")
    assert_equals_dataset(serve_samples(transform, samples), copy)

    shutil.rmtree(dataset)
    with pytest.raises(UsageError, match=r"resharded from.*--preprocessed_inputs"):
        export_transform(copy, tmp_path / "rejected")


def test_scenes_are_served_from_rgb_and_rgba_renders(tmp_path):
    random, samples = np.random.default_rng(0), []
    for index, channels in enumerate((3, 4, 3)):
        sample = {
            "color": random.integers(1, 256, (4, 4, channels), "u1"),
            "normal": random.random((4, 4, channels), "f4"),
            "voxel": random.random((2, 2, 2, 2)),
            "lossmap": random.random((2, 2, 2)),
        }
        samples.append(sample)
        files = {
            f"blenderproc/{index}.hdf5": {"colors": sample["color"], "normals": sample["normal"]},
            f"voxelgrid/output_{index}.hdf5": {"encoded_voxelgrid": sample["voxel"]},
            f"voxelgrid/output_{index}_loss_avg.hdf5": {"lossmap": sample["lossmap"]},
        }
        for name, arrays in files.items():
            path = tmp_path / "houses/house" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(path, "w") as file:
                file.update(arrays)
    command = "-m shardmill scenes --input houses --output dataset --workers 1"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True)
    transform = export_transform(tmp_path / "dataset", tmp_path / "serving")
    assert_equals_dataset(serve_samples(transform, samples), tmp_path / "dataset")


MODULE = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return {
        "z": tft.scale_to_0_1(inputs["image"]),
        "words": tft.compute_and_apply_vocabulary(
            inputs["words"], num_oov_buckets=1, vocab_filename="words"
        ),
        "age": tft.scale_to_z_score(inputs["stamp"] - 1.7e9),
        "photo": inputs["photo"] + 1,
        "photo/shape": inputs["photo/shape"],
        "label": inputs["label"],
    }
"""


def test_preprocess_serves_source_samples(convert_samples, tmp_path):
    samples = list(map(make_sample, range(6)))
    dataset = convert_samples(samples, steps=STEPS, normalize=NORMALIZE)
    (tmp_path / "module.py").write_text(MODULE)
    output = tmp_path / "out"
    flags = [f"--input={dataset}", f"--module_file={tmp_path}/module.py", f"--output={output}"]
    assert preprocess.main(flags) == 0
    transform = load_transform(output)
    assert_equals_dataset(serve_samples(transform, samples), output, 1e-6)
    assert transform.num_buckets_for_transformed_feature("words") == 8
    assert transform.vocabulary_by_name("words")[0] == b"a"

    unlabelled = [{name: s[name] for name in ("square", "words")} for s in samples]
    assert serve_samples(transform, unlabelled).keys() == {"z", "words"}
    assert preprocess.main(flags) == 0
