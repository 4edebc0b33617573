import json
import math

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.beam_pipelines import calorimeter
from shardmill.beam_pipelines.calorimeter import GridLabels
from shardmill.core.batch import Batch, Keys, Note
from shardmill.core.errors import ShardmillError, UsageError
from tests.beam_pipelines.reference import manifest_of, published, run

pytestmark = pytest.mark.slow

SHAPE = CHANNELS, HEIGHT, WIDTH = 2, 40, 100


def compute_reference_label(objects, grid_h=2, grid_w=4):
    label = np.zeros((grid_h, grid_w, 7), np.float32)
    for row in objects.tolist():
        if row[0] == 1:
            x, width = row[1] / (WIDTH / grid_w), row[3] / (WIDTH / grid_w)
            y, height = row[2] / (HEIGHT / grid_h), row[4] / (HEIGHT / grid_h)
            classes = sum(row[5:10]), sum(row[10:12])
            label[math.floor(y), math.floor(x)] = x, y, width, height, 1, *classes
    return label


def make_events(count, seed, objects=3):
    random = np.random.default_rng(seed)
    truth = np.zeros((count, objects, 14), np.float32)
    truth[..., 0] = random.random((count, objects)) < 0.8
    truth[..., 1:5] = random.uniform(0, [WIDTH, HEIGHT, 20, 20], (count, objects, 4))
    truth[..., 5:] = np.eye(9)[random.integers(0, 9, (count, objects))]
    return {"raw": random.random((count, CHANNELS, HEIGHT, WIDTH + 1)), "truth": truth}


def write_inputs(directory, files, **keys):
    for name, arrays in files.items():
        with h5py.File(directory / f"{name}.h5", "w") as file:
            file.update(arrays)
    data = {"input_file_glob": f"{directory}/*.h5", "image_shape": SHAPE, "classes": ["b", "other"]}
    config = {"data_handling": data | keys, "training": {"batch_size": 2}, "loss": None}
    (directory / "config.json").write_text(json.dumps(config, indent="\t"))
    return directory / "config.json"


def assert_samples_equal(loader, files):
    expected = [pair for item in files for pair in zip(item["raw"], item["truth"], strict=True)]
    for sample, (raw, truth) in zip(loader, expected, strict=True):
        assert sample.keys() == {"image", "label"}
        np.testing.assert_array_equal(sample["image"], raw[..., :-1].astype("f4"), strict=True)
        np.testing.assert_array_equal(sample["label"], compute_reference_label(truth), strict=True)


def test_shards_and_streams_split_files_in_lexicographic_order(tmp_path):
    files = {"10": make_events(3, 0), "2": make_events(2, 1, objects=5), "9": make_events(4, 2)}
    config = write_inputs(tmp_path, files)
    run("calorimeter", "-c", config, "--output", tmp_path / "out", workers=2)
    for split, names in {"train": ["10"], "validation": ["2", "9"]}.items():
        expected = [files[name] for name in names]
        assert_samples_equal(shardmill.open(tmp_path / "out", split), expected)
        assert_samples_equal(shardmill.stream(calorimeter.recipe(config), split), expected)


@given(st.integers(0, 999), st.integers(0, 9), st.integers(1, 7), st.integers(1, 7))
def test_grid_labels_match_reference_loop(seed, objects, grid_h, grid_w):
    truth = make_events(4, seed, objects)["truth"]
    batch = Batch({"truth": truth}, Keys((), *np.zeros((3, 4), int)))
    result, *notes = GridLabels(HEIGHT, WIDTH, grid_h, grid_w)(batch)
    expected = np.stack([compute_reference_label(item, grid_h, grid_w) for item in truth])
    np.testing.assert_array_equal(result.arrays["label"], expected)
    present = truth[truth[..., 0] == 1]
    counts = [len(present) - expected[..., 4].sum(), present[:, 12:].sum()]
    assert all(isinstance(note, Note) for note in notes)
    assert [note.count for note in notes] == [count for count in counts if count]


def test_out_of_bounds_object_rejects_only_its_event(tmp_path):
    arrays = make_events(5, 0, objects=2)
    truth = arrays["truth"]
    truth[..., 0], truth[..., 5:], truth[..., 1:3] = 1, np.eye(9)[0], 5
    truth[0, 1, 1], truth[1, 0, 2], truth[2, 0, 3] = -0.5, HEIGHT, np.nan
    truth[3, 0, :2] = 0, -7
    truth[4, 1, 5:] = np.eye(9)[8]
    config, out = (
        write_inputs(tmp_path, {"a": arrays}, training_to_validation_ratio=1),
        tmp_path / "out",
    )
    with pytest.raises(ShardmillError, match=r"a.h5\[0\]: object 1 .* x -0.5"):
        run("calorimeter", "-c", config, "--output", out)
    assert published(out) == []
    run("calorimeter", "-c", config, "--output", out, "--max_invalid", 3)
    assert_samples_equal(shardmill.open(out), [{name: item[3:] for name, item in arrays.items()}])
    counts = {text[:19]: count for text, count in manifest_of(out)["notes"].items()}
    assert counts["an object was overw"] == counts["an object has no cl"] == 1


def test_shape_mismatch_with_config_is_reported(tmp_path):
    valid = make_events(3, 0)
    files = {
        "good": valid,
        "narrow": valid | {"raw": valid["raw"][..., :-1]},
        "short": valid | {"truth": valid["truth"][:2]},
        "thin": valid | {"truth": valid["truth"][..., :9]},
    }
    with pytest.raises(ShardmillError) as error_info:
        run("calorimeter", "-c", write_inputs(tmp_path, files), "--output", tmp_path / "out")
    narrow, short, thin = sorted(str(error_info.value).splitlines()[1:-1])
    assert "narrow.h5" in narrow and "(2, 40, 100), not (2, 40, 101)" in narrow
    assert "short.h5" in short and "truth" in short and "raw" in short
    assert "thin.h5" in thin and "(3, 9), not (any, 14)" in thin


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": ["a", "b", "c"]}, "data_handling.classes: .* not 3"),
        ({"image_shape": [2, 40]}, "data_handling.image_shape"),
        ({"training_to_validation_ratio": 4}, "training_to_validation_ratio: .* found 4"),
        ({"grid_w": 10**9}, "grid_w"),
    ],
)
def test_invalid_config_raises_usage_error(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        calorimeter.recipe(write_inputs(tmp_path, {}, **keys))


def test_grid_and_ratio_are_read_from_config(tmp_path):
    files = {name: make_events(1, 0) for name in "abcd"}
    config = write_inputs(tmp_path, files, grid_h=5, grid_w=3, training_to_validation_ratio=0.8)
    (batch,) = shardmill.stream(calorimeter.recipe(config), "train").batches(9)
    np.testing.assert_array_equal(
        batch["label"], [compute_reference_label(files["a"]["truth"][0], 5, 3)] * 3
    )


def test_tf_dataset_repeats_samples_of_its_rank(tmp_path):
    arrays = make_events(6, 0)
    config = json.loads(
        write_inputs(tmp_path, {"a": arrays}, training_to_validation_ratio=1).read_text()
    )
    first_pixels = []
    for rank in range(2):
        batches = list(calorimeter.tf_dataset(config | {"rank": rank, "nranks": 2}).take(4))
        assert [label.shape for _, label in batches] == [(2, 2, 4, 7), (1, 2, 4, 7)] * 2
        first_pixels += [float(item[0, 0, 0]) for images, _ in batches[:2] for item in images]
    assert sorted(first_pixels) == sorted(arrays["raw"][:, 0, 0, 0].astype("f4").tolist())
