"""Directory inputs and ranged reads of the optional formats, in both object stores."""

import numpy as np
import pytest
import tifffile
import zarr

from shardmill import storage
from shardmill.storage.objects import ObjectStore
from tests.input_formats.reading import assert_equal, convert_samples, create_values, open_tree
from tests.input_formats.test_dicom import VOLUME, write_series

pytestmark = pytest.mark.slow


def upload_directory(directory, url):
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        storage.write_bytes(f"{url}/{path.relative_to(directory)}", path.read_bytes())


@pytest.mark.parametrize("glob", ["", "/*.zarr"])
def test_zarr_stores_are_inputs(bucket, tmp_path, glob):
    values = create_values((6, 5))
    for name, options in {"a": {"zarr_format": 2}, "b": {"shards": (4, 5)}}.items():
        zarr.create_array(tmp_path / f"{name}.zarr", data=values, chunks=(2, 5), **options)
    upload_directory(tmp_path, f"{bucket}/in")
    assert_equal(convert_samples(f"{bucket}/in{glob}", sample="row")["data"], [*values, *values])


def test_dicom_series_is_one_input(bucket, tmp_path):
    upload_directory(write_series(tmp_path / "scan"), f"{bucket}/in/scan")
    assert_equal(
        convert_samples(f"{bucket}/in", sample="directory", decode=False)["image"], [VOLUME]
    )


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_region_fetches_only_its_chunks(bucket, tmp_path, monkeypatch, name):
    values = np.random.default_rng(0).integers(0, 1 << 16, (1024, 1024), np.uint16)
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, values, tile=(128, 128), compression="zlib")
    else:
        zarr.create_array(tmp_path / name, data=values, chunks=(128, 128), shards=(1024, 1024))
    upload_directory(tmp_path, bucket)
    sizes, read_range = [], ObjectStore._read_range

    def record_size(*arguments):
        data, version = read_range(*arguments)
        sizes.append(len(data))
        return data, version

    monkeypatch.setattr(ObjectStore, "_read_range", record_size)
    with open_tree(f"{bucket}/{name}") as tree:
        region = (slice(512, 600), slice(0, 200))
        assert_equal(tree.get_node("").read_region(region), values[region])
    assert 0 < sum(sizes) < values.nbytes / 10
