import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

from shardmill.core.tuning import TUNING
from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_samples,
    create_values,
    open_tree,
)
from tests.reference import convert

DENSE = create_values((9, 13), "float32")
DENSE[DENSE > 40] = DENSE[4] = 0


def write_anndata(path, encoding="csr", **components):
    matrix = scipy.sparse.coo_array(DENSE).asformat(encoding)
    root = zarr.create_group(path) if path.suffix == ".zarr" else h5py.File(path, "w")
    create = root.create_array if path.suffix == ".zarr" else root.create_dataset
    for name in ("data", "indices", "indptr"):
        create(f"X/{name}", data=components.get(name, getattr(matrix, name)))
    root["X"].attrs.update({"encoding-type": f"{encoding}_matrix", "shape": DENSE.shape})
    create("obs/kind/codes", data=np.arange(9, dtype="i1") % 2)
    create("obs/kind/categories", data=np.array([10, 20]))
    root["obs/kind"].attrs["encoding-type"] = "categorical"
    getattr(root, "close", lambda: None)()
    return path


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_anndata_matrix_is_dense(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr(TUNING, "chunk_cache_bytes", 256)
    path = write_anndata(tmp_path / name, encoding)
    assert_regions_equal(path, "X", DENSE)
    monkeypatch.setattr(TUNING, "partition_bytes", 100)
    assert_equal(convert_samples(path, sample="row", features="X")["X"], DENSE)
    with open_tree(path) as tree:
        assert tree.get_node("obs/kind/codes").value_type.codes == {"10": 0, "20": 1}


@pytest.mark.slow
def test_components_remain_readable(tmp_path):
    columns = convert_samples(write_anndata(tmp_path / "a.h5ad"), sample="row", features="X/data")
    assert_equal(columns["X/data"], DENSE[DENSE != 0])


@pytest.mark.slow
def test_tenx_rows_are_barcodes(tmp_path):
    matrix = scipy.sparse.csc_array(DENSE.T)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"GRCh38/{name}"] = getattr(matrix, name)
        file["GRCh38/barcodes"] = [f"cell{index}" for index in range(9)]
    columns = convert_samples(tmp_path / "a.h5", sample="row")
    assert sorted(columns) == ["GRCh38/X", "GRCh38/barcodes"]
    assert_equal(columns["GRCh38/X"], DENSE)


def test_matlab_matrix_has_matlab_axes(tmp_path):
    matrix = scipy.sparse.csc_array(DENSE)
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file["s/data"], file["s/ir"] = matrix.data, matrix.indices.astype("u8")
        file["s/jc"] = matrix.indptr.astype("u8")
        file["s"].attrs.update({"MATLAB_class": np.bytes_("double"), "MATLAB_sparse": np.uint64(9)})
    assert_regions_equal(tmp_path / "a.mat", "s", DENSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"indices": np.full(np.count_nonzero(DENSE), 13)}, "an index is not below 13"),
        ({"data": np.ones(3)}, "offsets do not ascend from 0 to 3"),
        ({"indptr": np.arange(4)}, "components do not match its shape"),
    ],
)
def test_inconsistent_matrix_is_invalid(tmp_path, components, message):
    assert_invalid(write_anndata(tmp_path / "a.h5ad", **components), message, features="X")


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_absent_chunk_of_component_is_counted(tmp_path, encoding):
    path = write_anndata(tmp_path / "a.zarr", encoding)
    (path / "X/data/c/0").unlink()
    manifest = convert(tmp_path / "out", str(path), sample="row", features="X")
    assert manifest.notes["an absent chunk of 'X/data' reads as its fill value, 0.0"] == 1
