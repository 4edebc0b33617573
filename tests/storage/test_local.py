import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import storage


def list_matches(directory, pattern):
    return sorted(
        {
            os.path.relpath(info.path, directory)
            for info in storage.match_glob(f"{directory}/{pattern}")
        }
    )


@pytest.fixture
def tree(tmp_path):
    directory = tmp_path / "é [1] 100%"
    for name in (
        "a.h5",
        "b.nc",
        "._a.h5",
        ".DS_Store",
        "d/c.h5",
        "d/e/f.h5",
        "g[0].h5",
        ".git/x.h5",
    ):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    (directory / "d/e/loop").symlink_to(directory / "d")
    return directory


def test_match_glob_syntax(tree):
    assert list_matches(tree, "*.h5") == ["a.h5", "g[0].h5"]
    assert list_matches(tree, "?.{h5,nc}") == ["a.h5", "b.nc"]
    assert list_matches(tree, "**/*.h5") == ["a.h5", "d/c.h5", "d/e/f.h5", "g[0].h5"]
    assert list_matches(tree, "d") == ["d/c.h5", "d/e/f.h5"]
    assert list_matches(tree, "g[0].h5") == ["g[0].h5"]
    assert list_matches(tree, "nothing/*") == []


def test_match_glob_reports_dangling_link(tree):
    (tree / "gone.h5").symlink_to(tree / "nowhere")
    assert [info.exists for info in storage.match_glob(f"{tree}/gone*")] == [False]


def test_natural_order():
    names = ["a10", "a2", "a02", "b1", "10", "2"]
    assert sorted(names, key=storage.get_natural_sort_key) == ["2", "10", "a02", "a2", "a10", "b1"]


def test_create_file_is_atomic(tmp_path):
    path = str(tmp_path / "new" / "file")
    with pytest.raises(KeyError), storage.create_file(path) as file:
        file.write(b"half")
        raise KeyError
    assert os.listdir(tmp_path / "new") == []
    data = os.urandom(1 << 20) * 20
    storage.write_bytes(path, data)
    assert storage.read_bytes(path) == data


@given(st.lists(st.text("01a9/._é", min_size=1, max_size=6), max_size=12))
def test_natural_order_compares_numbers_by_value(names):
    def get_reference_key(name):
        parts = re.split("([0-9]+)", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    assert sorted(names, key=storage.get_natural_sort_key) == sorted(names, key=get_reference_key)
