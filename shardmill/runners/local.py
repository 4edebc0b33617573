"""Runs a Beam graph on this machine. The workers start before Beam is imported."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from shardmill.console.progress import ProgressDisplay
from shardmill.runners.beam_import import import_beam
from shardmill.runners.executors import LocalExecutor, ProcessExecutor
from shardmill.runners.user_modules import pickle_importing_modules_by_value
from shardmill.runners.worker_process import make_picklable


@dataclass(frozen=True)
class LocalRunner:
    workers: int
    """The number of worker processes. With 0, tasks run in this process."""
    options: Any = None
    """Beam's `PipelineOptions`, if any are given."""
    lean: bool = False
    """See `import_beam`."""
    prefetch: Callable[[ProcessExecutor], None] | None = None
    """Starts the graph's first tasks, on a thread, while Beam is imported and the graph is built."""
    is_local: ClassVar[bool] = True
    is_dry_run: ClassVar[bool] = False

    def run_pipeline(
        self,
        graph: Callable[[Any], object],
        progress: ProgressDisplay,
        code: object = None,
        threaded: bool = False,
    ) -> bool:
        """See `Runner.run_pipeline`."""
        executor: LocalExecutor
        with contextlib.ExitStack() as stack:
            if self.workers and not threaded:
                stack.enter_context(pickle_importing_modules_by_value())
                executor = ProcessExecutor(progress.update_stage, self.workers, code)
            else:
                executor = LocalExecutor(progress.update_stage)
            stack.callback(executor.close)
            # The display starts a thread, so it must start after the workers are forked.
            with progress, contextlib.closing(executor):
                if (prefetch := self.prefetch) and isinstance(executor, ProcessExecutor):
                    executor.submit_in_launcher(lambda pool, _: prefetch(pool), executor)
                import_beam(lean=self.lean)
                from shardmill.runners.fn_api import run_graph

                thread_count = max(self.workers, 1) if threaded else 1
                error = run_graph(graph, self.options, executor, thread_count, stack)
        if error:
            gc.collect()  # The failed task's generators keep input files open.
            raise make_picklable(executor.failure or error) from None
        return True
