"""One shard whose blocks all local workers encode."""

import numpy as np
import pytest

from tests.reference import convert, read_column, read_directory_contents, run_command, write_h5

RECIPE = """
import ctypes, os, time
import shardmill
from shardmill.steps.base import FeatureStep

class RecordPids(FeatureStep):
    def transform_values(self, values):
        if len(values):
            with open("pids", "a+") as pids:
                print(os.getpid(), file=pids)
                pids.seek(0)
                owner, *others = pids.read().split()
            time.sleep(0.1 if set(others) <= {{owner}} else 0)  # Until a second worker starts.
            if str(os.getpid()) != owner:
                {statement}
        return values

recipe = shardmill.Recipe(
    input="*.h5", output="out", sample="file", steps=[RecordPids("x")], num_shards=1, workers=3
)
"""


def run_recipe(directory, statement, *flags):
    for index in range(16):
        write_h5(directory / f"{index}.h5", x=np.arange(600_000) * index)
    (directory / "recipe.py").write_text(RECIPE.format(statement=statement))
    return run_command("convert", "--recipe", "recipe.py", *flags, cwd=directory)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_single_shard_uses_several_workers_with_identical_bytes(tmp_path, compression):
    assert run_recipe(tmp_path, "pass", "--compression", compression).returncode == 0
    assert len(set((tmp_path / "pids").read_text().split())) > 1
    assert read_column(tmp_path / "out", "x")[:, 1].tolist() == list(range(16))
    keys = {"sample": "file", "num_shards": 1, "compression": compression}
    convert(tmp_path / "alone", tmp_path / "*.h5", **keys)
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("ctypes.string_at(0)", "ended by SIGSEGV while reading"),
        ("raise OSError(5, 'Input/output error', 'disk')", "error: disk: Input/output error"),
    ],
)
def test_failure_in_second_worker_fails_run(tmp_path, statement, message):
    result = run_recipe(tmp_path, statement)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert not (tmp_path / "out/manifest.json").exists()
