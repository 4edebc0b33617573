import struct

import numpy as np
import pytest

import shardmill
from shardmill.beam_pipelines import pose
from shardmill.core.errors import ShardmillError
from tests.beam_pipelines.reference import (
    Example,
    manifest_of,
    payloads_of,
    published,
    records_of,
    run,
)

pytestmark = pytest.mark.slow

WIDTH, HEIGHT = 6, 4


def make_frames(count, seed):
    random = np.random.default_rng(seed)
    shape = (HEIGHT, WIDTH)
    return [
        (random.integers(0, 19, shape, np.uint8), random.uniform(0, 4000, shape).astype("<f4"))
        for _ in range(count)
    ]


def write_frames(path, content, count=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = struct.pack("<iii", len(content) if count is None else count, WIDTH, HEIGHT)
    path.write_bytes(header + b"".join(a.tobytes() + b.tobytes() for a, b in content))


def parse_records(records):
    features = (Example.FromString(record).features.feature for record in records)
    return [{name: list(f[name].bytes_list.value) for name in f} for f in features]


def build_expected_records(content, dtype="<f2"):
    return [{"label": [a.tobytes()], "depth": [b.astype(dtype).tobytes()]} for a, b in content]


def test_original_layout_contains_frames_of_all_files(tmp_path):
    train, test, out = make_frames(12, 0), make_frames(2, 1), tmp_path / "processed"
    write_frames(tmp_path / "raw/train/Infant-batch2", train[:7])
    write_frames(tmp_path / "raw/train/Infant-batch10", train[7:])
    write_frames(tmp_path / "raw/test/Infant-batch0", test)
    (tmp_path / "raw/train/.DS_Store").write_bytes(b"\0\0\0\1Bud1" * 9)
    flags = "--records_per_shard 5 --compression none --name_template {split}/{index}.tfrecords"
    run("pose", "--input", tmp_path / "raw", "--output", out, *flags.split(), workers=2)
    for index in range(3):
        shard = payloads_of(out / f"train/{index}.tfrecords")
        assert parse_records(shard) == build_expected_records(train[5 * index : 5 * index + 5])
    assert parse_records(payloads_of(out / "test/0.tfrecords")) == build_expected_records(test)
    assert shardmill.open(out, "test")[1]["depth"].shape == (HEIGHT, WIDTH)

    (out / "train/7.tfrecords").write_text("left by the script")
    with pytest.raises(ShardmillError, match=r"train/7\.tfrecords"):
        run("pose", "--input", tmp_path / "raw", "--output", out, *flags.split(), "--overwrite")


def test_float16_overflow_is_rejected(tmp_path):
    content = make_frames(3, 0)
    content[0][1][0, 0], content[1][1][2, 3], content[2][0][0, 0] = 65519, 65520, 19
    write_frames(tmp_path / "raw/train/a", content)
    argv = ["--input", tmp_path / "raw", "--output", tmp_path / "out"]
    with pytest.raises(
        ShardmillError, match=r"(?s)Of 3 samples, 1 .*a\[1\].*--depth_dtype float32"
    ):
        run("pose", *argv)
    assert published(tmp_path / "out") == []
    run("pose", *argv, "--depth_dtype", "float32")
    assert parse_records(records_of(tmp_path / "out")) == build_expected_records(content, "<f4")
    assert [*manifest_of(tmp_path / "out")["notes"].values()] == [1]


def test_header_size_mismatch_is_reported(tmp_path):
    directory = tmp_path / "raw/train"
    for name, count in {"few": 2, "many": 2**31 - 1, "negative": -1, "cut": 3, "good": 3}.items():
        write_frames(directory / name, make_frames(3, 0), count)
    (directory / "cut").write_bytes((directory / "cut").read_bytes()[:-1])
    (directory / "short").write_bytes(b"abc")
    with pytest.raises(ShardmillError) as error_info:
        run("pose", "--input", tmp_path / "raw", "--output", tmp_path / "out")
    lines = dict(line.strip().split(": ", 1) for line in str(error_info.value).splitlines()[1:-1])
    assert lines.keys() == {f"train/{name}" for name in ("few", "many", "negative", "cut", "short")}
    assert "says 2 frames" in lines["train/few"] and "it holds 3" in lines["train/few"]
    assert "ends inside frame 2" in lines["train/cut"]
    assert published(tmp_path / "out") == []


def test_fsync_error_fails_run(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_frames(tmp_path / "raw/a", make_frames(2, 0))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        shardmill.convert(
            pose.build_recipe(), input=tmp_path / "raw", output=tmp_path / "out", workers=1
        )
    assert published(tmp_path / "out") == []


def test_input_without_split_directories_raises(tmp_path):
    with pytest.raises(ShardmillError, match="no files in train/ or test/"):
        run("pose", "--input", tmp_path, "--output", tmp_path / "out")
