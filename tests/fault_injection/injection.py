"""Counts the file operations of a process and its forks, and injects a fault at one. Linux only."""

import builtins
import io
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h5py import h5f

READS = frozenset(["open", "read", "hdf5", "list", "stat"])
WRITES = frozenset(["create", "write", "sync", "mkdir"])
RENAMES = frozenset(["rename", "delete"])
CHANGES = WRITES | RENAMES

_AUDIT_EVENT_KINDS = {
    "os.scandir": "list",
    "os.mkdir": "mkdir",
    "os.remove": "delete",
    "os.rmdir": "delete",
}


@dataclass(frozen=True)
class Fault:
    """`action` runs just before operation `operation_index` of these `kinds`, counted from 0."""

    action: Callable[[], object]
    kinds: frozenset[str]
    operation_index: int = 0
    path: str = ""
    """A regular expression. Operations on other paths are not counted."""
    is_persistent: bool = False
    """Whether `action` also runs before every later operation."""


class Injector:
    """Watches the files below `root`. It cannot be undone, so it is for a forked process."""

    def __init__(self, root: Path, log_directory: Path, fault: Fault | None) -> None:
        self._root, self._log_directory, self._fault = f"{root}/", log_directory, fault
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        # Appending to a file counts across processes with no lock that a killed one could keep.
        self._log, self._count = (
            os.open(log_directory / name, flags) for name in ("operations", "count")
        )

    def install_hooks(self) -> None:
        sys.addaudithook(self._handle_audit_event)
        os.stat = self._wrap_function(os.stat, "stat")
        os.fsync = self._wrap_function(os.fsync, "sync")
        os.pread = self._wrap_function(os.pread, "read")
        self._patch_streams()
        self._patch_hdf5()

    def record_operation(self, kind: str, file: Any) -> None:
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
        if not path.startswith(self._root):
            return
        os.write(self._log, os.fsencode(f"{kind} {path}\n"))
        fault = self._fault
        if fault and kind in fault.kinds and re.search(fault.path, path):
            os.write(self._count, b".")
            if os.fstat(self._count).st_size > fault.operation_index and (
                self._claim_injection() or fault.is_persistent
            ):
                fault.action()

    def _claim_injection(self) -> bool:
        try:
            (self._log_directory / "injected").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            self.record_operation("create" if arguments[2] & os.O_CREAT else "open", arguments[0])
        elif event == "os.rename":
            self.record_operation("rename", arguments[1])
        elif kind := _AUDIT_EVENT_KINDS.get(event):
            path, directory = arguments[0] or ".", arguments[-1]
            self.record_operation(
                kind, directory if isinstance(directory, int) and directory >= 0 else path
            )

    def _wrap_function(self, function: Callable[..., Any], kind: str) -> Any:
        def call_function(file: Any, *arguments: Any, **options: Any) -> Any:
            self.record_operation(kind, file)
            return function(file, *arguments, **options)

        return call_function

    def _patch_streams(self) -> None:
        record_operation, real_open = self.record_operation, builtins.open

        class Reader(io.BufferedReader):
            def read(self, size: int | None = -1) -> bytes:
                record_operation("read", self.name)
                return super().read(size)

        class Writer(io.BufferedWriter):
            def write(self, data: Any) -> int:
                """Half of the data is in the file by the time that a fault is injected."""
                data = bytes(data)
                super().write(data[: len(data) // 2])
                self.flush()
                record_operation("write", self.name)
                return len(data) // 2 + super().write(data[len(data) // 2 :])

        def open_with_injection(file: Any, *arguments: Any, **options: Any) -> Any:
            if arguments == ("rb",) and not options:
                return Reader(io.FileIO(file))
            return real_open(file, *arguments, **options)

        builtins.open, io.BufferedWriter = open_with_injection, Writer

    def _patch_hdf5(self) -> None:
        """HDF5 reads in C. Its descriptor is swapped for one on which every further read fails."""
        real_open = h5f.open

        def open_with_injection(path: bytes, *arguments: Any, **options: Any) -> Any:
            file = real_open(path, *arguments, **options)
            try:
                self.record_operation("hdf5", path)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), file.get_vfd_handle())
            return file

        h5f.open = open_with_injection
