"""The interface of a table: Arrow record batches in blocks that are read independently."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from shardmill.core.errors import Invalid
from shardmill.input_formats.base import create_corruption_error

MAX_EXACT_INTEGER = 2**53
"""float64 holds every integer up to this magnitude."""


class Profile(NamedTuple):
    """What the values of a column in all blocks have in common. It decides the column's dtype."""

    has_nulls: bool = False
    has_large_integers: bool = False
    """Whether float64 would lose digits of a value."""
    nbytes: int = 0
    """An estimate."""
    notes: tuple[str, ...] = ()
    problem: str | None = None
    """Why the values cannot be read."""


class Table(NamedTuple):
    schema: pa.Schema
    row_counts: Sequence[int]
    """Of each block."""
    read_block: Callable[[int, list[str]], Iterator[pa.RecordBatch]]
    """Takes the index of a block, and names in `schema`."""
    profiles: Mapping[str, Profile]
    """By the name of a `Leaf`."""
    rows_per_chunk: int | None = None
    """Set if a block is too large to be decoded by two partitions."""


@contextlib.contextmanager
def translate_arrow_errors(subject: str) -> Iterator[None]:
    """Arrow reports corrupt data as an `OSError` too, but with no `errno`."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise create_corruption_error(f"{subject} cannot be read: {cause}.") from None


def validate_names(names: Sequence[str], create_error: Callable[[str], Invalid]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise create_error(f"several columns are named '{repeated}'.")
