"""Runs one shardmill command in a fork of this process, which saves importing Beam each time."""

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from shardmill import cli
from tests.fault_injection.injection import Fault, Injector

TIMEOUT_SECONDS = 300


class Attempt(NamedTuple):
    exit_code: int
    """Negative for a signal."""
    output_text: str
    operations: list[tuple[str, str]]
    """The kind and the path of each."""
    was_injected: bool
    seconds: float


def kill_all() -> None:
    os.killpg(0, signal.SIGKILL)


def kill_worker() -> None:
    """The launcher leads the process group."""
    if os.getpid() != os.getpgid(0):
        os.kill(os.getpid(), signal.SIGKILL)


def run_attempt(
    root: Path,
    arguments: Sequence[str],
    fault: Fault | None = None,
    kill_after: float | None = None,
) -> Attempt:
    """After `kill_after` seconds only the launcher is killed. Its workers must then exit."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        log_directory, start_time = Path(temporary_directory), time.monotonic()
        # Every process of the run inherits one end, so `read_end` reaches EOF when all exit.
        read_end, write_end = os.pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            _run_in_child(root, log_directory, arguments, fault)
        os.close(write_end)
        try:
            if kill_after is not None and not select.select([read_end], [], [], kill_after)[0]:
                os.kill(pid, signal.SIGKILL)
            assert select.select([read_end], [], [], TIMEOUT_SECONDS)[0], (
                "timeout or orphan process"
            )
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            raise
        finally:
            os.close(read_end)
            exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output_text, log = (
            path.read_text() if path.exists() else ""
            for path in (log_directory / "output", log_directory / "operations")
        )
        operations = [line.partition(" ")[::2] for line in log.splitlines()]
        was_injected = (log_directory / "injected").exists() or exit_code < 0
        return Attempt(
            exit_code, output_text, operations, was_injected, time.monotonic() - start_time
        )


def _run_in_child(
    root: Path, log_directory: Path, arguments: Sequence[str], fault: Fault | None
) -> NoReturn:
    exit_code = 70
    try:
        os.setpgid(0, 0)
        descriptor = os.open(log_directory / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        tempfile.tempdir = str(log_directory)
        Injector(root, log_directory, fault).install_hooks()
        sys.argv[1:] = arguments
        cli.main()
    except SystemExit as system_exit:
        exit_code = int(system_exit.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(exit_code)
