"""Archives as directories, through the public interface."""

import io
import os
import subprocess
import sys
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
import zarr
from isal import igzip
from PIL import Image

import shardmill
from shardmill import storage
from shardmill.cli.commands import inspect, verify
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.storage import archive_index
from tests.input_formats.reading import assert_equal, convert_samples
from tests.reference import convert

SUFFIXES = ["tar", "tar.gz", "zip"]


def write_archive(path, members):
    """A member is bytes, or the target of a symbolic link."""
    items = members.items() if isinstance(members, dict) else members
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in items:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in items:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def encode_file(write):
    write(file := io.BytesIO())
    return file.getvalue()


def encode_npy(values):
    return encode_file(lambda file: np.save(file, values))


def encode_png(value):
    return encode_file(lambda file: Image.new("L", (1, 1), value).save(file, "PNG"))


def encode_hdf5(**nodes):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.update(nodes)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("glob", ["a.{}", "a.{}/**/*.png", "*.{}", "*.{}/*/*.png", ""])
def test_class_directories_in_an_archive(tmp_path, suffix, glob):
    images = {"./dog/10.png": encode_png(3), "dog/9.png": encode_png(2), "cat/1.png": encode_png(1)}
    write_archive(tmp_path / f"a.{suffix}", images | {"README": b"", "__MACOSX/._1.png": b""})
    columns = convert_samples(tmp_path / glob.format(suffix), decode=True)
    assert np.ravel(columns["image"]).tolist() == [1, 2, 3]
    assert columns["label"] == [0, 1, 1]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_large_members_of_other_formats(tmp_path, suffix):
    values = np.random.default_rng(0).random((5, 30_000))
    members = {"a.h5": encode_hdf5(x=values), "a.npy": encode_npy(values), "t.csv": b"x\n7\n"}
    path = write_archive(tmp_path / f"a.{suffix}", members)
    features = {"x": "x", "y": {"file": "{stem}.npy"}}
    columns = convert_samples(path / "*.h5", sample="row", features=features)
    assert_equal([columns["x"], columns["y"]], [values, values])
    assert convert_samples(path / "t.csv") == {"x": [7]}


def test_zarr_store_in_an_archive(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(4), chunks=(2,))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a.zarr", "a.zarr")
    assert convert_samples(tmp_path / "a.tar", sample="row") == {"data": [0, 1, 2, 3]}


def test_members_with_one_stem_make_one_sample(tmp_path):
    members = {"1.png": encode_png(1), "1.cls": b"3\n", "1.json": b'{"a": 1}\n'}
    write_archive(tmp_path / "a.tar", members)
    label, metadata = {"file": "{key}.cls", "read_as": "number"}, {"file": "{key}.json"}
    features = {"image": {}, "label": label, "metadata": metadata}
    columns = convert_samples(tmp_path / "*.tar", pattern="{key}.png", features=features)
    assert columns == {"image": [members["1.png"]], "label": [3], "metadata": [members["1.json"]]}


def test_archive_beside_its_unpacked_copy_is_not_entered(tmp_path):
    (tmp_path / "1.png").write_bytes(encode_png(1))
    write_archive(tmp_path / "a.zip", {"1.png": encode_png(1)})
    with pytest.raises(ShardmillError, match="archive beside other inputs"):
        convert_samples(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_archive_never_lists_fewer_members(tmp_path, suffix):
    content = write_archive(tmp_path / f"a.{suffix}", {"1": b"a", "2": b"b"}).read_bytes()
    sizes = range(0, 2048 + 1, 256) if suffix == "tar" else range(0, len(content), 7)
    for size in sizes:
        (path := tmp_path / f"{size}.{suffix}").write_bytes(content[:size])
        with pytest.raises(Invalid, match="truncated or damaged"):
            list(storage.match_glob(f"{path}/*"))


@pytest.mark.parametrize("keys", [{}, {"pattern": "{key}.png"}])
def test_damaged_archive_among_others_is_one_invalid_sample(tmp_path, keys):
    for name in "ab":
        path = write_archive(tmp_path / f"{name}.tar", {f"{n}.png": encode_png(n) for n in (1, 2)})
    path.write_bytes(path.read_bytes()[:1024] + b"damaged".ljust(9216, b"\0"))
    manifest = convert(tmp_path / "out", f"{tmp_path}/*.tar/*.png", max_invalid=1, **keys)
    assert (manifest.written, manifest.invalid) == (2, {"corrupt data": 1})
    with pytest.raises(ShardmillError, match=r"b\.tar: .* no member at byte 1,024"):
        convert_samples(path)


def test_zip_member_with_wrong_checksum_is_invalid(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for value in (b"good", b"bad!"):
            archive.writestr(f"{value[0]}.npy", encode_npy(np.frombuffer(value, np.uint8)))
    path.write_bytes(path.read_bytes().replace(b"bad!", b"bad?"))
    manifest = convert(tmp_path / "out", str(path), sample="file", max_invalid=1)
    assert (manifest.written, manifest.invalid) == (1, {"corrupt data": 1})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../1.npy": b""}, "not a path inside it"),
        ([("1.npy", b""), ("./1.npy", b"")], "several members named"),
        ({"1.npy": "../outside.npy"}, "link to nothing"),
        ({"1.npy": "1.npy/../2.npy", "2.npy": "1.npy"}, "link to nothing"),
        ({"b.tar": b""}, "archive in an archive"),
        ({"1.h5": encode_hdf5(data=h5py.ExternalLink("../outside.h5", "x"))}, "outside.h5"),
    ],
)
def test_archive_cannot_point_outside_itself(tmp_path, members, message):
    np.save(tmp_path / "outside.npy", 1)
    (tmp_path / "outside.h5").write_bytes(encode_hdf5(x=1))
    with pytest.raises(ShardmillError, match=message):
        convert_samples(write_archive(tmp_path / "a.tar", members), sample="file")


def test_link_to_a_member_is_another_name(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"1.npy": encode_npy(1), "2.npy": "1.npy"})
    assert convert_samples(path, sample="file") == {"data": [1]}


def test_output_inside_an_archive_is_refused(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"1.png": encode_png(1)})
    with pytest.raises(ShardmillError, match="read-only"):
        convert(path / "out", str(path))


def test_limits(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("1.npy", b"")
        archive.infolist()[0].file_size = 2**30 + 1
    with pytest.raises(ShardmillError, match="expand beyond the limit"):
        convert_samples(tmp_path / "a.zip")
    monkeypatch.setattr(archive_index, "MAX_MEMBERS", 1)
    with pytest.raises(ShardmillError, match="more than 1 members"):
        convert_samples(write_archive(tmp_path / "a.tar", {"1": b"", "2": b""}))


def test_append_adds_the_new_members(tmp_path):
    members = {f"{n}.npy": encode_npy(n) for n in range(3)}
    path = write_archive(tmp_path / "a.tar.gz", list(members.items())[1:])
    convert(tmp_path / "out", str(path), sample="file")
    write_archive(path, members)
    convert(tmp_path / "out", str(path), sample="file", append=True)
    dataset = shardmill.open(tmp_path / "out")
    assert [dataset[index]["data"] for index in range(len(dataset))] == [1, 2, 0]
    assert verify.main([str(tmp_path / "out"), "--source"]) == 0


def test_compressed_archive_is_inflated_once(tmp_path, monkeypatch):
    members = {
        f"{n}.npy": encode_npy(np.random.default_rng(n).random(9000)) for n in range(9, 0, -1)
    }
    path, streams, open_gzip = write_archive(tmp_path / "a.tar.gz", members), [], igzip.open
    monkeypatch.setattr(igzip, "open", lambda file: streams.append(file) or open_gzip(file))
    manifest = convert(tmp_path / "out", str(path), sample="file", normalize="data")
    assert (manifest.written, len(streams)) == (9, 1)


@pytest.mark.slow
def test_workers_leave_no_temporary_file(tmp_path):
    members = {f"{n}.npy": encode_npy(np.random.default_rng(n).random(9000)) for n in range(40)}
    path = write_archive(tmp_path / "a.tar.gz", members)
    (temporary := tmp_path / "temporary").mkdir()
    flags = ["--input", path, "--sample", "file", "--workers", "2", "--output", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    subprocess.run(
        [sys.executable, "-m", "shardmill", "convert", *flags], env=environment, check=True
    )
    assert len(shardmill.open(tmp_path / "out")) == 40
    assert [path for path in temporary.rglob("*") if path.is_file()] == []


def test_public_file(samples, capsys):
    path = samples / "tar/lhotse_shar_features.tar"
    features = {"features": {}, "metadata": {"file": "{key}.json"}}
    columns = convert_samples(path, sample="file", pattern="{key}.npy", features=features)
    with tarfile.open(path) as archive:
        contents = [archive.extractfile(name).read() for name in sorted(archive.getnames())]
    assert sorted(value.item() for value in columns["metadata"]) == sorted(contents[::2])
    expected = {np.load(io.BytesIO(content)).tobytes() for content in contents[1::2]}
    assert {value.tobytes() for value in columns["features"]} == expected
    assert inspect.main([str(path)]) == 0
    assert "24a97854-afcd-492f-85b7-0870994e9829.json" in capsys.readouterr().out
