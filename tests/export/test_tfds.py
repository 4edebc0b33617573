import numpy as np
import pytest

from shardmill.cli.commands import export
from shardmill.core.errors import ShardmillError, UsageError

DTYPES = "bool int8 uint8 uint16 uint32 uint64 int64 float16 float32 float64 complex64"


def make_sample(index):
    values = np.arange(6).reshape(2, 3) - index
    return {
        "id": np.int64(index),
        **{dtype: values.astype(dtype) for dtype in DTYPES.split()},
        **{f"one_{dtype}": np.array(index).astype(dtype) for dtype in DTYPES.split()},
        "camera/name": np.array("é" * index),
        "rows": np.ones((index % 3, 2), "f4"),
        "columns": np.ones((2, index % 3 + 1), "f4"),
        "image": np.full((index % 2 + 1, index % 3 + 1, 3), index, "u1"),
        "empty": np.ones((0, 3), "f4"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("names", [list(make_sample(0)), ["id", "uint8", "float32"]])
def test_tfds_opens_export(convert_samples, tmp_path, capsys, names):
    import tensorflow_datasets as tfds

    samples = [{name: make_sample(index)[name] for name in names} for index in range(12)]
    split = {"split": "all=0.5,held-out=0.5", "split_by": "order"}
    directory = convert_samples(samples, records_per_shard=4, **split)
    assert export.main(["tfds", str(directory), "--output", str(tmp_path / "tfds")]) == 0
    assert "there it is 'all_records'" in capsys.readouterr().out
    builder = tfds.builder_from_directory(tmp_path / "tfds")
    counts = {name: split.num_examples for name, split in builder.info.splits.items()}
    assert counts == {"all_records": 6, "held_out": 6}
    records = sorted(tfds.as_numpy(builder.as_dataset("all")), key=lambda record: record["id"])
    for actual, expected in zip(records, samples, strict=True):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            if value.dtype.kind == "U":
                assert actual[name].decode() == value
            else:
                np.testing.assert_array_equal(actual[name], value, name, strict=True)


def test_export_never_overwrites_and_cleans_up_on_error(convert_samples, tmp_path):
    directory = convert_samples([{"x": np.arange(3)}] * 2, num_shards=2)
    with pytest.raises(UsageError, match="not empty"):
        export.main(["tfds", str(directory), "--output", str(directory)])
    (directory / "train-00001.tfrecord.gz").unlink()
    with pytest.raises(ShardmillError, match="train-00001"):
        export.main(["tfds", str(directory), "--output", str(tmp_path)])
    assert not list(tmp_path.iterdir())
