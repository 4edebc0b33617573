"""Reads one HDF5 dataset: by byte ranges where its storage is simple, else through HDF5."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, override

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z

from shardmill import storage
from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.input_formats import base, chunks
from shardmill.input_formats.base import LazyArray, Region, Shape, get_full_region, get_region_shape
from shardmill.input_formats.chunks import ChunkDecoder, ChunkedArray
from shardmill.input_formats.contiguous import Buffer, ContiguousArray
from shardmill.input_formats.hdf5 import direct_chunks, objects, selections, variable_length
from shardmill.input_formats.hdf5.direct_chunks import DirectChunkDecoder, supports_direct_read
from shardmill.input_formats.hdf5.external import ExternalStorage
from shardmill.input_formats.hdf5.handle import FileHandle, Hdf5Object, resolve_link_path
from shardmill.input_formats.hdf5.virtual import VirtualReader
from shardmill.input_formats.hdf5.virtual_layout import load_layout

_MAX_LIBRARY_BYTES = 2 << 30
"""The largest chunk with a filter that only HDF5 can decode, which it does in one buffer."""

_Reader = Callable[[Region], Array]


@functools.lru_cache(maxsize=256)
def _translate_type(encoded_type: bytes) -> tuple[np.dtype[Any], Any, bool]:
    """The dtype and memory type for a file type, and whether it needs no conversion."""
    file_type = h5t.decode(encoded_type)
    dtype = file_type.dtype
    is_native = not dtype.hasobject and file_type.equal(h5t.py_create(dtype, logical=True))
    return dtype, h5t.py_create(dtype), is_native


class Dataset(ChunkDecoder):
    """`describe_array` comes first, and sets the attributes that describe the storage."""

    def __init__(self, hdf5_object: Hdf5Object, name: str) -> None:
        self.file, self._id, self.path, self._is_aliased = hdf5_object
        self.name = name
        self._translate_errors = functools.partial(self.file.translate_errors, f"'{name}'")
        self.chunk_shape: Shape = ()
        self._reader: _Reader | None = None
        self._size_reader: _Reader | None = None
        self._virtual: VirtualReader | None = None
        self._external: ExternalStorage | None = None
        # HDF5 keeps a file open for as long as any of its datasets is.
        self.file.datasets.add(self)

    @property
    def id(self) -> Any:
        if self._id is None:
            self._id = self.file.locate_object(self.path).id
        return self._id

    @functools.cached_property
    def header_address(self) -> int:
        return objects.get_header_address(self.id)

    @staticmethod
    def open_source(file: FileHandle, path: str) -> "Dataset":
        """The dataset at `path`, with no conventions applied, as the source of a virtual dataset."""
        path = resolve_link_path("", path)
        with file.translate_errors(f"'{path}'"):
            hdf5_object = file.locate_object(path)
        if not isinstance(hdf5_object.id, h5d.DatasetID):
            raise base.create_missing_key_error(path)
        dataset = Dataset(hdf5_object, path)
        if problem := dataset.describe_array().problem:
            raise problem
        return dataset

    def release_handles(self) -> None:
        self._id = self._reader = self._size_reader = None

    def describe_array(self) -> LazyArray:
        with self._translate_errors():
            self._read_dtype()
            offset = self.id.get_offset()
            is_contiguous = offset is not None and self.id.get_storage_size()
            self._offset = offset if is_contiguous else None
            properties = None if is_contiguous else self.id.get_create_plist()
            is_virtual = properties and properties.get_layout() == h5d.VIRTUAL
            is_mapped = properties and is_virtual and properties.get_virtual_count()
            layout = load_layout(self, properties) if is_mapped else None
            self.shape: Shape = layout.shape if layout else self.id.shape
            if self.shape is None:
                detail = f"'{self.name}' has a null dataspace, and so no values."
                raise base.create_unsupported_error(detail)
            # An array type becomes further axes, as it does in h5py.
            array = LazyArray(self.shape + self.dtype.shape, self.dtype.base, self._read_region)
            array.address = self._offset if self._is_native else None
            if self.dtype.hasobject:
                array.heap_sizes = LazyArray(self.shape, np.dtype(np.int64), self._read_heap_sizes)
            if layout:
                self._virtual = VirtualReader(self, layout)
                array.references, array.notes = tuple(layout.references), layout.notes
                if problem := layout.problem:
                    array.problem = Invalid(problem.reason, f"'{self.name}' {problem}")
            elif properties:
                self._describe_storage(array, properties)
            if not layout and (self._is_aliased or self._external):
                array.references = tuple(self.list_references(tuple(map(range, self.shape))))
            self.notes = array.notes
            return array

    def list_references(self, selection: selections.Product) -> list[base.StorageReference]:
        """The physical storage of the elements in `selection`."""
        if self._virtual:
            return list(self._virtual.list_references(selection))
        is_whole = selections.get_shape(selection) == self.shape
        if self._external:
            first, last, itemsize = 0, math.prod(self.shape) - 1, self._element.itemsize
            if not is_whole:
                corners = [[axis[0], axis[-1]] for axis in selection]
                first, last = np.ravel_multi_index(corners, self.shape).tolist()
            return self._external.list_references(first * itemsize, (last + 1) * itemsize)
        dataset = (self.file.info, self.path, self.header_address)
        regions = [None] if is_whole else selections.list_bounds(selection)
        return [base.StorageReference(*dataset, bounds) for bounds in regions]

    def _read_dtype(self) -> None:
        file_type = self.id.get_type()
        try:
            self.dtype, self._memory_type, self._is_native = _translate_type(file_type.encode())
        except (TypeError, ValueError) as error:
            is_float = isinstance(file_type, h5t.TypeFloatID)
            cause = is_float and f"{file_type.get_precision()}-bit (quad precision) floats"
            detail = f"numpy has no type for '{self.name}': {cause or error}."
            raise base.create_unsupported_error(detail) from None

    def _describe_storage(self, array: LazyArray, properties: Any) -> None:
        layout, name = properties.get_layout(), f"'{self.name}'"
        if layout == h5d.CHUNKED:
            self._describe_chunks(array, properties)
            if not array.address and (count := direct_chunks.count_unallocated_chunks(self)) > 0:
                text = f"an unallocated chunk of {name} reads as its fill value"
                array.notes = (Note(text, count),)
        elif layout == h5d.VIRTUAL and array.size:
            detail = f"{name} is a virtual dataset with no sources."
            array.problem = base.create_missing_data_error(detail)
        elif properties.get_external_count():
            self._element = np.dtype((np.void, self.id.get_type().get_size()))
            nbytes = math.prod(self.shape) * self._element.itemsize
            self._external = ExternalStorage(self.file, properties, self.name, nbytes)
            array.problem = self._external.problem
            if self.dtype.hasobject and not array.problem:
                detail = f"{name} has a variable-length type in external storage."
                array.problem = Invalid(RejectionReason.WRONG_DTYPE, detail)
        elif layout == h5d.CONTIGUOUS and array.size:
            array.notes = (Note(f"{name} was never written, and reads as its fill value"),)

    def _describe_chunks(self, array: LazyArray, properties: Any) -> None:
        self.chunk_shape = properties.get_chunk()
        self.chunk_grid = chunks.get_chunk_grid(self.shape, self.chunk_shape)
        self._chunk_bytes = nbytes = math.prod(self.chunk_shape) * self.dtype.itemsize
        array.chunk_shape = self.chunk_shape + self.dtype.shape
        array.read_single = self._read_as_float32 if self.dtype == np.float64 else None
        filters = list(map(properties.get_filter, range(properties.get_nfilters())))
        self.filters = [code for code, _, _, _ in filters]
        self._has_options = bool(filters) and direct_chunks.has_chunk_options(properties)
        for code, _, _, encoded_label in filters:
            label = objects.decode_name(encoded_label)
            array.filters += (label.partition(";")[0] or str(code),)
            if not h5z.filter_avail(code):
                importlib.import_module("hdf5plugin")
            if not h5z.filter_avail(code):
                array.problem = Invalid(
                    RejectionReason.UNAVAILABLE_FILTER,
                    f"'{self.name}' needs the HDF5 filter {code} ({label}), which is "
                    "not installed. Rewrite the file with gzip, or set HDF5_PLUGIN_PATH.",
                )
                return
        if nbytes > _MAX_LIBRARY_BYTES and self.filters not in direct_chunks.FILTERS:
            detail = f"has chunks of {nbytes:,} bytes. Its filters allow 2 GiB."
            array.problem = Invalid(RejectionReason.TOO_LARGE, f"'{self.name}' {detail}")
        is_small = self.chunk_shape == self.shape and nbytes < TUNING.min_direct_read_bytes
        is_deflated = self._is_native and direct_chunks.DEFLATE in self.filters
        if is_small and is_deflated and supports_direct_read(self, self._has_options):
            array.address = direct_chunks.locate_single_chunk(self, nbytes)

    def _read_heap_sizes(self, region: Region) -> Array:
        self.file.ensure_open()
        with self._translate_errors():
            self._size_reader = self._size_reader or self._choose_size_reader()
            return self._size_reader(region)

    def _choose_size_reader(self) -> _Reader:
        address_bytes, _ = self.file.id.get_create_plist().get_sizes()
        layout = variable_length.get_element_layout(self.id.get_type(), address_bytes)
        element, file = np.dtype((np.void, layout.itemsize)), self.file
        if self.chunk_shape and supports_direct_read(self, self._has_options):
            read = self._open_chunks(element, DirectChunkDecoder(self, element, is_partial=True))
        elif self.chunk_shape:
            read = self._open_chunks(element, variable_length.FilteredDescriptors(self, element))
        elif self._offset is not None:
            read = ContiguousArray(file.handle.content, self._offset, self.shape, element).read
        else:
            return functools.partial(variable_length.measure_values, self.read_elements)
        return lambda region: layout.sum_sizes(read(region))

    def _open_chunks(self, dtype: np.dtype[Any], decoder: ChunkDecoder) -> Callable[..., Array]:
        return ChunkedArray(self.shape, dtype, self.chunk_shape, decoder, self.file.cleanup).read

    def _read_region(self, region: Region) -> Array:
        rank = len(self.shape)
        return base.crop_inner(self.read_elements(region[:rank]), region, rank)

    def read_elements(self, region: Region) -> Array:
        """`region` has no slices for the axes of an array type."""
        if self._virtual:
            return self._virtual.read(region)
        if self._external:
            source = ContiguousArray(self._external.content, 0, self.shape, self._element)
            data, shape = source.read(region).tobytes(), get_region_shape(region)
            if self._is_native:
                return np.ndarray(shape + self.dtype.shape, self.dtype.base, data)
            with self._translate_errors():
                return objects.convert_values(data, self.id.get_type(), shape, self.dtype)
        self.file.ensure_open()
        if self._reader is None:
            with self._translate_errors():
                self._reader = self._choose_reader(region)
        return self._reader(region)

    def _read_as_float32(self) -> Array:
        region = get_full_region(self.shape)
        self.file.ensure_open()
        with self._translate_errors():
            read = self._choose_reader(region, np.dtype(np.float32))
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise", invalid="ignore"):
            return read(region)
        return self._read_region(region)

    def _choose_reader(self, region: Region, cast_dtype: np.dtype[Any] | None = None) -> _Reader:
        shape, dtype, file = self.shape, self.dtype, self.file
        is_small = math.prod(shape) * dtype.itemsize < TUNING.min_direct_read_bytes
        is_local = storage.is_on_disk(file.info.path)
        if dtype.hasobject and (dtype.names or dtype.shape) and is_local:
            with contextlib.suppress(KeyError):  # The target of an object reference has no path.
                self._id = file.open_unshared_dataset(self.path)
        if dtype.hasobject or 0 in shape or (is_small and is_local):
            return self._read_with_library
        # Elements are moved as opaque bytes, since numpy would expand an array type.
        element = np.dtype((np.void, dtype.itemsize)) if dtype.shape else dtype
        has_large_chunks = self.chunk_shape and self._chunk_bytes >= TUNING.min_direct_read_bytes
        read: _Reader
        if TUNING.read_contiguous_directly and self._is_native and self._offset is not None:
            read = ContiguousArray(file.handle.content, self._offset, shape, element).read
        elif self.chunk_shape and self._is_native and supports_direct_read(self, self._has_options):
            decoder = DirectChunkDecoder(self, element, region != get_full_region(shape))
            read = functools.partial(self._open_chunks(element, decoder), cast_dtype=cast_dtype)
        elif has_large_chunks and chunks.has_partial_chunks(region, shape, self.chunk_shape):
            read = self._open_chunks(element, self)
        else:
            return self._read_with_library
        if not dtype.shape:
            return read
        return lambda region: np.ndarray(get_region_shape(region), dtype, read(region).tobytes())

    def read_fill_value(self) -> Array:
        value = np.zeros(1, self.dtype)
        with self.file.translate_errors(f"the fill value of '{self.name}'"):
            properties = self.id.get_create_plist()
            is_defined = properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
            if is_defined and properties.get_fill_time() != h5d.FILL_TIME_NEVER:
                value[0] = h5py.Dataset(self.id).fillvalue
        return value

    def _read_with_library(self, region: Region) -> Array:
        sizes = get_region_shape(region)
        values = np.zeros(sizes, self.dtype)
        if values.size:
            with self._translate_errors():
                target = source = h5s.ALL
                if sizes != self.shape:
                    target, source = h5s.create_simple(sizes), self.id.get_space()
                    source.select_hyperslab(tuple(extent.start for extent in region), sizes)
                self.id.read(target, source, values, self._memory_type)
        return values

    def get_chunk_region(self, chunk_index: int) -> Region:
        grid_index = map(int, np.unravel_index(chunk_index, self.chunk_grid))
        axes = zip(grid_index, self.chunk_shape, self.shape, strict=True)
        return tuple(slice(i * step, min(i * step + step, size)) for i, step, size in axes)

    @override
    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        """For chunks that only HDF5 can decode."""
        for region in map(self.get_chunk_region, chunk_indices):
            chunk = values = self._read_with_library(region)
            if get_region_shape(region) != self.chunk_shape:
                chunk = np.zeros(self.chunk_shape, self.dtype)
                chunk[get_full_region(get_region_shape(region))] = values
            yield chunk.reshape(-1).view(np.uint8).data
