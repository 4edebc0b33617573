"""A reader of a bucket notices an overwrite, with no further request for each record."""

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError

pytestmark = pytest.mark.slow


def test_reader_fails_after_an_overwrite(bucket, store, tmp_path):
    np.savez(tmp_path / "a.npz", id=np.arange(100))
    recipe = {"input": str(tmp_path / "a.npz"), "sample": "row", "output": f"{bucket}/output"}
    recipe |= {"compression": "none", "records_per_shard": 25, "overwrite": True}
    shardmill.convert(recipe | {"shuffle": 1}, workers=1, progress=False)
    dataset = shardmill.open(recipe["output"])
    assert dataset[25]["id"] == dataset.source(25).row
    assert dataset[0]["id"] == dataset.source(0).row
    store.requests.clear()
    assert all(dataset[index]["id"] == dataset.source(index).row for index in range(50))
    assert len(store.requests) == 1  # For the one block of the second shard.
    shardmill.convert(recipe | {"shuffle": 2}, workers=1, progress=False)
    for read in (lambda: dataset[0], lambda: dataset[99], lambda: dataset.source(99)):
        with pytest.raises(ShardmillError, match="was replaced"):
            read()
    with pytest.raises(ShardmillError, match="was replaced"):
        list(dataset)
