import json

import h5py
import numpy as np
import pytest

from shardmill.cli.commands.tree_text import format_tree
from shardmill.core.errors import ShardmillError
from shardmill.sources.tree import describe_file
from tests.sources.harness import write_hdf5


def test_tree_shows_arrays_attributes_and_links(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"g/t": np.zeros(2, "i4,f8"), "g@n": np.nan, "l": h5py.SoftLink("/g")}
    )
    with h5py.File(path, "a") as file:
        file.create_dataset("x\x1b[2J\n", (10, 4), ">u2", chunks=(5, 4), compression="gzip")
    description = json.loads(json.dumps(describe_file(str(path)), allow_nan=False))
    assert format_tree(description).splitlines()[1:] == [
        "g/",
        "  @n = nan",
        "  t  compound (2,)",
        "    .f0  int32 (2,)",
        "    .f1  float64 (2,)",
        "l  -> /g",
        r"x\x1b[2J\n  uint16 (10, 4)  chunks (5, 4)  deflate",
    ]


def test_similar_groups_are_elided(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {f"{n}/x": n for n in range(500)} | {"metadata/v": 1})
    lines = format_tree(describe_file(str(path))).splitlines()
    assert [line for line in lines[1:] if line[0] != " "] == [
        "0/",
        "1/",
        "2/",
        "metadata/",
        "... and 497 more",
    ]


def test_describe_file_returns_none_for_unknown_format(tmp_path):
    (tmp_path / "a.h5").write_bytes(b"\xff\xd8\xff" + bytes(100))
    assert describe_file(str(tmp_path / "a.h5")) is None
    assert describe_file(str(tmp_path)) is None


def test_describe_file_raises_for_truncated_file(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.zeros(1000)})
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ShardmillError, match=r"a\.h5: .*truncated"):
        describe_file(str(path))


def test_every_real_file_is_described(samples):
    globs = ("hdf5/*", "numpy/*", "images/*.png", "images/*.jpg")
    for path in (path for glob in globs for path in samples.glob(glob)):
        assert len(format_tree(json.loads(json.dumps(describe_file(str(path))))).splitlines()) > 1
    assert [describe_file(str(path)) for path in samples.glob("tfrecord/*")].count(None) >= 5
