import itertools

import numpy as np
import pytest

from shardmill import storage
from shardmill.core.batch import InputFile, Keys, SourceLocation
from shardmill.core.features import Feature, Field
from shardmill.core.file_info import FileInfo
from shardmill.dataset.manifest import MANIFEST, Inputs, Manifest, Shard
from shardmill.dataset.shard_index import Indexer
from shardmill.engine.write.stage import ChecksumWriter
from shardmill.output_formats.tfrecord.blocks import ShardWriter, compress_records
from shardmill.output_formats.tfrecord.encode import encode_examples


@pytest.fixture
def write_dataset(tmp_path):
    """Writes columns with the record layer alone, in blocks as small as a test needs."""

    def write_columns(
        arrays, shards=None, per_block=4, compression="gzip", encodings=None, name="data set"
    ):
        features = {
            name: Feature.from_field(Field.from_column(column), (encodings or {}).get(name))
            for name, column in arrays.items()
        }
        records = encode_examples(arrays, features)
        count = len(records)
        location = SourceLocation(InputFile("rows.npy", FileInfo("/in/rows.npy", 1)))
        keys = Keys((location,), np.zeros(count, int), np.arange(count), np.full(count, -1))
        directory, entries = tmp_path / name, []
        bounds = np.cumsum([0, *(shards or [count])]).tolist()
        for shard_index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            shard_name, index = f"train-{shard_index}.tfrecord", f"index/{shard_index}.npz"
            with storage.create_file(str(directory / shard_name), durable=False) as file:
                output = ChecksumWriter(file)
                writer = ShardWriter(output, compression)
                for first in range(start, stop, per_block):
                    block_records = records.take(slice(first, min(first + per_block, stop)))
                    for block in compress_records(block_records, compression):
                        writer.write_block(block)
                blocks = writer.write_trailer()
            indexer = Indexer()
            indexer.add_keys(keys.take(slice(start, stop)))
            content = indexer.serialize_index(blocks)
            storage.write_bytes(str(directory / index), content, durable=False)
            sizes = {"records": stop - start, "size": output.tell(), "crc32c": output.checksum}
            entries.append(Shard(name=shard_name, split="train", index=index, **sizes))
        manifest = Manifest(
            pipeline="convert",
            compression=compression,
            features=features,
            shards=entries,
            found=count,
            filtered={},
            invalid={},
            notes={},
            side_files={},
            inputs=Inputs(root="/in", files=1, size=1, listing="inputs.jsonl"),
            recipe={},
            settings_hash="",
            inputs_hash="",
        )
        (directory / "inputs.jsonl").write_text('["rows.npy", 1, 0, []]\n')
        (directory / MANIFEST).write_bytes(manifest.to_bytes())
        return directory

    return write_columns


@pytest.fixture
def all_dtype_columns():
    """Eleven samples with each dtype, encoding and kind of shape."""
    random = np.random.default_rng(0)
    dtypes = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    arrays = {"id": np.arange(11)}
    for dtype in [*dtypes.split(), "complex64", "complex128"]:
        arrays[dtype] = random.integers(-3, 99, (11, 2, 3)).astype(dtype)
        arrays[f"one {dtype}"] = random.integers(0, 2, 11).astype(dtype)
    return arrays | {
        "empty": np.zeros((11, 0, 3), "f4"),
        "empty raw": np.zeros((11, 0, 3), "u1"),
        "text": np.array([b"\0a" * i for i in range(11)], object),
        "words": [np.array([b"w" * j for j in range(i % 3)], object) for i in range(11)],
        "rows": [random.random((i % 4, 2), "f4") for i in range(11)],
        "image": [random.integers(1, 99, (i % 3, 1 + i % 2, 3), "u2") for i in range(11)],
    }


@pytest.fixture(scope="session")
def assert_samples():
    def assert_equal(samples, arrays):
        samples = list(samples)
        assert len(samples) == len(arrays["id"])
        for sample in samples:
            assert sample.keys() == arrays.keys()
            for name, column in arrays.items():
                expected = column[int(sample["id"])]
                if isinstance(expected, bytes):
                    assert sample[name] == expected
                else:
                    dtype = object if expected.dtype == object else None
                    actual = np.asarray(sample[name], dtype)
                    np.testing.assert_array_equal(actual, expected, name, strict=True)

    return assert_equal
