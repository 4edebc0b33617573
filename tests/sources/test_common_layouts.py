"""The rules for common layouts, and splits that are part of a name."""

import numpy as np
import pytest
import yaml

import shardmill
from shardmill.cli.commands import init, verify
from shardmill.engine.splitters import NameSplitter
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError
from tests.reference import convert, read_column
from tests.sources.harness import load_samples, write_hdf5


def create_array(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


CELLS = {"X": create_array(6, 4), "obs/age": create_array(6), "var/weights": create_array(4, 9)}
GRID = {"u": create_array(5, 5, 3), "time": create_array(5), "latitude": create_array(5) * 2}
DATES = {"time@units": "hours since 2000-01-01", "longitude": create_array(3, 9)}
STEPS = {"actions": create_array(9, 2), "rewards": create_array(9)}
SPLIT_ARRAYS = {
    f"{name}_{split}": values
    for split, count in {"train": 5, "val": 2, "test": 2}.items()
    for name, values in {"x": create_array(count, 3), "y": np.full(count, len(split))}.items()
}


@pytest.mark.parametrize(
    ("contents", "expected_axes"),
    [
        (CELLS, {"X": 0, "obs/age": 0}),
        (
            CELLS | {"obsp/distances": create_array(6, 6), "var/weights": [1] * 4},
            {"X": 0, "obs/age": 0},
        ),
        (GRID | DATES, {"u": 0, "time": 0}),
        (
            {"u": create_array(8, 5), "x": create_array(8, 1), "t": create_array(5, 1)},
            {"u": 1, "t": 0},
        ),
        ({"X": create_array(8, 8, 3, 6), "y": create_array(6, 1)}, {"X": 3, "y": 0}),
        (STEPS | {"metadata/weight": create_array(16, 16)}, {"actions": 0, "rewards": 0}),
    ],
    ids=["anndata", "anndata_graph", "weather", "burgers", "svhn", "d4rl"],
)
def test_rule_selects_rows(tmp_path, contents, expected_axes):
    path = write_hdf5(tmp_path / "a.h5", contents)
    samples = list(shardmill.stream({"input": path}))
    assert samples[0].keys() == expected_axes.keys()
    for name, axis in expected_axes.items():
        expected = np.moveaxis(contents[name], axis, 0)
        np.testing.assert_array_equal([sample[name] for sample in samples], expected)


def test_episodes_with_a_time_column_stay_ambiguous(tmp_path):
    contents = {"t": create_array(9), "position": create_array(9, 3), "map": create_array(4, 4)}
    with pytest.raises(AmbiguousLayoutError):
        load_samples([write_hdf5(tmp_path / f"{index}.h5", contents) for index in range(3)])


@pytest.mark.slow
def test_inferred_axis_is_recorded_for_append_and_verify(tmp_path):
    contents = {"X": create_array(8, 8, 3, 6), "y": create_array(6, 1)}
    for name in "ab":
        write_hdf5(tmp_path / f"{name}.h5", contents)
        manifest = convert(tmp_path / "out", tmp_path / f"{name}.h5", append=True)
    assert (manifest.written, manifest.features["X"].shape) == (12, (8, 8, 3))
    assert verify.main([str(tmp_path / "out"), "--all"]) == 0


@pytest.mark.slow
def test_splits_in_array_names_are_kept_on_request(tmp_path):
    path, output = write_hdf5(tmp_path / "a.h5", SPLIT_ARRAYS), tmp_path / "out"
    with pytest.raises(AmbiguousLayoutError, match="--keep_splits train,"):
        load_samples(path)
    manifest = convert(output, path, keep_splits="train,test")
    assert manifest.splits == {"train": 5, "test": 2}
    assert sorted(manifest.notes) == ["left out 'x_val'", "left out 'y_val'"]
    for split in manifest.splits:
        for name in "xy":
            expected = SPLIT_ARRAYS[f"{name}_{split}"]
            np.testing.assert_array_equal(read_column(output, name, split), expected)
    assert verify.main([str(output), "--all"]) == 0


def test_init_pairs_files_and_keeps_the_splits_in_their_names(tmp_path, capsys):
    for name, values in SPLIT_ARRAYS.items():
        role, split = name.split("_")
        write_hdf5(tmp_path / f"level_2_split_{split}_{role}.h5", {role: values})
    init.main([str(tmp_path)])
    recipe = yaml.safe_load(capsys.readouterr().out)
    assert recipe["keep_splits"] == ["train", "test", "val"]
    assert [sample["y"] for sample in shardmill.stream(recipe, "val")] == [3, 3]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("val2017/1.png", "val"),
        ("seg_test/cat/1.png", "test"),
        ("seg_test/train/1.png", "train"),
        ("train_test_split/x_val.h5", "val"),
        ("data_fold10.h5", "fold10"),
        ("data_fold12.h5", None),
        ("latest_values.h5", None),
    ],
)
def test_split_is_a_whole_name_or_else_a_word(key, expected):
    splitter = NameSplitter(("train", "val", "test", "fold1", "fold10"))
    assert splitter.find_path_split(key) == expected
