import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sources.harness import load_samples, write_hdf5


@given(data=st.data())
def test_packing_equals_netcdf4(tmp_path, data):
    netcdf = pytest.importorskip("netCDF4")
    dtype = np.dtype(data.draw(st.sampled_from(["i1", "i2", "u1", "i4", "f4"])))
    float_type = data.draw(st.sampled_from([np.float32, np.float64]))
    optional = {
        "scale_factor": st.just(float_type(0.25)),
        "add_offset": st.just(float_type(-3.5)),
        "missing_value": st.just(dtype.type(9)),
        "valid_range": st.just(np.array([2, 100], dtype)),
        "_Unsigned": st.just("true" if dtype.kind == "i" else "false"),
    }
    attributes = data.draw(st.fixed_dictionaries({}, optional=optional))
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 240)
        variable = file.createVariable("v", dtype, ["n"], fill_value=5, zlib=True)
        variable[:] = np.arange(-120, 120).astype(dtype)
        variable.setncatts(attributes)
    with netcdf.Dataset(tmp_path / "a.nc") as file:
        expected = file["v"][:].astype("f8").filled(np.nan)
    result = load_samples(tmp_path / "a.nc", sample="file")
    np.testing.assert_allclose(result.column("v")[0], expected, rtol=1e-7)
    packed = load_samples(tmp_path / "a.nc", sample="file", decode=False).column("v")[0]
    np.testing.assert_array_equal(packed, np.arange(-120, 120).astype(dtype), strict=True)


def test_scale_factor_is_ignored_outside_netcdf(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.uint8([1, 2]), "x@scale_factor": 4})
    assert load_samples(path, sample="row").column("x") == [1, 2]


def test_matlab_axes_and_dtypes_are_restored(tmp_path):
    matrix = np.arange(6.0).reshape(2, 3)
    stored = {
        "matrix": ("double", matrix.T),
        "flags": ("logical", np.uint8([[1], [0]])),
        "word": ("char", np.uint16([[ord(c)] for c in "né"])),
        "wave": ("single", np.array([[(1, 2)]], [("real", "f4"), ("imag", "f4")])),
        "nothing": ("int16", np.uint64([0, 3])),
    }
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, (matlab_class, values) in stored.items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(matlab_class)
        file["nothing"].attrs["MATLAB_empty"] = 1
    (sample,) = load_samples(tmp_path / "a.mat", sample="file").samples.values()
    assert sample.pop("word") == "né".encode()
    expected = {
        "matrix": matrix,
        "flags": np.array([[True, False]]),
        "wave": np.complex64([[1 + 2j]]),
        "nothing": np.empty((0, 3), "i2"),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(sample[name], values, strict=True)
    rows = load_samples(tmp_path / "a.mat", sample="row", features="matrix")
    np.testing.assert_array_equal(rows.column("matrix"), matrix)
