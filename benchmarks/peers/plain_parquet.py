"""A plain pyarrow script. Usage: plain_parquet.py scenes|rows INPUT OUTPUT

Tensors are untyped binary columns, which pyarrow writes and reads faster than nested lists.
"""

import itertools
import json
import multiprocessing
import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before numpy starts its threads.

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CORE_COUNT = os.process_cpu_count()
WINDOW_ROW_GROUPS = 16
OPTIONS = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}


def build_table(batch):
    columns, types = {}, {}
    for name, array in batch.items():
        column_type = (
            pa.binary(array[0].nbytes) if array.ndim > 1 else pa.from_numpy_dtype(array.dtype)
        )
        buffer = pa.py_buffer(np.ascontiguousarray(array))
        columns[name] = pa.Array.from_buffers(column_type, len(array), [None, buffer])
        types[name] = json.dumps([array.dtype.str, array.shape[1:]])
    return pa.table(columns, metadata=types)


def write_shard(path, read_batches, task):
    tables = map(build_table, read_batches(task))
    if (first := next(tables, None)) is not None:
        with pq.ParquetWriter(path, first.schema, **OPTIONS) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def decode_row_group(path, metadata, index):
    file = pq.ParquetFile(path, metadata=metadata, memory_map=True, pre_buffer=False)
    table, arrays = file.read_row_group(index, use_threads=False), {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        dtype, shape = json.loads(metadata.metadata[name.encode()])
        (chunk,) = column.chunks
        arrays[name] = np.ndarray((len(table), *shape), dtype, chunk.buffers()[1])
    return arrays


def decode_in_threads(row_groups):
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        pending = deque()
        for row_group in row_groups:
            pending.append(pool.submit(decode_row_group, *row_group))
            if len(pending) > CORE_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def read_shuffled_batches(directory, size):
    """Permutes all row groups, and then the rows of each window of them."""
    generator = np.random.default_rng(0)
    files = {path: pq.read_metadata(path) for path in sorted(Path(directory).glob("*.parquet"))}
    row_groups = [(path, m, i) for path, m in files.items() for i in range(m.num_row_groups)]
    decoded = decode_in_threads(row_groups[i] for i in generator.permutation(len(row_groups)))
    if size == 1:  # A scene is a row group.
        yield from decoded
        return
    for window in itertools.batched(decoded, WINDOW_ROW_GROUPS, strict=False):
        arrays = {name: np.concatenate([part[name] for part in window]) for name in window[0]}
        order = generator.permutation(len(next(iter(arrays.values()))))
        for start in range(0, len(order), size):
            yield {name: array[order[start : start + size]] for name, array in arrays.items()}


def main():
    from tuned_inputs import list_tasks, read_batches

    kind, pattern, output = sys.argv[1:]
    tasks = enumerate(list_tasks(kind, pattern))
    arguments = [(f"{output}/train-{i:05d}.parquet", read_batches, task) for i, task in tasks]
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
        pool.starmap(write_shard, arguments, 1)


if __name__ == "__main__":
    main()
