"""Starts a run: matches the input files, and compares them with the output directory."""

import contextlib
import hashlib
from dataclasses import replace
from typing import NamedTuple

from shardmill.core.errors import create_output_exists_error
from shardmill.core.hashing import compute_digest
from shardmill.core.statistics import serialize_statistics
from shardmill.dataset.manifest import REJECTED, STATISTICS, Inputs, Manifest, find_manifest
from shardmill.engine.append.selection import SelectedInputs, hash_inputs, select_append_inputs
from shardmill.engine.checkpoints import BASE_LISTING
from shardmill.engine.given_statistics import load_given_statistics
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.lease import LeasedJob, attach_lease
from shardmill.engine.match.files import groups_by_directory, infer_root, match_files
from shardmill.engine.match.listing import find_changed_links, read_entries
from shardmill.engine.match.listing_collector import ListingSpec, defer_open_files
from shardmill.engine.match.partitioning import FileGroup, group_files
from shardmill.engine.migration import (
    extend_origins,
    migrate_settings_hash,
    validate_python_version,
)
from shardmill.engine.plan.resuming import is_scan_reusable
from shardmill.engine.publish import output_directory
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.run import Run
from shardmill.engine.source_resolution import resolve_source


class MatchOutcome(NamedTuple):
    run: Run
    file_groups: list[FileGroup]
    initial_checkpoints: dict[str, bytes]


def begin_run(job: JobSpec) -> tuple[Run, list[FileGroup]] | None:
    """Starts or resumes a run, and returns the files to scan. None if the output is up to date."""
    job = attach_lease(job)
    job.lease.acquire()
    with job.lease.guard_task():
        return _begin_leased_run(job)


def _begin_leased_run(job: LeasedJob) -> tuple[Run, list[FileGroup]] | None:
    journal = output_directory.finish_pending_commit(job.lease)
    outcome = match_inputs(job, is_overwritten=journal is not None and journal.is_overwrite)
    if outcome is None:
        output_directory.release_output(job.lease)
        return None
    run, file_groups, initial_checkpoints = outcome
    for name, content in initial_checkpoints.items():
        run.checkpoints.write(name, content)
    if is_scan_reusable(run):
        return replace(run, is_scanned=True), []
    directory = run.checkpoints.get_path(run.listing_parts_name)
    spec = ListingSpec(run.inputs.root, job.run_options.append, directory)
    file_groups = [replace(group, listing_spec=spec) for group in file_groups]
    return replace(run, file_group_count=len(file_groups)), file_groups


def match_inputs(job: JobSpec, is_overwritten: bool = False) -> MatchOutcome | None:
    """Returns the remaining work, or None if the output is up to date. Writes nothing.

    `is_overwritten` is true if the published dataset is the result of this job's own overwrite.
    """
    output, options = job.output, job.run_options
    published = find_manifest(output)
    base_digest = output_directory.compute_manifest_digest(published)
    owned_files = output_directory.list_owned_files(output, published)
    targets = [REJECTED, *job.sink.build_side_files({})]
    output_directory.validate_no_foreign_files(output, job, owned_files, targets)
    statistics = load_given_statistics(job)
    statistics_hash = hashlib.sha256(serialize_statistics(statistics) if statistics else b"")
    settings_hash = compute_digest([job.settings, statistics_hash.hexdigest()])
    published = published and migrate_settings_hash(published, job, settings_hash)
    has_other_settings = False
    if published and published.settings_hash != settings_hash and not options.overwrite:
        has_other_settings = True
        _validate_changed_settings(job, published)

    root = _get_earlier_root(job, published)
    is_output = output_directory.create_output_predicate(output, owned_files)
    if published and options.append:
        selected = select_append_inputs(job, published, root, is_output, has_other_settings)
    else:
        matched = match_files(job, job.source, earlier_root=root, is_output=is_output)
        if published is None or options.overwrite:
            matched = defer_open_files(matched, is_append=options.append, allow_empty=False)
        inputs_hash = hash_inputs(job, matched)
        is_up_to_date = published is not None and (
            (published.settings_hash, published.inputs_hash, published.inputs.files)
            == (settings_hash, inputs_hash, len(matched.files))
        )
        selected = SelectedInputs(matched, inputs_hash, statistics, is_up_to_date)
    can_reuse = is_overwritten or not options.overwrite
    if published and can_reuse and _is_finished(job, published, selected):
        return None
    outcome = _create_outcome(job, selected, settings_hash)
    return outcome._replace(run=replace(outcome.run, base_digest=base_digest))


def _create_outcome(job: JobSpec, selected: SelectedInputs, settings_hash: str) -> MatchOutcome:
    matched, inputs_hash, statistics = selected.matched, selected.inputs_hash, selected.statistics
    file_count = selected.retained_file_count + len(matched.files)
    listing = f"index/inputs-{inputs_hash}.jsonl"  # `InputSummary` provides the size later.
    inputs = Inputs(root=matched.root, files=file_count, size=0, listing=listing)
    source = selected.resolved_source or resolve_source(job, job.source, matched.files)
    initial_checkpoints, shapes = {BASE_LISTING: selected.baseline_listing}, None
    if statistics:
        initial_checkpoints[STATISTICS] = serialize_statistics(statistics)
        shapes = {name: statistics[name].mean.shape for name in statistics}
    counts = SampleCounts()
    for note in matched.notes:
        counts.add_entry(note)
    run = Run(job, source, shapes, inputs, settings_hash, inputs_hash, counts, selected.baseline)
    spec = ListingSpec(matched.root, job.run_options.append)
    file_groups = [replace(group, listing_spec=spec) for group in group_files(job, matched)]
    return MatchOutcome(run, file_groups, initial_checkpoints)


def _validate_changed_settings(job: JobSpec, published: Manifest) -> None:
    """The only change that is allowed is an append that extends the features."""
    validate_python_version(job.output, published, job.description.get("steps", ()))
    keys = job.list_changed_settings(published)
    if not (job.run_options.append and keys == ["features"] and extend_origins(job, published)):
        names = f"({', '.join(keys)})" if keys else "or statistics"
        raise create_output_exists_error(job.output, f"other settings {names}")


def _is_finished(job: JobSpec, published: Manifest, selected: SelectedInputs) -> bool:
    """Raises if `published` is not the result of `job`, and `job` may not change it."""
    options, matched = job.run_options, selected.matched
    if not selected.is_up_to_date:
        if options.append:
            return False
        difference = "other input files"
        if matched.aliases:  # Format version 1 converted a file once for each of its names.
            file, original = matched.aliases[0]
            difference += f" ({file.key} and {original.key} are one file, which is converted once)"
    elif not options.append and (path := _find_changed_link(job.output, published, matched.root)):
        difference = f"other input files (the linked file {path} has changed)"
    elif output_directory.is_whole(job.output, published):
        return True
    else:
        difference = "files missing or cut short"
    if options.overwrite:
        return False
    raise create_output_exists_error(job.output, difference)


def _find_changed_link(output: str, manifest: Manifest, root: str) -> str | None:
    entries = read_entries(output, manifest, only_linked=True)
    with contextlib.suppress(FileNotFoundError):  # The caller reports a missing listing.
        return next((info.path for e in entries for _, info in find_changed_links(root, e)), None)
    return None


def get_root(job: JobSpec, published: Manifest | None) -> str:
    """Returns the directory that the file keys of `job` are relative to."""
    return (
        _get_earlier_root(job, published)
        or job.inputs.root
        or infer_root(job.inputs.all_globs, groups_by_directory(job))
    )


def _get_earlier_root(job: JobSpec, published: Manifest | None) -> str | None:
    """Splits depend on keys, so adding or removing input directories must not change the root."""
    if published is None or job.inputs.root:
        return None
    root = published.inputs.root
    outer, inner = sorted(
        [f"{root}/", f"{infer_root(job.inputs.all_globs, groups_by_directory(job))}/"]
    )
    keeps_root = job.run_options.append or (job.splitter.shares and inner.startswith(outer))
    return root if keeps_root else None
