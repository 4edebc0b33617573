"""A reader that is open during an overwrite fails, and one that is open during an append works."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError

pytestmark = pytest.mark.slow

READERS = {
    "index": lambda dataset: [dataset[index]["id"] for index in range(len(dataset))],
    "iteration": lambda dataset: [sample["id"] for sample in dataset],
    "shuffled": lambda dataset: next(dataset.batches(100, shuffle=0))["id"],
    "torch": lambda dataset: list(dataset.torch(as_tuple="id")),
    "native tf": lambda dataset: list(dataset.tf(as_tuple="id", native=True)),
    "generator tf": lambda dataset: list(dataset.tf(as_tuple="id", shuffle=0)),
    "source": lambda dataset: [dataset.source(index).row for index in range(len(dataset))],
    "statistics": lambda dataset: range(int(dataset.statistics["x"].count)),
}


@pytest.fixture
def convert(tmp_path):
    """Converts 100 rows into four shards. The output's name has the characters of a glob."""
    (tmp_path / "input").mkdir()
    np.savez(tmp_path / "input" / "a.npz", id=np.arange(100), x=np.arange(100.0))
    defaults = {
        "input": str(tmp_path / "input" / "*.npz"),
        "output": str(tmp_path / "output [é]*"),
        "sample": "row",
        "normalize": "x",
        "records_per_shard": 25,
    }

    def convert_rows(**options):
        shardmill.convert(defaults | options, workers=1, progress=False)
        return shardmill.open(defaults["output"])

    return convert_rows


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_every_reader_fails_after_an_overwrite(convert, compression):
    import tensorflow as tf

    dataset = convert(compression=compression, shuffle=1)
    unread = shardmill.open(dataset.directory)
    for read in READERS.values():
        read(dataset)
    pipelines = [dataset.tf(), dataset.tf(shuffle=0), dataset.tf(rank=1, world_size=2, native=True)]
    iterators = [unread.batches(10), unread.batches(10, shuffle=0), iter(dataset.torch())]
    convert(compression=compression, shuffle=2, overwrite=True)
    for read in READERS.values():
        for stale in dataset, unread, pickle.loads(pickle.dumps(dataset)):
            with pytest.raises(ShardmillError, match="was replaced"):
                read(stale)
    for iterator in iterators:
        with pytest.raises(ShardmillError, match="was replaced"):
            next(iterator)
    for pipeline in pipelines:
        with pytest.raises(tf.errors.OpError, match="was replaced"):
            next(iter(pipeline))


def test_pass_in_progress_fails_when_shards_are_deleted(convert):
    import tensorflow as tf

    dataset = convert(records_per_shard=4)
    iterator, tf_iterator = iter(dataset), iter(dataset.tf(native=True))
    assert next(iterator)["id"] == next(tf_iterator)["id"] == 0
    pipeline = dataset.tf(native=True)
    convert(compression="none", overwrite=True)
    with pytest.raises(ShardmillError, match="was replaced"):
        list(iterator)
    with pytest.raises(tf.errors.OpError, match="was replaced"):
        list(tf_iterator)
    shutil.rmtree(dataset.directory)
    with pytest.raises(tf.errors.OpError, match="was replaced or deleted"):
        list(pipeline)
    with pytest.raises(ShardmillError, match="was replaced or deleted"):
        dataset[0]


def test_pickled_dataset_fails_in_another_process(convert):
    pickled = pickle.dumps(convert(compression="none", shuffle=1))
    convert(compression="none", shuffle=2, overwrite=True)
    script = "import pickle, sys; pickle.load(sys.stdin.buffer)[0]"
    result = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True)
    assert b"was replaced" in result.stderr


def test_every_reader_works_after_an_append(convert, tmp_path):
    dataset = convert()
    pipeline = dataset.tf(as_tuple="id", native=True)
    unread = shardmill.open(dataset.directory)
    np.savez(tmp_path / "input" / "b.npz", id=np.arange(100, 110), x=np.zeros(10))
    appended = convert(append=True)
    assert len(appended) == 110 and repr(appended) != repr(dataset)
    for name, read in READERS.items():
        assert sorted(map(int, read(unread))) == list(range(100)), name
    assert list(map(int, pipeline)) == list(range(100))


def test_repr_depends_only_on_the_content(convert, tmp_path):
    dataset = convert(compression="none", shuffle=1)
    expected = repr(dataset)
    assert repr(shardmill.open(shutil.copytree(dataset.directory, tmp_path / "copy"))) == expected
    assert repr(convert(compression="none", shuffle=1, overwrite=True)) == expected
    assert len(list(dataset)) == 100
    assert repr(convert(compression="none", shuffle=2, overwrite=True)) != expected
    assert repr(dataset) == expected
