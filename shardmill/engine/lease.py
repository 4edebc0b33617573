"""The lease that gives an output one writer, on any store and runner.

It is one small file that changes only by compare-and-swap. A commit is the swap that puts a
journal's name into it, so a job that has lost the lease cannot commit. Clocks and process IDs
decide only when another job may take the lease over.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pydantic

from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.engine.checkpoints import WORK_DIRECTORY
from shardmill.engine.job_spec import JobSpec
from shardmill.storage import conditional
from shardmill.storage.base import ConflictError

TIMEOUT_SECONDS = 600.0
RENEWAL_SECONDS = 60.0
_MAX_CONFLICT_COUNT = 100
_UNLEASED_JOURNAL = "swap.json"
"""Release 0.1.0 committed by writing this file."""

_next_renewals: dict[str, float] = {}
"""The `time.monotonic` at which this process next checks the lease, by holder ID."""


class LeaseState(pydantic.BaseModel, frozen=True):
    """The content of the lease file. The defaults describe a missing file."""

    holder_id: str = ""
    host: str = ""
    pid: int = 0
    """Of the process on `host` that launched the job."""
    ends_with_launcher: bool = False
    expires_at: float = 0
    """In Unix time. Zero after a failure."""
    journal: str | None = None
    """The name of a journal that is committed and may not be fully applied."""

    def replace_fields(self, **changes: object) -> "LeaseState":
        return self.model_copy(update=changes)

    def is_active(self) -> bool:
        if self.ends_with_launcher and self.host == socket.gethostname():
            try:
                os.kill(self.pid, 0)
            except OSError as error:
                if isinstance(error, ProcessLookupError):
                    return False
        return time.time() < self.expires_at


@dataclass(frozen=True)
class Lease:
    """One launch's claim on `output`. All its workers and retries share the `holder_id`."""

    output: str
    holder_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    @property
    def path(self) -> str:
        return self.get_work_path("lease.json")

    def get_work_path(self, name: str) -> str:
        return storage.join_path(self.output, WORK_DIRECTORY, name)

    def read_state(self) -> LeaseState:
        try:
            return LeaseState.model_validate_json(storage.read_bytes(self.path))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            exists = storage.file_exists(self.get_work_path(_UNLEASED_JOURNAL))
            return LeaseState(journal=_UNLEASED_JOURNAL if exists else None)

    def _update_state(self, update: Callable[[LeaseState], LeaseState | None]) -> LeaseState | None:
        """Applies `update` atomically. It must be idempotent, and returns None to delete the file."""
        for _ in range(_MAX_CONFLICT_COUNT):
            version, state = conditional.get_version(self.path), self.read_state()
            if (updated := update(state)) == state:
                return state
            content = updated.model_dump_json().encode() if updated else None
            with contextlib.suppress(ConflictError):
                durable = bool(updated and updated.journal)
                conditional.replace_file(self.path, version, content, durable)
                return updated
        raise ShardmillError(
            f"{_MAX_CONFLICT_COUNT} conditional writes of {self.path} were refused. Check that the "
            "store supports preconditions."
        )

    def _update_if_held(self, update: Callable[[LeaseState], LeaseState | None]) -> bool:
        """Returns False if another launch holds the lease."""
        state = self._update_state(lambda s: update(s) if s.holder_id == self.holder_id else s)
        return state is None or state.holder_id in ("", self.holder_id)

    def validate_available(self, state: LeaseState) -> None:
        if state.holder_id != self.holder_id and state.is_active():
            raise ShardmillError(
                f"Another run is writing to {self.output}: process {state.pid} on {state.host} "
                "launched it. Wait for it, or stop it. If it is dead, its lease expires in "
                f"{state.expires_at - time.time():.0f} s."
            )

    def acquire(self) -> None:
        """Raises if another live job holds the lease. A pending journal passes to this one."""
        is_launcher = self.host == socket.gethostname() and self.pid in (os.getpid(), os.getppid())

        def take_over(state: LeaseState) -> LeaseState:
            self.validate_available(state)
            holder = {"holder_id": self.holder_id, "host": self.host, "pid": self.pid}
            expires_at = time.time() + TIMEOUT_SECONDS
            return state.replace_fields(
                **holder, ends_with_launcher=is_launcher, expires_at=expires_at
            )

        self._update_state(take_over)
        _next_renewals[self.holder_id] = time.monotonic() + RENEWAL_SECONDS

    def expire(self) -> bool:
        """Lets another job take over at once. Until one does, a new task of this job renews it."""
        _next_renewals.pop(self.holder_id, None)
        return self._update_if_held(lambda state: state.replace_fields(expires_at=0.0))

    def release(self) -> None:
        _next_renewals.pop(self.holder_id, None)
        self._update_if_held(lambda s: s.replace_fields(expires_at=0.0) if s.journal else None)

    def _renew(self, is_new_task: bool) -> None:
        def extend_expiry(state: LeaseState) -> LeaseState:
            # Most workers find it renewed by another. A cancelled task must not revive it.
            expires_at = time.time() + TIMEOUT_SECONDS
            is_due = expires_at - state.expires_at >= RENEWAL_SECONDS
            is_allowed = is_new_task or state.expires_at > 0
            return state.replace_fields(expires_at=expires_at) if is_due and is_allowed else state

        _next_renewals[self.holder_id] = time.monotonic() + RENEWAL_SECONDS
        if not self._update_if_held(extend_expiry):
            raise self.create_lost_error()

    @contextlib.contextmanager
    def guard_task(self) -> Iterator[None]:
        """Renews the lease while a task runs, and expires it if the task fails."""
        finished = threading.Event()

        def renew_periodically() -> None:
            while not finished.wait(RENEWAL_SECONDS):
                with contextlib.suppress(ShardmillError, OSError):
                    self._renew(is_new_task=False)

        if time.monotonic() >= _next_renewals.get(self.holder_id, 0):
            self._renew(is_new_task=True)
        (thread := threading.Thread(target=renew_periodically, daemon=True)).start()
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            is_taken_over = False
            with contextlib.suppress(ShardmillError, OSError):
                is_taken_over = not self.expire()
            if is_taken_over:  # The successor may have deleted this job's checkpoints.
                raise self.create_lost_error() from error
            raise
        finally:
            finished.set()
            thread.join()

    def commit_journal(self, name: str, is_current: Callable[[], bool]) -> bool:
        """Commits `name`, unless another attempt of this job has a journal pending.

        Returns False if the lease is lost, or `is_current` finds that the dataset has changed.
        """

        def set_journal(state: LeaseState) -> LeaseState:
            can_commit = state.holder_id == self.holder_id and not state.journal and is_current()
            return state.replace_fields(journal=name) if can_commit else state

        state = self._update_state(set_journal)
        return bool(state and state.journal and state.holder_id == self.holder_id)

    def clear_journal(self, name: str) -> None:
        self._update_if_held(lambda s: s.replace_fields(journal=None) if s.journal == name else s)

    def create_lost_error(self) -> ShardmillError:
        return ShardmillError(
            f"Another run has taken over {self.output}, because this one failed or stalled. "
            "Run the command again when that run has ended."
        )


@dataclass(frozen=True)
class LeasedJob(JobSpec):
    """A job with the lease of one launch. That is fixed in the graph, which a runner may restart."""

    lease: Lease


def attach_lease(job: JobSpec) -> LeasedJob:
    return job if isinstance(job, LeasedJob) else LeasedJob(**vars(job), lease=Lease(job.output))
