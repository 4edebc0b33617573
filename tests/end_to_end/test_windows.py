import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.cli.commands import verify
from shardmill.engine.scan.stage import Scanner
from shardmill.sources import windows
from tests.reference import convert, read_column, write_h5

X = np.random.default_rng(0).normal(size=(60, 3))
WINDOWS = {"x": [-2, 0], "target": {"from": "x", "offsets": [3]}}


def write_series(directory, stops, **arrays):
    for index, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        time = np.arange(start, stop)
        columns = {name: values[time] for name, values in arrays.items()}
        write_h5(directory / f"part{index}.h5", x=X[time], time=time, **columns)
    return str(directory / "part*.h5")


def convert_windows(tmp_path, glob, **keys):
    convert(tmp_path / "out", glob, **{"sample": "window", "window": WINDOWS, **keys})
    verify.main([str(tmp_path / "out"), "--all", "--source"])
    return lambda name, split=None: read_column(tmp_path / "out", name, split)


@pytest.fixture(params=["large partitions", "small partitions", "independent partitions"])
def partition_size(request, monkeypatch):
    if request.param != "large partitions":
        monkeypatch.setattr(windows, "PARTITION_ROWS", 4)
    if request.param == "independent partitions":  # As if each were the first of a task.
        scan_partition = Scanner._scan_partition

        def scan_without_state(self, entry):
            self._window_rows._partition = None
            return scan_partition(self, entry)

        monkeypatch.setattr(Scanner, "_scan_partition", scan_without_state)


def test_windows_stay_inside_each_file(tmp_path):
    read = convert_windows(tmp_path, write_series(tmp_path, [20, 24, 60]))
    time = np.r_[2:17, 26:57]
    assert np.array_equal(read("time"), time)
    assert np.array_equal(read("x"), X[time[:, None] + [-2, 0]])
    assert np.array_equal(read("target"), X[time[:, None] + 3])


def test_padding_repeats_edge_row_and_adds_mask(tmp_path):
    glob = write_series(tmp_path, [2, 10])
    read = convert_windows(tmp_path, glob, window={"x": "-1:3"}, edge="pad")
    unclipped = np.arange(10)[:, None] + np.arange(-1, 3)
    rows = np.r_[unclipped[:2].clip(0, 1), unclipped[2:].clip(2, 9)]
    assert np.array_equal(read("x"), X[rows])
    assert np.array_equal(read("x/mask"), rows == unclipped)


@pytest.mark.usefixtures("partition_size")
@pytest.mark.parametrize("edge", ["drop", "pad"])
def test_statistics_count_each_used_row_once(tmp_path, edge):
    is_kept = np.random.default_rng(1).random(60) < 0.4
    glob = write_series(tmp_path, [1, 2, 3, 20, 21, 23, 60], kept=is_kept.astype(int))
    keys = {"steps": [sm.InRange("kept", 1, 1)], "normalize": {"x": {"axis": 1}}}
    read = convert_windows(tmp_path, glob, concat=True, edge=edge, **keys)
    time = np.arange(60) if edge == "pad" else np.arange(2, 57)
    rows = (time[is_kept[time], None] + [-2, 0, 3]).clip(0, 59)
    used = X[np.unique(rows)]
    expected = (X[rows] - used.mean(axis=0)) / used.std(axis=0)
    np.testing.assert_allclose(read("x"), expected[:, :2])
    np.testing.assert_allclose(read("target"), expected[:, 2:])


@pytest.mark.usefixtures("partition_size")
@pytest.mark.parametrize("stops", [[60], [29, 30, 31, 60], [33, 60]])
def test_split_by_order_shares_no_row(tmp_path, stops):
    keys = {"split": {"train": 0.5, "test": 0.5}, "split_by": "order", "normalize": "x"}
    read = convert_windows(tmp_path, write_series(tmp_path, stops), concat=True, **keys)
    assert np.array_equal(read("time", "train"), np.arange(2, 24))
    assert np.array_equal(read("time", "test"), np.arange(29, 57))
    statistics = sm.open(tmp_path / "out", "train").statistics
    np.testing.assert_allclose(statistics["target"].mean, X[:27].mean())


def test_windows_cross_values_of_one_split_only(tmp_path):
    glob = write_series(tmp_path, [25, 60], year=np.arange(60) // 20)
    keys = {"split_by": "year", "split": {"train": [0, 1], "test": [2]}}
    read = convert_windows(tmp_path, glob, concat=True, **keys)
    assert np.array_equal(read("time", "train"), np.arange(2, 37))
    assert np.array_equal(read("time", "test"), np.arange(42, 57))


def test_windows_share_no_row_if_split_feature_is_cast(tmp_path):
    glob = write_series(tmp_path, [60], is_test=np.arange(60) >= 40)
    keys = {"split_by": "is_test", "split": {"train": [0], "test": [1]}}
    read = convert_windows(tmp_path, glob, steps=[sm.Cast("is_test", "int64")], **keys)
    assert np.array_equal(read("time", "train"), np.arange(2, 37))
    assert np.array_equal(read("time", "test"), np.arange(42, 57))


@pytest.mark.parametrize(
    "keys",
    [
        {"group_by": "episode", "folds": 2},
        {"split_by": "episode", "split": {"train": [0], "test": [1]}},
    ],
)
def test_function_that_changes_split_feature_is_refused(tmp_path, keys):
    glob = write_series(tmp_path, [60], episode=np.zeros(60, int))
    steps = [sm.Map(lambda sample: sample | {"episode": sample["time"] // 30})]
    with pytest.raises(sm.ShardmillError, match=r"the steps change 'episode' in part0.h5\[30\]"):
        convert_windows(tmp_path, glob, steps=steps, **keys)


@pytest.mark.parametrize("steps", [[], [sm.Drop("episode")]])
def test_windows_stay_inside_each_group(tmp_path, steps):
    glob = write_series(tmp_path, [60], episode=np.arange(60) // 10)
    keys = {"group_by": "episode", "split": {"train": 0.5, "test": 0.5}, "steps": steps}
    read = convert_windows(tmp_path, glob, **keys)
    expected = [time for time in range(60) if 2 <= time % 10 < 7]
    assert sorted(read("time", ["train", "test"])) == expected


def test_function_may_keep_split_feature(tmp_path):
    glob = write_series(tmp_path, [25, 60], episode=np.arange(60) // 10)
    steps = [sm.Rename("episode", "group_id"), sm.FlatMap(lambda sample: [sample, sample])]
    keys = {"sample": "window", "window": WINDOWS, "concat": True, "steps": steps}
    convert(tmp_path / "out", glob, group_by="group_id", folds=2, **keys)
    expected = np.repeat([time for time in range(60) if 2 <= time % 10 < 7], 2)
    assert np.array_equal(
        sorted(read_column(tmp_path / "out", "time", ["fold0", "fold1"])), expected
    )


@pytest.mark.parametrize("sample", ["row", "window"])
def test_repeated_array_is_whole_in_each_sample(tmp_path, sample):
    write_h5(tmp_path / "a.h5", x=X[:8], latitude=np.arange(8.0))
    features = {"x": "x", "latitude": {"path": "latitude", "repeat": True}}
    keys = {"sample": sample, "window": {"x": [0]} if sample == "window" else {}}
    read = convert_windows(tmp_path, str(tmp_path / "a.h5"), features=features, **keys)
    assert np.array_equal(read("latitude"), np.tile(np.arange(8.0), (8, 1)))


def test_corrupt_row_rejects_the_windows_that_need_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["time"] = np.arange(60)
        x = file.create_dataset("x", data=X, chunks=(1, 3), compression="gzip")
        x.id.write_direct_chunk((30, 0), b"corrupt chunk")
    convert(
        tmp_path / "out", str(tmp_path / "a.h5"), sample="window", window=WINDOWS, max_invalid=3
    )
    expected = np.setdiff1d(np.arange(2, 57), [27, 30, 32])
    assert np.array_equal(read_column(tmp_path / "out", "time"), expected)


def test_append_adds_the_windows_of_new_files(tmp_path):
    glob = write_series(tmp_path, [20])
    convert_windows(tmp_path, glob)
    write_h5(tmp_path / "part1.h5", x=X[20:], time=np.arange(20, 60))
    assert np.array_equal(convert_windows(tmp_path, glob, append=True)("time"), np.r_[2:17, 22:57])


def test_stream_crosses_files(tmp_path):
    glob = write_series(tmp_path, [20, 21, 60])
    recipe = sm.Recipe(input=glob, sample="window", window=WINDOWS, concat=True)
    (batch,) = sm.stream(recipe).batches(64)
    assert np.array_equal(batch["target"][:, 0], X[5:])


def test_gap_between_files_is_an_error(tmp_path):
    glob = write_series(tmp_path, [20, 21, 60])
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(sm.ShardmillError, match=r"part2.h5 does not continue part0.h5.*19 to 21"):
        convert_windows(tmp_path, glob, concat=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window": {"y": [0]}}, "'y' is not a feature"),
        ({"window": {"x": 77}}, "a quoted range"),
        ({"window": {"time": {"from": "x", "offsets": [1]}}}, "already a feature"),
        ({"split": {"train": 0.5, "test": 0.5}}, "would leak"),
        ({"split": {"train": 0.5, "test": 0.5}, "group_by": "x"}, "not known for each row"),
        ({"concat": True, "append": True}, "cannot extend a concat"),
        ({"normalize": {"x": {"per_element": True}}}, "share the statistics"),
    ],
)
def test_invalid_recipe_is_refused(tmp_path, keys, message):
    with pytest.raises(sm.UsageError, match=message):
        convert_windows(tmp_path, write_series(tmp_path, [60]), **keys)
