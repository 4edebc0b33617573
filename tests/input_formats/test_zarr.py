import json
import pickle
import shutil
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ShardingCodec, TransposeCodec

from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.tuning import TUNING
from shardmill.input_formats import discovery
from shardmill.storage.tree_listing import list_tree
from tests.input_formats.reading import (
    assert_equal,
    assert_invalid,
    assert_regions_equal,
    convert_file,
    convert_samples,
    create_values,
    open_tree,
)
from tests.reference import convert, read_column, read_rejections

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

VALUES = create_values((10, 7, 3), "float32")
V2, V3 = {"zarr_format": 2}, {"zarr_format": 3}


def write_array(path, values=VALUES, **options):
    zarr.create_array(path, data=values, **{"chunks": (4, 3, 2)[: values.ndim], **options})
    return path


@pytest.mark.parametrize(
    "options",
    [
        V2,
        V2 | {"compressors": None, "order": "F"},
        V2 | {"compressors": numcodecs.Blosc(), "filters": [numcodecs.Delta("f4")]},
        V2 | {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
        V3,
        V3 | {"compressors": GzipCodec(), "filters": [TransposeCodec(order=(2, 0, 1))]},
        V3 | {"chunk_key_encoding": {"name": "default", "separator": "."}},
        V3 | {"shards": (8, 6, 2), "compressors": BloscCodec()},
        V3 | {"shards": {"shape": (8, 3, 4), "index_location": "start"}},
        V3 | {"serializer": ShardingCodec(chunk_shape=(2, 3, 1)), "compressors": GzipCodec()},
    ],
)
@pytest.mark.parametrize("container", ["directory", "zip"])
def test_regions_match_written_values(tmp_path, options, container):
    path = write_array(tmp_path / "a.zarr", **options)
    if container == "zip":
        path = shutil.make_archive(tmp_path / "b.zarr", "zip", tmp_path, "a.zarr")
    assert_regions_equal(path, "", VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("version", [V2, V3])
def test_dtypes_match_written_values(tmp_path, version):
    arrays = {
        "flag": np.array([True, False, True]),
        "big_endian": np.arange(3, dtype=">i4"),
        "complex": np.arange(3) * 1j,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 2), "f4"),
        "fixed": np.array(["a", "é", ""]),
        "text": np.array([["a", "é"], ["", "long"], ["b", "c"]], np.dtypes.StringDType()),
        "time": np.array([1, 2, 3], "datetime64[s]"),
    }
    group = zarr.create_group(tmp_path / "a.zarr", **version)
    for name, values in arrays.items():
        group.create_array(f"g/{name}", data=values, chunks=(2,) * values.ndim)
    sample = convert_file(tmp_path / "a.zarr")
    for name in ("flag", "big_endian", "complex", "scalar", "empty"):
        assert_equal(sample[f"g/{name}"], arrays[name])
    assert sample["g/time"].tolist() == [1, 2, 3]
    assert sample["g/fixed"].tolist() == [b"a", "é".encode(), b""]
    rows = convert_samples(tmp_path / "a.zarr", sample="row", features="g/text")["g/text"]
    assert [row.tolist() for row in rows] == [[b"a", "é".encode()], [b"", b"long"], [b"b", b"c"]]


@pytest.mark.slow
def test_single_array_in_zip_store_is_named_data(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        write_array(store, shards=(8, 6, 2), attributes={"label": 3, "info": {"a": [1, None]}})
    columns = convert_samples(tmp_path / "a.zip", sample="row", attrs="label,info")
    assert_equal(columns["data"], VALUES)
    assert (columns["label"][0], json.loads(columns["info"][0].item())) == (3, {"a": [1, None]})


@pytest.mark.slow
@pytest.mark.parametrize("version", [V2, V3])
def test_cf_decoding_matches_xarray(tmp_path, version):
    values = np.array([[1.5, np.nan], [0, 4], [5, 6]])
    times = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "datetime64[ns]")
    dataset = xarray.Dataset(dict.fromkeys("ab", (("time", "x"), values)), {"time": times})
    encoding = {
        "a": {"dtype": "int16", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -99},
        "b": {"_FillValue": -9999.0},
    }
    dataset.to_zarr(tmp_path / "a.zarr", encoding=encoding, **version)
    convert(tmp_path / "out", str(tmp_path / "a.zarr"), sample="row")
    assert_equal(read_column(tmp_path / "out", "a"), values)
    assert_equal(read_column(tmp_path / "out", "b"), values)
    with open_tree(tmp_path / "a.zarr") as tree:
        assert tree.get_node("time").value_type.units.startswith("days since 2020-01-01")
    assert convert_file(tmp_path / "a.zarr", decode=False)["a"][0].tolist() == [1, -99]


@pytest.mark.slow
def test_default_fill_value_of_ome_image_is_not_missing(tmp_path):
    values = np.array([[0, 1], [2, 0]], "u1")
    write_array(tmp_path / "a.zarr", values, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]}, **V2)
    assert_equal(convert_file(tmp_path / "a.zarr")["data"], values)


@pytest.mark.slow
@pytest.mark.parametrize("options", [V2, V3, V3 | {"shards": (4,)}])
def test_absent_chunk_reads_as_fill_value_with_note(tmp_path, options):
    values = np.array([7, 7, 7, 7, 7, 7, 1, 2])
    path = write_array(tmp_path / "a.zarr", values, chunks=(2,), fill_value=7, **options)
    assert_equal(convert_file(path)["data"], values)
    with open_tree(path) as tree:
        (note,) = tree.get_node("").notes
    assert note.text == "an absent chunk of 'data' reads as its fill value, 7"
    assert note.count == (1 if "shards" in options else 3)


@pytest.mark.slow
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize(
    ("options", "key"),
    [
        (V2 | {"compressors": numcodecs.Blosc()}, "1.0"),
        (V2 | {"compressors": None}, "1.0"),
        (V3, "c/1/0"),
        (V3 | {"shards": (4, 64)}, "c/1/0"),
    ],
)
def test_truncated_chunk_rejects_only_its_rows(tmp_path, options, key, kept_fraction):
    values = create_values((12, 64))
    chunk = write_array(tmp_path / "a.zarr", values, chunks=(4, 64), **options) / key
    chunk.write_bytes(chunk.read_bytes()[: int(chunk.stat().st_size * kept_fraction)])
    convert(tmp_path / "out", str(tmp_path / "a.zarr"), sample="row", max_invalid=4)
    assert_equal(read_column(tmp_path / "out", "data"), np.delete(values, range(4, 8), 0))
    rejections = read_rejections(tmp_path / "out")
    assert {(entry["reason"], key in entry["detail"]) for entry in rejections} == {
        ("corrupt data", True)
    }


@pytest.mark.slow
def test_damaged_metadata_is_invalid(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr", **V2)
    group.create_array("x", data=VALUES)
    metadata = tmp_path / "a.zarr/x/.zarray"
    document = json.loads(metadata.read_text())
    metadata.write_text(json.dumps(document | {"compressor": {"id": "unheard_of"}}))
    assert_invalid(tmp_path / "a.zarr", "needs a codec that is not installed.*unheard_of")
    metadata.write_text(json.dumps(document)[:-9])
    assert_invalid(tmp_path / "a.zarr", r"'x/\.zarray' cannot be read")
    metadata.unlink()
    assert_invalid(tmp_path / "a.zarr", r"its \.zarray file is missing")


@pytest.mark.slow
def test_pickle_is_never_loaded(tmp_path):
    path = write_array(tmp_path / "a.zarr", np.zeros(1), chunks=(1,), compressors=None, **V2)
    document = json.loads((path / ".zarray").read_text())
    document |= {"dtype": "|O", "filters": [{"id": "pickle", "protocol": 5}]}
    (path / ".zarray").write_text(json.dumps(document))
    (path / "0").write_bytes(pickle.dumps(np.array(["a"], object)))
    with zarr.config.set({"array.allow_unsafe_pickle_decode": True}):
        assert_invalid(path, "pickled Python objects, which are never loaded")


@pytest.mark.slow
def test_output_inside_store_is_refused(tmp_path):
    path = write_array(tmp_path / "a.zarr")
    with pytest.raises(UsageError, match="--output is inside the input"):
        convert(path / "out", str(path), sample="row")


def test_chunk_that_changes_after_listing_fails_the_run(tmp_path):
    path = write_array(tmp_path / "a.zarr", compressors=None)
    with open_tree(path) as tree:
        (path / "c/0/0/0").write_bytes(b"")
        with pytest.raises(ShardmillError, match="changed while it was being converted"):
            tree.get_node("").read_region((slice(0, 1),) * 3)


@pytest.mark.slow
def test_store_is_not_listed_for_each_partition(tmp_path, monkeypatch):
    path = write_array(tmp_path / "a.zarr", create_values((100, 8)), chunks=(1, 8))
    directories = []
    monkeypatch.setattr(TUNING, "partition_bytes", 16)
    monkeypatch.setattr(
        discovery, "list_tree", lambda path: directories.append(path) or list_tree(path)
    )
    assert convert(tmp_path / "out", str(path), sample="row").written == 100
    assert 0 < len(directories) < 10


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("", ["a.zarr", "c.npy", "deep/b.zarr"]),
        ("*", ["a.zarr", "c.npy"]),
        ("*.zarr", ["a.zarr"]),
        ("**/*.zarr", ["a.zarr", "deep/b.zarr"]),
        ("*.npy", ["c.npy"]),
    ],
)
def test_store_is_matched_as_one_input(tmp_path, glob, expected):
    zarr.create_group(tmp_path / "a.zarr", **V2).create_array("x", data=VALUES)
    write_array(tmp_path / "deep/b.zarr")
    np.save(tmp_path / "c.npy", VALUES)
    paths = [info.path for info in discovery.match_inputs(str(tmp_path / glob))]
    assert sorted(paths) == [str(tmp_path / name) for name in expected]


@pytest.mark.slow
def test_reading_starts_no_thread(tmp_path):
    """A thread would keep workers from being forked."""
    code = (
        "import shardmill, sys, threading;"
        "shardmill.convert(shardmill.Recipe(input=sys.argv[1], output=sys.argv[2], sample='row',"
        " workers=1)); print([thread.name for thread in threading.enumerate()])"
    )
    arguments = [sys.executable, "-c", code, write_array(tmp_path / "a.zarr"), tmp_path / "out"]
    output = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert "MainThread" in output
    assert "zarr" not in output.splitlines()[-1]


@pytest.mark.slow
def test_store_inside_archive_is_matched(tmp_path):
    write_array(tmp_path / "a.zarr", **V2)
    path = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "a.zarr")
    assert_equal(convert_file(path)["data"], VALUES)
