"""An overwrite converts again, and a repair or a closed writer takes effect on the next run."""

import gc
import os
import subprocess
import sys
from contextlib import contextmanager

import h5py
import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_column, write_h5

pytestmark = pytest.mark.slow

SWMR_WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    file["x"] = [3, 4, 5]
    file.swmr_mode = True
    print(flush=True)
    sys.stdin.read()
"""


def create_label_step(label_path):
    """A step that reads a file which the run does not know of."""
    label_path = str(label_path)

    def add_label(sample):
        with open(label_path) as file:
            label = file.read().split()[int(sample["x"])]
        if label == "invalid":
            raise sm.Invalid("no label", "the label file has none")
        return sample | {"label": int(label)}

    return sm.Map(add_label)


def create_failing_step(control_path):
    """A step that fails after as many calls as `control_path` says."""
    control_path = str(control_path)

    def count_calls(sample):
        with open(control_path, "r+") as file:
            remaining_calls = int(file.read())
            file.seek(0)
            file.write(f"{remaining_calls - 1:9}")
        return sample | {"ratio": 1 // min(remaining_calls, 1)}

    return sm.Map(count_calls)


@contextmanager
def open_swmr_writer(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SWMR_WRITER, path], **pipes) as process:
        process.stdout.readline()
        yield


@contextmanager
def open_writer(path):
    with h5py.File(path, "w") as file:
        file["x"] = [3, 4, 5]
        file.flush()
        yield


def test_overwrite_converts_again(tmp_path):
    labels, output = tmp_path / "labels.txt", tmp_path / "out"
    keys = {"sample": "row", "steps": [create_label_step(labels)], "overwrite": True}
    source = write_h5(tmp_path / "a.h5", x=np.arange(2))
    for expected in ([1, 2], [1, 3], [1, 3]):
        labels.write_text(" ".join(map(str, expected)))
        recipe = sm.Recipe(input=source, output=output, workers=1, **keys)
        assert str(sm.convert(recipe, progress=False)).startswith("Wrote")
        assert read_column(output, "label").tolist() == expected


@pytest.mark.parametrize("max_invalid", [0, 1])
def test_interrupted_overwrite_resumes(tmp_path, max_invalid):
    control = tmp_path / "control"
    write_h5(tmp_path / "in/a.h5", x=np.arange(4))
    if max_invalid:
        (tmp_path / "in/b.h5").write_bytes(b"not HDF5")
    keys = {"sample": "row", "num_shards": 4, "max_invalid": max_invalid, "workers": 1}
    steps = [create_failing_step(control)]
    recipe = sm.Recipe(input=tmp_path / "in", output=tmp_path / "out", steps=steps, **keys)
    control.write_text("100")
    sm.convert(recipe, progress=False)
    control.write_text("6")  # Four calls in the scan, and two shards.
    with pytest.raises(sm.ShardmillError, match="ZeroDivisionError"):
        sm.convert(recipe, progress=False, overwrite=True)
    control.write_text("100")
    assert sm.convert(recipe, progress=False, overwrite=True).resumed_shards == 2
    assert read_column(tmp_path / "out", "x").tolist() == [0, 1, 2, 3]


def test_failed_scan_is_repeated_after_a_repair(tmp_path):
    labels, output = tmp_path / "labels.txt", tmp_path / "out"
    keys = {"sample": "row", "steps": [create_label_step(labels)]}
    source = write_h5(tmp_path / "a.h5", x=np.arange(2))
    labels.write_text("1 invalid")
    with pytest.raises(sm.ShardmillError, match="1 cannot be used"):
        convert(output, source, **keys)
    labels.write_text("1 2")
    convert(output, source, **keys, max_invalid=1)
    assert read_column(output, "label").tolist() == [1, 2]


@pytest.mark.parametrize("shuffle", [None, 1])
def test_failed_write_is_repeated_after_a_repair(tmp_path, shuffle):
    source = write_h5(tmp_path / "a.h5", chunks=10, x=np.arange(40))
    content, status = source.read_bytes(), source.stat()
    with h5py.File(source) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset

    def replace_content(data):
        source.write_bytes(data)
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))

    keys = {"sample": "row", "num_shards": 4, "shuffle": shuffle}
    replace_content(content[:offset] + bytes(8) + content[offset + 8 :])
    with pytest.raises(sm.ShardmillError, match="10 cannot be used"):
        convert(tmp_path / "out", source, **keys)
    replace_content(content)
    convert(tmp_path / "out", source, **keys, max_invalid=10)
    assert sorted(read_column(tmp_path / "out", "x")) == list(range(40))


@pytest.fixture
def disable_garbage_collector():
    """A handle that only a collection closes would keep a writer's lock."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disable_garbage_collector")
@pytest.mark.parametrize("start_writer", [open_writer, open_swmr_writer])
@pytest.mark.parametrize("role", ["input", "linked file", "companion"])
def test_open_file_fails_a_conversion_and_waits_for_an_append(tmp_path, start_writer, role):
    output, keys = tmp_path / "out", {"input": tmp_path / "in/*.h5", "sample": "row"}
    write_h5(tmp_path / "in/a.h5", x=[0, 1, 2])
    open_path = tmp_path / ("in/b.h5" if role == "input" else "in/b.values")
    if role == "linked file":
        with h5py.File(tmp_path / "in/b.h5", "w") as file:
            file["x"] = h5py.ExternalLink("b.values", "/x")
    elif role == "companion":
        write_h5(tmp_path / "in/a.values", x=[0, 1, 2])
        write_h5(tmp_path / "in/b.h5", x=[0, 0, 0])
        keys["features"] = {"x": {"file": "{stem}.values", "path": "x"}}

    with start_writer(open_path):
        with pytest.raises(sm.ShardmillError, match=f"{open_path.name} is still open for writing"):
            convert(output, **keys, max_invalid="100%")
        manifest = convert(output, **keys, append=True)
    assert (manifest.written, manifest.inputs.files, manifest.invalid) == (3, 1, {})
    assert any("'b.h5' for the next --append" in text for text in manifest.notes)

    assert convert(output, **keys, append=True).notes == {}
    assert read_column(output, "x").tolist() == list(range(6))


def test_writer_of_one_among_many_equal_small_files_is_detected(tmp_path):
    for index in range(100):
        write_h5(tmp_path / f"in/{index}.h5", x=[index])
    keys = {"input": tmp_path / "in", "sample": "row"}
    with h5py.File(tmp_path / "in/50.h5", "r+"), h5py.File(tmp_path / "in/60.h5", "r"):
        assert convert(tmp_path / "out", **keys, append=True).written == 99
    with pytest.raises(sm.ShardmillError, match="other input files"):
        convert(tmp_path / "out", **keys)
    convert(tmp_path / "out", **keys, append=True)
    assert read_column(tmp_path / "out", "x").tolist() == [*range(50), *range(51, 100), 50]
