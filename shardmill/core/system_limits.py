"""Reads resource limits, and translates the errors that they cause into messages with a remedy.

A control group (cgroup v1 or v2) is also bound by its ancestors, so the effective limit is the
smallest along its path.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from shardmill.core.errors import ShardmillError

_PROC_SELF = Path("/proc/self")
_UNLIMITED_BYTES = 2**60
"""cgroup v1 reports the absence of a memory limit as a number near 2**63."""
_REMEDY_BY_ERRNO = {
    errno.EFBIG: "The file system of {location} has a file size limit. "
    "Write to another one, or write smaller files, as with a lower --shard_size.",
    errno.EMFILE: "The limit on open file descriptors (ulimit -n) is {max_files}. "
    "Raise it, as with: ulimit -n hard",
    errno.ENFILE: "The system-wide limit on open files (sysctl fs.file-max) is reached. "
    "Raise it, or stop programs that keep many files open.",
    errno.ENOSPC: "The disk that holds {location} is full, or has no free inodes (see df -h and "
    "df -i). Free space on it, or write to another disk.",
    errno.EDQUOT: "The quota on bytes or files for {location} is used up (see quota -s). "
    "Delete files, have the quota raised, or write to another disk.",
    errno.EAGAIN: "No more processes or threads can be started. Use fewer --workers, or raise the "
    "limit: ulimit -u ({max_processes}), ulimit -v, or the container's pids.max.",
}
_LIMIT_ERRNOS = (*_REMEDY_BY_ERRNO, errno.ENOMEM)


class SystemLimitError(ShardmillError, OSError):
    """A limit was reached, so the same command would fail again. `errno` identifies the limit."""

    def __str__(self) -> str:
        return str(self.strerror)


def find_limit_errno(error: BaseException) -> int | None:
    """Returns the errno of the limit that caused `error`, or None if no limit did."""
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        return errno.EAGAIN
    if isinstance(error, ImportError):  # The dynamic loader reports only text.
        if "failed to map segment" in str(error):
            return errno.ENOMEM
        return next((code for code in _LIMIT_ERRNOS if os.strerror(code) in str(error)), None)
    if not isinstance(error, OSError) or error.errno not in _LIMIT_ERRNOS:
        return None
    # fork() names no file. For a file, EAGAIN means that another process has locked it.
    is_lock = error.errno == errno.EAGAIN and (error.filename or "lock" in str(error))
    return None if is_lock else error.errno


def translate_limit_error(
    error: BaseException, output_directory: str | None = None
) -> SystemLimitError | None:
    """Returns the error to report in place of `error`, or None if no limit caused it."""
    if isinstance(error, SystemLimitError):
        return error
    if (code := find_limit_errno(error)) is None:
        return None
    filename = getattr(error, "filename", None)
    path = os.fsdecode(filename) if isinstance(filename, str | bytes | os.PathLike) else None
    message = f"{os.strerror(code)}. {describe_limit(code, path or output_directory)}"
    return SystemLimitError(code, f"{path}: {message}" if path else message)


def describe_limit(code: int, path: str | None = None) -> str:
    """Names the limit behind the errno `code` and its remedy. `path` is what was being written."""
    if code == errno.EFBIG and (size := _get_soft_limit("RLIMIT_FSIZE")) is not None:
        return (
            f"The file size limit (ulimit -f) is {size:,} bytes. "
            "Raise it, or write smaller files, as with a lower --shard_size."
        )
    if code not in _REMEDY_BY_ERRNO:
        return describe_memory_limit()
    max_processes = _get_soft_limit("RLIMIT_NPROC")
    return _REMEDY_BY_ERRNO[code].format(
        location=path or "the output",
        max_files=_get_soft_limit("RLIMIT_NOFILE"),
        max_processes="unlimited" if max_processes is None else max_processes,
    )


def describe_memory_limit() -> str:
    for kind, flag in (("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")):
        if (size := _get_soft_limit(kind)) is not None:  # For each process, whatever their count.
            return (
                f"The memory limit of each process (ulimit {flag}) is {size // 10**6:,} MB. "
                "Raise it, or use a lower --shard_size."
            )
    if (size := read_memory_limit()) is not None:
        return (
            f"The memory limit of this container or job (cgroup) is {size // 10**6:,} MB. "
            "Raise it, or use fewer --workers or a lower --shard_size."
        )
    return "Free memory, or use fewer --workers or a lower --shard_size."


def describe_cpu_time_limit() -> str | None:
    if (limit := _get_soft_limit("RLIMIT_CPU")) is None:
        return None
    return f"The CPU time limit of each process (ulimit -t) is {limit:,} s: raise it if it is low."


def _get_soft_limit(kind: str) -> int | None:
    import resource  # Windows lacks it, and reading a dataset imports this module.

    limit: int = resource.getrlimit(getattr(resource, kind))[0]
    return None if limit == resource.RLIM_INFINITY else limit


def read_cpu_quota(proc_directory: Path = _PROC_SELF) -> float | None:
    """Returns the quota in CPUs, or None if there is none."""
    quotas = []
    for directory in _list_group_directories("cpu", proc_directory):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        fields = " ".join(read_optional_text(directory / name) for name in names).split()[:2]
        with suppress(ValueError, ZeroDivisionError):  # No quota is "max" in v2, and -1 in v1.
            quota, period = map(int, fields)
            quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def read_memory_limit(proc_directory: Path = _PROC_SELF) -> int | None:
    """Returns the limit in bytes, or None if there is none."""
    values = []
    for directory in _list_group_directories("memory", proc_directory):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            values.append(read_optional_text(directory / name).strip())
        # In v1, this also covers the ancestors that are not mounted in a container.
        statistics = read_optional_text(directory / "memory.stat")
        values += re.findall(r"(?m)^hierarchical_memory_limit (\d+)", statistics)
    limits = [int(value) for value in values if value.isdecimal()]
    return min((limit for limit in limits if limit < _UNLIMITED_BYTES), default=None)


def _list_group_directories(controller: str, proc_directory: Path) -> Iterator[Path]:
    """Yields the directory of the process's group for `controller`, and those of its ancestors."""
    groups = {}
    for line in read_optional_text(proc_directory / "cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_optional_text(proc_directory / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2]
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = map(_unescape_path, mount.split(" ")[3:5])
        group = groups[kind]
        # A container may mount its own group under a root that the group's path does not show.
        parts = group.relative_to(root).parts if group.is_relative_to(root) else ()
        if ".." not in parts:
            yield from (Path(mount_point, *parts[:depth]) for depth in range(len(parts) + 1))


def _unescape_path(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read_optional_text(path: Path) -> str:
    """Returns an empty string if `path` cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
