"""One DICOM file, as the array that `pydicom.pixels.pixel_array` gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydicom.pixels import get_decoder, iter_pixels, pixel_array

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import LazyArray, Region, get_region_shape
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.dicom.header import Header, read_dataset
from shardmill.input_formats.dicom.jpeg import register_plugin
from shardmill.input_formats.libraries import open_library_stream
from shardmill.input_formats.trees import InputHandle, SingleArrayTree

_SUBJECT = "the DICOM file"
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

register_plugin()


def open_dicom(handle: InputHandle) -> SingleArrayTree:
    return create_tree(handle, handle.content)


def create_tree(handle: InputHandle, file: ByteSource) -> SingleArrayTree:
    is_scaled = handle.decode is not False
    with open_library_stream(file, _SUBJECT) as stream:
        header = Header(read_dataset(stream, with_pixels=False))
        dtype, is_multiframe = header.get_dtype(is_scaled), header.frame_count > 1
        positions = [header.get_position(), header.get_position(header.frame_count - 1)]
        positions[1:1] = [None] * min(header.frame_count - 2, file.size)
        attributes = header.list_elements() | header.get_geometry(positions, is_multiframe)

    def read_region(region: Region) -> Array:
        if not is_multiframe:
            (frame,) = iterate_frames(file, range(1), is_scaled)
            return frame[region].astype(dtype, copy=False)
        result, frames = np.empty(get_region_shape(region), dtype), region[0]
        decoded = iterate_frames(file, range(frames.start, frames.stop), is_scaled, header)
        for index, frame in enumerate(decoded):
            result[index] = frame[region[1:]]
        return result

    shape = (header.frame_count,) * is_multiframe + header.frame_shape
    array = LazyArray(shape, dtype, read_region, (1,) * is_multiframe + header.frame_shape)
    array.problem = find_decoder_problem(header.dataset.file_meta.TransferSyntaxUID)
    return SingleArrayTree(handle, array, attributes)


def iterate_frames(
    file: ByteSource, indices: range, is_scaled: bool, header: Header | None = None
) -> Iterator[Array]:
    """With the `header` of a multi-frame file, only the frames at `indices` are fetched."""
    with open_library_stream(file, _SUBJECT) as stream:
        frames: Iterator[Array]
        if header and header.dataset.preamble and not _is_deflated(header):
            # Without indices, pydicom finds compressed frames in one pass.
            frames = iter_pixels(stream, indices=indices if indices.start else None)
        else:
            dataset = read_dataset(stream, with_pixels=True)
            if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
                raise ValueError("it ends before its pixel data does")
            header, frames = Header(dataset), (pixel_array(dataset, index=i) for i in indices)
        for index in indices:
            if (frame := next(frames, None)) is None:
                raise ValueError(f"it ends before frame {index:,} of {header.frame_count:,}")
            frame = frame.reshape(header.frame_shape)
            yield header.scale_frame(frame, index) if is_scaled else frame


def _is_deflated(header: Header) -> bool:
    transfer_syntax = header.dataset.file_meta.TransferSyntaxUID
    return bool(transfer_syntax.is_transfer_syntax and transfer_syntax.is_deflated)


def find_decoder_problem(transfer_syntax: Any) -> Invalid | None:
    try:
        get_decoder(transfer_syntax)
    except NotImplementedError:
        detail = f"pydicom has no decoder for the transfer syntax '{transfer_syntax}'."
        return Invalid(RejectionReason.UNAVAILABLE_FILTER, detail)
    return None
