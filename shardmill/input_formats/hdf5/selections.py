"""HDF5 dataspace selections as Cartesian products of indices, and arithmetic on them."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5s

from shardmill.core.errors import Invalid
from shardmill.core.features import Indices
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import Region, Shape

AxisIndices = range | Indices
"""Increasing indices on one axis."""

Product = tuple[AxisIndices, ...]
"""The elements whose index on every axis is listed for that axis."""

_MAX_LISTED_INDICES = 1 << 28
_MAX_BOUNDS_PER_PRODUCT = 4096


class Hyperslab(NamedTuple):
    """One axis of a regular selection. `count` or `block` may be `h5s.UNLIMITED`."""

    start: int
    stride: int
    block_count: int
    block: int

    @property
    def is_unlimited(self) -> bool:
        return h5s.UNLIMITED in (self.block_count, self.block)

    def count_below(self, stop: int) -> int:
        """The number of indices below `stop`, on an unlimited axis."""
        length = max(stop - self.start, 0)
        if self.block == h5s.UNLIMITED:
            return length
        return length // self.stride * self.block + min(length % self.stride, self.block)

    def list_indices(self, unlimited_count: int = 0) -> AxisIndices:
        """All indices, or the first `unlimited_count` of an unlimited axis."""
        count = unlimited_count if self.is_unlimited else self.block_count * self.block
        if count <= self.block or self.stride == self.block:
            return range(self.start, self.start + count)
        if self.block == 1:
            return range(self.start, self.start + count * self.stride, self.stride)
        _validate_index_count(count)
        blocks, offsets = np.divmod(np.arange(count), self.block)
        return np.asarray(self.start + blocks * self.stride + offsets, np.int64)


def get_hyperslabs(space: Any) -> list[Hyperslab]:
    """The axes of a regular selection. Empty for any other kind."""
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return []
    return [Hyperslab(*axis) for axis in zip(*space.get_regular_hyperslab(), strict=True)]


def list_products(space: Any, shape: Shape, unlimited_count: int = 0) -> list[Product]:
    """Splits the selection of `space` in an array of `shape` into products, in C order."""
    select_type = space.get_select_type()
    if select_type == h5s.SEL_NONE:
        return []
    if select_type == h5s.SEL_ALL:
        products = [tuple[AxisIndices, ...](map(range, shape))]
    elif hyperslabs := get_hyperslabs(space):
        products = [tuple(axis.list_indices(unlimited_count) for axis in hyperslabs)]
    else:
        products = _split_blocks(space.get_select_hyper_blocklist().astype(np.int64))
    return [product for product in products if count_elements(product)]


def _split_blocks(blocks: Indices) -> list[Product]:
    """`blocks` has the first and the last corner of each of some disjoint regions."""
    if not blocks.shape[2]:
        return [()]
    starts, stops = blocks[:, 0, 0], blocks[:, 1, 0] + 1
    groups: list[tuple[list[range], Product]] = []
    for start, stop in itertools.pairwise(np.union1d(starts, stops).tolist()):
        inside = blocks[(starts <= start) & (start < stops), :, 1:]
        inner_products = _split_blocks(inside) if len(inside) else []
        rows = [range(start, stop)]
        if len(inner_products) > 1:
            rows = [range(index, index + 1) for index in rows[0]]
        for row, inner in itertools.product(rows, inner_products):
            if not groups or not all(map(np.array_equal, groups[-1][1], inner)):
                groups.append(([], inner))
            groups[-1][0].append(row)
    return [(rows[0] if len(rows) == 1 else np.concatenate(rows), *inner) for rows, inner in groups]


def get_shape(product: Product) -> Shape:
    return tuple(map(len, product))


def count_elements(product: Product) -> int:
    return math.prod(map(len, product))


def get_bounding_region(product: Product) -> Region:
    return tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in product)


def find_positions(product: Product, region: Region) -> Region:
    """The part of `product` inside `region`, as positions in its lists of indices."""
    axes = zip(product, region, strict=True)
    return tuple(slice(bisect_left(axis, s.start), bisect_left(axis, s.stop)) for axis, s in axes)


def take_positions(product: Product, positions: Region) -> Product:
    return tuple(axis[extent] for axis, extent in zip(product, positions, strict=True))


def make_array_index(product: Product, region: Region) -> Any:
    """The numpy index of `product` in an array that holds `region`."""
    origins = [extent.start for extent in region]
    axes = zip(product, origins, strict=True)
    slices = [slice(a.start - i, a.stop - i, a.step) for a, i in axes if isinstance(a, range)]
    is_regular = len(slices) == len(product)
    return (*slices, ...) if is_regular else np.ix_(*map(np.subtract, product, origins))


def cover_flat_range(shape: Shape, first: int, last: int) -> tuple[Region, int]:
    """The smallest region that is contiguous in C order and holds the flat indices `first` to `last`.

    Also returns the flat index at which it starts.
    """
    region, offset = [], 0
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        start, stop = first // stride % size, last // stride % size + 1
        region.append(slice(start, stop))
        offset += start * stride
        if stop - start > 1:
            break
    return (*region, *(slice(0, size) for size in shape[len(region) :])), offset


def list_bounds(product: Product) -> list[tuple[tuple[int, int, int], ...]]:
    """`product` as regions of start, stop and step. Too many of them become its bounding region."""
    axes = [
        [(axis.start, axis[-1] + 1, axis.step)]
        if isinstance(axis, range)
        else [(start, stop, 1) for start, stop in _list_runs(axis).tolist()]
        for axis in product
    ]
    if math.prod(map(len, axes)) > _MAX_BOUNDS_PER_PRODUCT:
        axes = [runs if len(runs) == 1 else [(runs[0][0], runs[-1][1], 1)] for runs in axes]
    return list(itertools.product(*axes))


def find_uncovered_index(products: Sequence[Product], shape: Shape) -> Shape | None:
    """The first element of an array of `shape` that is in none of `products`."""
    if 0 in shape:
        return None
    runs = [[_list_runs(product[axis]) for product in products] for axis in range(len(shape))]
    # Between two consecutive edges, all indices of an axis are in the same products.
    edges = [
        np.unique(np.concatenate([[0, size], *(run.ravel() for run in axis_runs)]))
        for size, axis_runs in zip(shape, runs, strict=True)
    ]
    _validate_index_count(math.prod(len(axis) - 1 for axis in edges))
    covered = np.zeros([len(axis) - 1 for axis in edges], bool)
    for product_index in range(len(products)):
        cells = []
        for axis_edges, axis_runs in zip(edges, runs, strict=True):
            starts, stops = np.searchsorted(axis_edges, axis_runs[product_index]).T
            lengths = stops - starts
            cells.append(np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum()))
        covered[np.ix_(*cells)] = True
    if covered.all():
        return None
    cell = np.unravel_index(covered.argmin(), covered.shape)
    return tuple(int(axis[index]) for axis, index in zip(edges, cell, strict=True))


def _list_runs(axis: AxisIndices) -> Indices:
    """A row of start and stop for each run of consecutive indices."""
    if isinstance(axis, range):
        if axis.step == 1:
            return np.array([[axis.start, axis.stop]])
        _validate_index_count(len(axis))
        axis = np.arange(axis.start, axis.stop, axis.step)
    breaks = np.flatnonzero(np.diff(axis) != 1)
    return np.stack([axis[np.append(0, breaks + 1)], axis[np.append(breaks, -1)] + 1], axis=1)


def _validate_index_count(count: int) -> None:
    if count > _MAX_LISTED_INDICES:
        detail = f"its selections have {count:,} parts, and the limit is {_MAX_LISTED_INDICES:,}."
        raise Invalid(RejectionReason.TOO_LARGE, detail)
