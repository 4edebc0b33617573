"""Reads the shards of the tuned script, whose records have one size, on a thread for each core.

It checks gzip's CRC alone. A shuffle permutes the shards, and then the records of each.
"""

import collections
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from isal import isal_zlib
from tuned_shards import BYTES, CORES, FLOATS, INTEGERS, create_template

_SCHEMAS = {
    "scenes": {
        "color": (FLOATS, (512, 512, 3)),
        "lossmap": (FLOATS, (32, 32, 32)),
        "normal": (FLOATS, (3, 512, 512)),
        "voxel": (FLOATS, (64, 32, 32, 32)),
    },
    "rows": {"x": (FLOATS, (28,)), "y": (INTEGERS, ())},
    "images": {"x": (BYTES, (32, 32, 3)), "y": (INTEGERS, ())},
}


def read_batches(directory, batch_size, shuffle):
    """The last part of `directory` names the schema."""
    schema, rng = _SCHEMAS[Path(directory).name], np.random.default_rng(0)
    paths = sorted(Path(directory).glob("*.gz"))
    if shuffle:
        rng.shuffle(paths)
    for arrays in _decode_shards(paths, schema):
        record_count = len(next(iter(arrays.values())))
        order = rng.permutation(record_count) if shuffle else None
        for start in range(0, record_count, batch_size):
            rows = slice(start, start + batch_size)
            yield {name: array[order[rows] if shuffle else rows] for name, array in arrays.items()}


def _decode_shards(paths, schema):
    with ThreadPoolExecutor(CORES) as executor:
        futures = collections.deque()
        for path in paths:
            futures.append(executor.submit(_decode_shard, path, schema))
            if len(futures) > CORES:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _decode_shard(path, schema):
    content = path.read_bytes()
    content = isal_zlib.decompress(content, 31, int.from_bytes(content[-4:], "little") + 1)
    record_size = 16 + int.from_bytes(content[:8], "little")
    records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
    arrays = {}
    for (name, kind, size), start in _find_layout(schema, record_size):
        values = records[:, start : start + size]
        if kind == INTEGERS:
            arrays[name] = np.zeros(len(records), np.int64)
            for digit in range(size):
                arrays[name] |= (values[:, digit] & 0x7F).astype(np.int64) << 7 * digit
        else:
            dtype = np.float32 if kind == FLOATS else np.uint8
            arrays[name] = values.view(dtype).reshape(-1, *schema[name][1])
    return arrays


_layouts = {}


def _find_layout(schema, record_size):
    """Tries each width of the varint."""
    for width in range(1, 11):
        if record_size in _layouts:
            break
        item_sizes = {BYTES: 1, FLOATS: 4, INTEGERS: width}
        layout = [
            (n, kind, math.prod(shape) * item_sizes[kind]) for n, (kind, shape) in schema.items()
        ]
        template, starts = create_template(layout)
        _layouts[len(template)] = list(zip(layout, starts, strict=True))
    return _layouts[record_size]
