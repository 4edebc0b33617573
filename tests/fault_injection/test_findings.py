"""Regression tests for defects that fuzzing and the fault campaign found."""

import ctypes
import itertools
import json
import os
import re
import struct

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill import storage
from shardmill.core.features import Feature
from shardmill.output_formats.tfrecord.framing import RecordError, frame_payloads
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.runners.output_lock import lock_output
from shardmill.sources.array_source import ArraySource
from tests.beam_pipelines.reference import Example
from tests.fuzzing import TARGETS, load_target
from tests.reference import convert, read_column, write_numbered_rows
from tests.sources.harness import load_samples

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TARGETS)
def test_fuzzer_seeds_pass(tmp_path, name):
    target = load_target(name, tmp_path)
    assert target.seeds
    for seed in target.seeds:
        target(seed)


def encode_field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


SEVEN = encode_field(3, encode_field(1, b"\7"))


@pytest.mark.parametrize("value", [encode_field(2, SEVEN * 2), encode_field(2, SEVEN) * 2])
@pytest.mark.parametrize("count", [1, 20])
def test_fragmented_feature_raises_record_error(value, count):
    payload = encode_field(1, encode_field(1, encode_field(1, b"a") + value))
    assert Example.FromString(payload).features.feature["a"].int64_list.value == [7, 7]
    with pytest.raises(RecordError, match="several pieces"):
        parse_examples(
            frame_payloads([payload] * count), {"a": Feature("int64", (None,), "int64_list")}
        )


@pytest.fixture
def dataset(tmp_path):
    convert(tmp_path / "out", write_numbered_rows(tmp_path, 3), sample="row")
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("marker", "offset", "byte"),
    [(b"PK\5\6", 19, 1), (b"PK\1\2", 10, 99), (b"PK\1\2", 8, 1), (b"PK\1\2", 10, 12)],
    ids=["offset", "unknown method", "encrypted", "bzip2"],
)
def test_damaged_index_error_names_file(dataset, marker, offset, byte):
    content = bytearray((dataset / "index/00000.npz").read_bytes())
    content[content.index(marker) + offset] = byte
    (dataset / "index/00000.npz").write_bytes(content)
    with pytest.raises(sm.ShardmillError, match=r"00000\.npz is damaged"):
        sm.open(dataset)[0]


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "flaot32"},
        {"dtype": "object"},
        {"dtype": "string"},
        {"shape": [-1]},
        {"shape": [10**30]},
    ],
)
def test_invalid_manifest_feature_is_reported(dataset, change):
    manifest = json.loads((dataset / "manifest.json").read_text())
    manifest["features"]["x"] |= change
    (dataset / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sm.ShardmillError, match=r"manifest\.json is damaged.*features\.x"):
        sm.open(dataset)


@pytest.mark.parametrize("change", [("train-0", r"\ud800"), ('"records": 3', '"records": 0')])
def test_invalid_manifest_shard_is_reported(dataset, change):
    manifest = dataset / "manifest.json"
    manifest.write_text(manifest.read_text().replace(*change))
    with pytest.raises(sm.ShardmillError, match=r"manifest\.json is damaged.*shards\.0"):
        sm.open(dataset)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_unfiltered_edge_chunks_are_read(tmp_path, compression):
    """h5py does not expose this HDF5 option."""
    settings, values = h5py.h5p.create(h5py.h5p.DATASET_CREATE), np.arange(10_000)
    settings.set_chunk((3000,))
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        settings.set_shuffle()
        if compression:
            settings.set_deflate(4)
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT64, space, settings)
        file["x"][:] = values
    assert np.array_equal(load_samples(tmp_path / "a.h5", sample="file").column("x"), [values])


@pytest.mark.parametrize("row", [0, 3, 260], ids=["twice", "out of order", "outside"])
def test_invalid_chunk_offset_is_corrupt_data(tmp_path, row):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver="earliest") as file:
        file.create_dataset("x", data=np.ones((4, 5000)), chunks=(1, 5000))
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, content.index(b"TREE\1") + 24 + 40 + 8, row)
    path.write_bytes(content)
    assert load_samples(path, sample="file").reasons() == {"a.h5": "corrupt data"}


@pytest.mark.parametrize("chunks", [4, 40], ids=["one by one", "all at once"])
def test_chunk_past_end_of_file_is_corrupt_data(tmp_path, chunks):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver="earliest") as file:
        file.create_dataset("x", data=np.ones((chunks, 5000)), chunks=(1, 5000), compression="gzip")
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"TREE\1") + 24, len(content) - 1)
    path.write_bytes(content)
    with h5py.File(path) as file, pytest.raises(OSError, match="addr overflow"):
        file["x"][0]
    assert load_samples(path, sample="file").reasons() == {"a.h5": "corrupt data"}


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "maxshape", [(40, 90, 3), *itertools.product([None, 50], [None, 120], [None, 9])], ids=str
)
def test_every_chunk_index_type_is_read(tmp_path, libver, maxshape):
    values = np.arange(40 * 90 * 3).reshape(40, 90, 3)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("x", values.shape, "i8", chunks=(3, 7, 2), maxshape=maxshape)
        dataset[20:], dataset[:20] = values[20:], values[:20]
    assert np.array_equal(load_samples(tmp_path / "a.h5", sample="file").column("x"), [values])


def test_file_truncated_after_listing_fails_the_run(tmp_path, monkeypatch):
    inputs, list_partitions = write_numbered_rows(tmp_path, 3, 3), ArraySource.list_partitions

    def truncate_and_list(self, file, file_range, log):
        if file.key == "run1.h5":
            os.truncate(file.path, 100)
        return list_partitions(self, file, file_range, log)

    monkeypatch.setattr(ArraySource, "list_partitions", truncate_and_list)
    with pytest.raises(sm.ShardmillError, match=r"run1\.h5 changed while"):
        convert(tmp_path / "out", inputs, sample="row", max_invalid="100%")


def test_unlock_deletes_only_own_temporary_files(dataset):
    own_file, foreign_file = dataset / f".{'a' * 32}.part", dataset / ".download.part"
    own_file.touch()
    foreign_file.touch()
    with lock_output(str(dataset)):
        pass
    assert (own_file.exists(), foreign_file.exists()) == (False, True)


def test_cleanup_error_releases_lock(tmp_path, monkeypatch):
    def raise_os_error(path):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(storage, "delete_file", raise_os_error)
    for _ in range(2):
        with pytest.raises(KeyError), lock_output(str(tmp_path)):
            raise KeyError


def test_directories_are_synced_before_journal_and_manifest(tmp_path, monkeypatch):
    """A power cut loses a rename into a directory that was not synced since."""
    unsynced, replace, sync_directory = set(), os.replace, storage.sync_directory
    pending = {}

    def record_rename(source, target):
        pending[re.sub("-[0-9a-f]{32}", "", os.path.basename(target))] = {
            re.sub(r".*/runs/\w+/|/[0-9a-f]{32}$", "", directory) for directory in unsynced
        }
        unsynced.add(os.path.dirname(target))
        replace(source, target)

    def record_sync(directory):
        unsynced.discard(os.path.normpath(directory))
        sync_directory(directory)

    monkeypatch.setattr(os, "replace", record_rename)
    monkeypatch.setattr(storage, "sync_directory", record_sync)
    convert(tmp_path / "out", write_numbered_rows(tmp_path, 3), sample="row")
    # Only checkpoints, which neither the journal nor the manifest refers to.
    assert pending["swap.json"] == pending["manifest.json"] == {"written", "inventory"}
    assert read_column(tmp_path / "out", "id").tolist() == [0, 1, 2]
