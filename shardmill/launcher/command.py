"""Runs a command's `main`, and maps exceptions and signals to messages and exit codes."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from shardmill.console.terminal import print_stderr
from shardmill.core.errors import ShardmillError
from shardmill.core.system_limits import translate_limit_error


def run_module(name: str, argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the `main` of a module under its own name, so that workers can import what it defines."""
    signal.signal(signal.SIGTERM, _handle_sigterm)
    # OpenBLAS starts spinning threads when numpy is imported, and the workers use all cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000, 20, 100)  # Imports create many objects, and little garbage.
    arguments = list(sys.argv[1:] if argv is None else argv)
    exit_code = run_guarded(lambda: importlib.import_module(name).main(arguments))
    gc.freeze()  # Skips the garbage collection at exit.
    sys.exit(exit_code)


def _handle_sigterm(*_: object) -> NoReturn:
    raise KeyboardInterrupt(signal.SIGTERM)


def run_guarded(command: Callable[[], int]) -> int:
    """Returns the exit code of `command`. Only an internal error gets a traceback."""
    try:
        return command()
    except ShardmillError as error:
        print_stderr(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        print_stderr(" ".join(["Stopped.", *getattr(interrupt, "__notes__", [])]))
        return 128 + (signal.SIGTERM if signal.SIGTERM in interrupt.args else signal.SIGINT)
    except BrokenPipeError:  # As with `| head`. The flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if limit_error := translate_limit_error(error):
            print_stderr(f"error: {limit_error}")
            return 1
        if not isinstance(error, OSError):
            raise
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        print_stderr(" ".join([f"error: {message or error}.", *getattr(error, "__notes__", [])]))
        return 1
