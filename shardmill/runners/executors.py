"""Runs the tasks of a local pipeline, in this process or on a `ProcessPoolExecutor`."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

from shardmill.core.errors import ShardmillError
from shardmill.core.pickling import pickle_by_value
from shardmill.core.task_context import FunctionFactory, Progress, TaskContext
from shardmill.runners import worker_process as worker
from shardmill.runners.fork_safety import is_fork_safe, limit_openblas_threads
from shardmill.runners.user_modules import capture_module_states

type TaskFunction = Callable[[Any, TaskContext], Any]
type ElementFunction = Callable[..., Iterable[Any]]

_TASKS_PER_WORKER = 2
"""In flight, so that a worker's next task is queued when it finishes one."""
_ALLOCATION_HINT_BYTES = 30 << 20

_executors = weakref.WeakValueDictionary[str, "LocalExecutor"]()
_startup_lock = threading.Lock()


class LocalExecutor:
    """Provides the context for tasks that run in this process.

    Beam pickles every DoFn, also to run it in process, so an executor pickles as a reference.
    """

    def __init__(self, on_progress: Callable[[Progress], None]) -> None:
        self.context = TaskContext(self._report_progress)
        self.failure: BaseException | None = None
        self._on_progress, self._is_closed = on_progress, False
        self._id = uuid.uuid4().hex
        _executors[self._id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_executor, (self._id,)

    def _report_progress(self, progress: Progress) -> None:
        if self._is_closed:  # Tasks run on Beam's threads, which Ctrl-C does not reach.
            raise InterruptedError
        self._on_progress(progress)

    def close(self) -> None:
        self._is_closed = True


def _get_executor(executor_id: str) -> LocalExecutor:
    return _executors[executor_id]


@dataclass
class _Buffer:
    index: int
    file: Connection
    function_key: int | None = None


class ProcessExecutor(LocalExecutor):
    """The first failure kills all workers. After `close`, `failure` holds it.

    Arguments and results pass through memory files. The pool's own pipe would copy a block several
    times, and the pool would hang if a worker died halfway through a message.
    """

    def __init__(
        self, on_progress: Callable[[Progress], None], worker_count: int, code: object
    ) -> None:
        super().__init__(on_progress)
        self.worker_count, self.max_pending = worker_count, _TASKS_PER_WORKER * worker_count
        self._start_method = "fork" if is_fork_safe(code) else "spawn"
        self._processes: list[worker.WorkerProcess] = []
        self._buffers = LifoQueue[_Buffer]()
        self._lock, self._cleanup = threading.Lock(), contextlib.ExitStack()
        self._dispatchers = ThreadPoolExecutor(self.max_pending)
        self._launcher_threads = ThreadPoolExecutor(worker_count)
        self._active_maps: set[int] = set()
        self._prefetched: dict[tuple[object, object], Future[list[Any]]] = {}
        self._is_graph_running = False
        try:
            self._start_workers(code)
        except BaseException as error:
            self._abort_workers(error)
            self.close()
            if isinstance(error, BrokenPipeError):
                raise ShardmillError(f"{sys.executable} exited while starting a worker.") from None
            raise self.failure or error from None

    def _start_workers(self, code: object) -> None:
        files = [worker.create_memory_file(self._cleanup) for _ in range(self.max_pending)]
        for index, file in enumerate(files):
            self._buffers.put(_Buffer(index, file))
        reader, writer = map(self._cleanup.enter_context, multiprocessing.Pipe(duplex=False))
        context: Any = type(multiprocessing.get_context(self._start_method))()
        context.Process = self._create_process
        is_forked = self._start_method == "fork"
        hooks = None if is_forked else pickle.dumps(list(capture_module_states(code)))
        state, lock = worker.WorkerState(os.getpid(), files, writer, hooks), context.Lock()
        initializer = partial(worker.initialize_worker, state, lock)
        self._pool = ProcessPoolExecutor(self.worker_count, context, initializer)
        blas_limit = limit_openblas_threads() if is_forked else contextlib.nullcontext()
        with _prepare_process_start(), blas_limit, lock:
            for _ in range(self.worker_count):  # The pool spawns a worker only if none is idle.
                self._pool.submit(worker.load_modules)
        listener = threading.Thread(target=self._forward_progress, args=[reader], daemon=True)
        listener.start()
        self._cleanup.callback(listener.join)
        self._cleanup.callback(writer.send, None)

    def _create_process(self, **arguments: Any) -> worker.WorkerProcess:
        process_type = worker.ForkedWorker if self._start_method == "fork" else worker.SpawnedWorker
        process = process_type(**arguments)
        process.crash_log = worker.create_memory_file(self._cleanup)
        self._processes.append(process)
        return process

    def _forward_progress(self, reader: Connection) -> None:
        for updates in iter(reader.recv, None):
            try:
                for progress in updates:
                    self._on_progress(progress)
            except Exception as error:
                self._abort_workers(error)

    def create_submitter(self, function: TaskFunction) -> Callable[[Any], Future[Any]]:
        """Returns a function that submits one item. Each worker unpickles `function` once."""
        pickled = pickle_by_value(function)
        return partial(self._dispatchers.submit, self._run_or_abort, self._dispatch_task, pickled)

    def create_element_submitter(
        self, function: ElementFunction, side_inputs: Sequence[Any]
    ) -> Callable[[Any], Future[list[Any]]]:
        """For `ParallelMap`. An element that has been prefetched does not run again."""
        with self._lock:
            self._is_graph_running = True
        submit = self.create_submitter(partial(_list_outputs, function, side_inputs))
        return lambda element: (
            self._prefetched.pop(_get_key(function, element), None) or submit(element)
        )

    def prefetch_elements(
        self, function: ElementFunction, elements: Sequence[Any], side_inputs: Sequence[Any]
    ) -> list[Future[list[Any]]]:
        """Starts tasks that a `ParallelMap` is sure to submit, with the same `side_inputs`.

        Raises `CancelledError` once the graph is running.
        """
        submit = self.create_submitter(partial(_list_outputs, function, side_inputs))
        with self._lock:
            if self._is_graph_running:
                raise CancelledError
            futures = {_get_key(function, element): submit(element) for element in elements}
            self._prefetched |= futures
        return list(futures.values())

    def submit_in_launcher(self, function: TaskFunction, item: Any) -> Future[Any]:
        """Runs a task on a thread of this process, with a `map_ordered` that uses all workers."""
        context = TaskContext(self._report_progress, self._map_ordered)
        return self._launcher_threads.submit(self._run_or_abort, function, item, context)

    def _dispatch_task(self, pickled_function: bytes, item: Any) -> Any:
        buffer, key, offset = self._buffers.get(), hash(pickled_function), len(pickled_function)
        try:
            if buffer.function_key != key:
                os.ftruncate(buffer.file.fileno(), 0)
                with worker.open_buffer(buffer.file, "wb", 0) as file:
                    file.write(pickled_function)
                buffer.function_key = key
            worker.write_value(buffer.file, offset, item)
            self._pool.submit(worker.run_task, buffer.index, key, offset).result()
            error, result = worker.read_value(buffer.file, offset)
        finally:
            self._buffers.put(buffer)
        if error:
            raise error
        return result

    def _map_ordered(
        self, create_function: FunctionFactory, items: Iterable[Any], thread_count: int
    ) -> Iterator[Any]:
        submit = self.create_submitter(worker.BatchMapper(create_function, thread_count))
        # Freeing one large allocation raises glibc's dynamic trim threshold, so that the memory of
        # a result is reused for the next. `mallopt` would change the user's process for good.
        bytes(_ALLOCATION_HINT_BYTES)
        pending = deque[Future[list[Any]]]()
        self._active_maps.add(id(pending))
        try:
            for batch in itertools.batched(items, thread_count, strict=False):
                pending.append(submit(batch))
                # Concurrent callers share one limit, which bounds the results in memory.
                while len(pending) > self.max_pending // len(self._active_maps):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            self._active_maps.remove(id(pending))

    def _run_or_abort(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self.failure or self._is_closed:
                raise InterruptedError
            return function(*arguments)
        except BaseException as error:
            self._abort_workers(error)
            raise

    def _abort_workers(self, error: BaseException | None) -> None:
        with self._lock:
            if not self._is_closed:
                self.failure = self.failure or error
            self._is_closed = True
            for process in self._processes:
                process.terminate()

    def close(self) -> None:
        self._abort_workers(None)
        with self._cleanup:
            self._launcher_threads.shutdown()
            self._dispatchers.shutdown()
            if hasattr(self, "_pool"):  # Its thread must not race `join` for the exit codes.
                self._pool.shutdown()
            started = [process for process in self._processes if process.pid]
            for process in started:
                process.join()
            if isinstance(self.failure, BrokenProcessPool):
                if crashed := [process for process in started if not process.was_terminated]:
                    self.failure = ShardmillError(crashed[0].describe_exit())
                elif "can't start new thread" in str(self.failure.__cause__):
                    self.failure = OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            self._processes = []


def _get_key(function: ElementFunction, element: Any) -> tuple[object, object]:
    """Beam copies elements. Those of a prefetched stage have an `order`, unless there is only one."""
    return function, getattr(element, "order", None)


def _list_outputs(
    function: ElementFunction, side_inputs: Sequence[Any], element: Any, context: TaskContext
) -> list[Any]:
    return list(function(element, context, *side_inputs))


@contextlib.contextmanager
def _prepare_process_start() -> Iterator[None]:
    """Lifts two restrictions of multiprocessing, and defers signals until a worker handles them."""
    main_module, process = sys.modules["__main__"], multiprocessing.current_process()
    with _startup_lock, contextlib.ExitStack() as restore:
        # A spawned process runs the main script again unless its spec has this name, and a script
        # may have no `__main__` guard. Its functions are pickled by value.
        restore.callback(setattr, main_module, "__spec__", getattr(main_module, "__spec__", None))
        main_module.__spec__ = ModuleSpec("__main__", None)
        if process.daemon:  # A daemon may not have children, but these exit with their parent.
            restore.callback(setattr, process, "daemon", True)
            process.daemon = False
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, worker.STOP_SIGNALS)
        restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield
