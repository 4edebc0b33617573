"""Decides whether local workers may be forked, or must start as new interpreters."""

import ctypes
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from shardmill.recipe import Recipe
from shardmill.recipe.local_code import is_library

_MEMORY_MAP = Path("/proc/self/maps")
_OPENBLAS_LIBRARY = re.compile(rb"/.*/lib[^/\n]*openblas[^/\n]*\.so[.\d]*$", re.MULTILINE)
_OPENMP_RUNTIME = re.compile(rb"/lib[gi]?omp[^/\n]*\.so")


def is_fork_safe(code: object) -> bool:
    """Whether this process has exactly one thread, counting those of native libraries.

    A forked child inherits the locks and thread pools of all other threads, but not the threads,
    and then waits for them forever. Libraries that use OpenMP may fail in a forked child even before
    their first thread starts, so the user's `code` is never forked while an OpenMP runtime is loaded.

    The threads of OpenBLAS, which importing numpy starts, are exempt: it joins them before a fork.
    """
    try:
        if _count_threads() > 1 and not _stop_openblas_threads():
            return False
        return not (_calls_user_code(code) and _OPENMP_RUNTIME.search(_MEMORY_MAP.read_bytes()))
    except OSError:  # Not Linux. The system libraries of macOS are not fork-safe.
        return False


@contextmanager
def limit_openblas_threads() -> Iterator[None]:
    """Workers that are forked inside get one BLAS thread, since together they use all cores."""
    with ExitStack() as restore:
        if "OPENBLAS_NUM_THREADS" not in os.environ:
            for get_count, set_count in _list_openblas_controls():
                restore.callback(set_count, get_count())
                set_count(1)
        yield


def _count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def _stop_openblas_threads() -> bool:
    """Whether only the calling thread is left. OpenBLAS restarts its threads on demand.

    A matching count does not prove whose the threads are, so this forks once and counts again.
    """
    pool_size = sum(get_count() - 1 for get_count, _ in _list_openblas_controls())
    if threading.active_count() > 1 or _count_threads() != 1 + pool_size:
        return False
    pid = ctypes.PyDLL(None).fork()  # Unlike `os.fork`, it runs no Python hooks and does not warn.
    if pid == 0:
        os._exit(0)
    if pid > 0:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return _count_threads() == 1


def _list_openblas_controls() -> Iterator[tuple[Any, Any]]:
    """The getter and the setter of the thread count of each loaded OpenBLAS."""
    for path in set(_OPENBLAS_LIBRARY.findall(_MEMORY_MAP.read_bytes())):
        library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
        for prefix, suffix in product(("", "scipy_"), ("", "64_")):
            if get_count := getattr(library, f"{prefix}openblas_get_num_threads{suffix}", None):
                yield get_count, library[f"{prefix}openblas_set_num_threads{suffix}"]


def _calls_user_code(code: object) -> bool:
    if not isinstance(code, Recipe):
        return code is not None
    steps = (step.reads is None or not is_library(type(step).__module__) for step in code.steps)
    return bool(code.reader) or any(steps)
