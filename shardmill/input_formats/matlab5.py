"""MAT-files of versions 5 to 7, with the axes, dtypes and paths of their version 7.3 equivalents.

A real numeric variable is read by range. SciPy loads any other variable whole.
"""

import io
import math
import struct
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, override

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.input_formats.base import (
    Entry,
    LazyArray,
    Shape,
    create_missing_key_error,
    create_truncation_error,
    create_unsupported_error,
)
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.deflated import DeflatedStream, describe_deflated_array
from shardmill.input_formats.libraries import translate_errors
from shardmill.input_formats.raw_arrays import describe_contiguous_array
from shardmill.input_formats.sparse import CompressedRows
from shardmill.input_formats.trees import BaseTree, InputHandle, index_groups

_FILE_HEADER_BYTES, _TAG_BYTES, _MAX_VARIABLE_HEADER_BYTES = 128, 8, 1024
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
_INTEGER_CODES = ("i1", "u1", "i2", "u2", "i4", "u4")
_STORED_DTYPES = dict(enumerate(_INTEGER_CODES, 1)) | {7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_CLASS_DTYPES = dict(enumerate(("f8", "f4", *_INTEGER_CODES, "i8", "u8"), 6))
_TEXT_TYPES = (16, 17, 18)
_CELL_CLASS, _STRUCT_CLASS, _CHAR_CLASS, _SPARSE_CLASS = 1, 2, 4, 5
_FUNCTION_CLASS, _OPAQUE_CLASS = 16, 17
_LOGICAL_FLAG, _COMPLEX_FLAG = 1 << 9, 1 << 11
_MAX_CACHED_BYTES = 64 << 20
_NODE_BYTES = 500


class _Variable(NamedTuple):
    offset: int
    """Of its tag in the file."""
    size: int
    """Without the tag."""
    is_compressed: bool
    flags: int
    shape: Shape
    value_type: int
    value_offset: int
    """From the start of the uncompressed variable."""
    value_bytes: int


class _LoadedVariable(NamedTuple):
    nodes: dict[str, LazyArray | Invalid]
    groups: dict[str, set[Entry]]


_variable_cache: BoundedCache[FileInfo, dict[str, _Variable]] = BoundedCache(16)
_loaded_cache: BoundedCache[tuple[FileInfo, str], _LoadedVariable] = BoundedCache(
    _MAX_CACHED_BYTES, lambda loaded: sum(map(_estimate_bytes, loaded.nodes.values()))
)


class MatFile(BaseTree):
    def __init__(self, handle: InputHandle) -> None:
        super().__init__(handle)
        self._input, self._file = handle, handle.content
        self._file_header = self._file.read_exactly(0, _FILE_HEADER_BYTES)
        self._byte_order = "<" if self._file_header.endswith(b"IM") else ">"
        self._variables = _variable_cache.get_or_compute(
            handle.info, lambda: dict(self._iterate_variables())
        )
        self._loaded: dict[str, _LoadedVariable] = {}

    def _iterate_variables(self) -> Iterator[tuple[str, _Variable]]:
        offset, file = _FILE_HEADER_BYTES, self._file
        while offset < file.size:
            tag = file.read_exactly(offset, _TAG_BYTES)
            element_type, size = struct.unpack(f"{self._byte_order}II", tag)
            if offset + _TAG_BYTES + size > file.size:
                raise create_truncation_error(offset + _TAG_BYTES + size, file.size)
            if is_compressed := element_type == _COMPRESSED_TYPE:
                stream = DeflatedStream(file, offset + _TAG_BYTES, size, is_gzip=False)
                prefix = stream.read_prefix(_MAX_VARIABLE_HEADER_BYTES)
            else:
                prefix = file.read_at(offset, _MAX_VARIABLE_HEADER_BYTES)
            with translate_errors(f"the MATLAB variable at byte {offset:,}"):
                name, *fields = _parse_variable_header(prefix, self._byte_order)
            if name:  # An unnamed variable is the store behind objects.
                yield name, _Variable(offset, size, is_compressed, *fields)
            offset += _TAG_BYTES + size

    @override
    def list_entries(self, path: str) -> list[Entry]:
        if not path:
            return list(map(Entry, self._variables))
        return [] if self.get_node(path) else list(self._load_variable(path).groups[path])

    def get_node(self, path: str) -> LazyArray | None:
        if not path:
            return None
        if not (variable := self._variables.get(path.partition("/")[0])):
            raise create_missing_key_error(path)
        class_code = variable.flags & 0xFF
        if class_code in (_FUNCTION_CLASS, _OPAQUE_CLASS):
            raise _create_object_error(path)
        if class_code in _CLASS_DTYPES and not variable.flags & _COMPLEX_FLAG:
            if "/" in path:
                raise create_missing_key_error(path)
            return self._describe_numbers(path, variable)
        loaded = self._load_variable(path)
        if path in loaded.groups:
            return None
        node = loaded.nodes.get(path) or create_missing_key_error(path)
        if isinstance(node, Invalid):
            raise Invalid(node.reason, node.detail)
        if variable.flags & _LOGICAL_FLAG:  # SciPy gives a logical sparse matrix its stored dtype.
            return node.map_values(np.dtype(bool), lambda values: values != 0)
        return node

    def _describe_numbers(self, name: str, variable: _Variable) -> LazyArray:
        """MATLAB stores whole numbers in the narrowest type, whatever the variable's class."""
        file, shape, start = self._file, variable.shape[::-1], variable.value_offset
        with translate_errors(f"'{name}'"):
            stored = np.dtype(self._byte_order + _STORED_DTYPES[variable.value_type])
            is_plausible = math.prod(filter(None, shape)) < 1 << 48  # An empty array has no bytes.
            if math.prod(shape) * stored.itemsize != variable.value_bytes or not is_plausible:
                raise ValueError(
                    f"{variable.value_bytes:,} bytes are not {variable.shape} {stored}"
                )
        if variable.is_compressed:
            stream = DeflatedStream(file, variable.offset + _TAG_BYTES, variable.size, False)
            array = describe_deflated_array(stream, start, shape, stored, self._input.cleanup)
        else:
            array = describe_contiguous_array(file, variable.offset + start, shape, stored)
        is_logical = variable.flags & _LOGICAL_FLAG
        dtype = np.dtype(bool if is_logical else _CLASS_DTYPES[variable.flags & 0xFF])
        if is_logical or self._input.decode is not False:
            array = array.map_values(dtype, lambda values: values.astype(dtype, copy=False))
        return array.reverse_axes()

    def _load_variable(self, path: str) -> _LoadedVariable:
        name = path.partition("/")[0]
        if name not in self._loaded:
            key = (self._input.info, name)
            self._loaded[name] = _loaded_cache.get_or_compute(
                key, lambda: self._parse_variable(name)
            )
        return self._loaded[name]

    def _parse_variable(self, name: str) -> _LoadedVariable:
        from scipy.io import loadmat

        variable, file = self._variables[name], self._file
        if variable.is_compressed:  # SciPy would parse the bytes before their checksum.
            stream = DeflatedStream(file, variable.offset + _TAG_BYTES, variable.size, False)
            data = b"".join([self._file_header, *stream.iterate_bytes()])
        else:
            data = self._file_header + file.read_exactly(
                variable.offset, _TAG_BYTES + variable.size
            )
        with translate_errors(f"'{name}'"), warnings.catch_warnings(action="ignore"):
            _validate_matrix(data, _FILE_HEADER_BYTES + _TAG_BYTES, len(data), self._byte_order)
            # `mat_dtype` restores the dtype of the class, but discards imaginary parts.
            typed, stored = (
                loadmat(io.BytesIO(data), mat_dtype=is_typed, spmatrix=False)[name]
                for is_typed in (True, False)
            )
            nodes = dict(_flatten_value(self._input.info, name, typed, stored))
        return _LoadedVariable(nodes, index_groups(nodes))


def _iterate_elements(
    data: bytes, position: int, stop: int, byte_order: str
) -> Iterator[tuple[int, int, int]]:
    """The type, the offset and the size of each data element from `position` to `stop`."""
    while position < stop:
        element_type, size = struct.unpack_from(f"{byte_order}II", data, position)
        start = position + _TAG_BYTES
        if element_type >> 16:  # Up to four bytes share the tag.
            element_type, size, start = element_type & 0xFFFF, element_type >> 16, position + 4
        position = start + size + -(start + size) % 8
        yield element_type, start, size


def _validate_matrix(data: bytes, start: int, stop: int, byte_order: str) -> None:
    """SciPy crashes the process on an element type that it does not expect."""
    if not (elements := list(_iterate_elements(data, start, stop, byte_order))):
        return
    flags = struct.unpack_from(f"{byte_order}I", data, elements[0][1])[0]
    is_container = flags & 0xFF not in (_CHAR_CLASS, _SPARSE_CLASS, *_CLASS_DTYPES)
    leaf_count = (6 if flags & 0xFF == _SPARSE_CLASS else 4) + bool(flags & _COMPLEX_FLAG)
    if elements[0][2] != 8 or not (is_container or len(elements) == leaf_count):
        raise ValueError(f"the array at byte {start:,} has {len(elements)} malformed elements")
    if flags & 0xFF in (_CELL_CLASS, _STRUCT_CLASS):  # SciPy allocates them before it reads.
        shape = struct.unpack_from(f"{byte_order}{elements[1][2] // 4}I", data, elements[1][1])
        if math.prod(shape) > len(elements):
            raise ValueError(f"the array at byte {start:,} is too short for its shape {shape}")
    for element_type, offset, size in elements:
        if is_container and element_type == _MATRIX_TYPE:
            _validate_matrix(data, offset, offset + size, byte_order)
        elif element_type not in (*_STORED_DTYPES, *_TEXT_TYPES):
            raise ValueError(f"the element at byte {offset:,} has the type {element_type}")


def _parse_variable_header(prefix: bytes, byte_order: str) -> tuple[Any, ...]:
    """The name, and the fields of `_Variable` from `flags` on."""
    elements = _iterate_elements(prefix, _TAG_BYTES, len(prefix), byte_order)

    def read_element() -> bytes:
        _, start, size = next(elements)
        return prefix[start : start + size]

    if (element_type := struct.unpack_from(f"{byte_order}I", prefix)[0]) != _MATRIX_TYPE:
        raise ValueError(f"expected the element type {_MATRIX_TYPE}, got {element_type}")
    flags = struct.unpack_from(f"{byte_order}I", read_element())[0]
    dimensions = b"" if flags & 0xFF == _OPAQUE_CLASS else read_element()
    shape = tuple(np.frombuffer(dimensions, f"{byte_order}u4").tolist())
    name = read_element().decode("latin-1")
    return name, flags, shape, *(next(elements) if flags & 0xFF in _CLASS_DTYPES else (0, 0, 0))


def _flatten_value(
    info: FileInfo, path: str, typed: Any, stored: Any
) -> Iterator[tuple[str, LazyArray | Invalid]]:
    """A struct is a group of fields, and a cell array a group numbered in column-major order."""
    if hasattr(stored, "tocsc"):
        matrix = stored.tocsc()
        components = map(LazyArray.from_values, (matrix.indptr, matrix.indices, matrix.data))
        transposed = CompressedRows(path, matrix.shape[::-1], *components)
        dense, dtype = transposed.describe_dense((info, path)), matrix.dtype
        dtype = dtype if dtype.kind in "bc" else np.dtype(float)
        yield path, dense.map_values(dtype, lambda values: values.astype(dtype)).reverse_axes()
    elif type(stored) is not np.ndarray:
        yield path, _create_object_error(path)
    elif stored.dtype.names:
        for field in stored.dtype.names:
            values = (v[field].item() if v.size == 1 else v[field] for v in (typed, stored))
            yield from _flatten_value(info, f"{path}/{field}", *values)
    elif stored.dtype.kind == "U":
        texts = stored if stored.size > 1 else np.array("".join(stored.flat))
        yield path, _describe_texts(texts)
    elif stored.dtype.kind != "O":
        yield path, LazyArray.from_values(stored if stored.dtype.kind == "c" else typed)
    elif all(map(_is_text, stored.flat)):
        texts = np.array(["".join(cell.flat) for cell in stored.flat], object)
        yield path, _describe_texts(texts.reshape(stored.shape))
    else:
        for index, cells in enumerate(zip(typed.ravel("F"), stored.ravel("F"), strict=True)):
            yield from _flatten_value(info, f"{path}/{index}", *cells)


def _is_text(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype.kind == "U" and cell.size <= 1


def _describe_texts(texts: Array) -> LazyArray:
    encoded = [text.encode(errors="backslashreplace") for text in texts.flat]
    array = LazyArray.from_values(np.array(encoded, object).reshape(texts.shape))
    array.nbytes = sum(map(len, encoded))
    return array


def _estimate_bytes(node: LazyArray | Invalid) -> int:
    return _NODE_BYTES + (0 if isinstance(node, Invalid) else node.size * node.dtype.itemsize)


def _create_object_error(path: str) -> Invalid:
    return create_unsupported_error(f"'{path}' is a MATLAB object or function, not an array.")
