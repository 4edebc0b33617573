"""The output of the tuned scripts: GZIP TFRecords from a process pool, with no TensorFlow.

A batch is written into copies of one template record. Varints are padded to one width, which
TensorFlow parses, so only strings make records differ in size.
"""

import ctypes
import functools
import itertools
import multiprocessing
import os
from pathlib import Path

import google_crc32c
import numpy as np
from isal import isal_zlib

CORES = len(os.sched_getaffinity(0))
BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The field numbers of `tf.train.Feature`."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def write_shards(read_batches, tasks, output, float_features=()):
    """Writes the batches that `read_batches` yields for each task to a shard of their own.

    A batch is a dict of arrays, or a single sample as a dict of `bytes`.
    """
    write = functools.partial(_write_shard, read_batches, float_features)
    paths = (Path(output, f"train-{index:05d}.tfrecord.gz") for index in itertools.count())
    map_in_processes(write, zip(tasks, paths, strict=False))


def map_in_processes(function, arguments):
    libc = ctypes.CDLL(None)  # Reusing freed buffers avoids page faults.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return pool.starmap(function, arguments, chunksize=1)


def split_evenly(items, part_count):
    """Splits `items` into at most `part_count` contiguous parts of similar length."""
    bounds = [len(items) * part // part_count for part in range(part_count + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(bounds) if stop > start]


def _write_shard(read_batches, float_features, task, path):
    compressor = isal_zlib.compressobj(1, wbits=31)
    with path.open("wb") as file:
        for batch in read_batches(task):
            if isinstance(next(iter(batch.values())), bytes):
                file.write(compressor.compress(_encode_bytes_sample(batch)))
                continue
            for group in _group_by_string_length(batch):
                file.write(compressor.compress(_encode_records(group, float_features)))
        file.write(compressor.flush())


def _group_by_string_length(batch):
    """Reorders the samples if the batch has a string feature. It may have only one."""
    name = next((name for name, values in batch.items() if values.dtype.kind == "S"), None)
    if name is None:
        yield batch
        return
    lengths = np.strings.str_len(batch[name])
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        group = {key: values[rows] for key, values in batch.items()}
        yield group | {name: group[name].astype(f"S{length}")}


def _encode_records(batch, float_features):
    layout = []
    for name, values in sorted(batch.items()):
        if values.dtype == np.int64:
            bit_count = int(values.view(np.uint64).max()).bit_length()
            layout.append((name, INTEGERS, values[0].size * max(-(-bit_count // 7), 1)))
        elif values.dtype == np.float32 or name in float_features:
            layout.append((name, FLOATS, values[0].size * 4))
        else:
            layout.append((name, BYTES, values[:1].nbytes))
    records, starts = _get_buffer(tuple(layout), len(values))
    for (name, kind, size), start in zip(layout, starts, strict=True):
        target, values = records[:, start : start + size], batch[name].reshape(len(records), -1)
        if kind == INTEGERS:
            width = size // values.shape[1]
            for digit in range(width):
                bits = (values.view(np.uint64) >> 7 * digit).astype(np.uint8)
                target[:, digit::width] = bits | 0x80 if digit < width - 1 else bits
        else:
            target.view(np.float32 if kind == FLOATS else values.dtype)[:] = values
    payloads = records[:, 12:-4].view(f"V{records.shape[1] - 16}")[:, 0].tolist()
    checksums = np.fromiter(map(google_crc32c.value, payloads), np.uint32, len(payloads))
    records[:, -4:].view(np.uint32)[:, 0] = _mask_checksum(checksums)
    return records


@functools.lru_cache(32)
def _get_buffer(layout, record_count):
    template, starts = create_template(layout)
    return np.tile(np.frombuffer(template, np.uint8), (record_count, 1)), starts


def _encode_bytes_sample(sample):
    entries = (_encode_entry(name, BYTES, content) for name, content in sample.items())
    payload = _encode_field(1, b"".join(entries))
    return _encode_header(payload) + payload + _encode_checksum(payload)


def create_template(layout):
    """A framed record with zeroed values, and the offset of each `(name, kind, size)` in it."""
    entries = [_encode_entry(name, kind, bytes(size)) for name, kind, size in layout]
    payload = _encode_field(1, b"".join(entries))
    header = _encode_header(payload)
    ends = np.cumsum([len(entry) for entry in entries])
    starts = ends + len(header) + len(payload) - ends[-1] - [size for *_, size in layout]
    return header + payload + bytes(4), starts.tolist()


def _encode_entry(name, kind, content):
    feature = _encode_field(kind, _encode_field(1, content))
    return _encode_field(1, _encode_field(1, name.encode()) + _encode_field(2, feature))


def _encode_header(payload):
    length = len(payload).to_bytes(8, "little")
    return length + _encode_checksum(length)


def _encode_checksum(content):
    return _mask_checksum(google_crc32c.value(content)).to_bytes(4, "little")


def _encode_field(number, content):
    length = len(content)
    digits = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *(digit | 0x80 for digit in digits[:-1]), digits[-1]]) + content


def _mask_checksum(checksum):
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
