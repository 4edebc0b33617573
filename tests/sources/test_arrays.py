"""Layouts, features and companions."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardmill.core.errors import UsageError
from shardmill.core.tuning import TUNING
from shardmill.engine.rejection_log import RejectionLog
from shardmill.sources import grids
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import BufferedLog, LinkReport, Source, list_file_partitions
from tests.sources.harness import (
    list_input_files,
    load_samples,
    partition_inputs,
    read_samples,
    write_hdf5,
)

X = np.arange(24.0).reshape(4, 3, 2)
SCENE = {
    "sample": "file",
    "pattern": "{house}/grid/out_{camera:d}.h5",
    "features": {
        "grid": "grid",
        "color": {"file": "{house}/render/{camera}.h5", "path": "colors"},
        "house": {"part": "house"},
        "camera": {"part": "camera"},
    },
}


def test_companions_are_joined_and_opened_lazily(tmp_path, monkeypatch):
    for camera in range(4):
        write_hdf5(tmp_path / f"h/grid/out_{camera}.h5", {"grid": X + camera, "unused": X})
    write_hdf5(tmp_path / "h/grid/out_0_decoded.h5", {"grid": X})
    write_hdf5(tmp_path / "h/render/0.h5", {"colors": -X})
    write_hdf5(tmp_path / "h/render/2.h5", {"colours": -X})
    (tmp_path / "h/render/3.h5").write_text("not HDF5")
    result = load_samples(sorted(tmp_path.glob("h/grid/*")), **SCENE)
    assert isinstance(pickle.loads(pickle.dumps(result.source)), Source)
    np.testing.assert_equal(
        result.samples, {"out_0.h5": {"grid": X, "color": -X, "house": b"h", "camera": 0}}
    )
    assert list(result.reasons().values()) == [
        "missing companion",
        "missing key",
        "unreadable file",
    ]
    assert (
        result.rejected["out_2.h5"][1]
        == "h/render/2.h5: there is no 'colors'. Did you mean 'colours'?"
    )
    assert result.notes == {"left out 'unused'": 1}
    opened_paths = []
    for module in ("sources.addressed", "input_formats.registry", "sources.layout_cache"):
        monkeypatch.setattr(f"shardmill.{module}.record_input_path", opened_paths.append)
    read_samples(result, result.partitions[0], np.arange(1), ["color", "camera"])
    assert opened_paths == [str(tmp_path / "h/render/0.h5")]


def test_companion_format_may_differ(tmp_path):
    pixels = X[..., 0].astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", X)
    features = {"image": "", "depth": {"file": "{stem}.npy"}}
    result = load_samples(sorted(tmp_path.iterdir()), features=features, decode=True, tile="2,3")
    np.testing.assert_array_equal(result.column("image"), pixels.reshape(2, 2, 3, 1))
    np.testing.assert_array_equal(result.column("depth"), X.reshape(2, 2, 3, 2))


def test_rows_on_second_axis_repeat_scalars_and_attributes(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {"x": X, "y": [7, 8, 9], "t": 0.5, "@site": "é", "x@gain": [1, 2]}
    )
    result = load_samples(path, axis=1, features="x,y,t", attrs="site,x@gain")
    expected = {"x": X[:, 2], "y": 9, "t": 0.5, "site": "é".encode(), "x/gain": np.array([1, 2])}
    np.testing.assert_equal(result.samples["a.h5[2]"], expected)


def test_row_count_mismatch_names_both_features(tmp_path):
    result = load_samples(
        write_hdf5(tmp_path / "a.h5", {"x": X, "y": [1, 2]}), sample="row", features="x,y"
    )
    assert "'x' is (4, 3, 2) and 'y' is (2" in result.rejected["a.h5"][1]


def test_rows_are_read_within_groups(tmp_path):
    contents = {f"data/demo_{n}/obs/x": X[:n] for n in (1, 2, 3)} | {"mask/train": [1]}
    result = load_samples(
        write_hdf5(tmp_path / "a.h5", contents), sample="row", within="/data/demo_*"
    )
    assert list(result.samples)[:3] == [
        "a.h5:data/demo_1[0]",
        "a.h5:data/demo_2[0]",
        "a.h5:data/demo_2[1]",
    ]
    np.testing.assert_array_equal(result.column("obs/x"), X[[0, 0, 1, 0, 1, 2]])
    assert result.notes == {"left out 'mask'": 1}


@pytest.mark.parametrize("within", ["/*/s?", "{a,b}/s[12]", "**/s*"])
def test_within_accepts_globs(tmp_path, within):
    contents = {"a/s1/x": 1, "b/s2/x": 2, "b/t/x": 3, "b/s1": h5py.SoftLink("s2")}
    result = load_samples(write_hdf5(tmp_path / "a.h5", contents), sample="group", within=within)
    assert result.column("x") == [1, 2]


def test_numbered_group_with_missing_feature_is_rejected(tmp_path):
    contents = {f"{n}/{name}": n for n in range(5) for name in "xy"}
    del contents["3/y"]
    result = load_samples(write_hdf5(tmp_path / "a.h5", contents), sample="group")
    assert result.column("x") == [0, 1, 2, 4]
    assert result.reasons() == {"a.h5:3": "missing key"}


@pytest.mark.parametrize(("sample", "name"), [("group", "x"), ("dataset", "data")])
def test_many_locations_are_divided_into_file_ranges(tmp_path, monkeypatch, sample, name):
    monkeypatch.setattr(TUNING, "file_range_location_count", 7)
    path = write_hdf5(tmp_path / "a.h5", {f"all/{n}/x": np.full(n // 25 + 1, n) for n in range(30)})
    result = load_samples(path, sample=sample)
    assert [values[0] for values in result.column(name)] == list(range(30))
    assert [len(partition) for partition in result.partitions] == [7, 7, 7, 4, 3, 2]


def test_read_as_converts_attributes_and_path_parts(tmp_path):
    contents = {
        "cat/a": X,
        "cat/a@snr": 1.5,
        "dog/b": X,
        "dog/b@snr": "None",
        "eel/c": X,
        "eel/c@snr": 2,
    }
    features = {
        "snr": {"attr": "snr", "read_as": "number"},
        "text": {"attr": "snr", "read_as": "text"},
        "name": {"part": "name"},
        "label": {"part": "parent", "read_as": "label", "classes": ["dog", "cat"]},
    }
    result = load_samples(
        write_hdf5(tmp_path / "a.h5", contents), sample="dataset", features=features
    )
    assert result.samples["a.h5:cat/a"] == {"snr": 1.5, "text": b"1.5", "name": b"a", "label": 1}
    assert np.isnan(result.samples["a.h5:dog/b"]["snr"])
    assert result.reasons() == {"a.h5:eel/c": "unknown class"}


def test_ragged_rows_keep_their_lengths(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        ragged = file.create_dataset("x", (3,), h5py.vlen_dtype("i2"))
        ragged[0], ragged[2] = [1, 2], [3]
    assert [row.tolist() for row in load_samples(tmp_path / "a.h5", sample="row").column("x")] == [
        [1, 2],
        [],
        [3],
    ]
    (sample,) = load_samples(tmp_path / "a.h5", sample="file").samples.values()
    np.testing.assert_equal(sample, {"x": np.array([1, 2, 3]), "x/lengths": np.array([2, 0, 1])})


def test_long_strings_reduce_partition_row_count(tmp_path):
    partitions = partition_inputs(
        write_hdf5(tmp_path / "a.h5", {"s": ["x" * 500_000] * 40}), sample="row"
    ).partitions
    assert [len(partition) for partition in partitions] == [16, 16, 8]


def test_size_limits_are_checked_from_shape(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("wide", (2, 1 << 31), "u1", chunks=(1, 1 << 20))
        file.create_dataset("long", (1 << 50,), "u1", chunks=(1 << 20,))
    assert partition_inputs(tmp_path / "a.h5", sample="file", features="wide").reasons() == {
        "a.h5": "too large"
    }
    assert list(partition_inputs(tmp_path / "a.h5", sample="row", features="wide").rejected) == [
        "a.h5[0]",
        "a.h5[1]",
    ]
    assert partition_inputs(tmp_path / "a.h5", sample="row", features="long").reasons() == {
        "a.h5": "too large"
    }


def test_source_is_thread_safe(tmp_path, monkeypatch):
    monkeypatch.setattr(grids, "_MAX_PARTITION_BYTES", 10_000)
    values = np.random.default_rng(0).random((2000, 20))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(10, 5), compression="gzip")
    result = partition_inputs(tmp_path / "a.h5", sample="row")

    def read_rows(partition):
        return [
            batch.arrays["x"]
            for batch in result.source.read(partition, partition.get_sample_indices(), ["x"])
        ]

    with ThreadPoolExecutor(4) as pool:
        parts = list(itertools.chain.from_iterable(pool.map(read_rows, result.partitions)))
    assert len(parts) > 20
    np.testing.assert_array_equal(np.concatenate(parts), values)


def extract_reference_tiles(values, tile, stride, edge):
    def list_starts(size, length, step):
        for start in range(0, size, step):
            if start + length <= size or edge != "drop":
                yield start
            if start + length >= size:
                return

    for corner in itertools.product(*map(list_starts, values.shape, tile, stride)):
        part = values[
            tuple(slice(start, start + length) for start, length in zip(corner, tile, strict=True))
        ]
        padding = [
            (0, expected - actual) for expected, actual in zip(tile, part.shape, strict=False)
        ]
        yield np.pad(part, padding + [(0, 0)] * (part.ndim - len(tile))) if edge == "pad" else part


@settings(max_examples=120)
@given(data=st.data())
def test_tiles_match_reference_loops(tmp_path, monkeypatch, data):
    monkeypatch.setattr(TUNING, "min_direct_read_bytes", 0)
    monkeypatch.setattr(grids, "_MAX_PARTITION_BYTES", data.draw(st.sampled_from([200, 1 << 20])))
    shape = data.draw(st.lists(st.integers(1, 11), min_size=1, max_size=3))
    rank = data.draw(st.integers(1, len(shape)))
    tile, stride = (data.draw(st.tuples(*[st.integers(1, 6)] * rank)) for _ in range(2))
    edge = data.draw(st.sampled_from(["drop", "pad", "keep"]))
    chunk = data.draw(st.none() | st.tuples(*(st.integers(1, size) for size in shape)))
    values = np.arange(1, np.prod(shape) + 1).reshape(shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunk, compression=chunk and "gzip")
    result = partition_inputs(tmp_path / "a.h5", tile=tile, stride=stride, edge=edge)
    sample_step = data.draw(st.sampled_from([1, 1, 2, 5]))
    for partition in result.partitions:
        read_samples(
            result,
            partition,
            partition.get_sample_indices()[partition.get_sample_indices() % sample_step == 0],
        )
    np.testing.assert_equal(
        result.column("x"), list(extract_reference_tiles(values, tile, stride, edge))[::sample_step]
    )


def test_uneven_edge_requires_edge_option(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": X})
    with pytest.raises(UsageError, match=r"--edge drop.*--edge pad.*--edge keep"):
        load_samples(path, tile="3")
    assert load_samples(path, tile="3", edge="drop").notes == {
        "left out the uneven edge of a tiled array": 1
    }
    assert load_samples(path, tile="2,1", stride="1").partitions[0].windows == (2, 1, 3, 3)


@pytest.mark.parametrize("chunks", [None, (1, 512, 1024)])
def test_small_label_chunks_do_not_enlarge_partitions(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (64, 1024, 1024), "f4", chunks=chunks)
        file.create_dataset("label", (64,), "i8", chunks=(64,))
    partitions = partition_inputs(tmp_path / "a.h5", sample="row").partitions
    assert {(len(partition), partition.rows_per_chunk) for partition in partitions} == {(1, 1)}


def test_only_dangling_unused_links_are_reported(tmp_path):
    write_hdf5(tmp_path / "other.h5", {"y": [1.0]})
    links = {name: h5py.ExternalLink(f"{name}.h5", "y") for name in ("other", "missing")}
    path = write_hdf5(tmp_path / "a.h5", {"x": X, **links})
    source = ArraySource(sample="row", features="x", left_out=dict.fromkeys(links, "unused."))
    (file,), log = list_input_files(source, path), BufferedLog()
    assert len(list(list_file_partitions(source.resolve_layout([file]), file, log))) == 1
    linked = {info.path for entry in log if isinstance(entry, LinkReport) for info in entry.files}
    assert linked == {str(tmp_path / "missing.h5")}


def test_rejection_log_receives_rejections_and_notes(tmp_path):
    contents = {f"{n}/{name}": n for n in range(5) for name in "xyz" if (n, name) != (3, "y")}
    source = ArraySource(sample="group", features="x,y")
    (file,), log = list_input_files(source, write_hdf5(tmp_path / "a.h5", contents)), RejectionLog()
    assert len(list(list_file_partitions(source.resolve_layout([file]), file, log))) == 4
    assert log.sample_counts.invalid == {"missing key": 1}
    assert log.sample_counts.notes == {"left out 'z'": 4}
