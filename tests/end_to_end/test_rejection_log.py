"""`rejected.jsonl` stays small and identifies every rejected sample."""

import base64

import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_rejections, run_command, write_h5

pytestmark = pytest.mark.slow

NONZERO = {"sample": "row", "steps": [sm.MinNonzero("x", 0.5)]}


def decode_indices(entry):
    """Follows docs/format.md."""
    if "bitmap" in entry:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(entry["bitmap"]), np.uint8))
        indices = (np.flatnonzero(bits) + entry["bitmap_start"]).tolist()
    else:
        ranges = entry.get("ranges", [[entry.get("row")] * 2])
        indices = [index for first, last in ranges for index in range(first, last + 1)]
    assert len(indices) == entry.get("count", 1)
    return indices


@pytest.mark.parametrize(
    ("is_kept", "form"),
    [
        (np.arange(300_000) % 100 == 0, "ranges"),
        (np.random.default_rng(0).random(300_000) < 0.5, "bitmap"),
        (np.random.default_rng(0).random(300_000) < 0.995, "ranges"),
    ],
    ids=["periodic", "random", "sparse"],
)
def test_large_log_is_compact_and_lists_every_row(tmp_path, is_kept, form):
    convert(tmp_path / "out", write_h5(tmp_path / "a.h5", x=is_kept.astype("f4")), **NONZERO)
    (entry,) = read_rejections(tmp_path / "out")
    assert form in entry
    assert decode_indices(entry) == np.flatnonzero(~is_kept).tolist()
    assert (entry["source"], entry["value"]) == (f"a.h5[{is_kept.argmin()}]", 0)
    assert (tmp_path / "out" / "rejected.jsonl").stat().st_size < len(is_kept) / 3


@pytest.mark.parametrize(("rejected_per_file", "line_count"), [(250, 1000), (251, 4)])
def test_lines_are_shared_past_1000_rejections_in_total(tmp_path, rejected_per_file, line_count):
    for index in range(4):
        write_h5(tmp_path / f"{index}.h5", x=np.arange(300) >= rejected_per_file)
    convert(tmp_path / "out", str(tmp_path / "*.h5"), **NONZERO)
    entries = read_rejections(tmp_path / "out")
    assert len(entries) == line_count
    samples = [(entry["file"], row) for entry in entries for row in decode_indices(entry)]
    assert samples == [
        (f"{index}.h5", row) for index in range(4) for row in range(rejected_per_file)
    ]


def test_parts_and_differing_details_share_a_line(tmp_path):
    def split_sample(sample):
        return [{"x": sample["x"] * 3 + part} for part in range(3)]

    def require_even(sample):
        if sample["x"] % 2:
            raise sm.Invalid("odd", f"{sample['x']} is odd")
        return True

    path = write_h5(tmp_path / "a.h5", x=np.arange(800))
    steps = [sm.FlatMap(split_sample), sm.Filter(require_even)]
    convert(tmp_path / "out", path, sample="row", steps=steps, max_invalid="100%")
    (entry,) = read_rejections(tmp_path / "out")
    assert (entry["source"], entry["detail"], entry["parts_per_row"]) == (
        "a.h5[0]#1",
        "1 is odd",
        3,
    )
    assert decode_indices(entry) == list(range(1, 2400, 2))


def test_verify_and_report_read_shared_lines(tmp_path):
    convert(tmp_path / "out", write_h5(tmp_path / "a.h5", x=np.arange(3000) % 2), **NONZERO)
    assert run_command("verify", tmp_path / "out").returncode == 0
    assert run_command("report", tmp_path / "out").returncode == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert [row for row in range(10) if f"a.h5[{row}]" in page] == [0, 2, 4, 6]


def test_append_subtracts_the_shared_lines_of_a_retried_file(tmp_path):
    write_h5(tmp_path / "a.h5", x=np.arange(3000) % 2)
    write_h5(tmp_path / "b.h5", x=np.zeros(2000, np.int64))
    convert(tmp_path / "out", str(tmp_path / "*.h5"), **NONZERO)
    write_h5(tmp_path / "b.h5", x=np.arange(10))
    manifest = convert(tmp_path / "out", str(tmp_path / "*.h5"), append=True, **NONZERO)
    assert (manifest.found, manifest.written, manifest.rejected) == (3010, 1509, 1501)
    assert [decode_indices(entry) for entry in read_rejections(tmp_path / "out")] == [
        list(range(0, 3000, 2)),
        [0],
    ]
    assert run_command("verify", tmp_path / "out").returncode == 0
