"""Single-file NIfTI-1 and NIfTI-2. nibabel parses the header, and values are read by range."""

import logging
import math

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from shardmill.core.features import Array
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.deflated import GZIP_SIGNATURE, DeflatedStream, describe_deflated_array
from shardmill.input_formats.libraries import translate_errors
from shardmill.input_formats.raw_arrays import describe_contiguous_array
from shardmill.input_formats.trees import InputHandle, SingleArrayTree

_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)


def open_nifti(handle: InputHandle) -> SingleArrayTree:
    file = handle.content
    prefix, stream = file.read_at(0, Nifti2Header.sizeof_hdr), None
    if prefix.startswith(GZIP_SIGNATURE):
        stream = DeflatedStream(file, 0, file.size, is_gzip=True)
        prefix = stream.read_prefix(Nifti2Header.sizeof_hdr)
    with translate_errors("the NIfTI header"):
        header = _parse_header(prefix)
        shape = tuple(map(int, header.get_data_shape()))[::-1]  # It is stored in Fortran order.
        dtype, (slope, intercept) = header.get_data_dtype(), header.get_slope_inter()
        offset = header.get_data_offset() or header.single_vox_offset
        if not shape or min(shape) < 0 or not math.prod(shape) * dtype.itemsize:
            raise ValueError(f"it gives the shape {shape[::-1]} and the dtype {dtype}")
    if stream:
        array = describe_deflated_array(stream, offset, shape, dtype, handle.cleanup)
    else:
        array = describe_contiguous_array(file, offset, shape, dtype)
    array = array.reverse_axes()
    if handle.decode is not False and slope and (slope, intercept) != (1, 0) and not dtype.names:
        scaled_dtype = np.result_type(dtype, np.float64)

        def scale_values(values: Array) -> Array:
            result = np.multiply(values, slope, dtype=scaled_dtype)
            result += intercept
            return np.asarray(result)

        array = array.map_values(scaled_dtype, scale_values)
    attributes = {
        "spacing": lambda: np.array(header.get_zooms(), np.float64),
        "affine": translate_errors("the NIfTI affine")(header.get_best_affine),
    }
    return SingleArrayTree(handle, array, attributes)


def _parse_header(prefix: bytes) -> Nifti1Header:
    for header_class in (Nifti1Header, Nifti2Header):
        block = prefix[: header_class.sizeof_hdr]
        if len(block) == header_class.sizeof_hdr:
            header = header_class(block, check=False)
            if header["magic"] == header_class.single_magic:
                header.check_fix(_SILENT_LOGGER)  # The repairs that `nibabel.load` makes.
                return header
    raise create_unreadable_error("it does not start with a complete NIfTI-1 or NIfTI-2 header.")
