"""Computes the moments of a feature, without padding, and counts elements of overlapping tiles once.

An element belongs to the first kept tile that covers it. That depends only on earlier tiles, so a
task needs the filter results of the tiles in `list_preceding_tiles`, and nothing from other tasks.

Coverage is tracked per cell. Each axis is divided wherever a tile, or a slice of one, begins or ends,
so all elements of a cell are covered by the same tiles.
"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmill.core.batch import Batch
from shardmill.core.features import Array, Column, Indices, stack_samples
from shardmill.core.hashing import hash_keys
from shardmill.core.masks import (
    MISSING,
    PADDING,
    TileGeometry,
    Tiling,
    get_masks,
    get_tilings,
    map_columns,
)
from shardmill.core.statistics import Moments, MomentsAccumulator
from shardmill.steps.base import SampleRejectedError

Shape = tuple[int, ...]

_MAX_CHUNK_CELLS = 1 << 20


class FeatureAccumulator:
    """Measures the feature `name`, without its padding.

    After a Python function, overlapping tiles are measured both by source element and by sample,
    since only the merge of all tasks shows whether the function changed any value.
    """

    def __init__(self, name: str, accumulator: MomentsAccumulator) -> None:
        self._name, self._accumulator = name, accumulator
        self._per_sample: MomentsAccumulator | None = None
        self._is_changed = False

    def add_batch(self, batch: Batch, duplicates: Column | None = None) -> None:
        """`duplicates` is true for the elements that another tile contributes."""
        column, excluded = batch.arrays[self._name], None
        seeds = hash_keys(batch.keys) if self._accumulator.sample else None
        if (mask := get_masks(batch).get(self._name)) is not None:
            column = map_columns(_replace_missing, column, mask)
            excluded = map_columns(lambda codes: codes == PADDING, mask)
        if (tiling := get_tilings(batch).get(self._name)) and tiling.function_effect:
            self._per_sample = self._per_sample or copy.deepcopy(self._accumulator)
            self._is_changed |= tiling.function_effect == "changed"
        if self._per_sample:
            self._per_sample.add_column(column, excluded, seeds)
        if duplicates is not None and excluded is not None:
            duplicates = map_columns(np.logical_or, excluded, duplicates)
        if not self._is_changed:
            self._accumulator.add_column(
                column, excluded if duplicates is None else duplicates, seeds
            )

    def get_moments(self) -> Moments:
        if self._per_sample is None:
            return self._accumulator.get_moments()
        if self._is_changed:
            return replace(self._per_sample.get_moments(), is_fallback=True)
        return replace(self._accumulator.get_moments(), fallback=self._per_sample.get_moments())


def _replace_missing(values: Array, mask: Array) -> Array:
    is_missing = mask == MISSING
    return np.where(is_missing, np.nan, values) if is_missing.any() else values


def list_preceding_tiles(geometry: TileGeometry, tiles: range) -> Indices:
    """Returns ascending tile indices before `tiles`, including all that overlap one of `tiles`."""
    *outer_radii, inner_radius = _get_radii(geometry)
    index_strides = _get_c_strides(geometry.tile_counts)[:-1]
    first = max(tiles.start - int(np.dot(outer_radii, index_strides)) - inner_radius, 0)
    is_neighbor = np.zeros(tiles.start - first, bool)
    for offsets in itertools.product(*(range(-radius, radius + 1) for radius in outer_radii)):
        shift = int(np.dot(offsets, index_strides)) - first
        start, stop = tiles.start + shift - inner_radius, tiles.stop + shift + inner_radius
        is_neighbor[max(start, 0) : max(stop, 0)] = True
    return np.flatnonzero(is_neighbor) + first


@functools.lru_cache(maxsize=256)
def can_deduplicate(tiling: Tiling, kept_axes: tuple[int, ...]) -> bool:
    """Returns whether a source element has the same index on `kept_axes` in all of its tiles."""
    if tiling.function_effect == "changed":
        return False
    for shape, positions in _trace_positions(tiling) if kept_axes else ():
        kept_shape = [size if axis in kept_axes else 1 for axis, size in enumerate(positions.shape)]
        indices = np.full(shape, -1, np.int32)
        indices.reshape(-1)[positions] = np.arange(math.prod(kept_shape)).reshape(kept_shape)
        largest = indices.max(axis=tiling.geometry.overlapping_axes, keepdims=True)
        if ((indices != largest) & (indices >= 0)).any():
            return False
    return True


class _Footprint(NamedTuple):
    """The cells that remain of a tile of one shape after the steps."""

    cell_offsets: Indices
    """Flat cell indices, relative to the tile's origin."""
    element_cells: Indices
    """For each element of the sample, an index into `cell_offsets`."""


class _Cells(NamedTuple):
    tile_offsets: Indices
    """The difference in flat cell index between neighbouring tiles, for each tiled axis."""
    row_size: int
    """The number of cells under the tiles that share their first coordinate."""
    footprints: dict[Shape, _Footprint]


class Coverage:
    """Records which cells are covered, for `tiles` and the tiles that precede them."""

    def __init__(self, tiling: Tiling, tiles: range) -> None:
        geometry = self._geometry = tiling.geometry
        self._cells = cells = _divide_into_cells(tiling)
        tiles_per_row = math.prod(geometry.tile_counts[1:])
        first_tile = int(list_preceding_tiles(geometry, tiles).min(initial=tiles.start))
        self._first_row = first_tile // tiles_per_row
        row_count = (tiles.stop - 1) // tiles_per_row - self._first_row
        size = row_count * int(cells.tile_offsets[0]) + cells.row_size
        # Each tile has a lower priority than all that were added before it. Zero is uncovered.
        self._priorities = np.zeros(size, np.uint32)
        self._next_priority = 2**32 - 1

    def add_tiles(self, tile_indices: Indices) -> None:
        """Marks the cells of kept tiles as covered."""
        footprints = self._cells.footprints.values()
        cell_count = max(len(footprint.cell_offsets) for footprint in footprints)
        chunk_size = _MAX_CHUNK_CELLS // (cell_count + 1) + 1
        for start in range(0, len(tile_indices), chunk_size):
            self._cover_cells(tile_indices[start : start + chunk_size])

    def find_duplicates(self, tile_indices: Indices) -> Column:
        """Adds the tiles. Returns for each element whether an earlier tile also contains it."""
        samples: dict[int, Array] = {}
        for rows, footprint, cell_indices, priorities in self._cover_cells(tile_indices):
            is_duplicate = self._priorities[cell_indices] != priorities[:, np.newaxis]
            duplicates: Array = is_duplicate.take(footprint.element_cells, axis=1)
            if len(rows) == len(tile_indices):
                return duplicates
            samples.update(zip(rows.tolist(), map(np.asarray, duplicates), strict=True))
        return stack_samples([samples[row] for row in range(len(tile_indices))])

    def _cover_cells(
        self, tile_indices: Indices
    ) -> list[tuple[Indices, _Footprint, Indices, Array]]:
        """Returns for each tile shape its rows in `tile_indices`, and their cells and priorities."""
        geometry = self._geometry
        coordinates = geometry.get_coordinates(tile_indices)
        coordinates[:, 0] -= self._first_row
        origins = coordinates @ self._cells.tile_offsets
        priorities = (self._next_priority - np.arange(len(tile_indices))).astype(np.uint32)
        self._next_priority -= len(tile_indices)
        extents, groups = geometry.get_extents(tile_indices), []
        for shape, footprint in self._cells.footprints.items():
            has_shape = (extents == shape[: extents.shape[1]]).all(axis=1) | geometry.is_padded
            rows = np.flatnonzero(has_shape)
            cell_indices = origins[rows, np.newaxis] + footprint.cell_offsets
            repeated = np.repeat(priorities[rows], cell_indices.shape[1])
            np.maximum.at(self._priorities, cell_indices.reshape(-1), repeated)
            groups.append((rows, footprint, cell_indices, priorities[rows]))
        return groups


@functools.lru_cache(maxsize=8)
def _divide_into_cells(tiling: Tiling) -> _Cells:
    geometry, traces = tiling.geometry, list(_trace_positions(tiling))
    full_shape = np.max([shape for shape, _ in traces], axis=0).tolist()
    boundaries: list[set[int]] = [{0} for _ in full_shape]
    for shape, positions in traces:
        is_selected = np.zeros(shape, bool)
        is_selected.reshape(-1)[positions] = True
        for axis, size in enumerate(shape):
            other_axes = tuple(other for other in range(len(shape)) if other != axis)
            differs = np.diff(is_selected, axis=axis).any(axis=other_axes)
            boundaries[axis].update((np.flatnonzero(differs) + 1).tolist(), [size])

    axis_cells, cell_strides, grid_shape = [], [], []
    for axis, size in enumerate(full_shape):
        period = geometry.strides[axis] if axis in geometry.overlapping_axes else max(size, 1)
        residues = np.unique(np.array([*boundaries[axis]]) % period)
        periods, remainders = np.divmod(np.arange(size), period)
        axis_cells.append(periods * len(residues) + residues.searchsorted(remainders, "right") - 1)
        cell_strides.append(len(residues))
        tile_count = geometry.tile_counts[axis] if 0 < axis < len(geometry.tile_counts) else 1
        grid_shape.append((tile_count - 1) * len(residues) + int(axis_cells[-1].max(initial=0)) + 1)

    flat_strides = _get_c_strides(tuple(grid_shape))
    footprints = {}
    for shape, positions in traces:
        axes = zip(axis_cells, shape, flat_strides, strict=True)
        offsets = functools.reduce(np.add.outer, (cells[:n] * step for cells, n, step in axes))
        element_offsets = offsets.reshape(-1)[positions]
        cell_offsets = np.unique(element_offsets)
        footprints[shape] = _Footprint(cell_offsets, cell_offsets.searchsorted(element_offsets))
    tile_offsets = (flat_strides * cell_strides)[: len(geometry.tile_counts)]
    return _Cells(tile_offsets, math.prod(grid_shape), footprints)


def _trace_positions(tiling: Tiling) -> Iterator[tuple[Shape, Array]]:
    """Yields each tile shape that the steps accept, and each output element's flat index in it."""
    geometry = tiling.geometry
    corner_tiles = np.array([0, math.prod(geometry.tile_counts) - 1])
    extents = [geometry.tile_shape] if geometry.is_padded else geometry.get_extents(corner_tiles)
    for extent in itertools.product(*(np.unique(sizes).tolist() for sizes in np.array(extents).T)):
        shape = (*extent, *tiling.untiled_shape)
        positions = np.arange(math.prod(shape), dtype=np.int32).reshape(1, *shape)
        with contextlib.suppress(SampleRejectedError):
            for step in tiling.steps:
                positions = step.transform_values(positions)
            yield shape, positions[0, ...]


def _get_radii(geometry: TileGeometry) -> list[int]:
    """Returns for each axis how many tiles on either side of a tile overlap it."""
    axes = zip(geometry.tile_shape, geometry.strides, geometry.tile_counts, strict=True)
    return [min((size - 1) // stride, count - 1) for size, stride, count in axes]


def _get_c_strides(shape: Shape) -> Indices:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
