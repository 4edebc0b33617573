"""Feature selection, several splits, transforms, repetition, mixtures and the shuffle's quality."""

import itertools
import pickle
import threading

import numpy as np
import pytest

import shardmill as sm
from shardmill import UsageError
from shardmill.core.tuning import TUNING


def collect_ids(batches):
    return [index for batch in batches for index in batch["id"].tolist()]


def test_features_are_selected(write_dataset, all_dtype_columns, assert_samples):
    directory, names = write_dataset(all_dtype_columns, [10, 1]), ["rows", "id", "text"]
    dataset = pickle.loads(pickle.dumps(sm.open(directory, features=names)))
    assert list(dataset.features) == list(dataset[3]) == names
    assert_samples(dataset, {name: all_dtype_columns[name] for name in names})
    expected = collect_ids(sm.open(directory).batches(4, shuffle=1))
    assert collect_ids(sm.open(directory, features="id").batches(4, shuffle=1)) == expected
    for invalid, message in (
        (["idd"], "Did you mean 'id'"),
        ([], "list of"),
        (["id"] * 2, "distinct"),
    ):
        with pytest.raises(UsageError, match=message):
            sm.open(directory, features=invalid)


@pytest.mark.slow
def test_splits_are_concatenated(tmp_path):
    np.savez(tmp_path / "a.npz", id=np.arange(60), x=np.arange(60.0))
    recipe = {"input": str(tmp_path / "a.npz"), "sample": "row", "output": str(tmp_path / "out")}
    sm.convert(recipe, split="train=0.4,val=0.3,test=0.3", normalize="x", workers=1, progress=False)
    both, *parts = (
        sm.open(recipe["output"], split) for split in (["val", "train"], "val", "train")
    )
    expected = [int(sample["id"]) for part in parts for sample in part]
    assert (
        collect_ids(both.batches(7)) == [both.source(i).row for i in range(len(both))] == expected
    )
    assert sorted(collect_ids(both.batches(7, shuffle=0))) == sorted(expected)
    assert both.statistics["x"].mean == pytest.approx(np.mean(collect_ids(parts[1].batches(9))))
    with pytest.raises(UsageError, match="distinct"):
        sm.open(recipe["output"], ["val", "val"])


def test_transform_runs_on_threads_in_order(write_dataset, monkeypatch):
    monkeypatch.setattr("shardmill.loaders.rank_assignment.count_usable_cores", lambda: 3)
    dataset = sm.open(write_dataset({"id": np.arange(40)}))
    loader = dataset.batches(4, transform=lambda batch: (-batch["id"], threading.get_ident()))
    first = next(loader)
    assert loader.state_dict()["remaining"] == [[0, 40, 4, 40]]
    values, threads = zip(first, *loader, strict=True)
    assert np.concatenate(values).tolist() == list(range(0, -40, -1))
    assert threading.get_ident() not in threads
    with pytest.raises(KeyError, match="absent"):
        next(dataset.batches(4, transform=lambda batch: batch["absent"]))
    with pytest.raises(UsageError, match="must be a function"):
        dataset.batches(4, transform="flip")


@pytest.mark.slow
def test_torch_transform_gets_numpy_arrays(write_dataset):
    dataset = sm.open(write_dataset({"x": np.arange(6).reshape(3, 2)}))
    options = {
        "as_tuple": ("y", "sum"),
        "transform": lambda i: {"y": np.flip(i["x"], -1), "sum": i["x"].sum()},
    }
    assert [(y.tolist(), total.item()) for y, total in dataset.torch(**options)][2] == ([5, 4], 9)
    assert next(iter(dataset.torch(2, **options)))[0].tolist() == [[1, 0], [3, 2]]


def test_repeat_gives_consecutive_epochs(write_dataset):
    dataset = sm.open(write_dataset({"id": np.arange(10)}))
    expected = [n for e in (2, 3, 4) for n in collect_ids(dataset.batches(4, shuffle=1, epoch=e))]
    assert collect_ids(dataset.batches(4, shuffle=1, epoch=2, repeat=3)) == expected
    endless = dataset.batches(4, shuffle=1, epoch=2, repeat=None)
    assert collect_ids(itertools.islice(endless, 9)) == expected


@pytest.mark.parametrize("per_block", [1, 2])
def test_windows_keep_all_dtypes(
    write_dataset, all_dtype_columns, assert_samples, monkeypatch, per_block
):
    dataset = sm.open(write_dataset(all_dtype_columns, [6, 5], per_block))
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", dataset.shards[0].raw_size // 2)
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 1)
    # All batches are kept, so a buffer that was reused too early would show.
    batches = [b for n in range(2) for b in dataset.batches(1, shuffle=0, rank=n, world_size=2)]
    assert_samples([{name: b[name][0] for name in b} for b in batches], all_dtype_columns)


@pytest.mark.parametrize(("label_count", "batch_size"), [(10, 8), (64, 16), (64, 64), (500, 32)])
def test_shuffle_mixes_sorted_labels(write_dataset, monkeypatch, label_count, batch_size):
    """A window has 64 of 500 blocks here, and about 1,024 by default."""
    labels = np.arange(20_000) * label_count // 20_000
    dataset = sm.open(write_dataset({"id": labels}, [5000] * 4, per_block=40))
    window_size = sum(reader.raw_size for reader in dataset.shards) * 64 // 500
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", window_size)
    actual = [len(set(b["id"])) for b in dataset.batches(batch_size, shuffle=0, drop_last=True)]
    shuffled = np.random.default_rng(0).permutation(labels)[: len(actual) * batch_size]
    assert np.mean(actual) >= 0.9 * np.mean([len(set(b)) for b in shuffled.reshape(-1, batch_size)])


@pytest.fixture
def open_ids(write_dataset):
    def open_ids(start, count, **columns):
        return sm.open(write_dataset({"id": np.arange(count) + start, **columns}, name=str(start)))

    return open_ids


@pytest.mark.parametrize("shuffle", [None, 0])
def test_each_mixed_batch_has_the_weights(open_ids, monkeypatch, shuffle):
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 50)
    datasets = [open_ids(0, 100), open_ids(1000, 10), open_ids(2000, 30), open_ids(3000, 5)]
    first = sm.interleave(datasets, [0.5, 0.125, 0.375, 0])
    batches = [batch["id"] for batch in first.batches(8, shuffle=shuffle)]
    assert [np.bincount(ids // 1000).tolist() for ids in batches] == [[4, 1, 3]] * 10
    assert len(set(np.concatenate(batches))) == len(first) == 80
    last = sm.interleave(datasets[:2], [4, 1], stopping_strategy="all_exhausted")
    ids = np.array(collect_ids(last.batches(5, shuffle=shuffle)))
    assert sorted(ids[ids < 1000]) == list(range(100))
    cycles = ids[ids >= 1000][:20].reshape(2, 10)
    assert (np.sort(cycles) == np.arange(1000, 1010)).all() and len(ids) == 125
    assert (cycles[0] == cycles[1]).all() == (shuffle is None)
    nested = sm.interleave([sm.interleave(datasets[:2]), *datasets[2:]])
    assert len(set(collect_ids(nested.batches(7, shuffle=shuffle)))) == 145


def test_mixture_merges_shapes(open_ids):
    mixture = sm.interleave([open_ids(0, 2, x=np.ones((2, 1))), open_ids(10, 2, x=np.ones((2, 3)))])
    assert mixture.features["x"].shape == (None,)
    assert all(len(sample["x"]) == (1 if sample["id"] < 10 else 3) for sample in mixture)
    assert next(mixture.batches(4, pad=True))["x"].shape == (4, 3)


def test_invalid_mixture_is_refused(open_ids):
    one, other = open_ids(0, 3), open_ids(10, 3, x=np.ones(3))
    for arguments, message in [
        (([one, other],), "'x' is missing in one dataset and float64 of rank 0 in another"),
        ((one,), "takes a list"),
        (([],), "takes a list"),
        *((([one, one], weights), "2 numbers") for weights in ([1], [0, 0], [1, -1], [1, np.nan])),
    ]:
        with pytest.raises(UsageError, match=message):
            sm.interleave(*arguments)
    with pytest.raises(UsageError, match="not 'first_exhausted'"):
        sm.interleave([one], stopping_strategy="never")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": "1GB"}, "Give both"),
        ({"cache_directory": "cache", "cache_size": "large"}, "must be a size"),
        ({"cache_directory": "gs://bucket/cache", "cache_size": 1}, "must be a local directory"),
    ],
)
def test_invalid_cache_options_are_refused(write_dataset, options, message):
    with pytest.raises(UsageError, match=message):
        sm.open(write_dataset({"id": np.arange(3)}), **options)
