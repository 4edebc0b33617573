import numpy as np
import pytest

import shardmill
from shardmill.verification.integrity import verify_dataset
from tests.reference import compute_x, convert, write_h5, write_numbered_rows

pytestmark = pytest.mark.slow


def test_parquet_is_written_appended_and_cached(bucket, store, tmp_path):
    url, keys = f"{bucket}/out", {"sample": "row", "format": {"parquet": {"row_group_size": 400}}}
    convert(url, glob := write_numbered_rows(tmp_path / "in", 40), **keys)
    write_h5(tmp_path / "in/run1.h5", id=np.arange(40, 60), x=compute_x(range(40, 60)))
    convert(url, glob, append=True, **keys)
    assert verify_dataset(url).manifest.written == 60
    assert next(shardmill.open(url, features="id").batches(60))["id"].tolist() == list(range(60))
    dataset = shardmill.open(url, cache_directory=tmp_path / "cache", cache_size="1MB")
    list(dataset.batches(60))
    store.requests.clear()
    (batch,) = dataset.batches(60, shuffle=1)
    np.testing.assert_array_equal(batch["x"], compute_x(batch["id"]))
    assert not store.requests
