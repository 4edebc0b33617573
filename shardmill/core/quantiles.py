"""Quantiles of a mergeable random sample: the rows with the smallest hashes.

A row's hash follows from its sample's key and its index in the sample. So the selected rows do not
depend on how the data is divided into tasks, or on the order in which the tasks merge.
"""

from typing import NamedTuple

import numpy as np

from shardmill.core.errors import UsageError
from shardmill.core.features import Array
from shardmill.core.hashing import mix_bits

_MAX_ROWS = 1 << 17
_MAX_VALUES = 1 << 22
_MAX_COLUMNS = 1 << 12
_HASH_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(seeds: Array, row_counts: Array) -> Array:
    """Returns SplitMix64's first `row_counts[i]` outputs for each `seeds[i]`, concatenated."""
    starts = (np.cumsum(row_counts) - row_counts).astype(np.uint64)
    states = np.repeat(seeds - starts * _HASH_INCREMENT, row_counts)
    return mix_bits(states + np.arange(1, len(states) + 1, dtype=np.uint64) * _HASH_INCREMENT)


class QuantileSample(NamedTuple):
    probabilities: tuple[float, ...]
    hashes: Array = np.empty(0, np.uint64)
    rows: Array = np.empty((0, 0))
    """A row for each hash, and a column for each index of the kept axes."""

    def add_rows(self, hashes: Array, rows: Array) -> "QuantileSample":
        """Keeps the rows with the smallest hashes, including all that tie with the last."""
        if (width := rows.shape[1]) > _MAX_COLUMNS:
            raise UsageError(
                f"Quantiles are kept for at most {_MAX_COLUMNS:,} indices of a feature, and `axis` "
                f"or `per_element` selects {width:,}. Keep fewer axes."
            )
        capacity = min(_MAX_VALUES // max(width, 1), _MAX_ROWS)
        is_candidate = np.isfinite(rows).any(axis=1)
        if len(self.hashes) >= capacity:
            is_candidate &= hashes <= self.hashes.max()
        if not is_candidate.any():
            return self
        hashes, rows = np.concatenate([self.hashes, hashes[is_candidate]]), rows[is_candidate]
        rows = np.concatenate([self.rows, rows]) if len(self.rows) else rows
        if len(hashes) > capacity:
            is_kept = hashes <= np.partition(hashes, capacity - 1)[capacity - 1]
            hashes, rows = hashes[is_kept], rows[is_kept]
        return QuantileSample(self.probabilities, hashes, rows)

    def compute_quantiles(self, shape: tuple[int, ...]) -> dict[float, Array]:
        """Interpolates linearly between finite values. A column with none gives 0."""
        result = np.zeros((len(self.probabilities), int(np.prod(shape))))
        for index, column in enumerate(self.rows.T):
            # Adding zero removes -0.0, whose position among zeros depends on the merge order.
            if len(values := column[np.isfinite(column)].astype(np.float64) + 0.0):
                result[:, index] = np.quantile(values, self.probabilities)
        return {q: row.reshape(shape) for q, row in zip(self.probabilities, result, strict=True)}
