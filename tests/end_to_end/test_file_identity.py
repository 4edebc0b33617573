"""A file is converted once, whatever links lead to it and wherever it is moved."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import shardmill as sm
from shardmill.cli.commands import verify
from tests.reference import convert, read_column, write_h5

pytestmark = pytest.mark.slow

LARGE_ROW_COUNT = 1 << 17
"""Enough int64 values that the file's digest is sampled."""

COMPANION_KEYS = {
    "sample": "row",
    "pattern": "{name}.data.h5",
    "features": {"x": "x", "y": {"file": "{name}.label.h5", "path": "y"}},
    "append": True,
}


def list_source_files(output):
    dataset = sm.open(output)
    return sorted({dataset.source(index).file for index in range(len(dataset))})


def move_with_new_time(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    source.unlink()


def verify_source(output):
    assert verify.main([str(output), "--all"]) == 0


def test_symlinks_and_hard_links_are_converted_once_and_copies_are_distinct(tmp_path):
    original = write_h5(tmp_path / "in/run1.h5", x=np.arange(5))
    (tmp_path / "in/latest.h5").symlink_to("run1.h5")
    os.link(original, tmp_path / "in/run2.h5")
    shutil.copy2(original, tmp_path / "in/run3.h5")

    manifest = convert(tmp_path / "out", tmp_path / "in", sample="row")

    assert (manifest.written, list_source_files(tmp_path / "out")) == (10, ["run1.h5", "run3.h5"])
    assert [count for text, count in manifest.notes.items() if "latest.h5" in text] == [2]


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_append_skips_link_to_converted_file_outside_glob(tmp_path, create_link):
    original, output = write_h5(tmp_path / "in/run1.h5", x=np.arange(5)), tmp_path / "out"
    convert(output, original, sample="row", append=True)
    create_link(original, tmp_path / "in/a.h5")
    manifest = convert(output, tmp_path / "in/a.h5", sample="row", append=True)
    assert manifest.written == 5
    assert any("a.h5 to run1.h5" in text for text in manifest.notes)
    assert convert(output, tmp_path / "in", sample="row", append=True) == manifest


@pytest.mark.parametrize("option", ["split_inputs", "keep_splits"])
@pytest.mark.parametrize("is_appended", [False, True])
def test_one_file_in_two_splits_stops_the_run(tmp_path, option, is_appended):
    original = write_h5(tmp_path / "in/train/a.h5", x=np.arange(5))
    write_h5(tmp_path / "in/test/b.h5", x=np.arange(5, 8))
    keys = {"sample": "row", "append": True}
    if option == "keep_splits":
        keys |= {"input": tmp_path / "in", "keep_splits": "train,test"}
    else:
        keys |= {"split_inputs": {name: tmp_path / "in" / name for name in ("train", "test")}}
    if is_appended:
        convert(tmp_path / "out", **keys)
    os.link(original, tmp_path / "in/test/c.h5")
    with pytest.raises(sm.UsageError) as error:
        convert(tmp_path / "out", **keys)
    assert "train/a.h5" in str(error.value)
    assert "test/c.h5" in str(error.value)


def test_one_image_in_two_classes_stops_the_run(tmp_path):
    for value, name in enumerate(["cat", "dog"]):
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / "in" / name / "1.png")
    (tmp_path / "in/dog/2.png").symlink_to("../cat/1.png")
    with pytest.raises(sm.UsageError, match=r"cat/1\.png and .*dog/2\.png are the same file"):
        convert(tmp_path / "out", tmp_path / "in")


def test_link_must_have_the_same_companion(tmp_path):
    write_h5(tmp_path / "in/a.data.h5", x=np.arange(3))
    write_h5(tmp_path / "in/a.label.h5", y=np.arange(3))
    for kind in ("data", "label"):
        (tmp_path / f"in/b.{kind}.h5").symlink_to(f"a.{kind}.h5")
    assert convert(tmp_path / "out", tmp_path / "in", **COMPANION_KEYS).written == 3
    (tmp_path / "in/b.label.h5").unlink()
    write_h5(tmp_path / "in/b.label.h5", y=np.arange(3, 6))
    with pytest.raises(sm.UsageError, match=r"a\.data\.h5 and .*b\.data\.h5 .* the companions"):
        convert(tmp_path / "out", tmp_path / "in", **COMPANION_KEYS)


@pytest.mark.parametrize("row_count", [5, LARGE_ROW_COUNT])
def test_append_follows_a_file_through_several_moves(tmp_path, row_count):
    first, output = write_h5(tmp_path / "in/run.h5", x=np.arange(row_count)), tmp_path / "out"
    keys = {"input": tmp_path / "in", "sample": "row", "append": True, "normalize": "x"}
    convert(output, **keys, shuffle=1)
    second, third = tmp_path / "in/archive/run.h5", tmp_path / "in/2024/renamed.h5"
    second.parent.mkdir()
    first.rename(second)
    assert convert(output, **keys, shuffle=1).written == row_count
    move_with_new_time(second, third)
    write_h5(first, x=np.arange(3))

    manifest = convert(output, **keys, shuffle=1)

    assert (manifest.written, manifest.inputs.files) == (row_count + 3, 2)
    assert convert(output, **keys, shuffle=1) == manifest
    verify_source(output)


def test_large_file_that_differs_in_one_value_has_not_moved(tmp_path):
    values, output = np.zeros(LARGE_ROW_COUNT, np.int64), tmp_path / "out"
    keys = {"input": tmp_path / "in", "sample": "file", "append": True}
    first = write_h5(tmp_path / "in/day1.h5", x=values)
    convert(output, **keys)
    status = first.stat()
    first.unlink()
    values[LARGE_ROW_COUNT // 30] = 1
    second = write_h5(tmp_path / "in/day2.h5", x=values)
    os.utime(second, ns=(status.st_atime_ns, status.st_mtime_ns))
    convert(output, **keys)
    assert read_column(output, "x").sum(axis=1).tolist() == [0, 1]

    values[LARGE_ROW_COUNT // 30] = 2
    write_h5(second, x=values)
    with pytest.raises(sm.ShardmillError, match=r"have changed.*\n  day2\.h5"):
        convert(output, **keys)


def test_copy_of_a_file_that_still_exists_is_new(tmp_path):
    original = write_h5(tmp_path / "in/a.h5", x=np.arange(5))
    convert(tmp_path / "out", original, sample="row", append=True)
    copy = shutil.copy2(original, tmp_path / "in/b.h5")
    assert convert(tmp_path / "out", copy, sample="row", append=True).written == 10


def test_companions_move_with_their_file(tmp_path):
    write_h5(tmp_path / "in/a.data.h5", x=np.arange(3))
    write_h5(tmp_path / "in/a.label.h5", y=np.arange(3))
    convert(tmp_path / "out", tmp_path / "in", **COMPANION_KEYS)
    for kind in ("data", "label"):
        move_with_new_time(tmp_path / f"in/a.{kind}.h5", tmp_path / f"in/old/b.{kind}.h5")
    assert convert(tmp_path / "out", tmp_path / "in", **COMPANION_KEYS).written == 3
    verify_source(tmp_path / "out")

    move_with_new_time(tmp_path / "in/old/b.data.h5", tmp_path / "in/c.data.h5")
    write_h5(tmp_path / "in/c.label.h5", y=np.arange(3, 6))
    with pytest.raises(sm.ShardmillError, match=r"companion .*c\.label\.h5 has changed"):
        convert(tmp_path / "out", tmp_path / "in", **COMPANION_KEYS)


def test_move_into_another_split_stops_the_run(tmp_path):
    original = write_h5(tmp_path / "in/train/a.h5", x=np.arange(5))
    write_h5(tmp_path / "in/test/b.h5", x=np.arange(5, 8))
    keys = {"sample": "row", "append": True, "keep_splits": "train,test"}
    convert(tmp_path / "out", tmp_path / "in", **keys)
    original.rename(tmp_path / "in/test/a.h5")
    with pytest.raises(sm.ShardmillError, match=r"train/a\.h5 .* has moved to .*test/a\.h5"):
        convert(tmp_path / "out", tmp_path / "in", **keys)


def test_listing_without_digests_names_the_candidate(tmp_path):
    original, output = write_h5(tmp_path / "in/a.h5", x=np.arange(5)), tmp_path / "out"
    listing = output / convert(output, tmp_path / "in", sample="row", append=True).inputs.listing
    listing.write_text(json.dumps(json.loads(listing.read_text())[:4]) + "\n")  # As in version 1.
    move_with_new_time(original, tmp_path / "in/b.h5")
    with pytest.raises(sm.ShardmillError, match=r"b\.h5 may be 'a\.h5'"):
        convert(output, tmp_path / "in", sample="row", append=True)
    write_h5(tmp_path / "in/b.h5", x=np.arange(5, 10))
    convert(output, tmp_path / "in", sample="row", append=True)
    assert read_column(output, "x").tolist() == list(range(10))


def test_listing_without_digests_reports_a_file_that_it_holds_twice(tmp_path):
    original, output = write_h5(tmp_path / "in/a.h5", x=np.arange(5)), tmp_path / "out"
    copy = shutil.copy2(original, tmp_path / "in/b.h5")
    listing = output / convert(output, tmp_path / "in", sample="row").inputs.listing
    lines = [json.dumps(json.loads(line)[:4]) + "\n" for line in listing.read_text().splitlines()]
    listing.write_text("".join(lines))
    copy.unlink()
    copy.symlink_to(original)
    for is_append in (False, True):
        with pytest.raises(sm.ShardmillError, match=r"[ab]\.h5 and .*[ab]\.h5 are.*--overwrite"):
            convert(output, tmp_path / "in", sample="row", append=is_append)
    with pytest.raises(sm.ShardmillError, match="holds its samples twice"):
        verify_source(output)


def test_random_renames_and_links_never_repeat_or_lose_a_file(tmp_path):
    random, root = np.random.default_rng(3), tmp_path / "in"
    for round_index in range(4):
        for path in sorted(root.glob("*.h5")):
            operation_count = 3 if path.stat().st_nlink == 1 else 1  # A copy would be distinct.
            operation = [os.rename, os.link, move_with_new_time][random.integers(operation_count)]
            operation(path, root / f"{random.integers(10**9)}.h5")
        for value in (2 * round_index, 2 * round_index + 1):
            write_h5(root / f"new{value}.h5", x=[value])
        convert(tmp_path / "out", root, sample="row", append=True)
    assert read_column(tmp_path / "out", "x").tolist() == list(range(8))
    verify_source(tmp_path / "out")
