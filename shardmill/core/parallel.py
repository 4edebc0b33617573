"""Threads for work that releases the GIL: inflating, deflating, numpy and I/O."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from shardmill.core.system_limits import read_cpu_quota, read_memory_limit

_LAUNCHER_MEMORY_BYTES = 256 << 20
_WORKER_MEMORY_BYTES = 512 << 20
"""Above the peak of one worker in every benchmark, at the default shard size."""

_get_cpu_quota = functools.cache(read_cpu_quota)


def count_usable_cores() -> int:
    """The cores that this process may use, by its CPU affinity and its cgroup's CPU quota."""
    core_count, quota = os.process_cpu_count() or 1, _get_cpu_quota()
    return core_count if quota is None else min(core_count, math.ceil(quota))


def get_default_worker_count() -> int:
    """One worker for each usable core, as far as the cgroup's memory limit allows."""
    return fit_worker_count(count_usable_cores(), read_memory_limit())


def fit_worker_count(core_count: int, memory_limit_bytes: int | None) -> int:
    if memory_limit_bytes is None:
        return core_count
    max_count = (memory_limit_bytes - _LAUNCHER_MEMORY_BYTES) // _WORKER_MEMORY_BYTES
    return max(1, min(core_count, max_count))


def map_in_order[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, on threads. At most `threads` results are buffered, which bounds memory."""
    if threads <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
