"""Prints text with control characters escaped, so that data cannot inject terminal commands."""

import sys


def escape_for_terminal(text: str) -> str:
    """Escapes all unprintable characters except newlines."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_stdout(text: str) -> None:
    print(escape_for_terminal(text), flush=True)


def print_stderr(text: str) -> None:
    # One write: Airflow misses the job ID if it reads the line before its newline has arrived.
    print(escape_for_terminal(text) + "\n", end="", file=sys.stderr, flush=True)
