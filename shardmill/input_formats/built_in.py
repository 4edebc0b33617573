"""The built-in formats. Of several that match a file equally well, the first is chosen."""

import contextlib
import re
import zlib
from functools import partial

from shardmill.input_formats.base import HDF5_SIGNATURE, PNG_SIGNATURE
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.spec import FormatSpec
from shardmill.input_formats.trees import HEADER_BYTES

ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
UNMARKED_DIRECTORY_FORMAT = "dicom_series"

_ZIP_SIGNATURE = b"PK\x03\x04"
_NIFTI_PATTERN = rb".{344}n\+1\0|.{4}n\+2\0\r\n"
_SEARCHED_ZIP_BYTES = 64 << 10


def _has_hdf5_user_block(file: ByteSource) -> bool:
    """The size of a user block, which precedes the signature, is a power of two."""
    offsets = (1 << power for power in range(9, 25) if 1 << power < file.size)
    return any(file.read_at(offset, len(HDF5_SIGNATURE)) == HDF5_SIGNATURE for offset in offsets)


def _has_zarr_member(file: ByteSource) -> bool:
    """Searches the first members of a zip archive, and the end of its central directory."""
    offsets = (0, max(file.size - _SEARCHED_ZIP_BYTES, 0))
    ends = (file.read_at(offset, _SEARCHED_ZIP_BYTES) for offset in offsets)
    is_zip = file.read_at(0, len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    return is_zip and any(marker.encode() in end for end in ends for marker in ZARR_MARKERS)


def _has_gzipped_nifti_header(file: ByteSource) -> bool:
    with contextlib.suppress(zlib.error):
        inflater = zlib.decompressobj(zlib.MAX_WBITS + 16)
        header = inflater.decompress(file.read_at(0, 4 * HEADER_BYTES), HEADER_BYTES)
        return bool(re.match(_NIFTI_PATTERN, header, re.DOTALL))
    return False


_ImageSpec = partial(FormatSpec, is_image=True)
_TableSpec = partial(FormatSpec, is_table=True)
_ExtraSpec = partial(FormatSpec, extra="formats")
_ExtraImageSpec = partial(_ExtraSpec, media_feature="image")

BUILT_IN_FORMATS = {
    "hdf5": FormatSpec(
        "HDF5",
        f"{__package__}.hdf5.file:open_hdf5",
        (HDF5_SIGNATURE,),
        (".h5", ".hdf5", ".h5ad"),
        find_signature=_has_hdf5_user_block,
    ),
    "npy": FormatSpec(".npy", f"{__package__}.numpy:open_npy", (b"\x93NUMPY",), (".npy",)),
    "npz": FormatSpec(
        ".npz",
        f"{__package__}.numpy:NpzFile",
        (_ZIP_SIGNATURE,),
        (".npz",),
        has_weak_signature=True,
    ),
    "png": _ImageSpec("PNG", f"{__package__}.image.file:open_png", (PNG_SIGNATURE,), (".png",)),
    "jpeg": _ImageSpec(
        "JPEG",
        f"{__package__}.image.file:open_jpeg",
        (b"\xff\xd8\xff",),
        (".jpg", ".jpeg"),
        has_weak_signature=True,
    ),
    "bmp": _ImageSpec(
        "BMP",
        f"{__package__}.image.frames:open_bmp",
        (b"BM",),
        (".bmp",),
        header_pattern=rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    ),
    "gif": _ImageSpec(
        "GIF", f"{__package__}.image.frames:open_gif", (b"GIF87a", b"GIF89a"), (".gif",)
    ),
    "webp": _ImageSpec(
        "WebP",
        f"{__package__}.image.frames:open_webp",
        (b"RIFF",),
        (".webp",),
        header_pattern=rb"RIFF.{4}WEBP",
    ),
    "netcdf3": FormatSpec(
        "netCDF-3",
        f"{__package__}.netcdf3:NetcdfFile",
        (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
        (".nc",),
    ),
    "matlab5": _ExtraSpec(
        "MATLAB 5",
        f"{__package__}.matlab5:MatFile",
        (b"MATLAB",),
        (".mat",),
        header_pattern=rb"[^\0]{4}.{120}(\0\x01IM|\x01\0MI)",
    ),
    "zarr": _ExtraSpec(
        "Zarr",
        f"{__package__}.zarr.file:open_zarr",
        (_ZIP_SIGNATURE,),
        (".zarr", ".zarr.zip", ".ozx"),
        ZARR_MARKERS,
        _has_zarr_member,
    ),
    # A DICOM preamble may be a TIFF header. A file with no preamble is identified by its suffix.
    "dicom": _ExtraImageSpec(
        "DICOM",
        f"{__package__}.dicom.file:open_dicom",
        suffixes=(".dcm", ".dicom", ".ima"),
        header_pattern=rb".{128}DICM",
    ),
    UNMARKED_DIRECTORY_FORMAT: _ExtraImageSpec(
        "DICOM series", f"{__package__}.dicom.series:open_series", has_weak_signature=True
    ),
    "tiff": _ExtraImageSpec(
        "TIFF",
        f"{__package__}.tiff:TiffTree",
        (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
        (".tif", ".tiff"),
    ),
    "nifti": _ExtraImageSpec(
        "NIfTI",
        f"{__package__}.nifti:open_nifti",
        suffixes=(".nii", ".nii.gz"),
        find_signature=_has_gzipped_nifti_header,
        header_pattern=_NIFTI_PATTERN,
    ),
    "wav": _ExtraSpec(
        "WAV",
        f"{__package__}.audio:open_audio",
        (b"RIFF", b"RIFX", b"RF64"),
        (".wav",),
        header_pattern=rb"(RIF[FX]|RF64).{4}WAVE|NIST_1A",
        media_feature="audio",
    ),
    # An ID3 tag may precede the signature, and then the suffix identifies the file.
    "flac": _ExtraSpec(
        "FLAC",
        f"{__package__}.audio:open_audio",
        suffixes=(".flac",),
        header_pattern=rb"fLaC",
        media_feature="audio",
    ),
    "parquet": _TableSpec(
        "Parquet",
        f"{__package__}.tables.parquet:open_parquet",
        suffixes=(".parquet", ".pq", ".parquet.gz"),
        header_pattern=rb"PAR1\x15",
    ),
    "csv": _TableSpec(
        "CSV",
        f"{__package__}.tables.delimited:open_delimited",
        suffixes=(".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    ),
    "jsonl": _TableSpec(
        "JSON Lines",
        f"{__package__}.tables.jsonl:open_jsonl",
        suffixes=(".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"),
    ),
}
