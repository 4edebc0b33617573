"""The sizes of variable-length elements, read from their descriptors and not from the heap.

In the file, such an element is its length followed by the address of its values. HDF5 has no call
that gives the lengths without loading all the values.
"""

import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from shardmill.core.features import Array
from shardmill.input_formats.base import Region, get_region_shape
from shardmill.input_formats.chunks import ChunkDecoder
from shardmill.input_formats.contiguous import Buffer
from shardmill.input_formats.hdf5.handle import OpenDataset

_LENGTH_BYTES = _HEAP_INDEX_BYTES = 4
_LOADED_ROW_COUNT = 16


class ElementLayout(NamedTuple):
    """An element as it is stored in the file."""

    itemsize: int
    descriptors: list[tuple[int, int]]
    """For each variable-length part, the offset of its length and the bytes of one of its items."""

    def sum_sizes(self, elements: Array) -> Array:
        """The bytes that each of these stored elements refers to."""
        elements = np.ascontiguousarray(elements).reshape(elements.shape)
        sizes = np.zeros(elements.shape, np.int64)
        for offset, item_bytes in self.descriptors:
            sizes += elements.getfield(np.dtype("<u4"), offset).astype(np.int64) * item_bytes
        return sizes


def get_element_layout(datatype: Any, address_bytes: int) -> ElementLayout:
    """`datatype` has the sizes and offsets of memory, where a descriptor is a pointer."""
    descriptor_bytes = _LENGTH_BYTES + address_bytes + _HEAP_INDEX_BYTES
    if isinstance(datatype, h5t.TypeStringID) and datatype.is_variable_str():
        return ElementLayout(descriptor_bytes, [(0, 1)])
    if isinstance(datatype, h5t.TypeVlenID):
        return ElementLayout(descriptor_bytes, [(0, datatype.get_super().get_size())])
    if isinstance(datatype, h5t.TypeArrayID):
        item = get_element_layout(datatype.get_super(), address_bytes)
        count = datatype.get_size() // datatype.get_super().get_size()
        starts = range(0, count * item.itemsize, item.itemsize) if item.descriptors else ()
        descriptors = [(i + offset, size) for i in starts for offset, size in item.descriptors]
        return ElementLayout(count * item.itemsize, descriptors)
    size_difference, descriptors = 0, []
    if isinstance(datatype, h5t.TypeCompoundID):
        for index in sorted(range(datatype.get_nmembers()), key=datatype.get_member_offset):
            member_type = datatype.get_member_type(index)
            member = get_element_layout(member_type, address_bytes)
            start = datatype.get_member_offset(index) + size_difference
            descriptors += [(start + offset, size) for offset, size in member.descriptors]
            size_difference += member.itemsize - member_type.get_size()
    return ElementLayout(datatype.get_size() + size_difference, descriptors)


def measure_values(read: Callable[[Region], Array], region: Region) -> Array:
    """The sizes of elements whose descriptors have no address, by loading a few rows at a time."""
    if not region:
        return _measure_elements(read(region))
    sizes = np.zeros(get_region_shape(region), np.int64)
    for start in range(0, len(sizes), _LOADED_ROW_COUNT):
        block = sizes[start : start + _LOADED_ROW_COUNT]
        rows = slice(region[0].start + start, region[0].start + start + len(block))
        measured = _measure_elements(read((rows, *region[1:])))
        block[...] = measured.sum(axis=tuple(range(block.ndim, measured.ndim)))
    return sizes


def _measure_elements(values: Array) -> Array:
    sizes = np.zeros(values.shape, np.int64)
    for name in values.dtype.names or ():
        sizes += _measure_elements(values[name]).reshape(*values.shape, -1).sum(axis=-1)
    if values.dtype.kind == "O":
        lengths = (len(v) if isinstance(v, bytes) else getattr(v, "nbytes", 0) for v in values.flat)
        sizes.flat = list(lengths)
    return sizes


class FilteredDescriptors(ChunkDecoder):
    """Decodes chunks of descriptors whose filters only HDF5 can decode.

    Each chunk is copied into an in-memory dataset of opaque elements that has the same filters.
    """

    def __init__(self, dataset: OpenDataset, element: np.dtype[Any]) -> None:
        properties = dataset.id.get_create_plist()
        self._dataset, self._element, self._chunk_shape = dataset, element, dataset.chunk_shape
        self._filters = [properties.get_filter(i)[:3] for i in range(properties.get_nfilters())]
        file = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False, rdcc_nbytes=0)
        self._file = dataset.file.cleanup.enter_context(file)

    @override
    def decode_chunks(self, chunk_indices: list[int]) -> Iterator[Buffer]:
        for region in map(self._dataset.get_chunk_region, chunk_indices):
            origin = tuple(extent.start for extent in region)
            elements = np.zeros(self._chunk_shape, self._element)
            try:
                filter_mask, data = self._dataset.id.read_direct_chunk(origin)
            except (OSError, RuntimeError):  # It was never written, or reading will report it.
                pass
            else:
                copy = self._open_copy(filter_mask)
                copy.write_direct_chunk((0,) * len(origin), data)
                copy.read(h5s.ALL, h5s.ALL, elements)
            yield elements.tobytes()

    def _open_copy(self, filter_mask: int) -> Any:
        """A dataset of one chunk, without the filters that `filter_mask` marks as skipped."""
        name = str(filter_mask).encode()
        if name in self._file:
            return h5d.open(self._file.id, name)
        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_chunk(self._chunk_shape)
        for index, arguments in enumerate(self._filters):
            if not filter_mask >> index & 1:
                properties.set_filter(*arguments)
        datatype, space = h5t.py_create(self._element), h5s.create_simple(self._chunk_shape)
        return h5d.create(self._file.id, name, datatype, space, properties)
