import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from shardmill.core.statistics import MomentsAccumulator, load_statistics, serialize_statistics


def compute_moments(*columns, axes=(), spread=True):
    accumulator = MomentsAccumulator(axes, spread)
    for column in columns:
        accumulator.add_column(column)
    return accumulator.get_moments()


def merge_in_random_order(parts, seed):
    parts, generator = list(parts), random.Random(seed)
    while len(parts) > 1:
        generator.shuffle(parts)
        parts.append(pickle.loads(pickle.dumps(parts.pop().merge_with(parts.pop()))))
    return parts[0].compute_statistics()


@pytest.mark.parametrize(
    ("values", "mean", "std", "non_finite"),
    [
        (np.array([1, np.nan, 3, np.inf]), 2, 1, 2),
        (np.array([0.1, 0.1, 0.1]), 0.1, 0, 0),
        (np.array([4 * 10**9, 4 * 10**9 + 2]), 4e9 + 1, 1, 0),
        (np.array([2.0**70, 3 * 2.0**70], np.float32), 2.0**71, 2.0**70, 0),
        (np.array([np.nan]), 0, 0, 1),
    ],
)
def test_known_values(values, mean, std, non_finite):
    result = compute_moments(values).compute_statistics()
    assert (result.mean, result.std, result.non_finite) == (mean, std, non_finite)


def test_ragged_samples_are_weighted_by_element_count():
    result = compute_moments(
        [np.ones((14, 14, 3)), np.full((11, 11, 3), 3.0)], axes=(2,)
    ).compute_statistics()
    assert result.mean.tolist() == [559 / 317] * 3


@given(st.data())
def test_statistics_equal_numpy_for_any_partitioning(data):
    dtype = data.draw(st.sampled_from(["u1", "i2", "i8", "f2", "f4", "f8", "?"]))
    shape = data.draw(numpy_strategies.array_shapes(min_dims=1, max_dims=4, max_side=9))
    axes = tuple(axis for axis in range(len(shape) - 1) if data.draw(st.booleans()))
    generator = np.random.default_rng(data.draw(st.integers(0, 99)))
    values = generator.uniform(0, 200, shape).astype(dtype)
    if values.dtype.kind == "f":
        values[1:][generator.random(values[1:].shape) < 0.1] = np.nan
    split_points = sorted(data.draw(st.lists(st.integers(0, len(values)), max_size=5)))
    tasks = [np.array_split(part, 2) for part in np.split(values, split_points) if len(part)]

    result = merge_in_random_order([compute_moments(*task, axes=axes) for task in tasks], 0)

    values_float64 = values.astype(np.float64)
    reduced_axes = tuple(axis for axis in range(len(shape)) if axis - 1 not in axes)
    np.testing.assert_allclose(result.mean, np.nanmean(values_float64, reduced_axes), rtol=1e-13)
    np.testing.assert_allclose(result.std, np.nanstd(values_float64, reduced_axes), rtol=1e-9)
    np.testing.assert_array_equal(result.min, np.nanmin(values_float64, reduced_axes))
    np.testing.assert_array_equal(result.max, np.nanmax(values_float64, reduced_axes))
    np.testing.assert_array_equal(result.non_finite, np.isnan(values_float64).sum(reduced_axes))


@pytest.mark.parametrize("mean", [0, 1e9, 1e12])
def test_merge_order_changes_no_bit(mean):
    values = np.random.default_rng(1).normal(mean, 1, (30, 50, 16))
    values[..., 0] = mean + 0.1
    parts = [compute_moments(task, axes=(0,)) for task in values]

    results = [merge_in_random_order(parts, seed) for seed in range(20)]

    assert len({(result.mean.tobytes(), result.std.tobytes()) for result in results}) == 1
    assert results[0].std[0] == 0
    exact = [Fraction(value) for value in values[..., 1].flat]
    centre = sum(exact) / len(exact)
    variance = sum((value - centre) ** 2 for value in exact) / len(exact)
    assert results[0].std[1] == pytest.approx(float(variance) ** 0.5, rel=1e-4)


def test_many_blocks_in_one_batch():
    values = np.random.default_rng(2).normal(5, 2, (300, 500, 3))
    result = compute_moments(values, axes=(1,)).compute_statistics()
    np.testing.assert_allclose(result.std, values.std(axis=(0, 1)), rtol=1e-12)


def test_serialization_round_trip():
    values = np.arange(12.0).reshape(4, 3)
    saved = {
        "a/b": compute_moments(values, axes=(0,)).compute_statistics(),
        "c": compute_moments(values, spread=False).compute_statistics(),
    }
    loaded = load_statistics(serialize_statistics(saved))
    assert loaded["a/b"].count.tolist() == [4, 4, 4]
    assert loaded["a/b"].max.tolist() == [9, 10, 11]
    assert (loaded["c"].mean, loaded["c"].std) == (5.5, None)
