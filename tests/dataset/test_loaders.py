"""The reader under real TensorFlow, torch and Grain."""

import shutil

import numpy as np
import pytest

import shardmill as sm
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.loaders.rank_assignment import RankAssignment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    # Most loaders here fork, because any other worker takes seconds to import torch.
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture
def ten_records(write_dataset):
    return sm.open(write_dataset({"id": np.arange(10)}, [4, 3, 3], per_block=2))


@pytest.mark.parametrize(("shuffle", "native"), [(None, True), (None, False), (3, False)])
def test_tf_round_trips_samples(write_dataset, all_dtype_columns, assert_samples, shuffle, native):
    encodings = {"uint8": "float_list", "int16": "int64_list", "float32": "raw"}
    dataset = sm.open(write_dataset(all_dtype_columns, [6, 5], encodings=encodings))
    samples = dataset.tf(shuffle=shuffle, native=native)
    shapes = {name: tuple(spec.shape) for name, spec in samples.element_spec.items()}
    assert shapes == {name: feature.shape for name, feature in dataset.features.items()}
    assert_samples(samples.as_numpy_iterator(), all_dtype_columns)
    batches = dataset.tf(4, shuffle=shuffle, native=native).as_numpy_iterator()
    for actual, expected in zip(
        batches, dataset.batches(4, shuffle=shuffle, pad=True), strict=True
    ):
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


def test_ordered_tf_dataset_uses_native_ops(ten_records):
    import tensorflow as tf

    batches = ten_records.tf(4, as_tuple=("id", ("id",)), native=True)
    assert [x.tolist() for x, _ in batches.as_numpy_iterator()] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9],
    ]
    assert (len(batches), len(ten_records.tf()), len(ten_records.tf(4, drop_last=True))) == (
        3,
        10,
        2,
    )
    graph = tf.compat.v1.GraphDef.FromString(batches._as_serialized_graph().numpy())
    assert "TFRecordDataset" in str(graph) and "PyFunc" not in str(graph)
    with pytest.raises(UsageError, match="no shuffle"):
        ten_records.tf(shuffle=0, native=True)
    with pytest.raises(UsageError, match="Did you mean 'id'"):
        ten_records.tf(as_tuple=("id", "idd"))


@pytest.mark.parametrize("shuffle", [None, 3])
@pytest.mark.parametrize("world_size", [3, 11])
def test_tf_ranks_get_each_record_once(ten_records, shuffle, world_size, monkeypatch):
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 80)
    rank_outputs = [
        ten_records.tf(
            as_tuple="id", shuffle=shuffle, rank=rank, world_size=world_size, native=not shuffle
        )
        for rank in range(world_size)
    ]
    assert sorted(int(value) for rank_output in rank_outputs for value in rank_output) == list(
        range(10)
    )


def test_tf_reshuffles_each_epoch(ten_records):
    passes = np.reshape(list(ten_records.tf(as_tuple="id", shuffle=1).repeat(3)), (3, 10))
    assert len(set(map(tuple, passes))) == 3
    assert (np.sort(passes) == np.arange(10)).all()


def test_tf_rejects_shard_truncated_at_flush(ten_records):
    import tensorflow as tf

    samples, first = ten_records.tf(native=True), ten_records.shards[0]
    with open(first.path, "r+b") as file:
        file.truncate(first.blocks.offset[1])
    with pytest.raises(tf.errors.OpError, match=r"train-0\.tfrecord.*ends before record.*2"):
        list(samples)
    with pytest.raises(ShardmillError, match=r"train-0\.tfrecord: record 2 "):
        sm.open(ten_records.directory).tf()


def test_torch_round_trips_samples(write_dataset, all_dtype_columns, assert_samples):
    import torch

    dataset = sm.open(write_dataset(all_dtype_columns, [6, 5]))
    assert_samples(dataset.torch(), all_dtype_columns)
    loader = torch.utils.data.DataLoader(dataset.torch(as_tuple=("float32", "text")), 11)
    ((floats, text),) = loader
    assert torch.equal(floats, torch.from_numpy(all_dtype_columns["float32"]))
    assert list(text) == all_dtype_columns["text"].tolist()
    assert next(iter(dataset.torch(3, pad=True)))["image"].shape == (3, 2, 2, 3)


@pytest.mark.parametrize(("shuffle", "persistent"), [(None, False), (4, False), (4, True)])
def test_four_workers_on_two_ranks_get_each_record_once(ten_records, shuffle, persistent):
    from torch.utils.data import DataLoader

    datasets = [ten_records.torch(shuffle=shuffle, rank=rank, world_size=2) for rank in range(2)]
    options = {"persistent_workers": persistent, "multiprocessing_context": "fork"}
    loaders = [DataLoader(dataset, 2, num_workers=4, **options) for dataset in datasets]
    next(iter(loaders[0]))  # One rank looks at a batch before training.
    rank_outputs = []
    for epoch in range(2):
        for dataset in datasets if epoch else ():
            dataset.set_epoch(epoch)
        first, second = ([int(n) for batch in loader for n in batch["id"]] for loader in loaders)
        assert sorted(first + second) == list(range(10))
        rank_outputs.append(set(first))
    assert (rank_outputs[0] == rank_outputs[1]) == (shuffle is None)


def test_torch_reshuffles_each_epoch_without_set_epoch(ten_records):
    from torch.utils.data import DataLoader

    dataset = ten_records.torch(2, as_tuple="id", shuffle=1)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    assert len({tuple(int(n) for batch in loader for n in batch) for _ in range(3)}) == 3


def test_torch_workers_can_be_spawned(ten_records):
    from torch.utils.data import DataLoader

    loader = DataLoader(ten_records.torch(), 10, num_workers=1, multiprocessing_context="spawn")
    assert [batch["id"].tolist() for batch in loader] == [list(range(10))]


def test_grain_source(ten_records):
    import grain

    assert isinstance(ten_records, grain.sources.RandomAccessDataSource)
    batches = grain.MapDataset.source(ten_records).shuffle(seed=1).batch(5).to_iter_dataset()
    order = [int(value) for batch in batches for value in batch["id"]]
    assert order != sorted(order) == list(range(10))


@pytest.mark.parametrize("shuffle", [None, 3])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [2, 4, 4]), (True, [4, 4])])
def test_worker_count_does_not_change_batches(ten_records, shuffle, drop_last, sizes):
    from torch.utils.data import DataLoader

    dataset = ten_records.torch(4, as_tuple="id", shuffle=shuffle, drop_last=drop_last)
    loader = DataLoader(dataset, None, num_workers=4, multiprocessing_context="fork")
    batches = [batch.tolist() for batch in loader]
    assert sorted(map(len, batches)) == sizes
    assert len({value for batch in batches for value in batch}) == sum(sizes)
    assert len(loader) == len(sizes)


def test_tf_detects_substituted_shard(write_dataset):
    dataset = sm.open(write_dataset({"id": np.arange(8)}, [4, 4], compression="none"))
    shutil.copy(dataset.shards[0].path, dataset.shards[1].path)
    with pytest.raises(ShardmillError, match=r"train-1\.tfrecord: record 0 "):
        dataset.tf(native=True)


def test_as_tuple_accepts_shape_features(write_dataset, all_dtype_columns):
    dataset, names = sm.open(write_dataset(all_dtype_columns)), ("rows", "rows/shape")
    for batches in dataset.tf(3, as_tuple=names), dataset.torch(3, as_tuple=names, pad=True):
        assert next(iter(batches))[1].numpy().tolist() == [[0, 2], [1, 2], [2, 2]]
    for invalid in names, True, (), {"a": "rows"}:
        with pytest.raises(UsageError, match=r"no feature 'rows/shape'|as_tuple takes names"):
            dataset.torch(3, as_tuple=invalid)


def test_torch_collates_map_style_dataset(write_dataset, all_dtype_columns):
    from torch.utils.data import DataLoader, Subset

    fixed = {
        name: column for name, column in all_dtype_columns.items() if not isinstance(column, list)
    }
    fixed["one uint64"] = fixed["one uint64"] + np.uint64(2**63)
    pairs = np.array([[b"a" * value, b"b"] for value in range(11)], object)
    dataset = sm.open(write_dataset(fixed | {"pair": pairs}, [6, 5]))
    order = [7, 0, 10]
    (batch,) = DataLoader(Subset(dataset, order), 3)
    assert list(batch.pop("text")) == fixed.pop("text")[order].tolist()
    assert list(map(list, batch.pop("pair"))) == pairs[order].T.tolist()
    assert batch.keys() == fixed.keys()
    for name, column in fixed.items():
        np.testing.assert_array_equal(batch[name].numpy(), column[order], name, strict=True)


@pytest.mark.parametrize("shuffle", [None, 3])
def test_tf_distribute_does_not_reshard_rank_assignment(ten_records, shuffle):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    rank_outputs = [
        ten_records.tf(1, as_tuple="id", shuffle=shuffle, rank=n, world_size=2) for n in range(2)
    ]
    distributed = [
        auto_shard_dataset(rank_output, 2, rank) for rank, rank_output in enumerate(rank_outputs)
    ]
    assert sorted(int(batch[0]) for rank_output in distributed for batch in rank_output) == list(
        range(10)
    )


@pytest.mark.parametrize("shuffle", [None, 0])
def test_tf_pads_only_batches(write_dataset, shuffle):
    rows = [np.full(5000 if value == 7 else 1, value, "f4") for value in range(100)]
    dataset = sm.open(write_dataset({"x": rows}))
    from shardmill.loaders.tensorflow import build_generator_chunks

    chunks = build_generator_chunks(dataset, RankAssignment(seed=shuffle))
    assert sum(chunk["x"].size for chunk in chunks.as_numpy_iterator()) == 5099
    actual = [sample["x"].tolist() for sample in dataset.tf(shuffle=shuffle).as_numpy_iterator()]
    assert sorted(actual) == [row.tolist() for row in rows]
