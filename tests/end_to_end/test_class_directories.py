"""A directory that holds a split is never a class."""

from pathlib import Path

import pytest
from PIL import Image

import shardmill

pytestmark = pytest.mark.slow

KEEP_SPLITS = {"input": "images", "keep_splits": ["train", "test"]}
NO_SPLITS = {"input": "images"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_directories(directories, keys):
    """Converts one image in each directory, and returns the sorted class names of all records."""
    for index, directory in enumerate(directories):
        Path("images", directory).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(f"images/{directory}/{index}.png")
    recipe = shardmill.Recipe(output="out", **keys)
    shardmill.convert(recipe, workers=1, progress=False)
    samples = [sample for split in recipe.splits for sample in shardmill.open("out", split=split)]
    assert len(samples) == len(directories)
    return sorted(sample["class_name"].decode() for sample in samples if "label" in sample)


@pytest.mark.parametrize(
    ("directories", "keys"),
    [
        (["train", "test"], KEEP_SPLITS),
        (["train/train", "test/test"], KEEP_SPLITS),
        (["a", "b"], {"input": "images", "keep_splits": ["a", "b"]}),
        (["a", "b"], {"split_inputs": {"train": "images/a/*", "test": "images/b"}}),
        (["x/a", "y/a", "x/b"], {"split_inputs": {"a": "images/*/a/*", "b": "images/*/b/*"}}),
        (["Training", "Validation", "test"], NO_SPLITS),
        (["train2017", "val2017", "unlabeled2017"], NO_SPLITS),
        (["seg_train", "seg_test"], NO_SPLITS),
    ],
)
def test_split_directories_give_no_labels(directories, keys):
    assert convert_directories(directories, keys) == []


@pytest.mark.parametrize(
    ("directories", "keys"),
    [
        (["train/car", "train/train", "test/train"], KEEP_SPLITS),
        (["train/car", "test/train"], NO_SPLITS),
        (["car", "train"], NO_SPLITS),
        (["bullet_train", "steam_train"], NO_SPLITS),
        (["bullet_train", "test_tube", "cat"], NO_SPLITS),
        (
            ["a/cat", "a/train", "b/cat"],
            {"split_inputs": {"train": "images/a", "test": "images/b/cat/*"}},
        ),
    ],
)
def test_class_named_like_a_split_stays_a_class(directories, keys):
    assert convert_directories(directories, keys) == sorted(Path(d).name for d in directories)


@pytest.mark.parametrize(
    "keys",
    [KEEP_SPLITS, NO_SPLITS, {"split_inputs": {"train": "images/train", "test": "images/test"}}],
)
def test_unlabelled_split_beside_classes_is_an_error(keys):
    with pytest.raises(shardmill.UsageError, match=r"(?s)test/2\.png.*--features image"):
        convert_directories(["train/cat", "train/dog", "test"], keys)


def test_requested_label_is_not_taken_from_split_directories():
    with pytest.raises(shardmill.UsageError, match="holds a split, not a class"):
        convert_directories(["train", "test"], KEEP_SPLITS | {"features": ["image", "label"]})
