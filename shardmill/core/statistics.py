"""Float64 statistics whose bits do not depend on the order in which partial results merge.

Scan tasks depend only on the data. Each accumulates its samples into `Moments`, whose terms merge by
double-double addition. The only subtraction is in `Moments.compute_statistics`.
"""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, Column
from shardmill.core.quantiles import QuantileSample, hash_rows

_BLOCK_ELEMENTS = 1 << 16
"""A block of this many values stays in the CPU cache between passes."""
_MAX_JSON_ELEMENTS = 1 << 12
_QUANTILE_PREFIX = "quantile_"


@dataclass(frozen=True)
class Statistics:
    """Each array has the shape of the axes that were kept. Non-finite values are excluded."""

    count: Array
    non_finite: Array
    mean: Array
    std: Array | None = None
    """The population standard deviation. `std`, `min` and `max` are None for a mean alone."""
    min: Array | None = None
    max: Array | None = None
    quantiles: Mapping[float, Array] = field(default_factory=dict)
    """By probability, for those that the recipe lists."""

    def get_arrays(self) -> dict[str, Array]:
        """The arrays by the names that they have in files."""
        arrays = {k: v for k, v in vars(self).items() if k != "quantiles" and v is not None}
        return arrays | {f"{_QUANTILE_PREFIX}{q!r}": array for q, array in self.quantiles.items()}


class DoubleDouble(NamedTuple):
    """The unevaluated sum `high + low`, with 106 bits of precision."""

    high: Array
    low: Array = np.zeros(())

    def add_value(self, other: "DoubleDouble") -> "DoubleDouble":
        high, error = _add_exactly(self.high, other.high)
        return _add_exactly(high, error + (self.low + other.low))

    def compute_square(self) -> "DoubleDouble":
        high, low = _multiply_exactly(self.high, self.high)
        return _add_exactly(high, low + 2 * self.high * self.low)

    def divide_by(self, count: Array) -> "DoubleDouble":
        divisor = np.maximum(count, 1).astype(np.float64)
        quotient = self.high / divisor
        product = _multiply_exactly(quotient, divisor)
        remainder = (self.high - product.high) - product.low + self.low
        return _add_exactly(quotient, remainder / divisor)


def _split_mantissa(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _multiply_exactly(a: Array, b: Array) -> DoubleDouble:
    """Dekker's exact product."""
    (a1, a2), (b1, b2) = _split_mantissa(a), _split_mantissa(b)
    high = a * b
    return DoubleDouble(high, ((a1 * b1 - high) + a1 * b2 + a2 * b1) + a2 * b2)


def _add_exactly(a: Array, b: Array) -> DoubleDouble:
    high = a + b
    b_part = high - a
    return DoubleDouble(high, (a - (high - b_part)) + (b - b_part))


class DispersionTerms(NamedTuple):
    min: Array
    max: Array
    between_high: DoubleDouble
    between_low: DoubleDouble
    """The high and low parts of each task's `sum**2 / count`. Kept separate, they add exactly."""
    within: DoubleDouble
    """The sum of squared deviations from each task's own mean."""


@dataclass(frozen=True)
class Moments:
    """Mergeable statistics. Counts are scalars unless a value is non-finite or excluded."""

    count: Array
    non_finite: Array
    total: DoubleDouble
    dispersion: DispersionTerms | None
    fallback: "Moments | None" = None
    """Replaces these moments if they merge with any for which `is_fallback` is true."""
    is_fallback: bool = False
    sample: QuantileSample | None = None

    def merge_with(self, other: "Moments") -> "Moments":
        if not (self.fallback or other.fallback or self.is_fallback or other.is_fallback):
            return self._add_terms(other)
        fallback = (self.fallback or self)._add_terms(other.fallback or other)
        if self.is_fallback or other.is_fallback:
            return replace(fallback, is_fallback=True)
        return replace(self._add_terms(other), fallback=fallback)

    @np.errstate(over="ignore", invalid="ignore")
    def _add_terms(self, other: "Moments") -> "Moments":
        if self.total.high.shape != other.total.high.shape:
            raise ShardmillError(
                f"Statistics of shapes {self.total.high.shape} and {other.total.high.shape} cannot "
                "merge: the samples differ in size along an axis that is kept."
            )
        dispersion = None
        if (left := self.dispersion) and (right := other.dispersion):
            extremes = np.minimum(left.min, right.min), np.maximum(left.max, right.max)
            sums = map(DoubleDouble.add_value, left[2:], right[2:])
            dispersion = DispersionTerms(*extremes, *sums)
        count, non_finite = self.count + other.count, self.non_finite + other.non_finite
        sample = self.sample and other.sample and self.sample.add_rows(*other.sample[1:])
        total = self.total.add_value(other.total)
        return Moments(count, non_finite, total, dispersion, sample=sample)

    @np.errstate(over="ignore", invalid="ignore")
    def compute_statistics(self) -> Statistics:
        mean = np.asarray(self.total.divide_by(self.count).high)
        count, non_finite = (np.broadcast_to(n, mean.shape) for n in (self.count, self.non_finite))
        if self.dispersion is None:
            return Statistics(count, non_finite, mean)
        low, high = (np.where(count > 0, array, 0.0) for array in self.dispersion[:2])
        centre_high, centre_low = self.total.compute_square().divide_by(count)
        squares = self.dispersion.between_high.add_value(DoubleDouble(-centre_high, -centre_low))
        squares = squares.add_value(self.dispersion.between_low).add_value(self.dispersion.within)
        std = np.sqrt(np.maximum(squares.divide_by(count).high, 0))
        is_constant = low == high
        mean, std = np.where(is_constant, low, mean), np.where(is_constant, 0.0, std)
        quantiles = self.sample.compute_quantiles(mean.shape) if self.sample else {}
        return Statistics(count, non_finite, mean, std, low, high, quantiles)


class MomentsAccumulator:
    """Accumulates one feature of one task, separately for each index of the kept `axes`.

    With `spread`, it also computes the standard deviation, the minimum and the maximum, and
    the `quantiles`.
    """

    def __init__(
        self, axes: tuple[int, ...], spread: bool, quantiles: tuple[float, ...] = ()
    ) -> None:
        self.sample = QuantileSample(quantiles) if quantiles else None
        self._axes, self._has_spread = axes, spread
        self._shape: tuple[int, ...] = ()
        self._element_count: Array = np.zeros((), np.int64)
        self._count: Array = np.zeros((), np.int64)
        self._total: Array = np.zeros(())
        self._squares: Array = np.zeros(())
        self._min: Array = np.array(np.inf)
        self._max: Array = np.array(-np.inf)

    @np.errstate(over="ignore", invalid="ignore")
    def add_column(
        self, column: Column, excluded: Column | None = None, seeds: Array | None = None
    ) -> None:
        """Adds the elements of `column`, except where `excluded`, of the same shape, is true.

        Quantiles require `seeds`, the hash of each sample's key.
        """
        table = self._reshape_to_table(column)
        rows: Array | slice = slice(None)
        if excluded is not None:
            is_excluded = self._reshape_to_table(excluded)
            rows = ~is_excluded.all(axis=1)
            table, is_excluded = table[rows], is_excluded[rows]
            if is_excluded.any():
                table = np.where(is_excluded, np.nan, table)
                self._element_count = self._element_count - is_excluded.sum(axis=0)
        width = table.shape[1]
        if self.sample and table.size:
            assert seeds is not None
            sizes = [item.size for item in column] if isinstance(column, list) else column[:1].size
            row_counts = np.broadcast_to(sizes, len(column)) // width
            self.sample = self.sample.add_rows(hash_rows(seeds, row_counts)[rows], table)
        block_rows = max(_BLOCK_ELEMENTS // max(width, 1), 1)
        for start in range(0, len(table), block_rows):
            # numpy is slow to reduce over rows of a few values, except in Fortran order.
            block = table[start : start + block_rows]
            self._add_block(np.array(block, np.float64, order="F" if width < 64 else "C"))
        self._element_count = self._element_count + len(table)

    def _reshape_to_table(self, values: Column) -> Array:
        """Returns a 2-D array with a column for each index of the kept axes."""
        if isinstance(values, list):
            return np.concatenate([self._reshape_to_table(sample[np.newaxis]) for sample in values])
        kept_axes = [axis + 1 for axis in self._axes]
        reduced_axes = [axis for axis in range(values.ndim) if axis not in kept_axes]
        self._shape = tuple(values.shape[axis] for axis in kept_axes)
        rows = math.prod(values.shape[axis] for axis in reduced_axes)
        return values.transpose(reduced_axes + kept_axes).reshape(rows, math.prod(self._shape))

    def _add_block(self, block: Array) -> None:
        count: Array = np.array(len(block))
        total = block.sum(axis=0) if len(block) > 1 else block[0]
        finite: Array | bool = True
        if not np.isfinite(total).all():
            finite = np.isfinite(block)
            count, total = finite.sum(axis=0), block.sum(axis=0, where=finite)
        if self._has_spread:
            self._min = np.minimum(self._min, block.min(axis=0, where=finite, initial=np.inf))
            self._max = np.maximum(self._max, block.max(axis=0, where=finite, initial=-np.inf))
            mean = total / np.maximum(count, 1)
            squares = np.square(block - mean).sum(axis=0, where=finite)
            mean_delta = mean - self._total / np.maximum(self._count, 1)
            weight = self._count * (count / np.maximum(self._count + count, 1))
            self._squares = self._squares + squares + mean_delta * (mean_delta * weight)
        self._count, self._total = self._count + count, self._total + total

    @np.errstate(over="ignore", invalid="ignore")
    def get_moments(self) -> Moments:
        def restore_shape(values: Array) -> Array:
            return np.broadcast_to(values, math.prod(self._shape)).reshape(self._shape)

        counts = self._count, self._element_count - self._count
        count, non_finite = (restore_shape(array) if np.ndim(array) else array for array in counts)
        total = DoubleDouble(restore_shape(self._total))
        dispersion = None
        if self._has_spread:
            sums = (*total.compute_square().divide_by(count), restore_shape(self._squares))
            terms = map(DoubleDouble, sums)
            dispersion = DispersionTerms(restore_shape(self._min), restore_shape(self._max), *terms)
        return Moments(count, non_finite, total, dispersion, sample=self.sample)


def serialize_statistics(statistics: Mapping[str, Statistics]) -> bytes:
    """Returns an `.npz` file of `FEATURE/mean` and so on. A uniform count is stored as a scalar."""
    arrays = {}
    for feature, values in statistics.items():
        for name, array in values.get_arrays().items():
            is_uniform = array.dtype.kind == "i" and array.size and array.min() == array.max()
            arrays[f"{feature}/{name}"] = array.flat[0] if is_uniform else array
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    return file.getvalue()


def format_statistics_json(statistics: Mapping[str, Statistics]) -> bytes:
    """A feature with large statistics gets only their shape. A value that is not finite is null."""
    content: dict[str, dict[str, Any]] = {}
    for feature, values in sorted(statistics.items()):
        content[feature] = {"shape": values.mean.shape}
        if values.mean.size <= _MAX_JSON_ELEMENTS:
            for name, array in values.get_arrays().items():
                content[feature][name] = np.where(
                    np.isfinite(array), array, np.array(None)
                ).tolist()
    return json.dumps(content, indent=1).encode() + b"\n"


def load_statistics(data: bytes) -> dict[str, Statistics]:
    parts: dict[str, dict[str, Array]] = {}
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        for name in arrays:
            feature, _, statistic = name.rpartition("/")
            parts.setdefault(feature, {})[statistic] = arrays[name]
    return {feature: _build_statistics(part) for feature, part in parts.items()}


def _build_statistics(stored: Mapping[str, Array]) -> Statistics:
    arrays = {name: np.broadcast_to(array, stored["mean"].shape) for name, array in stored.items()}
    names = [name for name in arrays if name.startswith(_QUANTILE_PREFIX)]
    quantiles = {float(name.removeprefix(_QUANTILE_PREFIX)): arrays.pop(name) for name in names}
    return Statistics(**arrays, quantiles=quantiles)
