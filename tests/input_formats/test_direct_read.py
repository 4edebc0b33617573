"""Compares direct reads by byte ranges with h5py."""

import contextlib
import math
import tracemalloc
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import storage
from shardmill.core.errors import Invalid
from shardmill.core.tuning import TUNING
from shardmill.input_formats import inflating, open_array_tree
from shardmill.input_formats.base import get_full_region
from shardmill.input_formats.hdf5 import arrays
from shardmill.storage.local import LocalRanges
from tests.sources.harness import load_samples, partition_inputs, read_samples

DTYPES = ["u1", "<i2", ">i2", ">u4", "<i8", "<f2", ">f4", "<f8", ">f8", "<c8", "?", "S5"]
TABLE = np.dtype([("a", ">i2"), ("b", "<f4", (2,))])


def generate_values(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    noise = np.random.default_rng(seed).integers(
        0, 2 if dtype.kind == "b" else 64, size=math.prod(shape) * dtype.itemsize
    )
    return noise.astype(np.uint8).view(dtype).reshape(shape)


def create_region_strategy(shape):
    def create_slice_strategy(size):
        return st.tuples(st.integers(0, size), st.integers(0, size)).map(
            lambda p: slice(*sorted(p))
        )

    return st.tuples(*map(create_slice_strategy, shape))


@contextlib.contextmanager
def open_array(path, name="x"):
    with contextlib.closing(open_array_tree(storage.stat_file(str(path)))) as tree:
        yield tree.get_node(name)


@pytest.fixture
def forbid_library_reads(monkeypatch):
    monkeypatch.setattr(TUNING, "min_direct_read_bytes", 0)
    monkeypatch.delattr(arrays.Dataset, "_read_with_library")


@pytest.fixture
def inflated_sizes(monkeypatch):
    """The size of each chunk that libdeflate returns."""
    sizes, original = [], inflating.deflate.zlib_decompress

    def record_size(data, size):
        sizes.append(size)
        return original(data, size)

    monkeypatch.setattr(inflating.deflate, "zlib_decompress", record_size)
    return sizes


@settings(max_examples=200)
@given(data=st.data())
def test_any_region_equals_h5py(tmp_path, forbid_library_reads, monkeypatch, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=4)))
    dtype = np.dtype(data.draw(st.sampled_from([*DTYPES, TABLE])))
    options = {}
    if data.draw(st.integers(0, 4)):
        options = {
            "chunks": tuple(data.draw(st.integers(1, size + 2)) for size in shape),
            "maxshape": (None,) * len(shape),
            "compression": data.draw(st.sampled_from([None, "gzip"])),
            "shuffle": data.draw(st.booleans()),
        }
    if dtype.kind in "iuf":
        options["fillvalue"] = data.draw(st.sampled_from([None, 7]))
    # Small limits select the code paths for large chunks.
    monkeypatch.setattr(TUNING, "chunk_cache_bytes", data.draw(st.sampled_from([0, 300, 1 << 20])))
    monkeypatch.setattr(TUNING, "slab_bytes", data.draw(st.sampled_from([0, 300, 4000, 1 << 19])))
    monkeypatch.setattr(TUNING, "max_unvectorized_chunks", data.draw(st.sampled_from([1, 16])))
    monkeypatch.setattr(TUNING, "inflate_buffer_bytes", data.draw(st.sampled_from([50, 1 << 20])))
    written = (
        data.draw(create_region_strategy(shape)) if "chunks" in options else get_full_region(shape)
    )
    path = tmp_path / "a.h5"
    userblock, libver = (
        data.draw(st.sampled_from([0, 1024])),
        data.draw(st.sampled_from([None, "latest"])),
    )
    with h5py.File(path, "w", userblock_size=userblock, libver=libver) as file:
        dataset = file.create_dataset("x", shape, dtype, **options)
        part = data.draw(st.sampled_from([written, get_full_region(shape)]))
        if (values := generate_values(shape, dtype)[part]).size:
            dataset[part] = values
        expected = dataset[...]
    with open_array(path) as array:
        for region in [
            *data.draw(st.lists(create_region_strategy(shape), max_size=3)),
            get_full_region(shape),
        ]:
            actual = array.read_region(region)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected[region].shape)
            assert actual.tobytes() == expected[region].tobytes()


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_filter_masks_skip_filters(tmp_path, forbid_library_reads, monkeypatch, cache_bytes):
    monkeypatch.setattr(TUNING, "chunk_cache_bytes", cache_bytes)
    values = generate_values((4, 50), "<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset(
            "x", (4, 50), "<i4", chunks=(1, 50), compression="gzip", shuffle=True
        )
        for mask, row in enumerate(values):
            data = row.tobytes() if mask & 1 else row.view("u1").reshape(-1, 4).T.tobytes()
            x.id.write_direct_chunk((mask, 0), data if mask & 2 else zlib.compress(data), mask)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["x"], values)
    with open_array(tmp_path / "a.h5") as array:
        np.testing.assert_array_equal(array.read_region((slice(0, 4), slice(1, 50))), values[:, 1:])


@pytest.mark.parametrize(
    "options",
    [
        hdf5plugin.Blosc(),
        hdf5plugin.LZ4(),
        hdf5plugin.Zstd(),
        {"compression": "lzf"},
        {"compression": "gzip", "fletcher32": True},
        {"scaleoffset": 0},
    ],
)
def test_other_filters_are_decoded_by_hdf5(tmp_path, options):
    values = generate_values((90, 700), "<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(40, 300), **options)
    with open_array(tmp_path / "a.h5") as array:
        for rows in (slice(0, 7), slice(7, 85), slice(85, 90)):
            np.testing.assert_array_equal(array.read_region((rows, slice(0, 700))), values[rows])


def test_array_types_become_axes(tmp_path):
    values = generate_values((3000, 2, 3), ">f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3000,), np.dtype((">f4", (2, 3))), compression="gzip")[...] = (
            values
        )
    np.testing.assert_array_equal(load_samples(tmp_path / "a.h5", sample="row").column("x"), values)
    columns = load_samples(tmp_path / "a.h5", sample="row", axis=2).column("x")
    np.testing.assert_array_equal(columns, np.moveaxis(values, 2, 0))


@pytest.mark.parametrize(
    "chunkings",
    [
        {"x": (2048, 32, 32)},
        {"x": (1000, 1, 8)},
        {"x": (4096, 4, 4)},
        {"x": (2000, 1, 1)},
        {"x": (300, 32, 32), "y": (200, 32, 32)},
        {"x": (301, 32, 32), "y": (211, 32, 32)},
    ],
)
def test_each_chunk_is_inflated_about_once(tmp_path, inflated_sizes, monkeypatch, chunkings):
    monkeypatch.setattr("shardmill.sources.reading.get_partition_bytes", lambda _: 4 << 20)
    monkeypatch.setattr(TUNING, "repeated_chunk_ratio", math.inf)
    values = np.zeros((4096, 32, 32), "f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, chunk in chunkings.items():
            file.create_dataset(name, data=values, chunks=chunk, compression=1)
        stored_bytes = sum(d.id.get_num_chunks() * math.prod(d.chunks) * 4 for d in file.values())
    assert len(load_samples(tmp_path / "a.h5", sample="row").samples) == 4096
    assert stored_bytes <= sum(inflated_sizes) <= 1.2 * stored_bytes


def test_repeated_chunks_are_inflated_once(tmp_path, inflated_sizes):
    values = np.repeat([0, 7, 0, 0, 7, 9, 0, 7], 20_000).reshape(8, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 20_000), compression="gzip", shuffle=True)
    np.testing.assert_array_equal(load_samples(tmp_path / "a.h5", sample="row").column("x"), values)
    assert len(inflated_sizes) == 3


def test_only_chunks_of_selected_rows_and_features_are_inflated(tmp_path, inflated_sizes):
    values = generate_values((1000, 100), "<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "xy":
            file.create_dataset(name, data=values, chunks=(50, 100), compression="gzip")
    result = partition_inputs(tmp_path / "a.h5", sample="row")
    read_samples(result, result.partitions[0], np.array([3, 4, 410, 999]), ["x"])
    np.testing.assert_array_equal(result.column("x"), values[[3, 4, 410, 999]])
    assert len(inflated_sizes) == 3


def test_adjacent_chunks_share_one_request(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "x", data=generate_values((500, 500), "u1"), chunks=(5, 500), compression=1
        )
    sizes, original = [], LocalRanges.read_at
    monkeypatch.setattr(
        LocalRanges, "read_at", lambda *call: sizes.append(call[2]) or original(*call)
    )
    with open_array(tmp_path / "a.h5") as array:
        array.read_region(get_full_region(array.shape))
    assert len(sizes) <= 3
    assert sum(sizes) < (tmp_path / "a.h5").stat().st_size


@pytest.mark.parametrize("chunk", [(40_000, 256), (40_000, 4)])
def test_large_chunk_row_is_one_partition_with_bounded_memory(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(TUNING, "chunk_cache_bytes", 1 << 20)
    monkeypatch.setattr("shardmill.sources.reading.get_partition_bytes", lambda _: 1 << 20)
    monkeypatch.setattr(TUNING, "max_assembled_bytes", 1 << 20)
    values = np.repeat(np.arange(40_000, dtype="f4"), 256).reshape(-1, 256)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunk, compression=1, shuffle=True)
    result = partition_inputs(tmp_path / "a.h5", sample="row")
    (partition,) = result.partitions
    assert partition.rows_per_chunk == len(partition) == 40_000
    tracemalloc.start()
    rows = 0
    for batch in result.source.read(partition, partition.get_sample_indices(), ["x"]):
        assert (batch.arrays["x"] == values[rows : rows + len(batch)]).all()
        rows += len(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 40_000
    assert peak < values.nbytes / 2


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    "stream", [b"junk", zlib.compress(bytes(399)), zlib.compress(bytes(1 << 20))], ids=len
)
def test_chunk_with_wrong_decoded_size_is_corrupt(
    tmp_path, forbid_library_reads, monkeypatch, cache_bytes, stream
):
    monkeypatch.setattr(TUNING, "chunk_cache_bytes", cache_bytes)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (400,), "u1", chunks=(400,), compression="gzip")
        x.id.write_direct_chunk((0,), stream)
    with open_array(tmp_path / "a.h5") as array, pytest.raises(Invalid, match="chunk of 'x'"):
        array.read_region((slice(0, 10),))
