"""Memory is bounded for any distribution of the lengths of variable-length values."""

import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest

import shardmill

ROW_COUNT, LONG_LENGTH = 3000, 2_000_000
LONG_ROWS = range(1000, 1050)
TABLE = np.dtype([("name", h5py.string_dtype()), ("id", "i2"), ("x", h5py.vlen_dtype("u2"))])


def write_rows(path, is_table=False, **storage):
    with h5py.File(path, "w") as file:
        dtype = TABLE if is_table else TABLE["x"]
        dataset = file.create_dataset("rows", (ROW_COUNT,), dtype, **storage)
        rows = np.empty(ROW_COUNT, dtype)
        for index in range(ROW_COUNT):
            values = np.full(LONG_LENGTH if index in LONG_ROWS else 3, index, "u2")
            rows[index] = ("name", index, values) if is_table else values
        dataset.write_direct(rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1,)},
        {"chunks": (2048,), "compression": "gzip"},
        {"chunks": (700,), "compression": "gzip", "shuffle": True},
        {"chunks": (1,), "compression": "lzf"},
        {"chunks": (700,), "compression": "lzf", "shuffle": True},
        {"chunks": (700,), "compression": hdf5plugin.Zstd()},
        {"is_table": True},
        {"is_table": True, "chunks": (700,), "compression": "lzf"},
    ],
    ids=str,
)
def test_long_rows_among_short_ones_are_read_a_few_at_a_time(tmp_path, options):
    write_rows(tmp_path / "a.h5", **options)
    features = {"x": "rows/x" if options.get("is_table") else "rows"}
    stream = shardmill.stream({"input": tmp_path / "a.h5", "sample": "row", "features": features})
    tracemalloc.start()
    try:
        rows = [(len(sample["x"]), sample["x"][-1]) for sample in stream]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert rows == [(LONG_LENGTH if i in LONG_ROWS else 3, i) for i in range(ROW_COUNT)]
    assert peak_bytes < 0.75 * len(LONG_ROWS) * 2 * LONG_LENGTH
