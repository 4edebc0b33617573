import gzip
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import storage
from shardmill.core.batch import InputFile, Rejected
from shardmill.core.tuning import TUNING
from shardmill.engine.match.partitioning import (
    FileGroup,
    ScanTask,
    partition_file_group,
    partition_files,
)
from shardmill.output_formats.tfrecord import files
from shardmill.sources.base import FileRange, Partition
from shardmill.sources.tfrecords.boundaries import RecordBoundaries
from shardmill.sources.tfrecords.source import TFRecordSource
from tests.beam_pipelines.reference import framed, length_field

plain = st.binary(max_size=40)
nested = st.recursive(
    plain, lambda inner: st.tuples(plain, st.lists(inner, max_size=5).map(framed)).map(b"".join)
)
# A payload that ends in a record without its checksum, so that both end at the same byte.
aligned = plain.map(lambda inner: length_field(len(inner)) + inner)


class MemoryReader:
    def __init__(self, data):
        self.data, self.bytes_read = data, 0

    def read_at(self, offset, size):
        self.bytes_read += size
        return self.data[offset : offset + size]


def search_all_ranges(boundaries, step):
    starts = range(0, boundaries.size, step)
    return [
        extent
        for start in starts
        for extent in boundaries.search_extents(start, min(start + step, boundaries.size))
    ]


def write_input_file(path, data):
    path.write_bytes(data)
    return InputFile(path.name, storage.stat_file(str(path)))


def partition_with_search(source, file):
    (group,) = partition_file_group(source, FileGroup((0,), None, [file]))
    byte_ranges = source.list_search_ranges(file)[::-1]
    list_extents = [
        extent for part in byte_ranges for extent in source.search_boundaries(file, part)
    ]
    tasks = list(partition_file_group(source, replace(group, file_range=FileRange(list_extents))))
    assert len(byte_ranges) > 1 and all(isinstance(task, ScanTask) for task in tasks)
    return [item for task in tasks for item in task.items]


def read_payloads(source, partition, numbers):
    return [
        payload
        for batch in source.read(partition, numbers, ["record"])
        for payload in batch.records.get_payloads()
    ]


@given(
    st.lists(nested | aligned, min_size=1, max_size=25),
    st.integers(5, 300),
    st.integers(1, 400),
    st.sampled_from([1, 60, 10**6]),
)
def test_extents_match_records_for_any_search_ranges(payloads, step, extent_bytes, min_seek_bytes):
    data = framed(payloads)
    boundaries = RecordBoundaries(MemoryReader(data), len(data), extent_bytes, min_seek_bytes)
    true_offsets = np.cumsum([0] + [len(payload) + 16 for payload in payloads])
    row = 0
    for extent in boundaries.list_extents(search_all_ranges(boundaries, step)):
        assert extent.offsets.tolist() == true_offsets[row + extent.rows].tolist()
        row += extent.rows[-1]
    assert row == len(payloads)


def test_list_extents_reads_nothing_after_full_search():
    random = np.random.default_rng(0)
    data = framed([random.bytes(size) for size in random.integers(1, 900, 500)])
    search_results, file = (
        search_all_ranges(RecordBoundaries(MemoryReader(data), len(data), 5000, 600), 20_000),
        MemoryReader(data),
    )
    list_extents = list(RecordBoundaries(file, len(data), 5000, 600).list_extents(search_results))
    assert sum(extent.rows[-1] for extent in list_extents) == 500
    assert file.bytes_read == 0


@given(st.lists(nested, min_size=9, max_size=60), st.randoms())
def test_read_returns_any_subset_of_partition(tmp_path_factory, payloads, random):
    file = write_input_file(tmp_path_factory.mktemp("subset") / "a", framed(payloads))
    source = TFRecordSource(scout_bytes=100)
    partitions = partition_with_search(source, file)
    assert [row for partition in partitions for row in partition.rows] == list(range(len(payloads)))
    for partition in [*partitions, *partition_files(source, [file])]:
        rows = sorted(random.sample(partition.rows, random.randint(1, len(partition))))
        assert read_payloads(source, partition, np.array(rows)) == [payloads[row] for row in rows]


@pytest.mark.parametrize("size", [30, 40_000])
@pytest.mark.parametrize("with_search", [False, True])
@pytest.mark.parametrize(
    ("header", "problem"),
    [
        (length_field(2**60), "the limit is 2 GiB"),
        (length_field(2**30), "is cut off"),
        (length_field(3)[:8] + b"oops", "its length does not match"),
    ],
)
def test_invalid_length_is_rejected_at_its_record(tmp_path, size, with_search, header, problem):
    valid_records = framed([bytes([n]) * size for n in range(7)])
    file = write_input_file(tmp_path / "a", valid_records + header + valid_records[12:])
    source = TFRecordSource(scout_bytes=3 * size)
    *partitions, last = (
        partition_with_search(source, file) if with_search else partition_files(source, [file])
    )
    assert sum(map(len, partitions)) == 7
    assert last.detail.startswith("record 7 ") and problem in last.detail


def test_checksum_mismatch_rejects_only_its_record(tmp_path):
    data = bytearray(framed([b"abcd"] * 9))
    data[3 * 20 + 13] ^= 1
    data[5 * 20 + 13] ^= 1
    source = TFRecordSource()
    (partition,) = partition_files(source, [write_input_file(tmp_path / "a", data)])
    outcomes = list(source.read(partition, partition.get_sample_indices(), ["record"]))
    assert [o.keys.row.tolist() for o in outcomes] == [[0, 1, 2], [3], [4], [5], [6, 7, 8]]
    assert [isinstance(o, Rejected) for o in outcomes] == [False, True, False, True, False]


def test_gzip_file_is_inflated_once_for_all_partitions(tmp_path, monkeypatch):
    payloads = [b"%d" % n for n in range(3000)]
    file = write_input_file(tmp_path / "a", gzip.compress(framed(payloads)))
    opened, read_records = [], files.read_records
    monkeypatch.setattr(TUNING, "stream_partition_rows", 400)
    monkeypatch.setattr(
        files, "read_records", lambda path: opened.append(path) or read_records(path, 1000)
    )
    source = TFRecordSource()
    partitions = list(partition_files(source, [file]))
    assert len(partitions) > 5 and all(isinstance(partition, Partition) for partition in partitions)
    assert [
        payload
        for partition in partitions
        for payload in read_payloads(source, partition, partition.get_sample_indices())
    ] == payloads
    assert len(opened) == 2
    assert read_payloads(source, partitions[2], partitions[2].get_sample_indices()[:1]) == [
        payloads[partitions[2].rows.start]
    ]
