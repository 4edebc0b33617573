"""Plain readers and writers of TFRecord files, from the format's description, and a command runner."""

import gzip
import importlib
import json
import struct
import zlib

import google_crc32c

from tests.output_formats.conftest import _example_class

Example = _example_class("true")


def masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def length_field(length):
    packed = struct.pack("<Q", length)
    return packed + masked(packed)


def framed(payloads):
    return b"".join(length_field(len(payload)) + payload + masked(payload) for payload in payloads)


def payloads_of(path):
    data = path.read_bytes()
    if masked(data[:8]) != data[8:12]:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else zlib.decompress(data)
    payloads, offset = [], 0
    while offset < len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        payloads.append(data[offset + 12 : offset + 12 + length])
        offset += length + 16
    assert framed(payloads) == data
    return payloads


def manifest_of(directory):
    return json.loads((directory / "manifest.json").read_text())


def shards_of(directory, split=None):
    shards = manifest_of(directory)["shards"]
    return [payloads_of(directory / s["name"]) for s in shards if split in (None, s["split"])]


def records_of(directory, split=None):
    return [record for shard in shards_of(directory, split) for record in shard]


def published(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def run(pipeline, *arguments, workers=1):
    module = importlib.import_module(f"shardmill.beam_pipelines.{pipeline}")
    assert module.main([*map(str, arguments), "--workers", str(workers)]) == 0
