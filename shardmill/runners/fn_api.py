"""Builds a graph and runs it on a stock `FnApiRunner`, in this process."""

import contextlib
import copy
import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, TypeOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill.runners.executors import LocalExecutor
from shardmill.runners.worker_process import make_picklable

type Graph = Callable[[beam.Pipeline], object]


class _CachingOptions(PipelineOptions):
    """Beam takes several views for each transform, and each new view builds an argument parser."""

    def view_as(self, cls: type) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def run_graph(
    graph: Graph,
    options: PipelineOptions | None,
    executor: LocalExecutor,
    thread_count: int,
    cleanup: contextlib.ExitStack,
) -> BaseException | None:
    """Returns the error that ended the run, if any."""
    options = (options or PipelineOptions([])).view_as(_CachingOptions)
    options.view_as(DirectOptions).direct_num_workers = thread_count
    options.view_as(DirectOptions).direct_running_mode = None
    # Beam's type check of the graph takes longer than running a small job.
    options.view_as(TypeOptions).pipeline_type_check = False
    with _mute_beam_logs():
        # Beam's DirectRunner would first try to download Prism, so this names its engine.
        pipeline = beam.Pipeline(FnApiRunner(), options)
        pipeline.executor = executor
        cleanup.callback(shutil.rmtree, pipeline.local_tempdir, ignore_errors=True)
        apply_graph(graph, pipeline)
    errors: list[BaseException] = []
    # On a thread, so that Beam's logs stay muted while it unwinds after Ctrl-C.
    thread = threading.Thread(target=_run_engine, args=[pipeline, options, errors], daemon=True)
    thread.start()
    thread.join()
    return errors[0] if errors else None


def apply_graph(graph: Graph, pipeline: beam.Pipeline) -> None:
    """In IPython, a top-level transform loads Interactive Beam. A second root makes all nested."""
    pipeline.transforms_stack.insert(0, copy.copy(pipeline.transforms_stack[0]))
    graph(pipeline)
    del pipeline.transforms_stack[0]


def _run_engine(pipeline: beam.Pipeline, options: object, errors: list[BaseException]) -> None:
    try:
        with _mute_beam_logs():
            pipeline.runner.run_pipeline(pipeline, options)
    except BaseException as error:
        errors.append(make_picklable(error))  # A copy, without the frames of the failed task.


_saved_log_levels: list[int] = []
_log_level_lock = threading.Lock()


@contextlib.contextmanager
def _mute_beam_logs() -> Iterator[None]:
    """Beam logs a traceback for each failure, which the command reports once.

    Concurrent runs share the stack of levels, so the last one to end restores the original.
    """
    logger = logging.getLogger("apache_beam")
    with _log_level_lock:
        _saved_log_levels.append(logger.level)
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        with _log_level_lock:
            logger.setLevel(_saved_log_levels.pop())
