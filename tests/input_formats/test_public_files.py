"""Real files, against the shapes, dtypes and sums that their formats' own libraries give."""

import json

import numpy as np
import pytest
import scipy.io

from shardmill.cli.commands.inspect import main
from tests.input_formats.reading import convert_samples

FILE, ROWS = {"sample": "file"}, {"sample": "row"}
CASES = [
    ("audio/libri_reverb_float.wav", {}, {"audio": ((1, 256640, 1), "float32", 16.36740917)}),
    (
        "audio/librispeech_2412-153948-0000.flac",
        {},
        {"audio": ((1, 186560, 1), "int16", -462656), "sample_rate": ((1,), "int64", 16000)},
    ),
    ("audio/ljspeech_LJ002-0020.wav", {}, {"audio": ((1, 33949, 1), "int16", 3451)}),
    ("dicom/ct_small_rescale.dcm", {}, {"image": ((1, 128, 128), "float64", -1950906)}),
    (
        "dicom/ct_small_rescale.dcm",
        {"decode": False},
        {"image": ((1, 128, 128), "int16", 14826310)},
    ),
    ("dicom/mr_small_jpeg2000.dcm", {}, {"image": ((1, 64, 64), "int16", 2125338)}),
    (
        "hdf5/anndata_v078.h5ad",
        ROWS | {"features": "X,obs/obs_cat"},
        {"X": ((30, 20), "float32", 302)},
    ),
    (
        "hdf5/tenx_v3_filtered_matrix.h5",
        ROWS | {"features": "matrix/X,matrix/barcodes"},
        {"matrix/X": ((1107, 507), "int32", 41549)},
    ),
    (
        "images/flower_lossy.webp",
        {"decode": True},
        {"image": ((1, 360, 480, 3), "uint8", 59755462)},
    ),
    ("images/palette8.bmp", {"image_mode": "rgb"}, {"image": ((1, 64, 127, 3), "uint8", 2899835)}),
    ("images/palette8.bmp", {"image_mode": "index"}, {"image": ((1, 64, 127, 1), "uint8", 959360)}),
    ("images/transparent.webp", {"decode": True}, {"image": ((1, 150, 200, 4), "uint8", 4840193)}),
    (
        "matlab5/burgers_shock.mat",
        {"axis": 1, "features": "t,usol"},
        {"t": ((100, 1), "float64", 49.5), "usol": ((100, 256), "float64", 1.653432946e-11)},
    ),
    ("matlab5/stanford_dogs_file_list.mat", ROWS, {"labels": ((20580, 1), "float64", 1225051)}),
    (
        "matlab5/stanford_dogs_file_list.mat",
        FILE | {"decode": False},
        {"labels": ((1, 20580, 1), "uint8", 1225051)},
    ),
    (
        "matlab5/svhn_train_32x32.mat",
        {"axis": -1},
        {"y": ((3, 1), "int64", 23), "X": ((3, 32, 32, 3), "uint8", 1177933)},
    ),
    ("matlab73/sparse.mat", FILE, {"sparse_random": ((1, 3, 3), "float64", 24)}),
    ("netcdf3/bears_char_arrays.nc", FILE, {"order": ((1, 2, 3), "int16", 21)}),
    (
        "netcdf3/era_wind_packed.nc",
        ROWS | {"features": "u,v,time"},
        {
            "u": ((10, 2, 9, 9), "float64", 15344.89924),
            "v": ((10, 2, 9, 9), "float64", -2213.482728),
        },
    ),
    ("nifti/example4d.nii.gz", {}, {"image": ((1, 128, 96, 24, 2), "int16", 101985356)}),
    ("nifti/example4d.nii.gz", {"axis": -1}, {"image": ((2, 128, 96, 24), "int16", 101985356)}),
    ("nifti/functional_scaled.nii", {}, {"image": ((1, 17, 21, 3, 20), "float64", 77913290.36)}),
    (
        "nifti/functional_scaled.nii",
        {"axis": -1, "decode": False},
        {"image": ((20, 17, 21, 3), "int16", 152439152)},
    ),
    (
        "tiff/modis_cloud_mask_geotiff.tif",
        {"tile": "600,600"},
        {"image": ((16, 600, 600), "int16", 746367)},
    ),
    ("tiff/multi_channel_z_series.ome.tif", {}, {"image": ((1, 3, 5, 167, 439), "int8", 51894749)}),
    ("tiff/uint16_bigendian_deflate.tif", {}, {"image": ((1, 64, 64), "uint16", 1573327)}),
    (
        "zarr/anndata_v078.zarr.zip",
        FILE,
        {
            "raw/varm/array": ((1, 40, 50), "float64", 1009.932458),
            "obsm/array": ((1, 30, 50), "float64", 727.0482948),
        },
    ),
    ("zarr/ome_image_02.zarr", FILE, {"0": ((1, 200, 200), "float64", 20090445.57)}),
    ("zarr/ome_image_02.zarr", {"tile": "50,50"}, {"0": ((16, 50, 50), "float64", 20090445.57)}),
    ("zarr/v3_sharded.zarr", ROWS, {"array": ((8, 8), "uint16", 2016)}),
]
OTHER_FILES = ["images/animated.gif", "netcdf3/crm032.nc"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "keys", "expected"), CASES, ids=[case[0] for case in CASES])
def test_file_converts_to_reference_values(samples, name, keys, expected):
    columns = convert_samples(samples / name, **keys)
    for feature, (shape, dtype, total) in expected.items():
        values = np.stack(columns[feature])
        assert (values.shape, values.dtype.name) == (shape, dtype)
        assert values.sum(dtype=np.float64) == pytest.approx(total, rel=1e-9, abs=1e-11)


@pytest.mark.slow
def test_animation_has_all_frames(samples):
    (frames,) = convert_samples(samples / "images/animated.gif", image_mode="rgb")["image"]
    assert (frames.shape, frames[0].sum()) == ((42, 245, 245, 3), 21691814)


@pytest.mark.slow
def test_default_fill_values_are_missing(samples):
    columns = convert_samples(samples / "netcdf3/crm032.nc", features="latitude,longitude", **FILE)
    assert [np.isnan(values).sum() for (values,) in columns.values()] == [10855, 10855]


@pytest.mark.slow
def test_cell_array_of_strings_is_a_column(samples):
    path = samples / "matlab5/stanford_dogs_file_list.mat"
    (names,) = convert_samples(path, **FILE)["file_list"]
    expected = [cell.item().encode() for cell in scipy.io.loadmat(path)["file_list"].flat]
    assert (names.shape, names.ravel().tolist()) == ((20580, 1), expected)


@pytest.mark.parametrize("name", sorted({case[0] for case in CASES} | {*OTHER_FILES}))
def test_inspect_describes_file(samples, name, capsys):
    assert main(["--json", str(samples / name)]) == 0
    output = capsys.readouterr().out
    assert json.loads(output)["kind"] == "source"
    assert '"shape"' in output
    assert '"problem"' not in output
