import shutil

import numpy as np
import pytest

import shardmill
from shardmill.cli.commands import report, verify
from shardmill.core.errors import ShardmillError, UsageError
from tests.beam_pipelines.reference import framed, manifest_of, published, records_of, run

pytestmark = pytest.mark.slow


def convert(directory, output, seed=0, **settings):
    x = np.random.default_rng(seed).normal(5, 2, (40, 2, 3)).astype("f4")
    np.savez(directory / f"{seed}.npz", x=x, y=np.arange(40, dtype="i2"))
    recipe = shardmill.Recipe(input=directory / f"{seed}.npz", sample="row", normalize="x:1")
    settings |= {"split": "train=0.7,test=0.3", "records_per_shard": 10}
    shardmill.convert(recipe, output=output, workers=1, progress=False, **settings)
    return output


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    return convert(directory, directory / "ds", compression="none")


@pytest.fixture
def ds(original, tmp_path):
    return shutil.copytree(original, tmp_path / "ds")


def test_samples_and_statistics_are_preserved(ds, tmp_path):
    out = tmp_path / "out"
    (ds / "report.html").write_text("<p>No records")
    run("reshard", "--input", ds, "--output", out, "--num_shards", 1)
    for split in ("train", "test"):
        before, after = (shardmill.open(directory, split=split) for directory in (ds, out))
        assert after.features == before.features
        np.testing.assert_equal(list(after), list(before))
        np.testing.assert_array_equal(after.statistics["x"].mean, before.statistics["x"].mean)
    assert manifest_of(out)["normalized_from"] == {"x": "float32"}
    assert manifest_of(out)["recipe"]["normalize"] == manifest_of(ds)["recipe"]["normalize"]
    assert verify.main([str(out), "--all"]) == 0
    with pytest.raises(ShardmillError, match=r"other settings \(num_shards\)"):
        run("reshard", "--input", ds, "--output", out, "--num_shards", 2)


@pytest.mark.parametrize("input_name", ["ds", "."])
def test_dataset_directory_selects_only_listed_shards(ds, tmp_path, capsys, input_name):
    out = ds / "resharded"
    shutil.copytree(ds, tmp_path / "copy")
    (tmp_path / "copy").rename(ds / "backup")
    (ds / "old/deep").mkdir(parents=True)
    for name in ("train-more.tfrecord", "old/a.tfrecord", "old/deep/b.tfrecord"):
        (ds / name).write_bytes(framed([b"stray"]))
    (ds / "notes.txt").write_text("No records")
    unlisted_count = 4 + len(manifest_of(ds)["shards"])
    for shards in (1, 2):  # The second run also matches the output of the first.
        flags = ["--output", out, "--num_shards", shards, "--overwrite"]
        run("reshard", "--input", tmp_path / input_name, *flags)
        assert f"left out {unlisted_count} files" in capsys.readouterr().out
        for split in ("train", "test"):
            assert records_of(out, split) == records_of(ds, split)
        assert manifest_of(out)["features"] == manifest_of(ds)["features"]


def test_unlisted_files_do_not_replace_missing_shards(ds, tmp_path):
    for path in ds.glob("*.tfrecord"):
        path.rename(path.with_suffix(".old"))
    with pytest.raises(ShardmillError, match="of the shards that its manifest lists"):
        run("reshard", "--input", ds, "--output", tmp_path / "out")


def test_nested_shards_keep_splits_for_directory_input(tmp_path):
    ds = convert(tmp_path, tmp_path / "ds", name_template="data/{split}/{index}.gz")
    run("reshard", "--input", ds, "--output", tmp_path / "out")
    assert records_of(tmp_path / "out", "test") == records_of(ds, "test")


def test_append_requires_same_record_schema(ds, tmp_path):
    out, first = tmp_path / "out", ds / "train-00000.tfrecord"
    run("reshard", "--input", first, "--output", out)
    run("reshard", "--input", ds / "train*", "--output", out, "--append")
    np.testing.assert_equal(list(shardmill.open(out)), list(shardmill.open(ds, split="train")))
    assert report.main([str(out)]) == 0
    (tmp_path / "other").write_bytes(framed([b"no example"]))
    with pytest.raises(ShardmillError, match="other settings"):
        run("reshard", "--input", tmp_path / "other", "--output", out, "--append")


def test_only_common_metadata_is_inherited(ds, tmp_path, capsys):
    other, out = convert(tmp_path, tmp_path / "other", seed=1), tmp_path / "out"
    run("reshard", "--input", ds, other, "--output", out)
    assert "differ in their statistics" in capsys.readouterr().out
    merged = shardmill.open(out, split="train")
    assert list(merged.features) == ["x", "y"] and not merged.statistics
    (tmp_path / "foreign").write_bytes(framed([b"no example"]))
    run("reshard", "--input", ds, tmp_path / "foreign", "--output", out, "--overwrite")
    assert "unparsed" in capsys.readouterr().out
    assert shardmill.open(out, split="train")[-1] == {"record": b"no example"}


@pytest.mark.parametrize(
    ("deleted_glob", "globs"),
    [
        ("train-00001*", [""]),
        ("train-00001*", ["train*"]),
        ("train-00001*", ["train-00000.tfrecord", "train-00002.tfrecord"]),
        ("test*", [""]),
        ("test*", ["*.{tfrecord,gz}"]),
    ],
)
def test_missing_shard_fails_run(ds, tmp_path, deleted_glob, globs):
    paths = sorted(ds.glob(deleted_glob))
    for path in paths:
        path.unlink()
    with pytest.raises(ShardmillError, match=paths[0].name):
        run("reshard", "--input", *(ds / glob for glob in globs), "--output", tmp_path / "out")


def test_unrequested_shards_may_be_missing(ds, tmp_path):
    for path in ds.glob("test*"):
        path.unlink()
    run("reshard", "--input", ds / "train*", "--output", tmp_path / "out")
    assert records_of(tmp_path / "out") == records_of(ds, "train")


@pytest.mark.parametrize(("record_count", "indexed"), [(0, True), (0, False), (3, False)])
def test_shard_truncated_at_record_boundary_fails_run(ds, tmp_path, record_count, indexed):
    (ds / "train-00000.tfrecord").write_bytes(framed(records_of(ds, "train")[:record_count]))
    if not indexed:
        shutil.rmtree(ds / "index")
    with pytest.raises(ShardmillError, match=r"train-00000.tfrecord.*the manifest says"):
        run("reshard", "--input", ds, "--output", tmp_path / "out")
    assert published(tmp_path / "out") == []


def test_output_cannot_be_an_input(ds, tmp_path):
    before = records_of(ds)
    (ds / "more.tfrecord").write_bytes(framed([b"more"]))
    (tmp_path / "link").symlink_to(ds)
    for output in (ds, tmp_path / "link"):
        with pytest.raises(UsageError, match="its own input"):
            run("reshard", "--input", ds / "*.tfrecord", "--output", output, "--overwrite")
    assert records_of(ds) == before


def test_overwrite_allows_output_in_input_directory(tmp_path, capsys):
    (tmp_path / "a-00000-of-00002").write_bytes(framed([b"1", b"2"]))
    run("reshard", "--input", tmp_path, "--output", tmp_path)
    assert "only 1 of the 2 files a-*-of-00002" in capsys.readouterr().out
    (tmp_path / "a-00001-of-00002").write_bytes(framed([b"3"]))
    run("reshard", "--input", tmp_path, "--output", tmp_path, "--overwrite")
    assert "only" not in capsys.readouterr().out
    assert records_of(tmp_path) == [b"1", b"2", b"3"]


def test_resplitting_grouped_samples_requires_group_by(tmp_path):
    ds = convert(tmp_path, tmp_path / "ds", group_by="y")
    flags = ["--input", ds, "--output", tmp_path / "out", "--split", "a=0.5,b=0.5"]
    with pytest.raises(UsageError, match="accept that leak"):
        run("reshard", *flags)
    for feature in ("y", "record"):
        with pytest.raises(UsageError, match="only sample or file"):
            run("reshard", *flags, "--group_by", feature)
    run("reshard", *flags, "--group_by", "sample")
    assert sorted(records_of(tmp_path / "out")) == sorted(records_of(ds))
    assert not manifest_of(tmp_path / "out")["notes"]


def test_nested_shards_keep_splits_for_glob_input(tmp_path):
    ds = convert(tmp_path, tmp_path / "ds", name_template="a/b/{split}/{index}.gz")
    run("reshard", "--input", ds / "a/b/*/*.gz", "--output", tmp_path / "out")
    for split in ("train", "test"):
        before, after = (
            shardmill.open(directory, split=split) for directory in (ds, tmp_path / "out")
        )
        np.testing.assert_equal(list(after), list(before))
