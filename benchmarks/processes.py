"""Runs the harness's CPU-intensive work in processes that exit before the next timing starts."""

import multiprocessing
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

from shardmill.core.parallel import count_usable_cores


def run_in_processes[T](tasks: Iterable[Callable[[], T]], processes: int | None = None) -> list[T]:
    """The results of `tasks`, computed by default on all cores."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes or count_usable_cores(), context) as pool:
        return list(pool.map(operator.call, tasks))
