import itertools
import subprocess
import sys

import h5py
import numpy as np
import pytest

import shardmill
from shardmill import Recipe, ShardmillError, UsageError


@pytest.fixture
def recipe(tmp_path):
    for number, (start, stop) in enumerate([(0, 50), (50, 57), (57, 100)]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            ids = np.arange(start, stop)
            file.update(id=ids, person=ids // 5, x=np.outer(ids, [1, 2]).astype(np.float32))
    return Recipe(input=str(tmp_path / "*.h5"), sample="row")


def ids(batches):
    return [int(value) for batch in batches for value in batch["id"]]


def test_batches_keep_order_and_remainder(recipe):
    batches = list(shardmill.stream(recipe).batches(30, repeat=2))
    assert [len(batch["id"]) for batch in batches] == [30, 30, 30, 10] * 2
    assert ids(batches) == [*range(100)] * 2
    assert batches[1]["x"][0].tolist() == [30, 60] and batches[0]["x"].flags.writeable


@pytest.mark.parametrize("shuffle", [None, 3])
def test_ranks_partition_samples_equally(recipe, shuffle):
    stream = shardmill.stream(recipe)
    ids_by_rank = [ids(stream.batches(8, shuffle=shuffle, rank=n, world_size=4)) for n in range(4)]
    assert [*map(len, ids_by_rank)] == [25] * 4
    assert sorted(itertools.chain(*ids_by_rank)) == [*range(100)]


def test_each_epoch_has_distinct_order(recipe):
    stream = shardmill.stream(recipe)
    first, second = itertools.islice(stream.batches(100, shuffle=1, repeat=None), 2)
    assert [*range(100)] != ids([first]) != ids([second])
    assert ids([second]) == ids(stream.batches(100, shuffle=1, epoch=1))
    np.testing.assert_array_equal(first["x"][:, 0], first["id"])
    for invalid_repeat in (-1, True):
        with pytest.raises(UsageError, match="None for no end"):
            stream.batches(100, repeat=invalid_repeat)
    with pytest.raises(UsageError, match="A stream has no loader state"):
        stream.batches(100).state_dict()
    with pytest.raises(ShardmillError, match="cannot repeat"):
        next(stream.batches(101, drop_last=True, repeat=None))


@pytest.mark.parametrize("split_options", [{}, {"group_by": "person"}, {"split_by": "order"}])
def test_splits_filters_and_statistics_match_conversion(recipe, tmp_path, split_options):
    steps = [shardmill.InRange("id", (5, 90))]
    recipe = recipe.updated(split="train=0.6,test=0.4", normalize="x", steps=steps, **split_options)
    shardmill.convert(recipe, output=tmp_path / "out", workers=1, progress=False)
    for split in ("train", "test"):
        stream = shardmill.stream(recipe.updated(statistics=tmp_path / "out"), split)
        dataset = shardmill.open(tmp_path / "out", split)
        assert stream.features == dataset.features
        np.testing.assert_equal(list(stream.batches(16)), list(dataset.batches(16)))


def test_invalid_files_raise_unless_max_invalid_allows(recipe, tmp_path):
    (tmp_path / "3.h5").write_bytes(b"broken")
    with h5py.File(tmp_path / "4.h5", "w") as file:
        file.update(id=[100], person=[0], x=np.zeros((1, 2), np.float64))
    with pytest.raises(ShardmillError, match=r"(?s)3\.h5.*4\.h5"):
        shardmill.stream(recipe)
    stream = shardmill.stream(recipe.updated(max_invalid=2))
    assert ids(stream.batches(7)) == [*range(100)]
    assert stream.tally.invalid.total() == 2


def test_error_names_invalid_sample(recipe):
    stream = shardmill.stream(recipe.updated(steps=[shardmill.Cast("x", "int8")]))
    with pytest.raises(ShardmillError, match=r"2\.h5\[7\]"):
        list(stream)


def test_varying_shapes_are_lists(tmp_path):
    for size in (1, 2, 3):
        np.save(tmp_path / f"{size}.npy", np.ones(size))
    stream = shardmill.stream(Recipe(input=str(tmp_path), sample="file"))
    assert [len(value) for value in next(stream.batches(3))["data"]] == [1, 2, 3]
    assert next(stream.batches(3, pad=True, shuffle=0))["data"].shape == (3, 3)


def test_python_steps_run(recipe):
    steps = [shardmill.MapBatch(lambda batch: {"id": batch["id"] + 1})]
    stream = shardmill.stream(recipe.updated(steps=steps, limit=60))
    assert ids(stream.batches(9)) == [*range(1, 61)]


def test_dict_is_accepted_as_recipe(recipe, tmp_path):
    keys = {"input": recipe.input, "sample": "row"}
    assert ids(shardmill.stream(keys).batches(9)) == [*range(100)]
    summary = shardmill.convert(keys, output=tmp_path / "out", workers=1, progress=False)
    assert summary.manifest.written == 100


@pytest.mark.parametrize("function", ["stream", "convert"])
@pytest.mark.parametrize(
    ("given", "message"),
    [({"sampel": "row"}, "Did you mean 'sample'"), (["a.h5"], "found list"), (None, "a dict")],
)
def test_invalid_recipe_raises(function, given, message):
    with pytest.raises(UsageError, match=message):
        getattr(shardmill, function)(given)


def test_missing_split_or_statistics_raises(recipe):
    with pytest.raises(UsageError, match="Choose one with split="):
        shardmill.stream(recipe.updated(split="train=0.5,test=0.5"))
    with pytest.raises(UsageError, match="computes no statistics"):
        shardmill.stream(recipe.updated(normalize="x"))


def test_streaming_imports_no_framework(recipe):
    code = (
        "import sys, shardmill, shardmill.beam_pipelines.calorimeter\n"
        "recipe = shardmill.Recipe(input=sys.argv[1], sample='row')\n"
        "print(len(list(shardmill.stream(recipe))), {'apache_beam', 'tensorflow'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", code, *recipe.input], text=True)
    assert output == "100 set()\n"


@pytest.mark.slow
def test_tensorflow_and_torch_adapters(recipe):
    import torch

    stream = shardmill.stream(recipe)
    loader = torch.utils.data.DataLoader(stream.torch(shuffle=2), batch_size=8, num_workers=2)
    assert sorted(ids(loader)) == [*range(100)]
    assert ids(stream.tf(32).repeat(2)) == [*range(100)] * 2
