import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines import reshard
from shardmill.cli.commands import report, verify
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.output_formats.tfrecord.framing import frame_payloads


def write_sources(directory):
    directory.mkdir()
    for index in range(3):
        with h5py.File(directory / f"{index}.h5", "w") as file:
            file["x"] = np.random.default_rng(index).normal(5, 2, (100, 3)).astype("f4")
            file["subject"] = np.arange(100) // 10 + 10 * index


def convert(directory, **settings):
    recipe = shardmill.Recipe(
        input=directory / "in", sample="row", output=directory / "out", **settings
    )
    shardmill.convert(recipe, workers=1, progress=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verify")
    write_sources(directory / "in")
    split = {"split": "train=0.7,test=0.3", "group_by": "subject", "shuffle": 1, "num_shards": 2}
    convert(directory, steps=[shardmill.InRange("x", (0, 10))], normalize="x:0", **split)
    return directory


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def run_verify(directory, *flags):
    return verify.main([str(directory / "out"), *map(str, flags)])


def test_valid_dataset_reports_compared_count(original, capsys, monkeypatch):
    written = json.loads((original / "out/manifest.json").read_text())
    written = sum(shard["records"] for shard in written["shards"])
    assert run_verify(original) == 0
    assert "Grouped by subject, nothing leaks" in capsys.readouterr().out
    assert run_verify(original, "--source") == 0
    assert f"Compared 100 of {written} records" in capsys.readouterr().out
    monkeypatch.setattr(TUNING, "comparison_pass_records", 50)
    assert run_verify(original, "--source", "--all") == 0
    assert f"Compared {written} of {written} records" in capsys.readouterr().out


def test_all_problems_are_reported_together(copy):
    out = copy / "out"
    (out / "train-00000.tfrecord.gz").rename(out / "train-00007.tfrecord.gz")
    for name, offset in ("train-00001.tfrecord.gz", 200), ("test-00000.tfrecord.gz", -6):
        data = bytearray((out / name).read_bytes())
        data[offset] ^= 1
        (out / name).write_bytes(data)
    (out / "index/00003.npz").write_bytes(b"PK")
    (out / "rejected.jsonl").write_text("")
    (out / "statistics.npz").unlink()
    (out / "notes.txt").write_text("A user's file is not reported.")
    with pytest.raises(ShardmillError, match="has 7 problems") as raised:
        run_verify(copy)
    for expected in [
        "train-00000.tfrecord.gz: record 0 and all others are missing",
        "train-00007.tfrecord.gz looks like a shard",
        "train-00001.tfrecord.gz: record ",
        "test-00000.tfrecord.gz has the checksum",
        "00003.npz is damaged",
        "rejected.jsonl has changed",
        "statistics.npz is missing",
    ]:
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["shards"].pop(), "does not add up"),
        (lambda manifest: manifest["shards"][0].update(split="test"), "grouped by subject, they"),
        (
            lambda manifest: manifest["recipe"].update(group_by="file"),
            r"share 3, such as (\d)\.h5.* \1\.h5",
        ),
        (lambda manifest: manifest["features"]["x"].update(shape=[4]), "has 3 values of 'x'"),
    ],
)
def test_manifest_mismatch_is_reported(copy, change, message):
    path = copy / "out/manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(ShardmillError, match=message):
        run_verify(copy)


def test_sample_in_two_splits_is_reported(copy):
    path = copy / "out/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["recipe"]["group_by"]
    shutil.copy(copy / "out" / manifest["shards"][0]["name"], copy / "out/again")
    manifest["shards"].append(manifest["shards"][0] | {"name": "again", "split": "test"})
    path.write_text(json.dumps(manifest))
    with pytest.raises(
        ShardmillError, match=f"by sample, they share {manifest['shards'][0]['records']},"
    ):
        run_verify(copy)


def test_changed_value_and_missing_source_are_reported(copy):
    assert run_verify(copy, "--all", "--root", copy / "in") == 0
    key = next(
        k for k in map(shardmill.open(copy / "out", "test").source, range(50)) if k.file != "0.h5"
    )
    with h5py.File(copy / "in" / key.file, "r+") as file:
        file["x"][key.row, 2] += 0.001
    (copy / "in/0.h5").unlink()
    with pytest.raises(ShardmillError, match="has 2 problems") as raised:
        run_verify(copy, "--all", "--root", copy / "in")
    assert f"{key.file} differs from 1 of the records" in str(raised.value)
    assert f"{key} has other values in 'x'." in str(raised.value)
    assert "0.h5 is missing" in str(raised.value)


def test_changed_statistics_are_rejected(copy):
    np.savez(copy / "out/statistics.npz", **{"x/mean": 0, "x/count": 1, "x/non_finite": 0})
    with pytest.raises(ShardmillError, match=r"statistics\.npz has changed"):
        shardmill.open(copy / "out", "train").statistics  # noqa: B018


def test_grown_source_is_reported(copy):
    with h5py.File(copy / "in/1.h5", "r+") as file:
        for name in file:
            values = file.pop(name)[()]
            file[name] = np.concatenate([values, values])
    with pytest.raises(ShardmillError, match="may hold samples that the dataset lacks"):
        run_verify(copy, "--all", "--root", copy / "in")


def test_python_steps_require_recipe(tmp_path):
    write_sources(tmp_path / "in")
    code = (
        "import shardmill\n"
        "def twice(sample):\n"
        "    return [{'x': sample['x']}, {'x': sample['x'] * FACTOR}]\n"
        f"recipe = shardmill.Recipe(input={str(tmp_path / 'in')!r}, sample='row', num_shards=7,\n"
        "    steps=[shardmill.FlatMap(twice)])\n"
    )
    (tmp_path / "right.py").write_text(code.replace("FACTOR", "2"))
    (tmp_path / "wrong.py").write_text(code.replace("FACTOR", "3"))
    shardmill.convert(tmp_path / "right.py", output=tmp_path / "out", workers=1, progress=False)
    with pytest.raises(UsageError, match="--recipe"):
        run_verify(tmp_path, "--source")
    assert run_verify(tmp_path, "--source", "--recipe", tmp_path / "right.py") == 0
    with pytest.raises(
        ShardmillError, match=r"0\.h5 differs from 100 of .* 0\.h5\[0\]#1 has other"
    ):
        run_verify(tmp_path, "--all", "--recipe", tmp_path / "wrong.py")


def test_variable_length_dataset_samples_are_compared(tmp_path):
    with h5py.File(tmp_path / "in", "w") as file:
        for index in range(30):
            file[f"group{index % 6}/trace{index}"] = np.arange(index + 1)
    split = {"split": "train=0.5,test=0.5", "group_by": "group"}
    recipe = shardmill.Recipe(input=tmp_path / "in", sample="dataset", within="/*", **split)
    shardmill.convert(recipe, output=tmp_path / "out", workers=1, progress=False)
    assert run_verify(tmp_path, "--all") == 0
    with h5py.File(tmp_path / "in", "r+") as file:
        del file["group1/trace7"]
    with pytest.raises(ShardmillError, match="trace7 is not there any more"):
        run_verify(tmp_path, "--all")


@pytest.mark.slow
def test_unparsed_records_are_compared(tmp_path):
    payloads = [b"%d" % index for index in range(50)]
    (tmp_path / "in").write_bytes(frame_payloads(payloads).data)
    flags = [f"--input={tmp_path}/in", f"--output={tmp_path}/out", "--shuffle=1", "--workers=1"]
    subprocess.run([sys.executable, "-m", reshard.__name__, *flags], check=True)
    assert sorted(sample["record"] for sample in shardmill.open(tmp_path / "out")) == sorted(
        payloads
    )
    assert run_verify(tmp_path, "--all") == 0
    (tmp_path / "in").write_bytes(frame_payloads([b"x", *payloads[1:]]).data)
    with pytest.raises(ShardmillError, match="differs from 1 of the records"):
        run_verify(tmp_path, "--all")


@pytest.mark.parametrize(
    ("settings", "note"),
    [({"limit": 5}, "all after the first 5 samples"), ({"features": ["x"]}, "'subject'")],
)
def test_omitted_source_data_is_noted(tmp_path, capsys, settings, note):
    write_sources(tmp_path / "in")
    convert(tmp_path, **settings)
    capsys.readouterr()
    assert run_verify(tmp_path, "--all") == 0
    assert f"the conversion left out {note}" in capsys.readouterr().out


@pytest.mark.parametrize("command", [verify, report])
def test_non_dataset_path_raises_error(tmp_path, command):
    (tmp_path / "a.h5").touch()
    for name, message in {"a.h5": "is a file", "b": "no such folder", "": "interrupted"}.items():
        with pytest.raises(ShardmillError, match=message):
            command.main([str(tmp_path / name)])


def test_added_rows_are_detected_at_equal_file_size(tmp_path):
    with h5py.File(tmp_path / "in", "w") as file:
        file.create_dataset("x", data=np.arange(10), maxshape=(None,), chunks=(100,))
    convert(tmp_path)
    with h5py.File(tmp_path / "in", "r+") as file:
        file["x"].resize((12,))
    with pytest.raises(ShardmillError, match=r"now hold 12 samples .* found 10"):
        run_verify(tmp_path, "--all")


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="long double is double here")
def test_unconvertible_array_is_noted(tmp_path, capsys):
    with h5py.File(tmp_path / "in", "w") as file:
        file["x"] = np.arange(5)
        file["long"] = np.ones(5, np.longdouble)
    convert(tmp_path)
    assert "left_out" in (tmp_path / "out/manifest.json").read_text()
    assert run_verify(tmp_path, "--all") == 0
    assert "the conversion left out" in capsys.readouterr().out
    assert report.main([str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("buffer_entries", [1, 7, 1000])
def test_leak_count_is_independent_of_buffer_size(tmp_path, monkeypatch, buffer_entries):
    write_sources(tmp_path / "in")
    convert(tmp_path, split="a=0.5,b=0.3,c=0.2", num_shards=3)
    monkeypatch.setattr(TUNING, "leak_buffer_entries", buffer_entries)
    assert run_verify(tmp_path) == 0
    path = tmp_path / "out/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["recipe"]["group_by"] = "subject"
    path.write_text(json.dumps(manifest))
    subjects = {s: {int(r["subject"]) for r in shardmill.open(path.parent, s)} for s in "abc"}
    with pytest.raises(ShardmillError) as raised:
        run_verify(tmp_path)
    for a, b in "ab", "ac", "bc":
        shared = len(subjects[a] & subjects[b])
        assert f"'{a}' and '{b}' leak: grouped by subject, they share {shared}," in str(
            raised.value
        )


def test_unverifiable_grouping_is_noted(tmp_path, capsys):
    write_sources(tmp_path / "in")
    convert(tmp_path, split="a=0.5,b=0.5", group_by="subject", steps=[shardmill.Drop("subject")])
    assert run_verify(tmp_path) == 0
    assert "'subject' is not stored" in capsys.readouterr().out


def test_append_beside_symlink_verifies(tmp_path):
    (tmp_path / "disk").mkdir()
    write_sources(tmp_path / "disk/monday")
    (tmp_path / "monday").symlink_to(tmp_path / "disk/monday")
    write_sources(tmp_path / "tuesday")
    keys = {"sample": "row", "output": tmp_path / "out", "append": True, "workers": 1}
    for day in "monday", "tuesday", "wednesday":
        summary = shardmill.convert(keys | {"input": tmp_path / day}, progress=False)
        assert (f"no file matches {tmp_path / day}" in str(summary)) == (day == "wednesday")
    assert summary.manifest.written == 600
    assert run_verify(tmp_path, "--all") == 0
    with pytest.raises(ShardmillError, match="--root: there is no folder"):
        shardmill.convert(keys | {"input": tmp_path / "gone/*", "root": tmp_path / "gone"})
