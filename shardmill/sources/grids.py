"""Divides the arrays of one location into indexed samples: rows or tiles."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Column, Indices, format_shape, stack_samples
from shardmill.core.masks import TileGeometry
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import Region, Shape, get_full_region, get_region_shape
from shardmill.sources.base import Partition, Windows
from shardmill.sources.feature_arrays import FeatureArray
from shardmill.sources.layout import Layout

_FEATURE_PARTITION_BYTES = 40 << 10
_MAX_PARTITION_BYTES = 96 << 20
_MAX_GAP_BYTES = 64 << 10

Arrays = Mapping[str, FeatureArray]
type Grid = Rows | Tiles


class TileWindows(Windows):
    """`Windows` with the geometry of all tiled axes."""

    geometry: TileGeometry
    tiled_features: frozenset[str]


def get_partition_bytes(feature_count: int) -> int:
    """Each partition opens each feature, so wide tables get larger partitions to stay linear."""
    target_bytes = max(TUNING.partition_bytes, feature_count * _FEATURE_PARTITION_BYTES)
    return min(target_bytes, _MAX_PARTITION_BYTES)


def get_row_axis(axis: int, shape: Shape) -> int | None:
    """Returns the non-negative row axis, or None if `shape` has no such axis."""
    if len(shape) == 1:
        return 0
    return axis % len(shape) if -len(shape) <= axis < len(shape) else None


def _create_shape_error(requirement: str, arrays: Arrays, mismatched_name: str) -> Invalid:
    names = dict.fromkeys([next(iter(arrays)), mismatched_name])
    shapes = (f"'{name}' is {format_shape(arrays[name].shape)}" for name in names)
    return Invalid(RejectionReason.WRONG_SHAPE, f"{requirement}, but {' and '.join(shapes)}.")


class Rows:
    """Raises `Invalid` unless `arrays`, which excludes scalars, have equal row counts."""

    windows = None

    def __init__(self, axis: int, arrays: Arrays) -> None:
        self._requested_axis, self.count = axis, -1
        # MATLAB has no 1-D arrays, so a column vector may be as long as the others' row axis.
        for name, array in sorted(arrays.items(), key=lambda item: item[1].shape[1:] == (1,)):
            if array.shape == (self.count, 1):
                continue
            if (row_axis := get_row_axis(axis, array.shape)) is None:
                raise _create_shape_error(f"rows lie on axis {axis}", {name: array}, name)
            if self.count not in (-1, array.shape[row_axis]):
                raise _create_shape_error("all features need the same number of rows", arrays, name)
            self.count = array.shape[row_axis]

    def _get_axis(self, array: FeatureArray) -> int:
        is_column = array.shape == (self.count, 1)
        return 0 if is_column else get_row_axis(self._requested_axis, array.shape) or 0

    def get_sample_shape(self, array: FeatureArray) -> Shape:
        axis = self._get_axis(array)
        return array.shape[:axis] + array.shape[axis + 1 :]

    def count_elements(self, array: FeatureArray) -> int:
        return math.prod(self.get_sample_shape(array))

    def get_rows_per_chunk(self, array: FeatureArray) -> int:
        """Returns the count of consecutive samples that share chunks."""
        chunks = array.stored.chunk_shape
        return max(1, min(chunks[self._get_axis(array)], self.count)) if chunks else 1

    def read(self, array: FeatureArray, sample_indices: Indices) -> Column:
        runs = [sample_indices]
        if sample_indices[-1] - sample_indices[0] >= len(sample_indices):
            row_bytes = self.count_elements(array) * array.stored.dtype.itemsize
            step = _MAX_GAP_BYTES // max(row_bytes, 1) + 1
            if array.stored.chunk_shape:
                step = self.get_rows_per_chunk(array)
            runs = np.split(sample_indices, np.flatnonzero(np.diff(sample_indices // step) > 1) + 1)
        parts = [self._read_run(array, run) for run in runs]
        return array.to_column(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _read_run(self, array: FeatureArray, sample_indices: Indices) -> Array:
        axis, first, last = self._get_axis(array), int(sample_indices[0]), int(sample_indices[-1])
        region = get_full_region(array.shape)
        values = array.read((*region[:axis], slice(first, last + 1), *region[axis + 1 :]))
        values = np.moveaxis(values, axis, 0) if axis else values
        return values if len(values) == len(sample_indices) else values[sample_indices - first]


def count_tiles(layout: Layout, shape: Shape, edge: str | None) -> Shape:
    """Returns the tile count along each tiled axis."""
    counts = []
    for size, tile, stride in zip(shape, layout.tile or (), get_tile_strides(layout), strict=False):
        full_count = max((size - tile) // stride + 1, 0)
        covered = (full_count - 1) * stride + tile if full_count else 0
        counts.append(full_count + (edge != "drop" and max(covered, full_count * stride) < size))
    return tuple(counts)


def get_tile_strides(layout: Layout) -> Shape:
    stride = layout.stride or layout.tile or ()
    return stride * len(layout.tile or ()) if len(stride) == 1 else stride


def describe_uneven_edge(layout: Layout, shape: Shape) -> str | None:
    """Returns the error for an unset `edge`, or None if all tiles of `shape` are whole."""
    if count_tiles(layout, shape, "drop") == count_tiles(layout, shape, "keep"):
        return None
    return (
        f"tiles of {format_shape(layout.tile or ())} leave an uneven edge of {format_shape(shape)}. "
        "Choose --edge drop, --edge pad (with zeros) or --edge keep (as smaller tiles)."
    )


class Tiles:
    """Tiles are indexed in C order. They cover the leading axes, and keep the others whole."""

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        self._tile, self._stride = layout.tile or (), get_tile_strides(layout)
        self._rank, self._keeps_edge = len(self._tile), layout.edge == "keep"
        self._shape = next(iter(arrays.values())).shape[: self._rank]
        for name, array in arrays.items():
            if len(array.shape) < self._rank:
                raise _create_shape_error(f"a tile has {self._rank} axes", {name: array}, name)
            if array.shape[: self._rank] != self._shape:
                raise _create_shape_error("all features must agree on the tiled axes", arrays, name)
            if array.is_ragged:
                detail = f"'{name}' is ragged, and so cannot be tiled."
                raise Invalid(RejectionReason.WRONG_SHAPE, detail)
        edge_problem = describe_uneven_edge(layout, self._shape)
        if edge_problem and layout.edge is None:
            raise Invalid(RejectionReason.UNEVEN_EDGE, edge_problem)
        self.drops_edge = bool(edge_problem) and layout.edge == "drop"
        self._counts = counts = count_tiles(layout, self._shape, layout.edge)
        self.count = math.prod(counts)
        geometry = TileGeometry(self._shape, self._tile, self._stride, counts, layout.edge == "pad")
        self.windows = TileWindows(self._tile[0], self._stride[0], counts[0], math.prod(counts[1:]))
        self.windows.geometry, self.windows.tiled_features = geometry, frozenset(arrays)

    def get_sample_shape(self, array: FeatureArray) -> tuple[int | None, ...]:
        sides: list[int | None] = list(self._tile)
        for axis, count in enumerate(self._counts):
            last = self._shape[axis] - (count - 1) * self._stride[axis]
            if self._keeps_edge and last < self._tile[axis]:
                sides[axis] = last if count == 1 else None
        return (*sides, *array.shape[self._rank :])

    def count_elements(self, array: FeatureArray) -> int:
        """Returns the maximum element count of one sample."""
        tile = map(min, self._tile, self._shape) if self._keeps_edge else self._tile
        return math.prod([*tile, *array.shape[self._rank :]])

    def get_rows_per_chunk(self, array: FeatureArray) -> int:
        for axis, chunk in enumerate((array.stored.chunk_shape or ())[: self._rank]):
            stride = self._stride[axis]
            if stride % chunk and self._counts[axis] > 1:
                # If tiles and chunks rarely align, up to one chunk in four is read twice.
                steps = min(math.lcm(chunk, stride) // stride, -(-4 * chunk // stride))
                return max(1, min(steps, self._counts[axis]) * math.prod(self._counts[axis + 1 :]))
        return 1

    def read(self, array: FeatureArray, sample_indices: Indices) -> Column:
        corners = self.windows.geometry.get_coordinates(sample_indices) * self._stride
        parts = [self._extract_tiles(array, *part) for part in self._group_tiles(corners)]
        tiles = parts[0] if len(parts) == 1 else np.concatenate(parts)
        sizes = np.minimum(self._tile, np.subtract(self._shape, corners))
        if not self._keeps_edge or (sizes == self._tile).all():
            return tiles
        regions = map(get_full_region, sizes.tolist())
        return stack_samples([tile[region] for tile, region in zip(tiles, regions, strict=True)])

    def _group_tiles(self, corners: Indices) -> Iterator[tuple[Region, Indices]]:
        """Groups the tiles at `corners` into regions with at most 25% other elements."""
        low = corners.min(axis=0)
        high = np.minimum(corners.max(axis=0) + self._tile, self._shape)
        region = tuple(map(slice, low.tolist(), high.tolist()))
        if math.prod(get_region_shape(region)) <= 1.25 * len(corners) * math.prod(self._tile):
            yield region, corners - low
            return
        axis = int(np.argmax(corners[0] != corners[-1]))
        changes = np.flatnonzero(np.diff(corners[:, axis])) + 1
        for first, last in itertools.pairwise([0, changes[len(changes) // 2], len(corners)]):
            yield from self._group_tiles(corners[first:last])

    def _extract_tiles(self, array: FeatureArray, region: Region, corners: Indices) -> Array:
        values = array.read(region + get_full_region(array.shape[self._rank :]))
        padded_shape = (*(corners.max(axis=0) + self._tile).tolist(), *values.shape[self._rank :])
        if padded_shape != values.shape:
            padded = np.full(padded_shape, b"" if values.dtype == object else 0, values.dtype)
            padded[get_full_region(values.shape)] = values
            values = padded
        if len(corners) == 1:
            return values[np.newaxis]
        axes = range(self._rank)
        views = sliding_window_view(values, self._tile, tuple(axes))
        views = np.moveaxis(views, [i - self._rank for i in axes], [i + self._rank for i in axes])
        return np.asarray(views[tuple(corners.T)])


def get_sample_offsets(partition: Partition, sample_indices: Indices) -> Indices:
    """Returns the index of each row, or the offsets of each tile on the tiled axes."""
    if not isinstance(partition.windows, TileWindows):
        return sample_indices.astype(np.int64)
    geometry = partition.windows.geometry
    return np.asarray(geometry.get_coordinates(sample_indices) * geometry.strides, np.int64)
