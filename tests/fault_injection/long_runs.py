"""Scenarios with many shards and an exact expected result."""

from collections.abc import Callable
from pathlib import Path

from tests.fault_injection.attempt import kill_all
from tests.fault_injection.injection import Fault
from tests.fault_injection.jobs import Job
from tests.fault_injection.sandbox import JobSandbox
from tests.reference import read_column, write_numbered_rows


def _create_row_job(count: int, shards: int) -> Callable[[str], list[str]]:
    def prepare(root: str) -> list[str]:
        glob = write_numbered_rows(Path(root), count // 2, count // 2)
        return ["convert", "--input", glob, "--sample", "row", "--num_shards", str(shards)]

    return prepare


def check_resume_keeps_finished_shards(root: Path) -> None:
    sandbox = JobSandbox(root, Job("ten", _create_row_job(100, 10)))
    sandbox.reset_output()
    sandbox.run_job(
        1, Fault(kill_all, frozenset(["create"]), 12, "/shards/")
    )  # A shard and its index.
    assert sandbox.assert_rerun_matches(2) == 6


def check_overwrite_with_fewer_shards(root: Path) -> None:
    sandbox = JobSandbox(root, Job("two", _create_row_job(100, 2), "--num_shards 4", "--overwrite"))
    assert sum("tfrecord" in name for name in sandbox.old_files) == 4
    assert sum("tfrecord" in name for name in sandbox.new_files) == 2
    assert read_column(sandbox.output, "id").tolist() == list(range(100))


def check_many_shards(root: Path) -> None:
    sandbox = JobSandbox(root, Job("many", _create_row_job(30_000, 300)))
    assert read_column(sandbox.output, "id").tolist() == list(range(30_000))
    assert len(sandbox.new_files) == 2 * 300 + len(["manifest", "listing", "rejections"])


LONG_RUNS = [
    check_resume_keeps_finished_shards,
    check_overwrite_with_fewer_shards,
    check_many_shards,
]
