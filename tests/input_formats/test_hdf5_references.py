"""The `StorageReference`s and linked files that an HDF5 `ArrayTree` reports."""

import os
from contextlib import closing

import h5py
import numpy as np

from shardmill import storage
from shardmill.input_formats import open_array_tree
from tests.sources.harness import write_hdf5

X = np.arange(12).reshape(4, 3)


def open_file(path):
    return closing(open_array_tree(storage.stat_file(str(path))))


def list_references(tree, path):
    references = tree.get_node(path).references
    return [(os.path.basename(item.file.path), item.path, item.bounds) for item in references]


def list_linked_files(tree):
    return {os.path.basename(info.path): info.exists for info in tree.get_linked_files()}


def test_only_aliased_arrays_have_references(tmp_path):
    write_hdf5(tmp_path / "c.h5", {"g/x": X})
    write_hdf5(tmp_path / "b.h5", {"next": h5py.ExternalLink("c.h5", "/g")})
    links = {
        "soft": h5py.SoftLink("/plain"),
        "external": h5py.ExternalLink("b.h5", "/next"),
        "dangling": h5py.ExternalLink("missing.h5", "/x"),
    }
    path = write_hdf5(tmp_path / "a.h5", {"plain/x": X, "shared/x": X, "x": X} | links)
    with h5py.File(path, "a") as file:
        file["shared_again"], file["x_again"] = file["shared"], file["x"]
        expected_address = h5py.h5o.get_info(file["shared/x"].id).addr
    with open_file(path) as tree:
        assert list_references(tree, "plain/x") == []
        assert list_references(tree, "soft/x") == [("a.h5", "plain/x", None)]
        assert list_references(tree, "x_again") == [("a.h5", "x_again", None)]
        for name in ("shared/x", "shared_again/x"):
            assert tree.get_node(name).references[0].address == expected_address
        assert list_linked_files(tree) == {}
        assert list_references(tree, "external/x") == [("c.h5", "g/x", None)]
        assert tree.create_address_lookup("dangling", ["x"]) is None
        assert list_linked_files(tree) == {"b.h5": True, "c.h5": True, "missing.h5": False}


def test_nested_virtual_datasets_resolve_to_real_storage(tmp_path):
    write_hdf5(tmp_path / "first.h5", {"x": X})
    (tmp_path / "raw").write_bytes(bytes(16) + X.tobytes())
    with h5py.File(tmp_path / "second.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, external=[("raw", 16, X.nbytes)])
    inner, outer = h5py.VirtualLayout((6, 3), X.dtype), h5py.VirtualLayout((2, 3), X.dtype)
    inner[:2] = h5py.VirtualSource("first.h5", "x", X.shape)[::2]
    inner[2:] = h5py.VirtualSource("second.h5", "x", X.shape)
    outer[:] = h5py.VirtualSource(".", "inner", (6, 3))[1:3]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("inner", inner)
        file.create_virtual_dataset("outer", outer)
    for _ in range(2):  # The second time, the layout is cached.
        with open_file(tmp_path / "a.h5") as tree:
            assert list_references(tree, "outer") == [
                ("first.h5", "x", ((2, 3, 2), (0, 3, 1))),
                ("raw", "", ((16, 40, 1),)),
            ]
            assert list_linked_files(tree) == {
                "first.h5": True,
                "second.h5": True,
                "raw": True,
            }
            assert list_references(tree, "inner") == [
                ("first.h5", "x", ((0, 3, 2), (0, 3, 1))),
                ("raw", "", ((16, 112, 1),)),
            ]


def test_group_cache_excludes_aliased_groups_and_arrays(tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5", {f"{name}/x": X for name in ["a", "b", "c", "d", "e", "f/g"]}
    )
    with h5py.File(path, "a") as file:
        file["group_alias"], file["array_alias"] = file["d"], file["e/x"]
        file["parent_alias"] = file["f"]
    with open_file(path) as tree:
        get_addresses = tree.create_address_lookup("a", ["x"])
        is_match = [get_addresses(name) is not None for name in ["b", "c", "d", "e", "f/g"]]
        assert is_match == [True, True, False, False, False]
        assert tree.create_address_lookup("e", ["x"]) is None


def test_object_reference_resolves_to_the_path_of_its_target(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"g/x": X}), "a") as file:
        file.create_dataset("index", data=[file["g/x"].ref], dtype=h5py.ref_dtype)
    with open_file(tmp_path / "a.h5") as tree:
        assert list_references(tree, "index/0") == [("a.h5", "g/x", None)]
