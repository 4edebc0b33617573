import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.comparison import assert_same_examples
from benchmarks.job import BenchmarkError
from benchmarks.measure import measure_command


@pytest.mark.slow
def test_job_is_timed_and_compared_when_another_job_fails(tmp_path):
    results_path = tmp_path / "results.json"
    (tmp_path / "labelled-images-x0.001").touch()  # Where that job needs a directory.
    flags = ["images", "row?", "--scale", "0.001", "--data", tmp_path, "--json", results_path]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and run.stderr.endswith("These jobs failed: images\n"), run.stderr
    assert "codecs alone" in run.stdout
    ((name, result),) = json.loads(results_path.read_text())["jobs"].items()
    assert (name, result["checked"]) == ("rows", ["tuned script"])
    assert result["floor_seconds"] > 0
    for run_name in ("shardmill", "tuned script"):
        assert result["repeats"][run_name][0]["output_bytes"] > 4000 * 28


def write_rows(directory, rows, *, raw):
    import tensorflow as tf

    directory.mkdir()
    with tf.io.TFRecordWriter(str(directory / "train-0"), "" if raw else "GZIP") as writer:
        for row in np.array(rows, np.float32):
            example = tf.train.Example()
            if raw:
                example.features.feature["x"].bytes_list.value.append(row.tobytes())
            else:
                example.features.feature["x"].float_list.value.extend(row)
            writer.write(example.SerializeToString())
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "ordered", "error_pattern"),
    [
        ([[1, 2], [3, 0]], True, None),
        ([[3, 0], [1, 2]], False, None),
        ([[3, 0], [1, 2]], True, "'x' of record 0 differs"),
        ([[1, 2], [3, 5]], False, "differs"),
        ([[1, 2]], False, "has 1 records"),
    ],
)
def test_outputs_are_compared_by_value(tmp_path, rows, ordered, error_pattern):
    baseline = write_rows(tmp_path / "baseline", [[1, 2], [3, 0]], raw=False)
    candidate = write_rows(tmp_path / "candidate", rows, raw=True)
    if error_pattern:
        with pytest.raises(BenchmarkError, match=error_pattern):
            assert_same_examples(baseline, candidate, ordered=ordered)
    else:
        assert_same_examples(baseline, candidate, ordered=ordered)


def test_peak_memory_includes_child_processes(tmp_path):
    child = "import time; held = b'x' * 100_000_000; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 100e6 < measure_command([sys.executable, "-c", parent], tmp_path).peak_bytes < 150e6


def test_failed_run_raises_with_its_log(tmp_path):
    with pytest.raises(BenchmarkError, match="exited with 1:\nbroken"):
        measure_command([sys.executable, "-c", "raise SystemExit('broken')"], tmp_path)
