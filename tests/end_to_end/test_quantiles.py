import json
from functools import reduce

import numpy as np
import pytest

import shardmill as sm
from shardmill.core.hashing import mix_bits
from shardmill.core.statistics import Moments, MomentsAccumulator
from tests.reference import convert, read_column, write_h5

VALUES = np.random.default_rng(0).lognormal(size=(200, 5, 3))
QUANTILE = {"x": {"method": "quantile", "axis": -1}}


def test_quantile_method_equals_numpy_and_survives_append(tmp_path):
    values, output = VALUES.copy(), tmp_path / "out"
    values[3, 0, 1] = np.nan
    write_h5(tmp_path / "a.h5", x=values[:90])
    write_h5(tmp_path / "b.h5", x=values[90:])
    convert(output, tmp_path / "*.h5", sample="row", normalize=QUANTILE)
    write_h5(tmp_path / "c.h5", x=VALUES[:5] * 9)
    convert(output, tmp_path / "*.h5", sample="row", normalize=QUANTILE, append=True)
    low, high = np.nanquantile(values, [0.01, 0.99], axis=(0, 1))
    np.testing.assert_array_equal(sm.open(output).statistics["x"].quantiles[0.99], high)
    recorded = json.loads((output / "statistics.json").read_text())["x"]
    assert (recorded["quantile_0.01"], recorded["non_finite"]) == (low.tolist(), [0, 1, 0])
    expected = 2 * (np.concatenate([values, VALUES[:5] * 9]) - low) / (high - low) - 1
    np.testing.assert_allclose(read_column(output, "x"), expected, atol=1e-12)


def test_method_none_records_every_statistic(tmp_path):
    path, first = write_h5(tmp_path / "a.h5", x=VALUES), tmp_path / "first"
    normalize = {"x": {"method": "none", "quantiles": [0.5]}}
    convert(first, path, sample="row", normalize=normalize)
    actual = sm.open(first).statistics["x"]
    expected = VALUES.std(), VALUES.min(), VALUES.max(), np.median(VALUES)
    np.testing.assert_allclose(
        [actual.std, actual.min, actual.max, actual.quantiles[0.5]], expected
    )
    np.testing.assert_array_equal(read_column(first, "x"), VALUES)
    with pytest.raises(sm.UsageError, match=r"lack the quantile 0\.01"):
        convert(tmp_path / "out", path, sample="row", normalize={"x": "quantile"}, statistics=first)


def test_sampled_quantiles_ignore_partitioning_and_merge_order():
    values = np.random.default_rng(1).normal(size=(600, 1000))
    seeds, probabilities = mix_bits(np.arange(600, dtype=np.uint64)), (0.01, 0.5, 0.99)

    def compute_quantiles(order, task_count):
        parts = []
        for indices in np.array_split(order, task_count):
            accumulator = MomentsAccumulator((), True, probabilities)
            accumulator.add_column(values[indices], None, seeds[indices])
            parts.append(accumulator.get_moments())
        return reduce(Moments.merge_with, parts).compute_statistics().quantiles

    quantiles = compute_quantiles(np.arange(600), 1)
    assert quantiles == compute_quantiles(np.random.default_rng(2).permutation(600), 7)
    ranks = [(values <= quantiles[probability]).mean() for probability in probabilities]
    np.testing.assert_allclose(ranks, probabilities, atol=0.0054)
