"""Tries a resolved source on a bounded number of files and samples. Writes nothing."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from shardmill.core.batch import InputFile, Note, Rejected
from shardmill.core.errors import ShardmillError
from shardmill.engine import schema, source_resolution
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.partitioning import partition_files
from shardmill.engine.reading import read_partition
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.model import Recipe
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import Partition, Source
from shardmill.sources.walking import sample_evenly

MAX_FILES = 64
MAX_PARTITIONS = 4096
MAX_READ_BYTES = 128 << 20


class Failure(NamedTuple):
    """Samples of one file, group or dataset that a conversion would reject as invalid."""

    file: InputFile
    path: str
    sample_count: int
    reason: str
    message: str


class Trial(NamedTuple):
    source: ArraySource
    valid_partitions: list[Partition]
    failures: list[Failure]
    notes: list[Note]
    """The notes on the file of the first valid partition."""
    coverage: float
    """The fraction of the input files that was tried."""

    @property
    def valid_locations(self) -> set[tuple[str, str]]:
        """The file key and the path of each location that passed."""
        return {(item.file.key, item.path) for p in self.valid_partitions for item in p.locations}

    def get_failure_fraction(self, ignored_reason: str | None = None) -> float:
        """The fraction of the tried files, groups or datasets that have invalid samples."""
        failed = {(f.file.key, f.path) for f in self.failures if f.reason != ignored_reason}
        valid = self.valid_locations
        return len(failed) / len(failed | valid) if valid else 1.0


def run_trial(source: ArraySource, files: Sequence[InputFile]) -> Trial:
    """Checks the metadata of up to `MAX_FILES` files, and reads one sample of some partitions."""
    job, tried_files = compile_recipe(Recipe()), sample_evenly(files, MAX_FILES)
    try:  # Like convert, this also infers keys that a recipe omits, such as units.
        reader = source_resolution.resolve_source(job, source, files)
    except ShardmillError as error:
        return Trial(source, [], [Failure(files[0], "", 1, "unresolved", str(error))], [], 1)
    partitions, failures, notes = list[Partition](), list[Failure](), dict[str, list[Note]]()
    for file in tried_files:
        for item in islice(partition_files(reader, [file]), MAX_PARTITIONS // len(tried_files)):
            if isinstance(item, Partition):
                partitions.append(item)
            elif isinstance(item, Rejected):
                failures.append(_to_failure(item, len(item.keys)))
            else:
                notes.setdefault(file.key, []).append(item)
    errors = _find_errors(reader, job, partitions)
    failures += [_to_failure(error, len(partitions[index])) for index, error in errors.items()]
    valid = [partition for index, partition in enumerate(partitions) if index not in errors]
    first_notes = notes.get(valid[0].locations[0].file.key, []) if valid else []
    return Trial(source, valid, failures, first_notes, len(tried_files) / len(files))


def _to_failure(rejected: Rejected, sample_count: int) -> Failure:
    location = rejected.keys.locations[rejected.keys.location[0]]
    message = f"{rejected.keys[0]}: {rejected.detail}"
    return Failure(location.file, location.path, sample_count, rejected.reason, message)


def _find_errors(source: Source, job: JobSpec, partitions: list[Partition]) -> dict[int, Rejected]:
    """By index, the partitions with an unreadable first sample, or other fields than the majority."""
    errors: dict[int, Rejected] = {}
    read_bytes = 0
    for index in sample_evenly(range(len(partitions)), MAX_FILES):
        partition = partitions[index]
        if partition.is_continuation or read_bytes > MAX_READ_BYTES:
            continue
        row_count = min(partition.rows_per_chunk, len(partition))
        read_bytes += partition.nbytes * row_count // len(partition)
        sample_indices = partition.take_first(1).get_sample_indices()
        for outcome in read_partition(source, partition, sample_indices, ()):
            if isinstance(outcome, Rejected):
                errors[index] = outcome
    sample_counts = Counter[schema.Signature]()
    for partition in partitions:
        sample_counts[schema.get_signature(job, partition.fields)] += len(partition)
    if len(sample_counts) > 1:
        expected = dict(schema.select_majority_schema(job, sample_counts, None))
        for index, partition in enumerate(partitions):
            if error := schema.find_schema_mismatch(partition.fields, expected, "most samples"):
                keys = partition.get_keys(partition.take_first(1).get_sample_indices())
                errors[index] = Rejected(keys, error.reason, error.detail)
    return errors
