"""The local cache of a dataset in a bucket."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError, storage
from shardmill.core.tuning import TUNING

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(0).random((200, 50), "f4")


@pytest.fixture
def upload(bucket, tmp_path, monkeypatch):
    """Copies a dataset of four shards, each of about 10 kB in several blocks, into the bucket."""
    monkeypatch.setattr(TUNING, "block_bytes", 3000)
    np.savez(tmp_path / "a.npz", id=np.arange(200), x=VALUES)
    recipe = {"input": str(tmp_path / "a.npz"), "sample": "row", "records_per_shard": 50}
    output = tmp_path / "output"
    manifest = shardmill.convert(recipe, output=output, workers=1, progress=False).manifest

    def upload(name):
        for file in (*manifest.files, "manifest.json"):
            storage.write_bytes(f"{bucket}/{name}/{file}", (output / file).read_bytes())
        return f"{bucket}/{name}"

    return upload


def read_ids(dataset, **options):
    batches = list(dataset.batches(16, **options))
    assert all(np.array_equal(batch["x"], VALUES[batch["id"]]) for batch in batches)
    return sorted(index for batch in batches for index in batch["id"].tolist())


def test_cached_epoch_makes_no_request_and_damage_is_repaired(upload, store, tmp_path):
    url, options = upload("data"), {"cache_directory": tmp_path / "cache", "cache_size": "1MB"}

    def read_rank(rank):
        return read_ids(shardmill.open(url, **options), rank=rank, world_size=3)

    def count_requests(dataset):
        store.requests.clear()
        assert read_ids(pickle.loads(pickle.dumps(dataset)), shuffle=1) == list(range(200))
        return len(store.requests)

    with ThreadPoolExecutor(3) as pool:
        assert sum(map(len, pool.map(read_rank, range(3)))) == 200
    dataset = shardmill.open(url, **options)
    assert count_requests(dataset) == 0
    flipped, zeroed, truncated, _ = (tmp_path / "cache").iterdir()
    content = bytearray(flipped.read_bytes())
    content[-100] ^= 1
    flipped.write_bytes(content)
    assert (count_requests(dataset), count_requests(dataset)) == (1, 0)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))  # As after a kill before any write.
    truncated.write_bytes(truncated.read_bytes()[:5000])
    assert (count_requests(dataset) > 0, count_requests(dataset)) == (True, 0)
    shutil.rmtree(tmp_path / "cache")
    assert count_requests(dataset) > 0


def test_cache_is_bounded_and_evicts_other_datasets(upload, store, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    (cache / "notes.txt").write_text("")
    names = []
    for url in upload("first"), upload("second"):
        dataset = shardmill.open(url, cache_directory=cache, cache_size=25_000)
        request_counts = []
        for _ in range(2):
            store.requests.clear()
            assert read_ids(dataset) == list(range(200))
            request_counts.append(len(store.requests))
        assert 0 < request_counts[1] < request_counts[0]
        assert 15_000 < sum(path.stat().st_size for path in cache.iterdir()) <= 25_000
        names.append({path.name for path in cache.iterdir()})
    assert names[0] & names[1] == {"notes.txt"}


def test_damaged_download_does_not_stay_in_the_cache(upload, tmp_path):
    dataset = shardmill.open(upload("data"), cache_directory=tmp_path / "cache", cache_size="1MB")
    content = storage.read_bytes(path := dataset.shards[1].path)
    storage.write_bytes(path, content[:500] + bytes(100) + content[600:])
    with pytest.raises(ShardmillError, match="damaged"):
        read_ids(dataset)
    storage.write_bytes(path, content)
    assert read_ids(dataset) == list(range(200))
