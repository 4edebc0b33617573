"""Complete conversions, compared with h5py, numpy, netCDF4 and Pillow."""

import json

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image, ImageOps

import shardmill
from shardmill import storage
from shardmill.core.errors import ShardmillError
from shardmill.core.tuning import TUNING
from tests.sources.harness import write_hdf5

pytestmark = pytest.mark.slow


@pytest.fixture
def convert(tmp_path_factory):
    def run_conversion(path, **recipe):
        output = tmp_path_factory.mktemp("output")
        run_conversion.output = output
        shardmill.convert(shardmill.Recipe(input=path, output=output, workers=1, **recipe))
        return list(shardmill.open(output))

    return run_conversion


def get_column(records, name):
    return [record[name] for record in records]


def assert_arrays_equal(actual, expected):
    """Compares values, dtypes and shapes in native byte order."""
    expected = np.asarray(expected)
    np.testing.assert_array_equal(
        actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True
    )


@pytest.mark.parametrize(
    ("name", "layout", "features"),
    [
        ("ml_catv*", {}, {"test_set_x": "test_set_x", "test_set_y": "test_set_y"}),
        ("filter_blosc*", {"sample": "row"}, {"dset": "dset"}),
        ("pytables_enum*", {"sample": "row"}, {"EnumTest": "EnumTest"}),
        ("pytables_soft*", {"sample": "row"}, {"arr": "arr"}),
        ("pytables_float*", {"sample": "row"}, {f"float{n}": f"float{n}" for n in (16, 32, 64)}),
    ],
)
def test_real_rows(samples, convert, name, layout, features):
    (path,) = samples.glob(f"hdf5/{name}")
    records = convert(path, **layout)
    assert records[0].keys() == features.keys()
    with h5py.File(path) as file:
        for feature, dataset in features.items():
            assert_arrays_equal(np.array(get_column(records, feature)), file[dataset][()])


def test_real_scan_beside_dangling_links(samples, convert):
    (path,) = samples.glob("hdf5/nexus*")
    records = convert(path, within="entry1/measurement")
    with h5py.File(path) as file:
        for name, dataset in file["entry1/measurement"].items():
            assert_arrays_equal(np.array(get_column(records, name)), dataset[()])
    with pytest.raises(ShardmillError, match=r"pil3_100k/data' is a link to .*1049598\.hdf"):
        convert(path, sample="row", features="entry1/pil3_100k/data")


def test_real_datasets_with_attributes(samples, convert):
    (path,) = samples.glob("hdf5/stead*")
    with pytest.raises(ShardmillError, match="--sample dataset"):
        convert(path)
    with h5py.File(path) as file:
        traces = list(file["earthquake/local"].values())
        (mixed,) = [n for n in traces[0].attrs if len({type(t.attrs[n]) for t in traces}) > 1]
        with pytest.raises(ShardmillError, match=mixed):
            convert(path, sample="dataset", attrs=mixed)
        features = {"data": "", "mixed": {"attr": mixed, "read_as": "number"}}
        records = convert(path, sample="dataset", features=features, attrs="snr_db,p_status")
        assert np.isnan(get_column(records, "mixed")).sum() == 31
        for record, trace in zip(records, traces, strict=True):
            assert_arrays_equal(record["data"], trace[()])
            assert_arrays_equal(record["snr_db"], trace.attrs["snr_db"])
            assert record["p_status"] == trace.attrs["p_status"].encode()


def test_real_tables(samples, convert):
    (path,) = samples.glob("hdf5/pandas*")
    records = convert(path, within="/building1/elec/meter*/table")
    with h5py.File(path) as file:
        rows = np.concatenate([file[f"building1/elec/meter{n}/table"] for n in range(1, 6)])
    for name in ("index", "values_block_0"):
        assert_arrays_equal(np.array(get_column(records, name)), rows[name])


def test_real_compounds_and_ragged_rows(samples, convert):
    (path,) = samples.glob("hdf5/compound*")
    (record,) = convert(path, sample="file")
    with h5py.File(path) as file:
        people, nested = file["chunked_compound"][()], file["nested_chunked_compound"][()]
        assert list(record["chunked_compound/firstName"]) == list(people["firstName"])
        assert_arrays_equal(record["chunked_compound/vector"], people["vector"])
        assert_arrays_equal(
            record["nested_chunked_compound/secondNumber/img"], nested["secondNumber"]["img"]
        )
        assert_arrays_equal(
            record["vlen_chunked_compound/two"],
            np.concatenate(file["vlen_chunked_compound"]["two"]),
        )
    (path,) = samples.glob("hdf5/vlen*")
    records = convert(path, sample="row")
    with h5py.File(path) as file:
        for name, dataset in file.items():
            for actual, row in zip(get_column(records, name), dataset, strict=True):
                assert_arrays_equal(actual, row)


def test_real_netcdf_tiles(samples, convert):
    netcdf = pytest.importorskip("netCDF4")
    (path,) = samples.glob("hdf5/netcdf4*")
    tiles = get_column(convert(path, tile="100,250"), "HT")
    with netcdf.Dataset(path) as file:
        assert_arrays_equal(
            np.block([tiles[0:2], tiles[2:4], tiles[4:6]]), file["HT"][:].filled(np.nan)
        )
    assert np.isnan(tiles).sum() == 57_432


def test_real_matlab_structs(samples, convert):
    (record,) = convert(next(samples.glob("hdf5/matlab*")), sample="file")
    values = {name: array.tolist() for name, array in record.items()}
    assert values == {
        "s/a": [[1]],
        "s/b": [[1, 2]],
        "s/c": [[1, 2, 3]],
        "s2/a/0": [[1]],
        "s2/a/1": [[2]],
    }


@pytest.mark.parametrize(
    ("name", "layout", "cause"),
    [
        ("hdf5/pytables_lzo*", {}, "filter 305 .lzo."),
        ("hdf5/pytables_float*", {"sample": "file", "features": "quadprecision"}, "quad precision"),
        ("numpy/rl*", {"sample": "row", "features": "infos"}, "pickle"),
        ("numpy/rl*", {"sample": "row"}, "--features acts,rews"),
    ],
)
def test_unreadable_real_files_report_cause(samples, convert, name, layout, cause):
    with pytest.raises(ShardmillError, match=cause):
        convert(next(samples.glob(name)), **layout)


def test_real_numpy_archives(samples, convert):
    (path,) = samples.glob("numpy/rl*")
    assert_arrays_equal(
        np.array(get_column(convert(path, features="acts,rews"), "acts")), np.load(path)["acts"]
    )
    (path,) = samples.glob("numpy/fortran*")
    with np.load(path) as arrays:
        for record, name in zip(convert(path, sample="dataset"), sorted(arrays), strict=True):
            assert_arrays_equal(record["data"], arrays[name])


def test_real_images(samples, convert):
    images = str(samples / "images/*.{png,jpg}")
    paths = sorted([*samples.glob("images/*.png"), *samples.glob("images/*.jpg")])
    assert get_column(convert(images), "image") == [path.read_bytes() for path in paths]
    for record, path in zip(convert(images, decode=True), paths, strict=True):
        with Image.open(path) as image:
            assert_arrays_equal(
                record["image"], np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
            )


def test_edge_case_values_and_shapes_round_trip(tmp_path, convert):
    arrays = {
        "double": np.array([0.620390625, 16777217.0]),
        "huge": np.uint64(2**64 - 1),
        "half": np.float16([1.5]),
        "flag": np.array([True, False]),
        "complex": np.complex128([1 + 2j]),
        "big_endian": np.array([1, 256], ">i4"),
        "fortran": np.asfortranarray(np.arange(120).reshape(2, 3, 4, 5)),
        "none": np.zeros((0, 3), "f4"),
    }
    np.savez(tmp_path / "a.npz", text="", **arrays)
    for path in (tmp_path / "a.npz", write_hdf5(tmp_path / "a.h5", arrays | {"text": ""})):
        (record,) = convert(path, sample="file")
        assert record.pop("text") == b""
        for name, values in arrays.items():
            assert_arrays_equal(record[name], values)


def test_dtype_mismatch_names_outlier_file(tmp_path, convert):
    for n in range(1, 11):
        write_hdf5(
            tmp_path / f"{n}.h5", {"raw": np.zeros((4, 2), "u2" if n == 7 else "u1"), "y": range(4)}
        )
    with pytest.raises(ShardmillError, match=r"7\.h5.*'raw' is uint16"):
        convert(tmp_path)


def test_paths_with_special_characters_are_converted(tmp_path, convert):
    directory = tmp_path / "my dàta [1] 100%"
    write_hdf5(directory / "A {b}.H5", {"x": np.eye(3), "y": range(3)})
    for name in ("._x.h5", ".DS_Store"):
        (directory / name).write_bytes(b"junk")
    assert get_column(convert(storage.escape_glob(str(directory)) + "/*"), "y") == [0, 1, 2]


def test_sample_over_2_gib_is_rejected(tmp_path, convert):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3 << 30,), "u1", chunks=(1 << 20,))
    with pytest.raises(ShardmillError, match="at most 2 GiB"):
        convert(tmp_path / "a.h5", sample="file")


NUMERIC_DTYPES = st.one_of(
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
    hnp.boolean_dtypes(),
)


@settings(max_examples=20)
@given(data=st.data())
def test_random_arrays_round_trip_through_tensorflow_and_reader(
    tmp_path, convert, monkeypatch, data
):
    import tensorflow as tf

    monkeypatch.setattr(TUNING, "min_direct_read_bytes", 0)
    rows, arrays = data.draw(st.integers(1, 9)), {}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "abcdef":
            shape = (rows, *data.draw(hnp.array_shapes(min_dims=0, max_dims=3, max_side=4)))
            arrays[name] = data.draw(hnp.arrays(NUMERIC_DTYPES, shape))
            chunks = data.draw(st.none() | st.tuples(*(st.integers(1, size) for size in shape)))
            filters = {"compression": "gzip", "shuffle": data.draw(st.booleans())} if chunks else {}
            file.create_dataset(name, data=arrays[name], chunks=chunks, **filters)
    records = convert(tmp_path / "a.h5", sample="row")
    features = json.loads((convert.output / "manifest.json").read_text())["features"]
    shards = sorted(map(str, convert.output.glob("*.gz")))
    serialized = next(iter(tf.data.TFRecordDataset(shards, "GZIP").batch(100)))
    for name, values in arrays.items():
        assert_arrays_equal(np.array(get_column(records, name)), values)
        encoding, dtype = features[name]["encoding"], values.dtype.newbyteorder("<")
        kind = {"raw": tf.string, "float_list": tf.float32, "int64_list": tf.int64}[encoding]
        spec = tf.io.FixedLenFeature(() if encoding == "raw" else values.shape[1:], kind)
        parsed = tf.io.parse_example(serialized, {name: spec})[name].numpy()
        parsed = (
            np.frombuffer(b"".join(parsed), dtype) if encoding == "raw" else parsed.astype(dtype)
        )
        assert_arrays_equal(parsed.reshape(values.shape), values)
