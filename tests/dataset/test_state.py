"""A resumed loader delivers each remaining record once, on any ranks, batch size and workers."""

import copy
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill as sm
from shardmill import UsageError
from shardmill.core.tuning import TUNING
from shardmill.loaders import epoch_order
from shardmill.storage.local import LocalRanges

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]

SHUFFLES = st.sampled_from([None, 0, 5])
RUNS = st.lists(
    st.tuples(st.integers(1, 8), st.integers(1, 6), st.integers(0, 3), st.integers(0, 6)),
    min_size=2,
    max_size=4,
)
"""The world size, batch size, worker count and steps of each run. The last ends the epoch."""
SOURCES = st.tuples(st.integers(1, 150), st.sampled_from([1, 4, 9]), st.booleans())


@pytest.fixture
def open_source(write_dataset, monkeypatch):
    """Opens the ids below a count, as a dataset of several windows and groups, or as a mixture."""
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", 800)
    monkeypatch.setattr(TUNING, "read_chunk_bytes", 100)
    monkeypatch.setattr(epoch_order, "_MAX_GROUP_SHARDS", 2)
    names = map(str, itertools.count())

    def open_ids(ids, per_block):
        shards = [len(part) for part in np.array_split(ids, 3) if len(part)]
        return sm.open(write_dataset({"id": ids}, shards, per_block, name=next(names)))

    def open_source(count, per_block=4, is_mixture=False):
        parts = np.split(np.arange(count), [count // 5, count // 2] if is_mixture else [])
        datasets = [open_ids(ids, per_block) for ids in parts if len(ids)]
        return sm.interleave(datasets) if is_mixture else datasets[0]

    return open_source


def list_ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def flatten_ids(batches):
    return list(itertools.chain.from_iterable(batches))


@settings(max_examples=60)
@given(SOURCES, SHUFFLES, RUNS)
def test_batches_resume_on_any_ranks(open_source, source_options, shuffle, runs):
    source, delivered, state = open_source(*source_options), [], None
    for index, (world_size, size, _, steps) in enumerate(runs, 1):
        remaining_count, step_counts, states = len(source) - len(delivered), set(), []
        for rank in range(world_size):
            loader = source.batches(
                size, shuffle=shuffle, epoch=2, rank=rank, world_size=world_size
            )
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches = list_ids(itertools.islice(loader, steps if index < len(runs) else None))
            delivered += flatten_ids(batches)
            step_counts.add(len(batches))
            states.append((len(batches), loader.state_dict()))
        if remaining_count >= world_size and (size > 1 or remaining_count % world_size == 0):
            assert len(step_counts) == 1
        state = max(states, key=lambda pair: pair[0])[1]
        assert all(other == state for count, other in states if count == max(step_counts))
    assert sorted(delivered) == list(range(len(source)))
    assert state["remaining"] == []


@given(SOURCES, SHUFFLES, RUNS.map(lambda runs: runs[0]), st.booleans(), st.integers(0, 40))
def test_same_ranks_repeat_the_unbroken_run(
    open_source, source_options, shuffle, run, drop_last, step
):
    source, (world_size, size, rank, _) = open_source(*source_options), run
    size += not drop_last  # Ranks with single records may have unequal step counts.
    options = {"rank": rank % world_size, "world_size": world_size, "drop_last": drop_last}
    unbroken, resumed = (source.batches(size, shuffle=shuffle, repeat=3, **options) for _ in "ab")
    step = len(list(itertools.islice(unbroken, step)))
    if len(source) >= world_size:
        assert unbroken.state_dict() == resumed.state_dict(step=step)
        resumed.load_state_dict(unbroken.state_dict())
        assert list_ids(resumed) == list_ids(unbroken)


def test_dropped_records_remain_in_the_state(open_source):
    dataset = open_source(23)
    loaders = [dataset.batches(5, rank=n, world_size=2, drop_last=True) for n in range(2)]
    delivered = flatten_ids(list_ids(itertools.chain(*loaders)))
    resumed = dataset.batches(5)
    resumed.load_state_dict(loaders[0].state_dict())
    assert len(delivered) == 20
    assert sorted(delivered + flatten_ids(list_ids(resumed))) == list(range(23))


@pytest.mark.parametrize("shuffle", [None, 0])
def test_resume_seeks(write_dataset, monkeypatch, shuffle):
    monkeypatch.setattr(TUNING, "shuffle_window_bytes", 4000)
    monkeypatch.setattr(epoch_order, "_MAX_GROUP_SHARDS", 2)
    dataset = sm.open(write_dataset({"id": np.arange(4000)}, [200] * 20, 10, compression="none"))
    sizes, read_at = [], LocalRanges.read_at
    monkeypatch.setattr(LocalRanges, "read_at", lambda *a: sizes.append(a[2]) or read_at(*a))
    loader = dataset.batches(100, shuffle=shuffle)
    loader.load_state_dict(loader.state_dict(step=38))
    assert len(list(loader)) == 2
    assert sum(sizes) <= 0.11 * sum(reader.shard.size for reader in dataset.shards)
    assert sum("blocks" in vars(reader) for reader in dataset.shards) <= 2


def test_random_order_resumes_on_one_rank_only(open_source):
    dataset = open_source(100)
    unbroken, resumed = dataset.batches(7, shuffle=True), dataset.batches(7, shuffle=True)
    next(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert list_ids(resumed) == list_ids(unbroken)
    with pytest.raises(UsageError, match="Give a seed"):
        dataset.batches(7, shuffle=True, world_size=2).state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.clear(), "not the result of"),
        (lambda state: state.update(shardmill_state=2), "of another format"),
        (lambda state: state.pop("epoch"), "epoch: Field required"),
        (lambda state: state.update(epoch=0), "epoch 0, before epoch=1"),
        (lambda state: state.update(remaining=[[0, 21, 0, 21]]), "damaged"),
        (lambda state: state.update(remaining=[[0, 20, 0, 9], [0, 20, 8, 20]]), "damaged"),
        (lambda state: state.update(worker_count=2), "saved with 2 DataLoader workers"),
        (lambda state: state["order"].update(format="x"), "format is x in the state and tfrecord"),
    ],
)
def test_invalid_state_is_refused(open_source, change, message):
    loader = open_source(20).batches(4, epoch=1)
    change(state := loader.state_dict())
    with pytest.raises(UsageError, match=message):
        loader.load_state_dict(state)


def test_state_of_another_order_is_refused(open_source):
    dataset = open_source(20)
    state = dataset.batches(4, shuffle=1).state_dict()
    for loader, message in [
        (dataset.batches(4, shuffle=2), "shuffle is 1 in the state and 2 here"),
        (dataset.batches(4, shuffle=True), "shuffle is 1 in the state and True here"),
        (open_source(21).batches(4, shuffle=1), "records is 20 in the state and 21 here"),
        (open_source(20, 9).batches(4, shuffle=1), "digest of the shards is"),
        (open_source(20, 4, True).batches(4, shuffle=1), "counts is None in the state"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader.load_state_dict(state)
    next(loader := dataset.batches(4, shuffle=1))
    with pytest.raises(UsageError, match="before the first batch"):
        loader.load_state_dict(state)


@pytest.mark.slow
@settings(max_examples=30)
@given(SOURCES, SHUFFLES, RUNS)
def test_torch_resumes_on_any_workers(open_source, monkeypatch, source_options, shuffle, runs):
    """Copies of the dataset stand for worker processes, and are polled as `DataLoader` does."""
    worker_info = SimpleNamespace(value=None)
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: worker_info.value)

    def call_in_worker(index, count, function):
        worker_info.value = SimpleNamespace(id=index, num_workers=count) if count else None
        result, worker_info.value = function(), None
        return result

    def run_rank(dataset, count, steps):
        workers = list(enumerate(copy.copy(dataset) for _ in range(max(count, 1))))
        iterators = [call_in_worker(index, count, worker.__iter__) for index, worker in workers]
        polled = poll_iterators(iterators)
        batches = list_ids(itertools.islice(polled, steps))
        return batches, {i: call_in_worker(i, count, worker.state_dict) for i, worker in workers}

    source, delivered, state = open_source(*source_options), [], None
    for index, (world_size, size, worker_count, steps) in enumerate(runs, 1):
        results, remaining_count = [], len(source) - len(set(delivered))
        for rank in range(world_size):
            dataset = source.torch(size, shuffle=shuffle, rank=rank, world_size=world_size)
            if state:
                dataset.load_state_dict(state)
            results.append(run_rank(dataset, worker_count, steps if index < len(runs) else None))
        state = results[0][1]
        assert all((len(ids), other) == (len(results[0][0]), state) for ids, other in results)
        new_ids = flatten_ids(flatten_ids(ids for ids, _ in results))
        assert not set(new_ids) & set(delivered)
        if remaining_count >= world_size and (size > 1 or remaining_count % world_size == 0):
            assert len(set(new_ids)) == len(new_ids)
        delivered += new_ids
        if len(set(new_ids)) < len(new_ids) or (size == 1 and remaining_count % world_size):
            return  # A rank may have repeated a record that another has yet to deliver.
    assert sorted(set(delivered)) == list(range(len(source)))


def poll_iterators(iterators):
    """Yields one item of each unfinished iterator in turn, with no read-ahead."""
    while iterators:
        iterator = iterators.pop(0)
        if (item := next(iterator, None)) is not None:
            iterators.append(iterator)
            yield item


def create_stateful_loader(dataset, worker_count, batch_size=None, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    context = "fork" if worker_count else None
    return StatefulDataLoader(
        dataset, batch_size, num_workers=worker_count, multiprocessing_context=context, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(("worker_count", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(("calls_set_epoch", "collates"), [(True, False), (False, True)])
def test_stateful_loader_repeats_the_unbroken_run(
    open_source, worker_count, persistent, calls_set_epoch, collates
):
    source = open_source(50)

    def run_epochs(first_epoch, state=None):
        dataset = source.torch(None if collates else 8, shuffle=1)
        size = 8 if collates else None
        loader = create_stateful_loader(dataset, worker_count, size, persistent_workers=persistent)
        loader.load_state_dict(state or {})
        for epoch in range(first_epoch, 3):
            if calls_set_epoch:
                dataset.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch["id"].tolist(), copy.deepcopy(loader.state_dict())

    steps = list(run_epochs(0))
    for step in (10, len(steps) * 2 // 3 - 1):
        epoch, _, state = steps[step]
        assert [one[:2] for one in run_epochs(epoch, state)] == [
            one[:2] for one in steps[step + 1 :]
        ]


@pytest.mark.slow
def test_stateful_loader_resumes_on_other_ranks_and_workers(open_source):
    source, delivered, state = open_source(140), [], None
    for world_size, worker_count, steps, into_dataset in [
        (3, 2, 3, False),
        (2, 2, 3, False),
        (2, 0, 2, True),
        (1, 3, None, True),
    ]:
        loaders = []
        for rank in range(world_size):
            dataset = source.torch(4, shuffle=1, rank=rank, world_size=world_size)
            loaders.append(loader := create_stateful_loader(dataset, worker_count))
            if state:
                (dataset if into_dataset else loader).load_state_dict(copy.deepcopy(state))
            delivered += flatten_ids(list_ids(itertools.islice(loader, steps)))
        state = loaders[-1].state_dict()
    assert sorted(delivered) == list(range(140))
    assert sorted(flatten_ids(list_ids(loader))) == list(range(140))
    with pytest.raises(UsageError, match=r"Use state_dict\(\) of torchdata's StatefulDataLoader"):
        dataset.state_dict()
    other = create_stateful_loader(source.torch(4, shuffle=1), 2)
    other.load_state_dict(state)
    with pytest.raises(UsageError, match="saved with 3 DataLoader workers"):
        iter(other)


@pytest.mark.slow
def test_set_epoch_keeps_only_a_state_of_that_epoch(open_source):
    source = open_source(20)
    state = source.batches(4, shuffle=0, epoch=3).state_dict(step=2)
    for epoch, expected_counts in (3, [3, 5]), (4, [5, 5]):
        dataset = source.torch(4, shuffle=0)
        dataset.load_state_dict(state)
        assert dataset.state_dict() == state
        dataset.set_epoch(epoch)
        assert [len(list(iter(dataset))) for _ in range(2)] == expected_counts


@pytest.mark.slow
@pytest.mark.parametrize("is_mixture", [False, True])
def test_tf_starts_from_a_state(open_source, is_mixture):
    source, options = open_source(61, 4, is_mixture), {"shuffle": 2, "rank": 1, "world_size": 2}
    unbroken = list_ids(source.tf(5, epoch=1, **options))
    state = source.batches(5, epoch=1, **options).state_dict(step=2)
    resumed = source.tf(5, state=state, **options)
    assert list_ids(resumed) == list_ids(resumed) == unbroken[2:]
    assert len(resumed) == len(unbroken) - 2
