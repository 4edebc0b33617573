"""Small files that declare huge sizes are rejected before any allocation."""

import resource
import struct
import zlib

import h5py
import numpy as np
import psutil
import pytest

import shardmill as sm
from tests.beam_pipelines.reference import length_field, run
from tests.reference import convert

pytestmark = pytest.mark.slow

ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.fixture(autouse=True)
def limit_address_space():
    """Caps the address space, so that allocating a gigabyte fails even if it is never written."""
    import shardmill.transforms.convert  # noqa: F401 (Beam's libraries take address space too.)

    old_limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, old_limits[1])
    )
    yield
    resource.setrlimit(resource.RLIMIT_AS, old_limits)


def write_huge_sample(file):
    file.create_dataset("x", (2**15, 2**16), "u1", chunks=(64, 64))


def write_undersized_chunk(file):
    dataset = file.create_dataset("x", (2**30,), "u1", chunks=(2**30,), compression="gzip")
    dataset.id.write_direct_chunk((0,), zlib.compress(bytes(1000)))


def write_oversized_chunk(file):
    dataset = file.create_dataset("x", (2**16,), "u1", chunks=(2**16,), compression="gzip")
    deflater = zlib.compressobj()
    start, more = (
        deflater.compress(bytes(2**20)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in "12"
    )
    dataset.id.write_direct_chunk((0,), start + more * 1000)


def write_deep_tree(file):
    file["/".join("g" * 1000)] = np.ones(3)


@pytest.mark.parametrize(
    ("write_contents", "message"),
    [
        (write_huge_sample, "2 GiB"),
        (write_undersized_chunk, "does not decode to its stated size"),
        (write_oversized_chunk, "does not decode to its stated size"),
        (write_deep_tree, "64"),
    ],
)
def test_oversized_hdf5_input_is_rejected(tmp_path, write_contents, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_contents(file)
    with pytest.raises(sm.ShardmillError, match=rf"a\.h5.*{message}"):
        convert(tmp_path / "out", tmp_path / "a.h5", sample="file")


def test_exponential_hard_links_are_traversed_once(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file
        for _ in range(40):
            group["b"] = group.create_group("a")
            group = group["a"]
        group["x"] = np.ones(3)
    assert len(convert(tmp_path / "out", tmp_path / "a.h5", sample="file").features) == 1


@pytest.mark.parametrize("compress", [bytes, zlib.compress])
@pytest.mark.parametrize(("length", "message"), [(2**31, "limit is 2 GiB"), (2**31 - 1, "cut off")])
def test_oversized_record_length_is_rejected(tmp_path, compress, length, message):
    (tmp_path / "a").write_bytes(compress(length_field(length) + bytes(1000)))
    with pytest.raises(sm.ShardmillError, match=f"record 0 .*{message}"):
        run("reshard", "--input", tmp_path / "a", "--output", tmp_path / "out")


def test_oversized_frame_is_rejected(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "a").write_bytes(struct.pack("<iii", 1, 2**20, 2**20))
    with pytest.raises(sm.ShardmillError, match="no file of raw frames"):
        run("pose", "--input", tmp_path, "--output", tmp_path / "out")


@pytest.mark.parametrize(
    ("pipeline", "flag"),
    [("convert", "--recipe"), ("pyramid", "--config_file"), ("calorimeter", "--config_file")],
)
@pytest.mark.parametrize(
    "text",
    [" " * 1_000_001, "[" * 5000, ALIASES + "DATASET: {SIZE: *a30, PATH: *a30, FFHQ_SOURCE: *a30}"],
    ids=["long", "deep", "aliases"],
)
def test_oversized_recipe_or_config_is_rejected(tmp_path, pipeline, flag, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(sm.UsageError, match="config"):
        run(pipeline, flag, tmp_path / "config", "--output", tmp_path / "out")
