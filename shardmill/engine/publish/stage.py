"""Publish, the last stage: shards get their final names, and then the manifest is written."""

import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import attrgetter

from shardmill import storage
from shardmill.core.errors import UsageError
from shardmill.core.parallel import map_in_order
from shardmill.core.statistics import format_statistics_json, serialize_statistics
from shardmill.dataset.manifest import (
    PYTHON_VERSION,
    REJECTED,
    REPORT,
    STATISTICS,
    STATISTICS_JSON,
    Manifest,
    Shard,
    find_manifest,
)
from shardmill.engine.checkpoints import INPUT_SUMMARY, LISTING
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.plan.resuming import find_changed_file
from shardmill.engine.plan.stage import WriteSpec
from shardmill.engine.publish import output_directory
from shardmill.engine.rejection_log import SampleCounts
from shardmill.engine.run import Run, validate_sample_counts
from shardmill.engine.source_resolution import describe_source
from shardmill.engine.survey.stage import load_survey
from shardmill.engine.survey_record import SURVEY
from shardmill.engine.write.spill import SpillResult
from shardmill.engine.write.stage import ChecksumWriter, WriteResult
from shardmill.input_formats.members import create_changed_error

_MAX_NOTES = 200
_UNJOINED_ROWS_NOTE = "a row of the joined table has no sample"
_COPY_BYTES = 32 << 20
_APPEND_KEPT_FIELDS = {"features", "normalized_from", "recipe", "side_files"}


def publish_dataset(
    run: Run,
    planned_counts: SampleCounts,
    write_spec: WriteSpec | None,
    spill_results: Iterable[SpillResult],
    checkpoint_names: Iterable[str],
) -> Manifest:
    """Commits the dataset. A retry finishes what an earlier attempt began."""
    output, lease = run.job.output, run.lease
    output_directory.finish_pending_commit(lease)
    manifest = find_manifest(output)
    if manifest is None or not _is_published(run, manifest):
        if lease.read_state().holder_id != lease.holder_id:
            raise lease.create_lost_error()
        run = _apply_input_summary(run)
        thread_count = storage.get_io_profile(output).thread_count
        loaded = map_in_order(run.checkpoints.require_value, checkpoint_names, thread_count)
        results = sorted(loaded, key=attrgetter("number"))
        spill_results = sorted(spill_results, key=attrgetter("number"))
        counts = _sum_sample_counts(run, planned_counts, [*spill_results, *results])
        results = [result for result in results if result.records]
        manifest = _commit_dataset(run, write_spec, results, counts, manifest)
    output_directory.release_output(lease)
    return manifest


def _is_published(run: Run, manifest: Manifest) -> bool:
    # The dataset to overwrite may have the same hashes, but only a commit deletes the listing.
    if run.job.run_options.overwrite and storage.file_exists(run.checkpoints.get_path(LISTING)):
        return False
    is_same = (manifest.settings_hash, manifest.inputs_hash) == (run.settings_hash, run.inputs_hash)
    return is_same and output_directory.is_whole(run.job.output, manifest)


def _apply_input_summary(run: Run) -> Run:
    """Adds the workers' totals of the inputs. Raises if a linked file has changed."""
    summary = run.checkpoints.require_value(INPUT_SUMMARY)
    if changed_file := find_changed_file(run, summary):
        raise create_changed_error(changed_file.path)
    inputs = run.inputs.model_copy(update={"files": summary.file_count, "size": summary.total_size})
    baseline = replace(run.baseline, retried_keys=run.baseline.retried_keys - summary.deferred_keys)
    return replace(run, inputs=inputs, baseline=baseline)


def _sum_sample_counts(
    run: Run, planned: SampleCounts, results: list[SpillResult | WriteResult]
) -> SampleCounts:
    """Raises unless every sample is either written or rejected, within `max_invalid`."""
    counts = SampleCounts.sum_all([planned, *(result.sample_counts for result in results)])
    written = sum(result.records for result in results if isinstance(result, WriteResult))
    if counts.found != written + counts.rejected:
        raise AssertionError(f"found {counts.found}, wrote {written}, rejected {counts.rejected}")
    if late_count := counts.rejected - planned.rejected:
        note = "a sample proved invalid as it was written, so its shard is shorter"
        counts.notes[note] += late_count
    validate_sample_counts(run, counts, has_records=written > 0)
    return counts


def _commit_dataset(
    run: Run,
    write_spec: WriteSpec | None,
    results: list[WriteResult],
    sample_counts: SampleCounts,
    old_manifest: Manifest | None,
) -> Manifest:
    job, extended = run.job, run.baseline.manifest
    existing_shards = extended.shards if extended else []
    new_shards = _name_shards(job, existing_shards, results)
    # A journal's sources must have unique names, so even the listing is copied.
    side_directory = f"side-{uuid.uuid4().hex}"
    write_file = partial(_write_side_file, run.checkpoints.get_path(side_directory))
    with storage.open_read(run.checkpoints.get_path(LISTING)) as listing:
        write_file(LISTING, iter(partial(listing.read, _COPY_BYTES), b""))
    moves = {run.inputs.listing: f"{side_directory}/{LISTING}"}
    for shard, result in zip(new_shards, results, strict=True):
        moves |= {shard.name: result.file, shard.index: result.index}

    counts = SampleCounts.sum_all([run.baseline.count_samples(), sample_counts])
    rejections = run.baseline.read_rejections(), counts.read_lines(run.checkpoints)
    checksums = {REJECTED: write_file(REJECTED, chain(*rejections))}
    if job.needs_survey:
        survey = load_survey(run)
        checksums[SURVEY] = write_file(SURVEY, [survey.to_bytes()])
        counts.notes[_UNJOINED_ROWS_NOTE] = int(survey.unjoined_row_count.sum())
        counts.notes = +counts.notes
    if extended:
        fields = extended.model_dump(include=_APPEND_KEPT_FIELDS)
    else:
        assert write_spec is not None
        checksums |= {name: write_file(name, [data]) for name, data in _derive_files(run).items()}
        fields = {
            "features": write_spec.features if job.sink.uses_schema else {},
            "normalized_from": {n: write_spec.fields[n].dtype for n in job.normalizer.features},
            **job.sink.manifest_fields,
            "recipe": job.description | describe_source(run.source, job),
        }
    fields["recipe"] |= job.sink.manifest_fields.get("recipe", {})  # Copies may add classes.
    shards = [*existing_shards, *new_shards]
    shard_names: dict[str, list[str]] = {}
    for shard in shards:
        shard_names.setdefault(shard.split, []).append(shard.name)
    for name, data in job.sink.build_side_files(shard_names).items():
        checksums[name] = write_file(name, [data])
    moves |= {name: f"{side_directory}/{name}" for name in checksums}
    _update_small_split_notes(job, shards, counts.notes)
    notes = dict(islice(counts.notes.items(), _MAX_NOTES))
    if len(counts.notes) > _MAX_NOTES:
        notes["further notes, which are not listed"] = len(counts.notes) - _MAX_NOTES
    has_code = any("python" in step for step in job.description.get("steps", ()))
    manifest = Manifest(
        **fields | {"side_files": fields.get("side_files", {}) | checksums},
        pipeline=job.run_options.pipeline,
        compression=job.sink.codec,
        file_format=job.sink.file_format,
        shards=shards,
        found=counts.found,
        filtered=+counts.filtered,
        invalid=+counts.invalid,
        notes=notes,
        inputs=run.inputs,
        settings_hash=run.settings_hash,
        inputs_hash=run.inputs_hash,
        python_version=PYTHON_VERSION if has_code else None,
    )
    owned_files = output_directory.list_owned_files(job.output, old_manifest)
    output_directory.validate_no_foreign_files(job.output, job, owned_files, moves)
    old_files = owned_files & {REPORT, *old_manifest.files} if old_manifest else set()
    checkpoint_directory = run.checkpoints.directory[len(job.output) :].lstrip("/")
    output_directory.CommitJournal(
        manifest=manifest,
        moves={target: f"{checkpoint_directory}/{source}" for target, source in moves.items()},
        stale=sorted(old_files - set(manifest.files)),
        replaced=None if extended else old_manifest,
        is_overwrite=job.run_options.overwrite,
    ).commit_files(run.lease, run.base_digest)
    return manifest


def _name_shards(job: JobSpec, existing: list[Shard], results: list[WriteResult]) -> list[Shard]:
    next_indices = Counter((shard.split, "") for shard in existing)
    shard_counts = next_indices + Counter((result.split, result.stem) for result in results)
    template, shards = job.sharding_policy.name_template, []
    for shard_index, result in enumerate(results, len(existing)):
        series = split, stem = result.split, result.stem
        name = template.format_name(split, next_indices[series], shard_counts[series], stem)
        totals = {key: getattr(result, key) for key in ("records", "size", "crc32c")}
        shards.append(Shard(name=name, split=split, index=f"index/{shard_index:05d}.npz", **totals))
        next_indices[series] += 1
    name_counts = Counter(shard.name for shard in [*existing, *shards])
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise UsageError(
            f"Two shards would be named {duplicates[0]}. Rename an input, or change --name_template."
        )
    return shards


def _update_small_split_notes(job: JobSpec, shards: list[Shard], notes: Counter[str]) -> None:
    """Notes the splits with too few samples, and removes such notes that an append made stale."""
    shard_counts = Counter(shard.split for shard in shards)
    for split in job.splitter.names:
        is_short = 0 < shard_counts[split] < (job.sharding_policy.num_shards or 0)
        for text, applies in {
            f"the split '{split}' got no sample": not shard_counts[split],
            f"the split '{split}' has fewer samples than --num_shards asks for shards": is_short,
        }.items():
            del notes[text]
            if applies:
                notes[text] = 1


def _derive_files(run: Run) -> dict[str, bytes]:
    """The statistics and the recipe's side files, by name."""
    statistics, create_files = run.load_statistics(), run.job.run_options.side_files
    contents = dict(create_files(statistics) if create_files else {})
    if statistics:
        contents[STATISTICS] = serialize_statistics(statistics)
        contents.setdefault(STATISTICS_JSON, format_statistics_json(statistics))
    return contents


def _write_side_file(directory: str, name: str, chunks: Iterable[bytes]) -> str:
    with storage.create_file(storage.join_path(directory, name)) as file:
        output = ChecksumWriter(file)
        output.writelines(chunks)
    return output.checksum
