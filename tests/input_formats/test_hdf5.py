import errno
import gc
import os

import h5py
import numpy as np
import pytest

from shardmill import storage
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.storage.local import LocalRanges, LocalStore
from tests.sources.harness import load_samples, partition_inputs, read_samples, write_hdf5

X = np.arange(12.0).reshape(4, 3)


def test_links_are_followed_but_never_duplicate_data(tmp_path):
    write_hdf5(tmp_path / "other.h5", {"g/y": X + 1, "g/alias": h5py.SoftLink("y")})
    path = write_hdf5(
        tmp_path / "a.h5",
        {"x": X, "again": h5py.SoftLink("/x"), "far": h5py.ExternalLink("other.h5", "/g/alias")},
    )
    result = load_samples(path, sample="file")
    assert list(result.source.features) == ["far", "x"]
    np.testing.assert_array_equal(result.column("far"), [X + 1])
    assert any("again" in note for note in result.notes)
    np.testing.assert_array_equal(
        load_samples(path, sample="file", features="again").column("again"), [X]
    )


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/x")])
def test_dangling_link_fails_only_if_selected(tmp_path, link):
    path = write_hdf5(tmp_path / "a.h5", {"x": X, "bad": link})
    assert len(load_samples(path, sample="row").samples) == 4
    reason, detail = load_samples(path, sample="file", features="x,bad").rejected["a.h5"]
    assert reason == "dangling link"
    assert "'bad'" in detail
    assert "gone" in detail


def test_link_cycles_terminate(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"g/x": X, "a": h5py.SoftLink("b"), "b": h5py.SoftLink("a")}
    )
    with h5py.File(path, "a") as file:
        file["g/itself"] = file["g"]
        file["g/up"] = h5py.SoftLink("/")
    assert list(load_samples(path, sample="file").source.features) == ["g/x"]
    assert load_samples(path, sample="file", features="a").reasons() == {"a.h5": "too deep"}


def test_tree_beyond_max_depth_is_rejected(tmp_path):
    result = load_samples(write_hdf5(tmp_path / "a.h5", {"g/" * 200 + "x": X}), sample="file")
    assert result.reasons() == {"a.h5": "too deep"}


def test_virtual_dataset_requires_all_sources(tmp_path):
    layout = h5py.VirtualLayout((8, 3), "f8")
    for index in range(2):
        write_hdf5(tmp_path / f"{index}.h5", {"x": X + index})
        layout[4 * index : 4 * index + 4] = h5py.VirtualSource(f"{index}.h5", "x", (4, 3))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(
        load_samples(tmp_path / "all.h5", sample="row").column("x"), [*X, *(X + 1)]
    )
    (tmp_path / "1.h5").unlink()
    result = load_samples(tmp_path / "all.h5", sample="row")
    assert not result.samples
    assert "1.h5" in result.rejected["all.h5[0]"][1]


def test_external_storage_outside_file_directory_is_rejected(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "secret").write_bytes(b"password")
    (tmp_path / "data/raw").write_bytes(b"abcdefgh")
    with h5py.File(tmp_path / "data/a.h5", "w") as file:
        file.create_dataset("near", (8,), "u1", external=[("raw", 0, 8)])
        file.create_dataset("far", (8,), "u1", external=[("../secret", 0, 8)])
    near = load_samples(tmp_path / "data/a.h5", sample="file", features="near")
    assert near.column("near")[0].tobytes() == b"abcdefgh"
    assert not load_samples(tmp_path / "data/a.h5", sample="file", features="far").samples


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_corrupt_chunk_rejects_only_its_rows(tmp_path, options):
    values = np.random.default_rng(0).random((100, 100))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=values, chunks=(10, 50), **options)
        file["y"] = np.arange(100)
        offset = x.id.get_chunk_info_by_coord((30, 50)).byte_offset
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(offset + 100)
        file.write(b"damage")
    result = load_samples(tmp_path / "a.h5")
    assert result.reasons() == {f"a.h5[{row}]": "corrupt data" for row in range(30, 40)}
    assert result.column("y") == [*range(30), *range(40, 100)]
    np.testing.assert_array_equal(result.column("x"), values[result.column("y")])


def test_corrupt_metadata_rejects_file_without_crash(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"g/x": X, "y": np.arange(4)})
    valid_path = write_hdf5(tmp_path / "good.h5", {"g/x": X, "y": np.arange(4)})
    data = path.read_bytes()
    offsets = [data.index(signature) for signature in (b"TREE", b"HEAP", b"SNOD")]
    for corrupt_data in [
        b"",
        data[:600],
        *(data[:offset] + b"????" + data[offset + 4 :] for offset in offsets),
    ]:
        path.write_bytes(corrupt_data)
        result = load_samples([path, valid_path], sample="file")
        assert list(result.samples) == ["good.h5"]
        assert result.reasons()["a.h5"] in ("unreadable file", "corrupt data")


def test_error_names_unsupported_related_format(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"\x0e\x03\x13\x01" + bytes(100))
    with pytest.raises(ShardmillError, match=r"a\.nc: it is an HDF4 file"):
        load_samples(tmp_path / "a.nc")


def test_io_error_propagates(tmp_path, monkeypatch):
    result = partition_inputs(
        write_hdf5(tmp_path / "a.h5", {"x": np.zeros((10, 1000))}), sample="row"
    )
    original = LocalRanges.read_at

    def raise_io_error(self, offset, size):
        if size > 8:
            raise OSError(errno.EIO, "Input/output error")
        return original(self, offset, size)

    monkeypatch.setattr(LocalRanges, "read_at", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        read_samples(result, result.partitions[0], np.arange(10))


@pytest.fixture
def simulate_remote_store(monkeypatch):
    """Makes local files look like those of an object store."""
    monkeypatch.setattr(storage, "is_remote", lambda path: path.startswith("/"))
    monkeypatch.setattr(storage, "_get_store", lambda path: LocalStore())
    monkeypatch.setattr(storage, "join_path", os.path.join)


def test_remote_files_are_read_through_storage(tmp_path, simulate_remote_store):
    write_hdf5(tmp_path / "other.h5", {"y": X})
    path = write_hdf5(
        tmp_path / "a.h5",
        {"x": X, "s": ["a", "", "c", "d"], "y": h5py.ExternalLink("other.h5", "y")},
    )
    result = load_samples(path, sample="row")
    np.testing.assert_array_equal(result.column("x"), result.column("y"))
    assert result.column("s") == [b"a", b"", b"c", b"d"]


@pytest.mark.parametrize("successful_read_count", range(6))
def test_remote_store_error_propagates(
    tmp_path, simulate_remote_store, monkeypatch, successful_read_count
):
    result = partition_inputs(
        write_hdf5(tmp_path / "a.h5", {"g/x": X.astype(">f8")}), sample="row"
    )  # Not by address.
    remaining_reads = iter(range(successful_read_count))

    class FailingStream(storage.Stream):
        def readinto(self, buffer):
            if next(remaining_reads, None) is None:
                raise OSError("503 Service Unavailable")
            return super().readinto(buffer)

    monkeypatch.setattr(storage, "Stream", FailingStream)
    with pytest.raises(OSError, match="503"):
        read_samples(result, result.partitions[0], np.arange(1))


def test_hdf5_handles_are_released_after_each_call(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"g/x": X, "g/t": np.zeros(4, "i4,f4"), "bad": h5py.SoftLink("/no")}
    )
    gc.collect()
    gc.disable()
    try:
        initial_count = h5py.h5f.get_obj_count(
            types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
        )
        load_samples(path, sample="row")
        load_samples(path, sample="file", features={"x": "g/x", "y": "g/nothing"})
        assert (
            h5py.h5f.get_obj_count(
                types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
            )
            == initial_count
        )
    finally:
        gc.enable()


def test_file_already_open_in_h5py_is_readable(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"x": X})):
        assert len(load_samples(tmp_path / "a.h5", sample="row").samples) == 4


def test_file_modified_after_partitioning_is_rejected(tmp_path):
    result = partition_inputs(
        write_hdf5(tmp_path / "a.h5", {"x": X.astype(">f8")}), sample="row"
    )  # Not by address.
    write_hdf5(tmp_path / "a.h5", {"x": X.astype("f4")})
    with pytest.raises(Invalid, match="has changed"):
        read_samples(result, result.partitions[0], np.arange(1))


def test_non_utf8_name_is_escaped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[b"caf\xe9"] = 1
    assert load_samples(tmp_path / "a.h5", sample="file").column(r"caf\xe9") == [1]
