"""Measures a job's lower bound: the time in the fastest known codec for each format."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
import simplejpeg
from isal import igzip, isal_zlib
from zlib_ng import zlib_ng

from benchmarks.job import Codec
from benchmarks.processes import run_in_processes
from shardmill.core.features import STRING, Feature
from shardmill.core.parallel import count_usable_cores
from shardmill.dataset.manifest import load_manifest
from shardmill.dataset.shard_reader import ShardReader
from shardmill.output_formats.tfrecord.blocks import FAST_LEVEL, LAST_ISAL_LEVEL, decompress_blocks
from shardmill.output_formats.tfrecord.framing import unframe_records
from shardmill.output_formats.tfrecord.parse import parse_examples

Calls = Iterator[Callable[[], object]]


def measure_codec_seconds(codecs: Iterable[Codec], data: Path, output: Path) -> float:
    """The CPU time inside the codecs' calls, with every core busy, divided among the cores."""
    tasks = [partial(_time_calls, calls) for codec in codecs for calls in codec(data, output)]
    return sum(run_in_processes(tasks)) / count_usable_cores()


def create_chunk_inflate_codec(glob: str) -> Codec:
    """libdeflate on the gzip chunks of all datasets in the root group of these HDF5 files."""
    return lambda data, _: [partial(list_chunk_calls, path) for path in data.glob(glob)]


def create_shard_inflate_codec(directory: str) -> Codec:
    """libdeflate on the blocks of a dataset."""

    def codec(data: Path, _: Path) -> Iterator[Callable[[], Calls]]:
        dataset = str(data / directory)
        for shard in load_manifest(dataset).shards:
            yield partial(_list_block_calls, ShardReader(dataset, shard, "gzip"))

    return codec


def create_jpeg_codec(glob: str, view_count: int) -> Codec:
    """libjpeg-turbo on the frames of GQN's records."""
    return lambda data, _: [partial(_list_jpeg_calls, path, view_count) for path in data.glob(glob)]


def create_deflate_codec(glob: str = "*.gz", level: int = FAST_LEVEL) -> Codec:
    """ISA-L on the content of these output files, or zlib-ng at the levels that ISA-L lacks."""
    return lambda _, output: [
        partial(_list_deflate_calls, path, level) for path in output.glob(glob)
    ]


def _time_calls(calls: Callable[[], Calls]) -> float:
    """Excludes the time to fetch each call's input."""
    seconds = 0.0
    for call in calls():
        start = time.thread_time()
        call()
        seconds += time.thread_time() - start
    return seconds


def list_chunk_calls(path: Path, *names: str) -> Calls:
    with h5py.File(path) as file:
        for dataset in (file[name] for name in names or file):
            if dataset.compression != "gzip":
                continue
            chunks: list[Any] = []
            dataset.id.chunk_iter(chunks.append)
            size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
            for chunk in chunks:
                skipped_filters, content = dataset.id.read_direct_chunk(chunk.chunk_offset)
                if not skipped_filters:
                    yield partial(deflate.zlib_decompress, content, size)


def _list_block_calls(reader: ShardReader) -> Calls:
    content, blocks = Path(reader.path).read_bytes(), reader.blocks
    for offset, size, raw_size in zip(blocks.offset, blocks.size, blocks.raw_size, strict=True):
        yield partial(decompress_blocks, content[offset : offset + size], "gzip", int(raw_size))


def _list_jpeg_calls(path: Path, view_count: int) -> Calls:
    features = {"frames": Feature(STRING, (view_count,), "bytes_list")}
    for jpeg in np.ravel(parse_examples(unframe_records(path.read_bytes()), features)["frames"]):
        yield partial(simplejpeg.decode_jpeg, jpeg, fastdct=True, fastupsample=False)


def _list_deflate_calls(shard: Path, level: int) -> Calls:
    library = zlib_ng if level > LAST_ISAL_LEVEL else isal_zlib
    with igzip.open(shard) as content:
        while block := content.read(1 << 20):
            yield partial(library.compress, block, level, wbits=31)
