"""netCDF-3: the classic, 64-bit offset and CDF-5 formats.

The header is parsed here, since SciPy's reader lacks CDF-5 and reads by range only from a disk.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple, override

import numpy as np

from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.input_formats import cf
from shardmill.input_formats.base import (
    LazyArray,
    Region,
    Shape,
    create_missing_key_error,
    create_truncation_error,
    get_region_shape,
)
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.contiguous import ByteSource, ContiguousArray
from shardmill.input_formats.libraries import open_library_stream
from shardmill.input_formats.trees import BaseTree, InputHandle, index_groups

_TYPE_CODES = ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")
_DTYPES = dict(enumerate(map(np.dtype, _TYPE_CODES), 1))
_DIMENSION_TAG, _VARIABLE_TAG, _ATTRIBUTE_TAG = 10, 11, 12
_MAX_FETCH_BYTES = 8 << 20


class _Variable(NamedTuple):
    shape: Shape
    """A record variable has 0 on its first axis."""
    attributes: dict[str, Array]
    dtype: np.dtype[Any]
    offset: int

    @property
    def is_record(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class _Header:
    """Raises `ValueError` or `LookupError` if `stream` is corrupt."""

    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._stream, self._file_size = stream, file_size
        version = self._read_padded(4)[3]
        self._count_bytes, self._offset_bytes = {1: (4, 4), 2: (4, 8), 5: (8, 8)}[version]
        self.record_count = self._read_integer()
        self._dimensions = self._read_list(_DIMENSION_TAG, self._read_integer)
        self.attributes = dict(self._read_list(_ATTRIBUTE_TAG, self._read_attribute))
        self.variables = dict(self._read_list(_VARIABLE_TAG, self._read_variable))
        del self._stream
        records = [variable for variable in self.variables.values() if variable.is_record]
        alignment = 4 if len(records) > 1 else 1
        self.record_bytes = sum(v.row_bytes + -v.row_bytes % alignment for v in records)
        if records and self.record_count == 256**self._count_bytes - 1:  # It was streamed.
            self.record_count = (file_size - records[0].offset) // self.record_bytes
        self.required_bytes = max(map(self._get_end_offset, self.variables.values()), default=0)

    def _get_end_offset(self, variable: _Variable) -> int:
        if not variable.is_record:
            return variable.offset + math.prod(variable.shape) * variable.dtype.itemsize
        last_offset = variable.offset + (self.record_count - 1) * self.record_bytes
        return last_offset + variable.row_bytes if self.record_count else 0

    def _read_padded(self, size: int) -> bytes:
        if self._stream.tell() + size > self._file_size:
            raise ValueError("it extends past the end of the file")
        return self._stream.read(size + -size % 4)[:size]

    def _read_integer(self, size: int = 0) -> int:
        return int.from_bytes(self._read_padded(size or self._count_bytes))

    def _read_list[T](self, tag: int, read_item: Callable[[], T]) -> list[tuple[str, T]]:
        actual_tag, count = self._read_integer(4), self._read_integer()
        if count and actual_tag != tag:
            raise ValueError(f"expected the tag {tag}, got {actual_tag}")
        return [
            (self._read_padded(self._read_integer()).decode(errors="backslashreplace"), read_item())
            for _ in range(count)
        ]

    def _read_attribute(self) -> Array:
        dtype = _DTYPES[self._read_integer(4)]
        data = self._read_padded(self._read_integer() * dtype.itemsize)
        if dtype.kind == "S":
            return np.array(data.rstrip(b"\0"), object)
        return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))

    def _read_variable(self) -> _Variable:
        dimensions = [self._dimensions[self._read_integer()] for _ in range(self._read_integer())]
        attributes = dict(self._read_list(_ATTRIBUTE_TAG, self._read_attribute))
        if dimensions:
            attributes[cf.DIMENSIONS] = np.array([name.encode() for name, _ in dimensions], object)
        dtype = _DTYPES[self._read_integer(4)]
        self._read_integer()  # The size in bytes, which overflows for a large variable.
        shape = tuple(size for _, size in dimensions)
        return _Variable(shape, attributes, dtype, self._read_integer(self._offset_bytes))


_header_cache: BoundedCache[FileInfo, _Header] = BoundedCache(16)


class NetcdfFile(BaseTree):
    def __init__(self, handle: InputHandle) -> None:
        self._file, self._unpack = handle.content, handle.decode is not False
        self._header = _header_cache.get_or_compute(handle.info, lambda: _read_header(self._file))
        super().__init__(handle, self._header.attributes)
        self._groups = index_groups(self._header.variables)

    @override
    def get_attributes(self, path: str) -> Mapping[str, Array]:
        return self._get_variable(path).attributes if path else self._header.attributes

    def _get_variable(self, path: str) -> _Variable:
        if path not in self._header.variables:
            raise create_missing_key_error(path)
        return self._header.variables[path]

    def get_node(self, path: str) -> LazyArray | None:
        if not path:
            return None
        shape, attributes, dtype, offset = variable = self._get_variable(path)
        if variable.is_record:
            shape = (self._header.record_count, *shape[1:])
            array = LazyArray(shape, dtype, lambda region: self._read_records(variable, region))
        else:
            array = LazyArray(shape, dtype, ContiguousArray(self._file, offset, shape, dtype).read)
        if self._header.required_bytes > self._file.size:
            array.problem = create_truncation_error(self._header.required_bytes, self._file.size)
        if shape[-1:] == (2,):
            siblings = (sibling.attributes for sibling in self._header.variables.values())
            attributes = cf.find_inherited_units(path, siblings) | attributes
        return cf.decode_array(array, attributes, cf.Dialect(True, True), self._unpack)

    def _read_records(self, variable: _Variable, region: Region) -> Array:
        """Each record holds one row of every record variable."""
        result, stride = (
            np.empty(get_region_shape(region), variable.dtype),
            self._header.record_bytes,
        )
        row_shape, first_offset = variable.shape[1:], variable.offset + region[0].start * stride
        unused_bytes = stride - result[:1].nbytes
        if unused_bytes > self._file.request_bytes or stride > _MAX_FETCH_BYTES:
            for index in range(len(result)):
                offset = first_offset + index * stride
                row = ContiguousArray(self._file, offset, row_shape, variable.dtype)
                result[index] = row.read(region[1:])
            return result
        step = _MAX_FETCH_BYTES // stride
        for start in range(0, len(result), step):
            count = min(step, len(result) - start)
            size = (count - 1) * stride + variable.row_bytes
            data = self._file.read_exactly(first_offset + start * stride, size)
            rows = np.ndarray(count, (variable.dtype, row_shape), data, strides=stride)
            result[start : start + count] = rows[:, *region[1:]]
        return result


def _read_header(file: ByteSource) -> _Header:
    with open_library_stream(file, "the netCDF-3 header") as stream:
        return _Header(stream, file.size)
