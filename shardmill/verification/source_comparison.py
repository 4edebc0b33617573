"""Compares a dataset's records with what its source files give today.

Source files are read once, in their own order, however the dataset was shuffled. Each sample is
encoded again, and the length and CRC32C of the result are compared with those of its record.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shardmill.core.batch import Batch, InputFile, Rejected
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Indices
from shardmill.core.image_encoding import get_stored_features
from shardmill.core.parallel import count_usable_cores, map_in_order
from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.core.tuning import TUNING
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.manifest import Manifest
from shardmill.engine import schema
from shardmill.engine.append.recorded_records import read_checksums
from shardmill.engine.inventory import build_inventory
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.aliases import FileId, get_file_id
from shardmill.engine.match.files import resolve_key
from shardmill.engine.match.listing import find_changed_links, read_entries
from shardmill.engine.match.partitioning import FileGroup
from shardmill.engine.reading import decode_sample_indices, encode_sample_ids, read_partition
from shardmill.input_formats.discovery import stat_input
from shardmill.output_formats.examples import ExampleSink
from shardmill.output_formats.tfrecord.byte_ranges import group_by_value
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.files import read_records
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.sources.base import Partition
from shardmill.steps.masking import track_masks
from shardmill.verification.replay import SourceReplay, load_scaling_steps, select_rows


class _ExpectedRecords(NamedTuple):
    """The chosen records of one location, by ascending `ids`."""

    ids: Indices
    """The row and the part, as one integer."""
    checksums: Indices
    """The length and the CRC32C, as one integer."""
    shard: Indices
    record: Indices
    matched: Indices
    """Set to 1 when the source gives the same checksum."""


_RecordsByPath = dict[str, _ExpectedRecords]


@dataclass
class Comparison:
    directory: str
    manifest: Manifest
    job: JobSpec | None
    """None for records that were copied without being parsed."""
    root: str
    context: TaskContext = DEFAULT_CONTEXT

    def __post_init__(self) -> None:
        manifest = self.manifest
        self._readers = [open_shard(self.directory, s, manifest) for s in manifest.shards]
        self._entries = {entry.key: entry for entry in read_entries(self.directory, manifest)}
        self._source_sample_counts: dict[str, int] = {}
        if self.job:
            self._replay = SourceReplay(self.directory, manifest, self.job, self.root)
            steps = track_masks(self.job.steps, normalized=bool(self.job.normalizer.features))
            self._steps = [*steps, *load_scaling_steps(self.directory, manifest, self.job)]

    def find_problems(self, count: int, file_keys: Container[str] | None = None) -> Iterator[str]:
        """Compares `count` records, chosen at random. Yields a line for each file that differs.

        With `file_keys`, the records of other files are skipped.
        """
        self.context.report_progress("compare", total=count)
        core_count = count_usable_cores()
        for by_file in self._iterate_passes(count):
            keys = [key for key in by_file if file_keys is None or key in file_keys]
            # The threads go to files or, if those are few, to the partitions of each.
            thread_count = core_count if len(keys) < 2 * core_count else 1
            compare = partial(self._compare_file, by_file, thread_count)
            yield from filter(None, map_in_order(compare, keys, core_count // thread_count))
        yield from self._find_link_problems()
        yield from self._find_repeated_files()
        # A file can gain samples and keep its size, as HDF5 does in a chunk that was not full.
        current_count = sum(self._source_sample_counts.values())
        if current_count > self.manifest.found and not self.manifest.recipe.get("limit"):
            yield (
                f"The files in {self.root} now hold {current_count:,} samples or more, and the "
                f"conversion found {self.manifest.found:,}, so the dataset lacks some. "
                "Convert again with --overwrite."
            )

    def _find_link_problems(self) -> Iterator[str]:
        sizes = {
            info.path: (state.size, info.size)
            for entry in self._entries.values()
            for state, info in find_changed_links(self.root, entry)
            if state.size != info.size
        }
        for path, (old_size, size) in sizes.items():
            before = "was missing" if old_size < 0 else f"had {old_size:,}"
            yield (
                f"The linked file {path} has {size:,} bytes, and {before} when it was converted, "
                "so it may hold samples that the dataset lacks."
            )

    def _find_repeated_files(self) -> Iterator[str]:
        """Format version 1, which has no digests, converted a file once for each of its names."""
        entries = [entry for entry in self._entries.values() if not entry.states[0].digest]
        counts = Counter(entry.states[0] for entry in entries if entry.states[0].size >= 0)
        first_paths: dict[FileId, str] = {}
        for entry in (entry for entry in entries if counts[entry.states[0]] > 1):
            path = resolve_key(self.root, entry.location)
            if (first_path := first_paths.setdefault(get_file_id(path), path)) != path:
                yield (
                    f"{first_path} and {path} are the same file, and the dataset holds its "
                    "samples twice. Convert again with --overwrite."
                )

    def _iterate_passes(self, count: int) -> Iterator[dict[str, _RecordsByPath]]:
        """Yields the chosen records by source file, a bounded number at a time."""
        total, first, size = self.manifest.written, 0, 0
        sample_size = count if count < total else 0
        sampled = np.sort(np.random.default_rng(0).choice(total, sample_size, replace=False))
        records_by_shard: dict[int, Indices] = {}
        for shard_index, shard in enumerate(self.manifest.shards):
            start, stop = sampled.searchsorted([first, first + shard.records])
            records = sampled[start:stop] - first if count < total else np.arange(shard.records)
            first += shard.records
            size += len(records)
            if len(records):
                records_by_shard[shard_index] = records
            if size >= TUNING.comparison_pass_records or (size and first == total):
                yield self._load_records(records_by_shard)
                records_by_shard, size = {}, 0

    def _load_records(self, records_by_shard: dict[int, Indices]) -> dict[str, _RecordsByPath]:
        indices: dict[tuple[str, str], int] = {}  # Of each location, over all shards.
        tables, features = (
            [],
            self.manifest.features if self.job else {},
        )  # Copies keep their bytes.
        for shard, records in records_by_shard.items():
            reader = self._readers[shard]
            location, row, part = reader.sources.get_key_columns(records)
            remap = [indices.setdefault(key, len(indices)) for key in reader.sources.locations]
            checksums = read_checksums(reader, records, ExampleSink(), features)
            ids, zeros = encode_sample_ids(row, part), np.zeros_like(records)
            tables.append((np.take(remap, location), ids, checksums, zeros + shard, records, zeros))
        table = np.concatenate(tables, axis=1)
        table = table[:, np.lexsort((table[1], table[0]))]
        locations, by_file = list(indices), defaultdict[str, _RecordsByPath](dict)
        for part in np.split(table, np.flatnonzero(np.diff(table[0])) + 1, axis=1):
            file, path = locations[part[0, 0]]
            by_file[file][path] = _ExpectedRecords(*part[1:])
        return by_file

    def _compare_file(self, by_file: dict[str, _RecordsByPath], threads: int, key: str) -> str:
        """Returns the problem with the source file `key`, or an empty string."""
        location = self._entries[key].location if key in self._entries else key
        path, by_path = resolve_key(self.root, location), by_file[key]
        if (size := stat_input(path).size) < 0:
            return f"{path} is missing. If the source files have moved, give their directory as --root."
        try:
            if self.job:
                file = self._replay.stat_file(location)._replace(key=key)
                details = self._convert_again(file, by_path, threads)
            else:
                details = list(self._copy_again(path, by_path))
        except ShardmillError as error:
            details = [str(error)]
        if differing := [expected for expected in by_path.values() if not expected.matched.all()]:
            count = sum(np.count_nonzero(expected.matched == 0) for expected in differing)
            expected, index = differing[0], differing[0].matched.argmin()
            reader, record = self._readers[expected.shard[index]], int(expected.record[index])
            detail = details[0] if details else f"{reader.sources[record]} is not there any more"
            return (
                f"{path} differs from {count:,} of the records compared, such as record "
                f"{record} of {reader.shard.name}: {detail.rstrip('.')}."
            )
        if key in self._entries and size != (old_size := self._entries[key].states[0].size):
            return (
                f"{path} has {size:,} bytes, and had {old_size:,} when it was "
                "converted, so it may hold samples that the dataset lacks."
            )
        return ""

    def _copy_again(self, path: str, by_path: _RecordsByPath) -> Iterator[str]:
        first = 0
        for records in read_records(path):
            ids = encode_sample_ids(first + np.arange(len(records)), np.full(len(records), -1))
            first += len(records)
            for expected in by_path.values():
                if len(self._match_checksums(expected, ids, records.get_checksums())[0]):
                    yield "its bytes are not the same"

    def _convert_again(self, file: InputFile, by_path: _RecordsByPath, threads: int) -> list[str]:
        def compare_partition(item: tuple[Partition, Indices] | Rejected) -> list[str]:
            if isinstance(item, Rejected):
                return [item.detail]
            details: list[str] = []
            for outcome in read_partition(self._replay.source, *item, self._steps):
                if isinstance(outcome, Batch):
                    details += self._compare_batch(outcome, by_path)
                elif isinstance(outcome, Rejected):
                    details.append(f"{outcome.keys[0]} is now rejected: {outcome.detail}")
            return details[:1]

        rows = {path: decode_sample_indices(expected.ids) for path, expected in by_path.items()}
        assert self.job is not None
        inputs = self._replay.source, [FileGroup((0,), None, [file])]
        (task,) = build_inventory(self.job, inputs).tasks
        self._source_sample_counts[file.key] = sum(map(len, task.partitions))
        results = map_in_order(compare_partition, select_rows(task.items, rows), threads)
        return [detail for details in results for detail in details]

    def _compare_batch(self, batch: Batch, by_path: _RecordsByPath) -> Iterator[str]:
        features, keys = self.manifest.features, batch.keys
        actual = schema.get_batch_schema(batch)
        if mismatch := schema.find_schema_mismatch(actual, features, "the dataset"):
            yield mismatch.detail
            return
        checksums = encode_examples(batch.arrays, features).get_checksums()
        ids = encode_sample_ids(keys.row, keys.part)
        for location, rows in group_by_value(keys.location):
            expected = by_path[keys.locations[location].path]
            samples, indices = self._match_checksums(expected, ids[rows], checksums[rows])
            if len(samples):
                sample = batch.take(np.arange(len(batch))[rows][samples[:1]])
                record = int(expected.record[indices[0]])
                stored = self._readers[expected.shard[indices[0]]].read(record, record + 1)
                columns = parse_examples(stored, get_stored_features(features))
                names = ", ".join(
                    f"'{name}'"
                    for name, feature in features.items()
                    if encode_examples(sample.arrays, {name: feature}).get_payloads()
                    != encode_examples(columns, {name: feature}).get_payloads()
                )
                yield f"{sample.keys[0]} has other values in {names}"

    def _match_checksums(
        self, expected: _ExpectedRecords, ids: Indices, checksums: Indices
    ) -> tuple[Indices, Indices]:
        """Marks the matching samples. Returns the indices of the others in `ids` and `expected`."""
        indices = np.minimum(expected.ids.searchsorted(ids), len(expected.ids) - 1)
        is_present = expected.ids[indices] == ids
        is_equal = is_present & (expected.checksums[indices] == checksums)
        expected.matched[indices[is_equal]] = 1
        self.context.report_progress("compare", int(is_present.sum()))
        differing = np.flatnonzero(is_present & ~is_equal)
        return differing, indices[differing]
