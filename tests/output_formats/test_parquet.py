import io
import json
import os
import pickle
import subprocess
import sys

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import shardmill as sm
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Feature, Field, stack_samples
from shardmill.output_formats.parquet.row_groups import RowGroupDecoder
from shardmill.output_formats.parquet.sink import ParquetSink
from shardmill.verification.integrity import verify_dataset
from tests.reference import compute_x, convert, run_command, write_h5, write_numbered_rows

SMALL_ROW_GROUPS = {"parquet": {"row_group_size": 400}}
DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "O"]


def write_shard(column, field, compression="gzip"):
    """Returns the bytes of a shard of the feature `x`, and the samples that shardmill reads."""
    sink = ParquetSink(row_group_size=64, compression=compression)
    features = {"x": Feature.from_field(field)}
    writer = sink.open_writer(file := io.BytesIO(), features)
    for block in sink.compress_columns({"x": column}, features):
        writer.write_block(block)
    table, data = writer.write_trailer(), file.getvalue()
    decode = RowGroupDecoder(features, compression != "none").decode_columns
    blocks = zip(table.offset.tolist(), table.records.tolist(), table.crc32.tolist(), strict=True)
    chunks = [decode(lambda i, size: data[i : i + size], *block, ["x"])["x"] for block in blocks]
    return data, [np.asarray(sample, field.numpy_dtype) for chunk in chunks for sample in chunk]


@st.composite
def draw_samples(draw, dtype):
    shape = draw(st.lists(st.none() | st.integers(0, 4), max_size=4))
    elements = {"O": st.binary(max_size=5), "f": {"allow_nan": False}}.get(dtype[0])
    shapes = st.tuples(*(st.integers(0, 3) if size is None else st.just(size) for size in shape))
    arrays = numpy_strategies.arrays(dtype, shapes, elements=elements)
    name = "string" if dtype == "O" else np.dtype(dtype).name
    return draw(st.lists(arrays, min_size=1, max_size=12)), Field(name, tuple(shape))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25, deadline=None)
@given(st.data(), st.sampled_from(["gzip", "none"]))
def test_all_readers_give_equal_values(tmp_path_factory, dtype, data, compression):
    samples, field = data.draw(draw_samples(dtype))
    content, decoded = write_shard(stack_samples(samples), field, compression)
    expected = [sample.tolist() for sample in samples]
    assert [(s.shape, s.tolist()) for s in decoded] == [(s.shape, s.tolist()) for s in samples]
    (path := tmp_path_factory.getbasetemp() / "shard.parquet").write_bytes(content)
    table = pq.read_table(path, page_checksum_verification=True)
    assert table["x"].to_pylist() == expected
    column_type = table.schema.field("x").type
    for _ in field.shape:
        column_type = column_type.value_type
    assert column_type == (pa.binary() if dtype == "O" else pa.from_numpy_dtype(dtype))
    duckdb.execute("SET enable_external_file_cache = false")
    assert [row[0] for row in duckdb.read_parquet(str(path)).fetchall()] == expected


def test_complex_numbers_are_pairs():
    values = np.array([1 + 2j, 3 - 4j], np.complex64)
    content, decoded = write_shard(values, Field("complex64", ()))
    assert pq.read_table(io.BytesIO(content))["x"].to_pylist() == [[1, 2], [3, -4]]
    np.testing.assert_array_equal(decoded, values, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_large_transposed_tensors_have_equal_values(tmp_path, dtype):
    values = np.random.default_rng(0).integers(0, 256, (2, 3, 201, 203)).astype(dtype)
    values = values.transpose(0, 2, 3, 1)
    content, decoded = write_shard(values, Field.from_column(values))
    (path := tmp_path / "shard.parquet").write_bytes(content)
    np.testing.assert_array_equal(decoded, values, strict=True)
    assert pq.read_table(path)["x"].to_pylist() == values.tolist()
    assert [row[0] for row in duckdb.read_parquet(str(path)).fetchall()] == values.tolist()


@pytest.fixture
def convert_rows(tmp_path):
    glob = write_numbered_rows(tmp_path / "in", 70, 50)

    def run_conversion(name="out", **keys):
        convert(tmp_path / name, glob, sample="row", **{"format": SMALL_ROW_GROUPS} | keys)
        return tmp_path / name

    return run_conversion


def read_ids(batches):
    batches = list(batches)
    for batch in batches:
        np.testing.assert_array_equal(batch["x"], compute_x(batch["id"]), strict=True)
    return [i for batch in batches for i in batch["id"].tolist()]


@pytest.mark.parametrize("keys", [{}, {"shuffle": 1, "num_shards": 3}, {"compression": "none"}])
def test_order_and_provenance_equal_those_of_tfrecords(convert_rows, keys):
    dataset = pickle.loads(pickle.dumps(sm.open(convert_rows(**keys))))
    expected = sm.open(convert_rows("expected", format="tfrecord", **keys))
    ids = read_ids(expected.batches(16))
    assert read_ids(dataset.batches(16)) == ids
    assert [dataset[i]["id"] for i in (119, 3, 64)] == [ids[119], ids[3], ids[64]]
    assert list(map(dataset.source, range(120))) == list(map(expected.source, range(120)))
    files = [pq.ParquetFile(reader.path) for reader in dataset.shards]
    assert [i for file in files for i in file.read()["id"].to_pylist()] == ids
    codec = files[0].metadata.row_group(1).column(0).compression
    assert codec == ("UNCOMPRESSED" if "compression" in keys else "ZSTD")
    assert verify_dataset(dataset.directory).manifest.written == 120


def test_shuffled_loader_resumes(convert_rows):
    dataset = sm.open(convert_rows())
    loader, resumed = dataset.batches(16, shuffle=0), dataset.batches(8, shuffle=0)
    first = read_ids([next(iter(loader))])
    resumed.load_state_dict(loader.state_dict())
    assert sorted(first + read_ids(resumed)) == list(range(120))


def test_features_reads_only_those_columns(convert_rows):
    output = convert_rows()
    data = bytearray((path := output / "train-00000.parquet").read_bytes())
    chunk = pq.read_metadata(path).row_group(2).column(1)
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    assert next(sm.open(output, features="id").batches(120))["id"].tolist() == list(range(120))
    with pytest.raises(ShardmillError, match="damaged"):
        list(sm.open(output, features="x").batches(120))


def test_damaged_shard_raises(convert_rows):
    output = convert_rows()
    data = (path := output / "train-00000.parquet").read_bytes()
    footer_start = len(data) - 8 - pq.read_metadata(path).serialized_size
    offsets = [*range(4, 120, 3), footer_start - 1]
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in offsets]
    for damaged in [*flipped, data[:footer_start], data[:100], b""]:
        path.write_bytes(damaged)
        with pytest.raises(ShardmillError, match=path.name):
            list(sm.open(output).batches(16))
    for damaged in [flipped[0], data[:-1] + b"0"]:
        path.write_bytes(damaged)
        with pytest.raises(ShardmillError, match=path.name):
            verify_dataset(output)


def test_append_extends_the_card_and_detects_a_moved_file(convert_rows, tmp_path):
    convert_rows()
    os.utime((tmp_path / "in/run0.h5").rename(tmp_path / "in/moved.h5"), (1, 1))
    write_h5(tmp_path / "in/run2.h5", id=np.arange(120, 125), x=compute_x(range(120, 125)))
    output = convert_rows(append=True)
    assert read_ids(sm.open(output).batches(16)) == list(range(125))
    assert "train-00001.parquet" in (output / "README.md").read_text()
    assert verify_dataset(output).manifest.written == 125


def test_foreign_card_is_not_replaced(convert_rows, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("notes")
    with pytest.raises(ShardmillError, match=r"README\.md"):
        convert_rows()
    assert (tmp_path / "out/README.md").read_text() == "notes"


@pytest.mark.parametrize("keys", [{"compression": "gzip"}, {"name_template": "{index}.gz"}])
def test_gzip_is_refused(convert_rows, keys):
    with pytest.raises(ShardmillError, match="zstd"):
        convert_rows(**keys)


def test_parquet_dataset_converts_to_tfrecords_with_its_splits(convert_rows, tmp_path):
    output = convert_rows(split="train=0.5,test=0.5")
    assert convert(tmp_path / "copy", output).file_format == "tfrecord"
    for split in ("train", "test"):
        expected = read_ids(sm.open(output, split).batches(16))
        assert read_ids(sm.open(tmp_path / "copy", split).batches(16)) == expected


@pytest.mark.slow
def test_commands_read_parquet_or_give_the_reason(convert_rows, tmp_path):
    output = convert_rows(split="train=0.5,test=0.5")
    assert "nothing leaks" in run_command("verify", output, "--all").stdout
    assert "dataset, zstd" in run_command("inspect", output).stdout
    assert run_command("report", output).returncode == 0
    result = run_command("reshard", "--input", output, "--output", tmp_path / "copy")
    assert "needs TFRecords" in result.stderr
    write_h5(tmp_path / "in/run0.h5", id=np.arange(70), x=compute_x(range(1, 71)))
    assert "other values in 'x'" in run_command("verify", output, "--all").stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shuffle", 1]])
def test_bytes_do_not_depend_on_worker_count(tmp_path, flags):
    glob, shards = write_numbered_rows(tmp_path / "in", 150_000, 100_000, 10), []
    for workers in (1, 2):
        paths = "--input", glob, "--output", (output := tmp_path / str(workers))
        options = "--sample", "row", "--format", "parquet", "--workers", workers
        assert run_command("convert", *paths, *options, *flags).returncode == 0
        shards.append((output / "train-00000.parquet").read_bytes())
    assert shards[0] == shards[1]


def run_python(code, *arguments, **environment):
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | environment
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_hugging_face_loads_the_splits(tmp_path):
    for index in range(12):
        image = np.arange(index, index + 24, dtype="u1").reshape(2, 4, 3)
        points = np.full((index % 3 + 1, 2), index / 2, "f4")
        write_h5(tmp_path / f"in/{index}.h5", id=index, image=image, points=points)
    keys = {"sample": "file", "split": "train=0.5,held-out=0.5", "num_shards": 2}
    convert(output := tmp_path / "out", tmp_path / "in/*.h5", format="parquet", **keys)
    code = (
        "import datasets, json, sys\n"
        "print(json.dumps({n: list(s) for n, s in datasets.load_dataset(sys.argv[1]).items()}))"
    )
    loaded = run_python(code, output, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "cache"))
    assert loaded == {
        split.replace("-", "_"): [
            {name: value.tolist() for name, value in sample.items()}
            | {"points/shape": list(sample["points"].shape)}
            for sample in sm.open(output, split)
        ]
        for split in ("train", "held-out")
    }


def test_reading_tfrecords_does_not_import_pyarrow(convert_rows):
    code = "import shardmill, sys; shardmill.open(sys.argv[1])[0]; print(int('pyarrow' in sys.modules))"
    assert not run_python(code, convert_rows(format="tfrecord"))
