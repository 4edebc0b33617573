"""Ranks get equally many batches, and each record once."""

import functools
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardmill

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture(scope="module")
def make_recipe(tmp_path_factory):
    @functools.cache
    def make(record_count):
        directory = tmp_path_factory.mktemp("input")
        for index, ids in enumerate(np.array_split(np.arange(record_count), min(record_count, 3))):
            with h5py.File(directory / f"{index}.h5", "w") as file:
                file.update(id=ids, person=ids // 5)
        return shardmill.Recipe(input=str(directory / "*.h5"), sample="row")

    return make


@pytest.fixture(scope="module")
def make_dataset(make_recipe, tmp_path_factory):
    @functools.cache
    def make(record_count):
        output = tmp_path_factory.mktemp("output")
        recipe = make_recipe(record_count).updated(records_per_shard=50)
        shardmill.convert(recipe, output=output, workers=1, progress=False)
        return shardmill.open(output)

    return make


def list_ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def flatten_ids(batches_by_rank):
    return sorted(id_ for batches in batches_by_rank for batch in batches for id_ in batch)


def make_loader(loader, worker_count, batch_size=None):
    from torch.utils.data import DataLoader

    context = "fork" if worker_count else None
    return DataLoader(loader, batch_size, num_workers=worker_count, multiprocessing_context=context)


def has_equal_division(record_count, batch_size, world_size):
    """Whether some number of batches on each rank, none empty or too large, holds the records."""
    return any(
        count * world_size <= record_count <= count * world_size * batch_size
        for count in range(1, record_count + 1)
    )


def run_two_ranks(script_name, create_arguments, expected_code=0):
    """Returns the standard output of each rank."""
    command = [sys.executable, Path(__file__).with_name(script_name)]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([*command, *create_arguments(rank)], **options) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [expected_code] * 2
    return outputs


def test_killed_gloo_ranks_resume_with_the_unbroken_batches(make_dataset, tmp_path):
    arguments = make_dataset(129).directory, tmp_path
    run_two_ranks("resuming_rank.py", lambda rank: [*arguments, rank, "killed"], -signal.SIGKILL)
    run_two_ranks("resuming_rank.py", lambda rank: [*arguments, rank, "resumed"])
    ids = []
    for rank in range(2):
        unbroken, killed, resumed = (
            list(map(json.loads, (tmp_path / f"{run}-{rank}").read_text().splitlines()))
            for run in ("unbroken", "killed", "resumed")
        )
        assert (len(killed), len(resumed)) == (8, 2)
        assert killed + resumed == unbroken
        ids.append([batch for epoch, batch, _ in unbroken if epoch == 1])
    assert flatten_ids(ids) == list(range(129))


def test_two_gloo_ranks_finish_epochs_of_129_records(make_dataset, tmp_path):
    arguments = make_dataset(129).directory, tmp_path / "store"
    outputs = run_two_ranks("ddp_rank.py", lambda rank: [*arguments, rank])
    epochs = list(zip(*(json.loads(output.splitlines()[-1]) for output in outputs), strict=True))
    assert len(epochs) == 4
    for ranks in epochs:
        assert [(rank["length"], len(rank["batches"])) for rank in ranks] == [(2, 2), (2, 2)]
        assert flatten_ids(rank["batches"] for rank in ranks) == list(range(129))


@settings(max_examples=200)
@given(
    record_count=st.integers(1, 60),
    batch_size=st.integers(1, 8),
    world_size=st.integers(1, 5),
    shuffle=st.sampled_from([None, 0, True]),
)
def test_stream_batches_are_divided_equally(
    make_recipe, record_count, batch_size, world_size, shuffle
):
    stream = shardmill.stream(make_recipe(record_count))
    ranks = [
        list_ids(stream.batches(batch_size, shuffle=shuffle, rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert flatten_ids(ranks) == list(range(record_count))
    assert all(0 < len(batch) <= batch_size for batches in ranks for batch in batches)
    is_equal = len(set(map(len, ranks))) == 1
    assert is_equal == has_equal_division(record_count, batch_size, world_size)


@settings(max_examples=25)
@given(
    record_count=st.sampled_from([2, 13, 25, 129]),
    batch_size=st.sampled_from([1, 2, 3, 4, 6, 64]),
    world_size=st.integers(1, 4),
    worker_count=st.integers(0, 3),
    shuffle=st.sampled_from([None, 0, True]),
    drop_last=st.booleans(),
)
@example(129, 64, 2, 3, None, False)
@example(25, 2, 4, 2, True, False)
@example(13, 1, 3, 2, 0, False)
@example(2, 4, 3, 2, 0, False)
def test_torch_batches_are_divided_equally(
    make_dataset, record_count, batch_size, world_size, worker_count, shuffle, drop_last
):
    from torch.utils.data import DistributedSampler

    dataset, ranks = make_dataset(record_count), []
    for rank in range(world_size):
        options = {"shuffle": shuffle, "drop_last": drop_last}
        loader = dataset.torch(batch_size, rank=rank, world_size=world_size, **options)
        ranks.append(list_ids(make_loader(loader, worker_count)))
        assert len(loader) == len(ranks[-1]) == len(ranks[0])
    ids, sizes = flatten_ids(ranks), {len(batch) for batches in ranks for batch in batches}
    assert sizes <= ({batch_size} if drop_last else set(range(1, batch_size + 1)))
    if drop_last:
        step_size = world_size * batch_size
        assert len(ids) == len(set(ids)) == record_count // step_size * step_size
    elif has_equal_division(record_count, batch_size, world_size):
        assert ids == list(range(record_count))
    else:
        assert set(ids) == set(range(record_count))
        assert len(ids) == world_size * len(DistributedSampler(dataset, world_size, 0))


def test_loader_that_collates_samples_gives_equal_batch_counts(make_dataset):
    feeds = [make_dataset(129).torch(rank=rank, world_size=2) for rank in range(2)]
    ranks = [list_ids(make_loader(loader, 2, batch_size=32)) for loader in feeds]
    assert len(ranks[0]) == len(ranks[1])
    assert (len(flatten_ids(ranks)), set(flatten_ids(ranks))) == (130, set(range(129)))


@pytest.mark.parametrize("shuffle", [None, True])
def test_last_batches_are_resized(make_dataset, shuffle):
    dataset = make_dataset(129)
    for read in dataset.batches, dataset.tf:
        ranks = [list_ids(read(32, shuffle=shuffle, rank=rank, world_size=2)) for rank in range(2)]
        assert [list(map(len, batches)) for batches in ranks] == [[32, 16, 16], [32, 17, 16]]
        assert flatten_ids(ranks) == list(range(129))
    assert len(dataset.tf(32, shuffle=shuffle, rank=0, world_size=2)) == 3


def test_tf_pads_resized_batches(tmp_path):
    for length in range(1, 18):
        np.save(tmp_path / f"{length}.npy", np.ones(length))
    stream = shardmill.stream({"input": str(tmp_path), "sample": "file"})
    for rank in range(2):
        expected = list(stream.batches(4, rank=rank, world_size=2, pad=True))
        assert len(expected) == 3
        actual = list(stream.tf(4, rank=rank, world_size=2).as_numpy_iterator())
        np.testing.assert_equal(actual, expected)


def keep_most_low_ids(sample):
    return sample["id"] < 30 or sample["id"] % 10 == 0


def repeat_low_ids(sample):
    return [sample] * (3 if sample["id"] < 20 else int(sample["id"] % 2))


@pytest.mark.parametrize(
    "options",
    [
        {"steps": [shardmill.InRange("id", (0, 32))]},
        {"steps": [shardmill.Filter(keep_most_low_ids)]},
        {"steps": [shardmill.FlatMap(repeat_low_ids)]},
        {"split": "train=0.5,test=0.5", "group_by": "person"},
    ],
)
@pytest.mark.parametrize(("shuffle", "worker_count"), [(None, 0), (True, 2)])
def test_filtered_stream_is_divided_equally(make_recipe, options, shuffle, worker_count):
    split = "train" if "split" in options else None
    stream = shardmill.stream(make_recipe(129).updated(**options), split)
    expected = sorted(int(sample["id"]) for sample in stream)
    shares = [{"shuffle": shuffle, "rank": rank, "world_size": 2} for rank in range(2)]
    ranks = [list_ids(make_loader(stream.torch(4, **share), worker_count)) for share in shares]
    assert len(ranks[0]) == len(ranks[1])
    assert flatten_ids(ranks) == expected
    for share in shares:
        assert len(list(stream.batches(4, drop_last=True, **share))) == len(expected) // 8


def test_torch_replaces_invalid_samples_of_a_stream(make_recipe):
    steps = [shardmill.Cast("id", "int8")]
    stream = shardmill.stream(make_recipe(300).updated(steps=steps, max_invalid=172))
    ranks = [list_ids(stream.torch(16, rank=rank, world_size=2)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert set(flatten_ids(ranks)) == set(range(128))


def test_stream_with_a_lambda_can_be_sent_to_workers(make_recipe):
    steps = [shardmill.Filter(lambda sample: sample["id"] < 3)]
    stream = shardmill.stream(make_recipe(13).updated(steps=steps))
    assert list_ids(pickle.loads(pickle.dumps(stream)).batches(4)) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("source", "shuffle"), [("dataset", True), ("dataset", 3), ("dataset", None), ("stream", True)]
)
def test_tf_auto_sharding_gives_each_record_once(make_dataset, make_recipe, source, shuffle):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    loader = make_dataset(129) if source == "dataset" else shardmill.stream(make_recipe(129))
    pipelines = [loader.tf(8, shuffle=shuffle) for _ in range(3)]
    next(iter(pipelines[0]))  # Only the chief looks at a batch before training.
    workers = [auto_shard_dataset(one, 3, index, 3) for index, one in enumerate(pipelines)]
    first_pass, second_pass = ([list_ids(worker) for worker in workers] for _ in range(2))
    assert flatten_ids(first_pass) == flatten_ids(second_pass) == list(range(129))
    assert (first_pass == second_pass) == (shuffle is None)
