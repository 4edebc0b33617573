"""A directory of DICOM slices, as one volume in slice order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill import storage
from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.parallel import map_in_order
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import (
    LazyArray,
    Region,
    Shape,
    create_missing_data_error,
    create_unreadable_error,
    get_region_shape,
)
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.dicom.file import create_tree, iterate_frames
from shardmill.input_formats.dicom.header import Header, read_dataset
from shardmill.input_formats.discovery import is_series_member
from shardmill.input_formats.libraries import open_library_stream, translate_errors, wrap_bytes
from shardmill.input_formats.members import DirectoryMembers
from shardmill.input_formats.registry import identify_format
from shardmill.input_formats.trees import InputHandle, SingleArrayTree

_TOLERANCE = 1e-2
"""For direction cosines, and for positions in millimetres."""
_MAX_CACHED_SLICES = 1 << 14


class _Slice(NamedTuple):
    name: str
    series_uid: str
    shape: Shape
    """With a leading frame axis."""
    dtypes: tuple[np.dtype[Any], ...]
    """Stored and scaled."""
    instance_number: int | None
    position: Array | None
    directions: Array | None


_slice_cache: BoundedCache[FileInfo, list[_Slice]] = BoundedCache(_MAX_CACHED_SLICES, len)


def open_series(handle: InputHandle) -> SingleArrayTree:
    members, is_scaled = DirectoryMembers(handle.info), handle.decode is not False
    thread_count = storage.get_io_profile(handle.info.path).thread_count
    slices = _slice_cache.get_or_compute(handle.info, lambda: _list_slices(members, thread_count))
    first_file = handle.cleanup.enter_context(InputHandle(members.get_info(slices[0].name))).content
    if slices[0].shape[0] > 1:
        return create_tree(handle, first_file)
    dtype = np.result_type(*{item.dtypes[is_scaled] for item in slices})

    def read_slice(item: _Slice) -> Array:
        file = wrap_bytes(members.read_member(item.name))
        try:
            (frame,) = iterate_frames(file, range(1), is_scaled)
        except Invalid as error:
            raise Invalid(error.reason, f"{item.name}: {error.detail}") from None
        return frame

    def read_region(region: Region) -> Array:
        result = np.empty(get_region_shape(region), dtype)
        for index, frame in enumerate(map_in_order(read_slice, slices[region[0]], thread_count)):
            result[index] = frame[region[1:]]
        return result

    array = LazyArray((len(slices), *slices[0].shape[1:]), dtype, read_region, slices[0].shape)
    with open_library_stream(first_file, slices[0].name) as stream:
        header = Header(read_dataset(stream, with_pixels=False))
        geometry = header.get_geometry([item.position for item in slices], has_slice_axis=True)
    gaps = np.zeros(1) if (depths := _get_depths(slices)) is None else np.diff(depths)
    if np.ptp(gaps) > max(_TOLERANCE, 0.05 * gaps.min()):
        array.notes = (Note("a DICOM series has uneven slice gaps, and 'spacing' is their mean"),)
    return SingleArrayTree(handle, array, header.list_elements() | geometry)


def _list_slices(members: DirectoryMembers, thread_count: int) -> list[_Slice]:
    names = sorted(filter(is_series_member, members.names), key=storage.get_natural_sort_key)
    results = map_in_order(lambda name: _read_slice_header(members, name), names, thread_count)
    slices = list(filter(None, results))
    if not slices:
        raise create_unreadable_error(
            "it is a directory with no DICOM images and no Zarr metadata."
        )
    first = slices[0]
    for item in slices[1:]:
        if difference := _find_difference(first, item):
            detail = f"'{first.name}' and '{item.name}' are not slices of one volume: {difference}."
            raise Invalid(RejectionReason.WRONG_SHAPE, detail)
    return _sort_slices(slices) if len(slices) > 1 else slices


def _read_slice_header(members: DirectoryMembers, name: str) -> _Slice | None:
    """None for a file of another format, or a DICOM object that is no image, such as a report."""
    with InputHandle(members.get_info(name)) as handle:
        try:
            if not handle.info.size:
                raise create_unreadable_error("it is empty.")
            if identify_format(handle) != "dicom":
                return None
            with open_library_stream(handle.content, "the DICOM file") as stream:
                dataset = read_dataset(stream, with_pixels=False)
            with translate_errors("the DICOM file"):
                sop_class = dataset.file_meta.get("MediaStorageSOPClassUID")
                if "Rows" not in dataset and sop_class and _is_other_object(sop_class.name):
                    return None
                header = Header(dataset)
                return _Slice(
                    name,
                    str(dataset.get("SeriesInstanceUID")),
                    (header.frame_count, *header.frame_shape),
                    (header.get_dtype(is_scaled=False), header.get_dtype(is_scaled=True)),
                    dataset.get("InstanceNumber"),
                    header.get_position(),
                    header.get_directions(),
                )
        except Invalid as error:
            raise Invalid(error.reason, f"{name}: {error.detail}") from None


def _is_other_object(class_name: str) -> bool:
    return "Storage" in class_name and "Image" not in class_name


def _find_difference(first: _Slice, other: _Slice) -> str | None:
    if first.series_uid != other.series_uid:
        return "their SeriesInstanceUID differs. Give each series its own directory"
    if first.shape != other.shape or first.shape[0] > 1:
        return f"their frames, rows and columns are {first.shape} and {other.shape}"
    if first.directions is None or other.directions is None:
        return None
    is_parallel = np.allclose(first.directions, other.directions, atol=_TOLERANCE)
    return None if is_parallel else "their ImageOrientationPatient differs"


def _get_depths(slices: Sequence[_Slice]) -> Array | None:
    """The positions along the slice normal. None if any is unknown, or all are equal."""
    positions = [item.position for item in slices if item.position is not None]
    if (directions := slices[0].directions) is None or len(positions) < len(slices):
        return None
    depths: Array = np.array(positions) @ directions[0]
    return depths if np.ptp(depths) > _TOLERANCE else None


def _sort_slices(slices: list[_Slice]) -> list[_Slice]:
    """By position or, as for a time series of one slice, by InstanceNumber."""
    numbers = np.array([item.instance_number for item in slices], np.float64)
    depths = _get_depths(slices)
    keys, keyword = (numbers, "InstanceNumber") if depths is None else (depths, "position")
    order = np.argsort(keys)
    gaps, ordered = np.diff(keys[order]), [slices[index] for index in order]

    def name_neighbours(mask: Array) -> str:
        return " and ".join(f"'{item.name}'" for item in ordered[mask.argmax() :][:2])

    if (is_tied := ~(gaps > _TOLERANCE)).any():
        detail = f"the {keyword} does not order {name_neighbours(is_tied)}. Read them as files."
        raise Invalid(RejectionReason.WRONG_SHAPE, detail)
    # Scanners vary the gap within a series, but then number its slices consecutively.
    number_steps = np.abs(np.diff(numbers[order]))
    is_skipped = (gaps > 1.5 * gaps.min()) & (number_steps > number_steps.min())
    if is_skipped.any():
        raise create_missing_data_error(
            f"a slice is missing between {name_neighbours(is_skipped)}."
        )
    return ordered
