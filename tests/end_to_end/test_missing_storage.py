"""HDF5 storage that is missing, short or in other files never becomes fill values."""

import resource
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import shardmill

pytestmark = pytest.mark.slow

X = np.arange(1, 13).reshape(4, 3)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(path, **contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(contents)


def convert(path, sample="row", **options):
    recipe = shardmill.Recipe(input=path, output="out", sample=sample)
    shardmill.convert(recipe, workers=1, progress=False, **options)
    return shardmill.open("out")


def read_column(dataset, name="x"):
    return np.array([sample[name] for sample in dataset])


def assert_fails(path, message, **options):
    with pytest.raises(shardmill.ShardmillError, match=message):
        convert(path, **options)
    assert not Path("out/manifest.json").exists()


def write_virtual(path, file_names, row_count=None, selection=...):
    layout = h5py.VirtualLayout((row_count or 4 * len(file_names), 3), X.dtype)
    for index, file_name in enumerate(file_names):
        layout[4 * index : 4 * index + 4] = h5py.VirtualSource(file_name, "x", X.shape)[selection]
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def write_unlimited(path, mappings):
    """Each mapping is a file name, a dataset name, and the start, stride and block of its rows."""
    settings = h5p.create(h5p.DATASET_CREATE)
    for file_name, name, start, stride, block in mappings:
        target = h5s.create_simple((0, 3), (h5s.UNLIMITED, 3))
        target.select_hyperslab((start, 0), (h5s.UNLIMITED, 1), (stride, 1), (block, 3))
        source = h5s.create_simple((block, 3), (h5s.UNLIMITED, 3))
        if "%b" not in file_name + name:
            source.select_hyperslab((0, 0), (1, 1), (1, 1), (h5s.UNLIMITED, 3))
        settings.set_virtual(target, file_name.encode(), name.encode(), source)
    with h5py.File(path, "w") as file:
        space = h5s.create_simple((0, 3), (h5s.UNLIMITED, 3))
        h5d.create(file.id, b"x", h5t.NATIVE_INT64, space, dcpl=settings)


@pytest.mark.parametrize("selection", [..., np.s_[0:4]])
def test_short_virtual_source_is_invalid(selection):
    write_file("0.h5", x=X)
    write_file("1.h5", x=X[:2])
    write_virtual("all.h5", ["0.h5", "1.h5"], selection=selection)
    assert_fails("all.h5", r"1\.h5.*the mapping needs")


def test_missing_virtual_source_is_invalid_when_datasets_are_samples():
    write_virtual("all.h5", ["missing.h5"])
    with h5py.File("all.h5", "a") as file:
        file["y"] = X
    assert_fails("all.h5", r"missing\.h5", sample="dataset")


@pytest.mark.parametrize("decoy", ["data/part.h5", "run2/part.h5"])
def test_virtual_source_under_another_relative_path_is_invalid(decoy):
    write_file(decoy, x=X)
    write_virtual("data/all.h5", ["run2/part.h5"])
    assert_fails("data/all.h5", r"run2/part\.h5")


def test_unmapped_region_is_invalid():
    write_file("0.h5", x=X)
    write_virtual("all.h5", ["0.h5"], row_count=6)
    assert_fails("all.h5", r"no source for index \(4, 0\)")


def test_gaps_between_detector_modules_read_as_the_declared_fill_value():
    write_file("0.h5", x=X)
    layout = h5py.VirtualLayout((4, 4), X.dtype)
    layout[:, 1:] = h5py.VirtualSource("0.h5", "x", X.shape)
    with h5py.File("all.h5", "w") as file:
        expected = file.create_virtual_dataset("x", layout, fillvalue=-1)[()]
    dataset = convert("all.h5")

    np.testing.assert_array_equal(read_column(dataset), expected)
    assert any("unmapped gaps" in note for note in dataset.manifest.notes)


def test_restored_virtual_source_is_read():
    write_virtual("all.h5", ["0.h5"])
    assert_fails("all.h5", r"0\.h5")
    write_file("0.h5", x=X)
    shutil.rmtree("out")
    np.testing.assert_array_equal(read_column(convert("all.h5")), X)


def test_virtual_dataset_that_is_its_own_source_is_invalid():
    write_virtual("a.h5", ["./b.h5"])
    write_virtual("b.h5", ["./a.h5"])
    assert_fails("a.h5", "its own source")


@pytest.mark.parametrize("in_one_file", [False, True])
@pytest.mark.parametrize("blocks", [(0, 1, 2), (0, 1, 11), (1, 2), ()])
def test_numbered_series_is_read_unless_it_has_a_hole(blocks, in_one_file):
    write_file("parts.h5", **{f"x{block}": X + block for block in blocks})
    for block in blocks:
        write_file(f"part{block}.h5", x=X + block)
    names = ("parts.h5", "x%b") if in_one_file else ("part%b.h5", "x")
    write_unlimited("all.h5", [(*names, 0, 4, 4)])
    if blocks == (0, 1, 2):
        with h5py.File("all.h5") as file:
            np.testing.assert_array_equal(read_column(convert("all.h5")), file["x"][()])
    else:
        assert_fails("all.h5", r"there is no '(x|part)[02]")


@pytest.mark.parametrize("odd_row_count", [4, 3, 2])
def test_interleaved_unlimited_sources_are_read_unless_one_is_short(odd_row_count):
    write_file("even.h5", x=X)
    write_file("odd.h5", x=-X[:odd_row_count])
    write_unlimited("all.h5", [("even.h5", "x", 0, 2, 1), ("odd.h5", "x", 1, 2, 1)])
    if odd_row_count == 2:
        assert_fails("all.h5", r"no source for index \(5, 0\)")
    else:
        with h5py.File("all.h5") as file:
            np.testing.assert_array_equal(read_column(convert("all.h5")), file["x"][()])


@pytest.mark.parametrize("dtype", ["<i8", ">i2"])
def test_external_storage_is_read_across_segments(dtype):
    data = X.astype(dtype).tobytes()
    Path("data").mkdir()
    Path("data/first").write_bytes(b"header" + data[:7])
    Path("data/second").write_bytes(data[7:])
    Path("first").write_bytes(bytes(1000))
    segments = [("first", 6, 7), ("second", 0, h5py.h5f.UNLIMITED)]
    with h5py.File("data/a.h5", "w") as file:
        file.create_dataset("x", X.shape, dtype, external=segments)
    np.testing.assert_array_equal(read_column(convert("data/a.h5")), X)


@pytest.mark.parametrize("is_virtual", [False, True])
@pytest.mark.parametrize("size", [None, 0, X.nbytes + 7])
def test_short_or_missing_external_storage_is_invalid(size, is_virtual):
    if size is not None:
        Path("raw").write_bytes(bytes(size))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, external=[("raw", 8, X.nbytes)])
    write_virtual("virtual.h5", ["a.h5"])
    assert_fails("virtual.h5" if is_virtual else "a.h5", "'raw'")


@pytest.mark.parametrize("decoy", ["data/data.h5", "run2/data.h5"])
def test_external_link_does_not_resolve_to_an_unrelated_file(decoy):
    write_file(decoy, x=X)
    write_file("data/a.h5", x=h5py.ExternalLink("run2/data.h5", "x"), y=X)
    assert_fails("data/a.h5", "does not exist", features="x,y")


@pytest.mark.parametrize("is_virtual", [False, True])
@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("directories", [["real"], ["real", "view"], ["real", "view", "original"]])
def test_file_names_resolve_as_in_h5py(tmp_path, directories, is_absolute, is_virtual):
    Path("view").mkdir()
    for index, directory in enumerate(directories):
        write_file(f"{directory}/data.h5", x=X + index)
    name = str(tmp_path / "original/data.h5") if is_absolute else "data.h5"
    if is_virtual:
        write_virtual("real/a.h5", [name])
    else:
        write_file("real/a.h5", x=h5py.ExternalLink(name, "x"))
    Path("view/a.h5").symlink_to("../real/a.h5")
    with h5py.File("view/a.h5") as file:
        expected = file["x"][()]
    np.testing.assert_array_equal(read_column(convert("view/a.h5")), expected)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_unallocated_storage_reads_as_fill_value_and_is_counted(options):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10, 3), "i8", chunks=(2, 3), fillvalue=7, **options)[:4] = X
        file.create_dataset("unwritten", (10,), "i8", fillvalue=5)
        file.create_dataset("complete", data=np.arange(10), chunks=(3,), **options)
        expected = file["x"][()]
    dataset = convert("a.h5")
    np.testing.assert_array_equal(read_column(dataset), expected)
    np.testing.assert_array_equal(read_column(dataset, "unwritten"), [5] * 10)
    notes = {text: count for text, count in dataset.manifest.notes.items() if "fill value" in text}
    assert {text.split("'")[1]: count for text, count in notes.items()} == {"x": 3, "unwritten": 1}


@pytest.mark.parametrize("is_virtual", [False, True])
@pytest.mark.parametrize("file_options", [{}, {"libver": "latest", "userblock_size": 512}])
@pytest.mark.parametrize("options", [{}, {"chunks": (1, 3)}, {"compression": "gzip"}])
def test_truncated_file_is_invalid(options, file_options, is_virtual):
    with h5py.File("a.h5", "w", **file_options) as file:
        file.create_dataset("x", data=X, **options)
    Path("a.h5").write_bytes(Path("a.h5").read_bytes()[:-8])
    write_virtual("virtual.h5", ["a.h5"])
    assert_fails("virtual.h5" if is_virtual else "a.h5", "truncated")


@pytest.fixture
def descriptor_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("descriptor_limit")
@pytest.mark.parametrize("layout", ["virtual", "dataset", "file"])
def test_more_linked_files_than_descriptors_are_read(layout):
    names = [f"part{index}.h5" for index in range(1100)]
    for index, name in enumerate(names):
        write_file(name, x=X + index)
    if layout == "virtual":
        write_virtual("all.h5", names)
        values = read_column(convert("all.h5"))
    else:
        write_file("all.h5", **{name[:-3]: h5py.ExternalLink(name, "x") for name in names})
        dataset = convert("all.h5", sample=layout)
        if layout == "dataset":
            values = read_column(dataset, "data")
        else:
            (sample,) = dataset
            values = np.array([sample[name[:-3]] for name in names])
    expected = np.concatenate([X + index for index in range(len(names))])
    np.testing.assert_array_equal(values.reshape(-1, 3), expected)
