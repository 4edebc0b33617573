import gzip
import json
import struct
import zlib

import numpy as np
import pytest

import shardmill as sm
from shardmill.output_formats.base import SINKS, Block, BlockTable, Records, Sink, parse_sink
from shardmill.verification.integrity import verify_dataset


class JsonLinesSink(Sink, frozen=True):
    sort_keys: bool = False

    def encode_batch(self, batch, features):
        samples = (
            {name: batch.arrays[name][index].tolist() for name in features}
            for index in range(len(batch))
        )
        lines = [json.dumps(sample, sort_keys=self.sort_keys) + "\n" for sample in samples]
        return Records.from_bytes([line.encode() for line in lines])

    def open_reader(self, path, features):
        with gzip.open(path) as file:
            for line in file:
                yield {name: np.array([value]) for name, value in json.loads(line).items()}


class RowGroupSink(JsonLinesSink, frozen=True):
    """Has its own compression and a footer of row group offsets, as Parquet does."""

    @property
    def file_suffix(self):
        return ".groups"

    def compress_batch(self, records, features):
        return [Block(zlib.compress(records.data), len(records), records.data.nbytes, 0)]

    def open_writer(self, file, features):
        return RowGroupWriter(file)

    def open_reader(self, path, features):
        with open(path, "rb") as file:
            data = file.read()
        (footer_size,) = struct.unpack("<I", data[-4:])
        for offset, size, *_ in json.loads(data[-4 - footer_size : -4]):
            lines = zlib.decompress(data[offset : offset + size]).splitlines()
            yield {"data": np.array([json.loads(line)["data"] for line in lines])}


class RowGroupWriter:
    def __init__(self, file):
        self._file, self._rows = file, []
        file.write(b"MAGIC")

    def write_block(self, block):
        self._rows.append((self._file.tell(), len(block.data), block.records, block.raw_size, 0))
        self._file.write(block.data)

    def write_trailer(self):
        footer = json.dumps(self._rows).encode()
        self._file.write(footer + struct.pack("<I", len(footer)))
        return BlockTable(*np.array(self._rows, np.int64).reshape(-1, 5).T)


@pytest.fixture
def convert_rows(tmp_path, monkeypatch):
    monkeypatch.setitem(SINKS._entries, "jsonl", JsonLinesSink)
    monkeypatch.setitem(SINKS._entries, "row_groups", RowGroupSink)
    np.save(tmp_path / "0.npy", np.arange(20).reshape(10, 2))

    def run_conversion(shard_format, **options):
        paths = {"input": tmp_path / "*.npy", "output": tmp_path / "out"}
        recipe = {"sample": "row", "workers": 1, "shard_format": shard_format}
        sm.convert(recipe | paths | options)
        return verify_dataset(tmp_path / "out").manifest

    return run_conversion


@pytest.mark.parametrize(
    ("name", "shard_name"),
    [("jsonl", "train-00000.jsonl.gz"), ("row_groups", "train-00000.groups")],
)
def test_registered_sink_writes_shuffled_dataset(convert_rows, tmp_path, name, shard_name):
    manifest = convert_rows({name: {"sort_keys": True}}, shuffle=1)
    assert (manifest.file_format, manifest.shards[0].name) == (name, shard_name)
    assert manifest.recipe["shard_format"] == {name: {"sort_keys": True}}
    batches = SINKS[name]().open_reader(tmp_path / "out" / shard_name, manifest.features)
    rows = [row for columns in batches for row in columns["data"].tolist()]
    assert rows != sorted(rows) == np.arange(20).reshape(10, 2).tolist()


def test_registered_sink_supports_append(convert_rows, tmp_path):
    convert_rows("jsonl")
    np.save(tmp_path / "1.npy", np.arange(6).reshape(3, 2))
    assert [shard.records for shard in convert_rows("jsonl", append=True).shards] == [10, 3]


def test_verify_reads_shards_through_sink(convert_rows, tmp_path, monkeypatch):
    shard_path = tmp_path / "out" / convert_rows("jsonl").shards[0].name
    monkeypatch.setattr(JsonLinesSink, "open_reader", lambda *_: iter([{"data": [0]}]))
    with pytest.raises(sm.ShardmillError, match="has 1 records, and the manifest counts 10"):
        verify_dataset(tmp_path / "out")
    shard_path.write_bytes(b"")
    with pytest.raises(sm.ShardmillError, match="does not match its checksum"):
        verify_dataset(tmp_path / "out")


def test_default_sink_by_name_is_not_recorded(convert_rows, tmp_path):
    manifest = convert_rows("tfrecord")
    assert "shard_format" not in manifest.recipe
    path = str(tmp_path / "out" / "train-00000.tfrecord.gz")
    (columns,) = parse_sink("tfrecord").open_reader(path, manifest.features)
    assert columns["data"].ravel().tolist() == list(range(20))


def test_unknown_sink_name_lists_installed_sinks():
    with pytest.raises(sm.UsageError, match=r"installed output format .*tfrecord"):
        sm.convert({"shard_format": "unknown"})
