"""Per-element metadata of a batch: padding, missing values and the positions of tiles.

A source attaches masks with `add_mask`. `steps.masking.track_masks` propagates them through the
steps, and statistics and normalisation read them. A batch without masks is a plain `Batch`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, override

import numpy as np

from shardmill.core.batch import Batch
from shardmill.core.features import Array, Column, Indices, take_samples

VALID = np.uint8(0)
MISSING = np.uint8(1)
"""Counted as non-finite in statistics, and NaN after normalisation. Filters see the stored value."""
PADDING = np.uint8(2)
"""Excluded from statistics and filters, and zero after normalisation."""


@dataclass(frozen=True)
class TileGeometry:
    """The tiles of one array, indexed in C order. Each tuple has one entry per tiled axis."""

    array_shape: tuple[int, ...]
    tile_shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile_counts: tuple[int, ...]
    is_padded: bool

    @property
    def overlapping_axes(self) -> tuple[int, ...]:
        axes = enumerate(zip(self.tile_shape, self.strides, self.tile_counts, strict=True))
        return tuple(axis for axis, (size, stride, count) in axes if stride < size and count > 1)

    def get_coordinates(self, tile_indices: Indices) -> Indices:
        """Returns the grid coordinates of the tiles, one row per tile."""
        return np.stack(np.unravel_index(tile_indices, self.tile_counts), axis=1)

    def get_extents(self, tile_indices: Indices) -> Indices:
        """Returns the shapes of the tiles without padding, one row per tile."""
        remaining = self.array_shape - self.get_coordinates(tile_indices) * self.strides
        extents: Indices = np.minimum(self.tile_shape, remaining)
        return extents


class IndexingStep(Protocol):
    """A step that selects or reorders elements by index, such as a slice."""

    def transform_values(self, values: Array) -> Array: ...


@dataclass(frozen=True)
class Tiling:
    """Maps the elements of a feature's samples to the elements of its source array."""

    geometry: TileGeometry
    untiled_shape: tuple[int, ...]
    steps: tuple[IndexingStep, ...] = ()
    """The indexing steps that have been applied to the tiles since they were read."""
    function_effect: Literal["unchanged", "changed"] | None = None
    """What Python functions did to the values of this batch, if any has run. Statistics are by
    sample if they changed the feature in any batch."""


@dataclass(frozen=True, slots=True)
class MaskedBatch(Batch):
    """A batch with per-element metadata for some of its features."""

    masks: Mapping[str, Column]
    """`VALID`, `MISSING` or `PADDING` for each element, in the shape of the feature's column."""
    tilings: Mapping[str, Tiling]
    """For features whose samples are overlapping tiles, and therefore share source elements."""

    @override
    def take(self, indices: Indices | slice) -> Batch:
        masks = {name: take_samples(mask, indices) for name, mask in self.masks.items()}
        return attach_masks(Batch.take(self, indices), masks, self.tilings)

    @override
    def replace_column(self, name: str, column: Column) -> Batch:
        """Discards the mask and tiling of `name`, which may not apply to `column`."""
        masks = {other: mask for other, mask in self.masks.items() if other != name}
        tilings = {other: tiling for other, tiling in self.tilings.items() if other != name}
        return attach_masks(Batch.replace_column(self, name, column), masks, tilings)


def get_masks(batch: Batch) -> Mapping[str, Column]:
    return batch.masks if isinstance(batch, MaskedBatch) else {}


def get_tilings(batch: Batch) -> Mapping[str, Tiling]:
    return batch.tilings if isinstance(batch, MaskedBatch) else {}


def attach_masks(batch: Batch, masks: Mapping[str, Column], tilings: Mapping[str, Tiling]) -> Batch:
    """Returns `batch` with exactly these masks and tilings."""
    if masks or tilings:
        return MaskedBatch(batch.arrays, batch.keys, masks, tilings)
    return Batch(batch.arrays, batch.keys)


def add_mask(batch: Batch, name: str, mask: Column) -> Batch:
    """Merges `mask` into the mask of the feature `name`. `PADDING` overrides `MISSING`."""
    masks = get_masks(batch)
    if name in masks:
        mask = map_columns(np.maximum, masks[name], mask)
    return attach_masks(batch, {**masks, name: mask}, get_tilings(batch))


def select_feature(batch: Batch, name: str) -> Batch:
    """Returns a batch of only the feature `name`, with its mask and tiling."""
    masks = {name: get_masks(batch)[name]} if name in get_masks(batch) else {}
    tilings = {name: get_tilings(batch)[name]} if name in get_tilings(batch) else {}
    return attach_masks(Batch({name: batch.arrays[name]}, batch.keys), masks, tilings)


def map_columns(function: Callable[..., Array], *columns: Column) -> Column:
    """Applies an elementwise `function` to columns of equal shapes, which may be ragged."""
    if all(isinstance(column, np.ndarray) for column in columns):
        return function(*columns)
    return [np.asarray(function(*samples)) for samples in zip(*columns, strict=True)]


def find_samples_with(mask: Column, code: np.uint8) -> Array:
    """Returns for each sample whether any of its elements is marked `code`."""
    if isinstance(mask, list):
        return np.array([(sample == code).any() for sample in mask], bool)
    return np.asarray((mask == code).any(axis=tuple(range(1, mask.ndim))))
