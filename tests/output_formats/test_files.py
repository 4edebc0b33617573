import gzip
import zlib

import pytest

from shardmill.core.errors import ShardmillError
from shardmill.output_formats.tfrecord.files import CHUNK_BYTES, read_compression, read_records

PAYLOADS = [bytes([i]) * (i * 37 % 500) for i in range(200)]
COMPRESSORS = {"none": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


@pytest.fixture
def read_payloads(tmp_path):
    def read_payloads(data, chunk=CHUNK_BYTES):
        path = tmp_path / "a.tfrecord"
        path.write_bytes(data)
        return [
            payload
            for records in read_records(str(path), chunk)
            for payload in records.get_payloads()
        ]

    return read_payloads


@pytest.mark.parametrize("chunk", [7, 1000, CHUNK_BYTES])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_detected_from_content(
    read_payloads, frame_reference, tmp_path, compression, chunk
):
    assert read_payloads(COMPRESSORS[compression](frame_reference(PAYLOADS)), chunk) == PAYLOADS
    assert read_compression(str(tmp_path / "a.tfrecord")) == compression


@pytest.mark.parametrize("chunk", [100, CHUNK_BYTES])
def test_multi_member_gzip_is_read_completely(read_payloads, frame_reference, chunk):
    members = [
        gzip.compress(frame_reference(part)) for part in (PAYLOADS, [], PAYLOADS[:1], PAYLOADS)
    ]
    assert read_payloads(b"".join(members), chunk) == PAYLOADS + PAYLOADS[:1] + PAYLOADS


@pytest.mark.parametrize("length", [35_615, 0x088B1F, 0x9C78])
def test_length_equal_to_magic_number_is_uncompressed(read_payloads, frame_reference, length):
    assert read_payloads(frame_reference([bytes(length), b"x"])) == [bytes(length), b"x"]


@pytest.mark.parametrize("chunk", [100, CHUNK_BYTES])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_corruption_reports_file_and_record(read_payloads, frame_reference, compression, chunk):
    data = bytearray(frame_reference(PAYLOADS))
    start = len(frame_reference(PAYLOADS[:150]))
    with pytest.raises(ShardmillError, match=r"a\.tfrecord: record 150 is cut off"):
        read_payloads(COMPRESSORS[compression](data[: start + 20]), chunk)
    data[start + 20] ^= 4
    with pytest.raises(ShardmillError, match=r"a\.tfrecord: record 150 is damaged"):
        read_payloads(COMPRESSORS[compression](data), chunk)


def test_gzip_truncated_at_flush_is_rejected(read_payloads, frame_reference):
    compressor = zlib.compressobj(wbits=31)
    with pytest.raises(ShardmillError, match="record 150 is cut off"):
        read_payloads(
            compressor.compress(frame_reference(PAYLOADS[:150]))
            + compressor.flush(zlib.Z_FULL_FLUSH)
        )


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_every_truncation_and_bit_flip_is_detected(read_payloads, frame_reference, compression):
    data = COMPRESSORS[compression](frame_reference(PAYLOADS[:5]))
    for offset in range(len(data)):
        with pytest.raises(ShardmillError, match=r"a\.tfrecord.* record \d"):
            read_payloads(data[:offset])
        if offset >= 10:  # Nothing checks the time in a gzip header.
            with pytest.raises(ShardmillError, match=r"a\.tfrecord.* record \d"):
                read_payloads(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])


@pytest.mark.parametrize("tail", [b"x", b"\x1f\x8b", b"more than a header's worth of text"])
def test_trailing_bytes_after_gzip_are_rejected(read_payloads, frame_reference, tail):
    with pytest.raises(ShardmillError, match="record 200"):
        read_payloads(gzip.compress(frame_reference(PAYLOADS)) + tail)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize(("length", "message"), [(2**62, "limit is 2 GiB"), (2**31 - 9, "cut off")])
def test_oversized_length_is_rejected(read_payloads, frame_reference, compression, length, message):
    with pytest.raises(ShardmillError, match=f"record 1 .*{message}"):
        read_payloads(
            COMPRESSORS[compression](frame_reference([b"a"]) + frame_reference([b"b"], length))
        )


@pytest.mark.parametrize(("data", "message"), [(b"", "empty"), (b"a,b\n1,2\n" * 9, "not a TFRec")])
def test_non_tfrecord_files_are_rejected(read_payloads, data, message):
    with pytest.raises(ShardmillError, match=message):
        read_payloads(data)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("stylegan_zlib*", 50), ("tfx_taxi*", 9988), ("object_detection*", 36), ("nucleus*", 753)],
)
def test_real_files(samples, pattern, count):
    (path,) = (samples / "tfrecord").glob(pattern)
    assert sum(map(len, read_records(str(path)))) == count
