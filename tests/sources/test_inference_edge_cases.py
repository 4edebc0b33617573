"""Files for which a simple heuristic would infer the wrong layout."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import shardmill as sm
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError
from tests.reference import convert, read_column, write_h5
from tests.sources.harness import partition_inputs


def test_scalar_label_per_file_is_ambiguous_and_kept(tmp_path):
    for index in range(3):
        write_h5(tmp_path / f"{index}.h5", volume=np.zeros((2, 4, 4)), position=[0, 1], label=index)
    with pytest.raises(sm.UsageError, match="--sample file"):
        convert(tmp_path / "out", tmp_path / "*.h5")
    convert(tmp_path / "out", tmp_path / "*.h5", sample="row")
    assert read_column(tmp_path / "out", "label").tolist() == [0, 0, 1, 1, 2, 2]


def encode_jpeg(side, **options):
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


def test_only_image_directories_become_classes(tmp_path):
    for name in ("cat/1.jpg", "cat/2.jpg", "dog/1.JPG", "dog/2.jpg", "annotations/1.bin"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(b"?" if "bin" in name else encode_jpeg(8))
    summary = sm.convert(
        sm.Recipe(input=tmp_path / "in", output=tmp_path / "out", max_invalid=1, workers=1)
    )
    assert read_column(tmp_path / "out", "label").tolist() == [0, 0, 1, 1]
    assert "the classes of 'label' are 0 cat, 1 dog" in str(summary)
    (tmp_path / "in/banner.jpg").write_bytes(encode_jpeg(8))
    with pytest.raises(sm.UsageError, match="which directories are classes"):
        convert(tmp_path / "other", tmp_path / "in", max_invalid=1)


def test_truncated_jpeg_with_thumbnail_is_rejected(tmp_path):
    data = encode_jpeg(64, exif=b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + encode_jpeg(8))
    (tmp_path / "whole.jpg").write_bytes(data)
    (tmp_path / "cut.jpg").write_bytes(data[:-500])
    manifest = convert(tmp_path / "out", tmp_path / "*.jpg", max_invalid=1)
    assert (manifest.written, manifest.invalid) == (1, {"corrupt data": 1})


def test_null_references_are_not_features(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", x=np.eye(2)), "r+") as file:
        file.create_dataset("references", (3,), h5py.ref_dtype)
    assert list(convert(tmp_path / "out", tmp_path / "a.h5", sample="file").features) == ["x"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"hdf5/*{part}*" for part in ("compound", "matlab", "netcdf", "quad", "vlen_r")),
        *("numpy/fortran*", "numpy/rl*", "renders/0.hdf5"),
    ],
)
def test_every_offered_choice_gives_one_schema(samples, name):
    (path,) = samples.glob(name)
    with pytest.raises(AmbiguousLayoutError) as caught:
        partition_inputs(path)
    for settings, _ in caught.value.choices:
        result = partition_inputs(path, **settings)
        fields = [partition.fields for partition in result.partitions]
        signatures = {
            tuple((n, f.dtype, len(f.shape)) for n, f in schema.items()) for schema in fields
        }
        assert (len(signatures), result.rejected) == (1, {}), settings


def test_scalar_beside_tiles_is_noted_and_selectable(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=np.eye(4), count=3)
    assert "Name it in --features" in "".join(partition_inputs(path, tile="2,2").notes)
    assert "count" in partition_inputs(path, tile="2,2", features="x,count").partitions[0].fields


def test_tfrecord_input_error_suggests_reshard(samples):
    paths = sorted(samples.glob("tfrecord/*"))
    with pytest.raises(sm.ShardmillError) as caught:
        partition_inputs(paths)
    assert str(caught.value).count("a TFRecord file. Convert those apart") == len(paths)
