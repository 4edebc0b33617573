"""The feature arrays and constants of one location in its open files."""

import contextlib
import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from shardmill.core.columns import get_column_size_bytes
from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Column, Field, Indices, get_dtype_name
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import Address
from shardmill.sources.base import MAX_SAMPLE_BYTES
from shardmill.sources.feature_arrays import FeatureArray
from shardmill.sources.grids import Grid, Rows, Tiles, get_row_axis
from shardmill.sources.layout import Origins
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.patterns import TILE_EXTENT
from shardmill.sources.value_types import convert_values


class SampleArrays:
    """Raises `Invalid` if a feature is missing. It reads no array until it is asked for samples."""

    def __init__(self, opened: OpenedInput, location: str, origins: Origins) -> None:
        self.opened, self.location, self.origins = opened, location, origins
        self.feature_arrays: dict[str, FeatureArray] = {}
        self.divided_arrays: dict[str, FeatureArray] = {}
        self.constants: dict[str, Array] = {}
        self.grid: Grid | None = None
        for name, origin in origins.items():
            if origin.is_array:
                array = opened.open_array(origin, location)
                try:
                    stored = convert_values(array.stored, origin, name)
                except Invalid as error:  # The samples can still be counted.
                    stored = replace(array.stored, problem=array.stored.problem or error)
                array = array if stored is array.stored else FeatureArray.from_array(stored, name)
                self.feature_arrays[name] = array
            elif origin.part == TILE_EXTENT:  # `annotate_tiles` sets the value for each tile.
                self.constants[name] = np.array(opened.layout.tile, np.int64)
            else:
                self.constants[name] = opened.read_constant(origin, location)

    def select_divisible_arrays(self) -> dict[str, FeatureArray]:
        arrays = self.feature_arrays.items()
        return {name: a for name, a in arrays if a.shape and not self.origins[name].repeat}

    def divide_into_samples(self) -> None:
        """Creates the `grid` of rows or tiles, if any. Scalars and constants repeat in each."""
        if (layout := self.opened.layout).sample not in ("row", "tile", "window"):
            return
        if not (arrays := self.select_divisible_arrays()):
            detail = f"a {layout.sample} needs an array with at least one axis."
            raise Invalid(RejectionReason.WRONG_SHAPE, detail)
        self.grid = Tiles(layout, arrays) if layout.tile else Rows(layout.axis, arrays)
        self.divided_arrays = arrays

    def get_field(self, name: str) -> Field:
        if (value := self.constants.get(name)) is not None:
            return Field(get_dtype_name(value.dtype), value.shape)
        array = self.feature_arrays[name]
        grid = self.grid if name in self.divided_arrays else None
        shape = grid.get_sample_shape(array) if grid else array.shape
        return Field(array.dtype, (None,) if array.is_ragged else shape)

    @functools.cached_property
    def sizes(self) -> dict[str, float]:
        """The byte size of each feature in one sample."""
        sizes: dict[str, float] = {n: get_column_size_bytes(v) for n, v in self.constants.items()}
        with_heap = self._select_heap_arrays()
        for name, array in self.feature_arrays.items():
            grid = self.grid if name in self.divided_arrays else None
            count = grid.count_elements(array) if grid else math.prod(array.shape)
            sizes[name] = count * array.get_element_bytes(with_heap=name in with_heap)
        return sizes

    def _select_heap_arrays(self) -> dict[str, FeatureArray]:
        """Returns one feature for each heap, which the fields of a compound array share."""
        arrays = self.feature_arrays
        names = {id(array.stored.heap_sizes): name for name, array in arrays.items()}
        return {name: arrays[name] for name in names.values() if arrays[name].stored.heap_sizes}

    def measure_samples(self, rows: range) -> Array | None:
        """Returns the byte size of each of `rows`, or None if all equal the sum of `sizes`."""
        measured = {}
        is_first_axis = not (self.opened.layout.axis or self.opened.layout.tile)
        for name, array in self._select_heap_arrays().items():
            heap_sizes = array.stored.heap_sizes
            if not (self.grid and heap_sizes and heap_sizes.shape) or array.stored.problem:
                continue
            if name in self.divided_arrays and (is_first_axis or heap_sizes.shape == array.shape):
                with contextlib.suppress(Invalid):  # Reading will report it.
                    size_array = FeatureArray(heap_sizes, "int64", is_ragged=False)
                    column = self.grid.read(size_array, np.arange(rows.start, rows.stop))
                    measured[name] = _sum_samples(column) + array.stored.dtype.itemsize
        fixed_bytes = sum(size for name, size in self.sizes.items() if name not in measured)
        return np.asarray(fixed_bytes + sum(measured.values())) if measured else None

    def get_address(self, name: str) -> Address | None:
        """None unless the samples are contiguous in the input file, and need no conversion."""
        array, layout = self.feature_arrays.get(name), self.opened.layout
        if not array or self.origins[name].file or self.origins[name].repeat:
            return None
        if self.grid and (layout.tile or get_row_axis(layout.axis, array.shape) != 0):
            return None
        dtype = array.stored.dtype
        return array.stored.address if dtype.kind in "biufc" and dtype.isnative else None

    def find_problem(self) -> Invalid | None:
        """Returns the first problem that the metadata shows."""
        arrays = self.feature_arrays
        for name, array in arrays.items():
            if array.stored.problem:
                return self.opened.annotate_error(array.stored.problem, self.origins[name])
        # An image and its mask that are aligned as stored must stay aligned after rotation.
        rotated = {name: a.shape[:2] for name, a in arrays.items() if a.stored.is_rotated}
        for (name, size), other in itertools.product(rotated.items(), arrays):
            if other not in rotated and size != size[::-1] == arrays[other].shape[:2]:
                detail = f"'{name}' is {size} once its EXIF orientation is applied, and '{other}' "
                detail += f"is {size[::-1]} and has none. Remove the tag, or rotate the other file."
                return Invalid(RejectionReason.WRONG_SHAPE, detail)
        if (sample_bytes := sum(self.sizes.values())) > MAX_SAMPLE_BYTES:
            name = max(self.sizes, key=self.sizes.__getitem__)
            detail = f"a sample has {sample_bytes:,.0f} bytes ('{name}' is {self.get_field(name)}),"
            detail += " but a record holds at most 2 GiB. Cut it up with --sample row or --tile."
            return Invalid(RejectionReason.TOO_LARGE, detail)
        return None

    def read_sample(self, name: str, as_float32: bool = False) -> Array:
        """Reads one feature of the location as one sample."""
        if name in self.constants:
            return self.constants[name]
        try:
            return self.feature_arrays[name].read_sample(as_float32)
        except Invalid as error:
            raise self.opened.annotate_error(error, self.origins[name]) from None

    def read_rows(self, name: str, sample_indices: Indices) -> Column:
        """Reads one feature of the given rows or tiles."""
        if not (self.grid and name in self.divided_arrays):
            value = self.read_sample(name)
            return np.broadcast_to(value, (len(sample_indices), *value.shape))
        try:
            return self.grid.read(self.divided_arrays[name], sample_indices)
        except Invalid as error:
            raise self.opened.annotate_error(error, self.origins[name]) from None


def _sum_samples(column: Column) -> Array:
    if isinstance(column, list):
        return np.array([sample.sum() for sample in column])
    return np.asarray(column.reshape(len(column), -1).sum(axis=1))
