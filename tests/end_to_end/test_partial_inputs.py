"""All of a file and all of a glob is read, or the conversion fails."""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import shardmill

pytestmark = pytest.mark.slow

X = np.arange(1, 13).reshape(4, 3)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(path, sample="row", **options):
    recipe = shardmill.Recipe(input=path, output="out", sample=sample)
    shardmill.convert(recipe, workers=1, progress=False, **options)
    return shardmill.open("out")


def read_column(dataset, name):
    return np.array([sample[name] for sample in dataset])


def assert_fails(path, message, **options):
    with pytest.raises((shardmill.ShardmillError, OSError), match=message):
        convert(path, **options)
    assert not Path("out/manifest.json").exists()


def encode_npy(*arrays):
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array)
    return buffer.getvalue()


def encode_npz(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def encode_hdf5(**file_options):
    with h5py.File("encoded.h5", "w", **file_options) as file:
        file["x"] = X
    return Path("encoded.h5").read_bytes()


@pytest.mark.parametrize(
    "arrays", [[X, X[:0], np.asfortranarray(-X), X[:1]], [X[:0], X], [np.int64(1), np.int64(2)]]
)
def test_repeated_np_save_gives_all_rows(arrays):
    Path("a.npy").write_bytes(encode_npy(*arrays))
    expected = np.concatenate([np.atleast_1d(array) for array in arrays])
    np.testing.assert_array_equal(read_column(convert("a.npy"), "data"), expected)


NPY = encode_npy(X)
NPZ = encode_npz(("x.npy", NPY))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(encode_npy(X, X.astype("f4")), "several arrays", id="dtypes"),
        pytest.param(encode_npy(X, X.T), "several arrays", id="row_shapes"),
        pytest.param(encode_npy(X, X)[:-1], "cut short", id="truncated_array"),
        pytest.param(NPY + NPY[:20], "header", id="truncated_header"),
        pytest.param(NPY + X.tobytes(), "96 bytes after", id="appended_rows"),
        pytest.param(NPY + NPY + bytes(8), "8 bytes after", id="trailing_bytes"),
        pytest.param(encode_npz(("x.npy", NPY + NPY)), "bytes after", id="long_member"),
        pytest.param(NPZ + NPZ, "several", id="two_archives"),
        pytest.param(NPZ + NPY, "trailing bytes", id="archive_and_array"),
        pytest.param(encode_npz(("x.npy", NPY), ("x/y.npy", NPY)), "several members", id="group"),
        pytest.param(encode_npz(("x.npy", NPY), ("y.bin", b"1")), r"y\.bin", id="other_member"),
    ],
)
def test_numpy_file_with_unread_data_is_invalid(data, message):
    Path("a.npy").write_bytes(data)
    assert_fails("a.npy", message)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_duplicate_member_name_is_invalid():
    Path("a.npz").write_bytes(encode_npz(("x.npy", NPY), ("x.npy", NPY), ("y.npy", NPY)))
    assert_fails("a.npz", "several members named 'x'")


def test_member_without_extension_is_read_and_text_member_is_reported():
    members = [("x.npy", NPY), ("y", encode_npy(-X)), ("README.txt", b"text"), ("empty/", b"")]
    Path("a.npz").write_bytes(encode_npz(*members))
    dataset = convert("a.npz")
    with np.load("a.npz") as archive:
        np.testing.assert_array_equal(read_column(dataset, "y"), archive["y"])
    assert any("README.txt" in note for note in dataset.manifest.notes)


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_concatenated_hdf5_files_are_invalid(file_options):
    Path("a.h5").write_bytes(encode_hdf5(**file_options) * 2)
    assert_fails("a.h5", "concatenated")


def test_padded_hdf5_file_is_read():
    Path("a.h5").write_bytes(encode_hdf5() + bytes(4096))
    np.testing.assert_array_equal(read_column(convert("a.h5"), "x"), X)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    ("name", "options", "first_member"),
    [
        ("a%d.h5", {"driver": "family", "memb_size": 4096}, "a0.h5"),
        ("a", {"driver": "split"}, "a-m.h5"),
    ],
)
def test_first_member_of_a_multi_file_hdf5_is_invalid(name, options, first_member, libver):
    with h5py.File(name, "w", libver=libver, **options) as file:
        file["x"] = np.ones((1000, 3))
    assert_fails(first_member, "cannot be read")


def test_matlab_sparse_matrix_is_not_read_as_its_parts():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"] = X
        file.update({"s/data": np.ones(4), "s/ir": np.arange(4), "s/jc": np.array([0, 1, 2, 4])})
        file["s"].attrs.update({"MATLAB_class": np.bytes_("double"), "MATLAB_sparse": np.uint64(4)})
    rows = read_column(convert("a.mat", features="s"), "s")
    np.testing.assert_array_equal(rows, np.eye(3)[[0, 1, 2, 2]])


def write_runs(directory, *names):
    for index, name in enumerate(names):
        Path(directory, name).mkdir(parents=True)
        np.save(Path(directory, name, "x.npy"), X + index)


@pytest.mark.parametrize("target", ["unmounted", "run2"])
@pytest.mark.parametrize("glob", ["data", "data/*/x.npy", "data/**/*.npy", "data/{run1,run2}/*"])
def test_dangling_or_looping_directory_link_is_an_error(glob, target):
    write_runs("data", "run1")
    Path("data/run2").symlink_to(target)
    assert_fails(glob, "run2", max_invalid=1)


def test_dangling_link_in_the_fixed_part_of_a_glob_fails_an_append():
    write_runs("disk", "run1")
    Path("data").symlink_to("disk")
    convert("data/run1/*.npy")
    Path("disk").rename("unmounted")
    with pytest.raises((shardmill.ShardmillError, OSError), match="link to 'disk'"):
        convert("data/run1/*.npy", append=True)


def test_links_and_directories_off_the_path_of_a_glob_are_ignored():
    write_runs("data", "run1", "lost+found")
    Path("data/latest").symlink_to("unmounted")
    Path("data/run1/log").symlink_to("unmounted")
    np.testing.assert_array_equal(read_column(convert("data/[r]*/*.npy"), "data"), X)


# The first conversion imports all modules, which the unprivileged user may not be able to read.
CONVERT_UNPRIVILEGED = """
import os, shardmill
def convert(glob, output):
    recipe = shardmill.Recipe(input=glob, output=output, sample="row", max_invalid=1)
    shardmill.convert(recipe, workers=1, progress=False)
convert("data/run1/x.npy", "first")
if os.getuid() == 0:
    os.setuid(65534)
os.mkdir("data/lost+found", 0)
convert("data/*/x.npy", "second")
print(len(shardmill.open("second")))
os.mkdir("data/run2")
open("data/run2/x.npy", "w").close()
for mode in (0o000, 0o444):
    os.chmod("data/run2", mode)
    try:
        convert("data/*/x.npy", "third")
    except (shardmill.ShardmillError, OSError) as error:
        print(error)
"""


def test_directory_without_permission_is_an_error_except_lost_and_found():
    with tempfile.TemporaryDirectory() as directory:  # Only its owner can enter `tmp_path`.
        write_runs(directory, "data/run1")
        os.chmod(directory, 0o777)
        os.chmod(Path(directory, "data"), 0o777)
        command = [sys.executable, "-c", CONVERT_UNPRIVILEGED]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    record_count, *errors = result.stdout.splitlines()
    assert record_count == "4"
    assert ["Permission denied" in error and "run2" in error for error in errors] == [True, True]
