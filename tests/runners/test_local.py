"""The local runner and the command line, as whole processes."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from shardmill.console.terminal import escape_for_terminal
from shardmill.core.errors import UsageError
from shardmill.launcher.arguments import PipelineParser
from tests.reference import read_column, run_command, write_numbered_rows

pytestmark = pytest.mark.slow

RECIPE = """
import ctypes, os, pathlib, time
import shardmill

def step(sample):
    {body}
    return sample

recipe = shardmill.Recipe(input="*.h5", output="out", sample="row", steps=[shardmill.Map(step)], workers=2)
"""


def write_recipe(directory, body):
    write_numbered_rows(directory, 3, 3)
    (directory / "recipe.py").write_text(RECIPE.format(body=body))
    return "convert", "--recipe", "recipe.py"


@pytest.fixture
def blocked_run(tmp_path):
    """A run whose workers wait in a step for as long as the file `hold` exists."""
    (tmp_path / "hold").touch()
    argv = write_recipe(
        tmp_path, "while os.path.exists('hold'): pathlib.Path('in').touch(); time.sleep(0.01)"
    )
    arguments = [sys.executable, "-m", "shardmill", *argv]
    # A shell has its background jobs ignore Ctrl-C, and the run would inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as run:
        while not (tmp_path / "in").exists():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.01)
        yield run, psutil.Process(run.pid).children(), argv
        run.kill()


def wait_for_exit(workers):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            workers = [
                worker for worker in workers if worker.is_running() and worker.status() != "zombie"
            ]
        except psutil.NoSuchProcess:
            continue
        if not workers:
            return True
    return False


def test_run_opens_no_port_and_locks_output(tmp_path, blocked_run):
    run, workers, argv = blocked_run
    assert len(workers) == 2
    assert not any(
        process.net_connections("inet") for process in [psutil.Process(run.pid), *workers]
    )
    second = run_command(*argv, cwd=tmp_path)
    assert (second.returncode, "Another run" in second.stderr) == (1, True)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_signal_stops_workers_and_releases_lock(tmp_path, blocked_run, number, status):
    run, workers, argv = blocked_run
    run.send_signal(number)
    assert run.wait(20) == status
    assert wait_for_exit(workers)
    assert status < 0 or "Run the same command again" in run.stderr.read()
    (tmp_path / "hold").unlink()
    assert run_command(*argv, cwd=tmp_path).returncode == 0
    assert read_column(tmp_path / "out", "id").tolist() == list(range(6))


@pytest.mark.parametrize(
    ("body", "number"),
    [("os.system('touch in; sleep 60')", 15), ("open('in', 'w'); sum(range(10**12))", 9)],
    ids=["a program that it started", "a call that holds the GIL"],
)
def test_signal_kills_all_descendants(tmp_path, body, number):
    arguments = [sys.executable, "-m", "shardmill", *write_recipe(tmp_path, body)]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.DEVNULL) as run:
        while not (tmp_path / "in").exists():
            assert run.poll() is None
            time.sleep(0.01)
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
    has_exited = wait_for_exit(descendants)
    for process in () if has_exited else descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert has_exited


def test_killed_worker_fails_run(blocked_run):
    run, workers, _ = blocked_run
    workers[-1].kill()
    assert run.wait(20) == 1
    assert "ended by SIGKILL" in run.stderr.read()
    assert wait_for_exit(workers)


def test_worker_crash_is_reported_while_its_forked_child_lives(tmp_path):
    wait_for_release = "(os.closerange(0, 3), os.read(os.open('fifo', os.O_RDWR), 1), os._exit(0))"
    body = f"sample['id'] == 4 and (os.kill(os.getpid(), 35) if os.fork() else {wait_for_release})"
    os.mkfifo(tmp_path / "fifo")
    with open(tmp_path / "fifo", "r+b", buffering=0) as fifo:
        try:
            result = run_command(*write_recipe(tmp_path, body), cwd=tmp_path)
        finally:
            fifo.write(b"xx")
    assert result.returncode == 1
    assert "ended by signal 35" in result.stderr


def test_segfault_message_names_input_file(tmp_path):
    result = run_command(
        *write_recipe(tmp_path, "sample['id'] == 4 and ctypes.string_at(0)"), cwd=tmp_path
    )
    assert result.returncode == 1
    assert f"SIGSEGV while reading {tmp_path}/run1.h5." in result.stderr


@pytest.mark.parametrize("starts", [True, False])
def test_multithreaded_launcher_spawns_workers(tmp_path, starts):
    write_recipe(tmp_path, "pass")
    python = tmp_path / "a space" / "python"
    python.parent.mkdir()
    # multiprocessing also starts its resource tracker with this program.
    failure = "" if starts else 'case "$*" in *--multiprocessing-fork) sleep 1; exit 7;; esac'
    python.write_text(f'#!/bin/sh\n{failure}\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    script = f"import sys, threading, shardmill; sys.executable = {str(python)!r}"
    script += "; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    script += "; shardmill.convert('recipe.py')"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    if starts:
        assert read_column(tmp_path / "out", "id").tolist() == list(range(6))
    else:
        assert "A worker process ended with exit code 7" in result.stderr


def test_terminal_shows_progress_bar(tmp_path):
    argv = write_recipe(tmp_path, "time.sleep(0.05)")
    screen, terminal = pty.openpty()
    run = subprocess.Popen(
        [sys.executable, "-m", "shardmill", *argv],
        cwd=tmp_path,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    output = b""
    with pytest.raises(OSError), open(screen, "rb", buffering=0) as file:
        while True:
            output += file.read(4096) or os.read(-1, 1)
    assert run.wait() == 0
    assert b"Writing" in output and b"of 6 records" in output


def test_converting_loads_no_tensorflow_and_reading_no_beam(tmp_path):
    write_numbered_rows(tmp_path, 3)
    for script, absent in [
        (
            "sm.convert(sm.Recipe(input='*.h5', output='out', sample='row', workers=1))",
            "tensorflow",
        ),
        ("sm.open('out')[0]", "apache_beam"),
    ]:
        check = f"import sys, shardmill as sm; {script}; assert {absent!r} not in sys.modules"
        subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_local_command_skips_beam_connectors(tmp_path):
    argv = [
        "convert",
        "--input",
        write_numbered_rows(tmp_path, 3),
        "--sample",
        "row",
        "--output",
        "out",
    ]
    arguments = [sys.executable, "-X", "importtime", "-m", "shardmill", *argv]
    log = subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert "apache_beam.io.tfrecordio" in log
    assert not any(
        name in log for name in ("pubsub_v1.types", "pyarrow.lib", "pandas.core", "botocore")
    )


def parse_flags(*argv):
    parser = PipelineParser("test", "")
    parser.add_shared_flags()
    return parser.parse_flags(argv)


def test_parser_separates_pipeline_and_beam_flags():
    assert parse_flags("--num-shards=3", "--overwrite=False", "--append=True") == (
        {"num_shards": "3", "overwrite": False, "append": True},
        [],
    )
    assert parse_flags("--runner=DirectRunner", "--labels", "a=b")[1] == [
        "--runner=DirectRunner",
        "--labels",
        "a=b",
    ]
    with pytest.raises(UsageError, match=r"no flag --num_shard\. Did you mean '--num_shards'"):
        parse_flags("--num_shard", "3")
    with pytest.raises(UsageError, match="Did you mean '--runner'"):
        parse_flags("--runer=DataflowRunner")
    with pytest.raises(UsageError, match="'stray' belongs to no flag"):
        parse_flags("stray")


def test_control_characters_are_escaped():
    assert escape_for_terminal("é\x1b[2J\r\udcff") == r"é\x1b[2J\r\udcff"
