"""`python -m clusters`, which `make cluster` runs."""

import signal
import subprocess
import sys

import psutil


def test_command_writes_flags_and_stops_all_processes(tmp_path):
    flags_file = tmp_path / "flags"
    argv = [sys.executable, "-m", "clusters", "--task_managers=1", f"--flags_file={flags_file}"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Flink is running.")
            assert {"--runner=FlinkRunner", "--parallelism=1"} < {*flags_file.read_text().split()}
            children = psutil.Process(process.pid).children()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert len(children) == 3
    assert not any(child.is_running() for child in children)
    assert not flags_file.exists()
