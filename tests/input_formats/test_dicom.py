from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut

from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
    create_values,
)
from tests.reference import convert

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"
VOLUME = create_values((5, 6, 8))
SERIES = {"sample": "directory"}


def create_dataset(pixels, **elements):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update({"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2", **elements})
    return dataset


def write_series(directory, **elements):
    """A sagittal series whose names and instance numbers are not in slice order."""
    directory.mkdir(parents=True)
    for index, name in enumerate("daebc"):
        geometry = {
            "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
            "ImagePositionPatient": [10 - 2 * index, 20, 30],
            "PixelSpacing": [0.5, 0.25],
            "InstanceNumber": 5 - index,
        }
        rescale = {"RescaleSlope": index + 1, "RescaleIntercept": -1000, "PatientID": "007"}
        dataset = create_dataset(VOLUME[index], **(geometry | rescale | elements))
        dataset.save_as(directory / name, enforce_file_format=True)
    return directory


@pytest.mark.parametrize(
    "name",
    [
        "MR_small_bigendian",
        "MR_small_implicit",
        "MR_small_RLE",
        "J2K_pixelrep_mismatch",
        "SC_rgb_jpeg_dcmtk",
        "SC_rgb_rle_16bit_2frame",
        "SC_ybr_full_422_uncompressed",
        "examples_ybr_color",
        "image_dfl",
        "liver_1frame",
        "rtdose",
    ],
)
def test_regions_match_pydicom(name):
    dataset = pydicom.dcmread(path := PYDICOM_FILES / f"{name}.dcm")
    assert_regions_equal(path, "", apply_modality_lut(dataset.pixel_array, dataset))


def test_jpeg_ls_matches_uncompressed_file():
    expected = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    assert_regions_equal(PYDICOM_FILES / "MR_small_jpeg_ls_lossless.dcm", "", expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_truncated", [False, True])
def test_lossless_jpeg(tmp_path, is_truncated):
    frames = [bytes(imagecodecs.jpeg8_encode(v, lossless=True, bitspersample=16)) for v in VOLUME]
    frames[-1] = frames[-1][: -20 if is_truncated else None]
    dataset = create_dataset(VOLUME, PixelData=encapsulate(frames))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    dataset.save_as(path := tmp_path / "a.dcm", enforce_file_format=True)
    if is_truncated:
        assert_invalid(path, "truncated before its end marker")
    else:
        assert_regions_equal(path, "", VOLUME)


def test_enhanced_file_is_scaled_by_frame(tmp_path):
    groups = [pydicom.Dataset() for _ in VOLUME]
    for slope, group in enumerate(groups, 1):
        group.PixelValueTransformationSequence = [item := pydicom.Dataset()]
        item.RescaleSlope, item.RescaleIntercept = slope, 0
    dataset = create_dataset(VOLUME, PerFrameFunctionalGroupsSequence=groups)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_regions_equal(tmp_path / "a.dcm", "", VOLUME * np.arange(1.0, 6).reshape(5, 1, 1))


@pytest.mark.slow
def test_file_without_preamble_is_read_by_suffix(tmp_path):
    dataset = create_dataset(VOLUME)
    del dataset.file_meta
    dataset.save_as(tmp_path / "a.dcm", implicit_vr=True, little_endian=True)
    assert_equal(convert_file(tmp_path / "a.dcm")["image"], VOLUME)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MR_small", "MR_small_RLE", "MR_small_jp2klossless", "rtdose"])
@pytest.mark.parametrize("kept_fraction", [0.05, 0.8])
def test_truncated_file_is_invalid(tmp_path, name, kept_fraction):
    data = (PYDICOM_FILES / f"{name}.dcm").read_bytes()
    (tmp_path / "a.dcm").write_bytes(data[: int(len(data) * kept_fraction)])
    assert_invalid(tmp_path / "a.dcm", "the DICOM file (cannot be read|has no image)")


@pytest.mark.slow
@pytest.mark.parametrize("glob", ["", "*", "*/*", "*/scan/*", "p1/scan", "p1/scan/*"])
def test_series_is_one_volume_in_slice_order(tmp_path, glob):
    series = write_series(tmp_path / "p1/scan")
    (series / "notes.txt").write_text("notes")
    glob = "**/?" if glob == "*" else glob
    columns = convert_samples(tmp_path / glob, attrs="spacing,affine,PatientID", **SERIES)
    assert_equal(columns["image"], [VOLUME * np.arange(1.0, 6).reshape(5, 1, 1) - 1000])
    assert (columns["spacing"][0].tolist(), columns["PatientID"]) == ([2, 0.5, 0.25], [b"007"])
    assert (columns["affine"][0] @ [4, 2, 4, 1]).tolist() == [2, 21, 29, 1]


@pytest.mark.slow
def test_series_without_positions_is_ordered_by_instance_number(tmp_path):
    series = write_series(tmp_path / "scan", ImagePositionPatient=None)
    assert_equal(convert_file(series, decode=False, **SERIES)["image"], VOLUME[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "a slice is missing between 'a' and 'b'"),
        (lambda path: path.write_bytes(b""), "e: it is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "e: the DICOM file cannot be read"),
        (
            lambda path: path.with_name("f").write_bytes(path.read_bytes()),
            "position does not order",
        ),
        (
            lambda path: create_dataset(VOLUME[0], SeriesInstanceUID="1.3").save_as(
                path, enforce_file_format=True
            ),
            "SeriesInstanceUID differs",
        ),
    ],
)
def test_incomplete_series_is_invalid(tmp_path, damage, message):
    damage(write_series(tmp_path / "scan") / "e")
    assert_invalid(tmp_path / "scan", message, **SERIES)


@pytest.mark.slow
def test_append_adds_new_series(tmp_path):
    write_series(tmp_path / "in/a")
    assert convert(tmp_path / "out", str(tmp_path / "in"), **SERIES).written == 1
    write_series(tmp_path / "in/b")
    assert convert(tmp_path / "out", str(tmp_path / "in"), append=True, **SERIES).written == 2


@pytest.mark.slow
def test_dose_geometry_follows_frame_offsets():
    dataset = pydicom.dcmread(path := PYDICOM_FILES / "rtdose.dcm")
    sample = convert_file(path, attrs="spacing,affine")
    assert_equal(sample["spacing"], [5.0, 10.0, 10.0])
    expected = np.add(dataset.ImagePositionPatient, [0, 0, dataset.GridFrameOffsetVector[14]])
    np.testing.assert_allclose((sample["affine"] @ [14, 0, 0, 1])[:3], expected)
