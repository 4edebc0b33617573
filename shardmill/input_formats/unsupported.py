"""Names the format of a file that no registered format reads."""

import re

READER_ADVICE = (
    "Read it with its own library: shardmill.Recipe(reader=function), where function takes a "
    "local path and returns a dict of arrays"
)
_DESCRIPTIONS = {
    rb"\x0e\x03\x13\x01": "an HDF4 file",
    rb"[\0\n\x14\x1e(2]\0\0\0.{8}[\0\1]\0\0\0.\0\0\0[A-Za-z]": "a MATLAB 4 file",
    rb"GRIB": "a GRIB file",
    rb"BUFR": "a BUFR file",
    rb"SIMPLE  =": "a FITS file",
    rb"NRRD000": "an NRRD file",
    rb"ObjectType ?=": "a MetaImage file",
    rb".{208}MAP ": "an MRC file",
    rb"\x5c\x01\0\0|\0\0\x01\x5c|.{4}ni2\0": "the header of an Analyze or two-file NIfTI image",
    rb"ZISRAWFILE": "a Zeiss CZI file",
    rb"\xda\xce\xbe\x0a": "a Nikon ND2 file",
    rb"\x76\x2f\x31\x01": "an OpenEXR image",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "a JPEG 2000 image",
    rb"\0\0\0\x0cJXL |\xff\x0a": "a JPEG XL image",
    rb"P[1-7Ff]\s+[#\dW]": "a Netpbm image",
    rb".{4}ftyp(avi[fs]|hei[cx]|mif1)": "an AVIF or HEIF image",
    rb".{4}ftyp": "an MP4 or QuickTime file",
    rb"RIFF.{4}AVI ": "an AVI video",
    rb"\x1a\x45\xdf\xa3": "a Matroska or WebM video",
    rb"OggS": "an Ogg file",
    rb"ID3[\2-\4]|\xff[\xf2\xf3\xfa\xfb]": "an MP3 file",
    rb"FORM.{4}AIF": "an AIFF file",
    rb"0 {7}|\xffBIOSEMI": "an EDF or BDF recording",
    rb"ARROW1|FEA1": "an Arrow or Feather file",
    rb"Obj\x01": "an Avro file",
    rb"SQLite format 3": "an SQLite database",
    rb"root\0": "a ROOT file",
    rb"ply\r?\n": "a PLY file",
    rb"LASF": "a LAS point cloud",
    rb"#ROSBAG|\x89MCAP": "a ROS bag",
    rb"%%MatrixMarket": "a Matrix Market file",
    rb"\0\0[\x08\x09\x0b-\x0e][\1-\4]\0": "an IDX file",
    rb'.{3}\0{5}\{"': "a safetensors file",
    rb"%PDF-": "a PDF document",
    rb"\x80[\2-\5]": "a Python pickle",
}
_REMEDIES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb"BZh[1-9]1AY": "compressed with bzip2. Unpack it",
    rb"\xfd7zXZ": "compressed with XZ. Unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    rb"7z\xbc\xaf": "a 7-Zip archive. Unpack it",
    rb"Rar!\x1a": "a RAR archive. Unpack it",
}


def describe_known_format(header: bytes) -> str | None:
    """The error detail for a file that starts with `header`, if its format is well known."""
    for pattern, text in (_DESCRIPTIONS | _REMEDIES).items():
        if re.match(pattern, header, re.DOTALL):
            advice = "" if pattern in _REMEDIES else f", which is not built in. {READER_ADVICE}"
            return f"it is {text}{advice}."
    return None


def describe_unknown_format(header: bytes) -> str:
    from shardmill.output_formats.tfrecord.files import detect_compression

    compression = detect_compression(header[:12])
    if compression != "none" and (description := describe_known_format(header)):
        return description
    if compression:
        prefix = f"compressed with {compression.upper()}. Unpack it, unless it is "
        return (
            f"it is {'' if compression == 'none' else prefix}a TFRecord file. Convert those apart "
            "from other formats, and with no layout key but 'features'."
        )
    expected = "expected an HDF5, numpy, image or other known format"
    if not header:
        return f"{expected}, but it is empty."
    return f"{expected}, but it starts with {header[:12]!r}. {READER_ADVICE}."
