"""Reads what a published dataset holds for each input file: records, checksums and rejections."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, Keys, NoteKind, classify_note
from shardmill.core.features import Field, Indices
from shardmill.core.hashing import hash_bytes, hash_numbers
from shardmill.core.parallel import count_usable_cores, map_in_order
from shardmill.core.rejection_reason import RejectionReason
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.manifest import REJECTED, Manifest, Shard
from shardmill.dataset.rejection_log import count_samples
from shardmill.dataset.shard_index import read_sources
from shardmill.dataset.shard_reader import ShardReader
from shardmill.dataset.side_files import read_statistics
from shardmill.engine import schema
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import partition_files
from shardmill.engine.reading import encode_sample_ids, read_partition
from shardmill.engine.rejection_log import SampleCounts
from shardmill.output_formats.base import Features, Sink
from shardmill.output_formats.tfrecord.byte_ranges import group_by_value
from shardmill.sources.base import Partition, Source
from shardmill.steps.masking import track_masks
from shardmill.steps.normalization import build_scaling_steps

_INDEX_THREADS = 4
_CHECKSUM_MODULUS = 2**64
TRANSIENT_NOTE_KINDS = (NoteKind.ALIAS, NoteKind.DEFERRED)
"""Notes on files that the listing omits. Each append counts them again."""
_RECONSIDERED_REASONS = {
    RejectionReason.UNKNOWN_CLASS,
    RejectionReason.WRONG_UNITS,
    RejectionReason.MISSING_VALUES,
}


def iterate_recorded_locations(
    directory: str, manifest: Manifest
) -> Iterator[tuple[Shard, str, str]]:
    """Each shard with the file key and the inner path of each of its sources."""
    indexes = map_in_order(partial(read_sources, directory), manifest.shards, _INDEX_THREADS)
    for shard, sources in zip(manifest.shards, indexes, strict=True):
        yield from ((shard, key, path) for key, path in sources.locations)


def read_checksums(
    reader: ShardReader, records: Indices, sink: Sink, features: Features
) -> Indices:
    """The length and CRC32C of each of the ascending `records` in canonical form, as one integer."""
    if len(records) == reader.shard.records:
        firsts = reader.firsts.tolist()
        ranges = [(firsts[start], firsts[stop]) for start, stop in reader.list_block_ranges()]
    else:  # Each block is inflated once, however many of its records are needed.
        blocks = np.searchsorted(reader.firsts, records, "right")
        groups = np.split(records, np.flatnonzero(np.diff(blocks)) + 1)
        ranges = [(int(group[0]), int(group[-1]) + 1) for group in groups]

    def read_range(record_range: tuple[int, int]) -> Indices:
        start, stop = records.searchsorted(record_range)
        selected = reader.read(*record_range)
        if len(selected) > stop - start:
            selected = selected.take(records[start:stop] - record_range[0])
        return sink.canonicalize_records(selected, features).get_checksums()

    return np.concatenate(list(map_in_order(read_range, ranges, count_usable_cores())))


@dataclass
class AppendTarget:
    """The dataset that a run appends to."""

    manifest: Manifest
    job: JobSpec
    source: Source
    root: str

    @cached_property
    def splits_by_key(self) -> dict[str, str]:
        """A split of each file that gave records."""
        locations = iterate_recorded_locations(self.job.output, self.manifest)
        return {key: shard.split for shard, key, _ in locations}

    def read_file_checksums(self, file_keys: Collection[str]) -> dict[str, int]:
        """For each of `file_keys`, a checksum of its records that does not depend on their order."""
        sums = Counter[str]()
        for shard in self.manifest.shards:
            reader = open_shard(self.job.output, shard, self.manifest)
            sources = reader.sources
            is_selected = np.array([key in file_keys for key, _ in sources.locations], bool)
            if is_selected.any():
                location_indices = sources.get_key_columns(np.arange(shard.records))[0]
                records = np.flatnonzero(is_selected[location_indices])
                checksums = read_checksums(reader, records, self.job.sink, self.manifest.features)
                _add_records(sums, sources.get_keys(records), checksums)
        return {key: sums[key] % _CHECKSUM_MODULUS for key in file_keys}

    def compute_file_checksum(self, file: InputFile) -> int:
        """Converts `file` in memory, for comparison with `read_file_checksums`."""
        job, features, dtypes = self.job, self.manifest.features, self.manifest.normalized_from
        fields = {n: Field(dtypes[n], features[n].shape) for n in job.normalizer.features}
        statistics = read_statistics(job.output, self.manifest) if fields else {}
        steps = track_masks(job.steps, normalized=bool(fields))
        steps += build_scaling_steps(job.normalizer.features, fields, statistics)

        def sum_checksums(partition: Partition) -> int:
            sums, sample_indices = Counter[str](), partition.get_sample_indices()
            for batch in read_partition(self.source, partition, sample_indices, steps):
                if isinstance(batch, Batch) and not (
                    job.sink.uses_schema
                    and schema.find_schema_mismatch(schema.get_batch_schema(batch), features, "")
                ):
                    records = job.sink.encode_batch(batch, features)
                    checksums = job.sink.canonicalize_records(records, features).get_checksums()
                    _add_records(sums, batch.keys, checksums)
            return sums[file.key]

        partitions = (p for p in partition_files(self.source, [file]) if isinstance(p, Partition))
        sums = map_in_order(sum_checksums, partitions, count_usable_cores())
        return sum(sums) % _CHECKSUM_MODULUS


def _add_records(sums: Counter[str], keys: Keys, checksums: Indices) -> None:
    ids = encode_sample_ids(keys.row.astype(np.int64), keys.part.astype(np.int64))
    for location_index, rows in group_by_value(keys.location):
        file, path = keys.locations[location_index]
        seeds = hash_numbers(ids[rows], hash_bytes([path.encode(errors="surrogateescape")]))
        sums[file.key] += int(hash_numbers(checksums[rows], seeds).sum(dtype=np.uint64))


@dataclass(frozen=True)
class Baseline:
    """The published dataset that a run adds to. Without `--append` it is empty."""

    directory: str = ""
    manifest: Manifest | None = None
    retried_keys: frozenset[str] = frozenset()
    """The files that gave the dataset no record, and that this run converts again."""

    @property
    def is_empty(self) -> bool:
        return self.manifest is None

    def get_required_fields(self, job: JobSpec) -> schema.Fields | None:
        """The schema that new samples must have before normalization, if any."""
        if self.manifest is None or not job.sink.uses_schema:
            return None
        dtypes, features = self.manifest.normalized_from, self.manifest.features
        return {name: Field(dtypes.get(name, f.dtype), f.shape) for name, f in features.items()}

    def iterate_locations(self) -> Iterator[tuple[str, str]]:
        """Yields the file key and the inner path of each source of a record."""
        if self.manifest:
            for _, key, path in iterate_recorded_locations(self.directory, self.manifest):
                yield key, path

    def count_samples(self) -> SampleCounts:
        """Returns the counts of the manifest, minus those of `retried_keys`."""
        if (manifest := self.manifest) is None:
            return SampleCounts()
        texts = (text for text in manifest.notes if classify_note(text) not in TRANSIENT_NOTE_KINDS)
        notes = Counter({text: manifest.notes[text] for text in texts})
        filtered, invalid = Counter(manifest.filtered), Counter(manifest.invalid)
        found_count = manifest.found
        for entry in map(json.loads, self._read_lines() if self.retried_keys else ()):
            if entry["file"] in self.retried_keys:
                found_count -= (count := count_samples(entry))
                (invalid if entry["invalid"] else filtered)[entry["reason"]] -= count
        return SampleCounts(found_count, filtered, invalid, notes)

    def read_rejections(self) -> Iterator[bytes]:
        """Yields the lines of `rejected.jsonl`, except those of `retried_keys`."""
        for line in self._read_lines():
            if not self.retried_keys or json.loads(line)["file"] not in self.retried_keys:
                yield line

    def list_reconsidered_files(self, reasons: Set[str] = _RECONSIDERED_REASONS) -> set[str]:
        """The keys of the files rejected for `reasons`, by default those `extend_origins` resolves."""
        reasons = reasons & set(self.manifest.invalid if self.manifest else ())
        entries = map(json.loads, self._read_lines() if reasons else ())
        return {entry["file"] for entry in entries if entry["reason"] in reasons}

    def _read_lines(self) -> Iterator[bytes]:
        if self.manifest:
            with storage.open_read(storage.join_path(self.directory, REJECTED)) as file:
                yield from file
