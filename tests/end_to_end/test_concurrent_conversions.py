"""Conversions that share a process, or run in an unusual one."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill as sm
from tests.reference import read_column, write_numbered_rows

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300


def raise_error(sample):
    raise RuntimeError("expected failure")


@pytest.mark.parametrize(("worker_count", "second_fails"), [(1, False), (2, False), (2, True)])
def test_two_threads_keep_their_own_progress_and_failures(
    tmp_path, monkeypatch, worker_count, second_fails
):
    displays, barrier = {}, threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def record_display(display):
        displays[threading.current_thread()] = display
        barrier.wait()  # Both runs have started their executors, and neither has run a task.
        return display

    monkeypatch.setattr("shardmill.console.progress.ProgressDisplay.__enter__", record_display)

    def convert_rows(name, row_count, fails):
        directory = tmp_path / name
        directory.mkdir()
        step = sm.Map(raise_error if fails else lambda sample: sample)
        inputs = str(write_numbered_rows(directory, row_count))
        recipe = sm.Recipe(input=inputs, output=str(directory / "out"), sample="row", steps=[step])
        sm.convert(recipe, workers=worker_count, progress=False)
        assert read_column(directory / "out", "id").tolist() == list(range(row_count))
        done = displays[threading.current_thread()].done
        return done["scan"], done["write"]

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(convert_rows, "first", 5, False)
        second = pool.submit(convert_rows, "second", 8, second_fails)
    assert first.result() == (5, 5)
    if second_fails:
        with pytest.raises(sm.ShardmillError, match="expected failure"):
            second.result()
    else:
        assert second.result() == (8, 8)


@pytest.mark.parametrize(
    ("setup", "is_forked"),
    [
        ("numpy.ones((500, 500)) @ numpy.ones((500, 500))", True),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", False),
        ("multiprocessing.current_process().daemon = True", True),
    ],
    ids=["OpenBLAS threads", "Python thread", "daemonic process"],
)
def test_script_without_main_guard_runs_once(tmp_path, monkeypatch, setup, is_forked):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    write_numbered_rows(tmp_path, 3)
    script = f"""
import multiprocessing, pathlib, threading
import numpy
import shardmill as sm

print("started")
{setup}

def step(sample):
    return {{"y": "job.py" in pathlib.Path("/proc/self/cmdline").read_text()}}

recipe = sm.Recipe(input="*.h5", output="out", sample="row", steps=[sm.Map(step)], workers=2)
sm.convert(recipe, progress=False)
"""
    (tmp_path / "job.py").write_text(script)
    result = subprocess.run(
        [sys.executable, "-Walways:This process:DeprecationWarning", "job.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")
    assert read_column(tmp_path / "out", "y").tolist() == [is_forked] * 3
