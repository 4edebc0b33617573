"""Runs the code of docs/extending.md, installed through its entry points."""

import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.core.errors import ShardmillError
from shardmill.input_formats import (
    FormatSpec,
    InputHandle,
    LazyArray,
    MappingTree,
    SingleArrayTree,
    discovery,
    registry,
)
from shardmill.output_formats.base import SINKS, Records, Sink
from shardmill.sources.tree import describe_file
from tests.sources.harness import load_samples

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
DIGITS = np.arange(6 * 4 * 8, dtype=np.uint8).reshape(6, 4, 8)


def list_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def write_idx(path, values=DIGITS):
    header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
    path.write_bytes(header + values.tobytes())
    return path


def write_columns(directory, **arrays):
    columns = {name: {"dtype": x.dtype.str, "shape": x.shape} for name, x in arrays.items()}
    for name, array in arrays.items():
        path = directory / f"{name}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        array.tofile(path)
    (directory / "columns.json").write_text(json.dumps(columns))
    return directory


def read_feature(output, name):
    return np.concatenate([batch[name] for batch in shardmill.open(output).batches(100)])


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def convert(**keys):
    return shardmill.convert(shardmill.Recipe(output="out", workers=1, **keys), progress=False)


@pytest.fixture(autouse=True)
def site_directory(tmp_path, monkeypatch):
    """Installs the page's modules, for this process and its children."""
    directory = tmp_path / "site"
    dist_info = directory / "examples-1.0.dist-info"
    dist_info.mkdir(parents=True)
    entries_by_group = {}
    for code, toml in zip(list_code_blocks("python"), list_code_blocks("toml"), strict=True):
        ((group, entries),) = tomllib.loads(toml)["project"]["entry-points"].items()
        ((name, target),) = entries.items()
        (directory / f"{target.partition(':')[0]}.py").write_text(code)
        entries_by_group[group] = entries_by_group.get(group, "") + f"{name} = {target}\n"
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: examples\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(
        "".join(f"[{group}]\n{entries}" for group, entries in entries_by_group.items())
    )
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    clear_format_caches()
    yield directory
    clear_format_caches()


def clear_format_caches():
    vars(registry.INPUT_FORMATS).pop("_entry_points", None)
    registry.load_formats.cache_clear()
    registry.get_directory_markers.cache_clear()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"sample": "file"}, DIGITS[None]),
        ({"sample": "row", "features": "data"}, DIGITS),
        ({"sample": "row", "axis": 2}, np.moveaxis(DIGITS, 2, 0)),
        ({"tile": (6, 2)}, np.split(DIGITS, 2, axis=1)),
    ],
)
def test_file_format_supports_layouts(tmp_path, layout, expected):
    result = load_samples(write_idx(tmp_path / "a"), **layout)
    np.testing.assert_array_equal(result.column("data"), expected)


def test_directory_format_supports_groups(tmp_path):
    write_columns(tmp_path / "a", **{f"{index}/x": DIGITS[index] for index in range(6)})
    convert(input="a", sample="group", within="*")
    np.testing.assert_array_equal(read_feature("out", "x"), DIGITS)


@pytest.mark.parametrize(
    "layout", [{"sample": "file"}, {"sample": "row"}, {"tile": (4, 4), "edge": "pad"}]
)
def test_short_read_is_rejected(tmp_path, layout):
    def open_tree(handle):
        array = LazyArray(DIGITS.shape, DIGITS.dtype, DIGITS[:5].__getitem__)
        return SingleArrayTree(handle, array)

    registry.load_formats()["short"] = FormatSpec("short", open_tree, suffixes=(".short",))
    (tmp_path / "a.short").write_bytes(b"data")
    assert set(load_samples(tmp_path / "a.short", **layout).reasons().values()) == {"missing data"}


def test_missing_member_is_invalid(tmp_path):
    write_columns(tmp_path / "data/a", x=DIGITS)
    (write_columns(tmp_path / "data/b", x=DIGITS) / "x.bin").unlink()
    convert(input="data", sample="file", max_invalid=1)
    assert shardmill.open("out").manifest.invalid == {"missing data": 1}


def test_sink_that_omits_a_record_fails(tmp_path):
    @SINKS.register("lossy")
    class LossySink(Sink, frozen=True):
        def encode_batch(self, batch, features):
            return Records.from_bytes([b"x"] * (len(batch) - 1))

    with pytest.raises(ShardmillError, match="returned 5 records for 6 samples"):
        convert(input=write_idx(tmp_path / "a"), sample="row", shard_format="lossy")


def test_truncated_file_is_rejected(tmp_path):
    path = write_idx(tmp_path / "a")
    path.write_bytes(path.read_bytes()[:-1])
    assert load_samples(path, sample="file").reasons() == {"a": "corrupt data"}


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("data", ["a.columns", "b.idx", "c/d.columns"]),
        ("data/*", ["a.columns", "b.idx"]),
        ("data/**/*.columns", ["a.columns", "c/d.columns"]),
        ("data/a.columns", ["a.columns"]),
        ("data/**/*.bin", []),
        ("data/a.columns/*.bin", ["a.columns/x.bin"]),
    ],
)
def test_directory_is_matched_without_its_members(tmp_path, glob, expected):
    for name in ("a.columns", "a.columns/nested.columns", "c/d.columns"):
        write_columns(tmp_path / "data" / name, x=DIGITS)
    write_idx(tmp_path / "data/b.idx")
    paths = [info.path for info in discovery.match_inputs(f"{tmp_path}/{glob}")]
    assert sorted(paths) == [f"{tmp_path}/data/{name}" for name in expected]


def test_directory_format_keeps_dangling_link_as_missing_input(tmp_path):
    (tmp_path / "a.h5").symlink_to("missing")
    assert [info.exists for info in discovery.match_inputs(f"{tmp_path}/*.h5")] == [False]


def test_directory_version_covers_members(tmp_path):
    directory = write_columns(tmp_path / "a", x=DIGITS)
    infos = [discovery.stat_input(str(directory))]
    assert infos[0].size == sum(path.stat().st_size for path in directory.iterdir())
    for change in (
        lambda: os.utime(directory / "x.bin", (1, 1)),
        (directory / ".hidden").touch,
        lambda: (directory / "x.bin").rename(directory / "y.bin"),
    ):
        change()
        infos.append(discovery.stat_input(str(directory)))
    assert len({info.modified for info in infos}) == len(infos)


def test_append_adds_new_directory_and_detects_changed_member(tmp_path):
    write_columns(tmp_path / "data/a", x=DIGITS[:3])
    convert(input="data", sample="row")
    write_columns(tmp_path / "data/b", x=DIGITS[3:])
    convert(input="data", sample="row", append=True)
    np.testing.assert_array_equal(read_feature("out", "x"), DIGITS)
    DIGITS[3:].tofile(tmp_path / "data/a/x.bin")
    for append in (False, True):
        with pytest.raises(ShardmillError, match=r"changed|other input"):
            convert(input="data", sample="row", append=append)


def test_append_converts_copied_directory(tmp_path):
    write_columns(tmp_path / "data/a", x=DIGITS)
    convert(input="data", sample="row")
    shutil.copytree(tmp_path / "data/a", tmp_path / "data/b")
    convert(input="data", sample="row", append=True)
    assert len(read_feature("out", "x")) == 2 * len(DIGITS)


def test_append_detects_moved_directory(tmp_path):
    write_columns(tmp_path / "data/a", x=DIGITS)
    convert(input="data", sample="row")
    shutil.move(tmp_path / "data/a", tmp_path / "data/b")
    convert(input="data", sample="row", append=True)
    np.testing.assert_array_equal(read_feature("out", "x"), DIGITS)


def test_suffix_identifies_format_and_breaks_signature_tie(tmp_path, monkeypatch):
    def open_tree(handle):
        return MappingTree(handle, {}, {"site": "é", "gain": 2})

    formats = registry.load_formats()
    formats["log"] = FormatSpec("Log", open_tree, suffixes=(".log",))
    formats["keras"] = FormatSpec("Keras", open_tree, (b"PK\x03\x04",), (".keras",))
    for name, data in [("a.log", b"1,2"), ("a.keras", b"PK\x03\x04"), ("a.npz", b"PK\x03\x04")]:
        (tmp_path / name).write_bytes(data)
        handle = InputHandle(discovery.stat_input(name))
        with handle.cleanup:
            assert registry.identify_format(handle) == name[2:]
    assert not registry.is_documentation_file("a.log")
    assert describe_file("a.log")["root"]["attributes"] == {"site": "é", "gain": 2}


def test_broken_entry_point_is_named(site_directory):
    entry_points = site_directory / "examples-1.0.dist-info/entry_points.txt"
    entry_points.write_text("[shardmill.input_formats]\nbroken = no_such_module:FORMAT\n")
    with pytest.raises(ShardmillError, match=r"entry point 'broken'.*no_such_module"):
        registry.load_formats()


@pytest.mark.slow
def test_documented_commands(tmp_path):
    step_recipe, sink_recipe = list_code_blocks("yaml")
    write_idx(tmp_path / "digits.idx")
    np.save("rows.npy", DIGITS)
    Path("recipe.yaml").write_text(sink_recipe)
    Path("step.yaml").write_text(step_recipe)
    for block in list_code_blocks("console"):
        shutil.rmtree("out", ignore_errors=True)
        for line in block.splitlines():
            arguments = shlex.split(line.removeprefix("$ "), comments=True)
            run_python("-m", *arguments, *(["--workers", "2"] if "convert" in arguments else []))
    assert Path("out/train-00000.jsonl.gz").exists()
    run_python("-m", "shardmill", "convert", "--recipe", "step.yaml", "--workers", "2")
    np.testing.assert_array_equal(read_feature("clipped", "data"), DIGITS.clip(0, 100))


@pytest.mark.slow
def test_inspect_init_and_verify_accept_directory(tmp_path):
    write_columns(tmp_path / "data/a", x=DIGITS, y=np.arange(6))
    assert "column store" in run_python("-m", "shardmill", "inspect", "data/a")
    output = run_python("-m", "shardmill", "init", "data")
    assert "sample: row" in output
    convert(input="data", sample="row")
    run_python("-m", "shardmill", "verify", "out", "--source")


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_load_entry_points(tmp_path, start_method):
    (tmp_path / "data").mkdir()
    write_idx(tmp_path / "data/a.idx", DIGITS[:3])
    write_columns(tmp_path / "data/b.columns", data=DIGITS[3:])
    script = f"""
import threading, shardmill
if {start_method == "spawn"}:  # A process with a second thread spawns its workers.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
steps = [{{"saturate": {{"data": 100}}}}]
keys = dict(sample="row", features="data", steps=steps, workers=2)
shardmill.convert(shardmill.Recipe(input="data/*", output="out", **keys))
"""
    run_python("-c", script)
    np.testing.assert_array_equal(read_feature("out", "data"), DIGITS.clip(0, 100))
