"""Sizes, order, shuffling and spill files."""

import errno

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill as sm
from shardmill import storage
from shardmill.core.tuning import TUNING
from shardmill.engine.write import spill
from shardmill.input_formats import inflating
from shardmill.output_formats.tfrecord.blocks import ShardWriter
from tests.reference import (
    compute_x,
    convert,
    read_column,
    read_directory_contents,
    read_payloads,
    write_h5,
    write_numbered_rows,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "options", "sizes"),
    [
        (1050, {"records_per_shard": 100}, [100] * 10 + [50]),
        (1003, {"num_shards": 10}, [100] * 7 + [101] * 3),
        (3, {"num_shards": 10}, [1, 1, 1]),
        (1000, {"shard_size": "20kB"}, [250] * 4),
    ],
)
def test_shard_sizes(tmp_path, count, options, sizes):
    manifest = convert(
        tmp_path / "out", write_numbered_rows(tmp_path, 1, count - 1), sample="row", **options
    )
    record_counts = [len(read_payloads(tmp_path / "out" / shard.name)) for shard in manifest.shards]
    assert sorted(record_counts) == sorted(sizes)
    assert read_column(tmp_path / "out", "id").tolist() == list(range(count))


def test_names_and_natural_order(tmp_path):
    template = "{split}-{index:02d}-of-{count:02d}.tfrecord"
    inputs = write_numbered_rows(tmp_path, *[2] * 12)
    convert(
        tmp_path / "out",
        inputs,
        sample="row",
        num_shards=2,
        name_template=template,
        compression="none",
    )
    files = read_directory_contents(tmp_path / "out")
    assert [name for name in sorted(files) if "train" in name] == [
        "train-00-of-02.tfrecord",
        "train-01-of-02.tfrecord",
    ]
    assert not [
        name for name in files if "pt" in name or name.endswith(".gz") or name.startswith(".")
    ]
    assert read_column(tmp_path / "out", "id").tolist() == list(range(24))
    assert str(sm.open(tmp_path / "out").source(21)) == "run10.h5[1]"


@settings(max_examples=8)
@given(
    counts=st.lists(st.integers(8, 700), min_size=1, max_size=4),
    chunks=st.sampled_from([None, 1, 8]),
    per_shard=st.integers(30, 500),
    shuffle=st.none() | st.integers(0, 9),
    split=st.sampled_from([{}, {"train": 0.5, "a": 0.3, "b": 0.2}]),
)
def test_every_sample_is_written_once_or_rejected(
    tmp_path_factory, counts, chunks, per_shard, shuffle, split
):
    directory = tmp_path_factory.mktemp("case")
    inputs = write_numbered_rows(directory, *counts, chunks=chunks)
    steps = [sm.InRange("id", (3, sum(counts) - 2))]
    options = {"records_per_shard": per_shard, "shuffle": shuffle, "split": split, "steps": steps}

    manifest = convert(directory / "out", inputs, sample="row", **options)

    assert (manifest.found, manifest.rejected) == (sum(counts), 4)
    all_ids = []
    for name in manifest.splits:
        ids, dataset = read_column(directory / "out", "id", name), sm.open(directory / "out", name)
        assert np.array_equal(read_column(directory / "out", "x", name), compute_x(ids))
        assert shuffle is not None or np.array_equal(ids, np.sort(ids))
        key = dataset.source(len(ids) - 1)
        assert sum(counts[: int(key.file[3])]) + key.row == ids[-1]
        assert all(
            s.records == per_shard for s in [s for s in manifest.shards if s.split == name][:-1]
        )
        all_ids += ids.tolist()
    assert sorted(all_ids) == list(range(3, sum(counts) - 1))


def test_shuffle_mixes_sorted_labels_into_every_shard(tmp_path):
    write_h5(tmp_path / "a.h5", 2000, label=np.arange(20_000) // 2000, x=np.zeros((20_000, 2)))
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", shuffle=1, num_shards=10)
    for labels in read_column(tmp_path / "out", "label").reshape(10, -1):
        assert np.abs(np.bincount(labels, minlength=10) - 200).max() < 55


def test_spilled_and_direct_shuffles_are_equal(tmp_path, monkeypatch):
    inputs = write_numbered_rows(tmp_path, 30, 40)
    options = {"sample": "row", "shuffle": 5, "num_shards": 3}
    convert(tmp_path / "staged", inputs, **options)
    monkeypatch.setattr(TUNING, "large_sample_bytes", 1)
    convert(tmp_path / "referenced", inputs, **options)
    ids = read_column(tmp_path / "staged", "id").tolist()
    assert ids == read_column(tmp_path / "referenced", "id").tolist() != sorted(ids)


@pytest.mark.parametrize("flags", [{}, {"shuffle": 1}, {"records_per_shard": 7}])
def test_small_files_among_large_ones_keep_their_splits_and_order(tmp_path, monkeypatch, flags):
    inputs = write_numbered_rows(tmp_path, 9, 1, 12, 300, 5, 1, 20, 250, 3, chunks=1)
    options = {"sample": "row", "split": {"train": 0.6, "test": 0.4}, **flags}
    monkeypatch.setattr(TUNING, "small_partition_bytes", 10_000)
    convert(tmp_path / "staged", inputs, **options)
    monkeypatch.setattr(TUNING, "small_partition_bytes", 0)
    monkeypatch.setattr(TUNING, "min_encode_bytes", 0)
    convert(tmp_path / "apart", inputs, **options)
    ids = []
    for split in options["split"]:
        ids += (split_ids := read_column(tmp_path / "staged", "id", split).tolist())
        assert split_ids == read_column(tmp_path / "apart", "id", split).tolist()
        assert (split_ids == sorted(split_ids)) != ("shuffle" in flags)
        assert np.array_equal(read_column(tmp_path / "staged", "x", split), compute_x(split_ids))
        spilled, direct = (sm.open(tmp_path / name, split) for name in ("staged", "apart"))
        assert all(spilled.source(n) == direct.source(n) for n in range(len(split_ids)))
    assert sorted(ids) == list(range(601))


@pytest.mark.parametrize(("fan_in", "round_count"), [(30, 1), (2, 2)])
def test_merge_rounds_keep_the_order_of_a_shuffle(tmp_path, monkeypatch, fan_in, round_count):
    inputs, strides, write_file = (
        write_numbered_rows(tmp_path, *[300] * 12),
        set(),
        spill.write_file,
    )
    options = {"sample": "row", "shuffle": 3, "num_shards": 9, "split": {"train": 0.7, "test": 0.3}}
    convert(tmp_path / "direct", inputs, **options)

    def record_stride(checkpoints, mapping, batches):
        strides.add(mapping.strides[0])
        return write_file(checkpoints, mapping, batches)

    monkeypatch.setattr(spill, "write_file", record_stride)
    monkeypatch.setattr(TUNING, "local_spill_limits", (2000 if fan_in > 2 else 20_000, fan_in))
    convert(tmp_path / "merged", inputs, **options)
    assert len(strides) == round_count + 1
    merged, direct = (read_directory_contents(tmp_path / name) for name in ("merged", "direct"))
    assert merged == direct


def test_spill_file_open_count_is_bounded(tmp_path, monkeypatch):
    inputs, opened, open_ranges = (
        write_numbered_rows(tmp_path, *[1, 5, 2000] * 20),
        [],
        storage.open_ranges,
    )
    monkeypatch.setattr(
        storage, "open_ranges", lambda path: opened.append(path) or open_ranges(path)
    )
    convert(tmp_path / "out", inputs, sample="row", split={"train": 0.5, "test": 0.5})
    assert 0 < sum("/staged/" in path for path in opened) <= 4


@pytest.mark.parametrize(("chunks", "max_inflations"), [(4096, 1), (64, 2)])
def test_chunk_inflation_count_is_bounded(tmp_path, monkeypatch, chunks, max_inflations):
    values = np.random.default_rng(0).integers(0, 9, (4096, 300), np.uint8)
    write_h5(tmp_path / "a.h5", chunks, x=values)
    inflate, calls = inflating.deflate.zlib_decompress, []
    monkeypatch.setattr(
        inflating.deflate, "zlib_decompress", lambda *a: calls.append(1) or inflate(*a)
    )
    convert(tmp_path / "out", tmp_path / "a.h5", sample="row", records_per_shard=100)
    assert 0 < len(calls) <= max_inflations * 4096 // chunks
    assert np.array_equal(read_column(tmp_path / "out", "x"), values)


@pytest.mark.parametrize("shuffle", [None, 1])
def test_flat_map_expands_samples(tmp_path, shuffle):
    def repeat(sample):
        for part in range(sample["id"] % 4):
            yield {"id": sample["id"] * 10 + part}

    steps = [sm.FlatMap(repeat), sm.Filter(lambda sample: sample["id"] != 31, "unlucky")]
    options = {"steps": steps, "records_per_shard": 4, "shuffle": shuffle}
    manifest = convert(tmp_path / "out", write_numbered_rows(tmp_path, 8), sample="row", **options)
    ids = read_column(tmp_path / "out", "id").tolist()
    assert sorted(ids) == [10, 20, 21, 30, 32, 50, 60, 61, 70, 71, 72]
    assert (manifest.found, manifest.filtered) == (14, {"repeat": 2, "unlucky": 1})
    assert str(sm.open(tmp_path / "out").source(ids.index(72))) == "run0.h5[7]#2"


@pytest.mark.parametrize("shuffle", [None, 1])
def test_step_cache_runs_function_once_with_equal_output(tmp_path, monkeypatch, shuffle):
    def repeat(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        for part in range(sample["id"] % 3):
            yield {"id": sample["id"] * 10 + part, "x": np.tile(sample["x"], 2000)}

    inputs = write_numbered_rows(tmp_path, 300, 40)
    options = {"steps": [sm.FlatMap(repeat)], "shuffle": shuffle, "normalize": "x", "num_shards": 2}
    options |= {"sample": "row", "split": "train=0.7,test=0.3"}
    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", -np.inf)
    convert(tmp_path / "once", inputs, **options)
    assert len((tmp_path / "calls").read_text()) == 340
    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", np.inf)
    convert(tmp_path / "twice", inputs, **options)
    assert len((tmp_path / "calls").read_text()) > 2 * 340
    assert read_directory_contents(tmp_path / "once") == read_directory_contents(tmp_path / "twice")


@pytest.mark.parametrize("size", [0, 4, 100])
def test_truncated_step_cache_is_ignored(tmp_path, monkeypatch, size):
    def read_bytes(path, read_bytes=storage.read_bytes):
        return read_bytes(path)[: size if "/memos/" in path else None]

    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", -np.inf)
    monkeypatch.setattr(storage, "read_bytes", read_bytes)
    convert(tmp_path / "out", write_numbered_rows(tmp_path, 5), sample="row", steps=[sm.Map(dict)])
    assert read_column(tmp_path / "out", "id").tolist() == list(range(5))


def test_string_filter_runs_once(tmp_path, monkeypatch):
    def record_call(sample):
        with open(tmp_path / "calls", "a") as calls:
            return calls.write(".")

    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", -np.inf)
    inputs = write_h5(tmp_path / "a.h5", s=["a", "bc", ""], y=[1, 2, 3])
    convert(tmp_path / "out", inputs, sample="row", steps=[sm.Filter(record_call)])
    assert (tmp_path / "calls").read_text() == "..."


def test_step_cache_is_deleted_when_disk_is_full(tmp_path, monkeypatch):
    def write_block(self, block, write_block=ShardWriter.write_block):
        if any(tmp_path.glob("out/.shardmill/runs/*/memos/*")):
            failed_blocks.append(block)
            raise OSError(errno.ENOSPC, "No space left on device")
        write_block(self, block)

    failed_blocks = []
    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", -np.inf)
    monkeypatch.setattr(ShardWriter, "write_block", write_block)
    convert(
        tmp_path / "out", write_numbered_rows(tmp_path, 5, 5), sample="row", steps=[sm.Map(dict)]
    )
    assert (len(failed_blocks), read_column(tmp_path / "out", "id").tolist()) == (
        1,
        list(range(10)),
    )


def test_nondeterministic_step_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(TUNING, "step_cache_overhead_seconds", np.inf)
    random = np.random.default_rng
    step = sm.FlatMap(lambda sample: [sample] * random().integers(1, 99))
    with pytest.raises(sm.ShardmillError, match="must be deterministic"):
        convert(tmp_path / "out", write_numbered_rows(tmp_path, 40), sample="row", steps=[step])


@pytest.mark.parametrize("sample", ["row", "file"])
def test_limited_run_notes_omitted_arrays(tmp_path, sample):
    inputs = write_numbered_rows(tmp_path, 5, 5)
    manifest = convert(tmp_path / "out", inputs, sample=sample, features="x", limit=1)
    assert manifest.notes["left out 'id'"] == 1


def test_limit(tmp_path):
    manifest = convert(
        tmp_path / "out", write_numbered_rows(tmp_path, 5, 5, 5), sample="row", limit=7
    )
    assert read_column(tmp_path / "out", "id").tolist() == list(range(7))
    assert any("--limit" in record_call for record_call in manifest.notes)


def test_random_images_grow_by_at_most_two_percent(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (50, 32, 32, 3), np.uint8)
    manifest = convert(
        tmp_path / "out", write_h5(tmp_path / "a.h5", x=images), sample="row", compression="none"
    )
    assert manifest.shards[0].size <= 1.02 * images.nbytes


@pytest.mark.parametrize("limit", [None, 40])
def test_shards_named_after_many_small_files(tmp_path, limit):
    for index in range(40):
        np.save(tmp_path / f"{index}.npy", np.full(3, index))
    options = {"sample": "file", "name_template": "{stem}.gz", "limit": limit}
    manifest = convert(tmp_path / "out", tmp_path / "*.npy", **options)
    assert [(s.name, s.records) for s in manifest.shards] == [(f"{n}.gz", 1) for n in range(40)]
