"""Rejections, failures and error messages for invalid input."""

import sys

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.core.tuning import TUNING
from tests.reference import convert, read_column, read_rejections, write_h5, write_numbered_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("outlier_index", [0, 6])
def test_minority_dtype_is_rejected_and_excluded_from_statistics(tmp_path, outlier_index):
    for number in range(10):
        write_h5(
            tmp_path / f"run{number}.h5",
            raw=np.full(
                (3, 2),
                999 if number == outlier_index else number,
                "u2" if number == outlier_index else "u1",
            ),
        )
    keys = {"input": tmp_path / "*.h5", "sample": "row", "normalize": "raw"}
    with pytest.raises(
        sm.ShardmillError, match=rf"run{outlier_index}.h5\[0\]: 'raw' is uint16, but uint8 in run"
    ):
        convert(tmp_path / "out", **keys)
    assert not (tmp_path / "out" / "manifest.json").exists()

    manifest = convert(tmp_path / "out", **keys, max_invalid="10%")

    assert (manifest.written, manifest.invalid) == (27, {"wrong dtype": 3})
    assert sm.open(tmp_path / "out").statistics["raw"].mean == (45 - outlier_index) / 9


def test_error_lists_all_invalid_files(tmp_path):
    inputs = write_numbered_rows(tmp_path, *[4] * 8)
    (tmp_path / "run1.h5").write_bytes(b"not HDF5")
    write_h5(tmp_path / "run3.h5", id=np.arange(4))
    write_h5(tmp_path / "run5.h5", id=np.arange(4), x=np.zeros((4, 2, 2), np.float32))
    (tmp_path / "run9.h5").symlink_to(tmp_path / "nowhere")
    with pytest.raises(sm.ShardmillError) as raised:
        convert(tmp_path / "out", inputs, sample="row")
    assert all(f"\n  run{number}.h5" in str(raised.value) for number in (1, 3, 5, 9))


@pytest.mark.parametrize("shuffle", [None, 1])
def test_corrupt_chunk_is_rejected_in_write_stage(tmp_path, shuffle):
    inputs = write_numbered_rows(tmp_path, 40, chunks=10)
    with h5py.File(tmp_path / "run0.h5", "r+") as file:
        file["x"].id.write_direct_chunk((10, 0), b"garbage")
    keys = {"sample": "row", "records_per_shard": 10, "shuffle": shuffle}
    with pytest.raises(sm.ShardmillError, match="--max_invalid 10"):
        convert(tmp_path / "out", inputs, **keys)

    summary = sm.convert(
        sm.Recipe(input=inputs, output=tmp_path / "out", max_invalid=10, workers=1, **keys)
    )

    # A shard with invalid samples is written again. After spilling, any shard may lack them.
    assert summary.resumed_shards == (3 if shuffle is None else 0)
    assert sorted(read_column(tmp_path / "out", "id")) == [*range(10), *range(20, 40)]
    assert sorted(line["row"] for line in read_rejections(tmp_path / "out")) == list(range(10, 20))
    if shuffle is None:
        assert [shard.name[:11] for shard in summary.manifest.shards] == [
            f"train-0000{n}" for n in range(3)
        ]


def test_empty_result_is_not_published(tmp_path):
    with pytest.raises(sm.ShardmillError, match="No file matches"):
        convert(tmp_path / "out", tmp_path / "*.h5")
    assert not (tmp_path / "out").exists()
    with pytest.raises(sm.ShardmillError, match=r"Every sample was rejected \(5 id outside"):
        convert(
            tmp_path / "out",
            write_numbered_rows(tmp_path, 5),
            sample="row",
            steps=[sm.InRange("id", (9, 9))],
        )
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".shardmill"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"steps": [sm.Cast("xx", "float64")]},
            "Cast names 'xx', which is not a feature. Did you mean 'x'",
        ),
        ({"steps": [sm.Rename("x", "id")]}, "would replace the feature 'id'"),
        ({"normalize": "X"}, "normalize names 'X'"),
        ({"normalize": "x:1"}, "along axis 1"),
        ({"encodings": {"id": "float_list"}}, "cannot hold without loss"),
        ({"split": "train=.5,test=.5", "group_by": "idd"}, "Did you mean 'id'"),
    ],
)
def test_recipe_that_mismatches_data_raises(tmp_path, keys, message):
    with pytest.raises(sm.UsageError, match=message):
        convert(tmp_path / "out", write_numbered_rows(tmp_path, 5), sample="row", **keys)


def test_fixed_shapes_rejects_varying_shape(tmp_path):
    for number, size in enumerate([2, 2, 3]):
        np.save(tmp_path / f"{number}.npy", np.ones((size, 4)))
    manifest = convert(tmp_path / "a", tmp_path / "*.npy", sample="file")
    assert manifest.features["data"].shape == (None, 4)
    manifest = convert(
        tmp_path / "b", tmp_path / "*.npy", sample="file", fixed_shapes=True, max_invalid=1
    )
    assert (manifest.features["data"].shape, manifest.invalid) == ((2, 4), {"wrong shape": 1})


def test_source_modified_during_run_raises(tmp_path):
    inputs = write_numbered_rows(tmp_path, 3, 3)

    def replace_source(sample):
        if sample["id"] == 0:
            write_h5(tmp_path / "new", id=[1], x=[2]).replace(tmp_path / "run1.h5")
        return sample

    with pytest.raises(sm.ShardmillError, match=r"run1\.h5 changed while"):
        convert(
            tmp_path / "out",
            inputs,
            sample="row",
            steps=[sm.Map(replace_source)],
            max_invalid="100%",
        )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            [sm.Filter(lambda sample: np.random.default_rng().random() < 0.5)],
            "must be deterministic",
        ),
        ([sm.Map(dict), sm.Rename("x", "id")], "would replace the feature 'id'"),
        ([sm.Map(lambda sample, rest=(n for n in [1]): sample)], "cannot be sent to a worker"),
        ([sm.Map(lambda sample: sys.exit(3))], "failed with SystemExit"),
        ([sm.Transpose("x", (1, 0))], "Check the flags and steps"),
    ],
)
def test_invalid_steps_raise(tmp_path, monkeypatch, steps, message):
    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", np.inf)
    with pytest.raises(sm.ShardmillError, match=message):
        convert(tmp_path / "out", write_numbered_rows(tmp_path, 100), sample="row", steps=steps)


def test_missing_inferred_feature_suggests_features_flag(tmp_path):
    write_numbered_rows(tmp_path, 2, 2)
    write_h5(tmp_path / "run2.h5", id=[4, 5])
    with pytest.raises(sm.ShardmillError, match="with --features"):
        convert(tmp_path / "out", tmp_path / "*.h5", sample="file")
