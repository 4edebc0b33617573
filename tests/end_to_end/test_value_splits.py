"""Splits by value, stratified splits, folds, `fit_splits` and `deduplicate`."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.cli.commands import verify
from shardmill.launcher.preflight import run_preflight
from tests.reference import convert, read_column, read_rejections, write_h5

pytestmark = pytest.mark.slow


def convert_rows(directory, **keys):
    return convert(directory / "out", directory / "*.h5", sample="row", **keys)


def read_frame(directory, manifest, *names):
    frames = (
        pd.DataFrame({name: read_column(directory / "out", name, split) for name in names}).assign(
            split=split
        )
        for split in manifest.splits
    )
    return pd.concat(frames, ignore_index=True)


def update_recorded_recipe(directory, **changes):
    content = json.loads((path := directory / "out/manifest.json").read_text())
    content["recipe"] |= changes
    path.write_text(json.dumps(content))


def test_split_by_part_rejects_unlisted_values(tmp_path, capsys):
    for year in range(2017, 2021):
        write_h5(tmp_path / f"y{year}.h5", x=np.full(3, year))
    split = {"train": [2017, 2018], "test": [2019]}
    keys = {"pattern": "y{year:d}.h5", "split_by": "year", "split": split, "max_invalid": 3}
    recipe = shardmill.Recipe(
        input=tmp_path / "*.h5", output=tmp_path / "out", sample="row", **keys
    )
    run_preflight(recipe)
    assert re.search(r"6  train\s+3  test", capsys.readouterr().out)
    assert convert_rows(tmp_path, **keys).invalid == {"unknown split": 3}
    assert "'year' is '2020'" in read_rejections(tmp_path / "out")[0]["detail"]
    for name, years in split.items():
        expected = np.repeat(years, 3).tolist()
        assert read_column(tmp_path / "out", "x", name).tolist() == expected
        assert [sample["x"] for sample in shardmill.stream(recipe, name)] == expected
    verify.main([str(tmp_path / "out"), "--all"])
    update_recorded_recipe(tmp_path, split={"train": ["2017"], "test": ["2018", "2019"]})
    with pytest.raises(shardmill.ShardmillError, match=r"'train' leaks: it holds y2018.h5\[0\]"):
        verify.main([str(tmp_path / "out")])


def test_feature_values_name_the_splits(tmp_path):
    write_h5(tmp_path / "a.h5", x=np.arange(3), subset=[b"test", b"train", b"test"])
    convert_rows(tmp_path, split_by="subset", keep_splits=["train", "test"])
    assert read_column(tmp_path / "out", "x", "test").tolist() == [0, 2]


def test_stratify_divides_each_class_and_append_continues(tmp_path):
    keys = {"split": {"train": 0.8, "test": 0.2}, "stratify": "label"}
    write_h5(tmp_path / "a.h5", label=np.repeat([0, 1, 2], [100, 10, 7]))
    counts = read_frame(tmp_path, convert_rows(tmp_path, **keys), "label").value_counts()
    assert counts.unstack().to_dict("list") == {"train": [80, 8, 6], "test": [20, 2, 1]}
    write_h5(tmp_path / "b.h5", label=np.repeat([2, 3], [3, 5]))
    manifest = convert_rows(tmp_path, append=True, **keys)
    counts = read_frame(tmp_path, manifest, "label").value_counts()
    assert counts.unstack().to_dict("list") == {"train": [80, 8, 8, 4], "test": [20, 2, 2, 1]}


def test_stratified_folds_keep_groups_and_fit_statistics(tmp_path):
    random = np.random.default_rng(0)
    patients = np.repeat(np.arange(100), random.integers(1, 5, 100))
    x = random.normal(size=len(patients))
    write_h5(tmp_path / "a.h5", patient=patients, label=patients % 5 == 0, x=x, raw=x)
    fit_splits = ["fold0", "fold2"]
    keys = {"folds": 5, "stratify": "label", "group_by": "patient", "fit_splits": fit_splits}
    frame = read_frame(tmp_path, convert_rows(tmp_path, normalize="x", **keys), "label", "x", "raw")
    counts = pd.crosstab(frame["label"], frame["split"])
    assert counts.shape == (2, 5)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1
    fitted = frame["raw"][frame["split"].isin(fit_splits)]
    np.testing.assert_allclose(frame["x"], (frame["raw"] - fitted.mean()) / fitted.std(ddof=0))

    write_h5(tmp_path / "b.h5", patient=patients, label=patients % 2 == 0, x=x, raw=x)
    manifest = convert_rows(tmp_path, normalize="x", append=True, **keys)
    assert (
        read_frame(tmp_path, manifest, "patient").groupby("patient")["split"].nunique().max() == 1
    )
    verify.main([str(tmp_path / "out"), "--all"])
    update_recorded_recipe(tmp_path, fit_splits=["absent"])
    with pytest.raises(shardmill.ShardmillError, match="The statistics of 'x' leak"):
        verify.main([str(tmp_path / "out")])


def test_class_too_small_for_folds(tmp_path):
    write_h5(tmp_path / "a.h5", label=[1, 1, 1, 7, 7])
    with pytest.raises(
        shardmill.ShardmillError, match=r"is 7, as in a.h5\[3\], has 2 samples.*3 folds"
    ):
        convert_rows(tmp_path, folds=3, stratify="label")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"folds": 2, "normalize": "x"}, "fit_splits"),
        ({"folds": 2, "fit_splits": ["fold2"]}, "the splits are fold0, fold1"),
        ({"folds": 2, "split": {"a": 1}}, "only one of split and folds"),
        ({"stratify": "x"}, "stratify needs folds or a split"),
        ({"split_by": "ordr", "split": {"a": 1}}, "Did you mean 'order'"),
        ({"split": {"a": [1]}}, "split_by must name"),
        ({"split_by": "x", "split": {"a": [1], "b": [1]}}, "'1' for both a and b"),
    ],
)
def test_conflicting_keys_are_refused(keys, message):
    with pytest.raises(shardmill.UsageError, match=message):
        shardmill.Recipe(**keys)


def test_deduplicate_matches_pandas_across_splits_and_appends(tmp_path):
    x = np.random.default_rng(0).integers(0, 12, (300, 2))
    expected = pd.DataFrame(x).drop_duplicates().index
    keys = {"deduplicate": ["x"], "split": {"train": 0.5, "test": 0.5}, "normalize": "x"}
    for name, ids in (("a", np.arange(100)), ("b", np.arange(100, 200))):
        write_h5(tmp_path / f"{name}.h5", id=ids, x=x[ids])
    convert_rows(tmp_path, **keys)
    train_ids = read_column(tmp_path / "out", "id", "train")
    mean = shardmill.open(tmp_path / "out", "train").statistics["x"].mean
    assert mean == pytest.approx(x[train_ids].mean())

    write_h5(tmp_path / "c.h5", id=np.arange(200, 300), x=x[200:])
    manifest = convert_rows(tmp_path, append=True, **keys)
    assert sorted(read_frame(tmp_path, manifest, "id")["id"]) == expected.tolist()
    assert (manifest.found, manifest.filtered) == (300, {"duplicate": 300 - len(expected)})
    with pytest.raises(shardmill.UsageError, match="compare all samples"):
        shardmill.stream(shardmill.Recipe(input=tmp_path / "*.h5", deduplicate="x"))


def test_deduplicate_keeps_the_first_valid_sample(tmp_path):
    write_h5(tmp_path / "a.h5", text=[b"a", b"a", b"a", b"b"], count=[300, 1, 2, 3])
    keys = {"steps": [{"cast": {"count": "uint8"}}], "max_invalid": 1}
    convert_rows(tmp_path, deduplicate="text", **keys)
    assert read_column(tmp_path / "out", "count").tolist() == [1, 3]


def test_deduplicate_ignores_samples_with_another_schema(tmp_path):
    write_h5(tmp_path / "a.h5", x=[1], y=[0.5])
    write_h5(tmp_path / "b.h5", x=[1, 2], y=[0, 0])
    keys = {"deduplicate": "x", "max_invalid": 2}
    convert_rows(tmp_path, **keys)
    write_h5(tmp_path / "c.h5", x=[3], y=[0.5])
    write_h5(tmp_path / "d.h5", x=[3, 2], y=[0, 0])
    convert_rows(tmp_path, append=True, **keys)
    assert read_column(tmp_path / "out", "x").tolist() == [1, 2, 3]


def test_resumed_run_keeps_the_survey(tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise shardmill.ShardmillError("injected")

    write_h5(tmp_path / "a.h5", x=[1, 1, 2])
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.engine.publish.stage._commit_dataset", raise_error)
        with pytest.raises(shardmill.ShardmillError, match="injected"):
            convert_rows(tmp_path, deduplicate="x")
    convert_rows(tmp_path, deduplicate="x")
    write_h5(tmp_path / "b.h5", x=[2, 3])
    convert_rows(tmp_path, deduplicate="x", append=True)
    assert read_column(tmp_path / "out", "x").tolist() == [1, 2, 3]
