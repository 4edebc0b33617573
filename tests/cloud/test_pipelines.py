"""Whole commands against the object stores, compared with the same commands on disk."""

import io
import itertools
import json
import sys
import threading
import zlib
from urllib.parse import urlsplit

import h5py
import numpy as np
import pytest
from PIL import Image

import shardmill
from shardmill import storage
from tests.cloud import cases
from tests.cloud.cases import command, contents, write_table

pytestmark = pytest.mark.slow

ON_GCS = pytest.mark.parametrize("scheme", ["gs"])


def convert(root, output, **keys):
    recipe = shardmill.Recipe(input=str(root), output=str(output), workers=1, **keys)
    return shardmill.convert(recipe, progress=False)


@pytest.mark.parametrize(
    ("scheme", "case"), [*(("gs", case) for case in cases.CASES), ("s3", cases.convert)]
)
def test_remote_output_equals_local_output(bucket, on_disk, case):
    command(*case(f"{bucket}/in"), "--output", f"{bucket}/out", "--workers", 3)
    assert contents(f"{bucket}/out") == contents(on_disk(case))


def test_a_remote_dataset_is_opened_inspected_and_verified(bucket):
    x = write_table(f"{bucket}/in/a.h5", 0)
    convert(f"{bucket}/in", f"{bucket}/out", sample="row", num_shards=2)
    dataset = shardmill.open(f"{bucket}/out")
    assert np.array_equal(np.concatenate([batch["x"] for batch in dataset.batches(64)]), x)
    assert np.array_equal(dataset[217]["x"], x[217])
    shard = "out/train-00000.tfrecord.gz"
    for path, expected in {"out": "300", "in/a.h5": "float32", shard: "150"}.items():
        assert expected in command("inspect", f"{bucket}/{path}").stdout
    command("verify", f"{bucket}/out", "--source", "--all")
    storage.write_bytes(f"{bucket}/{shard}", storage.read_bytes(f"{bucket}/{shard}")[::-1])
    failed = command("verify", f"{bucket}/out", code=1)
    assert "train-00000" in failed.stdout + failed.stderr


def write_each_format(root):
    noise = np.random.default_rng(0).integers(0, 255, (200, 200), np.uint8)
    savers = {
        "npy": lambda file: np.save(file, noise),
        "npz": lambda file: np.savez_compressed(file, x=noise),
        "png": lambda file: Image.fromarray(noise).save(file, "png"),
    }
    for suffix, save in savers.items():
        save(content := io.BytesIO())
        storage.write_bytes(f"{root}/a.{suffix}", content.getvalue())
    write_table(f"{root}/a.h5", 0)


@ON_GCS
@pytest.mark.parametrize("suffix", ["h5", "npy", "npz", "png"])
def test_an_outage_at_any_read_fails_the_run_and_rejects_nothing(bucket, store, tmp_path, suffix):
    write_each_format(bucket)
    for successful_read_count in itertools.count():
        reads = itertools.count()
        store.fault = lambda _, path, reads=reads, successful_read_count=successful_read_count: (
            503 if "alt=media" in path and next(reads) >= successful_read_count else None
        )
        try:
            summary = convert(f"{bucket}/*.{suffix}", tmp_path, sample="file", max_invalid="100%")
            break
        except shardmill.ShardmillError as error:
            assert str(error).startswith(f"Could not read {bucket}/a.{suffix}")
    assert successful_read_count > 1
    assert (summary.manifest.written, summary.manifest.rejected) == (1, 0)


@ON_GCS
def test_a_process_ends_cleanly_after_a_store_failed_under_hdf5(bucket, store):
    """HDF5 closes what is left when Python has gone, and crashes if that is a Python file."""
    with h5py.File(content := io.BytesIO(), "w", userblock_size=1 << 15) as file:
        file["x"] = np.arange(3)
    storage.write_bytes(f"{bucket}/a.h5", content.getvalue())
    faults = (fault for count in itertools.count() for fault in [*[None] * count, 403])
    store.fault = lambda _, path: next(faults) if "alt=media" in path else None
    script = """if True:
        import contextlib, sys, shardmill
        while True:
            with contextlib.suppress(shardmill.ShardmillError):
                sys.exit(not shardmill.stream({"input": sys.argv[1], "sample": "row"}))
    """
    command(script, f"{bucket}/a.h5", program=[sys.executable, "-c"], timeout=60)


@ON_GCS
@pytest.mark.parametrize("asked_for", [".npz", ".tfrecord.gz"])
def test_shuffled_read_sends_concurrent_requests(bucket, store, asked_for):
    x = write_table(f"{bucket}/in/a.h5", 0)
    convert(f"{bucket}/in", f"{bucket}/out", sample="row", num_shards=3)
    barrier = threading.Barrier(3, timeout=20)

    def wait_at_barrier(method, path):
        if "alt=media" in path and urlsplit(path).path.endswith(asked_for):
            barrier.wait()

    store.fault = wait_at_barrier
    (batch,) = shardmill.open(f"{bucket}/out").batches(300, shuffle=0)
    assert not barrier.broken
    assert np.array_equal(np.sort(batch["x"], axis=0), np.sort(x, axis=0))


def test_a_flaky_store_gives_the_same_dataset(bucket, store, tmp_path):
    for root in (bucket, tmp_path):
        write_table(f"{root}/in/a.h5", 0)
    settings = {"sample": "row", "normalize": "x", "shuffle": 1, "num_shards": 2}
    convert(tmp_path / "in", tmp_path / "out", **settings)
    seen = set()

    def fail_first_request(method, path):
        if (method, path) not in seen:
            seen.add((method, path))
            return (503, "cut")[zlib.crc32(path.encode()) % 2]
        return None

    store.fault = fail_first_request
    convert(f"{bucket}/in", f"{bucket}/out", **settings)
    assert contents(f"{bucket}/out") == contents(tmp_path / "out")


@ON_GCS
def test_inaccessible_bucket_prints_one_error(bucket, store):
    write_table(f"{bucket}/a.h5", 0)
    store.fault = lambda method, path: 403 if "secret" in path else None
    for source, output, message in [
        ("gs://other/*.h5", f"{bucket}/out", "There is no bucket gs://other"),
        (f"{bucket}/secret/*.h5", f"{bucket}/out", "Access denied"),
    ]:
        failed = command("convert", "--input", source, "--output", output, code=1)
        assert failed.stderr.startswith(f"error: {message}")
        assert failed.stderr.count("\n") == 1


def test_append_adds_each_day_and_touches_no_old_shard(bucket, store):
    output = f"{bucket}/out"

    def append():
        settings = {"sample": "row", "normalize": "x", "split": "train=0.5,test=0.5"}
        return convert(f"{bucket}/in/*/*.h5", output, append=True, **settings)

    def shards():
        return {info.path: info for info in storage.match_glob(f"{output}/*.gz")}

    days = [write_table(f"{bucket}/in/monday/a.h5", 0)]
    append()
    before, statistics = shards(), shardmill.open(output, "train").statistics["x"]
    storage.delete_file(f"{bucket}/in/monday/a.h5")
    days.append(write_table(f"{bucket}/in/tuesday/a.h5", 5))
    counts = set()

    def record_found_count(method, path):  # What a reader would find between any two requests.
        with_manifest = "/test-bucket/out/manifest.json"
        counts.add(json.loads(store.send_request("GET", with_manifest, headers=SIGNED)[2])["found"])

    store.fault = record_found_count
    append()
    assert counts == {300, 600}
    assert before.items() < shards().items()
    actual = np.array([s["x"] for n in ("train", "test") for s in shardmill.open(output, n)])
    expected = (np.concatenate(days) - statistics.mean) / statistics.std
    np.testing.assert_allclose(np.sort(actual[:, 0]), np.sort(expected[:, 0]), atol=1e-5)

    write_table(f"{bucket}/in/tuesday/a.h5", 5)  # The same bytes, as from a retried upload.
    store.requests.clear()
    assert not append().changed
    writes = [request for request in store.requests if request.method not in ("GET", "HEAD")]
    assert len(writes) == 2  # They acquire and release the lease.
    write_table(f"{bucket}/in/tuesday/a.h5", 6)
    with pytest.raises(shardmill.ShardmillError, match=r"(?s)have changed.*tuesday/a\.h5"):
        append()


SIGNED = {"Authorization": "AWS4-HMAC-SHA256 Credential=test/20250101/us-east-1/s3/aws4_request"}
"""moto serves no object to a request without a signature, though it checks none."""


@ON_GCS
def test_append_adds_scene_with_late_companion(bucket):
    argv = [*cases.scenes(f"{bucket}/in"), "--output", f"{bucket}/out", "--append"]
    command(*argv)
    assert len(shardmill.open(f"{bucket}/out")) == 2
    render = storage.read_bytes(f"{bucket}/in/house/blenderproc/0.hdf5")
    storage.write_bytes(f"{bucket}/in/house/blenderproc/3.hdf5", render)
    command(*argv)
    manifest = shardmill.open(f"{bucket}/out").manifest
    assert (manifest.found, manifest.written, manifest.invalid) == (4, 3, {})


def test_verify_resolves_sources_outside_root(bucket, tmp_path):
    for seed, name in enumerate(["monday/a.h5", "monday//b.h5", "tuesday/a.h5"]):
        write_table(f"{bucket}/in/{name}", seed, rows=5)
    for day in ("monday", "tuesday"):
        convert(f"{bucket}/in/{day}", f"{bucket}/out", sample="row", append=True)
    assert "../tuesday/a.h5" in str(shardmill.open(f"{bucket}/out").source(14))
    command("verify", f"{bucket}/out", "--source")


@ON_GCS
def test_external_link_resolves_parent_directory(bucket):
    expected = write_table(f"{bucket}/data/a.h5", 0, rows=5)
    write_table(f"{bucket}/in/a.h5", 1, rows=5)
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file["x"] = h5py.ExternalLink("../data/a.h5", "x")
    storage.write_bytes(f"{bucket}/in/link.h5", content.getvalue())
    convert(f"{bucket}/in/link.h5", f"{bucket}/out", sample="row")
    assert np.array_equal([sample["x"] for sample in shardmill.open(f"{bucket}/out")], expected)
