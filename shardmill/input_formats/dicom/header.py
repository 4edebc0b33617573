"""The shape, scaling, geometry and attributes that a DICOM header states."""

import functools
import warnings
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.datadict import dictionary_VR, keyword_for_tag
from pydicom.pixels import apply_modality_lut
from pydicom.pixels.utils import pixel_dtype

from shardmill.core.features import Array
from shardmill.input_formats.base import Shape, create_unreadable_error
from shardmill.input_formats.libraries import translate_errors

_NUMBER_REPRESENTATIONS = {"DS": float, "FD": float, "FL": float} | dict.fromkeys(
    ["IS", "SL", "SS", "SV", "UL", "US", "US or SS"], int
)
_TEXT_REPRESENTATIONS = {"AE", "AS", "CS", "DA", "DT", "LO", "LT", "PN", "SH", "ST", "TM", "UI"}
_TRANSFER_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
"""By whether the value representation is implicit, and whether the bytes are little-endian."""

# Most scanners violate some rule for the values of elements that are not read here.
warnings.filterwarnings("ignore", module=r"pydicom\.")


def read_dataset(stream: BinaryIO, with_pixels: bool) -> Any:
    """Also reads a file without the preamble and file meta information."""
    dataset: Any = pydicom.dcmread(stream, stop_before_pixels=not with_pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[dataset.original_encoding]
    return dataset


class Header:
    """An image's data elements. Any method may raise pydicom's errors for a corrupt one."""

    def __init__(self, dataset: Any) -> None:
        if not (dataset.get("Rows") and dataset.get("Columns") and dataset.get("BitsAllocated")):
            content = getattr(dataset.file_meta.get("MediaStorageSOPClassUID"), "name", "unknown")
            raise create_unreadable_error(
                f"the DICOM file has no image, or is truncated. Its class is {content}."
            )
        self.dataset, self.frame_count = dataset, int(dataset.get("NumberOfFrames") or 1)
        channel_count = int(dataset.get("SamplesPerPixel") or 1)
        channels = (channel_count,) if channel_count > 1 else ()
        self.frame_shape: Shape = (int(dataset.Rows), int(dataset.Columns), *channels)
        is_float = "PixelRepresentation" not in dataset
        dtype = np.dtype(f"f{dataset.BitsAllocated // 8}") if is_float else pixel_dtype(dataset)
        self.stored_dtype: np.dtype[Any] = dtype.newbyteorder("=")

    def get_module(self, sequence_name: str, frame_index: int = 0) -> Any:
        """The functional group of a frame in an enhanced file, or else the whole dataset."""
        per_frame = self.dataset.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.dataset.get("SharedFunctionalGroupsSequence") or []
        groups = [*per_frame[frame_index : frame_index + 1], *shared]
        return next((g[sequence_name][0] for g in groups if g.get(sequence_name)), self.dataset)

    def scale_frame(self, pixels: Array, frame_index: int) -> Array:
        """Applies the modality LUT. Empty rescale elements are ignored."""
        module = self.get_module("PixelValueTransformationSequence", frame_index)
        rescale = module.get("RescaleSlope"), module.get("RescaleIntercept")
        has_lut = module.get("ModalityLUTSequence") or None not in rescale
        return apply_modality_lut(pixels, module) if has_lut else pixels

    def get_dtype(self, is_scaled: bool) -> np.dtype[Any]:
        empty = np.empty(0, self.stored_dtype)
        return (self.scale_frame(empty, 0) if is_scaled else empty).dtype

    def get_position(self, frame_index: int = 0) -> Array | None:
        module = self.get_module("PlanePositionSequence", frame_index)
        position = _get_numbers(module, "ImagePositionPatient", 3)
        # An RT Dose file states one position, and the offset of each frame along the normal.
        offsets = _get_numbers(module, "GridFrameOffsetVector", self.frame_count)
        if position is None or offsets is None or (directions := self.get_directions()) is None:
            return position
        return np.asarray(position + (offsets[frame_index] - offsets[0]) * directions[0])

    def get_directions(self) -> Array | None:
        """Unit vectors in patient space: the slice normal, and the row and column index axes."""
        module = self.get_module("PlaneOrientationSequence")
        if (cosines := _get_numbers(module, "ImageOrientationPatient", 6)) is None:
            return None
        return np.array([np.cross(cosines[:3], cosines[3:]), cosines[3:], cosines[:3]])

    def get_geometry(self, positions: list[Array | None], has_slice_axis: bool) -> dict[str, Array]:
        """`spacing` and `affine`, as far as they are stated. `positions` has one for each slice."""
        measures, directions = self.get_module("PixelMeasuresSequence"), self.get_directions()
        pixel_spacing = _get_numbers(measures, "PixelSpacing", 2)
        if pixel_spacing is None:
            pixel_spacing = _get_numbers(self.dataset, "ImagerPixelSpacing", 2)
        if pixel_spacing is None:
            return {}
        thickness = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1
        spacing, first, last = (
            np.append(float(thickness), pixel_spacing),
            positions[0],
            positions[-1],
        )
        geometry = {}
        if directions is not None and first is not None and last is not None:
            steps = directions * spacing[:, np.newaxis]
            if (first != last).any():
                steps[0] = (last - first) / (len(positions) - 1)
                spacing[0] = abs(steps[0] @ directions[0])
            geometry["affine"] = np.vstack([np.column_stack([*steps, first]), [0, 0, 0, 1]])
        return geometry | {"spacing": spacing if has_slice_axis else pixel_spacing}

    def list_elements(self) -> dict[str, Any]:
        """A function that reads each standard text or number element, by its keyword."""
        elements = {}
        for tag in self.dataset.keys():  # noqa: SIM118 (Iterating the dataset parses all values.)
            if keyword := keyword_for_tag(tag):
                representation = dictionary_VR(tag)
                number_type = _NUMBER_REPRESENTATIONS.get(representation)
                if number_type or representation in _TEXT_REPRESENTATIONS:
                    elements[keyword] = functools.partial(self._read_element, tag, number_type)
        return elements

    def _read_element(self, tag: int, number_type: type | None) -> Array:
        with translate_errors(f"the DICOM element {keyword_for_tag(tag)}"):
            element = self.dataset[tag]
            values = list(element.value) if element.VM > 1 else [element.value][: element.VM]
            if number_type is None:
                return np.array("\\".join(map(str, values)))
            return np.array(values[0] if len(values) == 1 else values, number_type)


def _get_numbers(module: Any, keyword: str, count: int) -> Array | None:
    values = np.array(module.get(keyword) or (), np.float64)
    return values if values.shape == (count,) else None
