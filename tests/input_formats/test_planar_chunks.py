"""Arrays whose channels or columns are chunked separately, compared with what was written."""

import h5py
import numpy as np
import pytest

from tests.reference import convert, read_column

pytestmark = pytest.mark.slow


def test_rows_keep_their_values(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "image": (rng.integers(0, 256, (900, 8, 14, 3), np.uint8), (64, 4, 4, 1)),
        "depth": (rng.integers(0, 9999, (900, 9, 5), np.int16), (100, 4, 1)),
        "table": (rng.random((900, 28), np.float32), (128, 1)),
    }
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, (values, chunks) in arrays.items():
            file.create_dataset(name, data=values, chunks=chunks, compression="gzip")
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", num_shards=2)
    for name, (values, _) in arrays.items():
        np.testing.assert_array_equal(read_column(tmp_path / "out", name), values, strict=True)
