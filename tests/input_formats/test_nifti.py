import gzip

import nibabel
import numpy as np
import pytest

from shardmill.core.tuning import TUNING
from shardmill.input_formats.deflated import DeflatedStream
from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
    create_values,
)

VALUES = create_values((6, 7, 8, 9), "int16")
AFFINE = np.array([[0, -2, 0, 9], [3, 0, 0, 8], [0, 0, 4, 7], [0, 0, 0, 1.0]])


def write_nifti(path):
    nibabel.Nifti1Image(VALUES, AFFINE).to_filename(path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_scaled_regions_match_nibabel(tmp_path, image_class, byte_order, name):
    header = image_class.header_class(endianness=byte_order)
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"an extension"))
    image_class(VALUES / 7, AFFINE, header, dtype="int16").to_filename(tmp_path / name)
    expected = nibabel.load(tmp_path / name).get_fdata()
    assert_regions_equal((tmp_path / name).rename(tmp_path / "no_suffix"), "", expected)


@pytest.mark.slow
def test_geometry_is_in_attributes(tmp_path):
    sample = convert_file(write_nifti(tmp_path / "a.nii"), attrs="affine,spacing")
    assert_equal(sample["image"], VALUES)
    assert_equal(sample["affine"], AFFINE)
    assert sample["spacing"].tolist() == [3, 2, 4, 1]


def test_gzip_members_are_concatenated(tmp_path):
    data = write_nifti(tmp_path / "a.nii").read_bytes()
    members = gzip.compress(data[:999]) + gzip.compress(data[999:]) + b"\0" * 9
    (tmp_path / "a.nii.gz").write_bytes(members)
    assert_regions_equal(tmp_path / "a.nii.gz", "", VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"axis": -1}, {"tile": "2,7,4"}])
def test_large_file_is_inflated_once(tmp_path, monkeypatch, keys):
    for name in (
        "partition_bytes",
        "chunk_cache_bytes",
        "inflate_buffer_bytes",
        "max_assembled_bytes",
    ):
        monkeypatch.setattr(TUNING, name, 700)
    calls, iterate_bytes = [], DeflatedStream.iterate_bytes
    monkeypatch.setattr(
        DeflatedStream, "iterate_bytes", lambda s: calls.append(1) or iterate_bytes(s)
    )
    samples = convert_samples(write_nifti(tmp_path / "a.nii.gz"), **keys)["image"]
    assert (np.sum(samples), len(calls)) == (VALUES.sum(), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("a.nii", -1, "bytes, but needs"),
        ("a.nii", 100, "complete NIfTI-1 or NIfTI-2 header"),
        ("a.nii.gz", -3, "compressed data is truncated"),
    ],
)
def test_truncated_file_is_invalid(tmp_path, name, size, message):
    path = write_nifti(tmp_path / name)
    path.write_bytes(path.read_bytes()[:size])
    assert_invalid(path, message)


@pytest.mark.slow
def test_checksum_is_verified(tmp_path):
    data = bytearray(write_nifti(path := tmp_path / "a.nii.gz").read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    assert_invalid(path, "compressed data is damaged")
