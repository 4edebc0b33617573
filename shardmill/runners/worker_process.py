"""The processes of the local runner's `ProcessPoolExecutor`, and the code that runs in them.

A spawned worker imports this module before its initializer runs, so it must not import numpy.
"""

import contextlib
import copyreg
import ctypes
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any, cast, override

from shardmill.core import system_limits
from shardmill.core.crash_log import read_input_paths, reset_crash_log
from shardmill.core.errors import ShardmillError
from shardmill.core.parallel import map_in_order
from shardmill.core.task_context import FunctionFactory, Progress, TaskContext

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_CRASH_SIGNALS = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL
_PRELOADED_MODULES = "shardmill.input_formats.hdf5.file", "numpy.ma"
_PROGRESS_INTERVAL_SECONDS = 0.2
"""Each message wakes the launcher, which takes a core from a worker."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_PR_SET_PDEATHSIG = 1
_REDUCERS: Any = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}


class WorkerError(RuntimeError):
    """An internal error, with the traceback of the process that raised it."""


def make_picklable(error: BaseException) -> BaseException:
    """Returns the original error in a form that can be pickled."""
    # Beam re-raises a copy of a DoFn's error, with the name of the step in its message.
    while error.__context__ and " [while running " in f"{error} {error.args}":
        error = error.__context__
    if not isinstance(error, OSError) and (limit_errno := system_limits.find_limit_errno(error)):
        return OSError(limit_errno, os.strerror(limit_errno))
    if isinstance(error, ShardmillError | OSError | WorkerError):
        with contextlib.suppress(Exception):
            return cast(BaseException, pickle.loads(pickle.dumps(error)))
    return WorkerError("A worker failed:\n" + "".join(traceback.format_exception(error)))


class WorkerProcess(BaseProcess):
    crash_log: Connection
    was_terminated = False

    @override
    def start(self) -> None:
        self._exit_reader, self._exit_writer = multiprocessing.Pipe(duplex=False)
        with self._exit_writer:
            super().start()

    @override
    def run(self) -> None:
        os.set_inheritable(self._exit_writer.fileno(), False)
        os.register_at_fork(after_in_child=self._exit_writer.close)
        super().run()

    @property
    @override
    def sentinel(self) -> int:
        """Replaces the default pipe, which a child of the worker would inherit and keep open."""
        return self._exit_reader.fileno()

    @override
    def terminate(self) -> None:
        """Kills a running process, and the programs that a user's function has started in it."""
        if self.pid is None or wait([self.sentinel], timeout=0):
            return
        self.was_terminated = True
        pids = [self.pid]
        for pid in pids:
            with contextlib.suppress(OSError):
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    pids += map(int, children.read_text().split())
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)

    def describe_exit(self) -> str:
        code = self.exitcode or 0
        name = signal.Signals(-code).name if -code in signal.Signals else f"signal {-code}"
        cause = f"by {name}" if code < 0 else f"with exit code {code}"
        paths = " or ".join(read_input_paths(self.crash_log.fileno()))
        message = f"A worker process ended {cause}{f' while reading {paths}' if paths else ''}."
        limit = system_limits.describe_cpu_time_limit()
        if limit and -code in (signal.SIGXCPU, signal.SIGKILL):
            message += f" {limit}"
        if -code == signal.SIGKILL:
            message += f" It may have run out of memory. {system_limits.describe_memory_limit()}"
        elif paths and -code in _CRASH_SIGNALS:
            message += " A damaged file can crash the library that reads it: check or remove it."
        return f"{message} Finished shards are kept for the next run."


class ForkedWorker(WorkerProcess, ForkProcess):
    pass


class SpawnedWorker(WorkerProcess, SpawnProcess):
    pass


def create_memory_file(cleanup: contextlib.ExitStack) -> Connection:
    """An anonymous file, in a `Connection` because a spawned process can inherit that."""
    if hasattr(os, "memfd_create"):
        return cleanup.enter_context(Connection(os.memfd_create("shardmill")))
    with tempfile.TemporaryFile() as file:
        return cleanup.enter_context(Connection(os.dup(file.fileno())))


def open_buffer(buffer: Connection, mode: str, offset: int) -> IO[bytes]:
    os.lseek(buffer.fileno(), offset, os.SEEK_SET)
    return open(buffer.fileno(), mode, closefd=False)


def write_value(buffer: Connection, offset: int, value: object) -> None:
    """Pickles straight into `buffer`, so that a large block is copied once."""
    try:
        with open_buffer(buffer, "wb", offset) as file:
            pickler = pickle.Pickler(file, protocol=5)
            pickler.dispatch_table = copyreg.dispatch_table | _REDUCERS
            pickler.dump(value)
    except (pickle.PicklingError, AttributeError):  # It holds a class that cannot be imported.
        from shardmill.core.pickling import pickle_by_value

        with open_buffer(buffer, "wb", offset) as file:
            file.write(pickle_by_value(value))


def read_value(buffer: Connection, offset: int) -> Any:
    with open_buffer(buffer, "rb", offset) as file:
        return pickle.load(file)


@dataclass
class WorkerState:
    """Created by the launcher. Each worker has its own copy."""

    parent_pid: int
    buffers: Sequence[Connection]
    progress_pipe: Connection
    import_hooks: bytes | None
    """Pickled, for a spawned worker. None for a forked one."""
    function_key: int | None = None
    function: Any = None
    unsent: dict[str, Progress] = field(default_factory=dict)
    last_send_time: float = 0.0

    def add_progress(self, progress: Progress) -> None:
        stage, done, total = self.unsent.get(progress.stage, Progress(progress.stage))
        self.unsent[stage] = Progress(stage, done + progress.done, total + progress.total)
        if time.monotonic() > self.last_send_time + _PROGRESS_INTERVAL_SECONDS:
            self.send_progress()

    def send_progress(self) -> None:
        """A message is smaller than PIPE_BUF, so workers share the pipe without a lock."""
        if self.unsent:
            self.progress_pipe.send(list(self.unsent.values()))
            self.unsent, self.last_send_time = {}, time.monotonic()


_state: WorkerState


def initialize_worker(state: WorkerState, startup_lock: Any) -> None:
    global _state
    _state = state
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher decides when to stop.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # glibc would unmap each large buffer, and page faults on the next one are slow.
    for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 256 << 20), (_M_ARENA_MAX, 1):
        _call_libc("mallopt", option, value)
    with startup_lock:  # The launcher holds it until it has started all workers.
        pass


def _exit_with_parent() -> None:
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)  # Unlike the loop, it needs no GIL.
    while os.getppid() == _state.parent_pid:
        time.sleep(0.2)
    os._exit(1)


def _call_libc(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


@functools.cache
def load_modules() -> None:
    """Not part of the initializer, whose exceptions the executor only logs."""
    if _state.import_hooks:
        # The workers use all cores, so a BLAS thread pool in each would only compete.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        sys.meta_path[:0] = pickle.loads(_state.import_hooks)
    gc.freeze()  # Collecting would copy the pages that it shares with the launcher.
    gc.set_threshold(50_000, 20, 100)  # A listing is millions of objects, and none is garbage.
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)


def run_task(buffer_index: int, function_key: int, offset: int) -> None:
    """The buffer holds a function, then at `offset` an item, which `(error, result)` replaces."""
    buffer = _state.buffers[buffer_index]
    reset_crash_log(cast(WorkerProcess, multiprocessing.current_process()).crash_log.fileno())
    try:
        load_modules()
        if function_key != _state.function_key:
            _state.function = None
            _call_libc("malloc_trim", 0)  # Releases the memory that the previous stage freed.
            _state.function, _state.function_key = read_value(buffer, 0), function_key
        context = TaskContext(_state.add_progress, _map_on_threads)
        write_value(buffer, offset, (None, _state.function(read_value(buffer, offset), context)))
    except BaseException as error:
        write_value(buffer, offset, (make_picklable(error), None))
    _state.send_progress()
    sys.stdout.flush()


def _map_on_threads(create_function: FunctionFactory, items: Iterable[Any], threads: int) -> Any:
    return map_in_order(create_function(), items, threads)


@dataclass
class BatchMapper:
    """Maps each item of a batch on a thread of its own. A worker calls `create_function` once."""

    create_function: FunctionFactory
    thread_count: int

    @functools.cached_property
    def _map_items(self) -> Callable[[Iterable[Any]], Iterator[Any]]:
        mapper: Any = ThreadPoolExecutor(self.thread_count).map if self.thread_count > 1 else map
        return functools.partial(mapper, self.create_function())

    def __call__(self, items: Iterable[Any], _: TaskContext) -> list[Any]:
        return list(self._map_items(items))
