"""A recipe that `init` prints converts its files, or `init` says why it has none."""

import contextlib
import io
import re

import h5py
import numpy as np
import pytest
import yaml
from PIL import Image

import shardmill
from shardmill.cli.commands import init

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def run_init(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert init.main(list(arguments)) == 0
    return stdout.getvalue()


def convert_recipe(text, **overrides):
    with open("recipe.yaml", "w") as file:
        file.write(text)
    return shardmill.convert("recipe.yaml", workers=1, progress=False, **overrides).manifest


def enable_optional_lines(text):
    required, _, optional = text.partition("Remove the # to use a line.")
    return required + re.sub(r"(?m)^# ", "", optional)


def read_column(name, split=None):
    return [sample[name].tolist() for sample in shardmill.open("records", split)]


def list_files(directory, split):
    dataset = shardmill.open(directory, split)
    return {dataset.source(index).file for index in range(len(dataset))}


def create_trajectory():
    videos = {f"env/cam{n}_video/frames": np.zeros(7000 + n, np.uint8) for n in range(5)}
    states = {f"env/{name}": np.ones((31, 7)) for name in ("qpos", "qvel", "low", "high")}
    return videos | states | {"env/finger": np.ones(31), "policy/actions": np.ones((30, 4))}


def test_one_trajectory_converts():
    write_hdf5("data/0.h5", create_trajectory())
    convert_recipe(run_init("data"))
    assert read_column("env/qpos") == np.ones((31, 7)).tolist()


def test_trajectories_with_arrays_of_several_lengths_keep_every_array():
    for index in range(3):
        write_hdf5(f"data/{index}.h5", create_trajectory())
    manifest = convert_recipe(run_init("data"))
    assert (manifest.written, manifest.features.keys()) == (3, create_trajectory().keys())


@pytest.mark.parametrize("column_count", [3, 4], ids=["ambiguous", "inferred_as_rows"])
def test_falls_back_to_the_next_layout(column_count):
    row_counts = [5, 5, 5, 2, 2]
    for index, row_count in enumerate(row_counts):
        arrays = {"a": np.ones((5, 3)), "b": np.ones((row_count, column_count))}
        write_hdf5(f"data/{index}.h5", arrays)
    assert convert_recipe(run_init("data")).features.keys() == {"a", "b"}
    assert [len(value) for value in read_column("b")] == row_counts


@pytest.mark.parametrize("odd_arrays", [{}, {"extra": np.zeros(2, "S1")}, {"extra": np.eye(2)}])
def test_falls_back_to_the_features_that_all_files_share(odd_arrays):
    for index in range(5):
        extra = odd_arrays if index % 2 else {"extra": np.zeros(2)}
        write_hdf5(f"data/{index}.h5", {"x": np.ones((2, 3)), "y": [index, index]} | extra)
    text = run_init("data")
    assert "CHECK THIS. Left out 'extra'" in text
    assert convert_recipe(text).features.keys() == {"x", "y"}
    assert read_column("y") == np.repeat(range(5), 2).tolist()


def test_recipe_converts_when_units_differ_between_files():
    for index, units in enumerate(["K", "degC", "K", "degC"]):
        with h5py.File(f"data/{index}.h5", "w") as file:
            file.update({"x": np.eye(2), "y": [0, 1], "temperature": [1.0, 2.0]})
            file["temperature"].attrs["units"] = units
    text = run_init("data")
    assert "units: " not in str(yaml.safe_load(text)["features"]).replace("'", "")
    assert convert_recipe(text).written == 8


def test_trial_reads_values_and_not_only_headers():
    with h5py.File("data/a.h5", "w") as file:
        file.update({"x": np.eye(4), "y": range(4)})
        damaged = file.create_dataset("z", (4,), "f4", compression="gzip")
        damaged.id.write_direct_chunk((0,), b"not deflate data")
    text = run_init("data")
    assert "Left out 'z'" in text
    assert convert_recipe(text).features.keys() == {"x", "y"}


def test_few_invalid_files_are_named_and_cost_no_feature(tmp_path):
    for index in range(12):
        labels = {} if index == 5 else {"y": [index, index]}
        write_hdf5(f"data/{index}.h5", {"x": np.ones((2, 3))} | labels)
    (tmp_path / "data/12.h5").write_bytes(bytes(99))
    text = run_init("data")
    assert "#   5.h5: " in text
    assert "#   12.h5: " in text
    manifest = convert_recipe(text)
    assert (manifest.written, manifest.features.keys()) == (22, {"x", "y"})
    assert yaml.safe_load(text)["max_invalid"] == 2


def test_files_with_nothing_in_common_get_no_recipe(capsys):
    write_hdf5("data/1.h5", {"p": np.ones((4, 3))})
    write_hdf5("data/2.h5", {"q": np.ones(9)})
    with pytest.raises(shardmill.ShardmillError, match=r"(?s)no recipe.*2\.h5: there is no 'p'"):
        init.main(["data"])
    assert capsys.readouterr().out == ""


def test_given_layout_is_never_replaced():
    write_hdf5("data/1.h5", {"x": np.ones((0, 3))})
    with pytest.raises(shardmill.ShardmillError, match="no recipe"):
        run_init("data", "--sample", "row")


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        ("data/pcam_{split}_{role}.h5", ("x", "y")),
        ("data/{role}_{split}.npy", ("X", "y")),
        ("data/{{{split}}} {role}.npy", ("signal", "class")),
    ],
)
def test_files_that_pair_up_become_companions(template, roles):
    for split, labels in {"test": [0, 1], "train": [2, 3, 4]}.items():
        arrays = np.repeat(labels, 4).reshape(-1, 4), np.array(labels)
        for role, array in zip(roles, arrays, strict=True):
            path = template.format(split=split, role=role)
            write_hdf5(path, {role: array}) if path.endswith(".h5") else np.save(path, array)
    convert_recipe(run_init("data"))
    assert read_column(roles[0], "test") == [[0] * 4, [1] * 4]
    assert read_column(roles[1], "train") == [2, 3, 4]


@pytest.mark.parametrize(
    ("directories", "expected_features"),
    [
        (["images", "masks"], {"images", "masks"}),
        (["cat", "dog"], {"image", "label", "class_name"}),
    ],
)
def test_masks_are_companions_and_classes_are_not(tmp_path, directories, expected_features):
    for directory in directories:
        (tmp_path / "data" / directory).mkdir()
        for index in range(2):
            Image.new("L", (4, 4), index).save(f"data/{directory}/{index}.png")
    assert convert_recipe(run_init("data")).features.keys() == expected_features


def test_components_of_a_sparse_matrix_are_not_rows():
    sparse = {"X/data": np.ones(3), "X/indices": [0, 1, 0], "X/indptr": [0, 0, 1, 3]}
    write_hdf5("data/a.h5", sparse | {"obs/age": [7, 8, 9], "obs/position": np.ones((3, 2))})
    text = run_init("data")
    assert "X/data" not in convert_recipe(text).features
    assert read_column("obs/age") == [7, 8, 9]


@pytest.mark.parametrize("flags", [[], ["--tile", "2"]])
def test_split_keeps_each_episode_together(flags):
    for index in range(12):
        write_hdf5(f"data/{index}.h5", {"state": np.ones((6, 3)) * index, "reward": np.ones(6)})
    text = run_init("data/*.h5", *flags)
    assert re.search(r"(?m)^# split: .*\n# group_by: file", text)
    convert_recipe(enable_optional_lines(text))
    train_files, test_files = list_files("records", "train"), list_files("records", "test")
    assert len(train_files) + len(test_files) == len(train_files | test_files) == 12
    assert train_files and test_files


@pytest.mark.parametrize("flags", [[], ["--tile", "2"]])
def test_suggested_split_divides_a_single_file(flags):
    write_hdf5("data/a.h5", {"x": np.arange(120.0).reshape(40, 3), "sample": range(40)})
    manifest = convert_recipe(enable_optional_lines(run_init("data/a.h5", *flags)))
    assert {shard.split for shard in manifest.shards} == {"train", "test"}


def test_root_keeps_splits_when_the_glob_narrows(tmp_path):
    for directory in ("1", "2"):
        (tmp_path / "data" / directory).mkdir()
        for index in range(10):
            write_hdf5(f"data/{directory}/{index}.h5", {"x": np.eye(2), "y": [0, 1]})
    text = run_init("data/*/*.h5")
    assert yaml.safe_load(text)["root"] == str(tmp_path / "data")
    split = {"train": 0.5, "test": 0.5}
    convert_recipe(text, split=split, group_by="file", output="all")
    convert_recipe(text, split=split, group_by="file", output="part", input="data/1/*.h5")
    for name in split:
        assert list_files("part", name) == {f for f in list_files("all", name) if f[0] == "1"}


@pytest.mark.parametrize("seed", range(12))
def test_random_layout_converts_or_is_rejected(seed):
    random = np.random.default_rng(seed)
    paths = ["x", "y", "meta/t", "g0/a", "g0/b", "g1/a", "g1/b"]

    def draw_array():
        shape = random.choice([2, 3, 20], random.integers(4))
        return np.ones(shape, random.choice(["u1", "f4", "S2"]))

    arrays = {path: draw_array() for path in paths if random.random() < 0.7}
    for index in range(random.integers(1, 4)):
        changed = {path: draw_array() for path in paths if random.random() < 0.15}
        write_hdf5(f"data/{index}.h5", arrays | changed)
    try:
        text = run_init("data")
    except shardmill.ShardmillError as error:
        assert re.search(r"(?s)no recipe.*\d\.h5", str(error))
    else:
        assert convert_recipe(text).written > 0
