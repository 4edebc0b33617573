"""Fuzzes our parsers. Each target compares one with an independent parser of the same bytes."""

import importlib
from pathlib import Path
from typing import Protocol

TARGETS = ("framing", "example", "index", "manifest", "pose", "chunks")


class Target(Protocol):
    seeds: list[bytes]

    def __call__(self, data: bytes) -> None:
        """Raises if `data` makes the parser crash, or read something that is not there."""


def load_target(name: str, scratch: Path) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{name}").Target(scratch)
    return target
