"""Displays progress as bars on a terminal or in a notebook, and as periodic lines elsewhere."""

import html
import importlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from shardmill.console.terminal import print_stderr
from shardmill.core.task_context import Progress, TaskContext

_STAGES = {
    "match": ("Matching", "files"),
    "scan": ("Scanning", "samples"),
    "stage": ("Staging", "samples"),
    "write": ("Writing", "records"),
    "analyze": ("Analysing", "records"),
    "verify": ("Checking", "records"),
    "compare": ("Comparing", "records"),
    "measure": ("Measuring", "records"),
    "export": ("Copying", "records"),
}
_LINE_INTERVAL_SECONDS = 10
_NOTEBOOK_INTERVAL_SECONDS = 0.25
_TEXT_BAR_WIDTH = 30


class ProgressDisplay:
    """Sums the progress that workers report, and displays it while entered, unless `silent`."""

    def __init__(self, *, silent: bool = False) -> None:
        self.done, self._total = Counter[str](), Counter[str]()
        self._start_times: dict[str, float] = {}
        self._last_update_time = self._last_draw_time = time.monotonic()
        self._silent, self._lock = silent, threading.Lock()
        self._bars: dict[str, tuple[float, str]] = {}
        self._terminal: Any = None
        self._notebook: Any = None
        """One cell output that is updated in place. rich's bars would need a widget extension."""

    def __enter__(self) -> Self:
        self._bars.clear()  # A bar that was updated before has no task in the terminal.
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
        if not self._silent and hasattr(get_shell(), "kernel"):
            display = importlib.import_module("IPython.display").display
            self._notebook = display(self._render_cell(), raw=True, display_id=True)
        elif not self._silent and sys.stderr.isatty():
            from rich import console, progress

            columns = "{task.description:<8}", progress.BarColumn(), "{task.fields[status]}"
            stderr = console.Console(stderr=True)
            self._terminal = progress.Progress(*columns, console=stderr, transient=True)
            self._terminal.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            self._terminal.stop()
        elif self._notebook:
            self._notebook.update(self._render_cell(), raw=True)

    def update_stage(self, progress: Progress) -> None:
        stage, now = progress.stage, time.monotonic()
        with self._lock:
            self.done[stage] += progress.done
            self._total[stage] += progress.total
            if progress.done:  # A stage starts at the last update of the previous stage.
                self._start_times.setdefault(stage, self._last_update_time)
            self._last_update_time = now
            if self._silent or stage not in _STAGES:
                return
            (title, unit), done, total = _STAGES[stage], self.done[stage], self._total[stage]
            status = f"{done:,} of {total:,} {unit}"
            if 0 < done < total:
                rate = done / max(now - self._start_times[stage], 1e-3)
                remaining = timedelta(seconds=round((total - done) / rate))
                status += f", {rate:,.{0 if rate >= 10 else 1}f}/s, {remaining} left"
            self._draw_bar(title, min(done / total, 1) if total else 0, status, now)

    def _draw_bar(self, title: str, fraction: float, status: str, now: float) -> None:
        is_new, self._bars[title] = title not in self._bars, (fraction, status)
        elapsed = now - self._last_draw_time
        if self._terminal:
            if is_new:
                self._terminal.add_task(title, total=1, status=status)
            task_id = self._terminal.task_ids[list(self._bars).index(title)]
            self._terminal.update(task_id, completed=fraction, status=status)
        elif self._notebook and (is_new or fraction == 1 or elapsed >= _NOTEBOOK_INTERVAL_SECONDS):
            self._last_draw_time = now
            self._notebook.update(self._render_cell(), raw=True)
        elif elapsed >= _LINE_INTERVAL_SECONDS:
            self._last_draw_time = now
            print_stderr(f"{title}: {status}")

    def _render_cell(self) -> dict[str, str]:
        lines, rows = [], []
        for title, (fraction, status) in self._bars.items():
            filled = "#" * int(fraction * _TEXT_BAR_WIDTH)
            lines.append(f"{title:<9} [{filled:<{_TEXT_BAR_WIDTH}}] {status}")
            rows.append(
                f'<div><span style="display:inline-block;width:6em">{title}</span>'
                f'<progress value="{fraction:.3f}" max="1"></progress> {html.escape(status)}</div>'
            )
        return {"text/plain": "\n".join(lines), "text/html": "".join(rows)}


@contextmanager
def show_progress() -> Iterator[TaskContext]:
    """Displays the progress of work that runs in this process with the yielded context."""
    with ProgressDisplay() as display:
        yield TaskContext(display.update_stage)
