"""The state that all stages of a run share."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

from shardmill import storage
from shardmill.core.errors import MAX_LISTED_FILES, ShardmillError
from shardmill.core.hashing import compute_digest
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.statistics import Statistics, load_statistics
from shardmill.core.units import format_count
from shardmill.dataset.manifest import REJECTED, STATISTICS, Inputs
from shardmill.engine.append.recorded_records import Baseline
from shardmill.engine.checkpoints import WORK_DIRECTORY, CheckpointStore
from shardmill.engine.job_spec import JobSpec, PickledByValue
from shardmill.engine.lease import Lease, attach_lease
from shardmill.engine.rejection_log import SampleCounts
from shardmill.sources.base import Source
from shardmill.sources.layout import Layout

_VERSION = version("shardmill")


@dataclass(frozen=True)
class Run(PickledByValue):
    """A job whose inputs are known."""

    job: JobSpec
    source: Source
    given_shapes: Mapping[str, tuple[int, ...]] | None
    """The shapes of the statistics to normalise with, unless this run computes them."""
    inputs: Inputs
    settings_hash: str
    inputs_hash: str
    sample_counts: SampleCounts
    """The notes of the match stage."""
    baseline: Baseline = field(default_factory=Baseline)
    is_scanned: bool = False
    """Whether the plan of an earlier attempt is still valid."""
    file_group_count: int = 0
    """How many file groups save their listing entries under `listing_parts_name`."""
    attempt_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Equal for all bundles of one launch and their retries."""
    base_digest: str = ""
    """Of the manifest that the run started from. It commits only over that one."""

    @property
    def lease(self) -> Lease:
        return attach_lease(self.job).lease

    @property
    def listing_parts_name(self) -> str:
        return f"inventory/{self.attempt_id}"

    @property
    def computes_statistics(self) -> bool:
        return bool(self.job.normalizer.features) and self.given_shapes is None

    def load_statistics(self) -> dict[str, Statistics]:
        """Statistics can be large, so they are a checkpoint and not a field."""
        if not self.job.normalizer.features:
            return {}
        return load_statistics(storage.read_bytes(self.checkpoints.get_path(STATISTICS)))

    @property
    def checkpoints(self) -> CheckpointStore:
        # An overwrite resumes only an overwrite, since other runs' work may be what it replaces.
        inputs = self.inputs_hash, self.inputs.root, self.job.run_options.overwrite
        name = compute_digest([self.settings_hash, *inputs, _VERSION])
        return CheckpointStore(storage.join_path(self.job.output, WORK_DIRECTORY, "runs", name))


def validate_sample_counts(run: Run, counts: SampleCounts, has_records: bool) -> None:
    """Raises if the dataset would be empty, or the invalid samples exceed `max_invalid`."""
    options, source, invalid_count = run.job.run_options, run.job.source, counts.invalid.total()
    limit = options.get_max_invalid_count(counts.found)
    if invalid_count and options.never_skip:
        problem = f"The input is damaged, and {options.pipeline} skips nothing."
        remedy = "Repair or remove the files."
    elif limit < invalid_count != counts.found:
        problem = (
            f"Of {format_count(counts.found, 'sample')}, {invalid_count:,} cannot be used, and "
            f"--max_invalid allows {limit:,}."
        )
        remedy = (
            "Repair or remove the files, or set those samples aside with "
            f"--max_invalid {invalid_count} or more."
        )
        is_inferred = isinstance(source, Layout) and source.features is None
        if is_inferred and counts.invalid[RejectionReason.MISSING_KEY]:
            remedy += " Or keep only what all of them hold, with --features."
    elif invalid_count <= limit and (has_records or not run.baseline.is_empty):
        return
    elif counts.found:
        reasons = (f"{n:,} {reason}" for reason, n in (counts.filtered + counts.invalid).items())
        problem = f"Every sample was rejected ({', '.join(reasons)})."
        remedy = "Check the flags and steps against the files."
    else:
        notes = "".join(f"\n  {note}" for note in list(counts.notes)[:MAX_LISTED_FILES])
        raise ShardmillError(f"The input holds no samples. Nothing was published.{notes}")
    with storage.create_file(path := run.checkpoints.get_path(REJECTED), durable=False) as file:
        file.writelines(counts.read_lines(run.checkpoints))
    lines = "".join(f"  {line}\n" for line in counts.format_problems())
    raise ShardmillError(f"{problem} Nothing was published.\n{lines}{remedy} The full list: {path}")
