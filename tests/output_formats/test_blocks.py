import io
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import google_crc32c
import numpy as np
import pytest

from shardmill.core.tuning import TUNING
from shardmill.engine.write.stage import ChecksumWriter
from shardmill.output_formats.tfrecord.blocks import (
    ShardWriter,
    compress_records,
    decompress_blocks,
)
from shardmill.output_formats.tfrecord.framing import frame_payloads


@pytest.fixture(scope="module")
def records():
    random = np.random.default_rng(0)
    sizes = [0, *random.integers(0, 3000, 300), 3 * TUNING.block_bytes, 1]
    return frame_payloads([random.integers(0, 9, size, "u1").tobytes() for size in sizes])


def write_shard(blocks, compression):
    file = io.BytesIO()
    output = ChecksumWriter(file)
    writer = ShardWriter(output, compression)
    for block in blocks:
        writer.write_block(block)
    table = writer.write_trailer()
    shard = SimpleNamespace(
        records=table.records.sum(), size=output.tell(), crc32c=output.checksum, blocks=table
    )
    return shard, file.getvalue()


@pytest.mark.parametrize("level", [None, 1, 3, 9])
def test_shard_is_one_gzip_member_with_independent_blocks(records, level):
    shard, data = write_shard(compress_records(records, "gzip", level), "gzip")
    member = zlib.decompressobj(31)
    assert member.decompress(data) == records.data.tobytes()
    assert member.eof and not member.unused_data
    assert (shard.records, shard.size) == (len(records), len(data))
    assert int(shard.crc32c, 16) == google_crc32c.value(data)
    first = 0
    for offset, size, count, raw_size, crc32 in zip(*shard.blocks, strict=True):
        raw = zlib.decompressobj(-15).decompress(data[offset : offset + size])
        assert raw == records.take(slice(first, first + count)).data.tobytes()
        assert raw == decompress_blocks(data[offset : offset + size], "gzip", raw_size).tobytes()
        assert crc32 == zlib.crc32(raw)
        assert raw_size <= TUNING.block_bytes or count == 1
        first += count
    assert first == len(records)


def test_uncompressed_shard_equals_its_records(records):
    assert write_shard(compress_records(records, "none", None), "none")[1] == records.data.tobytes()


def test_empty_shard_is_valid_gzip():
    shard, data = write_shard([], "gzip")
    assert (shard.records, zlib.decompress(data, 31)) == (0, b"")


def test_compression_is_deterministic_across_threads(records):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: compress_records(records, "gzip", None), range(20))
        assert len({write_shard(blocks, "gzip")[1] for blocks in results}) == 1


@pytest.mark.slow
def test_tensorflow_reads_shard(records, tmp_path):
    import tensorflow as tf

    (tmp_path / "shard").write_bytes(
        write_shard(compress_records(records, "gzip", None), "gzip")[1]
    )
    payloads = tf.data.TFRecordDataset(str(tmp_path / "shard"), "GZIP").as_numpy_iterator()
    assert list(payloads) == records.get_payloads()
