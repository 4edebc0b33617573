"""Errors and summaries give advice that can be followed."""

import errno
import os
import re
import resource
import shlex
from functools import partial

import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_column, run_command, write_h5, write_numbered_rows

pytestmark = pytest.mark.slow


def run_with_limit(directory, kind, limit, *flags):
    arguments = "convert", "--input", "*.h5", "--sample", "row", "--output", "out", *flags
    set_limit = partial(resource.setrlimit, kind, (limit, limit))
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return run_command(*arguments, cwd=directory, preexec_fn=set_limit, env=environment)


def test_file_size_limit_is_named_and_smaller_shards_fit(tmp_path):
    values = np.random.default_rng(0).random((400, 1000))
    write_h5(tmp_path / "a.h5", x=values)
    run = partial(run_with_limit, tmp_path, resource.RLIMIT_FSIZE, 2**20, "--workers", 2)
    result = run()
    assert result.returncode == 1
    assert re.search(r"file size limit \(ulimit -f\) is 1,048,576 .*--shard_size", result.stderr)
    assert "same command" not in result.stderr
    assert run("--shard_size", "500kB").returncode == 0
    np.testing.assert_array_equal(read_column(tmp_path / "out", "x"), values)


def test_descriptor_limit_is_named(tmp_path):
    write_numbered_rows(tmp_path, 3)
    result = run_with_limit(tmp_path, resource.RLIMIT_NOFILE, 16, "--workers", 8)
    assert result.returncode == 1
    assert "(ulimit -n) is 16" in result.stderr
    assert "same command" not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space"), "is full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "quota raised"),
        (OSError(errno.ENFILE, "Too many open files in system"), "fs.file-max"),
        (RuntimeError("can't start new thread"), "ulimit -u"),
        (MemoryError(), "--shard_size"),
    ],
)
def test_limit_has_its_remedy_in_python(tmp_path, error, expected):
    def raise_error(_):
        raise error

    inputs = write_numbered_rows(tmp_path, 3)
    for keys in ({"side_files": raise_error}, {"steps": [sm.Map(raise_error)]}):
        with pytest.raises(sm.ShardmillError, match=expected) as caught:
            convert(tmp_path / next(iter(keys)), inputs, sample="row", **keys)
        assert "shardmill.Invalid" not in str(caught.value)


def test_unusable_output_path_does_not_advise_rerun(tmp_path):
    inputs = write_numbered_rows(tmp_path, 3)
    with pytest.raises(OSError, match="parent of that path is a file"):
        convert(tmp_path / "run0.h5" / "out", inputs, sample="row")


def test_python_caller_gets_keyword_for_flag(tmp_path):
    inputs = write_numbered_rows(tmp_path, 3)
    convert(tmp_path / "out", inputs, sample="row")
    with pytest.raises(sm.ShardmillError, match="overwrite=True"):
        convert(tmp_path / "out", inputs, sample="row", num_shards=2)


def test_hash_split_prints_root_that_pins_it(tmp_path):
    write_numbered_rows(tmp_path / "my data" / "a", 50)
    write_h5(tmp_path / "my data" / "a" / "more" / "b.h5", id=[50], x=np.zeros((1, 4), "f4"))
    recipe = sm.Recipe(sample="row", split="train=0.5,test=0.5", group_by="sample", workers=1)
    run = partial(sm.convert, recipe, progress=False)
    summary = str(run(input=tmp_path / "my data/a/*.h5", output=tmp_path / "first"))
    (root,) = shlex.split(re.search(r"--root (.*) pins it", summary)[1])
    assert root == str(tmp_path / "my data" / "a")
    run(input=tmp_path / "my data/**/*.h5", output=tmp_path / "second", root=root)
    first, second = (
        set(read_column(tmp_path / name, "id", "test")) for name in ("first", "second")
    )
    assert first == second - {50}
    ordered = run(input=tmp_path / "my data/a/*.h5", output=tmp_path / "third", split_by="order")
    assert "--root" not in str(ordered)


def test_beam_options_may_be_one_string(tmp_path):
    recipe = sm.Recipe(
        input=write_numbered_rows(tmp_path, 3), output=tmp_path / "out", sample="row"
    )
    with pytest.raises(sm.UsageError, match="--dry_run is for DataflowRunner"):
        sm.convert(recipe, beam_options="--runner DirectRunner --dry_run true")
