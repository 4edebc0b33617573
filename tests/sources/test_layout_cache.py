"""The file and group layout caches skip opens, and do not change results."""

import h5py
import numpy as np
import pytest
from h5py import h5d
from hypothesis import given
from hypothesis import strategies as st

from shardmill.sources import opened_input
from tests.reference import write_h5
from tests.sources.harness import load_samples, partition_inputs, read_samples, write_hdf5

VARIANTS = {
    "usual": lambda n: {"x": np.full(4, n, "i4"), "y": n},
    "dtype": lambda n: {"x": np.full(4, n, "f4"), "y": n},
    "order": lambda n: {"x": np.full(4, n, ">i4"), "y": n},
    "shape": lambda n: {"x": np.full((2, 2), n, "i4"), "y": n},
    "swapped": lambda n: {"y": n, "x": np.full(4, n, "i4")},
    "renamed": lambda n: {"x": np.full(4, n, "i4"), "z": n},
    "extra": lambda n: {"x": np.full(4, n, "i4"), "y": n, "z": n},
    "unit": lambda n: {"x": np.full(4, n, "i4"), "y": n, "x@unit": 1},
    "packed": lambda n: {"x": np.full(4, n, "i4"), "y": n, "x@add_offset": n + 0.5},
    "labelled": lambda n: {"x": np.full(4, n, "i4"), "y": n, "@kind": n},
    "unwritten": lambda n: {"y": n},
}
RUNS = st.lists(st.tuples(st.sampled_from(list(VARIANTS)), st.integers(1, 4)), max_size=4)


def write_variant(group, variant, index, **options):
    for name, value in VARIANTS[variant](index).items():
        owner, separator, attribute = name.partition("@")
        if separator:
            group[owner or "."].attrs[attribute] = value
        else:
            group.create_dataset(name, data=value, **options)
    if variant == "unwritten":
        group.create_dataset("x", (4,), "i4")


def assert_variants_match(result, variants, key):
    for index, variant in enumerate(variants):
        if variant == "renamed":
            assert result.reasons()[key(index)] == "missing key"
            continue
        x = VARIANTS[variant](index).get("x", np.zeros(4, "i4"))
        x = x + index + 0.5 if variant == "packed" else x.astype(x.dtype.newbyteorder("="))
        np.testing.assert_array_equal(result.samples[key(index)]["x"], x, strict=True)
        assert result.samples[key(index)]["y"] == index
    assert result.notes["left out 'z'"] == variants.count("extra")
    attribute_note_count = sum(count for text, count in result.notes.items() if "--attrs" in text)
    assert attribute_note_count == variants.count("labelled")


@given(RUNS, st.sampled_from([{}, {"libver": "latest"}, {"userblock_size": 512}]), st.booleans())
def test_group_cache_returns_each_groups_values(tmp_path, runs, options, track_times):
    variants = [variant for variant, count in [("usual", 4), *runs] for _ in range(count)]
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        for index, variant in enumerate(variants):
            write_variant(file.create_group(str(index)), variant, index, track_times=track_times)
    result = load_samples(
        tmp_path / "a.h5", sample="group", within="/*", features={"x": "x", "y": "y"}
    )
    assert_variants_match(result, variants, "a.h5:{}".format)


@given(RUNS)
def test_file_cache_returns_each_files_values(tmp_path, runs):
    variants = [variant for variant, count in [("usual", 2), *runs] for _ in range(count)]
    paths = [tmp_path / f"{index}.h5" for index in range(len(variants))]
    for index, variant in enumerate(variants):
        with h5py.File(paths[index], "w") as file:
            write_variant(file, variant, index)
    assert_variants_match(
        load_samples(paths, sample="file", features={"x": "x", "y": "y"}), variants, "{}.h5".format
    )


@given(RUNS, st.sampled_from([{}, {"shuffle": True}]), st.sampled_from(["", "a/b/"]))
def test_fingerprint_cache_returns_each_files_values(tmp_path, runs, options, prefix):
    variants = [variant for variant, count in [("usual", 2), *runs] for _ in range(count)]
    paths = [tmp_path / f"{index}.h5" for index in range(len(variants))]
    for index, variant in enumerate(variants):
        with h5py.File(paths[index], "w") as file:
            write_variant(file, variant, index)
            noise = np.random.default_rng(index).integers(0, 4**index, 900)
            file.create_dataset(f"{prefix}n", data=noise, compression=1, chunks=900, **options)
    result = load_samples(paths, sample="file", features={"x": "x", "y": "y", "n": f"{prefix}n"})
    assert_variants_match(result, variants, "{}.h5".format)
    for key, sample in result.samples.items():
        with h5py.File(tmp_path / key) as file:
            np.testing.assert_array_equal(sample["n"], file[f"{prefix}n"], strict=True)


TABLES = {
    "usual": lambda x: {"x": x, "y": x[:, 0]},
    "swapped": lambda x: {"y": x[:, 0], "x": x},
    "order": lambda x: {"x": x.astype(">i4"), "y": x[:, 0]},
    "extra": lambda x: {"x": x, "y": x[:, 0], "z": 1},
    "uneven": lambda x: {"x": x, "y": [*x[1:, 0], 0, 0]},
}


@given(
    st.lists(st.tuples(st.sampled_from(["usual", *TABLES]), st.integers(0, 3)), max_size=12),
    st.booleans(),
    st.randoms(),
)
def test_row_selections_of_small_tables_match_source(tmp_path, tables, in_groups, random):
    tables, paths, contents, expected = [("usual", 2), *tables], [], {}, {}
    for index, (variant, rows) in enumerate(tables):
        x = np.arange(rows * 3, dtype="i4").reshape(rows, 3) + 100 * index
        name = f"a.h5:{index}" if in_groups else f"{index}.h5"
        paths.append(write_hdf5(tmp_path / f"{index}.h5", TABLES[variant](x)))
        contents |= {f"{index}/{key}": value for key, value in TABLES[variant](x).items()}
        expected |= {f"{name}[{row}]": x[row] for row in range(rows) if variant != "uneven"}
    layout = {"sample": "row", "features": {"x": "x", "y": "y"}}
    if in_groups:
        paths, layout = write_hdf5(tmp_path / "a.h5", contents), layout | {"within": "/*"}
    result = partition_inputs(paths, **layout)
    for partition in result.partitions:
        is_selected = np.array([random.random() < 0.5 for _ in partition.rows])
        read_samples(result, partition, partition.get_sample_indices()[is_selected])
        read_samples(result, partition, partition.get_sample_indices()[~is_selected])
    assert result.samples.keys() == expected.keys()
    for key, x in expected.items():
        np.testing.assert_array_equal(result.samples[key]["x"], x, strict=True)
        assert result.samples[key]["y"] == x[0]
    variants = [variant for variant, _ in tables]
    assert len(result.rejected) == variants.count("uneven")
    assert result.notes["left out 'z'"] == variants.count("extra")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_along_any_axis_of_any_order(tmp_path, order, axis):
    arrays = [np.arange(9).reshape(3, 3) + 10 * index for index in range(3)]
    for index, array in enumerate(arrays):
        np.save(tmp_path / f"{index}.npy", np.asarray(array, order=order))
    result = load_samples(sorted(tmp_path.glob("*.npy")), sample="row", axis=axis)
    expected = np.concatenate([np.moveaxis(array, axis, 0) for array in arrays])
    np.testing.assert_array_equal(result.column("data"), expected)


@given(
    st.sampled_from(["u1", "<i2", ">i2", "f8", "c8", "?", "S3"]),
    st.sampled_from([{}, {"shuffle": True}, {"fletcher32": True}, {"maxshape": (None, 3)}]),
    st.sampled_from([{}, {"libver": "latest"}, {"userblock_size": 512}]),
    st.sampled_from(["file", "row"]),
)
def test_small_compressed_arrays_equal_h5py(tmp_path, dtype, options, file_options, sample):
    paths = [tmp_path / f"{index}.h5" for index in range(3)]
    for index, path in enumerate(paths):
        with h5py.File(path, "w", **file_options) as file:
            x = file.create_dataset("x", (4, 3), dtype, chunks=(4, 3), compression=1, **options)
            if index != 1:  # Else its chunk is never written.
                x[...] = (np.arange(12).reshape(4, 3) * 21 + index).astype(dtype)
    result = partition_inputs(paths, sample=sample)
    for partition in result.partitions:
        for index in partition.get_sample_indices():
            read_samples(result, partition, np.array([index]))
    expected = []
    for path in paths:
        with h5py.File(path) as file:
            expected += file["x"][()].tolist()
    assert np.reshape(result.column("x"), (-1, 3)).tolist() == expected


def test_cached_layout_does_not_hide_external_link_target(tmp_path):
    for directory, rows in ("a", 0), ("b", 5):
        write_hdf5(tmp_path / directory / "more.h5", {"g/x": np.ones(rows)})
        link = h5py.ExternalLink("more.h5", "/g")
        write_hdf5(tmp_path / directory / "main.h5", {"g0/x": np.ones(4), "g1": link})
    paths = sorted(tmp_path.glob("*/main.h5"))
    assert (
        sum(
            map(len, partition_inputs(paths, sample="row", within="/g*", features=["x"]).partitions)
        )
        == 13
    )


MAX_OPEN_COUNT = 25
"""`load_samples` infers the layout twice. Each time, 5 files are opened for the layout and 5 for units."""


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *args, **keys: calls.append(args) or function(*args, **keys)
    )
    return calls


@pytest.mark.parametrize("suffix", ["h5", "npy"])
def test_files_with_equal_layout_are_not_all_opened(tmp_path, monkeypatch, suffix):
    paths = [tmp_path / f"{index}.{suffix}" for index in range(50)]
    for index, path in enumerate(paths):
        np.save(path, [index]) if suffix == "npy" else write_hdf5(path, {"data": [index]})
    calls = record_calls(monkeypatch, opened_input, "open_input")
    assert load_samples(paths, sample="file").column("data") == [[index] for index in range(50)]
    assert len(calls) < MAX_OPEN_COUNT


def test_file_cache_keeps_one_entry_per_file_size(tmp_path, monkeypatch):
    paths = [write_hdf5(tmp_path / f"{n}.h5", {"x": [n] * (1 + n % 3)}) for n in range(60)]
    calls = record_calls(monkeypatch, opened_input, "open_input")
    assert load_samples(paths, sample="row").column("x") == [
        n for n in range(60) for _ in range(1 + n % 3)
    ]
    assert len(calls) < MAX_OPEN_COUNT


def test_compressed_files_of_distinct_sizes_are_not_all_opened(tmp_path, monkeypatch):
    arrays = [np.random.default_rng(n).integers(0, 2 + 9 * n, 900) for n in range(50)]
    paths = [write_h5(tmp_path / f"{n}.h5", 900, x=x, y=-x) for n, x in enumerate(arrays)]
    calls = record_calls(monkeypatch, opened_input, "open_input")
    result = load_samples(paths, sample="file")
    np.testing.assert_array_equal(
        [result.column("x"), result.column("y")], [arrays, np.negative(arrays)]
    )
    assert len(calls) < MAX_OPEN_COUNT


@pytest.mark.parametrize("sample", ["file", "row"])
def test_small_compressed_file_is_reopened_only_if_corrupt(tmp_path, monkeypatch, sample):
    valid_path, corrupt_path = (
        write_h5(tmp_path / f"{n}.h5", 50, x=np.arange(50)) for n in ("good", "bad")
    )
    with h5py.File(corrupt_path) as file:
        chunk_offset = file["x"].id.get_chunk_info(0).byte_offset + 20
    corrupt_path.write_bytes(
        corrupt_path.read_bytes()[:chunk_offset]
        + bytes(8)
        + corrupt_path.read_bytes()[chunk_offset + 8 :]
    )
    result, calls = (
        partition_inputs([valid_path, corrupt_path], sample=sample),
        record_calls(monkeypatch, opened_input, "open_input"),
    )
    for partition in result.partitions:
        read_samples(result, partition, partition.get_sample_indices())
    assert np.ravel(result.column("x")).tolist() == list(range(50))
    assert set(result.reasons().values()) == {"corrupt data"}
    assert [info.path for info, *_ in calls] == [str(corrupt_path)]


def test_datasets_of_groups_with_equal_layout_are_not_all_opened(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a.h5", {f"{n}/{name}": [n] for n in range(50) for name in "xy"})
    calls = record_calls(monkeypatch, h5d, "open")
    assert sum(map(len, partition_inputs(path, sample="group").partitions)) == 50
    assert len(calls) == 4


def test_header_address_beyond_end_of_file_is_rejected(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {f"{n}/x": [n] for n in range(6)})
    with h5py.File(path) as file:
        address = file["4/x"].id.get_offset().to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(address, (1 << 40).to_bytes(8, "little")))
    result = load_samples(path, sample="group")
    assert result.reasons() == {"a.h5:4": "corrupt data"}
    assert result.column("x") == [[0], [1], [2], [3], [5]]
