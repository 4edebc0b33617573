import h5py
import numpy as np

from shardmill.engine.serialization import deserialize_data, serialize_data
from tests.sources.harness import load_samples, partition_inputs, read_samples, write_hdf5


def test_small_contiguous_samples_are_read_without_hdf5(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        for n in range(20):
            file.update({f"{n}/x": np.full((2, 3), n, "f4"), f"{n}/y": n, f"{n}/s": str(n)})
    result = partition_inputs(tmp_path / "a.h5", sample="group")
    (partition,) = deserialize_data(serialize_data(result.partitions))
    assert read_samples(result, partition, np.array([1, 12])).column("s") == [b"1", b"12"]
    monkeypatch.delattr("shardmill.sources.opened_input.open_input")
    read_samples(result, partition, np.array([1, 12]), ["y", "x"])
    np.testing.assert_equal(result.samples["a.h5:12"], {"x": np.full((2, 3), 12), "y": 12})


def test_samples_beyond_end_of_file_are_rejected(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {f"{n}/x": np.full(3000, n) for n in range(3)})
    result = partition_inputs(path, sample="group")
    path.write_bytes(path.read_bytes()[:-10_000])
    read_samples(result, result.partitions[0], np.arange(3))
    assert result.reasons() == {f"a.h5:{n}": "unreadable file" for n in range(3)}
    assert not result.samples


def test_group_with_different_layout_bypasses_cache(tmp_path):
    write_hdf5(tmp_path / "other.h5", {"pad": np.zeros(99), "x": [60, 60]})
    irregular = {
        "2/x": np.array([2, 2], ">i8"),
        "4/x": [4, 4, 4],
        "6/x": h5py.ExternalLink("other.h5", "x"),
        "8/extra": 1,
        "10/x@add_offset": 0.5,
        "12/y": 1,
    }
    regular = {f"{n}/x": [n, n] for n in range(20) if n != 12}
    result = load_samples(
        write_hdf5(tmp_path / "a.h5", regular | irregular), sample="group", features="x"
    )
    expected = [[n, n] for n in range(20) if n != 12]
    expected[4], expected[6], expected[10] = [4, 4, 4], [60, 60], [10.5, 10.5]
    assert [x.tolist() for x in result.column("x")] == expected
    assert result.reasons() == {"a.h5:12": "missing key"}
    assert result.notes == {"left out 'extra'": 1}
