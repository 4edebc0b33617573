from pathlib import Path

import pytest

from shardmill import storage
from shardmill.core.errors import UsageError
from shardmill.storage.globs import compile_path_pattern


@pytest.mark.parametrize(
    ("directory", "names", "expected"),
    [
        ("gs://b/in/", ["d", "a"], "gs://b/in/d/a"),
        ("gs://b/in/monday", ["../tuesday/./a"], "gs://b/in/tuesday/a"),
        ("s3://b/in", ["../../../other/a"], "s3://b/other/a"),
        ("s3://b/in", ["/d//a"], "s3://b/in//d//a"),
        ("gs://b/./in", ["..a"], "gs://b/./in/..a"),
        ("/in/link", ["../a"], "/in/link/../a"),
    ],
)
def test_join_path_normalizes_within_bucket(directory, names, expected):
    assert storage.join_path(directory, *names) == expected


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_make_absolute_rejects_url_with_one_slash(scheme):
    with pytest.raises(UsageError, match=f"as in {scheme}://bucket/out"):
        storage.make_absolute(Path(f"{scheme}://bucket/out"))


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("**/*.h5", "a/b/c.h5", True),
        ("**", "a//b", True),
        ("**", "a/.b/c", False),
        ("[!x]a", ".a", False),
        ("a[!x]b", "a/b", False),
        ("a**b", "a/b", False),
        (".*", ".a", True),
    ],
)
def test_path_pattern_matches_by_segment(pattern, path, expected):
    assert compile_path_pattern(pattern)(path) == expected
