import struct
import zlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
    create_values,
)

pytestmark = pytest.mark.parametrize("is_compressed", [False, True])

VALUES = create_values((4, 5, 6))


def write_mat(directory, is_compressed, **variables):
    scipy.io.savemat(directory / "a.mat", variables, do_compression=is_compressed)
    return directory / "a.mat"


def test_numeric_regions_have_matlab_axes(tmp_path, is_compressed):
    assert_regions_equal(write_mat(tmp_path, is_compressed, first=1, x=VALUES), "x", VALUES)


@pytest.mark.slow
def test_variables_of_each_class(tmp_path, is_compressed):
    arrays = {
        "logical": np.array([[True, False]]),
        "complex": np.array([[1 + 2j]]),
        "tiny": np.array([[3]], "i1"),
        "empty": np.zeros((0, 3)),
    }
    cell = np.array([[np.ones((1, 2)), "b"], [np.zeros((2, 2), "f4"), "d"]], object)
    names = np.array([["é"], ["long"]], object)
    sparse = scipy.sparse.csc_array([[0, 1.5, 0], [2, 0, 0]])
    others = {"cell": cell, "names": names, "text": "abc", "sparse": sparse, "struct": arrays}
    sample = convert_file(write_mat(tmp_path, is_compressed, **arrays, **others))
    for name, values in arrays.items():
        assert_equal(sample[name], values)
        assert_equal(sample[f"struct/{name}"], values)
    assert_equal(sample["cell/1"], cell[1, 0])
    assert_equal(sample["sparse"], sparse.toarray())
    assert (sample["text"].item(), sample["cell/2"].item()) == (b"abc", b"b")
    assert sample["names"].tolist() == [["é".encode()], [b"long"]]


@pytest.mark.slow
def test_column_vector_joins_rows_of_last_axis(tmp_path, is_compressed):
    labels = np.arange(6).reshape(6, 1)
    columns = convert_samples(write_mat(tmp_path, is_compressed, y=labels, x=VALUES), axis=-1)
    assert_equal(columns["x"], np.moveaxis(VALUES, -1, 0))
    assert_equal(columns["y"], labels)


@pytest.mark.slow
def test_truncated_file_is_invalid(tmp_path, is_compressed):
    path = write_mat(tmp_path, is_compressed, x=VALUES, y=VALUES)
    path.write_bytes(path.read_bytes()[:-20])
    assert_invalid(path, "bytes, but needs")


@pytest.mark.slow
def test_invalid_element_type_is_invalid(tmp_path, is_compressed):
    data = write_mat(tmp_path, False, s={"x": VALUES}).read_bytes()
    header, variable = data[:128], bytearray(data[128:])
    variable[-VALUES.nbytes - 8] = 200
    if is_compressed:
        stream = zlib.compress(variable)
        variable = struct.pack("<II", 15, len(stream)) + stream
    (tmp_path / "a.mat").write_bytes(header + variable)
    assert_invalid(tmp_path / "a.mat", "has the type 200")


def test_logical_sparse_matrix_is_boolean(tmp_path, is_compressed):
    mask = VALUES[0] > 60
    path = write_mat(tmp_path, is_compressed, mask=scipy.sparse.csc_array(mask))
    assert_regions_equal(path, "mask", mask)
