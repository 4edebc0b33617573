"""The types that local disks and object stores share."""

from typing import NamedTuple, Protocol

from shardmill.core.errors import ShardmillError


class DeniedError(ShardmillError):
    """A store denied access, or there are no credentials."""


class ConflictError(ShardmillError):
    """A conditional request found another version of its file, and changed nothing."""


class IoProfile(NamedTuple):
    """The performance characteristics of a store."""

    has_high_latency: bool
    thread_count: int
    """How many threads should overlap independent requests."""
    request_bytes: int
    """The bytes that can be transferred in the latency of one request."""


class RangeReader(Protocol):
    """An open file that several threads can read at once."""

    def read_at(self, offset: int, size: int) -> bytes:
        """Returns fewer bytes than `size` only at the end of the file."""

    def close(self) -> None: ...
