"""The launcher's part in keeping an output to one writer: the end of the lease, and a local lock."""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator

from shardmill import storage
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.engine.checkpoints import WORK_DIRECTORY
from shardmill.engine.lease import Lease
from shardmill.runners.errors import JobFailedError

_PARTIAL_FILE_NAME = re.compile(r"\.[0-9a-f]{32}\.part")
_LOCK_TIMEOUT_SECONDS = 1.0
"""The workers of a run that was just killed hold the lock until they exit."""


@contextlib.contextmanager
def lock_output(output: str) -> Iterator[None]:
    """Holds the lease for work that this process does outside a conversion."""
    with supervise_lease(lease := Lease(output), is_local_job=True):
        lease.acquire()
        with lease.guard_task():
            yield


@contextlib.contextmanager
def supervise_lease(lease: Lease, is_local_job: bool) -> Iterator[None]:
    """Runs a job that acquires `lease`, and ensures that a rerun need not wait if it fails."""
    with _lock_directory(lease, is_local_job):
        if not is_local_job:  # The job would report this only after its workers have started.
            lease.validate_available(lease.read_state())
        try:
            yield
        except JobFailedError:
            # Surviving workers finish their bundles, and a new task would renew an expired lease.
            with contextlib.suppress(ShardmillError, OSError):
                lease.release()
            raise
        except BaseException:
            if not is_local_job:  # It may still be running, and then renews the lease.
                with contextlib.suppress(ShardmillError, OSError):
                    lease.expire()
            raise
        finally:
            if is_local_job:
                with contextlib.suppress(ShardmillError, OSError):
                    lease.release()


@contextlib.contextmanager
def _lock_directory(lease: Lease, is_local_job: bool) -> Iterator[None]:
    """The lock is released when the process exits. Removes the directories it created, if empty."""
    output = lease.output
    if storage.is_remote(output):
        yield
        return
    if os.path.isfile(output):
        raise UsageError(f"{output} is a file. --output names a directory.")
    work_directory = os.path.join(output, WORK_DIRECTORY)
    created_directories = [work_directory] if os.path.isdir(output) else [work_directory, output]
    path = os.path.join(work_directory, "lock")
    descriptor, is_locked = _acquire_lock(path, output)
    try:
        if is_locked:  # So the last launcher is dead, also if it ran in another container.
            if dead_holder_id := os.read(descriptor, 64).decode(errors="replace"):
                Lease(output, dead_holder_id).expire()
            os.pwrite(descriptor, lease.holder_id.encode(), 0)
        yield
    finally:
        # A failed cleanup must neither mask the run's error nor keep the lock.
        with contextlib.suppress(OSError), os.fdopen(descriptor):
            _delete_partial_files(lease, is_local_job)
            storage.delete_file(path)
        with contextlib.suppress(OSError):
            for directory in created_directories:
                os.rmdir(directory)


def _delete_partial_files(lease: Lease, is_local_job: bool) -> None:
    """Does nothing if a job that may still be writing them holds the lease.

    A remote job, or one in the user's own pipeline, runs without the directory's lock.
    """
    # The manifest is written beside its final name, and all else in the work directory.
    work_files = storage.match_below(os.path.join(lease.output, WORK_DIRECTORY), "**/.*")
    # Listed before the lease is read, so that a job that starts in between loses no file.
    paths = [info.path for info in (*work_files, *storage.match_below(lease.output, ".*"))]
    holder_id = lease.read_state().holder_id
    if not holder_id or (is_local_job and holder_id == lease.holder_id):
        for path in paths:
            if _PARTIAL_FILE_NAME.fullmatch(os.path.basename(path)):
                storage.delete_file(path)


def _acquire_lock(path: str, output: str) -> tuple[int, bool]:
    """Returns the descriptor of `path`, and whether its file system supports `flock`."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # The holder unlinks it.
                return descriptor, True
        except (BlockingIOError, FileNotFoundError):
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            return descriptor, False  # Some cluster file systems have no locks.
        os.close(descriptor)
    raise ShardmillError(f"Another run is writing to {output}. Wait for it, or stop it.")
