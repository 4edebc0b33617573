"""`Recipe(reader=function)`."""

import threading
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.cli.commands import verify
from shardmill.core.errors import ShardmillError
from tests.input_formats.reading import convert_samples
from tests.reference import convert, run_command
from tests.storage.test_archives import write_archive

RECIPE = """
import numpy as np, shardmill
SCALE = {scale}
recipe = shardmill.Recipe(
    input={input!r}, output={output!r}, sample="row", workers=2,
    reader=lambda path: {{"x": np.loadtxt(path) * SCALE}},
)
"""


def read_numbers(path):
    values = np.loadtxt(path, int, ndmin=1)
    return {"x": values, "runs": {"a": {"y": values[:1]}, "b": {"y": values[1:]}}}


@pytest.fixture
def inputs(tmp_path):
    (directory := tmp_path / "in").mkdir()
    (directory / "1.txt").write_text("1 2")
    (directory / "2.txt").write_text("3 4")
    (directory / "README.md").write_text("Notes")
    return directory


@pytest.mark.parametrize(
    ("keys", "name", "expected"),
    [
        ({"sample": "file", "features": "x"}, "x", [[1, 2], [3, 4]]),
        ({"sample": "row", "features": "x"}, "x", [1, 2, 3, 4]),
        ({"tile": 1, "features": "x"}, "x", [[1], [2], [3], [4]]),
        ({"sample": "group", "within": "runs/*"}, "y", [[1], [2], [3], [4]]),
        ({"sample": "dataset", "within": "runs"}, "data", [[1], [2], [3], [4]]),
    ],
)
def test_layouts(inputs, keys, name, expected):
    assert np.array(convert_samples(inputs, reader=read_numbers, **keys)[name]).tolist() == expected


def test_member_of_an_archive_gets_a_local_path(tmp_path):
    def read_file(path):
        masked = np.ma.masked_equal(1.0, 1.0)
        return {"name": Path(path).name, "content": Path(path).read_bytes(), "masked": masked}

    path = write_archive(tmp_path / "a.zip", {"x/1.bin": b"a\0"})
    columns = convert_samples(path, sample="file", reader=read_file)
    assert (columns["name"][0].item(), np.isnan(columns["masked"][0])) == (b"1.bin", True)


def test_invalid_rejects_the_file(inputs, tmp_path):
    def read_first(path):
        if path.endswith("2.txt"):
            raise shardmill.Invalid("second file", "it is not the first.")
        return read_numbers(path)

    manifest = convert(tmp_path / "out", inputs, sample="file", reader=read_first, max_invalid=1)
    assert (manifest.written, manifest.invalid) == (1, {"second file": 1})


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (lambda path: 1 / 0, r"1\.txt: the reader <lambda> \(.*line \d+\) failed with ZeroDiv"),
        (np.loadtxt, "must return a dict of arrays"),
        (lambda path, lock=threading.Lock(): {}, "cannot be sent to a worker"),  # noqa: B008
        ("module.function", "expected a function"),
    ],
)
def test_faulty_reader(inputs, reader, message):
    with pytest.raises(ShardmillError, match=message):
        convert_samples(inputs, sample="file", reader=reader)


def test_append_and_stream(inputs, tmp_path):
    keys = {"sample": "row", "features": "x", "reader": read_numbers}
    convert(tmp_path / "out", inputs, **keys)
    (inputs / "3.txt").write_text("5")
    assert convert(tmp_path / "out", inputs, append=True, **keys).written == 5
    stream = shardmill.stream(shardmill.Recipe(input=inputs, **keys))
    assert [sample["x"] for sample in stream] == [1, 2, 3, 4, 5]
    with pytest.raises(ShardmillError, match="--recipe"):
        verify.main([str(tmp_path / "out"), "--source"])


@pytest.mark.slow
def test_code_is_fingerprinted_and_runs_on_workers(inputs, tmp_path):
    recipe, output = tmp_path / "recipe.py", tmp_path / "out"
    recipe.write_text(RECIPE.format(scale=2, input=str(inputs), output=str(output)))
    run_command("convert", "--recipe", recipe, check=True)
    assert shardmill.open(output)[3] == {"x": 8}
    run_command("verify", output, "--recipe", recipe, check=True)
    recipe.write_text(RECIPE.format(scale=3, input=str(inputs), output=str(output)))
    assert "reader" in run_command("convert", "--recipe", recipe).stderr
