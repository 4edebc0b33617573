import netCDF4
import numpy as np
import pytest

from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    create_values,
)
from tests.reference import convert, read_column

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def write_weather(path, file_format):
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.title = "weather"
        for name, size in {"time": None, "x": 3, "bounds": 2}.items():
            file.createDimension(name, size)
        time = file.createVariable("time", "i4", ("time",))
        time.setncatts({"units": "days since 2000-01-01", "bounds": "time_bounds"})
        time[:] = range(4)
        file.createVariable("time_bounds", "i4", ("time", "bounds"))[:] = create_values((4, 2))
        wind = file.createVariable("wind", "i2", ("time", "x"), fill_value=-1)
        wind.setncatts({"scale_factor": np.float32(0.5), "add_offset": np.float32(3)})
        wind[:] = np.ma.masked_equal(np.arange(12).reshape(4, 3), 7)
        file.createVariable("letter", "S1", ("time",))[:] = np.array(list("abcd"), "S1")
        file.createVariable("height", "f8", ()).assignValue(2.5)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("file_format", FORMATS)
def test_dataset_equals_that_of_netcdf4(tmp_path, file_format):
    outputs = {}
    for name in (file_format, "NETCDF4"):
        path = write_weather(tmp_path / f"{name}.nc", name)
        outputs[name] = convert(tmp_path / name, str(path), sample="row", attrs="title")
    assert outputs[file_format].features == outputs["NETCDF4"].features
    for feature in outputs["NETCDF4"].features:
        assert_equal(*(read_column(tmp_path / name, feature) for name in outputs))


@pytest.mark.parametrize("row_shape", [(), (3,), (150, 101)])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_record_variable_regions(tmp_path, row_shape, names):
    values = create_values((5, *row_shape), "int16")
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        dimensions = [file.createDimension(f"d{i}", n) for i, n in enumerate([None, *row_shape])]
        for name in names:
            file.createVariable(name, "i2", dimensions)[:] = values
    assert_regions_equal(tmp_path / "a.nc", names[-1], values)


@pytest.mark.slow
def test_streamed_file_has_all_records(tmp_path):
    data = write_weather(path := tmp_path / "a.nc", FORMATS[0]).read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:])
    assert convert_file(path)["time"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "message"), [(-9, "bytes, but needs"), (60, "header cannot be read")]
)
def test_truncated_file_is_invalid(tmp_path, size, message):
    path = write_weather(tmp_path / "a.nc", FORMATS[0])
    path.write_bytes(path.read_bytes()[:size])
    assert_invalid(path, message)
