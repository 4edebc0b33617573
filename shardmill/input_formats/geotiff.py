"""The georeferencing of a GeoTIFF file, and the scale and offset that GDAL records for each band."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.core.features import Array
from shardmill.input_formats.base import LazyArray, Region

_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG, _KEY_DIRECTORY_TAG = (
    33550,
    33922,
    34264,
    34735,
)
_PIXEL_IS_POINT = [1025, 0, 1, 2]
"""The GeoKey of a file whose coordinates are those of pixel centres."""


def read_affine(tags: Any) -> Array | None:
    """The 3x3 matrix from (column, row, 1) at a pixel's corner to (x, y, 1), as GDAL defines it."""
    if (matrix := tags.valueof(_TRANSFORMATION_TAG)) is not None:
        affine = np.reshape(matrix, (4, 4))[np.ix_([0, 1, 3], [0, 1, 3])]
    elif _PIXEL_SCALE_TAG in tags and _TIEPOINT_TAG in tags:
        width, height = tags.valueof(_PIXEL_SCALE_TAG)[:2]
        column, row, _, x, y = np.ravel(tags.valueof(_TIEPOINT_TAG))[:5]
        affine = np.array(
            [[width, 0, x - column * width], [0, -height, y + row * height], [0, 0, 1]]
        )
    else:
        return None
    keys = list(tags.valueof(_KEY_DIRECTORY_TAG, ()))
    if any(keys[start : start + 4] == _PIXEL_IS_POINT for start in range(4, len(keys), 4)):
        affine[:, 2] -= (affine[:, 0] + affine[:, 1]) / 2
    return np.asarray(affine)


def apply_band_scaling(array: LazyArray, metadata: str, attributes: Mapping[str, Any]) -> LazyArray:
    """Scales to float64, with NaN for nodata, if the XML `metadata` has a scale or an offset."""
    if 'role="scale"' not in metadata and 'role="offset"' not in metadata:
        return array
    from xml.etree import ElementTree

    band_axis = attributes["axes"].find("S")
    band_count = array.shape[band_axis] if band_axis >= 0 else 1
    terms = {"scale": np.ones(band_count), "offset": np.zeros(band_count)}
    for item in ElementTree.fromstring(metadata):
        if (role := item.get("role", "")) in terms:
            terms[role][int(item.get("sample", 0))] = float(item.text or "")
    if (terms["scale"] == 1).all() and not terms["offset"].any():
        return array
    band_shape = [band_count if axis == band_axis else 1 for axis in range(len(array.shape))]
    scales, offsets = (np.broadcast_to(t.reshape(band_shape), array.shape) for t in terms.values())

    def read_scaled(region: Region) -> Array:
        values = array.read_region(region)
        result: Array = values * scales[region] + offsets[region]
        result[values == attributes.get("nodata", np.nan)] = np.nan
        return result

    return array.derive_array(read_scaled, dtype=np.result_type(array.dtype, np.float64))
