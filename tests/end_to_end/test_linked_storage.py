"""Linked, virtual and external sources are watched, and their samples are written once."""

import os
import shutil

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.cli.commands import verify
from tests.reference import convert, read_column, write_h5

pytestmark = pytest.mark.slow


def write_links(path, **values):
    """Like `write_h5`, but a value may be a link or a virtual layout."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in values.items():
            if isinstance(value, h5py.VirtualLayout):
                file.create_virtual_dataset(name, value)
            else:
                file[name] = value
    return path


def create_layout(source_name, source_size, *selections):
    """Concatenates slices of the array `x` of one file."""
    sizes = [len(range(source_size)[selection]) for selection in selections]
    layout, start = h5py.VirtualLayout((sum(sizes),), np.int64), 0
    for selection, size in zip(selections, sizes, strict=True):
        source = h5py.VirtualSource(source_name, "x", (source_size,))
        layout[start : start + size] = source[selection]
        start += size
    return layout


def write_master(path, kind):
    """Its `x` is four int64 values in the file `data` beside it."""
    if kind == "external storage":
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (4,), np.int64, external=[("data", 0, 32)])
        return path
    is_link = kind == "external link"
    return write_links(
        path, x=h5py.ExternalLink("data", "/x") if is_link else create_layout("data", 4, slice(4))
    )


def write_data(directory, kind, values):
    if kind == "external storage":
        np.array(values, np.int64).tofile(directory / "data")
    else:
        write_h5(directory / "data", x=np.array(values, np.int64))


KINDS = ["external link", "virtual dataset", "external storage"]


@pytest.mark.parametrize("kind", KINDS)
def test_changed_source_is_noticed(tmp_path, kind):
    master, output = write_master(tmp_path / "in/master.h5", kind), tmp_path / "out"
    write_data(master.parent, kind, [0, 1, 2, 3])
    manifest = convert(output, master, sample="row")
    assert convert(output, master, sample="row") == manifest
    write_data(master.parent, kind, [4, 5, 6, 7])
    with pytest.raises(sm.ShardmillError, match=r"in/data has changed.*--overwrite"):
        convert(output, master, sample="row")
    with pytest.raises(sm.ShardmillError, match=r"have changed.*\n  master\.h5"):
        convert(output, master, sample="row", append=True)
    with pytest.raises(sm.ShardmillError, match="other values"):
        verify.main([str(output), "--all"])
    convert(output, master, sample="row", overwrite=True)
    assert read_column(output, "x").tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("kind", KINDS)
def test_restored_source_is_appended(tmp_path, kind):
    for name in "ab":
        write_master(tmp_path / f"in/{name}/master.h5", kind)
    write_data(tmp_path / "in/a", kind, [0, 1, 2, 3])
    output = tmp_path / "out"
    keys = {"input": tmp_path / "in/*/*.h5", "sample": "row", "features": "x", "max_invalid": 4}
    assert convert(output, **keys).written == 4
    write_data(tmp_path / "in/b", kind, [4, 5, 6, 7])
    with pytest.raises(sm.ShardmillError, match=r"b/data has changed"):
        convert(output, **keys)
    with pytest.raises(sm.ShardmillError, match=r"b/data .* was missing"):
        verify.main([str(output), "--source"])
    assert convert(output, **keys, append=True).invalid == {}
    assert read_column(output, "x").tolist() == list(range(8))


def test_restored_source_of_an_omitted_feature_is_noticed(tmp_path):
    master = write_links(tmp_path / "master.h5", x=h5py.ExternalLink("data", "/x"), y=np.arange(4))
    assert list(convert(tmp_path / "out", master, sample="row").features) == ["y"]
    write_data(tmp_path, "external link", [0, 1, 2, 3])
    with pytest.raises(sm.ShardmillError, match="data has changed"):
        convert(tmp_path / "out", master, sample="row")


def test_source_that_changes_during_the_run_publishes_nothing(tmp_path):
    master = write_master(tmp_path / "in/master.h5", "external link")
    write_data(master.parent, "external link", [0, 1, 2, 3])
    write_h5(tmp_path / "update", x=np.arange(4, 8))
    update_path, data_path = str(tmp_path / "update"), str(tmp_path / "in/data")

    def replace_source(sample):
        if os.path.exists(update_path):
            os.replace(update_path, data_path)
            os.utime(data_path, (1, 1))
        return sample

    keys = {"sample": "row", "steps": [sm.Map(replace_source)]}
    with pytest.raises(sm.ShardmillError, match="data changed while it was being converted"):
        convert(tmp_path / "out", master, **keys)
    convert(tmp_path / "out", master, **keys)
    assert read_column(tmp_path / "out", "x").tolist() == [4, 5, 6, 7]


def test_equal_master_files_have_moved_only_if_their_sources_are_equal(tmp_path):
    keys = {"input": tmp_path / "in/*/*.h5", "sample": "row", "append": True}
    write_master(tmp_path / "in/a/master.h5", "external link")
    write_data(tmp_path / "in/a", "external link", [0, 1, 2, 3])
    convert(tmp_path / "out", **keys)
    (tmp_path / "in/a").rename(tmp_path / "in/b")
    assert convert(tmp_path / "out", **keys).written == 4
    shutil.move(tmp_path / "in/b", tmp_path / "in/c")
    write_data(tmp_path / "in/c", "external link", [4, 5, 6, 7])
    convert(tmp_path / "out", **keys)
    assert read_column(tmp_path / "out", "x").tolist() == list(range(8))


@pytest.mark.parametrize("kind", KINDS)
def test_two_master_files_over_one_source_stop_the_run(tmp_path, kind):
    for name in "ab":
        write_master(tmp_path / f"in/{name}.h5", kind)
    write_data(tmp_path / "in", kind, [0, 1, 2, 3])
    with pytest.raises(sm.ShardmillError, match=r"a\.h5 and b\.h5 read the same stored data"):
        convert(tmp_path / "out", tmp_path / "in/*.h5", sample="row", max_invalid="100%")


@pytest.mark.parametrize("first_name", [None, "master.h5", "data"])
def test_master_file_beside_its_source_stops_the_run(tmp_path, first_name):
    write_master(tmp_path / "in/master.h5", "virtual dataset")
    write_data(tmp_path / "in", "virtual dataset", [0, 1, 2, 3])
    if first_name:
        convert(tmp_path / "out", tmp_path / "in" / first_name, sample="row")
    with pytest.raises(sm.ShardmillError, match=r"master\.h5 and data read the same stored data"):
        convert(tmp_path / "out", tmp_path / "in", sample="row", append=True)


@pytest.mark.parametrize("first_name", ["master.h5", "data"])
def test_source_that_has_moved_is_not_appended_through_another_name(tmp_path, first_name):
    master = write_master(tmp_path / "in/master.h5", "external link")
    write_data(tmp_path / "in", "external link", [0, 1, 2, 3])
    convert(tmp_path / "out", tmp_path / "in" / first_name, sample="row")
    (tmp_path / "in/data").rename(tmp_path / "in/archived")
    master.unlink()
    write_links(tmp_path / "in/new.h5", x=h5py.ExternalLink("archived", "/x"))
    with pytest.raises(sm.ShardmillError, match=r"new\.h5.* read the same stored data"):
        convert(tmp_path / "out", tmp_path / "in/new.h5", sample="row", append=True)


def test_links_are_compared_across_the_file_ranges_of_a_large_file(tmp_path):
    write_h5(tmp_path / "data", x=[-1])
    links = {f"{index}/x": h5py.ExternalLink("data", "/x") for index in (0, 1001)}
    arrays = {f"{index}/x": [index] for index in range(1, 1001)}
    path = write_links(tmp_path / "a.h5", **links, **arrays)
    with pytest.raises(sm.ShardmillError, match=r"a\.h5:0 and a\.h5:1001 read the same"):
        convert(tmp_path / "out", path, sample="group", within="*", workers=2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (slice(0, 6), slice(6, 12)),
        (slice(0, 7), slice(6, 12)),
        (slice(0, 12, 2), slice(1, 12, 2)),
        (slice(1, 12, 2), slice(0, 12, 3)),
    ],
)
@pytest.mark.parametrize("file_count", [1, 2])
def test_virtual_mappings_must_not_overlap(tmp_path, first, second, file_count):
    write_h5(tmp_path / "in/data", x=np.arange(12))
    for index, selections in enumerate(
        [[first, second]] if file_count == 1 else [[first], [second]]
    ):
        write_links(tmp_path / f"in/{index}.h5", x=create_layout("data", 12, *selections))
    expected = [*range(12)[first], *range(12)[second]]
    if len(set(expected)) < len(expected):
        with pytest.raises(sm.ShardmillError, match=r"0\.h5.*data:x.*written twice"):
            convert(tmp_path / "out", tmp_path / "in/*.h5", sample="row")
    else:
        convert(tmp_path / "out", tmp_path / "in/*.h5", sample="row")
        assert read_column(tmp_path / "out", "x").tolist() == expected


@pytest.mark.parametrize(
    "keys",
    [{"sample": "dataset"}, {"sample": "group", "within": "*"}, {"sample": "row", "within": "*"}],
)
@pytest.mark.parametrize("target", ["a", "a/x"])
def test_hard_links_in_one_file_are_written_once(tmp_path, keys, target):
    path = write_h5(tmp_path / "a.h5", **{"a/x": [0, 1], "b/x": [2, 3]})
    with h5py.File(path, "r+") as file:
        file[target.replace("a", "c")] = file[target]
    convert(tmp_path / "out", path, **keys)
    (name,) = sm.open(tmp_path / "out").features.keys() & {"x", "data"}
    assert read_column(tmp_path / "out", name).ravel().tolist() == [0, 1, 2, 3]


def test_soft_links_to_all_arrays_of_another_group_stop_the_run(tmp_path):
    path = write_links(tmp_path / "a.h5", **{"a/x": [0, 1], "b/x": h5py.SoftLink("/a/x")})
    with pytest.raises(sm.ShardmillError, match=r"a\.h5:b and a\.h5:a read the same stored data"):
        convert(tmp_path / "out", path, sample="group", within="*", features="x")


@pytest.mark.parametrize("sample", ["group", "row"])
def test_arrays_that_distinct_samples_share_are_kept(tmp_path, sample):
    write_h5(tmp_path / "data", x=[6, 7])
    path = write_links(
        tmp_path / "a.h5",
        **{"a/x": [0, 1], "a/time": [10, 20], "b/x": [2, 3], "c/x": [4, 5]},
        **{"d/x": h5py.ExternalLink("data", "/x"), "d/time": h5py.SoftLink("/a/time")},
    )
    with h5py.File(path, "r+") as file:
        file["b/time"], file["c/time"] = file["a/time"], h5py.SoftLink("/a/time")
    convert(tmp_path / "out", path, sample=sample, within="*", features="x,time")
    assert read_column(tmp_path / "out", "x").ravel().tolist() == list(range(8))
    assert read_column(tmp_path / "out", "time").ravel().tolist() == [10, 20] * 4
