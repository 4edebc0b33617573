"""Calls a source as the engine does, and collects the results."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import h5py

from shardmill import storage
from shardmill.core.batch import InputFile, Keys, Note, Rejected, SourceLocation
from shardmill.core.errors import Invalid
from shardmill.core.features import Field
from shardmill.engine.match.partitioning import merge_small_partitions
from shardmill.sources.array_source import ArraySource


@dataclass
class Result:
    source: ArraySource
    partitions: list = field(default_factory=list)
    samples: dict = field(default_factory=dict)
    rejected: dict = field(default_factory=dict)
    notes: Counter = field(default_factory=Counter)

    def column(self, name):
        return [sample[name] for sample in self.samples.values()]

    def reasons(self):
        return {key: reason for key, (reason, _) in self.rejected.items()}

    def add_entry(self, entry):
        if isinstance(entry, Note):
            self.notes[entry.text] += entry.count
        else:
            self.reject(entry)

    def reject(self, rejected):
        for index in range(len(rejected.keys)):
            self.rejected[str(rejected.keys[index])] = (rejected.reason, rejected.detail)


def write_hdf5(path, contents):
    """Writes an HDF5 file. A name like `x@unit` is an attribute."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in contents.items():
            owner, separator, attribute = name.partition("@")
            if separator:
                file[owner or "/"].attrs[attribute] = value
            else:
                file[name] = value
    return path


def list_input_files(source, paths):
    paths = [Path(paths)] if isinstance(paths, str | Path) else list(paths)
    return [
        InputFile(
            Path(path).name, storage.stat_file(str(path)), tuple(map(storage.stat_file, companions))
        )
        for path in paths
        if (companions := source.list_companions(str(path))) is not None
    ]


def partition_inputs(paths, **layout):
    source = ArraySource(**layout)
    files = list_input_files(source, paths)
    source = source.resolve_layout(files)
    assert ArraySource.model_validate_json(source.model_dump_json()) == source
    assert source.resolve_layout(files) == source
    result = Result(source)

    for file in files:
        try:
            for file_range in source.list_file_ranges(file, result):
                partitions = source.list_partitions(file, file_range, result)
                result.partitions += merge_small_partitions(filter(len, partitions))
        except Invalid as error:
            result.reject(
                Rejected(Keys.from_location(SourceLocation(file)), error.reason, error.detail)
            )
    return result


def read_samples(result, partition, sample_indices, features=None):
    for batch in result.source.read(
        partition, sample_indices, partition.fields if features is None else features
    ):
        if isinstance(batch, Rejected):
            result.reject(batch)
            continue
        for name, column in batch.arrays.items():
            assert len(column) == len(batch)
            assert (
                partition.fields[name].merge_shapes(Field.from_column(column))
                == partition.fields[name]
            )
            assert Field.from_column(column).dtype == partition.fields[name].dtype
        for index in range(len(batch)):
            sample = {name: column[index] for name, column in batch.arrays.items()}
            result.samples[str(batch.keys[index])] = sample
    return result


def load_samples(paths, **layout):
    result = partition_inputs(paths, **layout)
    for partition in result.partitions:
        read_samples(result, partition, partition.get_sample_indices())
    return result
