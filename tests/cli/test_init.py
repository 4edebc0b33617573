import re

import numpy as np
import pytest
import yaml

import shardmill
from shardmill.cli.commands import init
from shardmill.core.errors import ShardmillError
from tests.sources.harness import write_hdf5


@pytest.fixture
def init_and_convert(tmp_path, monkeypatch, capsys):
    """Runs `init`, then the recipe that it printed, with or without its optional lines."""
    monkeypatch.chdir(tmp_path)

    def run_commands(*argv, optional=False):
        assert init.main(list(map(str, argv))) == 0
        text = capsys.readouterr().out
        head, _, tail = text.partition("Remove the # to use a line.")
        tail = re.sub(r"(?m)^# ", "", tail) if optional else tail
        (tmp_path / "recipe.yaml").write_text(head + tail + "workers: 1\n")
        shardmill.convert(tmp_path / "recipe.yaml")
        return text, shardmill.open(tmp_path / "records", split="train")

    return run_commands


def test_special_characters_in_names_are_quoted(tmp_path, init_and_convert):
    names = ["no", "1:3", "a: b # c", "x\nsteps: [", "{y}", "é,\x1b[2J", "null"]
    contents = dict.fromkeys(names, range(4)) | {"*": np.eye(4), "left\noutput: x": "text"}
    write_hdf5(tmp_path / "my #data: x/a.h5", contents)
    text, dataset = init_and_convert(tmp_path / "my #data: x/*.h5")
    assert yaml.safe_load(text).keys() == {"input", "root", "output", "sample", "features"}
    assert dataset[3].keys() == {*names, "*"}
    assert "\x1b" not in text


@pytest.mark.parametrize("flags", [[], ["--sample", "row"]])
def test_optional_lines_convert(tmp_path, init_and_convert, flags):
    contents = {
        f"{n}/{k}": v for n in range(20) for k, v in {"x": np.eye(3) * n, "y": range(3)}.items()
    }
    write_hdf5(tmp_path / "a.h5", contents)
    text, dataset = init_and_convert("a.h5", *flags, optional=True)
    assert "CHECK THIS" in text
    assert dataset.statistics.keys() == {"x"}


def test_tile_flags_are_applied(tmp_path, init_and_convert):
    write_hdf5(tmp_path / "a.h5", {"x": np.eye(5)})
    with pytest.raises(ShardmillError, match="tiles need a size, such as --tile"):
        init_and_convert("a.h5", "--sample", "tile")
    assert (
        len(init_and_convert("a.h5", "--sample", "tile", "--tile", "2,2", "--edge", "pad")[1]) == 9
    )


def test_duplicate_notes_are_merged(tmp_path, init_and_convert):
    write_hdf5(tmp_path / "a.h5", {"a": [1], "a@unit": 1, "b": [2], "b@unit": 1})
    assert init_and_convert("a.h5", "--sample", "dataset")[0].count("Left out attributes") == 1


def test_unreadable_input_raises_error(tmp_path, init_and_convert):
    (tmp_path / "a.h5").write_text("hello")
    with pytest.raises(ShardmillError, match=r"a\.h5: expected an HDF5"):
        init_and_convert("*.h5")
