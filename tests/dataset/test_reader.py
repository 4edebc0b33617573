import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill as sm
from shardmill.core.batch import Key
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.dataset.manifest import load_manifest
from shardmill.dataset.shard_index import read_blocks
from shardmill.loaders.rank_assignment import RankAssignment
from shardmill.storage.local import LocalRanges


def collect_ids(batches):
    return [index for batch in batches for index in batch["id"].tolist()]


@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_samples_round_trip(write_dataset, all_dtype_columns, assert_samples, compression):
    dataset = sm.open(write_dataset(all_dtype_columns, [10, 1], compression=compression))
    assert [sample["id"] for sample in dataset] == list(range(11))
    assert_samples(dataset, all_dtype_columns)
    assert_samples((dataset[index] for index in range(-11, 0)), all_dtype_columns)
    assert_samples(pickle.loads(pickle.dumps(dataset)), all_dtype_columns)
    assert dataset.source(10) == Key("rows.npy", "", 10)
    with pytest.raises(IndexError):
        dataset[11]


def test_arrays_are_aligned_and_writable(write_dataset):
    dataset = sm.open(write_dataset({"x": np.ones((3, 5), "f4"), "b": np.ones((3, 5), "u1")}))
    for sample in (dataset[1], next(iter(dataset)), next(dataset.batches(2))):
        for array in sample.values():
            assert array.flags.carray
            array[...] = 0
    assert dataset[1]["x"].all() and dataset[1]["b"].all()


def test_batches(write_dataset, all_dtype_columns, monkeypatch):
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 1)
    dataset = sm.open(write_dataset(all_dtype_columns, [6, 5], per_block=2))
    batches = list(dataset.batches(5))
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]
    assert [len(rows) for rows in batches[1]["rows"]] == [1, 2, 3, 0, 1]
    assert collect_ids(dataset.batches(5, drop_last=True)) == list(range(10))
    padded = next(dataset.batches(3, pad=True))
    assert padded["image/shape"].tolist() == [[0, 1, 3], [1, 2, 3], [2, 1, 3]]
    assert padded["image"].shape == (3, 2, 2, 3)
    assert np.array_equal(padded["image"][2, :, :1], all_dtype_columns["image"][2])
    assert not padded["image"][2, :, 1:].any()


@pytest.mark.parametrize("shuffle", [None, 0, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 12])
@pytest.mark.parametrize("window", [100, TUNING.shuffle_window_bytes])
def test_ranks_get_each_record_once(write_dataset, monkeypatch, shuffle, world_size, window):
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", window)
    dataset = sm.open(write_dataset({"id": np.arange(10)}, [4, 3, 3], per_block=2))
    ids_by_rank = [
        collect_ids(dataset.batches(2, shuffle=shuffle, epoch=3, rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert sorted(np.concatenate(ids_by_rank)) == list(range(10))
    assert max(map(len, ids_by_rank)) - min(map(len, ids_by_rank)) <= 1


def test_drop_last_equalizes_batch_counts(write_dataset):
    dataset = sm.open(write_dataset({"id": np.arange(11)}))
    ids_by_rank = [
        collect_ids(dataset.batches(3, rank=rank, world_size=2, drop_last=True)) for rank in (0, 1)
    ]
    assert ids_by_rank == [[0, 1, 2], [5, 6, 7]]


def test_single_block_is_shuffled_across_ranks(write_dataset):
    dataset = sm.open(write_dataset({"id": np.arange(1000)}, per_block=1000))
    assert {n // 100 for n in collect_ids(dataset.batches(9, shuffle=1, world_size=4))} == set(
        range(10)
    )


def test_shuffle_depends_on_seed_and_epoch_and_mixes_labels(write_dataset, monkeypatch):
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", 40_000)
    dataset = sm.open(write_dataset({"id": np.arange(5000)}, [2500, 2500], per_block=20))
    order = collect_ids(dataset.batches(100, shuffle=7))
    assert sorted(order) == list(range(5000))
    assert order != collect_ids(dataset.batches(100, shuffle=7, epoch=1))
    assert order != collect_ids(dataset.batches(100, shuffle=8))
    monkeypatch.setattr(TUNING, "max_reader_threads", 1)
    assert order == collect_ids(dataset.batches(33, shuffle=7))
    assert all(len(set(batch)) == 5 for batch in np.reshape(order, (-1, 100)) // 1000)


def test_random_access_reads_one_block(write_dataset, monkeypatch):
    directory = write_dataset({"id": np.arange(100)}, per_block=10)
    table = read_blocks(str(directory), load_manifest(str(directory)).shards[0])
    reads, read_at = [], LocalRanges.read_at
    monkeypatch.setattr(
        LocalRanges,
        "read_at",
        lambda file, *byte_range: reads.append(byte_range) or read_at(file, *byte_range),
    )
    dataset = sm.open(directory)
    assert (dataset[57]["id"], dataset[50]["id"]) == (57, 50)
    assert reads == [(table.offset[5], table.size[5])]


def flip_bit(path, table):
    data = bytearray(path.read_bytes())
    data[table.offset[1] + 14] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("compression", ["gzip", "none"])
@pytest.mark.parametrize(
    ("damage", "record"),
    [
        (flip_bit, 4),
        (lambda path, table: path.unlink(), 0),
        (lambda path, table: path.write_bytes(b""), 0),
        (lambda path, table: path.write_bytes(path.read_bytes()[: table.offset[2]]), 8),
    ],
)
def test_corruption_reports_file_and_record(write_dataset, compression, damage, record):
    directory = write_dataset({"id": np.arange(20)}, [10, 10], compression=compression)
    shard = load_manifest(str(directory)).shards[1]
    damage(directory / shard.name, read_blocks(str(directory), shard))
    for read in (list, lambda ds: ds[14], lambda ds: list(ds.batches(3, shuffle=1))):
        with pytest.raises(ShardmillError, match=rf"train-1\.tfrecord: record {record} "):
            read(sm.open(directory))


def test_substituted_shard_is_detected(write_dataset):
    directory = write_dataset({"id": np.arange(20)}, [10, 10], compression="none")
    (directory / "train-1.tfrecord").write_bytes((directory / "train-0.tfrecord").read_bytes())
    with pytest.raises(ShardmillError, match="does not match the index"):
        list(sm.open(directory))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade shardmill"),
        (lambda manifest: manifest["shards"][0].update(name="../x"), "not a file inside"),
        (lambda manifest: manifest["shards"][0].update(index="/etc/x"), "not a file inside"),
        (lambda manifest: manifest["shards"][0].update(records=2), "lists 3 records, not 2"),
        (lambda manifest: manifest["shards"][0].update(index="manifest.json"), "not the index"),
        (lambda manifest: manifest["features"]["id"].update(shape=[2]), "record 0 has 1 values"),
    ],
)
def test_invalid_manifest_is_rejected(write_dataset, change, message):
    path = write_dataset({"id": np.arange(3)}) / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(ShardmillError, match=message):
        list(sm.open(path.parent))


def test_invalid_arguments_are_rejected(write_dataset):
    directory = write_dataset({"id": np.arange(3)})
    with pytest.raises(UsageError, match="Did you mean 'train'"):
        sm.open(directory, "trian")
    for arguments in ({"size": 0}, {"size": 1, "rank": 1}, {"size": 1, "shuffle": -1}):
        with pytest.raises(UsageError):
            sm.open(directory).batches(**arguments)


def test_reading_imports_no_framework(write_dataset):
    script = (
        "import sys, shardmill; list(shardmill.open(sys.argv[1]));"
        "print({'apache_beam', 'tensorflow', 'torch', 'h5py'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_dataset({"id": np.arange(3)})]
    assert subprocess.check_output(command, text=True) == "set()\n"


@pytest.mark.parametrize(
    "invalid", [{"size": None}, {"size": 2.5}, {"shuffle": "yes"}, {"epoch": -1}, {"world_size": 0}]
)
def test_non_integer_arguments_are_rejected(write_dataset, invalid):
    dataset = sm.open(write_dataset({"id": np.arange(3)}))
    with pytest.raises(UsageError, match=f"{next(iter(invalid))} is .* whole number"):
        dataset.batches(**{"size": 2} | invalid)
    with pytest.raises(TypeError, match=r"ds\.batches"):
        dataset[1:]


@given(st.integers(0, 200), st.integers(1, 4), st.integers(1, 6), st.integers(1, 30))
def test_workers_get_whole_batches_and_each_record_once(total, world_size, workers, batch_size):
    seen = []
    for rank in range(world_size):
        assignment = RankAssignment(
            rank=rank, world_size=world_size, worker_count=workers, batch_size=batch_size
        )
        ranges = [
            range(*replace(assignment, worker_index=worker).get_range(total))
            for worker in range(workers)
        ]
        assert not any(len(indices) % batch_size for indices in ranges[:-1])
        seen += [index for indices in ranges for index in indices]
    assert seen == list(range(total))
