"""Elements that netCDF marks as missing never become values, nor enter the statistics."""

import netCDF4
import numpy as np
import pytest

import shardmill
from tests.reference import convert, read_column, read_rejections

pytestmark = pytest.mark.slow


def write_variable(path, dtype, values, length=None, fill_value=None, **attributes):
    """Writes the raw `values` to the start of a variable, and returns what netCDF4 reads."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", length or len(values))
        variable = file.createVariable("x", dtype, ["row"], fill_value=fill_value)
        variable[: len(values)] = values
        variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        return file["x"][:].astype(np.float64).filled(np.nan)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {}),
        ("f8", {"missing_value": 2.0}),
        ("i2", {"scale_factor": 0.5}),
        ("u2", {"add_offset": 10.0}),
        ("i4", {"missing_value": np.int32(2)}),
    ],
)
def test_unwritten_elements_are_nan(tmp_path, dtype, attributes):
    expected = write_variable(tmp_path / "a.nc", dtype, [1, 2, 4], length=5, **attributes)
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row", normalize={"x": "none"})

    assert np.isnan(expected[3:]).all()
    np.testing.assert_array_equal(read_column(tmp_path / "out", "x"), expected)
    assert shardmill.open(tmp_path / "out").statistics["x"].mean == pytest.approx(
        np.nanmean(expected)
    )


def test_unwritten_scalar_is_nan(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createVariable("x", "f4")
    convert(tmp_path / "out", tmp_path / "a.nc", sample="file")
    assert np.isnan(read_column(tmp_path / "out", "x")).all()


@pytest.mark.parametrize(("dtype", "fill_value"), [("i8", -(2**63)), ("i8", None), ("i4", None)])
def test_integer_fill_values_are_left_out_of_statistics(tmp_path, dtype, fill_value):
    expected = write_variable(tmp_path / "a.nc", dtype, [1, 2, 6], 4, fill_value)
    steps = [{"rename": {"x": "y"}}]
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row", steps=steps, normalize="y")

    statistics = shardmill.open(tmp_path / "out").statistics["y"]
    assert (statistics.mean, statistics.count, statistics.non_finite) == (3, 3, 1)
    normalized = ((expected - 3) / np.nanstd(expected)).astype(np.float32)
    np.testing.assert_array_equal(read_column(tmp_path / "out", "y"), normalized, strict=True)


def test_unwritten_integers_are_invalid_unless_cast(tmp_path):
    expected = write_variable(tmp_path / "a.nc", "i4", [1, 2, 6], length=4)
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row", max_invalid=1)
    steps = [{"cast": {"x": "float32"}}]
    convert(tmp_path / "cast", tmp_path / "a.nc", sample="row", steps=steps)

    np.testing.assert_array_equal(
        read_column(tmp_path / "out", "x"), np.int32([1, 2, 6]), strict=True
    )
    assert [(r["row"], r["reason"]) for r in read_rejections(tmp_path / "out")] == [
        (3, "missing values")
    ]
    np.testing.assert_array_equal(read_column(tmp_path / "cast", "x"), expected)


def test_all_values_of_plain_bytes_are_data(tmp_path):
    write_variable(tmp_path / "a.nc", "u1", [0, 255])
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row")
    np.testing.assert_array_equal(
        read_column(tmp_path / "out", "x"), np.uint8([0, 255]), strict=True
    )


def test_files_with_different_int64_fill_values_get_one(tmp_path):
    write_variable(tmp_path / "a.nc", "i8", [2**60 + 1], 2, fill_value=-1)
    write_variable(tmp_path / "b.nc", "i8", [5, 700], 3, fill_value=-9, valid_max=np.int64(99))
    manifest = convert(tmp_path / "out", tmp_path / "*.nc", sample="row")

    assert read_column(tmp_path / "out", "x").tolist() == [2**60 + 1, -1, 5, -1, -1]
    assert manifest.recipe["features"]["x"]["fill_value"] == -1


@pytest.mark.parametrize("scale", [0.01, -0.01])
@pytest.mark.parametrize(
    "limits",
    [{"valid_range": np.float32([280, 320])}, {"valid_min": 280.0, "valid_max": 320.0}],
)
def test_float_range_on_packed_integers_is_in_unpacked_values(tmp_path, scale, limits):
    packed = np.int16([-2001, -2000, 0, 2000, 2001])
    packing = {"scale_factor": np.float32(scale), "add_offset": np.float32(300)}
    write_variable(tmp_path / "a.nc", "i2", packed, **packing, **limits)
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row")

    expected = np.where(abs(packed) > 2000, np.nan, packed * scale + 300)
    np.testing.assert_allclose(read_column(tmp_path / "out", "x"), expected, rtol=1e-6)


def test_not_a_time_is_left_out_of_statistics(tmp_path):
    np.save(tmp_path / "a.npy", np.array(["1970-01-03", "NaT", "1970-01-05"], "M8[D]"))
    convert(tmp_path / "out", tmp_path / "a.npy", sample="row", normalize="data")
    np.testing.assert_array_equal(read_column(tmp_path / "out", "data"), [-1, np.nan, 1])


@pytest.mark.parametrize("written_counts", [(4, 2), (2, 4), (4, 0)])
def test_variables_shorter_than_their_unlimited_dimension_are_nan(tmp_path, written_counts):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("level", 3)
        file.createVariable("time", "f8", ["time"])[:] = np.arange(written_counts[0])
        file.createVariable("x", "f4", ["time", "level"])
        for index in range(written_counts[1]):
            file["x"][index] = index
    convert(tmp_path / "out", tmp_path / "a.nc", sample="row", features="time,x")

    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        for name in ("time", "x"):
            expected = file[name][:].filled(np.nan)
            np.testing.assert_array_equal(
                read_column(tmp_path / "out", name), expected, strict=True
            )


def test_data_that_equals_another_files_fill_value_is_invalid(tmp_path):
    write_variable(tmp_path / "a.nc", "i8", [5], 2, fill_value=-1)
    write_variable(tmp_path / "b.nc", "i8", [-1, 7], fill_value=-9)
    convert(tmp_path / "out", tmp_path / "*.nc", sample="row", max_invalid=1)

    assert read_column(tmp_path / "out", "x").tolist() == [5, -1, 7]
    assert [line["source"] for line in read_rejections(tmp_path / "out")] == ["b.nc[0]"]
