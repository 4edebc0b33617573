"""Decides which work of an earlier attempt is still valid. A cached failure never is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardmill import storage
from shardmill.core.file_info import FileInfo
from shardmill.core.hashing import compute_digest
from shardmill.core.parallel import map_in_order
from shardmill.engine.checkpoints import INPUT_SUMMARY, PLAN, CheckpointStore
from shardmill.engine.plan.listing_completion import InputSummary
from shardmill.engine.run import Run
from shardmill.engine.source_resolution import describe_source
from shardmill.input_formats.discovery import stat_input


@dataclass(frozen=True)
class PlanCheckpoint:
    plan: Any
    files: Mapping[str, int]
    """The checkpoint files that `plan` needs, with their sizes."""
    fingerprint: str
    """Of the listing and the invalid samples. Plans with equal ones give equal shards."""
    is_complete: bool
    """False if a repair could add samples, so that every attempt must scan again."""
    source_digest: str = ""
    attempt_id: str = ""


def is_scan_reusable(run: Run) -> bool:
    checkpoint: PlanCheckpoint | None = run.checkpoints.load_value(PLAN)
    summary: InputSummary | None = run.checkpoints.load_value(INPUT_SUMMARY)
    return (
        checkpoint is not None
        and summary is not None
        and checkpoint.is_complete
        and checkpoint.source_digest == _compute_source_digest(run)
        and find_changed_file(run, summary) is None
    )


def find_changed_file(run: Run, summary: InputSummary) -> FileInfo | None:
    """A linked file that has changed since the run partitioned its inputs."""
    thread_count = storage.get_io_profile(run.inputs.root).thread_count
    recorded = summary.linked_files
    current = map_in_order(stat_input, (info.path for info in recorded), thread_count)
    return next((new for old, new in zip(recorded, current, strict=True) if old != new), None)


def load_or_create_plan(run: Run, create_checkpoint: Callable[[], PlanCheckpoint]) -> Any:
    """The first call of an attempt also deletes the checkpoints that the plan cannot use."""
    checkpoints = run.checkpoints
    saved: PlanCheckpoint | None = checkpoints.load_value(PLAN)
    if saved and saved.attempt_id == run.attempt_id:
        return saved.plan
    checkpoint = saved if run.is_scanned else create_checkpoint()
    if checkpoint is None:
        raise checkpoints.create_damage_error(PLAN)
    source_digest = _compute_source_digest(run)
    is_same_plan = saved is not None and (
        (saved.fingerprint, saved.source_digest) == (checkpoint.fingerprint, source_digest)
    )
    stale_names = _list_stale_checkpoint_names(checkpoints, is_same_plan)
    # A retry of this bundle may have finished first. The checkpoints then belong to it.
    if (
        stale_names
        and (saved := checkpoints.load_value(PLAN))
        and saved.attempt_id == run.attempt_id
    ):
        return saved.plan
    for name in stale_names:
        storage.delete_file(checkpoints.get_path(name))
    checkpoint = replace(checkpoint, source_digest=source_digest, attempt_id=run.attempt_id)
    checkpoints.save_value(PLAN, checkpoint, checkpoint.files)
    return checkpoint.plan


def _compute_source_digest(run: Run) -> str:
    """A repair can change the inferred features, although no input file changes."""
    return compute_digest(describe_source(run.source, run.job))


def _list_stale_checkpoint_names(checkpoints: CheckpointStore, is_same_plan: bool) -> list[str]:
    """Shards come first, so that an interrupted deletion leaves none that lacks samples."""

    def list_checkpoint_names(directory: str) -> list[str]:
        infos = storage.match_below(checkpoints.get_path(directory), "*")
        names = (info.path.rpartition("/")[2] for info in infos)
        return [f"{directory}/{name}" for name in names if name.isdecimal()]

    def select_failed(names: list[str]) -> list[str]:
        thread_count = storage.get_io_profile(checkpoints.directory).thread_count
        results = map_in_order(checkpoints.load_value, names, thread_count)
        pairs = zip(names, results, strict=True)
        return [name for name, result in pairs if result and result.sample_counts.invalid]

    written, spilled = list_checkpoint_names("written"), list_checkpoint_names("staged")
    if not is_same_plan:
        return written + spilled
    failed_spills = select_failed(spilled)
    return written + failed_spills if failed_spills else select_failed(written)
