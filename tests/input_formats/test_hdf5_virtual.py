"""Virtual datasets with random mappings, against h5py."""

from contextlib import closing

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from shardmill import storage
from shardmill.input_formats import open_array_tree
from tests.sources.harness import load_samples, write_hdf5


def select_randomly(random, shape, count=None):
    """A regular hyperslab, or scattered elements if their `count` is given."""
    space = h5s.create_simple(shape)
    if count is None:
        axes = []
        for size in shape:
            start = random.integers(size)
            block = random.integers(1, size - start + 1)
            stride = block + random.integers(3)
            axes.append((start, (size - start - block) // stride + 1, stride, block))
        space.select_hyperslab(*zip(*axes, strict=True))
        return space
    space.select_none()
    for flat_index in np.sort(random.choice(np.prod(shape), count, replace=False)):
        index = np.unravel_index(flat_index, shape)
        space.select_hyperslab(index, (1,) * len(shape), op=h5s.SELECT_OR)
    return space


@pytest.mark.parametrize("seed", range(60))
def test_random_mappings_match_h5py_or_are_invalid(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 7, random.integers(1, 4)).tolist())
    properties, sources = h5p.create(h5p.DATASET_CREATE), {}
    for index in range(4):
        target = select_randomly(random, shape)
        if index == 0 and seed % 4:
            target.select_all()
        elif random.random() < 0.3:
            target = select_randomly(random, shape, random.integers(1, np.prod(shape) + 1))
        count, kind = target.get_select_npoints(), random.integers(4)
        if kind == 0:
            source = h5s.create_simple((count,))
        elif kind == 1:
            source = select_randomly(random, (2, *shape), count)
        elif kind == 2:
            source = h5s.create_simple((3, 2 * count))
            source.select_hyperslab((1, 1), (1, count), (1, 2))
        else:
            source = target.copy()
        dtype = random.choice(["<i4", ">i4", "i2", "f8"])
        sources[f"x{index}"] = random.integers(1, 1000, source.shape).astype(dtype)
        properties.set_virtual(target, b"source.h5", f"x{index}".encode(), source)
    write_hdf5(tmp_path / "source.h5", sources)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.NATIVE_INT32, h5s.create_simple(shape), dcpl=properties)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    with closing(open_array_tree(storage.stat_file(str(tmp_path / "a.h5")))) as tree:
        array = tree.get_node("x")
        assert (array.problem is None) == expected.all()
        for _ in range(0 if array.problem else 10):
            region = tuple(slice(*sorted(random.choice(n + 1, 2, False).tolist())) for n in shape)
            np.testing.assert_array_equal(array.read_region(region), expected[region], strict=True)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([b"a", b"", b"bcd"], object), h5py.string_dtype("ascii")),
        (np.array([b"a", b"", b"bcd"]), "S5"),
        (np.array([True, False, True]), bool),
        (np.array([(1, 2.5)] * 3, [("a", "i2"), ("b", "f4")]), [("b", "f8"), ("a", "i4")]),
        (np.array(5), "i4"),
    ],
)
def test_types_match_h5py(tmp_path, values, dtype):
    write_hdf5(tmp_path / "source.h5", {"x": values})
    layout = h5py.VirtualLayout((2, *values.shape), dtype)
    layout[0] = layout[1] = h5py.VirtualSource("source.h5", "x", values.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    with closing(open_array_tree(storage.stat_file(str(tmp_path / "a.h5")))) as tree:
        actual = tree.get_node("x").read_region(tuple(slice(0, size) for size in expected.shape))
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_sparse_selection_of_a_large_source_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        source = file.create_dataset("source", (1 << 36, 2), "i8", chunks=(16, 2))
        layout = h5py.VirtualLayout((4, 2), "i8")
        layout[:] = h5py.VirtualSource(source)[:: 1 << 34]
        for index in range(4):
            source[index << 34] = index
        file.create_virtual_dataset("x", layout)
    values = load_samples(tmp_path / "a.h5", sample="row", features="x").column("x")
    np.testing.assert_array_equal(values, [[index] * 2 for index in range(4)])
