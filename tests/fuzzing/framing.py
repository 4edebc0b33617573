"""TFRecord files of any origin, against a reader made of `struct`, `zlib` and the specification."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Callable
from pathlib import Path

from shardmill import storage
from shardmill.core.batch import InputFile, Rejected
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.engine.rejection_log import RejectionLog
from shardmill.output_formats.tfrecord.files import read_records
from shardmill.output_formats.tfrecord.summary import summarize_file
from shardmill.sources.base import list_file_partitions
from shardmill.sources.tfrecords.boundaries import RecordBoundaries
from shardmill.sources.tfrecords.source import FramedBatch, TFRecordSource
from tests.beam_pipelines.reference import framed, masked
from tests.fuzzing.edits import EDIT, FLIP, edited

_COMPRESSORS: list[Callable[[bytes], bytes]] = [
    bytes,
    lambda data: gzip.compress(data, mtime=0),
    zlib.compress,
    lambda data: gzip.compress(data[:20], mtime=0) + gzip.compress(data[20:], mtime=0),
]


class Target:
    """Input: a mode, a chunk size, the number of edits, the edits, and payloads between commas."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "records"
        payloads = b"one,,\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x07," + framed([b"inner"])
        self.seeds = [
            bytes([mode, 30, count]) + EDIT.pack(40, FLIP, 1) * count + payloads
            for mode in range(16)
            for count in (0, 1)
        ]

    def __call__(self, data: bytes) -> None:
        mode, chunk, count = data[:3].ljust(3, b"\0")
        body = 3 + count % 4 * EDIT.size
        script, content, compress = data[3:body], data[body:], _COMPRESSORS[mode % 4]
        if not mode & 16:
            content = framed(content.split(b",") * (70 if mode & 8 else 1))
        uncompressed = edited(content, script) if mode & 4 else content
        content = compress(uncompressed) if mode & 4 else edited(compress(uncompressed), script)
        self._path.write_bytes(content)
        path, chunk = str(self._path), (chunk + 1) * (1 + len(content) // 256)
        expected, is_intact = _read_reference(content)

        actual, failed = [], True
        with contextlib.suppress(ShardmillError):
            for records in read_records(path, chunk):
                actual += records.get_payloads()
            failed = False
        if mode % 4 and not is_intact and (len(actual) > len(expected) or not failed):
            # ISA-L overlooks flaws that zlib refuses, such as a reserved flag, and that lose nothing.
            expected, is_intact = _read_reference(uncompressed)[0], not failed
        assert actual == expected[: len(actual)], "a stream gave records that are not in the file"
        assert failed != is_intact, "a stream misjudged the file"
        assert failed or actual == expected, "a stream lost records"
        with contextlib.suppress(ShardmillError):
            assert json.loads(json.dumps(summarize_file(path), allow_nan=False))["records"] == len(
                expected
            )
        if content:
            _check_source(path, expected, is_intact)
        if is_intact and content == framed(expected):
            _check_boundary_search(path, len(content), chunk, len(expected))


def _read_reference(content: bytes) -> tuple[list[bytes], bool]:
    """The records before the first fault, and whether there is none."""
    data, is_intact = (
        (content, True) if masked(content[:8]) == content[8:12] else _inflate_reference(content)
    )
    payloads, offset = [], 0
    while offset < len(data):
        stop = offset + 12 + int.from_bytes(data[offset : offset + 8], "little")
        payload = data[offset + 12 : stop]
        if framed([payload]) != data[offset : stop + 4]:
            return payloads, False
        payloads.append(payload)
        offset = stop + 4
    return payloads, is_intact


def _inflate_reference(content: bytes) -> tuple[bytes, bool]:
    wbits, data = 31 if content[:2] == b"\x1f\x8b" else 15, b""
    while True:
        member = zlib.decompressobj(wbits)
        try:
            data += member.copy().decompress(content)
            member.decompress(content)
        except zlib.error:  # zlib drops all of a call's output, also that before the fault.
            with contextlib.suppress(zlib.error):
                for offset in range(len(content)):
                    data += member.decompress(content[offset : offset + 1])
            return data, False
        if not (member.eof and (content := member.unused_data)):
            return data, member.eof


def _check_source(path: str, expected: list[bytes], is_intact: bool) -> None:
    source, actual, rejected = TFRecordSource(), {}, False
    file, log = InputFile("records", storage.stat_file(path)), RejectionLog()
    try:
        for partition in list_file_partitions(source, file, log):
            for batch in source.read(partition, partition.get_sample_indices(), partition.fields):
                rejected |= isinstance(batch, Rejected)
                if isinstance(batch, FramedBatch):
                    actual |= zip(
                        batch.keys.row.tolist(), batch.records.get_payloads(), strict=True
                    )
        rejected |= bool(log.sample_counts.rejected)
    except Invalid:
        rejected = True
    assert rejected != is_intact, "reshard misjudged the file"
    assert all(actual.get(row, payload) == payload for row, payload in enumerate(expected)), (
        "reshard misread"
    )
    assert rejected or len(actual) == len(expected), "reshard lost records"


def _check_boundary_search(path: str, size: int, step: int, count: int) -> None:
    step = max(step, size // 4)
    with storage.open_ranges(path) as ranges:
        boundaries = RecordBoundaries(ranges, size, extent_bytes=2 * step, min_seek_bytes=40)
        search_results = [
            extent
            for start in range(0, size, step)
            for extent in boundaries.search_extents(start, min(start + step, size))
        ]
        assert sum(extent.rows[-1] for extent in boundaries.list_extents(search_results)) == count
