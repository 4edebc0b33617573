"""The services that a runner provides to the task that it calls."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmill.core.parallel import map_in_order

type FunctionFactory = Callable[[], Callable[[Any], Any]]


class Progress(NamedTuple):
    """`done` more units of a stage are finished, and `total` more are known to be needed."""

    stage: str
    done: int = 0
    total: int = 0


def _map_on_threads(
    create_function: FunctionFactory, items: Iterable[Any], thread_count: int
) -> Iterator[Any]:
    return map_in_order(create_function(), items, thread_count)


@dataclass(frozen=True)
class TaskContext:
    """By default it discards progress, and maps in the calling process."""

    on_progress: Callable[[Progress], None] | None = None
    map_ordered: Callable[[FunctionFactory, Iterable[Any], int], Iterator[Any]] = _map_on_threads
    """`map_ordered(create_function, items, thread_count)` yields results in the order of `items`.
    Each process that takes part calls the picklable `create_function`, and may use `thread_count`
    threads."""

    def report_progress(self, stage: str, done: int = 0, total: int = 0) -> None:
        if self.on_progress and (done or total):
            self.on_progress(Progress(stage, done, total))


DEFAULT_CONTEXT = TaskContext()
