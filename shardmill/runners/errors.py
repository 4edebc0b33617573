"""The error for a remote job that has ended."""

from shardmill.core.errors import ShardmillError


class JobFailedError(ShardmillError):
    """The runner reports a terminal state other than DONE, so the job needs its lease no longer."""
