"""Reads partitions so that each requested sample is returned, as data or as a rejection."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from shardmill.core.batch import Batch, InputFile, Keys, Rejected
from shardmill.core.errors import Invalid
from shardmill.core.features import Indices
from shardmill.input_formats.members import create_changed_error as create_changed_error
from shardmill.input_formats.members import has_input_changed
from shardmill.sources.base import PARTITION_ROWS, Partition, Source
from shardmill.steps.base import Outcome, Step, run_steps
from shardmill.steps.user_functions import MAX_PARTS

_PART_BITS = MAX_PARTS.bit_length()


def encode_sample_ids(sample_indices: Indices, parts: Indices) -> Indices:
    return (sample_indices << _PART_BITS) + (parts + 1)


def get_sample_ids(partition: Partition, keys: Keys) -> Indices:
    """Returns ordered IDs that are unique in `partition`, also for samples that a step created."""
    return encode_sample_ids(partition.get_indices_of_keys(keys), keys.part)


def encode_unsplit_ids(sample_indices: Indices) -> Indices:
    return sample_indices << _PART_BITS


def decode_sample_indices(ids: Indices) -> Indices:
    """Returns the distinct sample indices of the ascending `ids`."""
    sample_indices = ids >> _PART_BITS
    is_new = sample_indices[1:] != sample_indices[:-1]
    return np.concatenate((sample_indices[:1], sample_indices[1:][is_new]))


def decode_sample_keys(partition: Partition, ids: Indices) -> Keys:
    """The inverse of `get_sample_ids`."""
    keys = partition.get_keys(ids >> _PART_BITS)
    return Keys(keys.locations, keys.location, keys.row, (ids & ((1 << _PART_BITS) - 1)) - 1)


def read_partition(
    source: Source,
    partition: Partition,
    sample_indices: Indices,
    steps: Sequence[Step],
    features: Collection[str] | None = None,
) -> Iterator[Outcome]:
    """Reads `features`, by default all, and runs the `steps` that need no other feature."""
    partial = features is not None
    features = partition.fields if features is None else features
    for outcome in _read_all_samples(source, partition, sample_indices, features):
        if isinstance(outcome, Batch):
            yield from run_steps(steps, outcome, partial=partial)
        else:
            yield outcome


def _read_all_samples(
    source: Source, partition: Partition, sample_indices: Indices, features: Collection[str]
) -> Iterator[Batch | Rejected]:
    if not features:
        for start in range(0, len(sample_indices), PARTITION_ROWS):
            yield Batch({}, partition.get_keys(sample_indices[start : start + PARTITION_ROWS]))
        return
    returned = []
    try:
        for outcome in source.read(partition, sample_indices, features):
            returned.append(partition.get_indices_of_keys(outcome.keys))
            if len(outcome.keys):
                yield outcome
    except Invalid as error:
        returned_indices = np.concatenate([sample_indices[:0], *returned])
        returned.append(np.setdiff1d(sample_indices, returned_indices))
        yield Rejected(partition.get_keys(returned[-1]), error.reason, error.detail)
    except Exception:
        validate_unchanged(file for file, _ in partition.get_locations(sample_indices))
        raise
    validate_unchanged(file for file, _ in partition.get_locations(sample_indices))
    if sum(map(len, returned)) != len(sample_indices):
        path = partition.locations[0].file.path
        raise AssertionError(f"{type(source).__name__} lost samples of {path}")


def validate_unchanged(files: Iterable[InputFile]) -> None:
    """Raises if any of `files`, or a companion, has changed since it was matched."""
    for info in {info for file in files for info in (file.info, *file.companions)}:
        if has_input_changed(info):
            raise create_changed_error(info.path)
