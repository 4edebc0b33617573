"""Each trial injects one kind of fault into a job at a random operation, and reruns the job.

It yields a label for each injected fault, and raises `AssertionError` if a guarantee is violated.
"""

import errno
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from threading import Thread

from shardmill.dataset.manifest import MANIFEST
from shardmill.verification.integrity import verify_dataset
from tests.fault_injection.attempt import kill_all, kill_worker
from tests.fault_injection.injection import CHANGES, READS, RENAMES, WRITES, Fault
from tests.fault_injection.sandbox import JOURNAL, JobSandbox, assert_no_traceback, assert_succeeded

Trial = Callable[[JobSandbox, Random], Iterator[str]]


def _choose_worker_counts(random: Random) -> list[int]:
    """Two different counts."""
    return random.sample([1, 2, 3], 2)


def _choose_operation_index(
    sandbox: JobSandbox, random: Random, kinds: frozenset[str], is_publishing: bool = False
) -> int:
    """Chooses among a clean run's operations of `kinds`, optionally after the journal is written."""
    operations = sandbox.clean_run.operations
    is_commit = [kind == "rename" and JOURNAL in path for kind, path in operations]
    start = is_commit.index(True) + 1 if is_publishing else 0
    first, total = (sum(k in kinds for k, _ in part) for part in (operations[:start], operations))
    return random.randrange(first, total)


def kill_run(sandbox: JobSandbox, random: Random) -> Iterator[str]:
    """Half of the time, the run that resumes is killed too."""
    workers, timing = (
        _choose_worker_counts(random),
        random.choice(["clock", "any", "publishing", "publishing"]),
    )
    for attempt_index in range(random.choice([1, 2])):
        operation_index = _choose_operation_index(sandbox, random, CHANGES, timing == "publishing")
        if attempt_index:  # A resumed run has fewer operations.
            result = sandbox.run_job(
                workers[1], Fault(kill_all, CHANGES, random.randrange(operation_index // 4 + 1))
            )
        elif timing == "clock":
            result = sandbox.run_job(
                workers[0], kill_after=random.uniform(0, sandbox.clean_run.seconds)
            )
        else:
            result = sandbox.run_job(workers[0], Fault(kill_all, CHANGES, operation_index))
        assert result.exit_code in (0, -signal.SIGKILL), result.output_text
        sandbox.assert_complete_or_absent()
        if result.exit_code:
            yield (
                "SIGKILL while publishing" if sandbox.is_publishing else "SIGKILL at another moment"
            )
    sandbox.assert_rerun_matches(workers[1 - attempt_index])


def kill_one_worker(sandbox: JobSandbox, random: Random) -> Iterator[str]:
    first, second = _choose_worker_counts(random)
    result = assert_no_traceback(
        sandbox.run_job(
            first, Fault(kill_worker, CHANGES, _choose_operation_index(sandbox, random, CHANGES))
        )
    )
    sandbox.assert_complete_or_absent()
    sandbox.assert_rerun_matches(second)
    if result.exit_code:
        assert "ended by SIGKILL" in result.output_text, result.output_text
        yield "one worker killed"


def _inject_io_error(
    name: str,
    kinds: frozenset[str],
    error_code: int,
    is_persistent: bool,
    sandbox: JobSandbox,
    random: Random,
) -> Iterator[str]:
    def raise_os_error() -> None:
        raise OSError(error_code, os.strerror(error_code))

    first, second = _choose_worker_counts(random)
    # Rare kinds of operation are chosen as often as common ones.
    present_kinds = sorted(kinds.intersection(kind for kind, _ in sandbox.clean_run.operations))
    kinds = kinds if is_persistent else frozenset([random.choice(present_kinds)])
    fault = Fault(
        raise_os_error,
        kinds,
        _choose_operation_index(sandbox, random, kinds),
        is_persistent=is_persistent,
    )
    result = assert_no_traceback(sandbox.run_job(first, fault))
    # HDF5 is given a bad descriptor, and `makedirs` reports EEXIST if `stat` fails.
    causes = map(os.strerror, (error_code, errno.EBADF, errno.EEXIST))
    assert not result.exit_code or any(cause in result.output_text for cause in causes), (
        result.output_text
    )
    sandbox.assert_complete_or_absent()
    sandbox.assert_rerun_matches(second)
    if result.was_injected:
        yield name


def change_source_file(sandbox: JobSandbox, random: Random) -> Iterator[str]:
    """Overwrites an input during the run, then restores its content and modification time."""
    inputs = (path for path in sandbox.input.rglob("*") if path.suffix not in (".json", ".yaml"))
    path = random.choice(sorted(path for path in inputs if path.is_file()))
    content, status, (first, second) = path.read_bytes(), path.stat(), _choose_worker_counts(random)
    damaged_content = content[: len(content) // 2].ljust(random.choice([0, len(content)]), b"\0")

    def write_source(data: bytes, modified: int) -> None:
        path.write_bytes(data)
        os.utime(path, ns=(modified, modified))

    reads = [
        kind
        for kind, operation_path in sandbox.clean_run.operations
        if operation_path == str(path) and kind in READS
    ]
    change = partial(write_source, damaged_content, status.st_mtime_ns + 10**9)
    fault = Fault(change, READS, random.randrange(len(reads) or 1), f"{path}$")
    try:
        result = assert_no_traceback(sandbox.run_job(first, fault))
        published = sandbox.read_files()
        if (
            not result.exit_code and published != sandbox.new_files
        ):  # The change preceded the listing.
            sandbox.reset_output()
            assert_succeeded(sandbox.run_job(second))
            assert published == sandbox.read_files(), f"the dataset mixes two states of {path}"
            sandbox.reset_output()
    finally:
        write_source(content, status.st_mtime_ns)
    sandbox.assert_complete_or_absent()
    sandbox.assert_rerun_matches(second, must_resume=False)
    if result.was_injected:
        yield "a source changed"


def truncate_checkpoint(sandbox: JobSandbox, random: Random) -> Iterator[str]:
    """Kills the run before it publishes, then truncates one checkpoint file to half its size."""
    first, second = _choose_worker_counts(random)
    sandbox.run_job(first, Fault(kill_all, frozenset(["rename"]), path=JOURNAL))
    runs_directory = sandbox.output / ".shardmill" / "runs"
    path = random.choice(sorted(path for path in runs_directory.rglob("*") if path.is_file()))
    os.truncate(path, path.stat().st_size // 2)
    sandbox.assert_rerun_matches(second, must_resume=False)
    yield "a state file cut in half"


def kill_preprocess(sandbox: JobSandbox, random: Random) -> Iterator[str]:
    """A saved transform has random names in it, so only the shards are compared with a clean run."""

    def kill_when_file_exists(pattern: str) -> None:
        while not any(sandbox.output.glob(pattern)):
            time.sleep(0.0002)
        kill_all()

    def start_watcher(pattern: str) -> None:
        """Runs in the forked process: a `Thread` that was created before a fork cannot start."""
        Thread(target=kill_when_file_exists, args=[pattern], daemon=True).start()

    # Beside TensorFlow, workers are not forked, so their operations can only be seen from outside.
    faults = [Fault(kill_all, RENAMES, path=path) for path in ("/saved_model", r"\.done$")]
    for pattern in (".shardmill/runs/*/written", f"{JOURNAL}*"):
        faults.append(Fault(partial(start_watcher, pattern), READS))
    for fault in faults:
        result = sandbox.run_job(1, fault)
        if (sandbox.output / MANIFEST).exists():
            verify_dataset(sandbox.output)
        if result.exit_code:
            assert result.exit_code == -signal.SIGKILL, result.output_text
            yield (
                "SIGKILL while publishing" if sandbox.is_publishing else "SIGKILL at another moment"
            )
    assert_succeeded(sandbox.run_job(2))
    verify_dataset(sandbox.output)
    files = sandbox.read_files()
    assert files.keys() == sandbox.new_files.keys(), sorted(files.keys() ^ sandbox.new_files.keys())
    assert (
        json.loads(files[MANIFEST])["shards"] == json.loads(sandbox.new_files[MANIFEST])["shards"]
    )


TRIALS: dict[str, tuple[Trial, int]] = {
    "kills": (kill_run, 12),
    "worker": (kill_one_worker, 1),
    "full": (partial(_inject_io_error, "a full disk", WRITES, errno.ENOSPC, True), 2),
    "read": (partial(_inject_io_error, "a failing read", READS, errno.EIO, False), 4),
    "write": (partial(_inject_io_error, "a failing write", WRITES, errno.EIO, False), 2),
    "rename": (
        partial(_inject_io_error, "a failing rename or delete", RENAMES, errno.EIO, False),
        2,
    ),
    "source": (change_source_file, 3),
    "state": (truncate_checkpoint, 1),
}
"""Each trial, with its repeat count per job in the full campaign."""
