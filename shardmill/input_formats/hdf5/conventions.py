"""Interprets the attributes that netCDF, MATLAB, AnnData and PyTables put on an HDF5 dataset."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5r, h5s

from shardmill.core.features import Array
from shardmill.input_formats import base, cf
from shardmill.input_formats.base import LazyArray, Region, Shape, get_full_region, get_region_shape
from shardmill.input_formats.conventions import DECODED_ATTRIBUTES
from shardmill.input_formats.hdf5 import objects
from shardmill.input_formats.hdf5.handle import FileHandle
from shardmill.input_formats.hdf5.objects import list_attribute_names, read_attribute

_NETCDF_MARKERS = frozenset(["_Netcdf4Coordinates", "_Netcdf4Dimid"])
_COORDINATE_ATTRIBUTES = frozenset([*cf.BOUNDS_ATTRIBUTES, "units", "calendar"])
_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "bool"}


def apply_conventions(
    array: LazyArray, path: str, dataset_id: Any, file: FileHandle, unpack: bool
) -> LazyArray:
    """The array as the program that wrote it would read it back."""
    names = list_attribute_names(dataset_id)
    is_categorical = path.endswith("/codes") or "categories" in names
    if is_categorical and (codes := _read_categories(h5py.Dataset(dataset_id))):
        return replace(array, value_type=base.ValueType(codes=codes))
    has_dimensions = "DIMENSION_LIST" in names
    is_netcdf = file.is_netcdf or not _NETCDF_MARKERS.isdisjoint(names)
    is_netcdf = is_netcdf or (has_dimensions and _has_default_fill_value(array, dataset_id))
    if not is_netcdf and DECODED_ATTRIBUTES.isdisjoint(names):
        return array
    attributes = {n: read_attribute(dataset_id, n) for n in DECODED_ATTRIBUTES.intersection(names)}
    if is_netcdf and array.shape[-1:] == (2,) and "units" not in attributes:
        attributes |= _read_inherited_units(h5py.Dataset(dataset_id))
    if is_netcdf and len(array.shape) == dataset_id.rank:
        shape = _get_netcdf_shape(dataset_id, names, file.dimension_lengths)
        array = _extend_array(array, shape, cf.get_fill_value(attributes, array.dtype))
    if cf.get_text(attributes, "NAME").startswith("This is a netCDF dimension but not"):
        raise base.create_unsupported_error(f"'{path}' is a netCDF dimension, and holds no values.")
    if cf.get_text(attributes, "PSEUDOATOM") == "object":
        return replace(array, problem=base.create_pickle_error(path))
    if "MATLAB_class" in attributes:
        return _decode_matlab_array(array, path, attributes)
    dialect = cf.Dialect(is_netcdf, is_netcdf or has_dimensions)
    return cf.decode_array(array, attributes, dialect, unpack)


def _get_netcdf_shape(dataset_id: Any, names: Collection[str], lengths: dict[int, int]) -> Shape:
    """A variable is as long as the longest one on each of its unlimited dimensions."""
    shape = list(dataset_id.shape)
    limits = dataset_id.get_space().get_simple_extent_dims(True)
    for axis in (axis for axis, limit in enumerate(limits) if limit == h5s.UNLIMITED):
        scale_ids = [dataset_id] if axis == 0 and "REFERENCE_LIST" in names else []
        if "DIMENSION_LIST" in names:
            references = read_attribute(dataset_id, "DIMENSION_LIST")[axis]
            scale_ids += [h5r.dereference(reference, dataset_id) for reference in references[:1]]
        for scale_id in scale_ids:
            if (address := objects.get_header_address(scale_id)) not in lengths:
                has_list = h5a.exists(scale_id, b"REFERENCE_LIST")
                variables = read_attribute(scale_id, "REFERENCE_LIST").tolist() if has_list else []
                sizes = (h5r.dereference(variable, scale_id).shape[i] for variable, i in variables)
                lengths[address] = max([scale_id.shape[0], *sizes])
            shape[axis] = max(shape[axis], lengths[address])
    return tuple(shape)


def _extend_array(array: LazyArray, shape: Shape, fill_value: Any) -> LazyArray:
    if shape == array.shape:
        return array

    def read(region: Region) -> Array:
        values = np.full(get_region_shape(region), fill_value, array.dtype)
        axes = zip(region, array.shape, strict=True)
        inner = tuple(slice(min(axis.start, size), min(axis.stop, size)) for axis, size in axes)
        if 0 not in get_region_shape(inner):
            values[get_full_region(get_region_shape(inner))] = array.read_region(inner)
        return values

    heap_sizes = array.heap_sizes and _extend_array(array.heap_sizes, shape, 0)
    return array.derive_array(read, shape=shape, heap_sizes=heap_sizes)


def _read_categories(dataset: Any) -> dict[str, int] | None:
    """The code table of an AnnData categorical: a group or, before version 0.8, a reference."""
    encoding = isinstance(dataset.name, str) and dataset.parent.attrs.get("encoding-type")
    categories = dataset.parent.get("categories") if encoding == "categorical" else None
    if isinstance(reference := dataset.attrs.get("categories"), h5py.Reference):
        categories = dataset.file[reference]
    if not isinstance(categories, h5py.Dataset):
        return None
    names = categories.asstr(errors="replace") if categories.dtype.kind in "SO" else categories
    return {str(name): code for code, name in enumerate(names[()].tolist())}


def _has_default_fill_value(array: LazyArray, dataset_id: Any) -> bool:
    is_defined = dataset_id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    is_number = is_defined and array.dtype.kind in "iuf"
    return is_number and cf.is_default_fill_value(h5py.Dataset(dataset_id).fillvalue, array.dtype)


def _read_inherited_units(dataset: Any) -> dict[str, Array]:
    def read_coordinate_attributes(sibling: Any) -> dict[str, Array]:
        names = _COORDINATE_ATTRIBUTES.intersection(list_attribute_names(sibling.id))
        return {name: read_attribute(sibling.id, name) for name in names}

    if not isinstance(dataset.name, str):
        return {}
    siblings = map(read_coordinate_attributes, filter(None, dataset.parent.values()))
    return cf.find_inherited_units(dataset.name.rpartition("/")[2], siblings)


def _decode_matlab_array(array: LazyArray, name: str, attributes: Mapping[str, Array]) -> LazyArray:
    matlab_class = cf.get_text(attributes, "MATLAB_class")
    if "MATLAB_object_decode" in attributes:
        detail = f"'{name}' is a MATLAB {matlab_class} object, not an array."
        raise base.create_unsupported_error(detail)
    if "MATLAB_empty" in attributes:  # The dataset then holds the shape.
        shape = tuple(array.read_region(get_full_region(array.shape)).ravel().tolist())
        if matlab_class == "char":
            return LazyArray((), np.dtype(object), lambda region: np.array(b"", object), nbytes=0)
        dtype = matlab_class if "int" in matlab_class else _MATLAB_DTYPES.get(matlab_class, "f8")
        empty = np.empty(shape if 0 in shape else (0, 0), dtype)
        return LazyArray(empty.shape, empty.dtype, empty.__getitem__)
    array = array.reverse_axes()
    if matlab_class == "logical":
        return array.map_values(np.dtype(bool), lambda values: values != 0)
    if matlab_class == "char" and len(array.shape) == 2:
        return _decode_matlab_text(array)
    if array.dtype.names == ("real", "imag"):
        complex_dtype = np.result_type(array.dtype["real"], np.complex64)
        pair = np.dtype([(part, np.finfo(complex_dtype).dtype) for part in ("real", "imag")])
        return array.map_values(complex_dtype, lambda v: v.astype(pair).view(complex_dtype))
    return array


def _decode_matlab_text(codes: LazyArray) -> LazyArray:
    """Each row of a char matrix is a string in UTF-16. A single row becomes a scalar."""
    row_count, length = codes.shape

    def read_text(region: Region) -> Array:
        lines = codes.read_region((region[0] if region else slice(0, 1), slice(0, length)))
        texts = [x.tobytes().decode("utf-16-le", "replace").encode() for x in lines.astype("<u2")]
        return np.array(texts if region else texts[0], object)

    text = replace(codes, dtype=np.dtype(object), chunk_shape=None, nbytes=codes.size)
    return text.derive_array(read_text, shape=() if row_count == 1 else (row_count,))
