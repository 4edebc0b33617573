import gzip
import zlib

import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines.reshard import RESHARD
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.sources.tfrecords import streams
from shardmill.sources.tfrecords.source import TFRecordSource
from tests.beam_pipelines.reference import (
    framed,
    manifest_of,
    payloads_of,
    published,
    records_of,
    run,
    shards_of,
)

pytestmark = pytest.mark.slow

PAYLOADS = [b"%d" % n * (n % 7) + b"/%d" % n for n in range(900)]


@pytest.fixture
def inputs(tmp_path):
    """Files whose suffixes do not match their compression."""
    directory = tmp_path / "in"
    directory.mkdir()
    (directory / "2.gz").write_bytes(framed(PAYLOADS[:300]))
    (directory / "10.tfrecord").write_bytes(gzip.compress(framed(PAYLOADS[300:600])))
    (directory / "11.gz").write_bytes(zlib.compress(framed(PAYLOADS[600:])))
    return directory


def test_mixed_compressions_are_concatenated_in_order(inputs, tmp_path):
    output = tmp_path / "out"
    run("reshard", "--input", inputs, "--output", output, "--records_per_shard", 70, workers=2)
    assert shards_of(output) == [PAYLOADS[start : start + 70] for start in range(0, 900, 70)]
    dataset = shardmill.open(output)
    assert dataset[450]["record"] == PAYLOADS[450]
    assert str(dataset.source(450)) == "10.tfrecord[150]"


def test_empty_file_fails_run(inputs, tmp_path):
    (inputs / "3.tfrecord").touch()
    with pytest.raises(shardmill.ShardmillError, match=r"3\.tfrecord: record 0 is missing"):
        run("reshard", "--input", inputs, "--output", tmp_path / "out")


def test_shard_size_and_shuffle_are_applied(inputs, tmp_path):
    output = tmp_path / "out"
    flags = ["--shard_size", "5kB", "--shuffle", 1, "--compression", "none"]
    run("reshard", "--input", inputs, "--output", output, *flags)
    records = records_of(output)
    assert records != PAYLOADS and sorted(records) == sorted(PAYLOADS)
    assert len(shards_of(output)) == -(-len(framed(PAYLOADS)) // 5000)


def test_dataset_keeps_splits(inputs, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run("reshard", "--input", inputs, "--output", first, "--split", "train=0.7,test=0.3")
    run("reshard", "--input", first, "--output", second, "--num_shards", 3)
    assert 200 < len(records_of(first, "test")) < 340
    for split in ("train", "test"):
        assert records_of(second, split) == records_of(first, split)
        assert len(shards_of(second, split)) == 3
    with pytest.raises(UsageError, match="its own input"):
        run("reshard", "--input", first, "--output", first, "--overwrite")


def test_parallel_boundary_search_ignores_nested_records(tmp_path):
    payloads = [framed(PAYLOADS[n : n + n % 30]) for n in range(200)]
    (tmp_path / "a").write_bytes(framed(payloads))
    recipe = RESHARD.updated(source=TFRecordSource(scout_bytes=3001), input=tmp_path / "a")
    shardmill.convert(recipe, output=tmp_path / "out", num_shards=4, workers=2, progress=False)
    assert shards_of(tmp_path / "out") == [
        payloads[start : start + 50] for start in range(0, 200, 50)
    ]


def test_gzip_file_is_inflated_twice_for_any_shard_count(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    payloads = [random.bytes(4) * 25_000 for _ in range(600)]
    (tmp_path / "a").write_bytes(gzip.compress(framed(payloads), 1))
    opened, read_records = [], streams.files.read_records
    monkeypatch.setattr(TUNING, "stream_partition_bytes", 10 << 20)
    monkeypatch.setattr(
        streams.files, "read_records", lambda path: opened.append(path) or read_records(path)
    )
    recipe = RESHARD.updated(input=tmp_path / "a", output=tmp_path / "out", num_shards=40)
    shardmill.convert(recipe, workers=1, progress=False)
    assert records_of(tmp_path / "out") == payloads
    assert len(opened) == 2


def test_error_names_all_invalid_files_and_publishes_nothing(inputs, tmp_path):
    (inputs / "cut").write_bytes(framed([b"abcd"] * 5)[:-3])
    (inputs / "cut.gz").write_bytes(gzip.compress(framed(PAYLOADS))[:-900])
    (inputs / "notes.txt").write_text("These are no records at all.")
    with pytest.raises(ShardmillError) as caught:
        run("reshard", "--input", inputs, "--output", tmp_path / "out")
    message = str(caught.value)
    assert "cut[4]: record 4 is cut off" in message and "cut.gz[" in message
    assert "notes.txt: it is not a TFRecord file" in message and "max_invalid" not in message
    assert published(tmp_path / "out") == []


def test_checksum_error_names_record(tmp_path):
    data = bytearray(framed([b"abcd"] * 9))
    data[6 * 20 + 14] ^= 1
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ShardmillError, match=r"a\[6\]: record 6 is damaged"):
        run("reshard", "--input", tmp_path / "a", "--output", tmp_path / "out")
    assert published(tmp_path / "out") == []


def test_max_invalid_is_not_supported():
    with pytest.raises(UsageError, match="no flag --max_invalid"):
        run("reshard", "--input", "a", "--output", "b", "--max_invalid", 1)
    with pytest.raises(ValueError, match="never skips"):
        RESHARD.updated(max_invalid=1)


def test_append_adds_new_files(inputs, tmp_path):
    output = tmp_path / "out"
    run("reshard", "--input", inputs, "--output", output)
    (inputs / "1").write_bytes(framed([b"new"]))
    run("reshard", "--input", inputs, "--output", output, "--append")
    assert shards_of(output) == [PAYLOADS, [b"new"]]
    assert manifest_of(output)["features"] == {}


def test_real_files_keep_their_records(samples, tmp_path):
    paths = sorted((samples / "tfrecord").iterdir())
    run("reshard", "--input", *paths, "--output", tmp_path, "--num_shards", 7)
    assert records_of(tmp_path) == [record for path in paths for record in payloads_of(path)]


def test_sparse_records_round_trip_through_spill_files(tmp_path):
    payloads = [b"%d" % n + bytes(20_000) for n in range(40)]
    (tmp_path / "a").write_bytes(framed(payloads))
    run("reshard", "--input", tmp_path / "a", "--output", tmp_path / "out", "--shuffle", 0)
    records = records_of(tmp_path / "out")
    assert records != payloads and sorted(records) == sorted(payloads)
