"""Converts an input through the public interface, and reads the dataset back."""

import contextlib
import tempfile

import numpy as np
import pytest

import shardmill
from shardmill.core.errors import ShardmillError
from shardmill.input_formats import open_array_tree
from shardmill.input_formats.discovery import stat_input
from tests.reference import convert


def convert_samples(path, **keys):
    """The values of each feature, as a list with one array for each sample."""
    with tempfile.TemporaryDirectory() as directory:
        convert(f"{directory}/out", str(path), **keys)
        dataset = shardmill.open(f"{directory}/out")
        samples = [dataset[index] for index in range(len(dataset))]
        return {name: [np.array(sample[name]) for sample in samples] for name in samples[0]}


def convert_file(path, **keys):
    """The features of an input that is one sample."""
    columns = convert_samples(path, **{"sample": "file", **keys})
    return {name: value for name, (value,) in columns.items()}


def assert_invalid(path, message, **keys):
    with pytest.raises(ShardmillError, match=message):
        convert_samples(path, **{"sample": "file", **keys})


def assert_equal(actual, expected):
    """Compares values, shapes and dtypes, in any byte order."""
    actual, expected = (np.asarray(values) for values in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)


def open_tree(path, decode=None):
    return contextlib.closing(open_array_tree(stat_input(str(path)), decode))


def assert_regions_equal(path, name, expected):
    """Reads the whole array and random regions of it."""
    generator = np.random.default_rng(0)
    with open_tree(path) as tree:
        array = tree.get_node(name)
        assert array.problem is None
        assert_equal(array.read_region(tuple(slice(0, size) for size in array.shape)), expected)
        for _ in range(8):
            bounds = (sorted(generator.choice(size + 1, 2, replace=False)) for size in array.shape)
            region = tuple(slice(int(start), int(stop)) for start, stop in bounds)
            assert_equal(array.read_region(region), expected[region])


def create_values(shape, dtype="uint16"):
    return np.random.default_rng(0).integers(1, 120, shape).astype(dtype)
