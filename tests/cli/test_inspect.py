import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

import shardmill
from shardmill.cli.commands import inspect
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Feature, Field
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.framing import frame_payloads

UNSAFE_NAME = "a'\x1b[2J\"b"


@pytest.fixture
def describe_path(capsys):
    def describe_path(path):
        assert inspect.main([str(path)]) == inspect.main([str(path), "--json"]) == 0
        text, line = capsys.readouterr().out.rstrip().rsplit("\n", 1)
        assert "\x1b" not in text + line
        return text, json.loads(line, parse_constant=pytest.fail)

    return describe_path


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspect")
    for index in range(3):
        arrays = {
            UNSAFE_NAME: np.array([np.nan, index], "f4"),
            "image": np.full((2, 2 + index), 2**31 + index, "u4"),
            "label": np.int16(-index),
            "wave": np.arange(4) * 1j,
            "rows": np.ones((index, 2), "f4"),
        }
        np.savez(directory / f"{index}.npz", **arrays)
    recipe = shardmill.Recipe(input=directory / "*.npz", sample="file", compression="none")
    shardmill.convert(recipe, output=directory / "out", workers=1, progress=False)
    return directory / "out"


def run_parse_spec(text, paths):
    import tensorflow as tf

    names = {"tf": tf, "paths": list(map(str, paths))}
    exec(text.partition("With TensorFlow:")[2], names)
    return list(names["dataset"].as_numpy_iterator())


def test_inspect_describes_dataset(describe_path, dataset):
    text, description = describe_path(dataset)
    assert "dataset, uncompressed" in text and "train: 3 records in 1 shard" in text
    assert description["features"]["image"] == {
        "dtype": "uint32",
        "shape": [2, None],
        "encoding": "raw",
        "first_values": [2**31] * 4,
    }
    assert description["features"][UNSAFE_NAME]["first_values"] == ["nan", 0.0]
    assert " nan, 0.0" in text and " 0j, 1j" in text
    assert describe_path(dataset.parent / "0.npz")[1]["kind"] == "source"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "train-00000.tfrecord"])
def test_dataset_parse_spec_is_executable(describe_path, dataset, name):
    samples = run_parse_spec(describe_path(dataset / name)[0], dataset.glob("train*"))
    for index, sample in enumerate(samples):
        with np.load(dataset.parent / f"{index}.npz") as expected:
            assert sample.keys() == expected.keys()
            for key in sample:
                np.testing.assert_array_equal(sample[key], expected[key], strict=True)
    assert len(samples) == 3


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["tfx_taxi*", "object_detection*", "stylegan_zlib*"])
def test_foreign_file_parse_spec_is_executable(describe_path, samples, pattern):
    (path,) = (samples / "tfrecord").glob(pattern)
    text, description = describe_path(path)
    parsed = run_parse_spec(text, [path])
    assert len(parsed) == description["records"]
    for name in parsed[0]:
        sizes = [np.size(sample[name]) for sample in parsed]
        assert description["features"][name]["missing"] == sizes.count(0)
        assert description["features"][name]["max_length"] == max(sizes)


@pytest.mark.parametrize(
    ("pattern", "records", "message"),
    [("tft_sequence*", 3, "SequenceExample"), ("nucleus*", 753, "unknown")],
)
def test_non_example_records_are_reported(describe_path, samples, pattern, records, message):
    text, description = describe_path(*(samples / "tfrecord").glob(pattern))
    assert (description["records"], description["message"]) == (records, message)
    assert "record 0 is not a tf.train.Example" in text and "parse_spec" not in description


def test_inspect_describes_foreign_file(describe_path, tmp_path):
    def encode_payloads(**arrays):
        features = {
            name: Feature.from_field(Field.from_column(values)) for name, values in arrays.items()
        }
        return encode_examples(arrays, features).get_payloads()

    text = np.array([UNSAFE_NAME.encode(), b"\xff"], object)
    records = encode_payloads(x=np.ones((20, 2), "f4")) + encode_payloads(x=np.arange(2), text=text)
    path = tmp_path / "a.tfrecord"
    path.write_bytes(gzip.compress(frame_payloads(records).data))
    description = describe_path(path)[1]
    assert (description["compression"], description["records"]) == ("gzip", 22)
    assert description["features"]["x"]["kinds"] == ["float_list", "int64_list"]
    assert description["features"]["text"]["missing"] == 20
    path.write_bytes(frame_payloads([*records, b"plain"]).data)
    assert "record 22 is not a tf.train.Example" in describe_path(path)[0]


def test_long_tree_is_reduced_to_arrays(describe_path, samples, capsys):
    (path,) = samples.glob("hdf5/nexus*")
    text = describe_path(path)[0]
    assert text.count("\n") < 200 and text.count("cannot be read") == 2 and "(101,)" in text
    inspect.main([str(path), "--all"])
    assert "@NX_class" in capsys.readouterr().out


def test_invalid_paths_raise_errors(dataset, tmp_path):
    (tmp_path / "a.txt").write_text("a,b\n1,2\n" * 9)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a,b\n1,2\n" * 9))
    (tmp_path / "manifest.json").write_bytes((dataset / "manifest.json").read_bytes())
    shard = (dataset / "train-00000.tfrecord").read_bytes()
    (tmp_path / "train-00000.tfrecord").write_bytes(
        shard[: int.from_bytes(shard[:8], "little") + 16]
    )
    for name, message in [
        ("a.txt", "not a TFRecord file.* Nor is it"),
        ("a.txt.gz", "GZIP, and what it holds is not a TFRecord file.* Nor is it"),
        ("nothing", "no such file"),
        ("train-00000.tfrecord", "ends before record 1"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            inspect.main([str(tmp_path / name)])


def test_inspect_avoids_slow_imports(dataset):
    script = (
        "import sys; from shardmill.cli.commands import inspect; inspect.main(sys.argv[1:]);"
        "assert not {'apache_beam', 'tensorflow', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, dataset], check=True, capture_output=True)
