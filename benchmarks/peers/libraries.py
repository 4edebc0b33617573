"""Other libraries, each writing its own format. Usage: libraries.py LIBRARY scenes|rows INPUT OUTPUT

They get the tuned script's HDF5 reader, a fast codec, and arrays as bytes, which is their fastest
form. Ray listens on the loopback interface, and nothing uses the network.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

os.environ.update(
    DO_NOT_TRACK="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    OPENBLAS_NUM_THREADS="1",
    RAY_DATA_DISABLE_PROGRESS_BARS="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",
    PYTHONPATH=os.path.dirname(__file__),
)

import numpy as np
from tuned_inputs import list_tasks, read_batches

CORES = len(os.sched_getaffinity(0))
PARQUET_OPTIONS = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}
ROWS_PER_ITEM = 256
"""LitData makes Python calls for each item, so small rows are packed."""


def read_tables(task):
    import pyarrow as pa

    def create_column(values):
        content = pa.py_buffer(np.ascontiguousarray(values))
        arrow_type = pa.binary(values[0].nbytes) if values.ndim > 1 else pa.int64()
        return pa.Array.from_buffers(arrow_type, len(values), [None, content])

    for batch in read_batches(task):
        yield pa.table({name: create_column(values) for name, values in batch.items()})


def convert_with_ray(kind, tasks, output):
    import ray

    def read_block(block):
        for index in block["id"]:
            yield from read_tables(tasks[index])

    limits = {"num_cpus": CORES, "object_store_memory": 3 << 30}
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **limits)
    indices = ray.data.range(len(tasks), override_num_blocks=len(tasks))
    indices.map_batches(read_block, batch_size=None).write_parquet(output, **PARQUET_OPTIONS)
    ray.shutdown()


def generate_items(task):
    for batch in read_batches(task):
        fields = [(name, values.dtype, values.shape[1:]) for name, values in batch.items()]
        samples = np.empty(len(batch[fields[0][0]]), fields)
        for name, values in batch.items():
            samples[name] = values
        for start in range(0, len(samples), ROWS_PER_ITEM):
            yield samples[start : start + ROWS_PER_ITEM].tobytes()


def convert_with_litdata(kind, tasks, output):
    import litdata

    workers = {"num_workers": CORES, "start_method": "fork", "reorder_files": False}
    chunks = {"chunk_bytes": "64MB", "compression": "zstd:1"}
    litdata.optimize(generate_items, tasks, output, verbose=False, **workers, **chunks)


def generate_examples(tasks):
    for task in tasks:
        for batch in read_batches(task):
            yield {name: values.tobytes() for name, values in batch.items()}


def convert_with_datasets(kind, tasks, output):
    """The library first builds an uncompressed Arrow cache. Rows use its own HDF5 loader."""
    import datasets
    import pyarrow.parquet as pq

    def export_shard(index):
        shard = dataset.shard(CORES, index, contiguous=True).with_format("arrow")
        path = f"{output}/{index}.parquet"
        with pq.ParquetWriter(path, dataset.data.schema, **PARQUET_OPTIONS) as writer:
            for table in shard.iter(1 if kind == "scenes" else 1 << 14):
                writer.write_table(table)

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(CORES) as executor:
        options = {"num_proc": CORES, "cache_dir": cache}
        if kind == "scenes":
            names = "color", "lossmap", "normal", "voxel"
            features = datasets.Features(dict.fromkeys(names, datasets.Value("binary")))
            options |= {"gen_kwargs": {"tasks": tasks}, "writer_batch_size": 1}
            dataset = datasets.Dataset.from_generator(generate_examples, features, **options)
        else:
            options |= {"data_files": [path for _, path in tasks], "batch_size": 125_000}
            dataset = datasets.load_dataset("hdf5", split="train", **options)
        list(executor.map(export_shard, range(CORES)))


if __name__ == "__main__":
    library, kind, pattern, output = sys.argv[1:]
    globals()[f"convert_with_{library}"](kind, list_tasks(kind, pattern), output)
