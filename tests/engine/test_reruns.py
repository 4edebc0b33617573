"""Atomic output: reruns, overwriting, resuming and appending."""

import os
import shutil

import numpy as np
import pytest

import shardmill as sm
from shardmill import storage
from shardmill.cli.commands import report
from shardmill.engine.scan.stage import Scanner
from shardmill.engine.write.stage import ShardJob
from shardmill.storage import conditional
from tests.reference import (
    compute_x,
    convert,
    read_column,
    read_directory_contents,
    read_rejections,
    write_h5,
    write_numbered_rows,
)

pytestmark = pytest.mark.slow


class Crash(Exception):
    pass


def crash_at(monkeypatch, owner, name, call):
    """Makes a function fail on its `call`-th use, from 0."""
    original, calls = getattr(owner, name), iter(range(10**6))

    def call_or_crash(*arguments, **options):
        if next(calls) == call:
            raise Crash
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call_or_crash)


@pytest.fixture
def job(tmp_path):
    keys = {
        "sample": "row",
        "num_shards": 4,
        "normalize": "x",
        "steps": [sm.InRange("id", (2, None))],
    }
    return {"input": write_numbered_rows(tmp_path / "in", 20, 22), **keys}


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_rerun_is_noop_and_changes_require_overwrite(tmp_path, job):
    out = tmp_path / "out"
    convert(out, **job)
    before = get_modification_times(out)
    convert(out, **job)
    with pytest.raises(sm.ShardmillError, match=r"other settings \(num_shards\)"):
        convert(out, **job | {"num_shards": 2})
    write_numbered_rows(tmp_path / "in", 20, 22, 1)
    with pytest.raises(sm.ShardmillError, match="other input files"):
        convert(out, **job)
    assert get_modification_times(out) == before


def test_overwrite_deletes_stale_files_and_keeps_user_files(tmp_path, job):
    out = tmp_path / "out"
    convert(out, **job)
    (out / "notes.txt").write_text("mine")
    changed = job | {"num_shards": 2, "normalize": {}}
    convert(out, **changed, overwrite=True)
    convert(tmp_path / "clean", **changed)
    assert read_directory_contents(out) == read_directory_contents(tmp_path / "clean") | {
        "notes.txt": b"mine"
    }


def test_damaged_dataset_is_not_up_to_date(tmp_path, job):
    manifest = convert(tmp_path / "out", **job)
    expected = read_directory_contents(tmp_path / "out")
    (tmp_path / "out" / manifest.shards[1].name).unlink()
    with pytest.raises(sm.ShardmillError, match="files missing"):
        convert(tmp_path / "out", **job)
    convert(tmp_path / "out", **job, overwrite=True)
    assert read_directory_contents(tmp_path / "out") == expected


@pytest.mark.parametrize(
    "name", ["train-00007.tfrecord.gz", "train-00000.tfrecord", "rejected.jsonl", "statistics.npz"]
)
def test_foreign_files_fail_the_run(tmp_path, job, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(sm.ShardmillError, match=f"did not write(.|\n)*{name}"):
        convert(tmp_path / "out", **job, overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "mine"


def test_output_inside_input_glob_is_excluded(tmp_path, job):
    job |= {"input": tmp_path / "in"}
    first = convert(tmp_path / "in" / "out", **job)
    second = convert(tmp_path / "in" / "out", **job | {"num_shards": 1}, overwrite=True)
    assert (first.inputs.files, first.found) == (second.inputs.files, second.found) == (2, 42)


def test_resume_reuses_scan_and_shards(tmp_path, job, monkeypatch):
    convert(tmp_path / "clean", **job)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Crash"):
        crash_at(patch, ShardJob, "write", 3)
        convert(tmp_path / "out", **job)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".shardmill"]
    crash_at(monkeypatch, Scanner, "scan_task", 0)
    summary = sm.convert(sm.Recipe(**job, output=tmp_path / "out", workers=1))
    assert summary.resumed_shards == 3
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(tmp_path / "clean")


@pytest.mark.parametrize(
    "state",
    ["plan", "kept/*", "written/0", "shards/1-*", "rejected/*", "statistics.npz", "staged/*"],
)
def test_truncated_checkpoint_is_recomputed(tmp_path, job, monkeypatch, state):
    job |= {"shuffle": 1}
    convert(tmp_path / "clean", **job)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Crash"):
        crash_at(patch, ShardJob, "write", 3)
        convert(tmp_path / "out", **job)
    (path, *_) = tmp_path.glob(f"out/.shardmill/runs/*/{state}")
    os.truncate(path, path.stat().st_size // 2)
    convert(tmp_path / "out", **job)
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(tmp_path / "clean")


def test_changed_step_code_invalidates_checkpoints(tmp_path, job, monkeypatch):
    def create_job_adding(amount):
        return job | {"steps": [sm.Map(lambda sample: sample | {"id": sample["id"] + amount})]}

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Crash"):
        crash_at(patch, ShardJob, "write", 3)
        convert(tmp_path / "out", **create_job_adding(100))
    convert(tmp_path / "out", **create_job_adding(200))
    assert read_column(tmp_path / "out", "id").tolist() == list(range(200, 242))
    assert not (tmp_path / "out" / ".shardmill").exists()


@pytest.mark.parametrize(
    ("function", "call"),
    [
        ("rename_file", 0),
        ("rename_file", 3),
        ("delete_file", 0),
        ("replace_file", 1),
        ("replace_file", 2),
        ("replace_file", 4),
        ("sync_directory", 2),
        ("delete_tree", 0),
    ],
)
def test_overwrite_recovers_from_crash(tmp_path, job, monkeypatch, function, call):
    out, changed = tmp_path / "out", job | {"num_shards": 2}
    convert(out, **job)
    convert(tmp_path / "clean", **changed)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Crash"):
        crash_at(patch, conditional if function == "replace_file" else storage, function, call)
        convert(out, **changed, overwrite=True)
    if (out / "manifest.json").exists():
        assert read_column(out, "id").tolist() == list(range(2, 42))
    convert(out, **changed, overwrite=True)
    assert read_directory_contents(out) == read_directory_contents(tmp_path / "clean")


def test_overwrite_finishes_interrupted_commit_without_scan(tmp_path, job, monkeypatch):
    out = tmp_path / "out"
    convert(out, **job)
    expected = read_directory_contents(out)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Crash"):
        crash_at(patch, storage, "rename_file", 2)
        convert(out, **job, overwrite=True)
    crash_at(monkeypatch, Scanner, "scan_task", 0)
    convert(out, **job, overwrite=True)
    assert read_directory_contents(out) == expected


def test_append_converts_only_new_files(tmp_path, job):
    out, job = tmp_path / "out", job | {"append": True, "num_shards": 1}
    first = convert(out, **job)
    old_shard = (out / first.shards[0].name).stat()
    (tmp_path / "in" / "run0.h5").unlink()
    write_h5(tmp_path / "in" / "a.h5", id=np.arange(42, 50), x=compute_x(range(42, 50)))

    second = convert(out, **job)

    assert (second.found, second.written, len(read_rejections(out))) == (50, 48, 2)
    assert (out / first.shards[0].name).stat() == old_shard
    training_values = compute_x(range(2, 42)).astype(np.float64)
    np.testing.assert_allclose(
        read_column(out, "x"),
        (compute_x(range(2, 50)) - training_values.mean()) / training_values.std(),
        rtol=1e-6,
    )
    before = get_modification_times(out)
    convert(out, **job)
    shutil.rmtree(tmp_path / "in")
    convert(out, **job)
    assert get_modification_times(out) == before


def test_append_rejects_changed_copied_and_mismatched_files(tmp_path, job):
    out, job = tmp_path / "out", job | {"append": True}
    convert(out, **job)
    write_h5(tmp_path / "in" / "new.h5", id=np.arange(5, 8), x=np.zeros((3, 4), np.uint8))
    with pytest.raises(sm.ShardmillError, match="'x' is uint8, but float32 in the dataset"):
        convert(out, **job)
    (tmp_path / "in" / "new.h5").unlink()
    shutil.copytree(tmp_path / "in", tmp_path / "moved")
    job |= {"input": tmp_path / "moved" / "*.h5"}
    with pytest.raises(sm.ShardmillError, match="If the data has moved, set --root"):
        convert(out, **job)
    assert convert(out, **job, root=tmp_path / "moved").written == 40
    write_numbered_rows(tmp_path / "moved", 21)
    with pytest.raises(sm.ShardmillError, match=r"have changed(.|\n)*run0\.h5"):
        convert(out, **job, root=tmp_path / "moved")


def test_append_distinguishes_equal_names_in_sibling_directories(tmp_path):
    for day in ("monday", "tuesday", "tuesday"):
        if not (tmp_path / day).exists():
            write_numbered_rows(tmp_path / day, 3)
        convert(tmp_path / "out", tmp_path / day / "*.h5", sample="row", append=True)
    dataset = sm.open(tmp_path / "out")
    assert [dataset.source(index).file for index in range(len(dataset))] == ["run0.h5"] * 3 + [
        "../tuesday/run0.h5"
    ] * 3


def test_append_retries_sample_after_companion_appears(tmp_path):
    features = {"x": "x", "y": {"file": "{n}.label.h5", "path": "y"}}
    keys = {
        "sample": "file",
        "pattern": "{n:d}.h5",
        "features": features,
        "append": True,
        "max_invalid": 1,
    }
    for number in range(2):
        write_h5(tmp_path / f"{number}.h5", x=number)
    write_h5(tmp_path / "1.label.h5", y=11)
    assert convert(tmp_path / "out", tmp_path / "*.h5", **keys).invalid == {"missing companion": 1}
    write_h5(tmp_path / "0.label.h5", y=10)
    manifest = convert(tmp_path / "out", tmp_path / "*.h5", **keys)
    assert (manifest.found, manifest.invalid, read_rejections(tmp_path / "out")) == (2, {}, [])
    assert read_column(tmp_path / "out", "y").tolist() == [11, 10]


@pytest.mark.parametrize("fault", ["half copied", "empty", "other dtype", "filtered"])
def test_append_retries_repaired_file_without_records(tmp_path, job, fault):
    out, job = tmp_path / "out", job | {"append": True, "max_invalid": 5}
    path = tmp_path / "in" / "run2.h5"
    ids = {"empty": np.arange(0), "filtered": np.arange(2)}.get(fault, np.arange(42, 45))
    write_h5(path, id=ids.astype("u1") if fault == "other dtype" else ids, x=compute_x(ids))
    if fault == "half copied":
        os.truncate(path, 1000)
    assert convert(out, **job).written == 40
    write_h5(path, id=np.arange(42, 50), x=compute_x(range(42, 50)))

    manifest = convert(out, **job)

    assert (manifest.found, manifest.invalid, manifest.inputs.files) == (50, {}, 3)
    assert [line["source"] for line in read_rejections(out)] == ["run0.h5[0]", "run0.h5[1]"]
    assert read_column(out, "id").tolist() == list(range(2, 50))
    write_h5(path, id=np.arange(42, 51), x=compute_x(range(42, 51)))
    with pytest.raises(sm.ShardmillError, match=r"have changed.*\n  run2\.h5"):
        convert(out, **job)


def test_report_is_excluded_from_inputs_and_deleted_on_overwrite(tmp_path):
    write_numbered_rows(tmp_path, 5)
    out, page = tmp_path / "out", tmp_path / "out/report.html"
    first = convert(out, tmp_path, sample="row", normalize="x")
    report.main([str(out)])
    assert convert(out, tmp_path, sample="row", normalize="x") == first
    assert convert(tmp_path / "second", tmp_path, sample="row").inputs.files == 1
    convert(out, tmp_path / "*.h5", sample="row", overwrite=True)
    assert not page.exists()
    page.write_text("My own notes")
    convert(out, tmp_path / "*.h5", sample="row", overwrite=True, num_shards=2)
    assert page.read_text() == "My own notes"


def test_append_updates_small_split_notes(tmp_path):
    keys = {"sample": "file", "split": "train=0.5,test=0.5", "append": True, "num_shards": 2}
    notes = convert(tmp_path / "out", write_numbered_rows(tmp_path, 2), **keys).notes
    assert sorted(note.split("' ")[1][:9] for note in notes) == ["got no sa", "has fewer"]
    assert convert(tmp_path / "out", write_more_files(tmp_path), **keys).notes == {}


def write_more_files(directory):
    for number in range(1, 20):
        write_h5(directory / f"run{number}.h5", id=np.arange(2), x=np.zeros((2, 4), "f4"))
    return directory / "*.h5"
