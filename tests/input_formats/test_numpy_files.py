import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from shardmill.core.errors import ShardmillError
from tests.sources.harness import load_samples

NUMERIC_DTYPES = (
    st.one_of(
        hnp.integer_dtypes(),
        hnp.unsigned_integer_dtypes(),
        hnp.floating_dtypes(),
        hnp.boolean_dtypes(),
    )
    | hnp.complex_number_dtypes()
)


@settings(max_examples=80)
@given(
    values=hnp.arrays(
        NUMERIC_DTYPES, hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
    ),
    order=st.sampled_from("CF"),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
    axis=st.integers(0, 3),
)
def test_arrays_round_trip_by_file_and_by_row(tmp_path, values, order, save, axis):
    with open(tmp_path / "a", "wb") as file:
        save(file, np.asarray(values, order=order))
    name = "data" if save is np.save else "arr_0"
    expected = values.astype(values.dtype.newbyteorder("="))
    np.testing.assert_array_equal(
        load_samples(tmp_path / "a", sample="file").column(name)[0], expected, strict=True
    )
    if axis < values.ndim and values.shape[axis]:
        rows = load_samples(tmp_path / "a", sample="row", axis=axis).column(name)
        np.testing.assert_array_equal(np.array(rows), np.moveaxis(expected, axis, 0), strict=True)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_array_is_read_as_table(tmp_path):
    dtype = [("名", "U3"), ("at", "M8[s]"), ("xy", ">f4", 2)]
    np.save(tmp_path / "a.npy", np.array([("é", 5, [1, 2]), ("", 6, [3, 4])], dtype))
    result = load_samples(tmp_path / "a.npy")
    assert result.column("名") == ["é".encode(), b""]
    assert result.column("at") == [5, 6]
    np.testing.assert_array_equal(result.column("xy"), [[1, 2], [3, 4]])


class CreatesFileOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickle_is_never_loaded(tmp_path):
    pickled = np.array([CreatesFileOnLoad(tmp_path / "unpickled")])
    np.savez(tmp_path / "a.npz", x=[1], pickled=pickled)
    np.save(tmp_path / "a.npy", pickled)
    assert any("pickle" in note for note in load_samples(tmp_path / "a.npz", sample="file").notes)
    assert (
        "pickle"
        in load_samples(tmp_path / "a.npz", sample="file", features="pickled").rejected["a.npz"][1]
    )
    assert "pickle" in load_samples(tmp_path / "a.npy", sample="file").rejected["a.npy"][1]
    assert not (tmp_path / "unpickled").exists()


def test_rows_of_truncated_file_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((5, 100)))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    assert (
        list(load_samples(tmp_path / "a.npy", sample="row").reasons().values())
        == ["corrupt data"] * 5
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_bit_flip_is_detected(tmp_path, save):
    save(tmp_path / "a.npz", x=np.random.default_rng(0).random(20_000))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[100_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    assert load_samples(tmp_path / "a.npz", sample="file").reasons() == {"a.npz": "corrupt data"}


@pytest.mark.parametrize("data", [b"\x93NUMPY\x01\x00\x08\x00{'shape'", b"PK\x03\x04 no zip"])
def test_corrupt_header_error_names_file(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ShardmillError, match=r"^a: the (header|zip)"):
        load_samples(tmp_path / "a", sample="file")
