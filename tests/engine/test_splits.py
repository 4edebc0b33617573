"""Splits, and the statistics that come from the training split."""

import shutil

import h5py
import numpy as np
import pytest

import shardmill as sm
from tests.reference import (
    compute_x,
    convert,
    read_column,
    read_rejections,
    write_h5,
    write_numbered_rows,
)

pytestmark = pytest.mark.slow

SPLIT = {"train": 0.8, "test": 0.2}


def get_values_by_split(output, name):
    return {split: set(read_column(output, name, split).tolist()) for split in SPLIT}


def test_hash_split_is_stable_under_new_files_and_moves(tmp_path):
    convert(tmp_path / "a", write_numbered_rows(tmp_path / "in", 3000), sample="row", split=SPLIT)
    shutil.move(tmp_path / "in", tmp_path / "moved")
    convert(
        tmp_path / "b",
        write_numbered_rows(tmp_path / "moved", 3000, 1000),
        sample="row",
        split=SPLIT,
    )
    before, after = (
        get_values_by_split(tmp_path / "a", "id"),
        get_values_by_split(tmp_path / "b", "id"),
    )
    assert 540 < len(before["test"]) < 660
    assert all(before[split] < after[split] for split in SPLIT)


@pytest.mark.parametrize("subject", [lambda n: n, lambda n: n / 2, lambda n: n.astype("S")])
def test_feature_split_is_disjoint_and_stable(tmp_path, subject):
    results = []
    for count in (100, 120):
        subjects = np.random.default_rng(count).permutation(np.arange(count * 5) // 5)
        path = write_h5(
            tmp_path / f"{count}.h5", subject=subject(subjects), x=np.zeros((count * 5, 2))
        )
        convert(tmp_path / str(count), path, sample="row", split=SPLIT, group_by="subject")
        results.append(get_values_by_split(tmp_path / str(count), "subject"))
    assert not results[1]["train"] & results[1]["test"]
    assert all(results[0][split] < results[1][split] for split in SPLIT)


@pytest.fixture
def episodes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(30):
            file[f"demo_{number}/episode"] = np.full(4, number)
            file[f"demo_{number}"].attrs["robot"] = number % 10
    return {"input": tmp_path / "a.h5", "sample": "row", "within": "/demo_*", "split": SPLIT}


def test_rows_within_groups_require_group_by(tmp_path, episodes):
    with pytest.raises(sm.UsageError, match="would leak"):
        convert(tmp_path / "out", **episodes)


@pytest.mark.parametrize(("group_by", "feature"), [("group", "episode"), ("robot", "robot")])
def test_group_by_group_or_attribute(tmp_path, episodes, group_by, feature):
    convert(tmp_path / "out", **episodes, group_by=group_by)
    values = get_values_by_split(tmp_path / "out", feature)
    assert values["test"] and not values["train"] & values["test"]


@pytest.mark.parametrize(("group_by", "first_test"), [(None, 80), ("file", 90), ("group", 60)])
def test_split_by_order(tmp_path, group_by, first_test):
    inputs = write_numbered_rows(tmp_path, 30, 30, 30, 10)
    convert(
        tmp_path / "out", inputs, sample="row", split=SPLIT, split_by="order", group_by=group_by
    )
    assert get_values_by_split(tmp_path / "out", "id") == {
        "train": set(range(first_test)),
        "test": set(range(first_test, 100)),
    }


def test_windows_crossing_boundary_are_filtered(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(400).reshape(100, 4))
    keys = {"tile": (10, 2), "stride": 2, "edge": "drop", "split": SPLIT, "split_by": "order"}
    manifest = convert(tmp_path / "out", tmp_path / "a.npy", **keys)
    assert (
        read_column(tmp_path / "out", "data", "train").max() + 1
        == read_column(tmp_path / "out", "data", "test").min()
    )
    assert (manifest.found, manifest.filtered) == (92, {"crosses a split": 8})
    assert len(read_rejections(tmp_path / "out")) == 8


def test_split_by_separate_globs(tmp_path):
    write_numbered_rows(tmp_path, 3, 4)
    globs = {"test": tmp_path / "run0.h5", "train": tmp_path / "run1.h5"}
    convert(tmp_path / "out", split_inputs=globs, sample="row")
    assert get_values_by_split(tmp_path / "out", "id") == {"test": {0, 1, 2}, "train": {3, 4, 5, 6}}
    with pytest.raises(sm.UsageError, match="would leak"):
        convert(tmp_path / "other", split_inputs=globs | {"train": tmp_path / "*.h5"}, sample="row")


def test_empty_split_has_no_shard(tmp_path):
    manifest = convert(
        tmp_path / "out", write_numbered_rows(tmp_path, 5), sample="row", split="train=1,test=0"
    )
    assert manifest.splits == {"train": 5}
    assert "the split 'test' got no sample" in manifest.notes


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, lambda x, t: (x - t.mean()) / t.std()),
        ({"axis": 1}, lambda x, t: (x - t.mean((0, 1))) / t.std((0, 1))),
        ({"axis": 0, "method": "center"}, lambda x, t: x - t.mean((0, 2))[:, None]),
        ({"per_element": True, "method": "minmax"}, lambda x, t: (x - t.min(0)) / np.ptp(t, 0)),
    ],
)
def test_statistics_use_only_kept_training_samples(tmp_path, spec, expected):
    values = np.random.default_rng(0).integers(0, 256, (300, 4, 3), np.uint8)
    write_h5(tmp_path / "a.h5", x=values, id=np.arange(300))
    keys = {"split": SPLIT, "steps": [sm.InRange("id", (50, None))], "normalize": {"x": spec}}
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", **keys)
    train = values[read_column(tmp_path / "out", "id", "train")].astype(np.float64)
    for split in SPLIT:
        result = read_column(tmp_path / "out", "x", split)
        assert result.dtype == np.float32
        np.testing.assert_allclose(
            result, expected(values[read_column(tmp_path / "out", "id", split)], train), rtol=1e-6
        )


def test_constant_feature_is_centered_and_float64_is_kept(tmp_path):
    write_h5(tmp_path / "a.h5", c=[5, 5, 5, 5], x=[1, np.nan, 3, np.inf])
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", normalize=["c", "x"])
    assert read_column(tmp_path / "out", "c").tolist() == [0, 0, 0, 0]
    np.testing.assert_array_equal(
        read_column(tmp_path / "out", "x"), np.array([-1, np.nan, 1, np.inf]), strict=True
    )
    assert sm.open(tmp_path / "out").statistics["x"].non_finite == 2


def test_statistics_load_from_earlier_dataset(tmp_path):
    write_numbered_rows(tmp_path, 10, 5)
    convert(tmp_path / "first", tmp_path / "run0.h5", sample="row", normalize="x:0")
    keys = {"sample": "row", "statistics": tmp_path / "first"}
    convert(tmp_path / "second", tmp_path / "run1.h5", normalize="x:0", **keys)
    first = compute_x(range(10)).astype(np.float64)
    expected = (compute_x(range(10, 15)) - first.mean(0)) / first.std(0)
    np.testing.assert_allclose(read_column(tmp_path / "second", "x"), expected, rtol=1e-6)
    with pytest.raises(sm.UsageError, match=r"along the axes \[0\]"):
        convert(tmp_path / "third", tmp_path / "run1.h5", normalize="x", **keys)
    with pytest.raises(sm.UsageError, match="no statistics for 'id'"):
        convert(tmp_path / "third", tmp_path / "run1.h5", normalize="id", **keys)


def test_group_by_level_that_is_also_a_feature_raises(tmp_path):
    write_h5(tmp_path / "a.h5", sample=np.arange(100) // 10, x=np.zeros((100, 2)))
    keys = {"input": tmp_path / "a.h5", "sample": "row", "split": SPLIT, "group_by": "sample"}
    for steps in ([], [sm.Map(dict)]):
        with pytest.raises(sm.UsageError, match="or the feature of that name"):
            convert(tmp_path / "out", **keys, steps=steps)


def test_unsupported_grouping_raises(tmp_path, episodes):
    keys = {"input": tmp_path / "a.h5", "sample": "dataset", "group_by": "group"}
    with pytest.raises(sm.UsageError, match="cannot keep groups of datasets whole"):
        convert(tmp_path / "out", **keys, split=SPLIT, split_by="order")
    with pytest.raises(sm.UsageError, match="Add --split"):
        convert(tmp_path / "out", **keys)


def test_overwrite_with_added_directory_keeps_splits(tmp_path):
    first = write_numbered_rows(tmp_path / "in/a", 200)
    write_h5(tmp_path / "in/b/run0.h5", id=np.arange(200, 300), x=compute_x(range(100)))
    convert(tmp_path / "out", first, sample="row", split=SPLIT)
    before = get_values_by_split(tmp_path / "out", "id")
    convert(tmp_path / "out", tmp_path / "in/*/*.h5", sample="row", split=SPLIT, overwrite=True)
    assert all(
        before[split] < ids for split, ids in get_values_by_split(tmp_path / "out", "id").items()
    )


def test_symlinked_directory_neither_repeats_nor_leaks(tmp_path):
    write_numbered_rows(tmp_path / "in/monday", 3)
    (tmp_path / "in/latest").symlink_to("monday")
    assert convert(tmp_path / "out", tmp_path / "in/*/*.h5", sample="row").written == 3
    assert sm.open(tmp_path / "out").source(0).file == "monday/run0.h5"
    globs = {"train": tmp_path / "in/monday", "test": tmp_path / "in/latest"}
    with pytest.raises(sm.UsageError, match="would leak"):
        convert(tmp_path / "other", split_inputs=globs, sample="row")


def test_statistics_along_other_axis_raise(tmp_path):
    keys = {"input": write_h5(tmp_path / "a.h5", x=np.zeros((5, 4, 4))), "sample": "row"}
    convert(tmp_path / "first", **keys, normalize="x:-2")
    convert(tmp_path / "same", **keys, normalize="x:0", statistics=tmp_path / "first")
    with pytest.raises(
        sm.UsageError, match=r"along the axes \[0\], and this run normalises along \[1\]"
    ):
        convert(tmp_path / "other", **keys, normalize="x:1", statistics=tmp_path / "first")


def test_keep_splits_follows_group_names(tmp_path):
    arrays = {"train/id": [0, 1, 2], "test/id": [3, 4]}
    arrays |= {"train/x": compute_x([0, 1, 2]), "test/x": compute_x([3, 4])}
    keys = {"input": write_h5(tmp_path / "a.h5", **arrays), "sample": "row", "within": "/*"}
    convert(tmp_path / "out", **keys, keep_splits="train,test", normalize="x")
    assert get_values_by_split(tmp_path / "out", "id") == {"train": {0, 1, 2}, "test": {3, 4}}
    assert sm.open(tmp_path / "out", "train").statistics["x"].mean == compute_x([0, 1, 2]).mean()
    streamed = sm.stream(sm.Recipe(**keys, keep_splits=["train", "test"]), "test")
    assert [sample["id"] for sample in streamed] == [3, 4]
    with pytest.raises(sm.UsageError, match=r"a\.h5:test is in no folder, file or group called"):
        convert(tmp_path / "other", **keys, keep_splits="train")


def test_keep_splits_follows_directory_and_file_names(tmp_path):
    paths = ["train/car/a.h5", "train/test.h5", "test/train/a.h5", "more/test.h5"]
    for number, path in enumerate(paths):
        write_h5(tmp_path / "test" / path, id=number)
    convert(tmp_path / "out", tmp_path / "test", sample="file", keep_splits="train,test")
    assert get_values_by_split(tmp_path / "out", "id") == {"train": {0, 1}, "test": {2, 3}}


@pytest.mark.parametrize("earlier", [[], [sm.Slice("subject", "0"), sm.InRange("id", (9, None))]])
def test_dropping_group_feature_keeps_splits(tmp_path, earlier):
    ids = np.arange(200)
    path = write_h5(tmp_path / "a.h5", id=ids, subject=np.stack([ids // 5, ids % 2], axis=1))
    keys = {"input": path, "sample": "row", "split": SPLIT, "group_by": "subject"}
    steps = [*earlier, sm.Drop("subject"), sm.FlatMap(lambda sample: [sample, sample])]
    convert(tmp_path / "kept", **keys, steps=earlier)
    assert list(convert(tmp_path / "out", **keys, steps=steps).features) == ["id"]
    expected = get_values_by_split(tmp_path / "kept", "id")
    assert expected["test"] and get_values_by_split(tmp_path / "out", "id") == expected
    streamed = sm.stream(sm.Recipe(**keys, steps=steps), "test")
    assert {int(sample["id"]) for sample in streamed} == expected["test"]


@pytest.mark.parametrize(("step", "name"), [(sm.Map(dict), "id"), (sm.Rename("id", "n"), "n")])
def test_group_by_dropped_derived_feature_raises(tmp_path, step, name):
    keys = {"sample": "row", "split": SPLIT, "group_by": name, "steps": [step, sm.Drop(name)]}
    with pytest.raises(sm.UsageError, match="must come from the files"):
        convert(tmp_path / "out", write_numbered_rows(tmp_path, 5), **keys)
