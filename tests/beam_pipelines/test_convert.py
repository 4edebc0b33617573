import subprocess
import sys

import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_column, run_command, write_h5, write_numbered_rows

pytestmark = pytest.mark.slow


def test_convert_runs_as_module_without_recipe(tmp_path):
    write_numbered_rows(tmp_path, 10, 10)
    flags = "--input run0.h5 --input run1.h5 --output out --sample ROW --min-nonzero x=50% --normalize x:0"
    arguments = [
        sys.executable,
        "-m",
        "shardmill.beam_pipelines.convert",
        *flags.split(),
        "--runner=DirectRunner",
    ]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert [line.split()[:2] for line in result.stdout.splitlines()[1:]] == [
        ["found", "20"],
        ["written", "19"],
        ["19", "train,"],
        ["rejected", "1"],
        ["1", "filtered:"],
    ]
    np.testing.assert_allclose(read_column(tmp_path / "out", "x").std(axis=0), 1, rtol=1e-6)


def test_usage_error_exits_2_with_one_line():
    for argv, message in [
        (["convret"], "Did you mean 'convert'"),
        (["convert", "--recipe", "nowhere.yaml"], "no such file"),
        (["convert", "--input", "a", "--shard_size", "big"], "--shard_size: expected a size"),
    ]:
        result = run_command(*argv)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr


def test_preflight_lists_invalid_files_and_writes_nothing(tmp_path):
    inputs = write_numbered_rows(tmp_path, *[1000] * 6)
    argv = (
        "convert",
        "--input",
        inputs,
        "--output",
        tmp_path / "out",
        "--sample",
        "row",
        "--preflight",
    )
    valid_result = run_command(*argv, "--split", "train=.75,test=.25")
    assert valid_result.returncode == 0
    manifest = convert(tmp_path / "real", inputs, sample="row", split="train=.75,test=.25")
    assert f"{manifest.splits['train']:,}  train" in valid_result.stdout
    write_h5(tmp_path / "run2.h5", id=np.arange(4), x=np.zeros((4, 4)))
    (tmp_path / "run4.h5").write_bytes(b"")
    invalid_result = run_command(*argv)
    assert invalid_result.returncode == 1
    assert (
        "run2.h5[0]: 'x' is float64" in invalid_result.stdout
        and "run4.h5: " in invalid_result.stdout
    )
    assert not (tmp_path / "out").exists()


def test_workers_import_sibling_module_of_recipe(tmp_path):
    write_numbered_rows(tmp_path, 10)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rules.py").write_text(
        "import math\ndef square(s): return math.sqrt(s['id']).is_integer()"
    )
    (tmp_path / "mine/recipe.py").write_text(
        "import rules, shardmill as sm\n"
        "recipe = sm.Recipe(input='*.h5', sample='row', steps=[sm.Filter(rules.square)])"
    )
    assert (
        run_command(
            "convert", "--recipe", "mine/recipe.py", "--output", "out", cwd=tmp_path
        ).returncode
        == 0
    )
    assert read_column(tmp_path / "out", "id").tolist() == [0, 1, 4, 9]


def test_transform_count_is_independent_of_feature_count():
    import apache_beam as beam

    from shardmill.transforms import Convert

    def transforms(count):
        names = [f"f{index}" for index in range(count)]
        steps = [sm.Finite(name) for name in names]
        pipeline = beam.Pipeline("FnApiRunner")
        _ = pipeline | Convert(
            sm.Recipe(input="a", output="b", features=names, steps=steps, normalize=names)
        )
        return len(pipeline.to_runner_api().components.transforms)

    assert transforms(1000) == transforms(10)


def test_preflight_applies_the_split_rule(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((100, 4)))
    argv = "convert", "--input", tmp_path / "a.npy", "--preflight", "--split_by", "order"
    stdout = run_command(*argv, "--tile", 10, "--stride", 2, "--split", "train=.8,test=.2").stdout
    assert all(line in stdout for line in ["32  train", "10  test", "4  filtered: crosses a split"])
    failed = run_command(
        *argv,
        "--sample",
        "row",
        "--split",
        "train=.5,test=.5",
        "--group_by",
        "file",
        "--normalize",
        "data",
    )
    assert (failed.returncode, "'train' got no sample" in failed.stderr) == (1, True)
