"""Reads a virtual dataset from the sources that its layout names."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5t

from shardmill.core.features import Array
from shardmill.input_formats.base import Region, StorageReference, get_region_shape, shift_slice
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.hdf5 import selections
from shardmill.input_formats.hdf5.handle import OpenDataset
from shardmill.input_formats.hdf5.objects import convert_values
from shardmill.input_formats.hdf5.selections import Product
from shardmill.input_formats.hdf5.virtual_layout import Mapping, VirtualLayout

_MAX_SURPLUS_BYTES = 16 << 20
_MAX_CACHED_SOURCES = 64


class VirtualReader:
    def __init__(self, dataset: OpenDataset, layout: VirtualLayout) -> None:
        self._file, self._dtype, self._layout = dataset.file, dataset.dtype, layout
        self._fill_value = dataset.read_fill_value()[0] if layout.has_gaps else None
        self._open_source = dataset.open_source
        self._sources = BoundedCache[tuple[str, str], OpenDataset](_MAX_CACHED_SOURCES)

    def read(self, region: Region) -> Array:
        result = np.empty(get_region_shape(region), self._dtype)
        if self._fill_value is not None:
            result[...] = self._fill_value
        # Where mappings overlap, the last one applies, as in HDF5.
        for mapping, positions in self._find_mappings(region):
            self._copy_values(mapping, positions, result, region)
        return result

    def list_references(self, selection: Product) -> Iterator[StorageReference]:
        """The storage behind `selection`. It may include more if `selection` has gaps."""
        for mapping, positions in self._find_mappings(selections.get_bounding_region(selection)):
            for product in _project_positions(mapping, positions)[0]:
                yield from self._get_source(mapping).list_references(product)

    def _find_mappings(self, region: Region) -> Iterator[tuple[Mapping, Region]]:
        bounds = self._layout.bounds
        starts, stops = [axis.start for axis in region], [axis.stop for axis in region]
        for index in np.flatnonzero(((bounds[..., 0] < stops) & (bounds[..., 1] > starts)).all(1)):
            mapping = self._layout.mappings[index]
            positions = selections.find_positions(mapping.target, region)
            if 0 not in get_region_shape(positions):
                yield mapping, positions

    def _get_source(self, mapping: Mapping) -> OpenDataset:
        is_own = mapping.file == self._file.info
        file = self._file if is_own else self._file.links.get_file(mapping.file)
        key = (mapping.file.path, mapping.path)
        return self._sources.get_or_compute(key, lambda: self._open_source(file, mapping.path))

    def _copy_values(
        self, mapping: Mapping, positions: Region, result: Array, region: Region
    ) -> None:
        source = self._get_source(mapping)
        products, offset, cover = _project_positions(mapping, positions)
        source_regions = list(map(selections.get_bounding_region, products))
        sizes = get_region_shape(positions)
        surplus = sum(map(math.prod, map(get_region_shape, source_regions))) - math.prod(sizes)
        if surplus * source.dtype.itemsize > _MAX_SURPLUS_BYTES and math.prod(sizes) > 1:
            axis = next(axis for axis, size in enumerate(sizes) if size > 1)
            extent, middle = positions[axis], positions[axis].start + sizes[axis] // 2
            for half in (slice(extent.start, middle), slice(middle, extent.stop)):
                half_positions = (*positions[:axis], half, *positions[axis + 1 :])
                self._copy_values(mapping, half_positions, result, region)
            return
        indices = map(selections.make_array_index, products, source_regions)
        parts = list(map(operator.getitem, map(source.read_elements, source_regions), indices))
        cover_shape, inner_shape, values = get_region_shape(cover), source.dtype.shape, parts[0]
        if len(parts) > 1 or math.prod(cover_shape + inner_shape) != values.size:
            values = np.concatenate([part.reshape(-1, *inner_shape) for part in parts])
            values = values[offset : offset + math.prod(cover_shape)]
        crop: Any = (*map(shift_slice, positions, (extent.start for extent in cover)), ...)
        values = values.reshape(cover_shape + inner_shape)[crop]
        if source.dtype != self._dtype:
            data = values.astype(source.dtype.base, copy=False).tobytes()
            values = convert_values(data, h5t.py_create(source.dtype), sizes, self._dtype)
        target = selections.take_positions(mapping.target, positions)
        result[selections.make_array_index(target, region)] = values


def _project_positions(mapping: Mapping, positions: Region) -> tuple[list[Product], int, Region]:
    """The source elements that are needed for `positions` in the target of `mapping`.

    From the returned flat index on, they form the returned region, which contains `positions`.
    """
    target_shape = selections.get_shape(mapping.target)
    source_shape = selections.get_shape(mapping.source[0])
    is_aligned = [n for n in target_shape if n > 1] == [n for n in source_shape if n > 1]
    if is_aligned and len(mapping.source) == 1:
        slices = (extent for extent, size in zip(positions, target_shape, strict=True) if size > 1)
        source_positions = tuple(next(slices) if n > 1 else slice(0, 1) for n in source_shape)
        return [selections.take_positions(mapping.source[0], source_positions)], 0, positions
    # The selections differ in shape, so only ranges of flat indices correspond.
    first = int(np.ravel_multi_index([extent.start for extent in positions], target_shape))
    last = int(np.ravel_multi_index([extent.stop - 1 for extent in positions], target_shape))
    cover, start = selections.cover_flat_range(target_shape, first, last)
    start += mapping.offset
    stop = start + math.prod(get_region_shape(cover))
    products, offsets = [], []
    for product in mapping.source:
        count = selections.count_elements(product)
        if start < count and stop > 0:
            shape, last = selections.get_shape(product), min(stop, count) - 1
            source_positions, source_start = selections.cover_flat_range(shape, max(start, 0), last)
            products.append(selections.take_positions(product, source_positions))
            offsets.append(start - source_start)
        start, stop = start - count, stop - count
    return products, offsets[0], cover
